"""What to tell the user about the files, once they are read."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

_MAX_EXAMPLES = 3
_FILE = "report.json"


@dataclass
class ReadingReport:
    """Caches store it under these field names."""

    skipped_rows: int = 0
    # Descriptions of a few of the skipped rows.
    examples: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: int = 0
    # For each side table, how many of the rows found their key in it.
    matches: dict[str, int] = field(default_factory=dict)
    # What is almost surely a mistake.
    warnings: list[str] = field(default_factory=list)

    def add(self, other: "ReadingReport") -> None:
        self.skipped_rows += other.skipped_rows
        self.rows += other.rows
        matches = Counter(self.matches)
        matches.update(other.matches)
        self.matches = dict(matches)
        self.examples = [*self.examples, *other.examples][:_MAX_EXAMPLES]
        self.notes = list(dict.fromkeys([*self.notes, *other.notes]))
        self.warnings += other.warnings

    def lines(self) -> list[str]:
        lines = []
        if self.skipped_rows:
            lines.append(f"Skipped {self.skipped_rows:,} bad rows, such as:")
        lines += [f"  {example}" for example in self.examples]
        lines += [f"Note: {note}." for note in self.notes]
        for name, count in self.matches.items():
            if unmatched := self.rows - count:
                lines.append(f"Note: {unmatched:,} of {self.rows:,} rows have no match in {name}.")
        return lines + [f"Warning: {warning}." for warning in self.warnings]

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "ReadingReport":
        return cls(**json.loads((folder / _FILE).read_text()))
