"""`fit` and its result."""

import html
import os
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from manyfit import _frames, _matrices, _native
from manyfit._grid import SavedGrid, dimensions
from manyfit._lazy import lazy
from manyfit._options import Options, Predicting, Reading, Testing, encode, names

OPTIONS = ["by", *Options.__annotations__]
TESTING = ["hypothesis", *Testing.__annotations__]


@dataclass(frozen=True, repr=False)
class Summary:
    """What became of all fits."""

    text: str
    fits: int
    statuses: dict[str, int]
    """The number of fits with each status that occurs."""
    dropped_rows: int
    """Rows that were left out, summed over the fits."""
    worst_difference: float | None
    """From the reference, with `check=True`, if any fit was compared."""
    compared_fits: int | None
    skipped_fits: int | None
    """With `check=True`, the fits that are ill-conditioned or came from the reference itself."""
    notes: list[str]
    """What to know about the data, such as labels that differ only in case. Each is also a warning."""

    def __repr__(self) -> str:
        return self.text


class Fit:
    """The result of `fit`. Each table is made when it is first asked for, as a frame of the input's kind."""

    def __init__(self, data: object, formula: str, options: dict[str, Any], **internal: object) -> None:
        source, matrices = _frames.source(data), _matrices.native(options)
        options = _matrices.with_id(options, source.head, formula, matrices)
        encoded, threads = encode(options, OPTIONS, **internal)
        selected = source.select(lambda names, indexes: _native.outline(names, indexes, formula, encoded, matrices)[:2])
        self._hold(_native.Model(selected, formula, encoded, threads, matrices + source.matrices), source)
        self._windowed = options.get("window") is not None

        self._warn(4)
        if options.get("check") and (failure := self._model.summary()["failure"]):
            raise ArithmeticError(failure)

    def _hold(self, model: _native.Model, source: _frames.Source) -> None:
        self._model, self._source, self._windowed = model, source, False
        self.formula = model.formula()
        self._warned: set[str] = set()

    def __copy__(self) -> "Fit":
        """Unlike a pickle, a copy keeps the rows. It shares the fits, which never change."""
        fit = Fit.__new__(type(self))
        fit._hold(self._model, self._source)
        fit._windowed, fit._warned = self._windowed, set(self._warned)
        return fit

    def __deepcopy__(self, _: object) -> "Fit":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._model.to_bytes(), self._source.without_rows())

    def _warn(self, depth: int, more: Sequence[str] = ()) -> None:
        """Gives each warning once. Those of a fit that is made in parts come with its first table."""
        device, notes = self._model.warnings()
        for text in filter(None, [device, *notes, *more]):
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(text, RuntimeWarning if text == device else UserWarning, stacklevel=depth)

    def _table(self, name: str, changes: str = "{}", depth: int = 5) -> Any:
        stream = self._model.table(name, changes)
        self._warn(depth, stream.notes)
        return self._source.restore(stream, by_row=name == "rows")

    def _table_for(self, data: object, name: str, options: Mapping[str, Any], known: Iterable[str]) -> Any:
        kept = self._model.kept() if options.get("keep") is None else names(options["keep"])
        wanted = {name.strip().lower() for name in [*self._model.names_read(), *kept]}

        def choose(names: list[str], _: int) -> tuple[list[int], list[int]]:
            used = [index for index, name in enumerate(names) if name.strip().lower() in wanted]
            return used or list(range(len(names))), []

        new = self._source.for_new(data)
        stream = self._model.table(name, encode(options, known)[0], new.select(choose))
        self._warn(4, stream.notes)
        return new.restore(stream, by_row=name == "rows")

    @lazy
    def coefficients(self) -> Any:
        """A row for each fit and term: estimate, standard error, test and interval."""
        return self._table("coefficients")

    @lazy
    def wide(self) -> Any:
        """A row for each fit, with a column for each term's estimate."""
        return self._table("wide")

    @lazy
    def models(self) -> Any:
        """A row for each fit: R squared, sigma, F, AIC and more."""
        return self._table("models")

    @lazy
    def rows(self) -> Any:
        """Fitted values and residuals in the input's order, and with its index; with a window, forecasts."""
        return self._table("rows")

    @lazy
    def average(self) -> Any:
        """Each term's mean over the groups, with Fama-MacBeth errors; or with ``pool=True``, its pooled mean."""
        return self._table("average")

    @lazy
    def tests(self) -> Any:
        """A row for each fit and each hypothesis that it was given. `test` takes others."""
        return self._table("tests")

    @lazy
    def covariance(self) -> Any:
        """A row for each fit and ordered pair of terms."""
        return self._table("covariance")

    @lazy
    def variances(self) -> Any:
        """For a mixed model, a row for each fit and pair of random effects, and one for the residuals."""
        return self._table("variances")

    @lazy
    def random(self) -> Any:
        """For a mixed model, a row for each fit, level and random effect: its estimate and error."""
        return self._table("random")

    def test(self, *hypotheses: str | Sequence[str], **options: Unpack[Testing]) -> Any:
        """A row for each fit and hypothesis, such as ``"a - b"``, ``"2*a + b = 1"``, ``"a, b"`` or ``"arm[b]"``."""
        given = [text for one in hypotheses for text in names(one)] or None
        return self._table("tests", encode({"hypothesis": given, **options}, TESTING)[0], 4)

    @lazy
    def summary(self) -> Summary:
        """The number of fits with each status, and of dropped rows."""
        fields = self._model.summary()
        del fields["failure"]
        fields["statuses"] = dict(fields["statuses"])
        return Summary(**fields)

    def predict(self, data: object, **options: Unpack[Predicting]) -> Any:
        """The table `rows` for new data, which needs no target. A row without a value has a `status` that says why."""
        return self._table_for(data, "rows", options, Predicting.__annotations__)

    def scores(self, data: object = None, **options: Unpack[Reading]) -> Any:
        """A row for each fit: the size of its residuals on new data, or else on its own rows."""
        if data is None:
            return self._table("scores", encode(options, ())[0], 4)
        return self._table_for(data, "scores", options, Reading.__annotations__)

    def augment(self) -> Any:
        """The input frame with `fitted` and `residual`, and for windows a `beta_` column for each term.

        With several targets, each name ends in its target's. With a step, only the rows that end a window have betas.
        """
        self._source.require_rows()
        columns = _by_row(self._model.table("rows"), self._source, "", -1)
        if self._windowed:
            length = len(next(iter(columns.values())))
            columns |= _by_row(self._model.table("wide-by-row"), self._source, "beta_", -3, length)
        return self._source.beside(columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the fits, without the rows, to one Parquet file for `manyfit.load` or ``manyfit predict``."""
        self._model.save(path, self._source.describe_cells())

    def report(self, path: str | os.PathLike[str] | None = None) -> str:
        """A self-contained HTML page of charts, which is also written to `path` if one is given."""
        return self._model.report(path)

    @lazy
    def _preview(self) -> str:
        return self._model.preview()

    def __repr__(self) -> str:
        table = self._preview
        return f"manyfit.Fit({self.formula!r}): {self.summary}\n{table}"

    def _repr_html_(self) -> str:
        table = html.escape(self._preview)
        return f"<p><b><code>{html.escape(self.formula)}</code></b><br>{self.summary}</p><pre>{table}</pre>"


def _by_row(
    stream: _native.Stream, source: _frames.Source, prefix: str, end: int, length: int | None = None
) -> dict[str, Any]:
    """A table's numbers from its `row` up to `end`, as a column for each target, in the input's order.

    `length` is the input's, if the table may lack some of its rows.
    """
    table, names = source.restore(stream, by_row=False), stream.names()
    rows = table["row"].to_numpy()
    count = np.count_nonzero(rows == rows[:1]) or 1
    targets = [f"_{target}" for target in table["target"][:count].to_numpy()] if count > 1 else [""]

    def placed(values: Any) -> Any:
        column = np.full(len(rows) // count if length is None else length, np.nan)
        column[rows[::count] - 1] = values
        return column

    return {
        prefix + name + target: placed(table[name].to_numpy()[index::count])
        for name in names[names.index("row") + 1 : end]
        for index, target in enumerate(targets)
    }


def _load(saved: object, source: _frames.Source, threads: int = 0) -> Fit:
    fit = Fit.__new__(Fit)
    fit._hold(_native.Model.load(saved, threads), source)
    return fit


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Fit:
    """Opens a model that `Fit.save` or ``manyfit fit --save`` wrote. That runs no code from the file.

    It predicts, and has every table that needs none of the rows that were fitted, as a pyarrow table.
    """
    fit = _load(Path(path), _frames.Source(None), encode({"threads": threads}, OPTIONS)[1])
    if (grid := fit._model.grid()) is not None:
        fit._source = SavedGrid(grid)
    return fit


def fit(
    data: object,
    formula: str,
    by: str | Sequence[str] | None = None,
    *,
    along: Hashable | Sequence[Hashable] | None = None,
    **options: Unpack[Options],
) -> Fit:
    """Fits `formula` to each group of a table.

    Args:
        data: A pandas, polars (also lazy) or pyarrow frame, anything with the Arrow stream interface, or a path.
            It is never changed.
        formula: As in R, such as ``"log(units) ~ log(price) + promo"``.
        by: The key or keys; without one, there is one model. A pandas index level will do.
        along: For an xarray Dataset, the dimension of the rows, or a list of several. Each cell of the others is a
            group.
        **options: Those of the command line with underscores, such as ``se="hc3"``; see `Options`.

    Raises:
        ValueError: The data, the formula or the options are at fault. A bad group is no error: it gets a status.
        RuntimeError: A GPU was asked for, and there is none or it failed.
        ArithmeticError: ``check=True`` found a difference from the reference.
    """
    if along is None:
        return Fit(data, formula, {"by": by, **options})
    if not hasattr(data, "coords"):
        raise TypeError(f"`along` needs an xarray Dataset, not {type(data).__name__}")
    from manyfit import _xarray

    return _xarray.fit(data, formula, dimensions(along), {"by": by, **options})
