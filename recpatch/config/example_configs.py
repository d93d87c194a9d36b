"""Find the example configs. An installed package has them inside it, and a checkout beside it."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def or_shipped(path: Path, as_written: Path) -> Path:
    """Return `path`, or the shipped example if there is no such file.

    `as_written` is the path as the user gave it. Only `configs/NAME.yaml` can name an example.
    """
    if path.exists() or as_written.parent != Path("configs"):
        return path
    for root in (_PACKAGE, _PACKAGE.parent):
        if (root / as_written).is_file():
            return root / as_written
    return path
