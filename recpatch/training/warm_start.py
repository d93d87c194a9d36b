"""`train.warm_start`: begin a run from an older one, or from a file of weights."""

import pickle
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from recpatch.checkpoint.api import gather_load_notes, open_checkpoint
from recpatch.checkpoint.folder import is_complete
from recpatch.checkpoint.model_state import ModelState
from recpatch.checkpoint.reader import InMemoryReader, TensorReader
from recpatch.config.schema.root import Config
from recpatch.data.features.encoder_warm_start import EncoderWarmStart
from recpatch.data.prepare.dataset import Dataset
from recpatch.distributed.world import World
from recpatch.runs.checkpoint_manager import open_run
from recpatch.runs.run_folder import is_run
from recpatch.runs.trainer_state import TrainerCheckpoint
from recpatch.training.warm_start_matching import match_by_name, match_runs
from recpatch.utils.filesystem import describe_missing
from recpatch.utils.formatting import format_table, printable

if TYPE_CHECKING:
    from recpatch.sharding.sharded_model import ShardedModel


class WarmStart:
    """Collective."""

    def __init__(self, config: Config, world: World) -> None:
        self._config, self._world = config, world
        self._path = Path(config.train.warm_start or "")
        self._run: TrainerCheckpoint | None = None
        self._source = self._open()
        self.inheritance = EncoderWarmStart.of(self._run.encoder) if self._run else None

    def load_into(self, model: "ShardedModel", dataset: Dataset) -> list[str]:
        """Returns the lines that say what was loaded."""
        encoder = dataset.encoder
        with self._world.failures.fail_together():
            live = ModelState(model.module, model.optimizers.dense)
            if self._run:
                found = match_runs(self._run.encoder, encoder)
            else:
                found = match_by_name(encoder, self._source)
            if not found.matches:
                problem = f"nothing in {self._path} fits the model: {found.hint}"
                raise self._config.error(("train", "warm_start"), problem)
            own = {key: found.matches[key] for key in live.keys if key in found.matches}
            changes = live.restore(self._source, own)
            model.restart_statistics({})
            for name in filter(self._has_newer_vectors, dataset.pretrained):
                model.write_pretrained({name: dataset.pretrained[name]})
                found.notes.append(f"{name} takes the vectors of its pretrained file over the old")
        notes = [*found.notes, *gather_load_notes(changes, self._world.control)[1]]
        return [
            printable(f"Warm start from {self._path}"),
            format_table(["part", "loaded"], found.report) + "\n",
            *(printable(f"Note: {note}.") for note in notes),
        ]

    def _has_newer_vectors(self, name: str) -> bool:
        """Otherwise the old run has learned on from the same file."""
        now, was = self._config.id_features[name], self._run and self._run.config.features.get(name)
        return now.frozen or now.pretrained != getattr(was, "pretrained", None)

    def _open(self) -> TensorReader:
        path, world = self._path, self._world
        with world.failures.fail_together():
            if not path.exists():
                raise self._config.error(("train", "warm_start"), describe_missing(path))
            if path.is_file():
                return InMemoryReader(self._read_weights())
            if not is_complete(path) and not is_run(path):
                problem = f"{path} is neither a run's folder nor a checkpoint"
                raise self._config.error(("train", "warm_start"), problem)
        if is_complete(path):
            checkpoint = open_checkpoint(path, world.control)
            self._run = TrainerCheckpoint.of(checkpoint)
            return checkpoint
        self._run = open_run(path, world)
        return self._run.checkpoint

    def _read_weights(self) -> dict[str, torch.Tensor]:
        try:
            with self._path.open("rb") as file:
                is_safetensors = file.read(9)[8:] == b"{"
            if is_safetensors:
                found: Any = load_file(self._path)
            else:
                can_map = zipfile.is_zipfile(self._path)
                found = torch.load(self._path, "cpu", weights_only=True, mmap=can_map)
        except (OSError, RuntimeError, EOFError, LookupError, SafetensorError, pickle.PickleError):
            found = None
        for wrapper in ("state_dict", "model_state_dict", "model"):
            if isinstance(found, dict) and isinstance(found.get(wrapper), dict):
                found = found[wrapper]
        if not isinstance(found, dict):
            problem = (
                f"{self._path} is neither a safetensors file nor a state_dict of plain tensors"
            )
            raise self._config.error(("train", "warm_start"), problem)
        return {f"model.{key}": value for key, value in found.items() if torch.is_tensor(value)}
