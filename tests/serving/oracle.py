"""What a request should get: the result of a call of `Bundle.predict` for it alone."""

import warnings

import pytest

import recpatch
from tests.support.ranks import on_ranks


def answers_alone(folder, bodies):
    """Return the status and the JSON for each request."""

    def answer(bundle, rows, **options):
        try:
            return 200, {"rows": bundle.predict(rows, **options).to_pylist()}
        except recpatch.UserError as error:
            return 422, {"detail": str(error)}

    def answer_all():
        warnings.simplefilter("ignore", UserWarning)
        bundle = recpatch.load(folder)
        return [answer(bundle, **body) for body in bodies]

    return on_ranks(0, answer_all)[0]


def up_to_rounding(value):
    """A matrix product's last bits depend on its number of rows."""
    if isinstance(value, dict):
        return {key: up_to_rounding(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(up_to_rounding, value))
    return pytest.approx(value, rel=1e-5, abs=1e-6) if isinstance(value, float) else value
