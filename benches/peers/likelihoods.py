"""On how many small, unbalanced mixed models lme4 finds a higher restricted likelihood than we do, or a lower one."""

import numpy as np
import polars as pl

import manyfit
from track import SCRATCH, in_r

MODELS = 500
# Two log-likelihoods count as one within this distance.
SAME = 1e-6
TERMS = ["(1 | a)", "(x | a)", "(x || a)", "(1 | b/a)", "(1 | a) + (1 | c)", "(x | a) + (1 | c)"]

LME4 = """
suppressMessages(library(lme4))
given <- commandArgs(TRUE)
groups <- split(rows <- read.csv(given[1]), rows$group)
one <- function(own) logLik(suppressWarnings(suppressMessages(lmer(as.formula(given[2]), own))))
cat(format(sapply(groups, one), digits = 15))
"""


def drawn(group: int) -> pl.DataFrame:
    """Levels `a` of 2 to 9 rows are nested in `b` and crossed by `c`. Each effect's deviation is from 0 to 30."""
    random = np.random.default_rng(group)
    a = np.repeat(np.arange(levels := random.integers(6, 15)), random.integers(2, 10, levels))
    c, (x, noise) = random.integers(0, 4, len(a)), random.standard_normal((2, len(a)))
    of_a, slopes, of_b, of_c = random.choice([0, 0.3, 1, 3, 30], (4, 1)) * random.standard_normal((4, levels))
    y = x + of_a[a] + slopes[a] * x + of_b[a // 3] + of_c[c] + noise
    return pl.DataFrame({"group": group, "a": a, "b": a // 3, "c": c, "x": x, "y": y})


def main() -> None:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    rows = pl.concat(map(drawn, range(MODELS)))
    rows.write_csv(path := SCRATCH / "likelihoods.csv")
    print("| random terms | ours have none | lme4's is higher | lme4's is lower |")
    for terms in TERMS:
        ours = manyfit.fit(rows, f"y ~ x + {terms}", "group").models["log_likelihood"].to_numpy()
        gains = np.array(in_r("lme4", LME4, path, f"y ~ x + {terms}")) - ours
        print(f"| {terms} | {np.isnan(ours).sum()} | {(gains > SAME).sum()} | {(gains < -SAME).sum()} |", flush=True)


if __name__ == "__main__":
    main()
