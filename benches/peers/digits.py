"""Correct digits on NIST's linear least-squares sets, for each of our routes and for the peers.

The folder holds a CSV file for each set, with `y` and its `x` columns. The standard is arithmetic to
100 digits on the design in f64, which is what every solver here is given.
"""

import math
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
import polars as pl
import polars_ds as pds
import polars_statistics as ps
import statsmodels.api as sm

import manyfit
from track import SCRATCH, in_r

DEGREES = {"Norris": 1, "Pontius": 2, "NoInt1": 1, "NoInt2": 1, "Filip": 10, "Longley": 1}
DEGREES |= {f"Wampler{number}": 5 for number in range(1, 6)}


def ours(device: Any, x: Any, y: Any) -> Any:
    return manyfit.lstsq(x, y, device=device)


def polars_ds(x: Any, y: Any) -> Any:
    frame = pl.DataFrame(x).with_columns(y=y)
    return frame.select(pds.lin_reg(*frame.columns[:-1], target="y")).item()


SOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    **{f"`{device}`": partial(ours, device) for device in ("cpu", "gpu", "reference")},
    "NumPy `lstsq`": lambda x, y: np.linalg.lstsq(x, y)[0],
    "NumPy `solve`": lambda x, y: np.linalg.solve(x.T @ x, x.T @ y),
    "statsmodels": lambda x, y: sm.OLS(y, x).fit().params,
    "polars-ds": polars_ds,
}


def digits(found: Any, exact: Any, errors: Any) -> str:
    """Those of the worst estimate, against the larger of itself and its standard error."""
    if found is None:
        return "none"
    terms = zip(found, exact, errors, strict=True)
    error = max(float(abs(float(value) - wanted) / max(abs(wanted), spread)) for value, wanted, spread in terms)
    return f"{max(0.0, -math.log10(max(error, 1e-16))):.1f}"


def exactly(x: Any, y: Any) -> tuple[Any, Any]:
    """The estimates and their standard errors."""
    design, target = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist())
    inverse = (design.T * design) ** -1
    exact = inverse * (design.T * target)
    sigma = mpmath.norm(target - design * exact) / mpmath.sqrt(x.shape[0] - x.shape[1])
    return exact, [sigma * mpmath.sqrt(inverse[term, term]) for term in range(x.shape[1])]


def timestamps() -> None:
    """A trend on Unix time, with a row each minute: the digits of its slope or of its error, whichever are fewer."""
    random, seconds = np.random.default_rng(0), 60.0 * np.arange(200)
    z, noise = random.standard_normal((2, 200))
    frame = pl.DataFrame({"t": 1.7e9 + seconds, "z": z, "y": seconds / 1000 + z + noise})
    x, y = sm.add_constant(frame.drop("y").to_numpy()), frame["y"].to_numpy()
    SCRATCH.mkdir(parents=True, exist_ok=True)
    frame.write_csv(path := SCRATCH / "trend.csv")
    script = 'cat(sprintf("%.17g", fixest::feols(y ~ t + z, read.csv(commandArgs(TRUE)))$coeftable[2, 1:2]))'
    summary, fit = frame.select(ps.ols_summary("y", "t", "z")).item()[1], sm.OLS(y, x).fit()
    found = {
        "manyfit": manyfit.fit(frame, "y ~ t + z").coefficients.select("estimate", "std_error").row(1),
        "statsmodels": (fit.params[1], fit.bse[1]),
        "fixest": in_r("fixest", script, path) or None,
        "polars-ds": list(frame.select(pds.lin_reg_report("t", "z", target="y", add_bias=True))[0, 0].values())[1:3],
        "polars-statistics": (summary["estimate"], summary["std_error"]),
    }
    exact = [column[1] for column in exactly(x, y)]
    print(f"\n| {' | '.join(found)} |\n|{'--:|' * len(found)}")
    print(f"| {' | '.join(digits(own, exact, [0, 0]) for own in found.values())} |")


def main() -> None:
    warnings.simplefilter("ignore")
    mpmath.mp.dps = 100
    print(f"| set | {' | '.join(SOLVERS)} |\n|---|{'--:|' * len(SOLVERS)}")
    for name, degree in DEGREES.items():
        table = pl.read_csv(Path(sys.argv[1]) / f"{name}.csv", infer_schema_length=None).cast(pl.Float64)
        y, columns = table["y"].to_numpy(), table.drop("y").to_numpy()
        ones = [] if name.startswith("NoInt") else [np.ones((len(y), 1))]
        x = np.hstack([*ones, *(columns**power for power in range(1, degree + 1))])
        exact, errors = exactly(x, y)
        print(f"| {name} | {' | '.join(digits(solve(x, y), exact, errors) for solve in SOLVERS.values())} |")
    timestamps()


if __name__ == "__main__":
    main()
