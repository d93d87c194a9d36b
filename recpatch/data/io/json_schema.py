"""Guess the types of a few keys in JSON Lines, so that Arrow can pass over all the others."""

import json
import re
from collections.abc import Iterable

import pyarrow as pa

# Follows a key. The groups are a list's bracket, and the first character of a value.
_FIRST_VALUE = rb"\s*:\s*+(\[\s*+(?:null\s*,\s*)*+)?+([^n\]])"
# Follows a key whose number, or one in whose list, is not an integer.
_FRACTION = rb"\s*:\s*+(?:\[[^\].eENI]*+|-?\d*+)[.eENI]"


def guess_schema(data: bytes, keys: Iterable[str]) -> pa.Schema | None:
    """Return the type of each key's first value, or None if one is an object or nested lists.

    A wrong guess does no harm, since Arrow refuses a value of another type.
    """
    types = {}
    for key in keys:
        pattern = key_pattern(key)
        match = re.search(pattern + _FIRST_VALUE, data)
        if not match:
            has_lists = re.search(pattern + rb"\s*:\s*\[", data)
            types[key] = pa.list_(pa.null()) if has_lists else pa.null()
            continue
        bracket, first = match.groups()
        if first in b"[{":
            return None
        if first == b'"':
            dtype = pa.string()
        elif first in b"tf":
            dtype = pa.bool_()
        else:
            dtype = pa.float64() if re.search(pattern + _FRACTION, data) else pa.int64()
        types[key] = pa.list_(dtype) if bracket else dtype
    return pa.schema(types)


def key_pattern(key: str) -> bytes:
    """Match a key in its quotes, whether its accents are escaped or not."""
    spellings = {json.dumps(key), json.dumps(key, ensure_ascii=False)}
    return b"(?:%s)" % b"|".join(re.escape(text.encode()) for text in sorted(spellings))
