"""Likelihoods that are nearly flat in some direction, where rounding in the gradient moves the estimates far."""

import os
from collections import Counter

import numpy as np
import polars as pl
import pytest
from exact_families import Exact, mp
from test_families import errors_of

import manyfit


def worst_errors(frame, options):
    """The largest relative error of each group's fit that is `ok`, on each device."""
    for device in ["cpu", "reference"]:
        fit = manyfit.fit(frame, "y ~ x + d", by="g", weights="w", device=device, **options)
        coefficients = fit.coefficients.partition_by("g", as_dict=True)
        for model in fit.models.filter(status="ok").iter_rows(named=True):
            rows = [
                [mp.mpf(value) for value in row] for row in frame.filter(g=model["g"]).select("x", "d", "y", "w").rows()
            ]
            design, y, weights = [[1, *row[:2]] for row in rows], [row[2] for row in rows], [row[3] for row in rows]
            exact = Exact(options["family"], options["link"], design, y, weights, [0] * len(rows))
            figures = coefficients[(model["g"],)].select("estimate", "std_error")
            yield device, model["g"], float(max(errors_of(*figures, model, exact, options)))


def test_a_cloglog_whose_dummy_is_all_but_separated():
    frame = pl.DataFrame(
        {
            "y": [0, 0, 1, 1, 0, 0, 1],
            "x": [0.9, -0.5, -0.3, -0.5, 4.1, 0.5, -0.3],
            "d": [1, 1, 1, 1, 0, 1, 0],
            "w": [1, 2, 1, 1, 2, 100, 100],
            "g": 0,
        }
    )
    errors = [error for *_, error in worst_errors(frame, {"family": "binomial", "link": "cloglog"})]
    assert len(errors) == 2 and max(errors) < 1e-9


@pytest.mark.parametrize(
    ("family", "link"),
    [("binomial", "logit"), ("binomial", "probit"), ("binomial", "cloglog"), ("poisson", "log"), ("gamma", "log")],
)
def test_a_dummy_that_rests_on_two_distant_rows(family, link):
    """The other rows fix the slope. The two lie far out on either side, where the fit gets both right or both wrong."""
    random, groups = np.random.default_rng(1), []
    for group in range(int(os.environ.get("MANYFIT_SWEEP", 24))):
        x, side = random.normal(size=6).round(1), group % 2
        far = random.uniform(2, {"probit": 8, "cloglog": 14}.get(link, 25))
        if family == "binomial":
            y = [*(np.round(100 / (1 + np.exp(-x))) / 100), side, 1 - side]
        else:
            y = [*(np.round(100 * np.exp(x)) + 1), *(random.integers(1, 9, 2) * [side or family == "gamma", 1])]
        weights = [1000.0] * 6 + [1.0, random.choice([1.0, 1.0, 2.0])]
        columns = {"y": np.array(y, float), "x": [*x, -far, far], "d": [0.0] * 6 + [1.0] * 2, "w": weights}
        groups.append(pl.DataFrame(columns | {"g": group}))
    errors = list(worst_errors(pl.concat(groups), {"family": family, "link": link}))
    assert not [own for own in errors if own[2] > 1e-9]
    assert min(Counter(own[0] for own in errors).values()) > len(groups) / 2
