"""`fit` on an xarray Dataset, at once or lazily under Dask."""

import json
import math
import re
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from manyfit import _native
from manyfit._fit import OPTIONS, Fit
from manyfit._frames import unique
from manyfit._grid import Along, Grid, alone, as_dataset, is_numpy
from manyfit._options import encode


def fit(data: Any, formula: str, along: Along, options: dict[str, Any]) -> Fit:
    """A fit for each cell. What needs an order and has none goes by `along`."""
    data = as_dataset(data)
    for name in ("by", "matrix", "keep"):
        if options.get(name) is not None:
            raise ValueError(
                f"`{name}` does not combine with `along`: the groups are the cells, and the rows their own"
            )
    is_timed = options.get("window") is not None or str(options.get("se")).lower().startswith(("newey", "ar1"))
    if options.get("order") is None and (is_timed or re.search(r"\blag\s*\(", formula)):
        if len(along) != 1:
            raise ValueError("along several dimensions, lags, windows and errors over time need `order`")
        options = options | {"order": str(along[0])}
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

    def __init__(self, data: Any, formula: str, along: Along, options: dict[str, Any]) -> None:
        grid = Grid(data, along)
        super().__init__(grid, formula, options | {"by": grid.key})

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

    def __init__(self, data: Any, formula: str, along: Along, options: dict[str, Any], used: dict[str, Any]) -> None:
        _refuse_overall(options)
        self.formula, self._along, self._options = formula, along, options
        # Dask cannot hold what only pandas has a type for, such as a categorical, so its chunks hold places in those.
        self._apart = {
            name: own for name, own in data.variables.items() if not is_numpy(own) and name not in data.indexes
        }
        places = {name: (own.dims, np.arange(own.size)) for name, own in self._apart.items()}
        self._data = _in_blocks_of_cells(data.assign(places), along, used)
        # Fitting made-up values finds faults early, and gives each table's shape.
        local = options | {"device": "cpu", "adapter": None, "backend": None, "max_p": None, "check": None}
        # A made-up start could lie outside its bounds.
        starts = options.get("start") or {}
        local["start"] = {name: None if isinstance(own, str) else own for name, own in starts.items()}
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
        job = _Job(self.formula, self._along, self._options, name, changes, shape, self._data, self._apart)
        # A dimension that no variable of the formula has would only repeat the fits.
        data = self._data.drop_dims(self._data.sizes.keys() - {*cells, *self._along})
        results = xr.map_blocks(job, data, template=xr.Dataset(template))
        coordinates = {
            name: self._apart.get(name, values)
            for name, values in data.coords.items()
            if set(values.dims) <= chunks.keys()
        }
        return alone(results.assign_coords(coordinates | job.labels))

    def __repr__(self) -> str:
        return f"manyfit.Fit({self.formula!r}), lazy along {', '.join(map(repr, self._along))}"

    def _repr_html_(self) -> str:
        import html

        return f"<code>{html.escape(repr(self))}</code>"


class _Job:
    """Makes one chunk of a table."""

    def __init__(
        self,
        formula: str,
        along: Along,
        options: dict[str, Any],
        name: str,
        changes: str,
        shape: Any,
        data: Any,
        apart: dict[Hashable, Any],
    ) -> None:
        self._fit, self._table, self._figures = (formula, along, options), (name, changes), list(shape)
        self.labels = {dim: shape[dim].values for dim in shape.dims if dim not in data.dims}
        # A chunk comes without its variables' encodings, which tell of their fill values.
        self._encodings = {name: variable.encoding for name, variable in data.variables.items()}
        self._apart = apart

    def __call__(self, chunk: Any) -> Any:
        for name, variable in chunk.variables.items():
            variable.encoding = self._encodings[name]
        chunk = chunk.assign({name: own[chunk[name].values] for name, own in self._apart.items() if name in chunk})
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


def _in_blocks_of_cells(data: Any, along: Along, used: dict[str, Any]) -> Any:
    """The data in chunks that have all rows of their cells.

    Joining chunks along the rows would make one of the whole cube, if it had a chunk for each time. So where the
    joined ones would exceed Dask's `array.chunk-size`, the cells are cut into more.
    """
    import dask.config
    import dask.utils

    data = data.chunk().unify_chunks()
    chunks = {dim: (size,) for dim, size in data.sizes.items()} | dict(data.chunksizes)
    varying = [variable for variable in used.values() if set(variable.dims) - set(along)]
    cells = {dim: chunks[dim] for variable in varying for dim in variable.dims if dim not in along}
    cell_bytes = math.prod(data.sizes[dim] for dim in along) * sum(
        variable.dtype.itemsize for variable in varying if is_numpy(variable)
    )
    room = max(dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // max(cell_bytes, 1), 1)
    if any(len(chunks[dim]) > 1 for dim in along):
        # Cutting the leading dimensions first keeps a block's values together in the file.
        for dim, sizes in cells.items():
            others = math.prod(max(own) for other, own in cells.items() if other != dim)
            longest = max(room // max(others, 1), 1)
            cells[dim] = tuple(part for size in sizes for part in _even_parts(size, longest))
    return data.chunk(cells | dict.fromkeys(along, -1))


def _even_parts(size: int, longest: int) -> list[int]:
    """The fewest lengths of at most `longest`, as equal as they can be, whose sum is `size`."""
    count = max(math.ceil(size / longest), 1)
    return [(size + index) // count for index in range(count)]


def _refuse_overall(options: Mapping[str, Any]) -> None:
    for name in ("adjust", "moderate", "pool", "average", "panel"):
        if options.get(name):
            raise ValueError(f"`{name}` needs the fits of all cells at once; fit the Dataset's `.compute()`")


def _one_cell(data: Any, along: Along, used: dict[str, Any], seed: int) -> Any:
    """The first cell, with made-up values wherever cells differ. Only lazy labels along the rows are computed."""
    random = np.random.default_rng(seed)
    cell = data.drop_vars([name for name in data.variables if str(name) not in used and name not in along])
    cell = cell.isel({dim: slice(1) for dim in cell.dims if dim not in along})
    for name, variable in list(cell.variables.items()):
        is_figure = variable.chunks is not None and name in cell.data_vars and variable.dtype.kind == "f"
        if (is_figure or set(variable.dims) - set(along)) and name not in cell.dims:
            if variable.dtype.kind not in "fiub":
                raise ValueError(f"`{name}` differs between cells, and so must hold numbers until it is computed")
            values = random.uniform(0.25, 0.75, variable.shape)
            cell[name] = variable.copy(data=values > 0.5 if variable.dtype.kind == "b" else values)
    return cell.compute()
