"""The races of the families."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl
import polars_ds as pds
import polars_statistics as ps
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import manyfit
from track import SCRATCH, Result, Results, agree, formula, in_r, predictors, timed

SECTION = "Families, from Python"

# It fits only some of the genes, and its time is scaled up.
GLM_NB = """
counts <- as.matrix(read.csv(commandArgs(TRUE)[1])); arm <- counts[, 1]; depth <- counts[, 2]
one <- function(y) coef(summary(MASS::glm.nb(y ~ arm + offset(log(depth)))))[2, 1]
invisible(one(counts[, 3]))
seconds <- system.time(slopes <- suppressWarnings(apply(counts[, -(1:2)], 2, one)))[["elapsed"]]
cat(seconds, slopes)
"""


def drawn(family: str, groups: int, rows: int, terms: int) -> pl.DataFrame:
    """Each group has slopes of its own, which together move the linear predictor by about 0.7."""
    random = np.random.default_rng(1)
    x = random.standard_normal((terms, groups, rows))
    eta = np.einsum("tgr,tg->gr", x, random.normal(0, 0.7 / np.sqrt(terms), (terms, groups))).ravel()
    y = random.logistic(size=len(eta)) < eta - 0.5 if family == "binomial" else random.poisson(np.exp(0.5 + eta))
    columns = dict(zip(predictors(terms), x.reshape(terms, -1), strict=True))
    return pl.DataFrame({"group": np.repeat(np.arange(groups), rows), **columns, "y": y.astype(float)})


def table(frame: pl.DataFrame, model: str, by: str | None, family: Any) -> Any:
    return manyfit.fit(frame, model, by, family=family).coefficients


def by_group(frame: pl.DataFrame, fits: pl.Expr) -> pl.DataFrame:
    return frame.group_by("group").agg(fits.alias("fit"))


def many(family: str, groups: int, rows: int, terms: int) -> Result:
    frame, names = drawn(family, groups, rows, terms), predictors(terms)
    seconds, ours = timed(partial(table, frame, formula(terms), "group", family))
    summary = ps.logistic_summary if family == "binomial" else ps.poisson_summary
    rivals = {}
    rivals["polars-statistics"], theirs = timed(partial(by_group, frame, summary("y", *names)))
    theirs = theirs.sort("group").explode("fit").unnest("fit")
    # Its Poisson errors are widened wherever the counts happen to be overdispersed.
    compared = ["estimate", "std_error"] if family == "binomial" else ["estimate"]
    agree(ours.select(compared), theirs.select(compared), 1e-3)
    if family == "binomial":
        rivals["polars-ds, no errors"], theirs = timed(partial(by_group, frame, pds.logistic_reg(*names, target="y")))
        agree(
            ours["estimate"],
            np.roll(np.array(theirs.sort("group").explode("fit")["fit"].to_list()), 1, axis=1).ravel(),
            1e-2,
        )
    rival, job = min(rivals, key=rivals.__getitem__), f"{family}, {groups:,} groups x {rows:,} rows x {terms}"
    return Result(SECTION, job, rival, seconds, rivals[rival], 10)


def one(family: str, rows: int, terms: int) -> Result:
    frame = drawn(family, 1, rows, terms)
    seconds, ours = timed(partial(table, frame, formula(terms), None, family))
    x, y, rivals = frame.select(predictors(terms)).to_numpy(), frame["y"].to_numpy(), {}
    newton = partial(LogisticRegression, C=np.inf) if family == "binomial" else partial(PoissonRegressor, alpha=0)
    for name, make in [
        ("scikit-learn, no errors", partial(newton, solver="newton-cholesky")),
        ("glum, no errors", partial(GeneralizedLinearRegressor, family=family, alpha=0)),
    ]:
        rivals[name], theirs = timed(partial(lambda make: make().fit(x, y), make))
        agree(ours["estimate"], np.append(theirs.intercept_, theirs.coef_), 1e-3)
    rival = min(rivals, key=rivals.__getitem__)
    return Result(SECTION, f"{family}, one model of {rows:,} rows x {terms}", rival, seconds, rivals[rival], 2)


def genes(count: int, samples: int, sampled: int) -> Results:
    random = np.random.default_rng(1)
    arm, depth = np.arange(samples) % 2, random.uniform(0.5, 2, samples)
    means = depth[:, None] * np.exp(random.uniform(2, 8, count) + np.outer(arm, random.normal(0, 0.5, count)))
    shapes = random.uniform(2, 20, count)
    counts = random.poisson(means * random.gamma(shapes, 1 / shapes, means.shape))
    frame = pl.DataFrame(np.column_stack([arm, depth, counts]), ["arm", "depth", *(f"gene{at}" for at in range(count))])
    seconds, ours = timed(partial(table, frame, "gene* ~ arm + offset(log(depth))", None, "negative-binomial"))
    frame[:, : 2 + sampled].write_csv(path := SCRATCH / "genes.csv")
    if not (printed := in_r("MASS", GLM_NB, path)):
        return
    rival, *slopes = printed
    agree(ours.filter(term="arm")["estimate"][:sampled], slopes, 1e-3)
    job = f"negative binomial, {count:,} genes x {samples} samples"
    yield Result(SECTION, job, f"R's `glm.nb`, scaled from {sampled:,} genes", seconds, rival * count / sampled, None)


def families() -> Results:
    for family in ["binomial", "poisson"]:
        yield many(family, 20_000, 100, 3)
        yield many(family, 2_000, 2_000, 8)
        yield one(family, 1_000_000, 50)
    yield from genes(20_000, 24, 500)
