"""One everyday job, a table of estimates and errors for each group, with each tool that people use for it."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl
import polars_ds as pds
import polars_statistics as ps
import statsmodels.api as sm

import manyfit
from track import SCRATCH, Result, Results, agree, formula, in_r, panel, predictors, timed

SECTION, GROUPS, ROWS, TERMS = "One job, from a frame", 2_000, 250, 4

# The faster of its own `split` and a loop, then the estimates and their errors.
FIXEST = """
suppressMessages({library(fixest); library(data.table)})
given <- commandArgs(TRUE); rows <- fread(given[1]); model <- as.formula(given[2])
split <- system.time(coeftable(feols(model, rows, split = ~group, vcov = "iid")))[["elapsed"]]
one <- function(own) as.data.table(coeftable(feols(model, own, vcov = "iid"))[, 1:2])
loop <- system.time(fits <- rows[, one(.SD), by = group])[["elapsed"]]
cat(min(split, loop), sprintf("%.17g", t(fits[, -1])))
"""


def with_statsmodels(frame: Any) -> Any:
    def one(rows: Any) -> Any:
        fit = sm.OLS(rows["y"].to_numpy(), sm.add_constant(rows[predictors(TERMS)].to_numpy())).fit()
        return np.column_stack([fit.params, fit.bse, fit.pvalues, fit.conf_int()])

    return np.concatenate([one(rows) for _, rows in frame.groupby("group")])


def with_plugin(frame: pl.DataFrame, fits: pl.Expr) -> pl.DataFrame:
    return frame.group_by("group").agg(fits.alias("fit")).sort("group").explode("fit").unnest("fit")


def tools() -> Results:
    frame = pl.read_parquet(panel(GROUPS, ROWS, TERMS), columns=["group", *predictors(TERMS), "y"]).rechunk()
    seconds, table = timed(lambda: manyfit.fit(frame, formula(TERMS), "group").coefficients)
    ours = table.select("estimate", "std_error").to_numpy()
    result = partial(Result, SECTION, f"{GROUPS:,} groups x {ROWS} rows x {TERMS}", seconds=seconds, goal=2)

    rival, theirs = timed(partial(with_statsmodels, frame.to_pandas()))
    agree(ours, theirs[:, :2])
    yield result("statsmodels, in a loop", rival_seconds=rival)

    frame.write_csv(path := SCRATCH / "groups.csv")
    if printed := in_r("fixest", FIXEST, path, formula(TERMS)):
        agree(ours.ravel(), printed[1:])
        yield result("fixest", rival_seconds=printed[0])

    rival, theirs = timed(
        partial(with_plugin, frame, pds.lin_reg_report(*predictors(TERMS), target="y", add_bias=True))
    )
    # Its intercept comes last.
    agree(ours, np.roll(theirs.select(pl.nth(2, 3)).to_numpy().reshape(GROUPS, -1, 2), 1, axis=1).reshape(-1, 2))
    yield result("polars-ds", rival_seconds=rival)

    rival, theirs = timed(partial(with_plugin, frame, ps.ols_summary("y", *predictors(TERMS))))
    agree(ours, theirs.select("estimate", "std_error"))
    yield result("polars-statistics", rival_seconds=rival)
