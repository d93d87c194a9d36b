"""`recpatch train` as a script, for `python train.py CONFIG` and `torchrun train.py CONFIG`."""

import sys

from recpatch.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
