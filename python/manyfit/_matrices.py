"""`matrix=`: variables that are stored as rows, on their way to the native side."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manyfit import _frames, _native
from manyfit._arrays import unmasked


def native(matrices: object) -> list[_native.Matrix]:
    """The value of the option `matrix`."""
    if matrices is None:
        return []
    if not isinstance(matrices, Mapping):
        raise TypeError('matrix must be a mapping of names, such as {"genes": counts}')
    return [_one(str(name), values) for name, values in matrices.items()]


def is_array(values: object) -> bool:
    """Whether a matrix has no names, and so goes by the order of the data's rows."""
    return not isinstance(values, str | os.PathLike) and not any(
        hasattr(type(values), name) for name in ("columns", "__arrow_c_stream__")
    )


def _one(name: str, values: Any) -> _native.Matrix:
    if is_array(values):
        array = np.asarray(unmasked(values))
        if array.ndim != 2:
            raise ValueError(f"the matrix `{name}` must have the shape (variables, rows), not {array.shape}")
        return strided(name, array)
    if "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].DataFrame):
        return _of_pandas(name, values)
    return _native.Matrix.table(name, _frames.source(values).select(lambda names, _: (list(range(len(names))), [])))


def _of_pandas(name: str, frame: Any) -> _native.Matrix:
    """The variables' names are in the index if that has text or a name, and otherwise in the first column."""
    import pyarrow as pa

    if frame.index.name is None and frame.index.dtype.kind in "iu" and frame.shape[1] > 0:
        labels, frame = frame.iloc[:, 0], frame.iloc[:, 1:]
    else:
        labels = frame.index
    variables = pa.table([pa.array(list(map(str, labels.tolist())), pa.string())], names=[""])
    kinds = set(frame.dtypes)
    if len(kinds) == 1 and isinstance(kind := kinds.pop(), np.dtype) and kind.kind in "fiub":
        return strided(name, frame.to_numpy()).named(variables, list(map(str, frame.columns.tolist())))
    table: Any = _frames.source(frame).select(lambda *_: (list(range(frame.shape[1])), []))
    return _native.Matrix.table(name, pa.table(variables.columns + table.columns, names=["", *table.column_names]))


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
