"""Spark's side of a fit: bringing rows together, and running Python on each partition as one Arrow table."""

from __future__ import annotations

import inspect
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from manyfit import _native

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame


def column(name: str) -> Column:
    """The column with this name, whatever it holds."""
    from pyspark.sql import functions

    return functions.col("`" + name.replace("`", "``") + "`")


def without_rows(frame: DataFrame) -> Any:
    """An empty pyarrow table, as a partition of the frame would be."""
    from pyspark.sql.pandas.types import to_arrow_schema

    # The conversion needs the time zone in some versions.
    takes_zone = "timezone" in inspect.signature(to_arrow_schema).parameters
    zone: dict[str, Any] = {"timezone": frame.sparkSession.conf.get("spark.sql.session.timeZone")} if takes_zone else {}
    return to_arrow_schema(as_typed(frame).schema, **zone).empty_table()


def as_typed(frame: DataFrame) -> DataFrame:
    """The frame without collations, under which Spark takes labels for equal that differ."""
    collated = {name: column(name).cast("string") for name, kind in frame.dtypes if kind.startswith("string collate")}
    return frame.withColumns(collated) if collated else frame


def numbered(frame: DataFrame, prefix: str = "c") -> DataFrame:
    """mapInArrow cannot take a column with a dot in its name, so the names travel apart."""
    return as_typed(frame.toDF(*(f"{prefix}{index}" for index in range(len(frame.columns)))))


def identity(key: Column, kind: str) -> Column:
    """What brings the rows of one key together: for text, whichever way its accents are encoded."""
    from pyspark.sql import functions as f

    if kind != "string":
        return key
    if hasattr(f, "collate"):
        # Repartitioning heeds a collation, though `hash` does not. This one ignores accents altogether, since the
        # others tell apart two orders of one letter's accents. Keys that it takes for equal only share a partition.
        return f.collate(key, "UNICODE_CI_AI")
    # Before version 4, Spark has no collations.
    return f.udf(lambda text: text and unicodedata.normalize("NFC", text))(key)


def together(frame: DataFrame, keys: Sequence[str], partitions: int | None = None) -> DataFrame:
    """The frame with all rows that have the same keys in one partition."""
    frame = as_typed(frame)
    identities = [identity(column(name), kind) for name, kind in frame.dtypes if name in keys]
    if not identities:
        return frame.repartition(1)
    return frame.repartition(partitions, *identities) if partitions else frame.repartition(*identities)


def each(frame: DataFrame, work: Callable[[Any], Any], schema: Any) -> DataFrame:
    """The pyarrow tables that `work` makes of the partitions that have rows. A column that one lacks is empty."""
    from pyspark.sql.pandas.types import from_arrow_schema

    names = frame.columns

    def run(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow as pa

        if held := list(batches):
            table = work(pa.Table.from_batches(held).rename_columns(names))
            found = dict(zip(table.column_names, table.columns, strict=True))
            whole = [found.get(field.name, pa.nulls(table.num_rows, field.type)) for field in schema]
            yield from pa.table(whole, names=schema.names).to_batches()

    return numbered(frame).mapInArrow(run, from_arrow_schema(schema, prefer_timestamp_ntz=True))


def cores() -> int | None:
    """The threads that the running task may use."""
    from pyspark import TaskContext

    task = TaskContext.get()
    return task.cpus() if task else None


def require_level(frame: DataFrame, name: str, level: str, options: str) -> None:
    """Refuses a level that is missing from all partitions, which no one of them can tell."""
    import pyarrow as pa

    def search(labels: Any) -> Any:
        return pa.table({"found": [_native.has_level(labels, level, options)]})

    labels = as_typed(frame.select(column(name).alias("label"))).distinct()
    if each(labels, search, pa.schema({"found": pa.bool_()})).where("found").isEmpty():
        raise ValueError(f"column `{name}`: it has no level `{level}`")


def digits(frame: DataFrame, name: str, options: str) -> str:
    """Whether an order's numbers spell "months" or "dates", or are "plain", which no one partition can tell."""
    import pyarrow as pa

    def search(labels: Any) -> Any:
        return pa.table({"digits": pa.array([_native.digits(labels, options)], pa.string())})

    labels = as_typed(frame.select(column(name).alias("label"))).dropna()
    # Nearly any value of a counter shows that it is one.
    first = [row.label for row in labels.limit(10).collect()]
    if not first or _native.digits(pa.table({"label": first}), options) == "plain":
        return "plain"
    found = {
        row.digits for row in each(labels.distinct(), search, pa.schema({"digits": pa.string()})).dropna().collect()
    }
    return found.pop() if len(found) == 1 else "plain"


def first_level(frame: DataFrame, name: str, options: str) -> str | None:
    """A category's first level, which a partition may lack. One task sees all levels, since they decide their order."""
    import pyarrow as pa

    schema = pa.schema({"level": pa.string()})

    def search(labels: Any) -> Any:
        return pa.table([[_native.first_level(labels.combine_chunks(), options)]], schema=schema)

    labels = as_typed(frame.select(column(name).alias("label"))).distinct()
    found = each(labels.repartition(1), search, schema).first()
    return found.level if found else None


def outcomes(frame: DataFrame, name: str, options: str) -> list[str]:
    """The levels of a binomial's target, of which a partition may see only one."""
    import pyarrow as pa

    # Two levels have no more spellings than this, and any others are refused.
    labels = as_typed(frame.select(column(name).alias("label"))).dropna().distinct().limit(100).collect()
    return _native.outcomes(
        pa.table({name: pa.array([row.label for row in labels], None if labels else pa.string())}), options
    )
