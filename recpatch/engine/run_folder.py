"""The files of a run. Only the first rank touches them."""

import fcntl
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
# Marks a folder as a run of ours, says which data it read, and is locked while the run lives.
_MARKER = "run.json"
_OWN_FILES = ("config.yaml", "metrics.jsonl", "result.json", "checkpoints", "tensorboard")


def finished_result(config: Config, data_key: str) -> dict[str, Any] | None:
    """The result of this very run, if its folder has one. Refuses to overwrite anything else."""
    folder = Path(config.output_dir)
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise config.mistake(("output_dir",), f"cannot write inside {nearest}")
    if not (folder / _MARKER).exists():
        for name in filter(lambda name: (folder / name).exists(), _OWN_FILES):
            raise UserError(f"a run would overwrite {folder / name}; set another output_dir")
    if not (folder / "result.json").exists():
        return None
    if (folder / "config.yaml").read_text("utf-8") != dump_config(config):
        raise UserError(f"{folder} holds a finished run of another config; set a new output_dir")
    if json.loads((folder / _MARKER).read_text())["data"] != data_key:
        raise UserError(f"the data has changed since {folder} finished; set a new output_dir")
    return json.loads((folder / "result.json").read_text("utf-8"))


class RunFolder:
    def __init__(self, config: Config, data_key: str) -> None:
        self.path = Path(config.output_dir)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._marker = (self.path / _MARKER).open("a")
            fcntl.flock(self._marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._marker.truncate(0)
            marker = {"format_version": FORMAT_VERSION, "data": data_key}
            print(json.dumps(marker), file=self._marker, flush=True)
            self._metrics = (self.path / "metrics.jsonl").open("w", encoding="utf-8")
            _write_whole(self.path / "config.yaml", dump_config(config))
        except BlockingIOError:
            raise UserError(f"another run is using {self.path}; set another output_dir") from None
        except OSError as error:
            raise config.mistake(("output_dir",), f"cannot write there: {error}") from None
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
        self._marker.close()


def scalars(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict | list):
            parts = value if isinstance(value, dict) else {str(n): v for n, v in enumerate(value)}
            yield from scalars(parts, f"{prefix}{key}/")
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
