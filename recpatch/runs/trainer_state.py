"""What the trainer saves beside the model, so that a checkpoint explains itself."""

from dataclasses import asdict
from typing import Any

from recpatch.checkpoint.dcp import SavedCheckpoint
from recpatch.checkpoint.serialization import unpack
from recpatch.config.schema.root import Config
from recpatch.data.features.encoder import Encoder
from recpatch.data.features.encoder_warm_start import EncoderWarmStart
from recpatch.data.prepare.dataset import Dataset
from recpatch.errors import UserError
from recpatch.runs.progress import Progress
from recpatch.runs.run_folder import FORMAT_VERSION

_KEY = "recpatch_run"


def describe_run(
    config: Config, dataset: Dataset, progress: Progress, parts: dict[str, Any]
) -> dict[str, Any]:
    """`parts` holds what other parts of the trainer want back."""
    return {
        _KEY: FORMAT_VERSION,
        "config": config.model_dump(exclude_none=True),
        "fitted": dataset.encoder.fitted,
        "data": {"fingerprint": dataset.fingerprint, "inherited": dataset.inherited},
        "progress": asdict(progress),
        "parts": parts,
    }


class TrainerCheckpoint:
    def __init__(self, checkpoint: SavedCheckpoint, extra: dict[str, Any]) -> None:
        if extra[_KEY] > FORMAT_VERSION:
            raise UserError(f"{checkpoint.folder} takes a newer recpatch")
        self.checkpoint, self.config = checkpoint, Config.model_validate(extra["config"])
        self.encoder = Encoder(self.config, extra["fitted"])
        self.progress, self.parts = Progress(**extra["progress"]), extra["parts"]
        self.fingerprint: str = extra["data"]["fingerprint"]
        # Its own encoder holds all that it inherited, so the older run need not be there any more.
        inherited = extra["data"]["inherited"]
        self.inheritance = EncoderWarmStart(inherited, self.encoder) if inherited else None

    @classmethod
    def of(cls, checkpoint: SavedCheckpoint) -> "TrainerCheckpoint | None":
        """None for the checkpoint of a user's own pipeline."""
        extra = unpack(checkpoint.metadata["extra"], checkpoint)
        return cls(checkpoint, extra) if isinstance(extra, dict) and _KEY in extra else None
