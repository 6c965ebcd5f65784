"""Jobs on which a slow method would show, against a peer or against the plain job beside them."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.optimize import nnls
from sklearn.linear_model import LassoLars

import manyfit
from track import COSTS, SCRATCH, Result, Results, agree, timed

SECTION = "One wide penalised fit, from Python"


def columns(prefix: str, values: Any) -> dict[str, Any]:
    return {f"{prefix}{at}": column for at, column in enumerate(np.ascontiguousarray(values.T))}


def table_of(data: Any, formula: str, name: str = "coefficients", **options: Any) -> tuple[float, Any]:
    return timed(lambda: getattr(manyfit.fit(data, formula, device="cpu", **options), name))


def penalties() -> Results:
    random = np.random.default_rng(1)
    x = random.standard_normal((120, 700)) + 2 * random.standard_normal((120, 1))
    y = x[:, :10].sum(axis=1) + random.standard_normal(120)
    seconds, ours = table_of(pa.table(columns("x", x) | {"y": y}), "y ~ .", lasso=0.01)
    rival, theirs = timed(lambda: LassoLars(alpha=0.01, max_iter=5000).fit(x, y))
    agree(ours["estimate"][1:], theirs.coef_, 1e-6)
    yield Result(SECTION, "lasso, 120 rows x 700 correlated terms", "LassoLars", seconds, rival, 1)

    x = random.standard_normal((2000, 1000)) + random.standard_normal((2000, 1))
    for positive in (500, 10):
        slopes = np.where(np.arange(1000) < positive, 1, -0.02)
        y = x @ slopes + random.standard_normal(2000)
        seconds, ours = table_of(pa.table(columns("x", x) | {"y": y}), "y ~ . - 1", non_negative=True)
        rival, (theirs, _) = timed(partial(nnls, x, y, maxiter=100_000))
        agree(ours["estimate"], theirs, 1e-6)
        job = f"non-negative, 2,000 rows x 1,000 correlated terms, {np.count_nonzero(theirs)} above zero"
        yield Result(SECTION, job, "SciPy `nnls`", seconds, rival, 1)


def permutations() -> Results:
    random = np.random.default_rng(1)
    x, y = random.standard_normal((200, 3)), random.standard_normal((200, 5_000))
    shuffled = partial(table_of, formula="y* ~ x0 + x1 + x2", permutations=999, test="x0")
    plain = shuffled(pa.table(columns("x", x) | columns("y", y)))[0]
    y[random.random(y.shape) < 0.04] = np.nan
    gaps = shuffled(pa.table(columns("x", x) | columns("y", y)))[0]
    yield Result(COSTS, "4% gaps in 5,000 targets, 999 shuffles", "no gaps", gaps, plain, 1 / 15)

    def all_tested(terms: int) -> float:
        data = columns("x", random.standard_normal((1_000, terms))) | {"y": random.standard_normal(1_000)}
        return table_of(pa.table(data), "y ~ .", permutations=999)[0]

    # Each test projects on every term, so the job grows with their square.
    yield Result(COSTS, "400 tested terms, 999 shuffles", "100 tested terms", all_tested(400), all_tested(100), 1 / 16)


def windows() -> Results:
    def series(rows: int, noise: float) -> dict[str, Any]:
        random, t = np.random.default_rng(1), np.arange(rows)
        x, z = random.standard_normal((2, rows))
        y = x + z + noise * random.standard_normal(rows)
        return dict(t=t, x=x, z=z, w=random.standard_normal(rows), twin=x - z, regime=t // 5_000 % 2, y=y)

    long, short = (
        table_of(pa.table(series(rows, 1e-6)), "y ~ x + z", "wide", order="t", window="expanding")[0]
        for rows in (1_000_000, 100_000)
    )
    yield Result(COSTS, "expanding window, R squared near 1, 1,000,000 rows", "100,000 rows", long, short, 1 / 12)
    data = pa.table(series(1_000_000, 1))
    plain, collinear, regime = (
        table_of(data, f"y ~ x + z + {term}", "wide", order="t", window=250)[0] for term in ("w", "twin", "regime")
    )
    yield Result(COSTS, "windows of 250 with a collinear term", "plain windows", collinear, plain, 1 / 5)
    yield Result(COSTS, "windows of 250 with a regime dummy", "plain windows", regime, plain, 1 / 5)


def frames() -> Results:
    random = np.random.default_rng(1)

    def predict_one(groups: int) -> float:
        x, y = random.standard_normal((2, 20 * groups))
        data = pa.table({"g": np.arange(20 * groups) // 20, "x": x, "y": y})
        return timed(partial(manyfit.fit(data, "y ~ x", "g").predict, data.slice(9_999, 1)))[0]

    yield Result(
        COSTS, "predicting one row, 1,000,000 groups", "1,000 groups", predict_one(10**6), predict_one(1000), 1 / 2
    )
    frame = pd.DataFrame(random.standard_normal((100, 100_000))).add_prefix("y").copy()
    frame = frame.rename(columns={"y0": "x"})
    frame.to_parquet(path := SCRATCH / "targets.parquet")
    from_frame, from_file = (table_of(data, "y* ~ x")[0] for data in (frame, path))
    yield Result(COSTS, "a pandas frame of 100,000 targets", "its Parquet file", from_frame, from_file, 1)


def bases() -> Results:
    random = np.random.default_rng(1)
    for groups, rows in [(50_000, 100), (2_000, 2_500), (1, 5_000_000)]:
        x = random.standard_normal((groups * rows, 5))
        data = pa.table({"g": np.arange(groups * rows) // rows, "y": x[:, 4]} | columns("x", x[:, :4]))
        plain = table_of(data, "y ~ x?", by="g")[0]
        for term in ("poly(x0, 4)", "ns(x0, df=4)"):
            seconds = table_of(data, f"y ~ {term}", by="g")[0]
            job = f"`{term}`, {groups:,} group{'s' * (groups > 1)} x {rows:,} rows"
            yield Result(COSTS, job, "4 plain terms", seconds, plain, 1 / 2)


def steps() -> Results:
    random = np.random.default_rng(1)
    x = random.standard_normal((200_000, 50))
    signal = 0.3 * x[:, :4].sum(axis=1)
    targets = {"won": random.logistic(signal) > 0, "y": random.normal(signal), "count": random.poisson(2, len(x))}
    data = pa.table(columns("x", x) | targets)
    plain, ridge = (table_of(data, "won ~ x*", family="binomial", ridge=alpha)[0] for alpha in (None, 1))
    yield Result(COSTS, "a ridge logit, 200,000 rows x 50, most of no effect", "a plain logit", ridge, plain, 1 / 3)
    smooth, tied = (table_of(data, f"{target} ~ x*", quantile=0.5)[0] for target in ("y", "count"))
    yield Result(COSTS, "the median of counts, 200,000 rows x 50", "a target without ties", tied, smooth, 1 / 2)

    events = {"common": targets["won"], "rare": random.random(len(x)) < 0.015, "g": np.arange(len(x)) // 100}
    firth = partial(table_of, pa.table(columns("x", x[:, :3]) | events), by="g", family="binomial", firth=True)
    common, rare = (firth(f"{target} ~ x?")[0] for target in ("common", "rare"))
    yield Result(COSTS, "Firth's logit, 2,000 groups x 100 rows x 3, 1.5% events", "50% events", rare, common, 1 / 5)


def cliffs() -> Results:
    for races in (penalties, permutations, windows, frames, bases, steps):
        yield from races()
