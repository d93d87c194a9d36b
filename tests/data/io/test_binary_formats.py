"""bzip2, and Parquet's rarer types."""

import base64
import bz2
import struct
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet
import pytest

from recpatch import UserError
from recpatch.data.columns.ids import id_codes
from tests.data.io.conftest import values_of


def parquet(values, **options):
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.table({"x": values}), sink, **options)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("level", range(1, 10))
def test_bzip2_of_any_level_and_in_several_streams(read, level):
    data = bz2.compress(b"x,y\na,1\n", level) + bz2.compress(b"b,0\n", level)
    assert values_of(read("d", data, ["x"]), "x") == ["a", "b"]


def test_text_that_starts_like_bzip2(read):
    assert values_of(read("d", "BZh1,x\n1,a\n", ["x"]), "x") == ["a"]


@pytest.mark.parametrize(("version", "spelling"), [(2, "a"), (1, "61")])
def test_the_id_of_bytes_beside_some_that_are_not_utf8(read, version, spelling):
    (block,) = read("d.parquet", parquet([b"a", b"\xff", None]), ["x"], version=version)
    expected = id_codes(pa.array([spelling, "ff", None]))
    assert id_codes(block.columns["x"]).tolist() == expected.tolist()


def test_int96_times_in_the_first_and_the_last_year(read):
    times = [datetime(1, 1, 1, 5), datetime(9999, 12, 31, 23), datetime(2024, 1, 31, 0, 0, 0, 7)]
    # pyarrow 17 writes the first one wrongly, so it is written as midnight and then corrected.
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    data = parquet([datetime(1, 1, 1), *times[1:]], compression="none", **options)
    julian_day = 1721426
    midnight, five = (struct.pack("<qi", hour * 3600 * 10**9, julian_day) for hour in (0, 5))
    data = data.replace(midnight, five)
    assert values_of(read("d.parquet", data, ["x"]), "x") == times
    (old,) = read("d.parquet", data, ["x"], version=1)
    assert old.columns["x"].type == pa.timestamp("ns")


def test_128_bit_integers_are_named(read):
    """Polars writes them. Here the width is changed in the schema that the file stores."""
    schemas = [
        pa.schema({"x": dtype}).serialize().to_pybytes() for dtype in (pa.int64(), pa.int32())
    ]
    wide = bytes(a if a == b else 128 for a, b in zip(*schemas))
    data = parquet([1]).replace(base64.b64encode(schemas[0]), base64.b64encode(wide))
    with pytest.raises(UserError, match=r"d\.parquet: a column holds 128-bit integers"):
        read("d.parquet", data, ["x"])
