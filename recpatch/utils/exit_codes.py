"""How a command ends."""

import sys

from recpatch.errors import UserError
from recpatch.utils.formatting import printable

FAILED, USER_ERROR, INTERRUPTED = 1, 2, 130


def exit_code(error: Exception) -> int:
    return USER_ERROR if isinstance(error, UserError) else FAILED


def print_error(error: Exception) -> None:
    lines = str(error).rstrip().split("\n")
    print("recpatch: " + "\n".join(map(printable, lines)), file=sys.stderr, flush=True)
