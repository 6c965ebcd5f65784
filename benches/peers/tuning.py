"""The races of penalties that are chosen by cross-validation."""

import numpy as np
import polars as pl
from sklearn.linear_model import LassoCV, RidgeCV

from cliffs import columns, table_of
from track import Result, Results, agree, timed

SECTION, SAMPLE = "Chosen penalties, from Python", 40


def tuning() -> Results:
    random, strengths = np.random.default_rng(1), np.geomspace(0.01, 1e5, 33)
    x = random.standard_normal((500, 100))
    y = x @ (random.standard_normal((100, 20_000)) * random.uniform(0, 0.3, 20_000)) + random.standard_normal(
        (500, 20_000)
    )
    seconds, ours = table_of(pl.DataFrame(columns("x", x)), "y ~ x*", "wide", matrix={"y": y.T.copy()}, ridge=strengths)
    rival, theirs = timed(lambda: RidgeCV(strengths, alpha_per_target=True).fit(x, y))
    agree(ours.select("^x.*$"), theirs.coef_)
    yield Result(SECTION, "ridge, 500 rows x 100, 20,000 targets, 33 strengths", "RidgeCV", seconds, rival, 3)

    groups, rows = 2_000, 200
    x, row = random.standard_normal((groups, rows, 10)), np.arange(groups * rows)
    y = x[..., :3].sum(axis=2) + 2 * random.standard_normal((groups, rows))
    frame = pl.DataFrame({"group": row // rows, "t": row, "y": y.ravel()} | columns("x", x.reshape(-1, 10)))
    seconds, ours = table_of(frame, "y ~ x*", "wide", by="group", lasso="cv", folds=5, order="t")
    rival, theirs = timed(lambda: [LassoCV(cv=5).fit(x[at], y[at]).coef_ for at in range(SAMPLE)])
    # Its default tolerance leaves few digits, and may tip the choice to the next strength.
    agree(ours.select("^x.*$")[:SAMPLE], theirs, 0.02)
    job = "lasso, 2,000 groups x 200 rows x 10, 5 folds"
    yield Result(SECTION, job, f"LassoCV, scaled from {SAMPLE} groups", seconds, rival * groups / SAMPLE, 500)
