"""What a stepped window costs beside one plain fit of the same rows."""

import numpy as np
import polars as pl

import manyfit
from track import COSTS, SCRATCH, Result, Results, agree, command, timed

STOCKS = 3_000


def calendars() -> Results:
    random, days = np.random.default_rng(1), np.arange("2004-01-01", "2024-01-01", dtype="M8[D]")
    days = days[np.is_busday(days)]
    market = np.tile(random.standard_normal(len(days)), STOCKS)
    columns = {"group": np.repeat(np.arange(STOCKS), len(days)), "t": np.tile(days, STOCKS), "x": market}
    frame = pl.DataFrame(columns | {"y": market + random.standard_normal(len(market))})
    job, rival = f"monthly 36-month betas, {STOCKS:,} stocks x 20 years of days", "one plain fit for each stock"

    seconds, ours = timed(lambda: manyfit.fit(frame, "y ~ x", "group", order="t", window="36mo", step="1mo").wide)
    last = frame.filter(pl.col("t") > pl.col("t").max().dt.offset_by("-36mo"))
    agree(ours.filter(pl.col("t") == pl.col("t").max())["x"], manyfit.fit(last, "y ~ x", "group").wide["x"], 1e-9)
    plain = timed(lambda: manyfit.fit(frame, "y ~ x", "group").wide)[0]
    yield Result(COSTS, f"{job}, from Python", rival, seconds, plain, 1 / 3)

    frame.write_parquet(path := SCRATCH / "days.parquet")
    seconds = command(path, "y ~ x", "--table=wide", "--order=t", "--window=36mo", "--step=1mo")[0]
    yield Result(COSTS, f"{job}, file to file", rival, seconds, command(path, "y ~ x", "--table=wide")[0], 1 / 3)
