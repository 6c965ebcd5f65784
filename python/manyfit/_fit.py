"""`fit` and its result."""

import html
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from manyfit import _frames, _native
from manyfit._lazy import lazy
from manyfit._options import Options, encode

OPTIONS = ["by", *Options.__annotations__]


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
    """From the reference, with `check=True`."""
    notes: list[str]
    """What to know about the data, such as labels that differ only in case. Each is also a warning."""

    def __repr__(self) -> str:
        return self.text


class Fit:
    """The result of `fit`. Each table is made when it is first asked for, as a frame of the input's kind."""

    def __init__(self, data: object, formula: str, options: dict[str, Any], *, partial: bool = False) -> None:
        encoded, threads = encode(options, OPTIONS, partial=partial)
        self.formula = formula
        self._source = _frames.source(data)
        self._names: set[str] = set()
        self._warned: set[str] = set()

        def choose(names: list[str], indexes: int) -> tuple[list[int], list[int]]:
            used, unread, _ = _native.outline(names, indexes, formula, encoded)
            self._names = {names[index].strip().lower() for index in used if index not in unread}
            return used, unread

        self._model = _native.Model(self._source.select(choose), formula, encoded, threads)
        self._warn(4)
        if options.get("check") and (failure := self._model.summary()["failure"]):
            raise ArithmeticError(failure)

    def _warn(self, depth: int) -> None:
        """Gives each warning once. Those of a fit that is made in parts come with its first table."""
        device, notes = self._model.warnings()
        for text in filter(None, [device, *notes]):
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(text, RuntimeWarning if text == device else UserWarning, stacklevel=depth)

    def _table(self, name: str) -> Any:
        stream = self._model.table(name)
        self._warn(5)
        return self._source.restore(stream, by_row=name == "rows")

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
        """Each term's mean over the groups, with Fama-MacBeth errors."""
        return self._table("average")

    @lazy
    def summary(self) -> Summary:
        """The number of fits with each status, and of dropped rows."""
        fields = self._model.summary()
        del fields["failure"]
        fields["statuses"] = dict(fields["statuses"])
        return Summary(**fields)

    def predict(self, data: object) -> Any:
        """The table `rows` for new data, which needs no target. A row without a value has a `status` that says why."""

        def choose(names: list[str], _: int) -> tuple[list[int], list[int]]:
            used = [index for index, name in enumerate(names) if name.strip().lower() in self._names]
            return used or list(range(len(names))), []

        new = _frames.source(data)
        return new.restore(self._model.predict(new.select(choose)), by_row=True)

    def report(self, path: str | os.PathLike[str] | None = None) -> str:
        """A self-contained HTML page of charts, which is also written to `path` if one is given."""
        page = self._model.report()
        if path is not None:
            read = self._source.data
            if isinstance(read, str | os.PathLike) and Path(read).resolve() == Path(path).resolve():
                raise ValueError(f"{path} is the input, and would be lost; write the report to another file")
            Path(path).write_text(page, encoding="utf-8")
        return page

    @lazy
    def _preview(self) -> str:
        return self._model.preview()

    def __repr__(self) -> str:
        table = self._preview
        return f"manyfit.Fit({self.formula!r}): {self.summary}\n{table}"

    def _repr_html_(self) -> str:
        table = html.escape(self._preview)
        return f"<p><b><code>{html.escape(self.formula)}</code></b><br>{self.summary}</p><pre>{table}</pre>"


def fit(data: object, formula: str, by: str | Sequence[str] | None = None, **options: Unpack[Options]) -> Fit:
    """Fits `formula` to each group of a table.

    Args:
        data: A pandas, polars (also lazy) or pyarrow frame, anything with the Arrow stream interface, or a path.
            It is never changed.
        formula: As in R, such as ``"log(units) ~ log(price) + promo"``.
        by: The key or keys; without one, there is one model. A pandas index level will do.
        **options: Those of the command line with underscores, such as ``se="hc3"``; see `Options`.

    Raises:
        ValueError: The data, the formula or the options are at fault. A bad group is no error: it gets a status.
        RuntimeError: A GPU was asked for, and there is none or it failed.
        ArithmeticError: ``check=True`` found a difference from the reference.
    """
    return Fit(data, formula, {"by": by, **options})
