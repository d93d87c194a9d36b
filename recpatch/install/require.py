"""Import torch or TorchRec, and point to `recpatch doctor` if that fails."""

import logging
import sys
import warnings
from importlib import import_module

from recpatch.errors import BrokenInstallation
from recpatch.install.diagnosis import version_mismatches, version_problems


def require(module: str) -> None:
    """Import `module`, without the warnings and log messages that its import prints.

    Raises:
        BrokenInstallation: If the installed versions do not match, or the import fails. The
            message is a single line.
    """
    if sys.modules.get(module):
        return
    if module != "torch":
        # Check first, because importing a mismatched FBGEMM may crash instead of raising.
        mismatches = version_mismatches()
        if mismatches:
            raise _installation_error(mismatches[0])

    previously_disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            import_module(module)
    except Exception as error:
        problems = version_problems()
        if problems:
            raise _installation_error(problems[0]) from error
        reason = " ".join(str(error).split())
        raise _installation_error(f"{module} does not import ({reason:.150})") from error
    finally:
        logging.disable(previously_disabled_level)


def _installation_error(problem: str) -> BrokenInstallation:
    return BrokenInstallation(f"{problem}; run `recpatch doctor` to see how to fix it")
