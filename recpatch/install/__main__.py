"""`python -m recpatch.install [TORCHREC_VERSION]` sets up an empty environment from a checkout."""

import argparse
import sys

from recpatch.install.matched_sets import MATCHED_SETS, PINNED
from recpatch.install.pip_steps import has_nvidia_driver, pip_steps, run_pip

if __name__ == "__main__":
    sets = {matched.torchrec: matched for matched in MATCHED_SETS}
    parser = argparse.ArgumentParser(description="Install torch, TorchRec and FBGEMM as a set.")
    parser.add_argument("torchrec", nargs="?", choices=sets, default=PINNED.torchrec)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda if there is a driver"
    )
    arguments = parser.parse_args()
    cuda = arguments.device == "cuda" if arguments.device else has_nvidia_driver()
    sys.exit(run_pip(pip_steps(sets[arguments.torchrec], cuda)))
