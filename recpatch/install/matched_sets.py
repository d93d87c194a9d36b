"""The releases that work together. None of the three packages says so to pip."""

from typing import NamedTuple


class MatchedSet(NamedTuple):
    torchrec: str
    torch: str
    fbgemm: str


PINNED = MatchedSet("1.8.0", "2.13.0", "1.8.0")

MATCHED_SETS = (
    MatchedSet("1.1.0", "2.6.0", "1.1.0"),
    MatchedSet("1.2.0", "2.7.1", "1.2.0"),
    MatchedSet("1.3.0", "2.8.0", "1.3.0"),
    MatchedSet("1.4.0", "2.9.1", "1.4.2"),
    MatchedSet("1.5.1", "2.10.0", "1.5.0"),
    MatchedSet("1.6.1", "2.11.0", "1.6.0"),
    MatchedSet("1.7.0", "2.12.0", "1.7.0"),
    PINNED,
    MatchedSet("1.9.2", "2.14.1", "1.9.0"),
)

# TorchRec goes in with --no-deps, or it would bring the CUDA fbgemm along. These are its others.
TORCHREC_REQUIREMENTS = ("tensordict", "torchmetrics==1.0.3", "tqdm", "pyre-extensions")

Release = tuple[int, ...]


def release(version: str) -> Release:
    """The major and minor number: (2, 13) for "2.13.0+cpu"."""
    return tuple(int(part) for part in version.split("+")[0].split(".")[:2] if part.isdigit())
