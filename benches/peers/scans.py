"""Scans against NumPy in f32, Matrix eQTL and PLINK 2. The last two run only where they are installed."""

import shutil
import subprocess
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from scipy import stats

import manyfit
from track import COSTS, SCRATCH, Result, Results, agree, in_r, predictors, timed

SECTION, COVARIATES, MAX_P = "Scans, from Python", 8, 1e-5
MODEL = " + ".join(["each(markers)", *predictors(COVARIATES)])

MATRIX_EQTL = """
library(MatrixEQTL)
arguments <- commandArgs(TRUE)
rows <- as.integer(arguments[2])
sliced <- function(name, ...) {
  path <- file.path(arguments[1], name)
  data <- SlicedData$new(matrix(as.double(readBin(path, n = file.size(path), ...)), ncol = rows, byrow = TRUE))
  data$ResliceCombined(sliceSize = 2000)
  data
}
markers <- sliced("markers", "integer", size = 1)
genes <- sliced("genes", "double")
covariates <- sliced("covariates", "double")
limit <- as.double(arguments[3])
run <- function() Matrix_eQTL_engine(markers, genes, covariates, NULL, limit, verbose = FALSE)
invisible(capture.output(time <- system.time(found <- run())))
cat(time[["elapsed"]], sort(found$all$eqtls$statistic))
"""


def study(rows: int, candidates: int, targets: int) -> tuple[Any, Any, Any]:
    """Covariates, markers and genes, each with its variables in rows. The first markers act on the genes."""
    random = np.random.default_rng(1)
    limits = random.integers(13, 128, (candidates, 1), dtype=np.uint8)
    markers = sum((random.integers(0, 256, (candidates, rows), dtype=np.uint8) < limits).view(np.int8) for _ in "ab")
    covariates, genes = random.standard_normal((COVARIATES, rows)), random.standard_normal((targets, rows))
    acting = np.arange(min(200, candidates))
    np.add.at(genes, acting % targets, 12 / np.sqrt(rows) * np.asarray(markers)[acting])
    return covariates, markers, genes + covariates[0]


def scan(covariates: Any, markers: Any, genes: Any, **options: Any) -> pl.DataFrame:
    frame, matrix = pl.DataFrame(covariates.T, predictors(COVARIATES)), {"markers": markers, "genes": genes}
    fit = manyfit.fit(frame, f"genes ~ {MODEL}", matrix=matrix, max_p=MAX_P, device="cpu", **options)
    return pl.DataFrame(fit.coefficients)


def with_numpy(covariates: Any, markers: Any, genes: Any) -> Any:
    """The hits' t statistics: residualise, normalise, multiply in blocks and threshold."""
    basis = np.linalg.qr(np.column_stack([np.ones(genes.shape[1]), covariates.T]))[0].astype(np.float32)
    df = basis.shape[0] - basis.shape[1] - 1

    def unit(values: Any) -> Any:
        values = values.astype(np.float32)
        values -= values @ basis @ basis.T
        values *= 1 / np.sqrt(np.einsum("ij,ij->i", values, values))[:, None]
        return values

    least = stats.t.isf(MAX_P / 2, df)
    least, targets, hits = np.float32(least / np.sqrt(least**2 + df)), unit(genes).T, []
    step = 1024 if len(genes) > 100 else 128
    for start in range(0, len(markers), step):
        r = (unit(markers[start : start + step]) @ targets).ravel()
        hits.append(r[np.flatnonzero((r >= least) | (r <= -least))])
    r = np.concatenate(hits).astype(float)
    return r * np.sqrt(df / (1 - r**2))


def agree_on_hits(ours: pl.DataFrame, theirs: Any, tolerance: float) -> None:
    """A peer in f32 may put a pair at the threshold on its other side."""
    assert abs(len(ours) - len(theirs)) <= 1 + len(ours) / 500, (len(ours), len(theirs))
    common = min(len(ours), len(theirs))
    own, other = (np.sort(np.abs(np.asarray(side)))[-common:] for side in (ours["statistic"], theirs))
    agree(own, other, tolerance)


