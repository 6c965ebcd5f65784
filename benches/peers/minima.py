"""How often the search for a curve finds the lowest minimum, and how often a GPU's search agrees with the CPU's.

For seeded curves the standard is the lower of two SciPy fits: from the true parameters, and from the best point of a
dense grid. For real dose-response curves it is the best of 50 SciPy fits from random starts within the bounds.
"""

import argparse
import itertools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.special

X = np.linspace(0, 10, 48)
RATES = np.geomspace(0.02, 50, 70)
# Two losses count as one within this fraction.
SAME = 1e-6


@dataclass
class Shape:
    name: str
    formula: str
    parameters: str
    """The nonlinear ones first, then the amplitudes, then the constant."""
    ranges: list[tuple[float, float]]
    """Each is drawn log-uniformly, as is the noise, whose range comes last."""
    parts: Callable[..., list[Any]]
    """The columns that the amplitudes multiply."""
    grid: list[tuple[float, ...]]

    def design(self, point: Any) -> Any:
        return np.column_stack([*self.parts(*point[: len(self.grid[0])]), np.ones_like(X)])

    def curve(self, point: Any) -> Any:
        return self.design(point) @ point[len(self.grid[0]) :]


SHAPES = [
    Shape(
        "decay",
        "a * exp(-k * x) + c",
        "k,a,c",
        [(0.1, 5), (1, 2), (0.1, 1), (0.005, 0.15)],
        lambda k: [np.exp(-k * X)],
        [(rate,) for rate in RATES],
    ),
    Shape(
        "peak",
        "a * exp(-((x - m) / w)^2) + c",
        "m,w,a,c",
        [(0.5, 9.5), (0.2, 3), (1, 2), (0.1, 1), (0.005, 0.15)],
        lambda m, w: [np.exp(-(((X - m) / w) ** 2))],
        list(itertools.product(np.linspace(0, 10, 95), np.geomspace(0.1, 10, 20))),
    ),
    Shape(
        "two decays",
        "a * exp(-k * x) + b * exp(-r * x) + c",
        "k,r,a,b,c",
        [(0.15, 0.6), (1.5, 6), (1, 2), (1, 2), (0.1, 1), (0.002, 0.05)],
        lambda k, r: [np.exp(-k * X), np.exp(-r * X)],
        list(itertools.combinations(RATES, 2)),
    ),
]
LOWER, UPPER = np.array([-0.5, -0.5, -5, 0.1]), np.array([2, 2, 12, 10])


def models(binary: Path, data: Any, formula: str, parameters: str, *options: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder) / "data.parquet", Path(folder) / "models.parquet"
        data.to_parquet(source)
        command = ["fit", str(source), formula, "--by", "curve", "--parameters", parameters, "--table", "models"]
        subprocess.run([binary, *command, "-o", result, *options], check=True, capture_output=True)
        return pd.read_parquet(result).set_index("curve")


def lowest_loss(shape: Shape, y: Any, truth: Any, corner: Any) -> float:
    from_grid = np.concatenate([corner, np.linalg.lstsq(shape.design(corner), y)[0]])
    fits = (
        scipy.optimize.leastsq(lambda p: shape.curve(p) - y, start, full_output=True) for start in (truth, from_grid)
    )
    return float(np.nanmin([np.sum(fit[2]["fvec"] ** 2) for fit in fits]))


def seeded(binary: Path, shape: Shape, count: int, gpu: str | None) -> Iterator[str]:
    random = np.random.default_rng(1)
    lows, highs = np.log(shape.ranges).T
    drawn = np.exp(random.uniform(lows, highs, (count, len(shape.ranges))))
    y = np.array([shape.curve(row[:-1]) for row in drawn]) + drawn[:, -1:] * random.normal(size=(count, len(X)))
    explained = np.array([np.sum((y @ np.linalg.qr(shape.design(corner)).Q) ** 2, axis=1) for corner in shape.grid])
    corners = np.array(shape.grid)[explained.argmax(axis=0)]
    best = np.array([lowest_loss(shape, *own) for own in zip(y, drawn[:, :-1], corners, strict=True)])
    data = pd.DataFrame({"curve": np.repeat(np.arange(count), len(X)), "x": np.tile(X, count), "y": y.ravel()})
    cpu = models(binary, data, f"y ~ {shape.formula}", shape.parameters, "--device", "cpu")
    is_ok = cpu.status == "ok"
    yield from (shape.name, f"{count:,}", f"{is_ok.mean():.2%}", f"{(cpu.rss <= best * (1 + SAME))[is_ok].mean():.2%}")
    if gpu:
        other = models(binary, data, f"y ~ {shape.formula}", shape.parameters, "--device", gpu)
        agrees = (other.status == "ok") & np.isclose(other.rss, cpu.rss, rtol=1e-9, atol=0)
        yield f"{agrees[is_ok].mean():.2%}"


def best_of_starts(x: Any, y: Any, random: Any) -> float:
    def residuals(p: Any) -> Any:
        return p[0] + (p[1] - p[0]) * scipy.special.expit((x - p[2]) / p[3]) - y

    def jacobian(p: Any) -> Any:
        z = (x - p[2]) / p[3]
        share = scipy.special.expit(z)
        slope = (p[0] - p[1]) * share * (1 - share) / p[3]
        return np.column_stack([1 - share, share, slope, slope * z])

    starts = random.uniform(LOWER, UPPER, (50, 4))
    starts[:, 3] = np.exp(random.uniform(np.log(LOWER[3]), np.log(UPPER[3]), 50))
    return 2 * float(
        min(scipy.optimize.least_squares(residuals, start, jacobian, (LOWER, UPPER)).cost for start in starts)
    )


def doses(binary: Path, path: Path, count: int) -> str:
    data = pd.read_parquet(path).dropna().query("dose_nm > 0").assign(x=lambda own: np.log(own.dose_nm))
    names, random = ["A", "B", "m", "s"], np.random.default_rng(1)
    lower, upper = (",".join(f"{name}={end}" for name, end in zip(names, own, strict=True)) for own in (LOWER, UPPER))
    formula = "viability ~ A + (B - A) / (1 + exp((m - x) / s))"
    ours = models(binary, data, formula, ",".join(names), "--lower", lower, "--upper", upper, "--device", "cpu")
    sample = data[data.curve.isin(random.choice(ours.index, count, replace=False))].groupby("curve")
    best = pd.Series({name: best_of_starts(own.x.to_numpy(), own.viability.to_numpy(), random) for name, own in sample})
    ratios, statuses = ours.rss[best.index] / best, ours.status.astype(str).value_counts().to_dict()
    as_low, lower = (ratios <= 1 + SAME).sum(), (ratios < 1 - SAME).sum()
    return f"{as_low} of {count} as low as SciPy, {lower} lower; of all: {statuses}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[2] / "target/release/manyfit")
    parser.add_argument("--curves", type=int, default=10_000, help="of each seeded shape")
    parser.add_argument("--gpu", help="the device to compare with the CPU, such as gpu")
    parser.add_argument("--doses", type=Path, help="a Parquet file with curve, dose_nm and viability")
    parser.add_argument("--sample", type=int, default=400, help="of its curves")
    options = parser.parse_args()
    with np.errstate(all="ignore"):
        for shape in SHAPES if options.curves else []:
            print("|", " | ".join(seeded(options.binary, shape, options.curves, options.gpu)), "|", flush=True)
    if options.doses:
        print(doses(options.binary, options.doses, options.sample))


if __name__ == "__main__":
    main()
