"""manyfit on Spark: the rows are repartitioned by key, and each partition is fitted in one call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from manyfit import _native
from manyfit._fit import OPTIONS, Fit
from manyfit._lazy import lazy
from manyfit._options import Options, encode, names

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame

__all__ = ["SparkFit", "fit"]

# Makes a pyarrow table of results from a partition's fit and its rows.
_Make = Callable[[Fit, Any], Any]


def _column(name: str) -> Column:
    from pyspark.sql import functions

    return functions.col("`" + name.replace("`", "``") + "`")


def _zone(convert: Callable[..., Any], frame: DataFrame) -> dict[str, Any]:
    """The time zone that Spark's conversion to Arrow needs, in the versions where it does."""
    takes_zone = "timezone" in inspect.signature(convert).parameters
    return {"timezone": frame.sparkSession.conf.get("spark.sql.session.timeZone")} if takes_zone else {}


def _as_typed(frame: DataFrame) -> DataFrame:
    """The frame without collations, under which Spark takes labels for equal that differ."""
    collated = (name for name, kind in frame.dtypes if kind.startswith("string collate"))
    return frame.withColumns({name: _column(name).cast("string") for name in collated})


def _identity(frame: DataFrame, name: str) -> Column:
    """What brings the rows of one key together: for text, whichever way its accents are encoded."""
    from pyspark.sql import functions as f

    key = _column(name)
    if dict(frame.dtypes)[name] != "string" or not hasattr(f, "collate"):
        return key
    return f.when(f.octet_length(key) == f.length(key), f.hash(key)).otherwise(f.hash(f.collate(key, "UNICODE")))


