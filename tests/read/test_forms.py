"""Each ordinary form of a file gives the clean file's batches."""

import csv
import gzip
import io
import json
import socket

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet
import pytest

from recpatch import UserError
from recpatch.read import table as base
from recpatch.read import text as text_decoding
from recpatch.read.ids import id_codes
from tests.data.conftest import everything, loader

NAMES = ["user", "city", "price", "note", "y"]
ROWS = [
    [12, "Zürich", 1.5, "a", 1],
    [2**53 + 1, "NA", 1234.25, "b, c", 0],
    [None, "007", None, '5" disk', 0],
    [2**53, "7", -0.5, "d", 1],
    [12, None, 3.0, "e", 1],
]
FEATURES = {
    "user": {"type": "id", "zch": 99},
    "city": {"type": "id", "zch": 99},
    "price": {"type": "number", "transform": "none"},
}


def delimited(rows=ROWS, names=NAMES, missing="", **options):
    out = io.StringIO()
    rows = [[missing if value is None else value for value in row] for row in rows]
    writer = csv.writer(out, **{"lineterminator": "\n", **options})
    if names:
        writer.writerow(names)
    writer.writerows(rows)
    return out.getvalue()


def changed(column, change):
    """ROWS, with `change` applied to each value of one column that is not missing."""
    index = NAMES.index(column)
    rows = [list(row) for row in ROWS]
    for row in rows:
        if row[index] is not None:
            row[index] = change(row[index])
    return rows


def parquet(rows=ROWS, names=NAMES, **types):
    columns = {
        n: pa.array([row[NAMES.index(n.lower())] for row in rows], types.get(n)) for n in names
    }
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def arrow(new_writer):
    table = pa.Table.from_pylist([dict(zip(NAMES, row)) for row in ROWS])
    sink = pa.BufferOutputStream()
    with new_writer(sink, table.schema) as writer:
        writer.write(table[:2])
        writer.write(table[2:])
    return sink.getvalue().to_pybytes()


def json_lines(rows=ROWS):
    return "".join(
        json.dumps({n: v for n, v in zip(NAMES, row) if v is not None}) + "\n" for row in rows
    )


CLEAN = delimited()
GERMAN = changed("price", lambda price: f"{price:,}".translate(str.maketrans(",.", ".,")))
FORMS = {
    "tsv": {"d.tsv": delimited(delimiter="\t")},
    "parquet": {"d.parquet": parquet()},
    "orc": {"d": arrow(lambda sink, schema: pyarrow.orc.ORCWriter(sink))},
    "arrow": {"d": arrow(pa.ipc.new_file)},
    "arrow stream": {"d": arrow(pa.ipc.new_stream)},
    "ctrl-a": {"d": delimited(delimiter="\x01")},
    "spaces between columns": {"d": delimited(delimiter=" ")},
    "aligned columns": {
        "d": delimited(delimiter="~", missing="NULL").replace("~", "   ").replace("b, c", "b")
    },
    "currency": {"d.csv": delimited(changed("price", "${:,}".format))},
    "json lines": {"d.jsonl": json_lines()},
    "json of mixed types": {
        "d.jsonl": json_lines(changed("user", lambda v: v if v > 12 else "12"))
    },
    "gzip": {"d.csv.gz": gzip.compress(CLEAN.encode())},
    "zstd": {"d.jsonl.zst": pa.compress(json_lines().encode(), "zstd", asbytes=True)},
    "spark": {
        "d/day=1/y=1/part-0.parquet": parquet(ROWS[:1], NAMES[:4], user=pa.int8()),
        "d/day=1/y=1/part-1.parquet": parquet([]),
        "d/day=2/y=0/part-0.parquet": parquet(ROWS[1:3], ["price", "CITY", "user"]),
        "d/day=10/y=1/part-0.csv": delimited([row[3::-1] for row in ROWS[3:]], NAMES[3::-1]),
        "d/day=10/y=1/part-1.csv": "",
        "d/_SUCCESS": "",
        "d/_temporary/0/part-0.csv": "rubbish",
    },
    **{
        name: {"d.csv": CLEAN.encode(name)}
        for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")
    },
    "decomposed accents": {"d.csv": CLEAN.replace("ü", "u\N{COMBINING DIAERESIS}")},
    "backslash escapes": {"d.csv": CLEAN.replace('"5"" disk"', r'"5\" disk, \"new\""')},
    "two files joined by cat": {"d.csv": delimited(ROWS[:2]) + delimited(ROWS[2:])},
    "exponents": {"d.csv": CLEAN.replace("\n12,", "\n1.2E1,")},
    "string views": {"d.parquet": parquet(city=pa.string_view())},
    "json parts without a key": {
        "d/1.json": json_lines(ROWS[:2]),
        "d/2.json": json_lines(ROWS[2:3]),
        "d/3.json": json_lines(ROWS[3:]),
    },
    "crlf": {"d.csv": delimited(lineterminator="\r\n")},
    "cr": {"d.csv": delimited(lineterminator="\r")},
    "no last line feed": {"d.csv": CLEAN.rstrip()},
    "decimal commas": {"d.csv": delimited(GERMAN, delimiter=";")},
    "quoted decimal commas": {"d.csv": delimited(GERMAN)},
    "thousands": {"d.csv": delimited(changed("price", "{:,}".format))},
    "colons": {
        "d.dat": delimited(delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None).replace(
            "\t", "::"
        )
    },
    "title": {"d.csv": "Sales by user, 2024\nsep=,\n\n,,,,\n" + CLEAN},
    "blank lines": {"d.csv": CLEAN.replace("\n", "\n\n  \n,,,,\n")},
    "spaces": {
        "d.csv": " " + CLEAN.replace("b, c", "b; c").replace(",", " , ").replace("b; c", "b, c")
    },
    "letter case": {"d.csv": delimited(names=[name.upper() for name in NAMES])},
    "quoted line breaks": {
        "d.csv": delimited(changed("note", lambda note: f"{note}\n1,2,3,4,1\n"))
    },
    "all quoted": {"d.csv": delimited(quoting=csv.QUOTE_ALL)},
    "stray quote": {"d.csv": CLEAN.replace('"5"" disk"', '5" disk')},
    "NULL": {"d.csv": delimited(missing="NULL")},
    "backslash N": {"d.csv": delimited(missing="\\N")},
    "NA among numbers": {"d.csv": CLEAN.replace("\n,007,,", "\nNA,007,NA,")},
    "float ids": {"d.csv": delimited(changed("user", "{}.0".format))},
    **{
        f"labels {yes}": {"d.csv": delimited(changed("y", [no, yes].__getitem__))}
        for no, yes in ((-1, 1), (False, True), ("no", "Yes"))
    },
}


