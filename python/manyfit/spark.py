"""manyfit on Spark: the rows are repartitioned by key, and each partition is fitted in one call."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from manyfit import _frames, _matrices, _native
from manyfit._fit import OPTIONS, TESTING, Fit, _load
from manyfit._lazy import lazy
from manyfit._options import Options, Predicting, Testing, encode, names
from manyfit._partitions import (
    column,
    cores,
    digits,
    each,
    first_level,
    identity,
    numbered,
    outcomes,
    require_level,
    together,
    without_rows,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

__all__ = ["SparkFit", "fit", "predict"]

# Makes a pyarrow table of results from a partition's fit and its rows.
_Make = Callable[[Fit, Any], Any]


def _beside(rows: Any, results: Any) -> Any:
    """Input rows with a table of their fitted values, since Spark's rows have no numbers."""
    figures = [name for name in results.column_names[results.column_names.index("target") :] if name != "row"]
    rows = rows.take(results["row"].to_numpy() - 1)
    for name, values in _frames.unique({name: results[name] for name in figures}, rows.column_names).items():
        rows = rows.append_column(name, values)
    return rows


def _head(frame: DataFrame) -> Any:
    """The first rows of the columns that may name samples, on the driver."""
    import pyarrow as pa

    kinds = ("string", "tinyint", "smallint", "int", "bigint", "float", "double", "decimal", "date")
    columns = frame.dtypes[: _frames.HEAD_COLUMNS]
    flat = [name for name, kind in columns if kind.split("(")[0].split(" ")[0] in kinds or name == frame.columns[0]]
    rows = frame.select([column(name) for name in flat]).head(_frames.HEAD_ROWS)
    return pa.table([pa.array([row[at] for row in rows]) for at in range(len(flat))], names=flat)


