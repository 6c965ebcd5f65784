"""The races. Each peer runs in its best idiom, and must give our answers."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import polars_ds as pds
import polars_ols
import statsmodels.api as sm
from nilearn.mass_univariate import permuted_ols

import manyfit
from calendars import calendars
from calibrated import calibrated
from cliffs import cliffs
from curves import curves
from effects import effects
from families import families
from grids import grids
from mixed import mixed
from outliers import outliers
from scans import scans
from tools import tools
from track import COSTS, SCRATCH, Result, Results, agree, command, formula, panel, predictors, timed
from tuning import tuning
from uses import uses

# polars-ds still calls this on its weights, though polars has dropped it; a group's rows are in one chunk anyway.
pl.Expr.rechunk = lambda self: self  # type: ignore[attr-defined]


def report(frame: pl.LazyFrame, terms: int, **options: Any) -> pl.DataFrame:
    fits = pds.lin_reg_report(*predictors(terms), target="y", add_bias=True, **options)
    return frame.group_by("group").agg(fits.alias("fit")).explode("fit").unnest("fit").collect()


def agree_with_report(ours: pl.DataFrame, theirs: pl.DataFrame) -> None:
    key, term = pl.col("group").cast(pl.String), pl.col("features").replace("__bias__", "Intercept")
    agree(ours.sort(key, "term").select("estimate", "std_error"), theirs.sort(key, term).select(pl.nth(2, 3)))


def saved(make: Callable[[], pl.DataFrame]) -> tuple[float, pl.DataFrame]:
    out = SCRATCH / "theirs.parquet"
    return timed(lambda: make().write_parquet(out))[0], pl.read_parquet(out)


def describe(groups: int, rows: int, terms: int, shuffled: bool = False) -> str:
    return f"{groups:,} groups x {rows:,} rows x {terms}" + ", shuffled text keys" * shuffled


def files() -> Results:
    shapes: list[tuple[int, int, int, bool, str, float]] = [
        (200_000, 30, 3, False, "parquet", 50),
        (20_000, 250, 7, True, "parquet", 8),
        (40_000, 100, 5, False, "csv", 6),
    ]
    for groups, rows, terms, shuffled, ending, goal in shapes:
        data = panel(groups, rows, terms, shuffled=shuffled, ending=ending)
        seconds, ours = command(data, formula(terms))
        rival, theirs = saved(partial(report, pl.scan_csv(data) if ending == "csv" else pl.scan_parquet(data), terms))
        agree_with_report(ours, theirs)
        job = describe(groups, rows, terms, shuffled) + (", CSV" if ending == "csv" else "")
        yield Result("File to file", job, "polars-ds", seconds, rival, goal)

    for groups, rows, goal in [(100_000, 100, 3), (1_000, 10_000, 1.5)]:
        data, out = panel(groups, rows, 1, shuffled=True), SCRATCH / "theirs.parquet"
        seconds, ours = command(data, "y ~ x1", "--table=wide")
        select = (
            f"""SELECT "group", regr_intercept(y, x1), regr_slope(y, x1), regr_r2(y, x1) FROM '{data}' GROUP BY 1"""
        )
        rival = timed(partial(duckdb.execute, f"COPY ({select}) TO '{out}'"))[0]
        agree(ours.select("Intercept", "x1", "r_squared"), pl.read_parquet(out).sort("group").drop("group"))
        yield Result("File to file", describe(groups, rows, 1, True) + ", `wide`", "DuckDB", seconds, rival, goal)


def frames() -> Results:
    shapes = [
        (200_000, 30, 3, False, 200),
        (20_000, 250, 7, False, 100),
        (20_000, 250, 7, True, 15),
        (2_000, 1_000, 31, False, 16),
    ]
    for groups, rows, terms, shuffled, goal in shapes:
        frame = pl.read_parquet(panel(groups, rows, terms, shuffled=shuffled)).rechunk()
        seconds, ours = timed(partial(lambda *given: manyfit.fit(*given).coefficients, frame, formula(terms), "group"))
        rival, theirs = timed(partial(report, frame.lazy(), terms))
        agree_with_report(ours, theirs)
        yield Result("Python frames", describe(groups, rows, terms, shuffled), "polars-ds", seconds, rival, goal)


def normal_equations(x: Any, y: Any) -> Any:
    transposed = x.transpose(0, 2, 1)
    return np.linalg.solve(transposed @ x, transposed @ y.reshape(*x.shape[:2], -1))


def arrays() -> Results:
    random = np.random.default_rng(1)
    for groups, rows, columns, goal in [
        (500_000, 24, 4, 6),
        (50_000, 252, 8, 5),
        (2_500, 1_000, 32, 3.5),
        (800, 2_500, 64, 2),
        (200, 5_000, 128, 2),
    ]:
        x = random.standard_normal((groups, rows, columns - 1))
        y = x.sum(axis=2) + random.standard_normal((groups, rows))
        (seconds, ours), (rival, theirs) = timed(partial(manyfit.lstsq, x, y)), timed(partial(normal_equations, x, y))
        agree(ours, theirs[..., 0])
        yield Result("NumPy arrays", describe(groups, rows, columns - 1), "NumPy", seconds, rival, goal)

    x, y = random.standard_normal((1, 500, 6)), random.standard_normal((1, 500, 20_000))
    (complete, ours), (rival, theirs) = timed(lambda: manyfit.lstsq(x, y)), timed(lambda: normal_equations(x, y))
    agree(ours, theirs)
    yield Result("NumPy arrays", "500 rows x 6, 20,000 targets", "NumPy", complete, rival, 1.5)
    y[random.random(y.shape) < 0.05] = np.nan
    gaps = timed(lambda: manyfit.lstsq(x, y))[0]
    yield Result(COSTS, "5% gaps in 20,000 targets", "no gaps", gaps, complete, 1 / 5)


def statsmodels_loop(data: Path, groups: int, clustered: bool) -> Any:
    frame = pd.read_parquet(data, filters=[("group", "<=", groups)])

    def errors(rows: Any) -> Any:
        model = sm.OLS(rows["y"].to_numpy(), sm.add_constant(rows[predictors(6)].to_numpy()))
        return (
            model.fit(cov_type="cluster", cov_kwds={"groups": rows["firm"].to_numpy()})
            if clustered
            else model.fit(cov_type="HC3")
        ).bse

    return np.concatenate([errors(rows) for _, rows in frame.groupby("group")])


def models() -> Results:
    data, model = panel(20_000, 250, 6), formula(6)
    frame, plain = pl.scan_parquet(data), command(data, model)[0]
    features: list[tuple[str, list[str], float]] = [
        ("weights", [model, "--weights=w"], 1.5),
        ("a transform", [model.replace("x6", "log(abs(x6))")], 1.5),
        ("HC3", [model, "--se=hc3"], 3),
        ("clusters", [model, "--cluster=firm"], 3),
        ("lasso", [model, "--lasso=0.5"], 2),
        ("ridge", [model, "--ridge=5"], 2),
        ("elastic net", [model, "--elastic-net=0.5"], 2),
        ("non-negative", [model, "--non-negative"], 2),
    ]
    ours = {name: command(data, *arguments) for name, arguments, _ in features}
    for name, _, most in features[:5]:
        yield Result(COSTS, f"{name}, file to file", "a plain fit", ours[name][0], plain, 1 / most)

    section = "Models, file to file: " + describe(20_000, 250, 6)
    rival, theirs = saved(partial(report, frame, 6, weights="w"))
    agree_with_report(ours["weights"][1], theirs)
    yield Result(section, "weights", "polars-ds", ours["weights"][0], rival, 4)
    # Its own HC3 raises a type error under `group_by`, and could only be slower than this.
    rival = saved(partial(report, frame, 6))[0]
    yield Result(section, "HC3", "polars-ds, plain errors", ours["HC3"][0], rival, 4)
    penalties: list[tuple[str, dict[str, Any]]] = [
        ("lasso", {"l1_reg": 0.5}),
        ("ridge", {"l2_reg": 5.0}),
        ("elastic net", {"l1_reg": 0.25, "l2_reg": 0.25}),
        ("non-negative", {"positive": True}),
    ]
    for name, penalty in penalties:
        fits = pds.lin_reg(*predictors(6), target="y", add_bias=True, **penalty).alias("fit")
        rival, theirs = saved(frame.group_by("group").agg(fits).collect)
        estimates = np.array(theirs.sort("group")["fit"].to_list())
        agree(ours[name][1]["estimate"], np.roll(estimates, 1, axis=1).ravel(), 1e-3)
        yield Result(section, name, "polars-ds", ours[name][0], rival, 4)
    for name in ["HC3", "clusters"]:
        rival, errors = timed(partial(statsmodels_loop, data, 20_000, name == "clusters"))
        agree(ours[name][1]["std_error"], errors)
        yield Result(section, name, "statsmodels loop", ours[name][0], rival, 100)


def windows() -> Results:
    frame = pl.read_parquet(panel(3_000, 2_500, 3)).rechunk()
    for window in [60, 750]:
        fit = partial(manyfit.fit, frame, formula(3), "group", order="t", window=window)
        seconds, ours = timed(partial(lambda fit: fit().wide, fit))
        last = ours.filter(pl.col("t") == 2_499).select(*predictors(3), "Intercept")
        rolling = pds.rolling_lin_reg(*predictors(3), target="y", add_bias=True, window_size=window)
        rival, theirs = timed(partial(frame.select, "t", rolling.over("group").alias("fit")))
        agree(last, theirs.unnest("fit").filter(pl.col("t") == 2_499)["coeffs"].to_list(), 1e-6)
        yield Result(
            "Windows, from Python", f"{describe(3_000, 2_500, 3)}, window {window}", "polars-ds", seconds, rival, 10
        )
        options = polars_ols.RollingKwargs(window_size=window)
        rolling = polars_ols.compute_rolling_least_squares(
            "y", *predictors(3), add_intercept=True, mode="coefficients", rolling_kwargs=options
        )
        rival, theirs = timed(partial(frame.select, "t", rolling.over("group").alias("fit")))
        agree(last, theirs.filter(pl.col("t") == 2_499)["fit"].struct.unnest(), 1e-6)
        yield Result(
            "Windows, from Python", f"{describe(3_000, 2_500, 3)}, window {window}", "polars-ols", seconds, rival, 10
        )


def permutations() -> Results:
    random, shuffles = np.random.default_rng(1), 500
    x, y = random.standard_normal((500, 5)), random.standard_normal((500, 20_000))
    y[:, :200] += np.outer(x[:, 0], np.linspace(0, 0.4, 200))
    frame = pl.DataFrame(np.hstack([x, y]), [*predictors(5), *(f"y{target}" for target in range(20_000))])
    model = formula(5).replace("y", "y*")
    seconds, ours = timed(
        lambda: manyfit.fit(frame, model, permutations=shuffles, test="x1", device="cpu").coefficients
    )
    rival, theirs = timed(lambda: permuted_ols(x[:, :1], y, x[:, 1:], n_perm=shuffles, n_jobs=-1, random_state=0))
    ours = ours.filter(pl.col("term") == "x1")
    # The two draw different shuffles, and nilearn counts the degrees of freedom in its own way.
    agree(ours["statistic"], theirs["t"][0], 2e-2)
    agree(ours["family_p_value"], 10 ** -theirs["logp_max_t"][0], 0.1)
    yield Result(
        "Permutation tests", f"500 rows x 5, 20,000 targets, {shuffles} shuffles", "nilearn", seconds, rival, 15
    )


def spark() -> Results:
    import os

    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    builder = SparkSession.builder.master("local[*]").config("spark.ui.enabled", "false")
    session = (
        builder.config("spark.driver.bindAddress", "127.0.0.1")
        .config("spark.ui.showConsoleProgress", "false")
        .getOrCreate()
    )
    frame, names = session.read.parquet(str(panel(50_000, 30, 3))), predictors(3)

    def one_group(rows):  # type: ignore[no-untyped-def]
        import pandas as pd
        import statsmodels.api as sm

        fit = sm.OLS(rows["y"].to_numpy(), sm.add_constant(rows[names].to_numpy())).fit()
        low, high = fit.conf_int().T
        figures = {"beta": fit.params, "se": fit.bse, "t": fit.tvalues, "p": fit.pvalues, "low": low, "high": high}
        return pd.DataFrame({"group": rows["group"].iloc[0], "features": ["Intercept", *names], **figures})

    def written(table: Any) -> tuple[float, pl.DataFrame]:
        out = SCRATCH / "spark"
        return timed(lambda: table().write.mode("overwrite").parquet(str(out)))[0], pl.read_parquet(out / "*.parquet")

    schema = "group long, features string, beta double, se double, t double, p double, low double, high double"
    seconds, ours = written(lambda: manyfit.spark.fit(frame, formula(3), "group").coefficients)
    rival, theirs = written(
        lambda: frame.select("group", "y", *names).groupBy("group").applyInPandas(one_group, schema)
    )
    session.stop()
    agree_with_report(ours, theirs)
    yield Result("Spark", describe(50_000, 30, 3), "applyInPandas, statsmodels", seconds, rival, 20)


RACES: list[Callable[[], Results]] = [
    tools,
    files,
    frames,
    arrays,
    models,
    families,
    outliers,
    curves,
    mixed,
    tuning,
    windows,
    calendars,
    permutations,
    scans,
    effects,
    cliffs,
    grids,
    uses,
    calibrated,
    spark,
]
