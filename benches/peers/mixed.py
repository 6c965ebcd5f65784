"""The races of mixed models. The peers fit a sample of the groups or targets, and their time is scaled to all."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import flash_mm
import glmm
import numpy as np
import polars as pl

from cliffs import table_of
from track import SCRATCH, Result, Results, agree, in_r, timed

SECTION, SAMPLE = "Mixed models, from Python", 200

LME4 = """
suppressMessages(library(lmerTest))
given <- commandArgs(TRUE)
groups <- split(rows <- read.csv(given[1]), rows$group)
one <- function(own) coef(summary(suppressMessages(lmer(as.formula(given[2]), own))))[2, 1]
invisible(one(head(groups[[1]], 1000)))
cat(system.time(slopes <- sapply(groups, one))[["elapsed"]], format(slopes, digits = 15))
"""


def with_glmm(groups: list[dict[str, Any]], formula: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return [glmm.fit(rows, formula).beta[1] for rows in groups]


def race(
    job: str, ours: tuple[float, Any], sample: pl.DataFrame, formula: str, goal: float, **others: Callable[[], Any]
) -> Results:
    """`ours` is our time and coefficients, and `sample` has the first fits' rows. Each peer gives their slopes."""
    seconds, slopes = ours[0], ours[1].filter(term="x")["estimate"]
    labelled = sample.with_columns(pl.col("level").cast(pl.String)).partition_by("group", include_key=False)
    groups = [{column.name: column.to_numpy() for column in rows} for rows in labelled]
    scale, rivals = len(slopes) / len(groups), []
    others["glmm"] = partial(with_glmm, groups, formula)
    for name, fit in others.items():
        rival, theirs = timed(fit)
        # flash-mm lets a variance be negative, and so differs where ours is zero.
        assert np.mean(np.isclose(slopes[: len(groups)], theirs, rtol=1e-3, atol=1e-3)) > 0.9, name
        rivals.append((rival * scale, name.replace("_", "-")))
    yield Result(SECTION, job, min(rivals)[1], seconds, min(rivals)[0], goal)
    sample.write_csv(path := SCRATCH / "mixed.csv")
    if printed := in_r("lmerTest", LME4, path, formula):
        agree(slopes[: len(groups)], printed[1:], 1e-3)
        yield Result(SECTION, job, "lme4 and lmerTest", seconds, printed[0] * scale, None)


def mixed() -> Results:
    random = np.random.default_rng(1)
    level, x = np.arange(60) // 3, random.standard_normal(60)
    y = x[:, None] + random.standard_normal((20, 20_000))[level] + random.standard_normal((60, 20_000))
    ours = table_of(pl.DataFrame({"level": level, "x": x}), "y ~ x + (1 | level)", matrix={"y": y.T.copy()})
    sample = pl.concat(pl.DataFrame({"group": at, "level": level, "x": x, "y": y[:, at]}) for at in range(SAMPLE))
    fixed, dummies = np.column_stack([np.ones(60), x]), np.eye(20)[level]

    def with_flash() -> Any:
        return np.asarray(flash_mm.lmmfit(y[:, :SAMPLE].T, fixed, dummies, d=20)["coef"])[1]

    yield from race(
        "20,000 targets x 60 rows, 20 levels", ours, sample, "y ~ x + (1 | level)", 100, flash_mm=with_flash
    )

    for job, groups, rows, levels, formula, goal in [
        ("2,000 groups x 200 rows, a slope for 20 levels", 2_000, 200, 20, "y ~ x + (1 + x | level)", 10),
        ("one model of 1,000,000 rows, 100,000 levels", 1, 1_000_000, 100_000, "y ~ x + (1 | level)", 2),
    ]:
        group, level = np.arange(groups * rows) // rows, random.integers(0, levels, groups * rows)
        intercepts, slopes = random.standard_normal((2, groups, levels))[:, group, level]
        x, noise = random.standard_normal((2, groups * rows))
        y = intercepts + x * (1 + 0.5 * slopes * ("x |" in formula)) + noise
        frame = pl.DataFrame({"group": group, "level": level, "x": x, "y": y})
        yield from race(job, table_of(frame, formula, by="group"), frame.head(SAMPLE * rows), formula, goal)
