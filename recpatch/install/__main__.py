"""`python -m recpatch.install [TORCHREC_VERSION]` sets up an empty environment from a checkout."""

import argparse
import sys

from recpatch.install.matched_sets import MATCHED_SETS, PINNED
from recpatch.install.pip_steps import has_nvidia_driver, pip_steps, run_pip


def main() -> int:
    by_torchrec_version = {matched.torchrec: matched for matched in MATCHED_SETS}
    parser = argparse.ArgumentParser(description="Install torch, TorchRec and FBGEMM as a set.")
    parser.add_argument("torchrec", nargs="?", choices=by_torchrec_version, default=PINNED.torchrec)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda if there is a driver"
    )
    arguments = parser.parse_args()

    cuda = has_nvidia_driver() if arguments.device is None else arguments.device == "cuda"
    return run_pip(pip_steps(by_torchrec_version[arguments.torchrec], cuda))


if __name__ == "__main__":
    sys.exit(main())
