"""How `data.reader_version: 1` spells bytes, which its runs and bundles have learnt."""

import pyarrow as pa
import pyarrow.compute as pc

from recpatch.data.columns.lists import is_list


def with_hex_as_in_version_1(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """Write all of a column's bytes in hex if any of its values is not UTF-8."""
    return {
        name: _in_hex(column) if _has_invalid_utf8(column) else column
        for name, column in columns.items()
    }


def _has_invalid_utf8(column: pa.Array) -> bool:
    values = pc.list_flatten(column) if is_list(column.type) else column
    dtype = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if "binary" not in str(dtype) or pa.types.is_nested(dtype):
        return False
    try:
        values.cast(pa.string())
    except pa.ArrowInvalid:
        return True
    return False


def _in_hex(column: pa.Array) -> pa.Array:
    def convert(value: bytes | list | None) -> str | list | None:
        if isinstance(value, list):
            return list(map(convert, value))
        return None if value is None else value.hex()

    return pa.array(map(convert, column.to_pylist()))
