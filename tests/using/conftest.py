import csv
import random

import pytest

from recpatch.cli import main
from tests.support.ranks import on_ranks


def cli(*words, ranks=0):
    """A command, on forked ranks."""
    (code,) = set(on_ranks(ranks, main, list(map(str, words)), deadline_s=300))
    return code


@pytest.fixture
def refusal(capfd):
    def run(*words):
        capfd.readouterr()
        assert cli(*words) == 2
        (line,) = capfd.readouterr().err.splitlines()
        return line

    return run


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture
def new_rows(shop_data):
    """No labels, and with unseen ids and missing values in every column."""
    draw, rows = random.Random(0), read_rows(shop_data / "events.csv")[::7]
    unseen = {"user": "stranger", "item": "9999", "timestamp": "1600000000"}
    return [
        {name: draw.choice([row[name]] * 8 + [other, None]) for name, other in unseen.items()}
        | {"n": str(n)}
        for n, row in enumerate(rows)
    ]
