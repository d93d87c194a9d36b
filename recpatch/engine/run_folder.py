"""The files of a run. Only the first rank touches them."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from recpatch.config.loading import dump_config
from recpatch.config.schema import Config
from recpatch.errors import UserError

FORMAT_VERSION = 1
_OWN_FILES = ("config.yaml", "metrics.jsonl", "result.json", "checkpoints", "tensorboard")


def finished_result(config: Config) -> dict[str, Any] | None:
    """The result of this very config, if its folder has one. Refuses to overwrite anything else."""
    folder = Path(config.output_dir)
    if (folder / "result.json").exists():
        saved = folder / "config.yaml"
        if saved.exists() and saved.read_text("utf-8") == dump_config(config):
            return json.loads((folder / "result.json").read_text("utf-8"))
        raise UserError(f"{folder} holds a finished run of another config; set a new output_dir")
    if not (folder / "metrics.jsonl").exists():
        for name in filter(lambda name: (folder / name).exists(), _OWN_FILES):
            raise UserError(f"a run would overwrite {folder / name}; set another output_dir")
    return None


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.path = Path(config.output_dir)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._metrics = (self.path / "metrics.jsonl").open("w", encoding="utf-8")
            _write_whole(self.path / "config.yaml", dump_config(config))
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {self.path}: {error.strerror}") from None
        for unfinished in ("checkpoints", "tensorboard"):
            shutil.rmtree(self.path / unfinished, ignore_errors=True)
        self._board = SummaryWriter(str(self.path / "tensorboard"))

    def log(self, record: dict[str, Any]) -> None:
        self._metrics.write(json.dumps(_finite(record)) + "\n")
        self._metrics.flush()
        for name, value in scalars(record):
            if name not in ("step", "elapsed_s"):
                self._board.add_scalar(f"{record['split']}/{name}", value, record["step"])

    def finish(self, result: dict[str, Any]) -> None:
        _write_whole(self.path / "result.json", json.dumps(_finite(result), indent=2) + "\n")

    def close(self) -> None:
        self._metrics.close()
        self._board.close()


def scalars(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield prefix + key, value


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_whole(path: Path, text: str) -> None:
    unfinished = path.with_name(f".{path.name}")
    unfinished.write_text(text, "utf-8")
    os.replace(unfinished, path)
