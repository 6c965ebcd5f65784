"""The races of absorbed effects, against fixest on as many threads as there are cores."""

from functools import partial

import numpy as np
import polars as pl

import manyfit
from track import SCRATCH, Result, Results, agree, in_r, timed

SECTION = "Absorbed effects, from Python"

FIXEST = """
suppressMessages(library(fixest))
given <- commandArgs(TRUE)
frame <- as.data.frame(data.table::fread(given[1]))
setFixest_nthreads(parallel::detectCores())
setFixest_notes(FALSE)
estimator <- get(given[3])
run <- function() {
    if (!"group" %in% names(frame)) return(coeftable(estimator(as.formula(given[2]), frame, vcov = "iid"))[, 1])
    coeftable(estimator(as.formula(given[2]), frame, split = ~group, vcov = "iid"))$Estimate
}
seconds <- system.time(estimates <- run())[["elapsed"]]
if (seconds < 5) seconds <- median(replicate(3, system.time(run())[["elapsed"]]))
cat(seconds, format(estimates, digits = 15))
"""


def drawn(effects: dict[str, np.ndarray], groups: int = 1) -> pl.DataFrame:
    """Three terms and a target, which all depend on the effects."""
    random, rows = np.random.default_rng(1), len(effects["a"])
    shared = sum(random.standard_normal(levels.max() + 1)[levels] for levels in effects.values())
    terms = {f"x{at}": shared / at + random.standard_normal(rows) for at in (1, 2, 3)}
    keys = {"group": np.arange(rows) // (rows // groups)} if groups > 1 else {}
    return pl.DataFrame({**keys, **effects, **terms, "y": sum(terms.values()) + shared + random.standard_normal(rows)})


def counted(frame: pl.DataFrame) -> pl.DataFrame:
    """The same with counts, whose logarithm has about the variance 1."""
    target = frame["y"].to_numpy()
    return frame.with_columns(y=np.random.default_rng(3).poisson(np.exp(target / target.std())))


def jobs(share: float = 1) -> list[tuple[str, pl.DataFrame, float]]:
    """Each job with its goal. `share` scales their rows."""
    random = np.random.default_rng(2)

    def scattered(rows: int, **levels: int) -> dict[str, np.ndarray]:
        return {name: random.integers(0, count, int(rows * share)) for name, count in levels.items()}

    # Firms lie on a line, and a worker's ten years are spent at one and its next two neighbours.
    workers = np.arange(int(200_000 * share)) // 10
    chained = {"a": workers, "b": workers // 10 + random.integers(0, 3, len(workers))}
    return [
        ("500 groups x 3,000 rows, 100 levels", drawn(scattered(1_500_000, a=100), 500), 20),
        ("50 groups x 20,000 rows, 1,000 and 20 levels", drawn(scattered(1_000_000, a=1_000, b=20), 50), 5),
        ("2,000,000 rows, 100,000 and 10 levels", drawn(scattered(2_000_000, a=100_000, b=10)), 2),
        ("200,000 rows, 20,000 workers on a chain of 2,000 firms", drawn(chained), 2),
        ("Poisson, 300 groups x 3,000 rows, 100 levels", counted(drawn(scattered(900_000, a=100), 300)), 10),
        ("Poisson, 1,000,000 rows, 50,000 and 20 levels", counted(drawn(scattered(1_000_000, a=50_000, b=20))), 2),
    ]


def table(frame: pl.DataFrame, model: str) -> pl.DataFrame:
    by, is_counted = "group" if "group" in frame else None, frame["y"].dtype.is_integer()
    return pl.DataFrame(manyfit.fit(frame, model, by, family="poisson" if is_counted else None).coefficients)


def effects(share: float = 1) -> Results:
    for job, frame, goal in jobs(share):
        model = "y ~ x1 + x2 + x3 | " + " + ".join(name for name in "ab" if name in frame)
        seconds, ours = timed(partial(table, frame, model))
        frame.write_csv(path := SCRATCH / "effects.csv")
        estimator = "fepois" if frame["y"].dtype.is_integer() else "feols"
        if not (printed := in_r("fixest", FIXEST, path, model, estimator)):
            return
        rival, *estimates = printed
        # On the chain, fixest's default tolerance stops it short.
        agree(ours["estimate"], estimates, 1e-3)
        yield Result(SECTION, job, "fixest's `split`" if "group" in frame else "fixest", seconds, rival, goal)
