"""The extras, which need code: `cuda` comes from the one table of matched sets."""

import runpy
from pathlib import Path

from setuptools import setup

pinned = runpy.run_path(str(Path(__file__).parent / "recpatch/install/matched_sets.py"))["PINNED"]

setup(
    extras_require={
        "cuda": [
            f"torch=={pinned.torch}",
            f"torchrec=={pinned.torchrec}",
            f"fbgemm-gpu=={pinned.fbgemm}",
        ],
        "s3": ["s3fs"],
        "test": ["moto[s3,server]>=5", "s3fs", "pytest>=8", "pytest-xdist>=3", "scikit-learn>=1.4"],
        # Pinned, so that a new lint rule cannot fail a commit that changed nothing.
        "lint": [
            "import-linter==2.18",
            "mypy==2.5.0",
            "ruff==0.17.8",
            "types-PyYAML",
            "types-tqdm",
        ],
    }
)
