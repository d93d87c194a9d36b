"""Keep the newest whole model of a bundle's folder."""

import asyncio
import gc
import weakref
from contextlib import suppress
from pathlib import Path

from recpatch.bundle.loading import version_of
from recpatch.serving.metrics import Metrics
from recpatch.serving.served_model import ServedModel
from recpatch.utils.exit_codes import print_error
from recpatch.utils.formatting import printable

_POLL_S = 0.5


class Reloader:
    def __init__(self, path: Path, allow_code: bool, metrics: Metrics) -> None:
        # An export may replace the working folder, and a relative path would then lead nowhere.
        self._path = path.absolute()
        self._allow_code = allow_code
        self._metrics = metrics
        # Taken before each load, so that no change during it is missed.
        self._version = version_of(path)
        self.model = ServedModel(path, allow_code, metrics)
        # Why the folder's bundle is not the one that is served.
        self.error: str | None = None
        self._has_dropped_model = False
        metrics.step.set_function(lambda: self.model.manifest.step)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            if self._has_dropped_model:
                # Its reference cycles would keep its files on the disk.
                self._has_dropped_model = False
                gc.collect()
            with suppress(OSError):  # A log that nobody reads any more must not end the watch.
                await asyncio.to_thread(self.reload_if_changed)

    def reload_if_changed(self) -> None:
        version = version_of(self._path)
        if version == self._version:
            return
        self._version = version
        try:
            model = ServedModel(self._path, self._allow_code, self._metrics)
        except Exception as error:  # A user's own model may raise anything.
            self._metrics.reloads.labels("failed").inc()
            self.error = str(error) or repr(error)
            print_error(RuntimeError(f"keeping the old model: {self.error}"))
        else:
            weakref.finalize(self.model, setattr, self, "_has_dropped_model", True)
            self._metrics.reloads.labels("loaded").inc()
            self.error = None
            self.model = model
            step = model.manifest.step
            print(printable(f"Took up the model of step {step:,} from {self._path}"), flush=True)
