"""`recpatch doctor`. It must run where nothing but the standard library imports."""

import shlex
import sys

from recpatch import __version__
from recpatch.install.diagnosis import PACKAGES, Diagnosis, diagnose
from recpatch.install.pip_steps import has_nvidia_driver, installed_version, run_pip
from recpatch.utils.exit_codes import FAILED
from recpatch.utils.formatting import format_table


def run_doctor(fix: bool) -> int:
    diagnosis = _diagnose_and_print()
    if diagnosis.problems and fix:
        print("\nRunning them.\n", flush=True)
        if run_pip(diagnosis.remedy):
            return FAILED
        diagnosis = _diagnose_and_print()
    elif diagnosis.problems:
        print("\n`recpatch doctor --fix` runs them.")
    return FAILED if diagnosis.problems else 0


def _diagnose_and_print() -> Diagnosis:
    rows = [("python", sys.version.split()[0]), ("recpatch", __version__)]
    rows += [(name, installed_version(name) or "-") for name in PACKAGES]
    rows.append(("NVIDIA driver", "yes" if has_nvidia_driver() else "no"))
    print(format_table(["part", "found"], rows) + "\n", flush=True)
    diagnosis = diagnose()
    if not diagnosis.problems:
        print(f"{diagnosis.patches}\n\nThe installation works.")
        return diagnosis
    for problem in diagnosis.problems:
        print(f"Problem: {problem}.")
    print("\nThese commands mend it:")
    for step in diagnosis.remedy:
        print("  " + shlex.join([sys.executable, "-m", "pip", *step]))
    return diagnosis
