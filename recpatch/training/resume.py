"""Whether a config may go on with what its folder holds."""

from pathlib import Path
from typing import Any

from recpatch.config.resume_diff import describe_changes, effective_changes, forbidden_changes
from recpatch.config.schema.root import Config
from recpatch.data.prepare.dataset import Dataset
from recpatch.errors import UserError
from recpatch.runs.run_folder import result_of
from recpatch.runs.trainer_state import TrainerCheckpoint
from recpatch.training.early_stopping import should_stop

_REMEDY = "set a new output_dir, and train.warm_start to begin from this run's weights"


def check_resumable(config: Config, saved: TrainerCheckpoint | None) -> None:
    folder = Path(config.output_dir)
    if saved is None and result_of(folder):
        raise UserError(
            f"{folder} holds a finished run of another config or data; set a new output_dir"
        )
    if saved and (changes := forbidden_changes(saved.config, config)):
        raise UserError(
            f"{folder} holds a run that cannot go on with this config: "
            f"{describe_changes(changes)}. Undo that, or {_REMEDY}"
        )


def existing_result(
    config: Config, dataset: Dataset, saved: TrainerCheckpoint
) -> dict[str, Any] | None:
    """The folder's result if the config asks for nothing more, or None if there is work to do."""
    folder, done = Path(config.output_dir), saved.progress.step
    if dataset.fingerprint != saved.fingerprint:
        moved = " (data.root is another)" if config.data.root != saved.config.data.root else ""
        raise UserError(f"the data has changed since {folder} began{moved}; {_REMEDY}")
    total, result = config.train.total_steps(len(dataset.training_rows())), result_of(folder)
    if result is None and total < done:
        key = "max_steps" if config.train.max_steps else "epochs"
        raise config.error(("train", key), f"that is {total:,} steps; {folder} has taken {done:,}")
    is_over = should_stop(config, saved.progress.evaluations)
    if result is None or (total > result["steps"] and not is_over):
        return None
    if changes := effective_changes(saved.config, config):
        length = "max_steps, which overrides epochs," if config.train.max_steps else "epochs"
        more = f"train.{'early_stopping.patience' if is_over else length}"
        raise UserError(
            f"{folder} holds a finished run of another config: {describe_changes(changes)}. "
            f"Raise {more} to go on with it, or set a new output_dir"
        )
    return result
