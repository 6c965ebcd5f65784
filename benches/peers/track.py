"""What every race shares: made-up data, the clock, and the check that both sides agree."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

ROOT = Path(__file__).parents[2]
BINARY = ROOT / "target/release/manyfit"
SCRATCH = ROOT / "target/races"
COSTS = "What a feature costs"


@dataclass(frozen=True)
class Result:
    section: str
    job: str
    rival: str
    seconds: float
    rival_seconds: float
    goal: float | None
    """The least ratio of the rival's time to ours that we aim for."""

    @property
    def ratio(self) -> float:
        return self.rival_seconds / self.seconds


Results = Iterator[Result]


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    """The median time of the warm calls, and the last result. A slow side gets fewer of them."""
    result, times = run(), list[float]()
    while len(times) < 7 and (not times or sum(times) < 3):
        del result
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def agree(ours: Any, theirs: Any, tolerance: float = 1e-7) -> None:
    ours, theirs = np.asarray(ours, dtype=float), np.asarray(theirs, dtype=float)
    assert ours.size > 0 and ours.shape == theirs.shape, (ours.shape, theirs.shape)
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def in_r(package: str, script: str, *arguments: object) -> list[float]:
    """The numbers that a script prints, or none if no R has its package. RSCRIPT may list several Rs, as PATH does."""
    for program in filter(shutil.which, os.environ.get("RSCRIPT", "Rscript").split(os.pathsep)):
        if subprocess.run([program, "-e", f"library({package})"], capture_output=True).returncode == 0:
            (path := SCRATCH / "peer.R").write_text(script)
            done = subprocess.run([program, path, *map(str, arguments)], check=True, capture_output=True)
            return [float(word) for word in done.stdout.split()]
    print(f"no R has {package}, so its race is left out", file=sys.stderr)
    return []


def panel(groups: int, rows: int, terms: int, *, shuffled: bool = False, ending: str = "parquet") -> Path:
    """A panel as polars saves it by default, with columns for weights, clusters and time."""
    path = SCRATCH / f"{groups}x{rows}x{terms}{'-shuffled' * shuffled}.{ending}"
    if not path.exists():
        sizes = [f"--groups={groups}", f"--rows={rows}", f"--terms={terms}", "--format=arrow"]
        flags = ["--shuffle", "--text-keys"] if shuffled else []
        frame = pl.read_ipc(
            subprocess.run([BINARY, "generate", *sizes, *flags], check=True, capture_output=True).stdout
        )
        if ending == "csv":
            frame.write_csv(path)
        else:
            row = pl.int_range(pl.len())
            weights = pl.Series(np.random.default_rng(1).uniform(0.5, 2, len(frame)))
            frame.with_columns(w=weights, firm=row % 25, t=row % rows).write_parquet(path)
    return path


def predictors(terms: int) -> list[str]:
    return [f"x{term + 1}" for term in range(terms)]


def formula(terms: int) -> str:
    return "y ~ " + " + ".join(predictors(terms))


def command(data: Path, model: str, *options: str) -> tuple[float, pl.DataFrame]:
    """Our whole process, from file to Parquet file."""
    out = SCRATCH / "ours.parquet"
    arguments = [str(BINARY), "fit", str(data), model, "--by=group", "--quiet", "-o", str(out), *options]
    return timed(lambda: subprocess.run(arguments, check=True))[0], pl.read_parquet(out)
