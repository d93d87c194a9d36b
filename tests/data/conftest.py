import numpy as np
import pytest

from recpatch.config_io.loader import load_config
from recpatch.data.collate import rank_batch
from recpatch.data.dataset import prepare_dataset
from recpatch.data.prepare.resolve_config import open_source


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


def loader(tmp_path):
    """Return a function that writes files, and prepares them under a config of some sections."""

    def load(files, *overrides, **sections):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        data = {
            "root": str(tmp_path),
            "train": next(iter(files), "rows.csv"),
            "split": {},
            **sections.pop("data", {}),
        }
        config = {
            "output_dir": str(tmp_path / "run"),
            "tasks": {"y": {"type": "binary"}},
            "model": {"type": "deepfm"},
        }
        return prepare_dataset(
            open_source(load_config({**config, **sections, "data": data}, overrides))
        )

    return load


def everything(dataset, name="train"):
    rows = dataset.sets[name]
    return rank_batch(dataset.encoder.layout, rows, np.arange(len(rows)), 0, 1)
