"""Import torch or TorchRec, or else point to the doctor in one line."""

import logging
import sys
import warnings
from importlib import import_module

from recpatch.errors import BrokenInstallation
from recpatch.install.diagnosis import mismatches, version_problems


def require(module: str) -> None:
    if sys.modules.get(module):
        return
    # A mismatched FBGEMM may crash the process instead of raising.
    if module != "torch" and (problems := mismatches()):
        raise _broken(problems[0])
    muted = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import_module(module)
    except Exception as error:
        cause = f"{module} does not import ({' '.join(str(error).split()):.150})"
        raise _broken([*version_problems(), cause][0]) from error
    finally:
        logging.disable(muted)


def _broken(problem: str) -> BrokenInstallation:
    return BrokenInstallation(f"{problem}; run `recpatch doctor` to see how to mend it")
