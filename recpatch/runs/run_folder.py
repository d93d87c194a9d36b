"""Who may write in a run's folder, and its config and result. Only the first rank writes."""

import fcntl
import json
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from recpatch.config.loader import dump_config
from recpatch.config.schema.root import Config
from recpatch.data.features import serving_context
from recpatch.data.prepare.dataset import Dataset
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.utils.atomic_io import atomic_write, atomic_write_text, writing_to

FORMAT_VERSION = 1
# Marks a folder as a run of ours, and says which files it read.
_MARKER = "run.json"
_LOCK, _RESULT = ".lock", "result.json"
_OWN_FILES = (
    "config.yaml",
    "metrics.jsonl",
    _RESULT,
    "checkpoints",
    "tensorboard",
    "report.html",
    "profile",
    serving_context.FILE,
)
# NFS goes on believing for so long that a file is not there.
_SHARED_STORAGE_LAG_S = 65


@contextmanager
def locked(config: Config, world: World) -> Iterator[None]:
    """Collective. No other run can use the folder meanwhile. The lock goes with its process."""
    folder = Path(config.output_dir)
    with ExitStack() as stack:
        with world.failures.fail_together():
            if world.rank == 0:
                _check_free(config)
                with writing_to(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    lock = stack.enter_context((folder / _LOCK).open("a"))
                    try:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        problem = (
                            f"another run is using {folder}; stop it, or set another output_dir"
                        )
                        raise UserError(problem) from None
        with world.failures.fail_together():
            deadline = time.monotonic() + _SHARED_STORAGE_LAG_S
            while not (folder / _LOCK).exists():
                if time.monotonic() > deadline:
                    problem = f"rank {world.rank} cannot see {folder}; it must be on shared storage"
                    raise config.error(("output_dir",), problem)
                time.sleep(0.2)
        yield


def is_run(folder: Path) -> bool:
    if not (folder / _MARKER).is_file():
        return False
    if (version := _read(folder / _MARKER).get("format_version", 0)) > FORMAT_VERSION:
        raise UserError(f"{folder} has format {version}, which takes a newer recpatch")
    return True


def result_of(folder: Path) -> dict[str, Any] | None:
    return _read(folder / _RESULT) if (folder / _RESULT).exists() else None


def result_of_the_same_run(config: Config, data_key: str) -> dict[str, Any] | None:
    folder = Path(config.output_dir)
    if not (result := result_of(folder)) or not (folder / "config.yaml").exists():
        return None
    has_config = (folder / "config.yaml").read_text("utf-8") == dump_config(config)
    return result if has_config and _read(folder / _MARKER).get("data") == data_key else None


def steps_of_earlier_results(folder: Path) -> set[int]:
    results = map(_read, folder.glob("result-step-*.json"))
    return {result.get("best_step", result["steps"]) for result in results}


def begin(config: Config, dataset: Dataset) -> None:
    """A finished run that is to go on keeps its result and its config under other names."""
    folder = Path(config.output_dir)
    if result := result_of(folder):
        for path in (folder / "config.yaml", folder / _RESULT):
            kept = path.with_stem(f"{path.stem}-step-{result['steps']}")
            if path.exists() and not kept.exists():
                atomic_write_text(kept, path.read_text("utf-8"))
        (folder / _RESULT).unlink()
    marker = {"format_version": FORMAT_VERSION, "data": dataset.key}
    atomic_write_text(folder / _MARKER, json.dumps(marker) + "\n")
    with atomic_write(folder / serving_context.FILE) as copy:
        shutil.copyfile(dataset.context_file, copy)
    atomic_write_text(folder / "config.yaml", dump_config(config))


def finish(folder: Path, result: dict[str, Any]) -> None:
    atomic_write_text(folder / _RESULT, json.dumps(finite(result), indent=2) + "\n")


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _check_free(config: Config) -> None:
    folder = Path(config.output_dir)
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise config.error(("output_dir",), f"cannot write inside {nearest}")
    for name in _OWN_FILES if not is_run(folder) else ():
        if (folder / name).exists():
            raise UserError(f"a run would overwrite {folder / name}; set another output_dir")


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8")))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged, or not of a run") from None
