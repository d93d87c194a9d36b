"""Where each key of a config was written, so that an error can name the file and the line."""

from dataclasses import dataclass, field

from recpatch.config.schema.base import KeyPath
from recpatch.errors import UserError


@dataclass
class SourceLocations:
    """Left out of comparisons, since a config is the same wherever it was written."""

    source: str = field(default="the config", compare=False)
    by_key: dict[KeyPath, str] = field(default_factory=dict, compare=False)

    def error(self, path: KeyPath, problem: str) -> UserError:
        """Make an error that points to the key at `path`, or else to the nearest key above it."""
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        location = next((self.by_key[p] for p in prefixes if p in self.by_key), self.source)
        dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:]
        return UserError(": ".join(filter(None, [location, dotted, problem])))
