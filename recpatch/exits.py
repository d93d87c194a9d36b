"""How a command ends."""

import sys

from recpatch.errors import UserError
from recpatch.text import printable

FAILED, MISTAKE, INTERRUPTED = 1, 2, 130


def exit_code(error: Exception) -> int:
    return MISTAKE if isinstance(error, UserError) else FAILED


def tell(error: Exception) -> None:
    lines = str(error).rstrip().split("\n")
    print("recpatch: " + "\n".join(map(printable, lines)), file=sys.stderr, flush=True)
