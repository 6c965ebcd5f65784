"""Frames of each library, to Arrow and back. No library is imported before one of its frames arrives."""

import copy
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from manyfit import _native

# Picks among the names of a table's columns, of which the last so many are its index. Also returns those
# among the picked whose values do not matter.
Choose = Callable[[list[str], int], tuple[list[int], list[int]]]

# The rows and columns of a frame in which the names of a matrix's samples are looked for.
HEAD_ROWS, HEAD_COLUMNS = 1000, 100
# What pandas calls an index without a name when it writes one to Arrow.
BARE_INDEX = "__index_level_0__"


class Source:
    """A path, or anything with the Arrow stream interface. Its results are pyarrow tables."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.types: dict[str, Any] = {}
        # Arrays that hold the values of some of the selected columns.
        self.matrices: list[_native.Matrix] = []

    def select(self, choose: Choose) -> object:
        """What the native side reads: if the kind allows it, only the columns that `choose` picks."""
        return self.data

    def head(self) -> Any:
        """The first rows and columns, if `select` would keep some of those from the native side."""
        return None

    def restore(self, stream: _native.Stream, by_row: bool) -> Any:
        """A result as a frame of this kind, with the keys' types as they came. `by_row` says that it has a `row`."""
        import pyarrow as pa

        table = pa.table(stream)
        for index, name in enumerate(stream.keys()):
            if name in self.types and self.types[name] != table.schema.types[index]:
                column = _as_type(table.column(index), self.types[name])
                table = table.set_column(index, table.column_names[index], column)
        return table

    def for_new(self, data: object) -> "Source":
        """Wraps the new data that a fit of this source is to predict."""
        if type(data).__module__.startswith("xarray"):
            raise TypeError("only a fit with `along` predicts for a Dataset; fit it again, or pass a frame")
        return source(data)

    def describe_cells(self) -> str | None:
        """For a grid, the JSON with which a saved model finds its cells in new data."""
        return None

    def without_rows(self) -> "Source":
        """The same, as far as it serves to restore tables that have no `row`."""
        bare = copy.copy(self)
        bare.data = None
        return bare

    def require_rows(self) -> None:
        """Refuses to go on unless the data is a frame in memory."""
        if self.data is None:
            raise ValueError("a saved model holds none of the rows that it was fitted to; use `predict`")
        if type(self) is Source or not hasattr(self.data, "shape"):
            raise TypeError(
                "`augment` needs a fit of a pandas, polars or pyarrow frame in memory; use `rows` with `keep`"
            )

    def beside(self, columns: dict[str, Any]) -> Any:
        """The frame with more columns, in which NaN is missing. A name that is taken gets underscores."""
        import pyarrow as pa

        table = self.data
        for name, values in unique(columns, table.column_names).items():
            table = table.append_column(name, pa.array(values, from_pandas=True))
        return table


def unique(columns: dict[str, Any], taken: Iterable[object]) -> dict[str, Any]:
    """The columns under names that are not `taken`."""
    known, renamed = set(taken), {}
    for name, values in columns.items():
        while name in known:
            name += "_"
        known.add(name)
        renamed[name] = values
    return renamed


def _as_type(column: Any, wanted: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_run_end_encoded(wanted):
        return pc.run_end_encode(column, run_end_type=wanted.run_end_type)
    if getattr(wanted, "extension_name", "").startswith("pandas."):
        return column
    return (column.dictionary_encode() if pa.types.is_dictionary(wanted) else column).cast(wanted)


class _Arrow(Source):
    def head(self) -> Any:
        return self.data.slice(0, HEAD_ROWS).select(range(min(self.data.num_columns, HEAD_COLUMNS)))

    def select(self, choose: Choose) -> object:
        table = self.data.select(choose(self.data.column_names, 0)[0])
        self.types = {field.name.strip(): field.type for field in table.schema}
        return table


class _Polars(Source):
    def head(self) -> Any:
        import polars as pl

        columns = list(self.data.collect_schema().items())[:HEAD_COLUMNS]
        flat = [at for at, (_, dtype) in enumerate(columns) if at == 0 or not (dtype.is_nested() or dtype == pl.Object)]
        head = self.data.lazy().head(HEAD_ROWS).select(pl.nth(flat))
        return _Polars(head).select(lambda names, _: (list(range(len(names))), []))

    def select(self, choose: Choose) -> object:
        import polars as pl

        # `augment` needs the rows as they are now.
        lazy, self.data = isinstance(self.data, pl.LazyFrame), self.data.clone()
        names = self.data.collect_schema().names()
        used, _ = choose(names, 0)
        frame = self.data.select(pl.nth(used)).collect() if lazy else self.data[[names[index] for index in used]]
        self.types = {name.strip(): dtype for name, dtype in frame.schema.items()}
        foreign = [name for name, dtype in frame.schema.items() if str(dtype) in ("Int128", "UInt128", "Null")]
        return frame.with_columns([_portable(frame[name]) for name in foreign]) if foreign else frame

    def restore(self, stream: _native.Stream, by_row: bool) -> Any:
        import polars as pl

        frame = pl.DataFrame(stream)
        keys = zip(frame.schema.items(), stream.keys(), strict=False)
        casts: dict[Any, Any] = {
            name: self.types[key] for (name, dtype), key in keys if self.types.get(key, dtype) != dtype
        }
        return frame.cast(casts) if casts else frame

    def beside(self, columns: dict[str, Any]) -> Any:
        import polars as pl

        more = unique(columns, self.data.columns).items()
        return self.data.with_columns(pl.Series(name, values, nan_to_null=True) for name, values in more)


def _portable(series: Any) -> Any:
    """A polars column of a type that Arrow lacks or lays out otherwise, as one that loses nothing."""
    import polars as pl

    if series.dtype == pl.Null:
        return series.cast(pl.Float64)
    decimals = series.cast(pl.Decimal(38, 0), strict=False)
    return decimals if decimals.null_count() == series.null_count() else series.cast(pl.String)


def source(data: object) -> Source:
    """Wraps data of any supported kind."""
    from manyfit._pandas import Pandas

    if isinstance(data, Source):
        return data
    kinds = [
        ("pandas", "DataFrame", Pandas),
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
    if type(data).__module__.startswith("xarray"):
        raise TypeError('a Dataset needs the dimension of its rows, such as along="time"')
    if isinstance(data, str | os.PathLike) or hasattr(data, "__arrow_c_stream__"):
        return Source(data)
    raise TypeError(f"expected a frame, a path or an object with __arrow_c_stream__, not {type(data).__name__}")