def contents(dataset):
    return vars(everything(dataset).map_tensors(lambda tensor: tensor.tolist()))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    load = loader(tmp_path_factory.mktemp("clean"))
    batch = contents(load({"clean.csv": CLEAN}, features=FEATURES))
    assert batch["ids"][:4] == [12, 2**53 + 1, 2**53, 12]
    assert batch["lengths"] == [1, 1, 0, 1, 1, 1, 1, 1, 1, 0]
    assert len(set(batch["ids"][4:])) == 4
    assert batch["numbers"] == [[1.5], [1234.25], [0], [-0.5], [3]]
    return batch


@pytest.fixture(params=["whole", "in splits"])
def splits(request, monkeypatch):
    if request.param == "in splits":
        monkeypatch.setattr(base, "PIECE_BYTES", 23)
        monkeypatch.setattr(text_decoding, "BLOCK_BYTES", 16)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_files_batches(load, clean, splits, form):
    files = FORMS[form]
    assert (
        contents(load(files, features=FEATURES, data={"train": next(iter(files)).split("/")[0]}))
        == clean
    )


def test_forms_that_need_a_config_key(load, clean, splits):
    for header in (None, NAMES):
        assert (
            contents(
                load({"d.csv": delimited(names=header)}, features=FEATURES, data={"columns": NAMES})
            )
            == clean
        )
    named = {"d.csv": delimited(changed("y", ["view", "Buy"].__getitem__))}
    assert contents(load(named, "tasks.y.positive=buy", features=FEATURES)) == clean
    file_format = {
        "separator": "~",
        "encoding": "cp850",
        "header_line": 2,
        "missing": ["?"],
        "decimal": ",",
    }
    odd = (
        CLEAN.splitlines()[0].replace(",", "~")
        + "\n"
        + delimited(GERMAN, delimiter="~", missing="?")
    ).encode("cp850")
    assert contents(load({"d.csv": odd}, features=FEATURES, data={"format": file_format})) == clean


def test_a_word_that_may_mean_missing_gets_a_note(load):
    (note,) = load({"d.csv": CLEAN}, features=FEATURES).report.warnings
    assert "NA in column 'city' is taken as a value" in note


def test_a_column_that_turns_to_text_and_to_windows_1252_very_late(load):
    rows = ("user,y\n" + "7,1\n" * 1_100_000 + "café,0\n").encode("cp1252")
    dataset = load({"d.csv": rows}, features={"user": {"type": "id"}})
    assert (len(dataset.sets["train"]), dataset.encoder.table_rows("user")) == (1_100_001, 2)


