"""What is done with the fits: tests, pooling, saving and scoring."""

import subprocess
from functools import partial

import numpy as np
import polars as pl

import manyfit
from cliffs import table_of
from track import BINARY, COSTS, SCRATCH, Result, Results, agree, command, formula, in_r, panel, predictors, timed

SECTION = "Using the fits"

LIMMA = """
suppressMessages(library(limma))
files <- commandArgs(TRUE)
genes <- as.matrix(read.csv(files[1], row.names = 1))
design <- model.matrix(~ arm + age, read.csv(files[2]))
run <- function() topTable(eBayes(lmFit(genes, design)), coef = 2, number = Inf, sort.by = "none")
write.csv(run(), files[3])
cat(median(replicate(3, system.time(run())[["elapsed"]])))
"""


def costs() -> Results:
    frame = pl.read_parquet(panel(200_000, 30, 3)).rechunk()
    fit = partial(table_of, frame, formula(3), by="group")
    plain = fit()[0]
    jobs = {
        "a hypothesis": partial(fit, "tests", hypothesis="x1 - x2"),
        "a joint hypothesis": partial(fit, "tests", hypothesis="x1, x2"),
        "`adjust`": partial(fit, adjust="bh"),
        "`moderate`": partial(fit, moderate=True),
        "`pool`": partial(fit, pool=True),
    }
    for job, run in jobs.items():
        yield Result(COSTS, f"{job}, 200,000 groups x 30 rows x 3", "a plain fit", run()[0], plain, 1 / 1.5)


def limma() -> Results:
    random, samples = np.random.default_rng(1), [f"s{at}" for at in range(24)]
    sheet = pl.DataFrame({"sample": samples, "arm": ["a", "b"] * 12, "age": random.uniform(20, 70, 24)})
    values = random.standard_normal((20_000, 24)) * random.lognormal(0, 0.5, (20_000, 1))
    values[random.random(values.shape) < 0.03] = np.nan
    names = pl.DataFrame({"gene": [f"g{at}" for at in range(20_000)]})
    genes = names.hstack(pl.DataFrame(values, schema=samples))
    files = [SCRATCH / name for name in ("genes.csv", "samples.csv", "limma.csv")]
    genes.write_csv(files[0])
    sheet.write_csv(files[1])
    if not (rival := in_r("limma", LIMMA, *files)):
        return
    seconds, ours = table_of(sheet, "genes ~ arm + age", matrix={"genes": genes}, moderate=True, adjust="bh")
    ours, theirs = ours.filter(term="arm[b vs a]"), pl.read_csv(files[2])
    agree(ours.select("estimate", "statistic", "adjusted_p_value"), theirs.select("logFC", "t", "adj.P.Val"))
    yield Result(SECTION, "20,000 genes x 24 samples with 3% gaps, moderated", "limma", seconds, rival[0], 10)


def saved() -> Results:
    data, model, few = panel(1_000_000, 12, 3), SCRATCH / "model.parquet", SCRATCH / "few.parquet"
    fitting, wide = command(data, formula(3), "--table=wide")
    subprocess.run(
        [BINARY, "fit", data, formula(3), "--by=group", "-q", "--save", model], check=True, stdout=subprocess.DEVNULL
    )
    new = pl.read_parquet(data, columns=["group", *predictors(3)]).sample(1_000_000, shuffle=True, seed=1).rechunk()
    new.head(10).write_parquet(few)
    predicting = timed(lambda: subprocess.run([BINARY, "predict", model, few], check=True, capture_output=True))[0]
    yield Result(SECTION, "`manyfit predict`, 10 rows, 1,000,000 groups saved", "the fit", predicting, fitting, 5)

    line = sum((pl.col(term) * pl.col(f"{term}_right") for term in predictors(3)), pl.col("Intercept"))
    for groups, loaded in [(1_000_000, manyfit.load(model)), (10_000, None)]:
        if loaded is None:
            manyfit.fit(pl.scan_parquet(data).filter(pl.col("group") <= groups), formula(3), "group").save(model)
            loaded, new = manyfit.load(model), new.with_columns(pl.col("group") % groups + 1)
        slopes = wide.head(groups).select("group", "Intercept", *predictors(3)).rechunk().lazy()
        joined = new.lazy().join(slopes, on="group", how="left", maintain_order="left").select(line)
        (seconds, ours), (rival, theirs) = timed(partial(loaded.predict, new)), timed(joined.collect)
        agree(ours["fitted"], theirs.to_series())
        yield Result(SECTION, f"1,000,000 rows scored by {groups:,} loaded groups", "a polars join", seconds, rival, 1)


def uses() -> Results:
    for races in (costs, limma, saved):
        yield from races()
