"""Runs and bundles without `data.reader_version` keep the ids that they were trained on."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from recpatch.bundle.manifest import MANIFEST_FILE, Manifest, portable
from recpatch.config.loader import load_config
from recpatch.config.run_defaults import as_saved, with_defaults
from recpatch.data.features.inference_encoder import InferenceEncoder
from recpatch.data.features.serving_context import ServingContext
from recpatch.data.io.chunk import Chunk
from recpatch.data.mmap_arrays import map_arrays
from recpatch.data.prepare.dataset import prepare_dataset
from recpatch.data.prepare.resolve_config import open_source

ROWS = pa.table(
    {"tags": ["[\"Children's\", 'Food, Drink']", "['Food']"], "user": [b"a", b"\xff"], "y": [0, 1]}
)
# The release before the key existed gave this for ROWS.
RELEASED_FINGERPRINT = "4fc060db4cc09919"


@pytest.fixture
def config(tmp_path):
    pyarrow.parquet.write_table(ROWS, tmp_path / "d.parquet")
    return load_config(
        {
            "output_dir": str(tmp_path / "run"),
            "data": {"root": str(tmp_path), "train": "d.parquet", "split": {}},
            "features": {"tags": {"type": "id", "is_list": True}, "user": {"type": "id"}},
            "tasks": {"y": {"type": "binary"}},
            "model": {"type": "deepfm"},
        }
    )


def test_only_a_resumed_run_keeps_the_released_fingerprint(config):
    source = open_source(config)

    def fingerprint(config):
        return prepare_dataset(source.with_config(config)).fingerprint

    assert fingerprint(with_defaults(config, as_saved(config))) == RELEASED_FINGERPRINT
    assert fingerprint(config) != RELEASED_FINGERPRINT
    assert fingerprint(as_saved(with_defaults(config))) == fingerprint(config)


@pytest.mark.parametrize("complete", [as_saved, with_defaults])
def test_scoring_finds_the_ids_of_training(config, complete):
    dataset = prepare_dataset(open_source(complete(config)))
    rows = InferenceEncoder(dataset.encoder, [], None, False).encode(Chunk.in_memory("t", ROWS))
    assert sorted(rows.matrices["ids"].ravel()) == [0, 1]
    assert set(rows.bags["tags"].values) == {0, 1, 2}


@pytest.mark.parametrize(
    ("times", "history_lengths"),
    [
        ([17 * 10**17 + step for step in (2, 1, 0)], [0, 0, 0]),
        ([20_240_132, 20_240_131, 18_000_000], [2, 1, 0]),
    ],
    ids=["nanoseconds tie", "counts may look like dates"],
)
def test_version_1_keeps_its_order_of_times(load, tmp_path, times, history_lengths):
    rows = pa.table({"user": [1] * 3, "item": [1, 2, 3], "time": times, "y": [0, 1, 0]})
    pyarrow.parquet.write_table(rows, tmp_path / "log.parquet")
    data = {"train": "log.parquet", "history": {"user": "user", "time": "time"}}
    features = {"item": {"type": "id"}, "past": {"type": "history", "of": "item"}}
    dataset = load({}, "data.reader_version=1", data=data, features=features)
    histories = ServingContext.from_arrays(map_arrays(dataset.context_file)).histories
    encoder = InferenceEncoder(dataset.encoder, [], histories, False)
    for encoded in (dataset.sets["train"], encoder.encode(Chunk.in_memory("t", rows))):
        assert [stop - start for start, stop in encoded.matrices["spans"]] == history_lengths


def test_a_bundle_stores_its_version_and_one_without_has_the_first(config, tmp_path):
    def loaded_version():
        return Manifest.load(tmp_path, allow_code=False).config.data.reader_rules

    for saved, version in ((as_saved(config), 1), (config, 2)):
        Manifest(portable(saved), 1, []).save(tmp_path)
        assert loaded_version() == version
    contents = json.loads((tmp_path / MANIFEST_FILE).read_text())
    del contents["config"]["data"]["reader_version"], contents["checksum"]
    (tmp_path / MANIFEST_FILE).write_text(json.dumps({**contents, "format_version": 1}))
    assert loaded_version() == 1