def test_a_folder_on_an_s3_server(load, clean, monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    settings = {
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "EC2_METADATA_DISABLED": "true",
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server.start()
    try:
        s3 = fsspec.filesystem("s3")
        s3.mkdir("shop")
        for name, content in FORMS["spark"].items():
            s3.pipe(f"shop/{name}", content.encode() if isinstance(content, str) else content)
        for path in ("d", "d/*/*/part-*"):
            assert (
                contents(load({}, features=FEATURES, data={"root": "s3://shop", "train": path}))
                == clean
            )
        with pytest.raises(UserError, match=r"data\.train: s3://shop/e does not exist"):
            load({}, features=FEATURES, data={"train": "s3://shop/e"})
    finally:
        server.stop()


BAD = (
    delimited(changed("note", "two\nlines of {}".format))
    + "1,x,dear,n,1\n2,x,1\n3,x,inf,n,1\n4,x,1,n,maybe\n"
)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"d.csv": BAD.replace("2,x,1\n", "")},
            "d.csv, line 12, column 'price': 'dear' is not a number",
        ),
        (
            {"d.csv": "title\n" + CLEAN + "2,x,1\n"},
            "d.csv, line 8: 3 values for 5 columns: '2,x,1'",
        ),
        ({"d.csv": CLEAN + '1,"x,1,n,1\n'}, "d.csv, line 7: a quote is never closed"),
        (
            {"d.csv": CLEAN + "1.23E+17,x,1,n,1\n"},
            "line 7, column 'user': .* a spreadsheet has dropped",
        ),
        (
            {"d.csv": 'user,city,price,y\n1,x,"1,234",1\n'},
            "line 2, column 'price': '1,234' .*format.decimal",
        ),
        ({"d.csv": "user;city;price;y\n1.000;x;1,5;1\n"}, "'user': '1.000' may be two ids"),
        ({"d.csv": delimited(names=None)}, "has no column 'user'.*If it has no header"),
        ({"d.jsonl": json_lines() + "\n{oops\n"}, "d.jsonl, line 7: not a JSON object"),
        (
            {"d.jsonl": json_lines() + '\n{"y": 3}\n'},
            "d.jsonl, line 7, column 'y': 3 is not a binary label",
        ),
        ({"d.parquet": parquet()[:-9]}, "d.parquet: not a whole Parquet file"),
        (
            {
                "d.parquet": parquet(
                    changed("price", lambda price: float("inf") if price == 3 else price)
                )
            },
            "row 5, column 'price': inf is infinite",
        ),
        ({"d.csv.gz": gzip.compress(CLEAN.encode())[:-12]}, "d.csv.gz: cannot be read to its end"),
        ({"d.csv": CLEAN + '1,x,1,"so,1\n2,x,1,a "b",0\n'}, "line 7: a quote is never closed"),
        (
            {"d.csv": "user;city;price;y\n1;x;1.234;1\n"},
            "line 2, column 'price': '1.234' .*format.decimal",
        ),
        ({"d.csv": CLEAN + ",,,only a note,\n"}, "line 7, column 'y': an empty value is no label"),
        ({"d.csv": CLEAN + "1,x,1,n,-1\n1,x,1,n,0\n"}, "column 'y': '-1' is a third label"),
        ({"d.xlsx": b"PK\x03\x04..."}, "Excel workbook"),
    ],
    ids=lambda value: value[-25:] if isinstance(value, str) else "",
)
def test_bad_input_is_reported_with_its_location(load, splits, files, message):
    with pytest.raises(UserError, match=message):
        load(files, features=FEATURES)


def test_bad_rows_can_be_skipped_and_are_counted(load, clean, splits):
    dataset = load({"d.csv": BAD}, "data.on_bad_row=skip", features=FEATURES)
    assert contents(dataset) == clean
    assert dataset.report.skipped_rows == 4
    assert "d.csv, line 1" in dataset.report.examples[0]


def test_limits_on_lines_and_lists(load):
    with pytest.raises(UserError, match="line 2: longer than 16,777,216 bytes"):
        load({"d.csv": "user,y\n" + "x" * 2**25}, features={"user": {"type": "id"}})
    with pytest.raises(
        UserError, match=r"line 2, column 'user': 100001 values are more than the 100,000"
    ):
        load(
            {"e.csv": "user,y\n" + "x|" * 100_000 + "x,1\n"},
            features={"user": {"type": "id", "separator": "|"}},
        )


def test_a_decimal_comma_shows_after_a_no_break_space(read):
    (block,) = read("d.csv", 'x,y\n"1\N{NO-BREAK SPACE}234,5",1\n', ["x"], numeric={"x"})
    assert block.columns["x"].to_pylist() == ["1234.5"]


def test_a_thousands_comma_does_not_merge_ids():
    codes = id_codes(pa.array(["1", "1,0", "1.000", "1,000", "1,001", "1000,000", "1000"])).tolist()
    assert [codes.index(code) for code in codes] == [0, 0, 0, 3, 4, 5, 5]
