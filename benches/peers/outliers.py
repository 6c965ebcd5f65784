"""The races of the fits that resist outliers."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl
import polars_statistics as ps

import manyfit
from track import SCRATCH, Result, Results, agree, formula, in_r, predictors, timed

SECTION = "Outliers, from Python"

# The median of three runs, then the estimates.
RQ_FIT = """
suppressMessages({library(data.table); library(quantreg)})
given <- commandArgs(TRUE); rows <- fread(given[1]); terms <- grep("^x", names(rows), value = TRUE)
one <- function(y, x) quantreg::rq.fit(do.call(cbind, c(1, x)), y, tau = 0.5, method = given[2])$coefficients
seconds <- sapply(1:3, function(run) {
  system.time(fits <<- rows[, .(estimate = one(y, .SD)), by = group, .SDcols = terms])[["elapsed"]]
})
cat(median(seconds), sprintf("%.17g", fits$estimate))
"""


def drawn(groups: int, rows: int, terms: int) -> pl.DataFrame:
    """Each group has slopes of its own, and noise with heavy tails."""
    random = np.random.default_rng(1)
    x = random.standard_normal((terms, groups, rows))
    y = np.einsum("tgr,tg->gr", x, random.standard_normal((terms, groups))) + random.standard_t(3, (groups, rows))
    columns = dict(zip(predictors(terms), x.reshape(terms, -1), strict=True))
    return pl.DataFrame({"group": np.repeat(np.arange(groups), rows), **columns, "y": y.ravel()})


def table(frame: pl.DataFrame, terms: int, **options: Any) -> Any:
    return manyfit.fit(frame, formula(terms), "group", **options).coefficients


def huber(groups: int, rows: int, terms: int, goal: float | None) -> Result:
    frame, fits = drawn(groups, rows, terms), ps.huber("y", *predictors(terms), epsilon=1.345, alpha=0).alias("fit")
    seconds, ours = timed(partial(table, frame, terms, loss="huber"))
    rival, theirs = timed(lambda: frame.group_by("group").agg(fits))
    theirs = theirs.sort("group").unnest("fit")
    agree(ours["estimate"], np.column_stack([theirs["intercept"], theirs["coefficients"].to_list()]).ravel(), 1e-3)
    job = f"Huber, {groups:,} group{'s' * (groups > 1)} x {rows:,} rows x {terms}"
    return Result(SECTION, job, "polars-statistics, no errors", seconds, rival, goal)


def median(groups: int, rows: int, terms: int, method: str, goal: float | None) -> Results:
    frame = drawn(groups, rows, terms)
    seconds, ours = timed(partial(table, frame, terms, quantile=0.5))
    frame.write_csv(path := SCRATCH / "medians.csv")
    if not (printed := in_r("quantreg", RQ_FIT, path, method)):
        return
    rival, *estimates = printed
    agree(ours["estimate"], estimates, 1e-9 if method == "br" else 1e-5)
    job = f"median, {groups:,} group{'s' * (groups > 1)} x {rows:,} rows x {terms}"
    yield Result(SECTION, job, f"quantreg's `rq.fit.{method}` under data.table, no errors", seconds, rival, goal)


def outliers() -> Results:
    yield huber(2_000, 250, 4, 5)
    yield huber(1, 1_000_000, 10, None)
    yield from median(2_000, 250, 4, "br", 3)
    yield from median(1, 1_000_000, 10, "fn", None)