class SparkFit:
    """The result of `manyfit.spark.fit`. Each table is a lazy Spark frame, in no particular order."""

    def __init__(self, frame: DataFrame, formula: str, partitions: int | None, options: dict[str, Any]) -> None:
        self.formula = formula
        matrices = _matrices.native(options)
        if any(map(_matrices.is_array, (options.get("matrix") or {}).values())):
            raise ValueError("Spark's rows have no order for an array to follow; give each matrix as a frame or a path")
        if matrices and options.get("id") is None:
            # All partitions must go by the same column.
            found = _matrices.with_id(options, lambda: _head(frame), formula, matrices)["id"]
            options = options | {"id": frame.columns[0] if found is None else found}
        self._frame, self._partitions, self._options = frame, partitions, options
        encoded = encode(options, OPTIONS)[0]
        used, _, levels, targets, measured = _native.outline(frame.columns, 0, formula, encoded, matrices)
        self._used = frame.select([column(frame.columns[index]) for index in used])
        labelled = [frame.columns[at] for at, always in targets if always or frame.dtypes[at][1].startswith("string")]
        # What each partition must be told, since only the whole table shows it.
        self._known: dict[str, object] = {
            "outcomes": {name.strip(): outcomes(frame, name, encoded) for name in labelled}
        }
        if measured is not None and not frame.dtypes[measured][1].startswith(("date", "timestamp", "interval")):
            self._known["digits"] = digits(frame, frame.columns[measured], encoded)
        self._firsts: dict[str, str | None] = {}
        # Fitting no rows on the driver finds faults early, and gives each table's schema.
        self._keys = self._fit_empty(self._used)._model.table("coefficients").keys()[: len(names(options["by"]))]
        # The keys whose rows must meet in one partition.
        self._meeting = self._keys
        if (panel := options.get("panel")) is not None and self._keys:
            self._meeting = [key for key in self._keys if key == panel.strip()] or [
                key for key in self._keys if key.lower() == panel.strip().lower()
            ]
            if not self._meeting:
                raise ValueError(
                    "in Spark, `panel` must be one of the keys, since a lag cannot look in another group's partition; "
                    "make the lagged column first, with a window function"
                )
        for index, level in levels:
            require_level(frame, frame.columns[index], level, encoded)

    def _fit_empty(self, frame: DataFrame) -> Fit:
        local = {**self._options, "device": "cpu", "adapter": None, "backend": None}
        return Fit(without_rows(frame), self.formula, local, partial=True, **self._known)

    def _first_levels(self, every: bool) -> dict[str, str]:
        """The baselines of the categories without a `ref`: `every` one, or those that the names of terms depend on."""
        options, columns = encode(self._options, OPTIONS)[0], {name.strip(): name for name in self._used.columns}
        for name, is_in_names in self._fit_empty(self._used)._model.categories_without_ref():
            if (every or is_in_names) and name not in self._firsts:
                if name in columns:
                    self._firsts[name] = first_level(self._used, columns[name], options)
                else:
                    self._firsts[name] = self._least(name, columns[name.split("(`", 1)[1][:-2]])
        return {name: level for name, level in self._firsts.items() if level is not None}

    def _least(self, part: str, name: str) -> str | None:
        """The least value of a `part` of the dates in a column, such as ``month(t)``."""
        import pyarrow as pa

        reading = {option: self._options.get(option) for option in ("na", "dates")}
        schema = pa.schema({"least": pa.float64()})

        def search(dates: Any) -> Any:
            rows = Fit(dates, f"{part} ~ 1", reading | {"device": "cpu"}).rows
            return pa.table([rows["fitted"].to_numpy() + rows["residual"].to_numpy()], schema=schema)

        found = each(self._used.select(column(name)).distinct(), search, schema).dropna().agg({"least": "min"}).first()
        return None if found is None or found[0] is None else str(round(found[0]))

    def _fitter(self, **internal: object) -> Callable[[Any], Fit]:
        """What fits a partition's rows. It holds no Spark frame, and so can be sent to the executors."""
        formula, options = self.formula, self._options
        internal |= self._known
        internal.setdefault("first_levels", self._first_levels(every=False))
        if "prior" not in internal and options.get("moderate"):
            internal["prior"] = self._prior
        return lambda rows: Fit(rows, formula, {"threads": cores(), **options}, partial=True, **internal)

    def _map(self, frame: DataFrame, make: _Make, schema: Any = None, **internal: object) -> DataFrame:
        fit, schema = self._fitter(**internal), schema or make(self._fit_empty(frame), without_rows(frame)).schema
        keys = [name for name in frame.columns if name.strip() in self._meeting]
        return each(together(frame, keys, self._partitions), lambda rows: make(fit(rows), rows), schema)

    @lazy
    def _prior(self) -> Any:
        """That of moderated errors. It takes a job of its own, in which one task sees two numbers for each fit."""
        import pyarrow as pa

        figures = self._map(self._used, lambda fit, _: fit.models.select(["sigma", "df_resid"]), prior=None)
        schema = pa.schema({"prior": pa.string()})
        found = each(figures.repartition(1), lambda rows: pa.table({"prior": [_native.prior(rows)]}), schema).first()
        return json.loads(found.prior) if found else None

    def _finish(self, table: DataFrame, name: str, changes: Mapping[str, Any], **internal: object) -> DataFrame:
        """Does some of the work over all fits, on partitions that each hold all the rows that it compares."""
        import pyarrow as pa

        options = encode({**self._options, **changes}, OPTIONS, **internal)[0]

        def finish(rows: Any) -> Any:
            return pa.table(_native.finish(rows, name, options))

        return each(table, finish, finish(without_rows(table)).schema)

    def _series(self) -> DataFrame:
        """The coefficients, with all of one target's that come from one term of the formula in one partition."""
        series = self._map(self._used, lambda fit, _: fit._table("series"))
        return series.repartition("target", series.columns[-2])

    def _adjusted(self, table: DataFrame, name: str, family: str) -> DataFrame:
        if self._options.get("adjust"):
            # A scan's rows name their families.
            table = table.repartition("__family" if table.columns[-1] == "__unlisted" else family)
        elif not self._options.get("max_p"):
            return table
        return self._finish(table, name, {"pool": False})

    @lazy
    def coefficients(self) -> DataFrame:
        """A row for each fit and term."""
        if self._options.get("pool"):
            table = self._finish(self._series(), "coefficients", {"adjust": None, "max_p": None})
        else:
            table = self._map(self._used, lambda fit, _: fit.coefficients)
        return self._adjusted(table, "coefficients", "term")

    @lazy
    def average(self) -> DataFrame:
        """Each term's mean over the groups, with Fama-MacBeth errors; or with ``pool=True``, its pooled mean."""
        _ = self._fit_empty(self._used).average
        return self._adjusted(self._finish(self._series(), "average", {}, partial=True), "coefficients", "term")

    @lazy
    def models(self) -> DataFrame:
        """A row for each fit."""
        return self._map(self._used, lambda fit, _: fit.models)

    @lazy
    def covariance(self) -> DataFrame:
        """A row for each fit and ordered pair of terms."""
        return self._map(self._used, lambda fit, _: fit.covariance, covariances=True)

    @lazy
    def variances(self) -> DataFrame:
        """For a mixed model, a row for each fit and pair of random effects, and one for the residuals."""
        return self._map(self._used, lambda fit, _: fit.variances)

    @lazy
    def random(self) -> DataFrame:
        """For a mixed model, a row for each fit, level and random effect."""
        return self._map(self._used, lambda fit, _: fit.random)

    @lazy
    def tests(self) -> DataFrame:
        """A row for each fit and each hypothesis that it was given. `test` takes others."""
        names_levels = any("[" in text for text in names(self._options.get("hypothesis")))
        tests = self._map(self._used, lambda fit, _: fit.tests, first_levels=self._first_levels(names_levels))
        return self._adjusted(tests, "tests", "hypothesis")

    def test(self, *hypotheses: str | Sequence[str], **options: Unpack[Testing]) -> DataFrame:
        """A row for each fit and hypothesis."""
        changes = {"hypothesis": [text for one in hypotheses for text in names(one)] or None, **options}
        changes = json.loads(encode(changes, TESTING)[0])
        return SparkFit(self._frame, self.formula, self._partitions, {**self._options, **changes}).tests

    @lazy
    def wide(self) -> DataFrame:
        """A row for each fit and a column for each term. With categories, a first job finds the terms' names."""
        import pyarrow as pa

        empty = self._fit_empty(self._used)
        schema = empty.wide.schema
        if empty._model.has_levels():
            terms = self._map(self._used, lambda fit, _: fit.coefficients.select(["term"])).dropna().distinct()
            found = {row.term for row in terms.collect()}
            # Without rows, a category that has no baseline stands under its bare name.
            bare = {name for name in schema.names[len(self._keys) + 1 : -3] if not {name, name.rstrip("_")} & found}
            schema = pa.schema(field for field in schema if field.name not in bare)
            for term in sorted(term for term in found if "[" in term and term not in schema.names):
                schema = schema.insert(len(schema) - 3, pa.field(term, pa.float64()))
        return self._map(self._used, lambda fit, _: fit.wide, schema)

    @lazy
    def rows(self) -> DataFrame:
        """All the input's columns with `target`, `fitted`, `residual` and `status`."""
        return self._map(self._frame, lambda fit, rows: _beside(rows, fit.rows))

    def predict(self, frame: DataFrame, **options: Unpack[Predicting]) -> DataFrame:
        """`rows` for a frame of new data, whose rows go to the partitions in which their groups are fitted."""
        return self._map_new(frame, lambda fit, rows: _beside(rows, fit.predict(rows, **options)))

    def scores(self, frame: DataFrame | None = None) -> DataFrame:
        """A row for each fit: the size of its residuals on new data, or else on its own rows."""
        if frame is None:
            return self._map(self._used, lambda fit, _: fit.scores())
        return self._map_new(frame, lambda fit, rows: fit.scores(rows))

    def _map_new(self, frame: DataFrame, make: _Make) -> DataFrame:
        from pyspark.sql import functions as f

        empty, blank = self._fit_empty(self._used), without_rows(frame)
        schema, fit, sides = make(empty, blank).schema, self._fitter(), [self._used.columns, frame.columns]
        old, new = numbered(self._used), numbered(frame, "n")
        keys = []
        for own, theirs in zip(self._keys, empty._model.table("rows", "{}", blank).keys(), strict=False):
            if own not in self._meeting:
                continue
            first, second = (
                [name.strip() for name in side].index(key) for side, key in zip(sides, [own, theirs], strict=True)
            )
            # Keys are matched by value, and so must be hashed in one type.
            kind = old.dtypes[first][1]
            keys.append(identity(f.coalesce(f"c{first}", f.expr(f"try_cast(n{second} AS {kind})")), kind))
        both = old.withColumn("new", f.lit(False)).unionByName(
            new.withColumn("new", f.lit(True)), allowMissingColumns=True
        )
        shares = [*filter(None, [self._partitions]), *keys] if keys else [1]
        columns = [old.columns, new.columns]

        def work(rows: Any) -> Any:
            import pyarrow.compute as pc

            picked = [rows.filter(pc.invert(rows["new"])), rows.filter(rows["new"])]
            own, theirs = (
                part.select(at).rename_columns(side) for part, at, side in zip(picked, columns, sides, strict=True)
            )
            return make(fit(own), theirs) if theirs.num_rows else schema.empty_table()

        return each(both.repartition(*shares), work, schema)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all fits to one file on the driver, a partition at a time, for `manyfit.load`."""
        import pyarrow as pa

        # A cell of Spark's holds at most 2 GB, and its way to the driver less.
        def cut(fit: Fit, _: Any) -> Any:
            saved, step = fit._model.to_bytes(), 1 << 24
            starts = range(0, len(saved), step)
            return pa.table({"start": list(starts), "bytes": [saved[start : start + step] for start in starts]})

        with tempfile.TemporaryDirectory() as folder:
            parts: list[Path] = []
            pieces = self._map(self._used, cut, covariances=True, first_levels=self._first_levels(every=True))
            for start, some in pieces.toLocalIterator():
                parts += [Path(folder, str(len(parts)))] if start == 0 else []
                with parts[-1].open("ab") as part:
                    part.write(some)
            if parts:
                _native.join(list(map(str, parts)), path)
            else:
                self._fit_empty(self._used).save(path)

    def __repr__(self) -> str:
        return f"manyfit.spark.SparkFit({self.formula!r}, by={self._keys})"


def predict(model: Fit, frame: DataFrame, **options: Unpack[Predicting]) -> DataFrame:
    """A frame's columns with the predictions of a fit that is on the driver, such as one from `manyfit.load`.

    The model goes to every executor, and the rows stay where they are unless the formula has a lag.
    """
    saved, blank = model._model.to_bytes(), without_rows(frame)
    local = _load(saved, _frames.Source(None))
    schema = _beside(blank, local.predict(blank, **options)).schema
    if (keys := local._model.ordered_by()) is not None:
        wanted = {key.strip().lower() for key in keys}
        frame = together(frame, [name for name in frame.columns if name.strip().lower() in wanted])
    return each(
        frame,
        lambda rows: _beside(rows, _load(saved, _frames.Source(None), cores() or 0).predict(rows, **options)),
        schema,
    )


def fit(
    frame: DataFrame,
    formula: str,
    by: str | Sequence[str] | None = None,
    *,
    partitions: int | None = None,
    **options: Unpack[Options],
) -> SparkFit:
    """Like `manyfit.fit` on a Spark frame. No rows come to the driver, but a few to find a matrix's `id`.

    Args:
        frame: The rows. Every executor needs manyfit installed, and memory for one partition's used columns.
        formula: As in R.
        by: The key or keys. Without one, all rows go to one task.
        partitions: How many to make; by default ``spark.sql.shuffle.partitions``, which Spark may coalesce.
        **options: As for `manyfit.fit`. ``threads`` is ``spark.task.cpus`` by default.
    """
    return SparkFit(frame, formula, partitions, {"by": by, **options})