def with_matrix_eqtl(covariates: Any, markers: Any, genes: Any) -> list[float]:
    """The time of its engine alone, then its hits' statistics. It needs an R with a fast BLAS."""
    for name, values in {"covariates": covariates, "markers": markers, "genes": genes}.items():
        values.tofile(SCRATCH / name)
    return in_r("MatrixEQTL", MATRIX_EQTL, SCRATCH, genes.shape[1], MAX_P)


def with_plink(covariates: Any, markers: Any, target: Any, ending: str) -> tuple[float, Any]:
    """Its whole process, from its own binary files."""
    (candidates, rows), stem = markers.shape, SCRATCH / "plink"
    codes = np.array([3, 2, 0], np.uint8)[markers].reshape(candidates, rows // 4, 4)
    packed = codes[..., 0] | codes[..., 1] << 2 | codes[..., 2] << 4 | codes[..., 3] << 6
    stem.with_suffix(".bed").write_bytes(bytes([0x6C, 0x1B, 1]) + packed.tobytes())
    stem.with_suffix(".bim").write_text("".join(f"1 m{at} 0 {at + 1} A C\n" for at in range(candidates)))
    stem.with_suffix(".fam").write_text("".join(f"0 s{at} 0 0 0 {value}\n" for at, value in enumerate(target)))
    sheet = pl.DataFrame(covariates.T, predictors(COVARIATES)).insert_column(
        0, pl.Series("#IID", [f"s{at}" for at in range(rows)])
    )
    sheet.write_csv(stem.with_suffix(".cov"), separator="\t")
    options = f"--bfile {stem} --covar {stem}.cov --glm hide-covar no-firth --pfilter {MAX_P} --out {stem}"
    seconds, _ = timed(lambda: subprocess.run(["plink2", *options.split()], check=True, capture_output=True))
    found = pl.read_csv(f"{stem}.PHENO1.glm.{ending}", separator="\t")
    return seconds, found["T_STAT" if ending == "linear" else "Z_STAT"]


def describe(rows: int, candidates: int, targets: int) -> str:
    return f"{rows:,} rows x {candidates:,} candidates x {targets:,} target{'s' * (targets > 1)}"


def scans(shrink: int = 1) -> Results:
    for shape, goal in [((500, 50_000 // shrink, 10_000), 1.5), ((5_000, 100_000 // shrink, 1), 3)]:
        covariates, markers, genes = data = study(*shape)
        (seconds, ours), job = timed(partial(scan, *data)), describe(*shape)
        rival, theirs = timed(partial(with_numpy, *data))
        agree_on_hits(ours, theirs, 1e-3)
        yield Result(SECTION, job, "NumPy, f32", seconds, rival, goal)
        if len(genes) > 1 and (found := with_matrix_eqtl(*data)):
            agree_on_hits(ours, found[1:], 1e-5)
            yield Result(SECTION, job, "Matrix eQTL", seconds, found[0], 3)
        if len(genes) == 1 and shutil.which("plink2"):
            rival, theirs = with_plink(covariates, markers, genes[0], "linear")
            agree_on_hits(ours, theirs, 1e-4)
            yield Result(SECTION, job, "PLINK 2", seconds, rival, 2)

        # Small integers have no value for a gap, so both sides of this are f32.
        whole = markers.astype(np.float32)
        seconds, _ = timed(partial(scan, covariates, whole, genes))
        whole.ravel()[np.random.default_rng(2).integers(0, whole.size, whole.size // 50)] = np.nan
        yield Result(
            COSTS, f"2% gaps, {job}", "no gaps", timed(partial(scan, covariates, whole, genes))[0], seconds, 1 / 3
        )

    if shutil.which("plink2"):
        covariates, markers, genes = study(*(shape := (5_000, 10_000 // shrink, 1)))
        cases = (genes > np.median(genes)).astype(float)
        seconds, ours = timed(partial(scan, covariates, markers, cases, family="binomial"))
        rival, theirs = with_plink(covariates, markers, 1 + cases[0].astype(int), "logistic")
        agree_on_hits(ours, theirs, 1e-3)
        yield Result(SECTION, f"logistic, {describe(*shape)}", "PLINK 2", seconds, rival, 2)
