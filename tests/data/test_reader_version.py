"""Runs and bundles without `data.reader_version` keep the ids that they were trained on."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from recpatch.bundle.manifest import MANIFEST_FILE, Manifest, portable
from recpatch.config.loader import load_config
from recpatch.config.run_defaults import as_saved, with_defaults
from recpatch.data.features.inference_encoder import InferenceEncoder
from recpatch.data.io.chunk import Chunk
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
