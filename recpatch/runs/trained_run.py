"""A run, opened to use its model."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from recpatch.config.loader import with_overrides
from recpatch.config.schema.root import Config
from recpatch.data.features import serving_context
from recpatch.data.features.encoder import Encoder
from recpatch.data.io.side_table_file import SideTableFile
from recpatch.data.io.source import open_side_tables
from recpatch.data.mmap_arrays import map_arrays
from recpatch.data.prepare.dataset import Dataset, prepare_dataset
from recpatch.data.prepare.parse_files import Heartbeat
from recpatch.distributed.world import World
from recpatch.errors import UserError
from recpatch.runs.checkpoint_manager import open_run
from recpatch.runs.run_folder import result_of
from recpatch.utils.filesystem import FileInfo, find_files, is_url, joined

_OWN_JSON = r"(run|result(-step-\d+)?|state|complete|arrays|report)\.json"
_SETTABLE = (
    *(f"data.{key}" for key in ("root", "train", "eval", "test", "cache", "join")),
    *(f"data.{key}" for key in ("columns", "format", "on_bad_row")),
    *("train.batch_size", "train.threads", "train.timeout_s", "sharding"),
    *("model.tensor_parallel", "model.expert_parallel"),
)


class TrainedRun:
    def __init__(self, folder: Path, overrides: Iterable[str], world: World) -> None:
        """Collective."""
        self.folder, self.saved = folder, open_run(folder, world)
        self.step = self.saved.progress.step
        with world.failures.fail_together():
            for key in (override.partition("=")[0] for override in overrides):
                if not f"{key}.".startswith(tuple(f"{settable}." for settable in _SETTABLE)):
                    raise UserError(
                        f"cannot set {key} of a trained run, but {', '.join(_SETTABLE)}"
                    )
            here = self.saved.config.model_copy(update={"output_dir": str(folder)})
            self.config: Config = with_overrides(here, overrides, str(folder / "config.yaml"))
        self.encoder = Encoder(self.config, self.saved.encoder.fitted)
        if world.rank == 0 and not result_of(folder):
            print(
                f"Note: the run is unfinished; this is its model of step {self.step:,}.", flush=True
            )

    @cached_property
    def context(self) -> serving_context.Context:
        if not (self.folder / serving_context.FILE).exists():
            raise UserError(f"{self.folder} lacks its {serving_context.FILE}")
        return serving_context.Context.from_arrays(map_arrays(self.folder / serving_context.FILE))

    def check_output(self, output: Path, inputs: Iterable[FileInfo] = ()) -> None:
        """An older output is replaced, but never the data or a part of the run."""
        if not output.exists():
            return
        read = list(inputs)
        for config in (self.config, self.saved.config):
            for path in (
                path
                for path in config.files().values()
                if not is_url(joined(config.data.root, path))
            ):
                with suppress(UserError):  # It need not be there any more.
                    read += find_files(config.data.root, path)
        if any(os.path.exists(file.name) and output.samefile(file.name) for file in read):
            raise UserError(f"{output} is the input, or data of the run; choose another --output")
        if output.resolve().is_relative_to(self.folder.resolve()) and re.fullmatch(
            _OWN_JSON, output.name
        ):
            raise UserError(f"{output} is a part of the run; choose another --output")

    def side_tables(self) -> list[SideTableFile]:
        with self.reading_data():
            return open_side_tables(self.config)

    @contextmanager
    def reading_data(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            hint = "; if the data has moved, add --set data.root=FOLDER"
            raise UserError(f"{error}{hint * ('does not exist' in str(error))}") from None

    def dataset(self, heartbeat: Heartbeat = lambda status: None) -> Dataset:
        """The rows that it was trained and evaluated on."""
        with self.reading_data():
            found = prepare_dataset(self.config, heartbeat, self.saved.inheritance)
        if found.fingerprint != self.saved.fingerprint:
            raise UserError(f"the data has changed since {self.folder} was trained")
        return found
