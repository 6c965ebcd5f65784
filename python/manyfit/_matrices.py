"""`matrix=`: variables that are stored as rows, on their way to the native side."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit import _frames, _native
from manyfit._arrays import unmasked
from manyfit._options import Options, encode


def native(options: Mapping[str, Any]) -> list[_native.Matrix]:
    """The value of the option `matrix`."""
    if (matrices := options.get("matrix")) is None:
        return []
    if not isinstance(matrices, Mapping):
        raise TypeError('matrix must be a mapping of names, such as {"genes": counts}')
    return [_one(str(name), values, options.get("names") is not None) for name, values in matrices.items()]


def with_id(
    options: dict[str, Any], head: Callable[[], Any], formula: str, matrices: list[_native.Matrix]
) -> dict[str, Any]:
    """The options with the `id` that a frame's `head` shows, since only the columns that a fit uses are converted."""
    if options.get("id") is not None or all(map(is_array, (options.get("matrix") or {}).values())):
        return options
    if (rows := head()) is None:
        return options
    encoded = encode(options, ["by", *Options.__annotations__])[0]
    return options | {"id": _native.Matrix.sample_column(rows, formula, encoded, matrices)}


def is_array(values: object) -> bool:
    """Whether a matrix has no names, and so goes by the order of the data's rows."""
    return not isinstance(values, str | os.PathLike) and not any(
        hasattr(type(values), name) for name in ("columns", "__arrow_c_stream__")
    )


def _one(name: str, values: Any, has_names: bool) -> _native.Matrix:
    if is_array(values):
        array = np.asarray(unmasked(values))
        if array.ndim != 2:
            raise ValueError(f"the matrix `{name}` must have the shape (variables, rows), not {array.shape}")
        return strided(name, array)
    if "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].DataFrame):
        return _of_pandas(name, values, has_names)
    return _native.Matrix.table(name, _frames.source(values).select(lambda names, _: (list(range(len(names))), [])))


def _of_pandas(name: str, frame: Any, has_names: bool) -> _native.Matrix:
    """One block of numbers whose index names the variables is read in place. Any other frame becomes a table with an
    index, among whose columns the native side finds the names."""
    import pyarrow as pa

    variables = pa.table([pa.array(list(map(str, frame.index.tolist())), pa.string())], names=[""])
    kinds = set(frame.dtypes)
    is_block = len(kinds) == 1 and isinstance(kind := kinds.pop(), np.dtype) and kind.kind in "fiub"
    if is_block and not has_names and not _may_start_with_ids(frame):
        return strided(name, frame.to_numpy()).named(variables, list(map(str, frame.columns.tolist())))
    table: Any = _frames.source(frame).select(lambda *_: (list(range(frame.shape[1])), []))
    index = _frames.BARE_INDEX if frame.index.name is None else str(frame.index.name)
    (index,) = _frames.unique({index: None}, table.column_names)
    about = {"pandas": json.dumps({"index_columns": [index]})}
    table = pa.table(variables.columns + table.columns, names=[index, *table.column_names], metadata=about)
    return _native.Matrix.table(name, table)


def _may_start_with_ids(frame: Any) -> bool:
    """Whether the index may only number the rows, beside a first column of whole numbers that name the variables."""
    if frame.index.name is not None or frame.index.dtype.kind not in "iu":
        return False
    first = frame.iloc[:, 0]
    return bool(first.nunique() > 0.9 * len(first) and (first % 1 == 0).all())


def strided(name: str, array: NDArray[Any]) -> _native.Matrix:
    """An array where it lies. Its first axis runs over the variables, and the others over the rows."""
    import pyarrow as pa

    if array.dtype.kind not in "fiub":
        raise ValueError(f"the matrix `{name}` must hold real numbers, not {array.dtype}")
    if array.dtype.kind == "b":
        array = array.view(np.uint8)
    array = np.require(array, np.float64 if array.itemsize > 8 else array.dtype.newbyteorder("="), "A")
    axes = [(length, stride // array.itemsize) for length, stride in zip(array.shape, array.strides, strict=True)]
    span = 1 + sum((length - 1) * abs(stride) for length, stride in axes) if array.size else 0
    if span > 4 * array.size:
        # All the memory that it spans would be watched for changes, which takes longer than a copy.
        return strided(name, np.ascontiguousarray(array))
    lowest = array[tuple(slice(None, None, -1 if stride < 0 else 1) for _, stride in axes)]
    values = np.lib.stride_tricks.as_strided(lowest, (span,), (array.itemsize,), writeable=False)
    origin = sum((1 - length) * stride for length, stride in axes if stride < 0) if array.size else 0
    return _native.Matrix.array(name, pa.table([values], names=[""]), origin, axes)
