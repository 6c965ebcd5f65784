"""The races of curves. The peers fit a sample of the groups, and their time is scaled to all."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import scipy.optimize

import manyfit
from track import Result, Results, timed

SECTION, GROUPS = "Curves, from Python", 100_000
SCIPY_GROUPS, JAX_GROUPS = 2_000, 10_000


@dataclass
class Shape:
    name: str
    formula: str
    inputs: dict[str, Any]
    truth: dict[str, tuple[float, float]]
    """The range of each parameter. The common start is its middle."""
    curve: Callable[..., Any]
    """Of NumPy or JAX's version of it, the inputs and the parameters."""
    noise: float

    @property
    def start(self) -> dict[str, float]:
        return {name: (low + high) / 2 for name, (low, high) in self.truth.items()}


PIXELS = dict(zip("uv", np.indices((5, 5)).reshape(2, -1) * 1.0, strict=True))
SHAPES = [
    Shape(
        "decay",
        "a * exp(-k * t) + c",
        {"t": np.linspace(0, 10, 32)},
        {"a": (50, 150), "k": (0.3, 0.9), "c": (5, 15)},
        lambda xp, t, a, k, c: a * xp.exp(-k * t) + c,
        1,
    ),
    Shape(
        "peak",
        "c + a * exp(-((t - m) / w)^2)",
        {"t": np.linspace(0, 10, 48)},
        {"c": (5, 15), "a": (50, 150), "m": (4, 6), "w": (1, 2)},
        lambda xp, t, c, a, m, w: c + a * xp.exp(-(((t - m) / w) ** 2)),
        1,
    ),
    Shape(
        "two decays",
        "a * exp(-k * t) + b * exp(-r * t) + c",
        {"t": np.linspace(0, 10, 64)},
        {"a": (50, 150), "k": (0.2, 0.4), "b": (50, 150), "r": (2, 4), "c": (5, 15)},
        lambda xp, t, a, k, b, r, c: a * xp.exp(-k * t) + b * xp.exp(-r * t) + c,
        0.5,
    ),
]
SPOT = Shape(
    "2-D Gaussian",
    "c + a * exp(-((u - u0)^2 + (v - v0)^2) / (2 * s^2))",
    PIXELS,
    {"c": (5, 15), "a": (400, 600), "u0": (1.5, 2.5), "v0": (1.5, 2.5), "s": (0.8, 1.2)},
    lambda xp, u, v, c, a, u0, v0, s: c + a * xp.exp(-((u - u0) ** 2 + (v - v0) ** 2) / (2 * s**2)),
    5,
)


def with_scipy(shape: Shape, targets: Any) -> Any:
    def curve(inputs: Any, *parameters: float) -> Any:
        return shape.curve(np, *inputs, *parameters)

    inputs, start = np.array(list(shape.inputs.values())), list(shape.start.values())
    fits = [scipy.optimize.curve_fit(curve, inputs, y, start, check_finite=False) for y in targets]
    return np.array([[estimates, np.sqrt(np.diag(covariance))] for estimates, covariance in fits])


def with_optimistix(shape: Shape) -> Callable[[Any], Any]:
    import jax
    import jax.numpy as jnp
    import optimistix

    jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]

    def residuals(parameters: Any, y: Any) -> Any:
        return shape.curve(jnp, *shape.inputs.values(), *parameters) - y

    def one(y: Any) -> Any:
        solver: Any = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
        start = jnp.array(list(shape.start.values()))
        estimates = optimistix.least_squares(residuals, solver, start, args=y, throw=False).value
        jacobian = jax.jacfwd(residuals)(estimates, y)
        variance = jnp.sum(residuals(estimates, y) ** 2) / (len(y) - len(start))
        return jnp.stack([estimates, jnp.sqrt(variance * jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)))])

    many = jax.jit(jax.vmap(one))
    # Small batches stay in the cache, and wait less for their slowest fit.
    return lambda targets: np.concatenate([many(some) for some in np.split(targets, len(targets) // 500)])


def race(shape: Shape, goals: tuple[float | None, float | None]) -> Results:
    random, rows = np.random.default_rng(1), len(next(iter(shape.inputs.values())))
    truth = [random.uniform(low, high, (GROUPS, 1)) for low, high in shape.truth.values()]
    targets = shape.curve(np, *shape.inputs.values(), *truth) + random.normal(0, shape.noise, (GROUPS, rows))
    columns = {name: np.tile(values, GROUPS) for name, values in shape.inputs.items()}
    frame = pl.DataFrame({"group": np.repeat(np.arange(GROUPS), rows), **columns, "y": targets.ravel()})

    rivals = []
    peers: list[tuple[str, Callable[[Any], Any], int]] = [
        ("SciPy's `curve_fit`, in a loop", partial(with_scipy, shape), SCIPY_GROUPS),
        ("optimistix, under `jax.vmap`", with_optimistix(shape), JAX_GROUPS),
    ]
    for name, fit, groups in peers:
        seconds, theirs = timed(partial(fit, targets[:groups]))
        rivals.append((seconds * GROUPS / groups, name, theirs))
    rival, name, theirs = min(rivals, key=lambda own: own[0])

    def table(start: dict[str, float] | None) -> Any:
        return manyfit.fit(frame, f"y ~ {shape.formula}", "group", parameters=[*shape.truth], start=start).coefficients

    for start, goal in zip([shape.start, None], goals, strict=True):
        seconds, ours = timed(partial(table, start))
        estimates = ours["estimate"].to_numpy().reshape(GROUPS, -1)[: len(theirs)]
        assert np.mean(np.abs(estimates - theirs[:, 0]) < 0.01 * theirs[:, 1]) > 0.999
        job = f"{shape.name}, {GROUPS:,} x {rows} rows x {len(shape.truth)}, {'same' if start else 'no'} starts"
        yield Result(SECTION, job, name, seconds, rival, goal)


def curves() -> Results:
    for shape in SHAPES:
        yield from race(shape, (50, 8))
    yield from race(SPOT, (None, None))
