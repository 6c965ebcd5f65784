"""The races of voom, and what the errors that hold their level cost."""

from functools import partial

import numpy as np
import polars as pl

from cliffs import table_of
from track import COSTS, SCRATCH, Result, Results, agree, formula, in_r, panel

VOOM = """
suppressMessages(library(edgeR))
files <- commandArgs(TRUE)
counts <- as.matrix(read.csv(files[1], row.names = 1))
design <- model.matrix(~ arm + age, read.csv(files[2]))
run <- function() {
    y <- DGEList(counts)
    y <- calcNormFactors(y[filterByExpr(y, design), , keep.lib.sizes = FALSE])
    topTable(eBayes(lmFit(voom(y, design), design)), coef = 2, number = Inf, sort.by = "none")
}
write.csv(run(), files[3])
cat(median(replicate(3, system.time(run())[["elapsed"]])))
"""


def voom() -> Results:
    random, samples = np.random.default_rng(1), [f"s{at}" for at in range(24)]
    sheet = pl.DataFrame({"sample": samples, "arm": ["a", "b"] * 12, "age": random.uniform(20, 70, 24)})
    means = np.exp(random.normal(5, 2, (20_000, 1))) * random.uniform(0.5, 2, 24)
    names = pl.DataFrame({"gene": [f"g{at}" for at in range(20_000)]})
    genes = names.hstack(pl.DataFrame(random.negative_binomial(10, 10 / (10 + means)), schema=samples))
    files = [SCRATCH / name for name in ("counts.csv", "samples.csv", "voom.csv")]
    genes.write_csv(files[0])
    sheet.write_csv(files[1])
    if not (rival := in_r("edgeR", VOOM, *files)):
        return
    seconds, ours = table_of(sheet, "genes ~ arm + age", matrix={"genes": genes}, voom=True, adjust="bh")
    ours, theirs = ours.filter(term="arm[b vs a]", status="ok"), pl.read_csv(files[2])
    agree(ours.select("estimate", "statistic", "adjusted_p_value"), theirs.select("logFC", "t", "adj.P.Val"), 1e-6)
    yield Result("Using the fits", "20,000 genes x 24 samples, by voom", "edgeR and limma", seconds, rival[0], 20)


def errors() -> Results:
    for groups, rows in [(10_000, 250), (4, 1_000_000)]:
        frame = pl.read_parquet(panel(groups, rows, 3)).rechunk()
        fit, shape = partial(table_of, frame, formula(3), by="group"), f"{groups:,} groups x {rows:,} rows x 3"
        times = fit(cluster="firm", se="hc2")[0], fit(cluster="firm")[0]
        yield Result(COSTS, f"CR2, {shape}, 25 clusters", "plain clusters", *times, 1 / 4)
    frame = pl.read_parquet(panel(100_000, 70, 1)).rechunk()
    # A trend's residuals are autocorrelated, so that each fit has its own degrees of freedom.
    frame = frame.with_columns(pl.col("y").ewm_mean(alpha=0.5).over("group"))
    fit = partial(table_of, frame, "y ~ t", by="group", order="t")
    yield Result(COSTS, "`ar1`, 100,000 groups x 70 rows x 1", "classical errors", fit(se="ar1")[0], fit()[0], 1 / 1.5)
    fit = partial(table_of, pl.read_parquet(panel(200_000, 30, 3)).rechunk(), formula(3), by="group")
    times = fit("tests", hypothesis="x1 / x2")[0], fit()[0]
    yield Result(COSTS, "a nonlinear hypothesis, 200,000 groups x 30 rows x 3", "a plain fit", *times, 1 / 1.5)


def calibrated() -> Results:
    yield from voom()
    yield from errors()
