"""Least squares on NumPy arrays."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from manyfit import _native
from manyfit._lazy import lazy
from manyfit._options import Machine, Solving, encode

Floats = NDArray[np.float64]
_Array = NDArray[np.floating[Any]]


class _Solution(NamedTuple):
    coefficients: Floats
    std_errors: Floats
    """In the shape of the coefficients."""
    status: NDArray[np.str_]
    """For each group and target, such as ``"ok"``, ``"collinear"`` or ``"too_few_rows"``."""


class Solution(_Solution):
    """What `lstsq` returns with ``full=True``. It unpacks as the coefficients, their errors and the status."""

    n: NDArray[np.int64]
    """The usable rows, in the shape of the status."""
    _tests: "_Tests"

    @property
    def p_values(self) -> Floats:
        """Two-sided, in the shape of the coefficients."""
        return self._tests.columns[0]

    @property
    def conf_low(self) -> Floats:
        """The lower end of each confidence interval."""
        return self._tests.columns[1]

    @property
    def conf_high(self) -> Floats:
        """The upper end."""
        return self._tests.columns[2]


@dataclass
class _Tests:
    """They take about as long as small fits do, and so wait until they are asked for."""

    inputs: list[Floats]
    level: float
    shape: tuple[int, ...]
    axis: int

    def shaped(self, column: Floats) -> Floats:
        return np.moveaxis(column.reshape(self.shape), -1, self.axis)

    @lazy
    def columns(self) -> list[Floats]:
        return list(map(self.shaped, _native.inference(self.inputs, self.level)))


def unmasked(values: Any) -> Any:
    """The values with NaN where they are masked, however deep in lists."""
    if isinstance(values, list | tuple) and values and not np.isscalar(values[0]):
        return [unmasked(part) for part in values]
    if np.ma.isMaskedArray(values) and values.dtype.kind in "fiub":
        return np.ma.filled(values if values.dtype.kind == "f" else values.astype(np.float64), np.nan)
    return values


def _floats(name: str, values: ArrayLike) -> _Array:
    array = np.asarray(unmasked(values))
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return np.require(array, np.float32 if single else np.float64, "A")


class _Shape:
    """The shape of X, which decides how the other arrays are read and the results are shaped."""

    def __init__(self, x: _Array) -> None:
        if x.ndim not in (2, 3) or x.shape[-1] == 0:
            raise ValueError(f"X must have the shape (groups, rows, k) or (rows, k) with k above 0, not {x.shape}")
        self.lead, self.k = x.shape[:-1], x.shape[-1]

    def stacked(self, array: _Array) -> _Array:
        return array if len(self.lead) == 2 else array[np.newaxis]

    def inputs(self, y: _Array, weights: ArrayLike | None) -> tuple[_Array, _Array | None]:
        if y.shape[: len(self.lead)] != self.lead or y.ndim > len(self.lead) + 1:
            raise ValueError(f"Y must have the shape {self.lead}, or that and targets, not {y.shape}")
        targets = self.stacked(y if y.ndim > len(self.lead) else y[..., np.newaxis])
        if weights is None:
            return targets, None
        given = _floats("weights", weights)
        if given.shape not in (self.lead, self.lead[-1:]):
            raise ValueError(f"weights must have the shape {self.lead} or {self.lead[-1:]}, not {given.shape}")
        return targets, self.stacked(np.broadcast_to(given, self.lead)[..., np.newaxis])

    def outputs(self, y: _Array, results: Any, level: float = 0.95) -> Floats | Solution:
        (estimates, errors, figures), fits = results, self.lead[:-1] + y.shape[len(self.lead) :]
        tests = _Tests([estimates, errors], level, (*fits, self.k), len(self.lead) - 1)
        if figures is None:
            return tests.shaped(estimates)
        statuses, rows, freedom = figures
        status = np.array(_native.status_names())[statuses].reshape(fits)
        solution = Solution(tests.shaped(estimates), tests.shaped(errors), status)
        tests.inputs.append(freedom)
        solution.n, solution._tests = rows.reshape(fits), tests
        return solution


@overload
def lstsq(
    X: ArrayLike, Y: ArrayLike, weights: ArrayLike | None = None, *, full: Literal[False] = False, **on: Unpack[Solving]
) -> Floats: ...
@overload
def lstsq(
    X: ArrayLike, Y: ArrayLike, weights: ArrayLike | None = None, *, full: Literal[True], **on: Unpack[Solving]
) -> Solution: ...
def lstsq(
    X: ArrayLike, Y: ArrayLike, weights: ArrayLike | None = None, *, full: bool = False, **on: Unpack[Solving]
) -> Floats | Solution:
    """Solves many least-squares problems. No intercept is added; give X a column of ones for one.

    Arrays of f64 or f32 are read in place, whatever their strides. A row with NaN is left out of its fit.
    A problem with no answer, or a column that earlier ones explain, gives NaN and spoils no other.

    Args:
        X: (groups, rows, k).
        Y: (groups, rows) or (groups, rows, targets).
        weights: Precision weights: (groups, rows) or (rows,).
        full: Return a `Solution`, which also has errors, p-values, intervals, and each problem's rows and status.
        **on: ``family``, ``link``, ``firth``, ``loss``, ``quantile``, ``se``, ``lags`` and ``level`` as in `fit`,
            with the rows in time order; ``device``, ``adapter``, ``backend`` and ``threads``.

    Returns:
        The coefficients: (groups, k) or (groups, k, targets).
    """
    if not full and (idle := [name for name in ("se", "lags", "level") if on.get(name) is not None]):
        raise ValueError(f"`{idle[0]}` needs `full=True`: it changes no coefficient")
    x, y = _floats("X", X), _floats("Y", Y)
    shape = _Shape(x)
    results = _native.lstsq(shape.stacked(x), *shape.inputs(y, weights), full, *encode(on, Solving.__annotations__))
    return shape.outputs(y, results, on.get("level") or 0.95)


class Design:
    """A design that `upload` has prepared."""

    def __init__(self, X: ArrayLike, **on: Unpack[Machine]) -> None:
        x = _floats("X", X)
        self._shape = _Shape(x)
        self._design = _native.Design(self._shape.stacked(x), *encode(on, Machine.__annotations__))

    @property
    def on_gpu(self) -> bool:
        """Whether it is in a GPU's memory."""
        return self._design.on_gpu

    @overload
    def lstsq(self, Y: ArrayLike, weights: ArrayLike | None = None, *, full: Literal[False] = False) -> Floats: ...
    @overload
    def lstsq(self, Y: ArrayLike, weights: ArrayLike | None = None, *, full: Literal[True]) -> Solution: ...
    def lstsq(self, Y: ArrayLike, weights: ArrayLike | None = None, *, full: bool = False) -> Floats | Solution:
        """Like `manyfit.lstsq` on this design. Only Y and the weights go to the device."""
        y = _floats("Y", Y)
        return self._shape.outputs(y, self._design.lstsq(*self._shape.inputs(y, weights), full))

    def __repr__(self) -> str:
        return f"manyfit.Design(shape={(*self._shape.lead, self._shape.k)}, on_gpu={self.on_gpu})"


def upload(X: ArrayLike, **on: Unpack[Machine]) -> Design:
    """Copies and factorises X, (groups, rows, k), once, for many fits with new targets or weights."""
    return Design(X, **on)
