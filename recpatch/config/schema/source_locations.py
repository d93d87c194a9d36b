"""Where each key of a config was written."""

from dataclasses import dataclass, field

from recpatch.config.schema.base import KeyPath
from recpatch.errors import UserError


@dataclass
class SourceLocations:
    """Left out of comparisons: a config is the same wherever it was written."""

    source: str = field(default="the config", compare=False)
    places: dict[KeyPath, str] = field(default_factory=dict, compare=False)

    def error(self, path: KeyPath, problem: str) -> UserError:
        """Placed where `path` was written, or else the nearest key above it."""
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        place = next((self.places[p] for p in prefixes if p in self.places), self.source)
        dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:]
        return UserError(": ".join(filter(None, [place, dotted, problem])))