def _has_level(frame: DataFrame, name: str, level: str, options: str) -> bool:
    def search(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow as pa

        if any(_native.has_level(pa.table(batch), level, options) for batch in batches):
            yield pa.record_batch({"found": [True]})

    labels = _as_typed(frame.select(_column(name).alias("label"))).distinct()
    return not labels.mapInArrow(search, "found boolean").isEmpty()


class SparkFit:
    """The result of `manyfit.spark.fit`. Each table is a lazy Spark frame, in no particular order."""

    def __init__(self, frame: DataFrame, formula: str, partitions: int | None, options: dict[str, Any]) -> None:
        self.formula = formula
        self._frame, self._partitions, self._options = frame, partitions, options
        encoded = encode(options, OPTIONS)[0]
        used, _, levels = _native.outline(frame.columns, 0, formula, encoded)
        self._used = frame.select([_column(frame.columns[index]) for index in used])
        # Fitting no rows on the driver finds faults early, and gives each table's schema.
        self._keys = self._run_empty(self._used, lambda fit, _: fit._model.table("models").keys())
        self._keys = self._keys[: len(names(options["by"]))]
        # No one partition can tell that a level is missing from all.
        for index, level in levels:
            if not _has_level(frame, frame.columns[index], level, encoded):
                raise ValueError(f"column `{frame.columns[index]}`: it has no level `{level}`")

    def _run_empty(self, frame: DataFrame, make: _Make) -> Any:
        from pyspark.sql.pandas.types import to_arrow_schema

        rows = to_arrow_schema(frame.schema, **_zone(to_arrow_schema, frame)).empty_table()
        local = {**self._options, "device": "cpu", "adapter": None, "backend": None}
        return make(Fit(rows, self.formula, local, partial=True), rows)

    def _map(self, frame: DataFrame, make: _Make, schema: Any = None) -> DataFrame:
        from pyspark.sql.pandas.types import from_arrow_schema

        schema = schema or self._run_empty(frame, make).schema
        formula, options, columns = self.formula, self._options, frame.columns

        def fit_partition(batches: Iterator[Any]) -> Iterator[Any]:
            import pyarrow as pa
            from pyspark import TaskContext

            if held := list(batches):
                rows, task = pa.Table.from_batches(held).rename_columns(columns), TaskContext.get()
                own = {"threads": task.cpus() if task else None, **options}
                table = make(Fit(rows, formula, own, partial=True), rows)
                found = dict(zip(table.column_names, table.columns, strict=True))
                whole = [found.get(field.name, pa.nulls(table.num_rows, field.type)) for field in schema]
                yield from pa.table(whole, names=schema.names).to_batches()

        # mapInArrow cannot take a column with a dot in its name, so the names travel apart.
        frame = _as_typed(frame.toDF(*(f"c{index}" for index in range(len(columns)))))
        keys = [_identity(frame, f"c{index}") for index, name in enumerate(columns) if name.strip() in self._keys]
        if not keys:
            frame = frame.repartition(1)
        else:
            frame = frame.repartition(self._partitions, *keys) if self._partitions else frame.repartition(*keys)
        return frame.mapInArrow(fit_partition, from_arrow_schema(schema, prefer_timestamp_ntz=True))

    @lazy
    def coefficients(self) -> DataFrame:
        """A row for each fit and term."""
        return self._map(self._used, lambda fit, _: fit.coefficients)

    @lazy
    def models(self) -> DataFrame:
        """A row for each fit."""
        return self._map(self._used, lambda fit, _: fit.models)

    @lazy
    def wide(self) -> DataFrame:
        """A row for each fit and a column for each term. With categories, a first job finds the terms' names."""
        import pyarrow as pa

        schema = self._run_empty(self._used, lambda fit, _: fit.wide).schema
        text = (
            name.strip() for name, kind in self._used.dtypes if kind.startswith(("string", "binary", "char", "varchar"))
        )
        if "C(" in self.formula or any(name not in self._keys for name in text):
            terms = sorted(row.term for row in self.coefficients.select("term").dropna().distinct().collect())
            for term in (term for term in terms if "[" in term and term not in schema.names):
                schema = schema.insert(len(schema) - 3, pa.field(term, pa.float64()))
        return self._map(self._used, lambda fit, _: fit.wide, schema)

    @lazy
    def rows(self) -> DataFrame:
        """The input's columns with `target`, `fitted`, `residual` and `status`, since Spark's rows have no numbers."""

        def beside(fit: Fit, rows: Any) -> Any:
            rows = rows.take(fit.rows["row"].to_numpy() - 1)
            for name in ("target", "fitted", "residual", "status"):
                rows = rows.append_column(name + "_" * (name in rows.column_names), fit.rows[name])
            return rows

        return self._map(self._frame, beside)

    @lazy
    def average(self) -> DataFrame:
        """Each term's mean over the groups, with Fama-MacBeth errors. Terms with different baselines stay apart."""
        from pyspark.sql import functions
        from pyspark.sql.pandas.types import from_arrow_schema

        schema = self._run_empty(self._used, lambda fit, _: fit.average).schema
        estimates = self.coefficients.where(functions.col("status").isin(_native.full_rank_statuses()))
        keys, series = estimates.columns[: len(self._keys)], ["target", "term"]
        options = {"by": keys, "device": "cpu"} | {name: self._options.get(name) for name in ("level", "lags", "dates")}
        estimates = estimates.select(*map(_column, [*series, "estimate", *keys]))
        columns = estimates.columns

        def average_partition(batches: Iterator[Any]) -> Iterator[Any]:
            """Each group's estimate is a fit of one row, so their average is made as in any other table."""
            import pyarrow as pa

            if held := list(batches):
                rows = (
                    pa.Table.from_batches(held)
                    .rename_columns(columns)
                    .sort_by([(name, "ascending") for name in series])
                )
                start = 0
                for one in (
                    rows.group_by(series, use_threads=False)
                    .aggregate([([], "count_all")])
                    .sort_by([(name, "ascending") for name in series])
                    .to_pylist()
                ):
                    mean = Fit(rows.slice(start, one["count_all"]), "estimate ~ 1", options).average.drop_columns(
                        series
                    )
                    yield from pa.table([[one[name]] for name in series] + mean.columns, schema=schema).to_batches()
                    start += one["count_all"]

        estimates = estimates.toDF(*(f"c{index}" for index in range(len(columns)))).repartition("c0", "c1")
        return estimates.mapInArrow(average_partition, from_arrow_schema(schema))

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
