"""The part of the trainer's state that says how far a run has come."""

from dataclasses import dataclass, field

from recpatch.runs.metrics_log import Record


@dataclass
class Progress:
    """The steps taken, the evaluations made and the time spent.

    The position in the data and the learning rate follow from the step, and the state of early
    stopping follows from the evaluations. Checkpoints store the fields by name.
    """

    step: int = 0
    evaluations: list[Record] = field(default_factory=list)
    elapsed_s: float = 0.0

    @property
    def evaluation(self) -> Record | None:
        """The evaluation at the current step, or None if there is none yet."""
        if self.evaluations and self.evaluations[-1]["step"] == self.step:
            return self.evaluations[-1]
        return None

    def includes(self, record: Record) -> bool:
        """Return whether `record` was logged before this point, so a resumed run keeps it."""
        if record["split"] == "train":
            return record["step"] <= self.step
        if record["split"] == "eval" and self.evaluations:
            return record["step"] <= self.evaluations[-1]["step"]
        return False
