"""Run commands on forked ranks, and read and write their CSV files."""

import csv

from recpatch.cli import main
from tests.support.ranks import on_ranks


def cli(*words, ranks=0):
    """Run a `recpatch` command on forked ranks, and return the exit code that they agree on."""
    (code,) = set(on_ranks(ranks, main, list(map(str, words)), deadline_s=300))
    return code


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path
