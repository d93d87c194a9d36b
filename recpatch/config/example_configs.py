"""The example configs, which an installed package has inside it and a checkout beside it."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def or_shipped(path: Path, as_written: Path) -> Path:
    """`configs/NAME.yaml` is the example of that name, where the user has no such file."""
    if path.exists() or as_written.parent != Path("configs"):
        return path
    places = (root / as_written for root in (_PACKAGE, _PACKAGE.parent))
    return next(filter(Path.is_file, places), path)
