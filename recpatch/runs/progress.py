"""How far a run has come."""

from dataclasses import dataclass, field

from recpatch.runs.metrics_log import Record


@dataclass
class Progress:
    # The data position and the schedule follow from the step, and early stopping from the records.
    step: int = 0
    evaluations: list[Record] = field(default_factory=list)
    elapsed_s: float = 0.0

    @property
    def evaluation(self) -> Record | None:
        """That of this very step."""
        return next((r for r in self.evaluations[-1:] if r["step"] == self.step), None)

    def includes(self, record: Record) -> bool:
        if record["split"] == "eval":
            return bool(self.evaluations) and record["step"] <= self.evaluations[-1]["step"]
        return record["split"] == "train" and record["step"] <= self.step
