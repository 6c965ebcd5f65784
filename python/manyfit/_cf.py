"""The netCDF and CF conventions that xarray may leave to its reader: fill values, and the calendars of models."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# What netCDF holds where nothing was written, by NumPy's type. Its guide assumes none for bytes.
_DEFAULT_FILLS = {
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
}

# The calendar of NumPy's times, and of those cftime calendars that name real days.
STANDARD = "standard"


def without_fills(variable: Any) -> NDArray[Any]:
    """A variable's values, with each fill value missing. Those that have none are not copied."""
    values: NDArray[Any] = variable.values
    declared = [
        mark
        for name in ("_FillValue", "missing_value")
        for mark in np.ravel(variable.attrs.get(name, ()))
        if mark == mark
    ]
    if values.dtype.kind in "OU":
        marks = [mark for mark in declared if isinstance(mark, str)]
        return np.where(np.isin(values, marks), np.array(None), values) if marks else values
    if values.dtype.kind not in "fiu":
        return values

    # A declared fill replaces the default of integers. That of floats is never data, and xarray declares NaN beside it.
    has_default = "_FillValue" not in variable.attrs and variable.encoding.get("_FillValue") is None
    default = _default_fill(values.dtype) if has_default or values.dtype.kind == "f" else []
    # Finding the largest value takes no memory, and rules out the default in most floats.
    if values.dtype.kind == "f" and default and np.fmax.reduce(values, axis=None, initial=0) < default[0]:
        default = []
    missing = _is_unpacked_default(values, variable.encoding) if has_default else None
    for fill in {held for mark in declared + default for held in _as_held(mark, values.dtype)}:
        missing = values == fill if missing is None else missing | (values == fill)
    return np.where(missing, np.nan, values) if missing is not None and missing.any() else values


def _default_fill(dtype: np.dtype[Any]) -> list[float]:
    fill = _DEFAULT_FILLS.get(f"{dtype.kind}{dtype.itemsize}")
    return [] if fill is None else [fill]


def _as_held(mark: Any, dtype: np.dtype[Any]) -> list[Any]:
    """The values of a type that stand for a mark. Files often declare 1e20 in another precision than their data's."""
    try:
        number = float(str(mark.decode() if isinstance(mark, bytes) else mark))
    except ValueError:
        return []
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return [dtype.type(number), dtype.type(np.float32(number))]
    if isinstance(mark, int | np.integer):
        return [int(mark)]
    return [int(number)] if number.is_integer() else []


def _is_unpacked_default(values: NDArray[Any], encoding: dict[str, Any]) -> NDArray[np.bool_] | None:
    """Where integers that xarray has made floats of, perhaps with a scale and an offset, had their default fill."""
    stored = np.dtype(encoding.get("dtype", values.dtype))
    if values.dtype.kind != "f" or stored.kind not in "iu" or not (default := _default_fill(stored)):
        return None
    scale, offset = (float(np.ravel(encoding.get(*own))[0]) for own in [("scale_factor", 1), ("add_offset", 0)])
    return np.abs(values - (default[0] * scale + offset)) < abs(scale) / 2  # type: ignore[no-any-return]


def counted(name: str, values: NDArray[Any]) -> tuple[NDArray[Any], str | None]:
    """The values with cftime's dates as NumPy's times, and their calendar if they are dates.

    A model's calendar has days that no other has, so its dates become the time since its own 1970-01-01.
    """
    if values.dtype != object:
        return values, STANDARD if values.dtype.kind == "M" else None
    # Among objects, a gap is None or NaN.
    first: Any = next((value for value in values.flat if not isinstance(value, float | None)), None)
    if not hasattr(first, "calendar"):
        return values, None
    epoch = first.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
    try:
        spans = [None if isinstance(date, float | None) else date - epoch for date in values.flat]
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must hold the dates of one calendar: {error}") from None
    since = np.array(spans, "m8[us]").reshape(values.shape)
    if first.calendar in (STANDARD, "proleptic_gregorian"):
        return np.datetime64("1970-01-01", "us") + since, STANDARD
    return since, first.calendar
