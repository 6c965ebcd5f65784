"""manyfit on Spark: the rows are repartitioned by key, and each partition is fitted in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from manyfit import _native
from manyfit._fit import OPTIONS, Fit
from manyfit._options import Options, encode, names

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame

__all__ = ["SparkFit", "fit"]

# Makes a pyarrow table of results from a partition's fit and its rows.
_Make = Callable[[Fit, Any], Any]


def _column(name: str) -> Column:
    from pyspark.sql import functions

    return functions.col("`" + name.replace("`", "``") + "`")


class SparkFit:
    """The result of `manyfit.spark.fit`. Each table is a lazy Spark frame, in no particular order."""

    def __init__(self, frame: DataFrame, formula: str, partitions: int | None, options: dict[str, Any]) -> None:
        self.formula = formula
        self._frame, self._partitions, self._options = frame, partitions, {**options, "partial": True}
        used = _native.columns_used(frame.columns, formula, encode(options, OPTIONS)[0])
        self._used = frame.select([_column(frame.columns[index]) for index in used])
        # Fitting no rows on the driver finds faults early, and gives each table's schema.
        self._keys = self._run_empty(self._used, lambda fit, _: fit._model.table("models").keys())
        self._keys = self._keys[: len(names(options["by"]))]

    def _run_empty(self, frame: DataFrame, make: _Make) -> Any:
        from pyspark.sql.pandas.types import to_arrow_schema

        rows = to_arrow_schema(frame.schema).empty_table()
        local = {**self._options, "device": "cpu", "adapter": None, "backend": None}
        return make(Fit(rows, self.formula, local), rows)

    def _map(self, frame: DataFrame, make: _Make, schema: Any = None) -> DataFrame:
        from pyspark.sql.pandas.types import from_arrow_schema

        schema = schema or self._run_empty(frame, make).schema
        formula, options, columns = self.formula, self._options, frame.columns

        def fit_partition(batches: Iterator[Any]) -> Iterator[Any]:
            import pyarrow as pa
            from pyspark import TaskContext

            if held := list(batches):
                rows, task = pa.Table.from_batches(held).rename_columns(columns), TaskContext.get()
                table = make(Fit(rows, formula, {"threads": task.cpus() if task else None, **options}), rows)
                found = dict(zip(table.column_names, table.columns, strict=True))
                whole = [found.get(field.name, pa.nulls(table.num_rows, field.type)) for field in schema]
                yield from pa.table(whole, names=schema.names).to_batches()

        # mapInArrow cannot take a column with a dot in its name, so the names travel apart.
        frame = frame.toDF(*(f"c{index}" for index in range(len(columns))))
        keys = [f"c{index}" for index, name in enumerate(columns) if name.strip() in self._keys]
        if not keys:
            frame = frame.repartition(1)
        else:
            frame = frame.repartition(self._partitions, *keys) if self._partitions else frame.repartition(*keys)
        return frame.mapInArrow(fit_partition, from_arrow_schema(schema))

    @cached_property
    def coefficients(self) -> DataFrame:
        """A row for each fit and term."""
        return self._map(self._used, lambda fit, _: fit.coefficients)

    @cached_property
    def models(self) -> DataFrame:
        """A row for each fit."""
        return self._map(self._used, lambda fit, _: fit.models)

    @cached_property
    def wide(self) -> DataFrame:
        """A row for each fit and a column for each term. With categories, a first job finds the terms' names."""
        import pyarrow as pa

        schema = self._run_empty(self._used, lambda fit, _: fit.wide).schema
        text = (name.strip() for name, kind in self._used.dtypes if kind in ("string", "binary"))
        if "C(" in self.formula or any(name not in self._keys for name in text):
            terms = sorted(row.term for row in self.coefficients.select("term").distinct().collect())
            for term in (term for term in terms if "[" in term and term not in schema.names):
                schema = schema.insert(len(schema) - 3, pa.field(term, pa.float64()))
        return self._map(self._used, lambda fit, _: fit.wide, schema)

    @cached_property
    def rows(self) -> DataFrame:
        """The input's columns with `target`, `fitted` and `residual`, since Spark's rows have no numbers."""

        def beside(fit: Fit, rows: Any) -> Any:
            rows = rows.take(fit.rows["row"].to_numpy() - 1)
            for name in ("target", "fitted", "residual"):
                rows = rows.append_column(name + "_" * (name in rows.column_names), fit.rows[name])
            return rows

        return self._map(self._frame, beside)

    @cached_property
    def average(self) -> DataFrame:
        """Each term's mean over the groups, with Fama-MacBeth errors. Terms with different baselines stay apart."""
        from pyspark.sql import Window, functions

        self._run_empty(self._used, lambda fit, _: fit.average)
        full_rank = ~functions.col("status").isin("negative_weight", "too_few_rows", "collinear")
        estimates, by = self.coefficients.where(full_rank), ["target", "term"]
        options: dict[str, Any] = {"by": by, "level": self._options.get("level")}
        if (lags := self._options.get("lags")) is not None:
            keys = [_column(name).asc_nulls_last() for name in estimates.columns[: len(self._keys)]]
            estimates = estimates.select(
                *by, "estimate", functions.row_number().over(Window.partitionBy(by).orderBy(keys)).alias("rank")
            )
            options |= {"se": "newey-west", "order": "rank", "lags": lags}
        means = SparkFit(estimates, "estimate ~ 1", None, options).coefficients.drop(*by)
        return means.withColumnsRenamed({"target_": "target", "term_": "term"})

    def __repr__(self) -> str:
        return f"manyfit.spark.SparkFit({self.formula!r}, by={self._keys})"


def fit(
    frame: DataFrame,
    formula: str,
    by: str | Sequence[str] | None = None,
    *,
    partitions: int | None = None,
    **options: Unpack[Options],
) -> SparkFit:
    """Like `manyfit.fit` on a Spark frame. No rows come to the driver.

    Args:
        frame: The rows. Every executor needs manyfit installed, and memory for one partition's used columns.
        formula: As in R.
        by: The key or keys. Without one, all rows go to one task.
        partitions: How many to make; by default ``spark.sql.shuffle.partitions``, which Spark may coalesce.
        **options: As for `manyfit.fit`. ``threads`` is ``spark.task.cpus`` by default.
    """
    return SparkFit(frame, formula, partitions, {"by": by, **options})
