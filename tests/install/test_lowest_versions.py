"""The pins of `make test-lowest`."""

import tomllib

import pytest

from scripts.lowest_versions import lowest_versions
from tests.support.runs import ROOT


def test_the_bounds_of_what_users_install_become_pins():
    requirements = [
        "numpy<3,>=1.24",
        "torch>=2.6",
        'uvicorn[standard]>=0.30; extra == "serve"',
        'pytest>=8; extra == "test"',
    ]
    assert lowest_versions(requirements) == ["numpy==1.24", "uvicorn==0.30"]
    with pytest.raises(ValueError, match="s3fs declares no lowest version"):
        lowest_versions(['s3fs; extra == "s3"'])


def test_every_dependency_but_torch_is_pinned():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert len(lowest_versions(dependencies)) == len(dependencies) - 1
