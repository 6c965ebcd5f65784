"""Frames of each library, to Arrow and back. No library is imported before one of its frames arrives."""

import os
import sys
from collections.abc import Callable
from typing import Any

from manyfit import _native

Choose = Callable[[list[str]], list[int]]


class Source:
    """A path, or anything with the Arrow stream interface. Its results are pyarrow tables."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.types: dict[str, Any] = {}

    def select(self, choose: Choose, mentioned: str) -> object:
        """What the native side reads: if the kind allows it, only the columns that `choose` picks."""
        return self.data

    def restore(self, stream: _native.Stream) -> Any:
        """A result as a frame of this kind, with the keys' types as they came."""
        import pyarrow as pa

        table = pa.table(stream)
        for index, name in enumerate(stream.keys()):
            column, wanted = table.column(index), self.types.get(name)
            if wanted is not None and wanted != column.type:
                column = (column.dictionary_encode() if pa.types.is_dictionary(wanted) else column).cast(wanted)
                table = table.set_column(index, table.column_names[index], column)
        return table


class _Arrow(Source):
    def select(self, choose: Choose, mentioned: str) -> object:
        table = self.data.select(choose(self.data.column_names))
        self.types = {field.name.strip(): field.type for field in table.schema}
        return table


class _Polars(Source):
    def select(self, choose: Choose, mentioned: str) -> object:
        import polars as pl

        lazy = isinstance(self.data, pl.LazyFrame)
        names = self.data.collect_schema().names()
        used = choose(names)
        frame = self.data.select(pl.nth(used)).collect() if lazy else self.data[[names[index] for index in used]]
        self.types = {name.strip(): dtype for name, dtype in frame.schema.items()}
        return frame

    def restore(self, stream: _native.Stream) -> Any:
        import polars as pl

        frame = pl.DataFrame(stream)
        keys = zip(frame.schema.items(), stream.keys(), strict=False)
        casts: dict[Any, Any] = {
            name: self.types[key] for (name, dtype), key in keys if self.types.get(key, dtype) != dtype
        }
        return frame.cast(casts) if casts else frame


class _Pandas(Source):
    def select(self, choose: Choose, mentioned: str) -> object:
        import pyarrow as pa

        frame = self.data
        names = [str(name) for name in frame.columns]
        # An index level is a column only where it is named outright, so `.` never takes it.
        levels = [name for name in frame.index.names if name is not None and str(name) in mentioned]
        levels = [name for name in levels if str(name) not in names]
        names += [str(name) for name in levels]

        def series(index: int) -> Any:
            if index >= frame.shape[1]:
                return frame.index.get_level_values(levels[index - frame.shape[1]])
            return frame[frame.columns[index]] if frame.columns.is_unique else frame.iloc[:, index]

        # Holding the series makes pandas copy before it next writes to their memory.
        self.held = [(names[index], series(index)) for index in choose(names)]
        self.types = {name.strip(): values.dtype for name, values in self.held}
        return pa.table([_from_pandas(*column) for column in self.held], names=[name for name, _ in self.held])

    def restore(self, stream: _native.Stream) -> Any:
        import pandas as pd
        import pyarrow as pa

        table = pa.table(stream)
        dtypes = [self.types.get(name) for name in stream.keys()]  # noqa: SIM118 - a method, not a mapping
        dtypes += [None] * (table.num_columns - len(dtypes))
        columns = zip(table.column_names, table.columns, dtypes, strict=True)
        return pd.DataFrame({name: _to_pandas(column, dtype) for name, column, dtype in columns}, copy=False)


def _from_pandas(name: str, values: Any) -> Any:
    import numpy as np
    import pyarrow as pa

    try:
        # NaN is missing to the solver as it is, so floats need no search for it.
        plain = isinstance(values.dtype, np.dtype) and values.dtype.kind in "fiu"
        return pa.array(values.to_numpy()) if plain else pa.array(values)
    except (pa.ArrowException, TypeError) as error:
        raise ValueError(f"column `{name}` does not hold values of one flat type: {error}") from None


def _to_pandas(column: Any, dtype: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    # pandas 3 keeps text in Arrow arrays, and earlier versions as objects.
    if dtype is None and column.type == pa.string():
        dtype = pd.api.types.pandas_dtype("str")
    if hasattr(dtype, "__from_arrow__"):
        return dtype.__from_arrow__(column)
    if dtype is None:
        values = column.to_numpy()
        return values if values.flags.writeable else values.copy()
    if column.type == pa.string() and dtype.name != "category":
        return pd.Series(column.to_numpy(), dtype=object)
    return column.to_pandas(integer_object_nulls=True).astype(dtype)


def source(data: object) -> Source:
    """Wraps data of any supported kind."""
    kinds = [
        ("pandas", "DataFrame", _Pandas),
        ("polars", "DataFrame", _Polars),
        ("polars", "LazyFrame", _Polars),
        ("pyarrow", "Table", _Arrow),
        ("pyarrow", "RecordBatch", _Arrow),
    ]
    for module, name, kind in kinds:
        if module in sys.modules and isinstance(data, getattr(sys.modules[module], name)):
            return kind(data)
    if type(data).__module__.startswith("pyspark"):
        raise TypeError("for a Spark frame, use manyfit.spark.fit")
    if isinstance(data, str | os.PathLike) or hasattr(data, "__arrow_c_stream__"):
        return Source(data)
    raise TypeError(f"expected a frame, a path or an object with __arrow_c_stream__, not {type(data).__name__}")
