"""`fit` on an xarray Dataset, at once or lazily under Dask."""

import json
import re
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from manyfit import _native
from manyfit._fit import OPTIONS, Fit
from manyfit._frames import unique
from manyfit._grid import LABELS, Grid, alone
from manyfit._options import encode


def fit(data: Any, formula: str, along: Hashable, options: dict[str, Any]) -> Fit:
    """A fit for each cell. What needs an order and has none goes by `along`."""
    import xarray as xr

    if isinstance(data, xr.DataArray):
        data = data.to_dataset()
    for name in ("by", "matrix", "keep"):
        if options.get(name) is not None:
            raise ValueError(
                f"`{name}` does not combine with `along`: the groups are the cells, and the rows their own"
            )
    is_timed = options.get("window") is not None or "newey" in str(options.get("se")).lower()
    if options.get("order") is None and (is_timed or re.search(r"\blag\s*\(", formula)):
        options = options | {"order": str(along)}
    grid = Grid(data, along)
    encoded = encode(options | {"by": grid.key}, OPTIONS)[0]
    used, _ = grid.used(lambda names, indexes: _native.outline(names, indexes, formula, encoded)[:2])
    if all(variable.chunks is None for variable in used.values()):
        return GridFit(data, formula, along, options)
    return LazyFit(
        data.drop_vars([name for name in data.data_vars if str(name) not in used]), formula, along, options, used
    )


class GridFit(Fit):
    """Its tables are Datasets."""

    _source: Grid

    def __init__(self, data: Any, formula: str, along: Hashable, options: dict[str, Any]) -> None:
        grid = Grid(data, along)
        super().__init__(grid, formula, options | {"by": grid.key})

    def _table_for(self, data: Any, name: str, options: Mapping[str, Any], known: Iterable[str]) -> Any:
        if not hasattr(data, "data_vars"):
            raise TypeError(f"the fit of a Dataset predicts for a Dataset, not {type(data).__name__}")
        return super()._table_for(Grid(data, self._source.along, self._source), name, options, known)

    def augment(self) -> Any:
        """The Dataset with `fitted` and `residual`."""
        data = self._source.data
        return data.assign(unique({name: self.rows[name] for name in ("fitted", "residual")}, data.variables))

    def _spread(self, name: str, changes: str) -> Any:
        stream = self._model.table(name, changes)
        self._warn(2, stream.notes)
        return self._source.spread(stream)


class LazyFit(Fit):
    """Its tables are Datasets that Dask fits chunk by chunk when they are computed."""

    def __init__(self, data: Any, formula: str, along: Hashable, options: dict[str, Any], used: dict[str, Any]) -> None:
        _refuse_overall(options)
        self.formula, self._along, self._options = formula, along, options
        self._data = data.chunk({along: -1}).unify_chunks()
        # Fitting made-up values finds faults early, and gives each table's shape.
        local = options | {"device": "cpu", "adapter": None, "backend": None, "max_p": None, "check": None}
        self._sample, other = (GridFit(_one_cell(data, along, used, seed), formula, along, local) for seed in (0, 1))
        if not self._sample._spread("coefficients", "{}").term.equals(other._spread("coefficients", "{}").term):
            raise ValueError(
                "the levels of a category that is lazy or differs between cells are not known until it is computed"
            )

    @property
    def _model(self) -> Any:  # type: ignore[override]
        raise TypeError("this needs the fits of all cells at once; fit the Dataset's `.compute()`")

    def _table(self, name: str, changes: str = "{}", depth: int = 5) -> Any:
        import dask.array
        import xarray as xr

        _refuse_overall(json.loads(changes) | {"average": name == "average"})
        shape = self._sample._spread(name, json.dumps(json.loads(changes) | {"max_p": None}))
        cells = {dim: self._data.chunksizes[dim] for dim in self._sample._source.cells}
        chunks = {dim: cells.get(dim, (size,)) for dim, size in next(iter(shape.values())).sizes.items()}
        lengths = tuple(map(sum, chunks.values()))
        template = {
            figure: (tuple(chunks), dask.array.empty(lengths, chunks=tuple(chunks.values()), dtype=values.dtype))
            for figure, values in shape.items()
        }
        job = _Job(self.formula, self._along, self._options, name, changes, shape)
        # A dimension that no variable of the formula has would only repeat the fits.
        data = self._data.drop_dims(self._data.sizes.keys() - {*cells, self._along})
        results = xr.map_blocks(job, data, template=xr.Dataset(template))
        coordinates = {name: values for name, values in data.coords.items() if set(values.dims) <= chunks.keys()}
        return alone(results.assign_coords(coordinates | job.labels))

    def __repr__(self) -> str:
        return f"manyfit.Fit({self.formula!r}), lazy along {self._along!r}"

    def _repr_html_(self) -> str:
        import html

        return f"<code>{html.escape(repr(self))}</code>"


class _Job:
    """Makes one chunk of a table."""

    def __init__(
        self, formula: str, along: Hashable, options: dict[str, Any], name: str, changes: str, shape: Any
    ) -> None:
        self._fit, self._table, self._figures = (formula, along, options), (name, changes), list(shape)
        self.labels = {dim: shape[dim].values for dim in LABELS if dim in shape.dims}

    def __call__(self, chunk: Any) -> Any:
        found = GridFit(chunk, *self._fit)._spread(*self._table)
        extra = set(found) - set(self._figures)
        extra |= {label for dim, labels in self.labels.items() for label in set(found[dim].values) - set(labels)}
        if extra:
            warnings.warn(
                f"a lazy table lists only the terms of a cell without gaps, and leaves out {min(extra)}", stacklevel=1
            )
        lacking = {figure: found["n"] * np.nan for figure in self._figures if figure not in found}
        blanks = {figure: "" for figure, values in found.items() if values.dtype == object}
        found = found.assign(lacking)[self._figures].reindex(self.labels, fill_value=blanks)
        return found.drop_vars(found.coords)


def _refuse_overall(options: Mapping[str, Any]) -> None:
    for name in ("adjust", "moderate", "pool", "average"):
        if options.get(name):
            raise ValueError(f"`{name}` needs the fits of all cells at once; fit the Dataset's `.compute()`")


def _one_cell(data: Any, along: Hashable, used: dict[str, Any], seed: int) -> Any:
    """The first cell, with made-up values wherever cells differ. Only lazy labels along the rows are computed."""
    random = np.random.default_rng(seed)
    cell = data.drop_vars([name for name in data.variables if str(name) not in used and name != along])
    cell = cell.isel({dim: slice(1) for dim in cell.dims if dim != along})
    for name, variable in list(cell.variables.items()):
        is_figure = variable.chunks is not None and name in cell.data_vars and variable.dtype.kind == "f"
        if (is_figure or set(variable.dims) - {along}) and name not in cell.dims:
            if variable.dtype.kind not in "fiub":
                raise ValueError(f"`{name}` differs between cells, and so must hold numbers until it is computed")
            values = random.uniform(0.25, 0.75, variable.shape)
            cell[name] = variable.copy(data=values > 0.5 if variable.dtype.kind == "b" else values)
    return cell.compute()
