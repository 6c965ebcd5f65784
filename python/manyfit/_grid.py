"""An xarray Dataset as a table with a group for each cell, and its results as Datasets."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from manyfit import _matrices, _native
from manyfit._frames import Choose, Source, unique

# The native side takes a table in pieces of up to so many rows.
_PIECE_ROWS = 1 << 16

# The columns of a result that become its dimensions.
LABELS = ("target", "term", "other_term", "hypothesis")


class Grid(Source):
    """The rows run along one dimension within each cell of the others. Coordinates are an index."""

    def __init__(self, data: Any, along: Hashable, like: "Grid | None" = None) -> None:
        """New data is `like` the grid that was fitted: it has the same cells, or is the same for all."""
        super().__init__(data)
        if along not in data.dims:
            raise ValueError(f"`along` must name a dimension, one of {list(data.dims)}, and not {along!r}")
        self.along, self._like = along, like
        self._variables = {str(name): name for name in [*data.data_vars, *data.coords, along]}
        self.key: str = like.key if like else next(iter(unique({"cell": None}, self._variables)))
        self._orders: dict[str, Any] = {}

    def used(self, choose: Choose) -> tuple[dict[str, Any], set[str]]:
        """The variables that `choose` picks, and the names of those whose values do not matter."""
        names = [*self._variables, self.key]
        used, unread = choose(names, len(names) - len(self.data.data_vars))
        picked = {names[at]: self.data[self._variables[names[at]]].variable for at in used if names[at] != self.key}
        return picked, {names[at] for at in unread}

    def select(self, choose: Choose) -> object:
        import pyarrow as pa

        variables, unread = self.used(choose)
        self._find_cells([variable for name, variable in variables.items() if name not in unread])
        count, length = math.prod(self.cells.values()), self.data.sizes[self.along]
        step = max(_PIECE_ROWS // max(length, 1), 1)
        lengths = [min(step, count - start) * length for start in range(0, count, step)] or [0]

        def repeated(piece: Any) -> Any:
            """Every piece is the same memory."""
            return pa.chunked_array([piece.slice(0, rows) for rows in lengths])

        columns = {}
        for name, variable in variables.items():
            if name in unread:
                columns[name] = repeated(pa.nulls(lengths[0]))
            elif set(variable.dims) <= {self.along}:
                self._orders[name] = _arrow(name, variable.set_dims({self.along: length}).values)
                columns[name] = repeated(self._orders[name].take(np.tile(np.arange(length), min(step, count))))
            else:
                values = variable.set_dims(self.cells | {self.along: length}).values
                if values.dtype.kind in "fiu" and self._like is None:
                    self.matrices.append(_matrices.strided(name, values[np.newaxis]).as_column())
                    columns[name] = repeated(pa.nulls(lengths[0]))
                else:
                    columns[name] = _arrow(name, values.ravel())
        return pa.table(columns | {self.key: np.repeat(np.arange(count, dtype=np.uint32), length)})

    def _find_cells(self, variables: list[Any]) -> None:
        import xarray as xr

        widest_first = sorted(variables, key=lambda variable: -variable.ndim)
        cells = {dim: size for variable in widest_first for dim, size in variable.sizes.items() if dim != self.along}
        coordinates = self.data.coords.to_dataset()
        if self._like is not None:
            if any(self._like.cells.get(dim) != size for dim, size in cells.items()):
                raise ValueError(f"the new data has the cells {cells}, and the fit {self._like.cells}")
            fitted = self._like.coordinates.drop_dims(self.along, errors="ignore")
            coordinates = xr.merge([fitted, coordinates], join="exact", compat="override")
            cells = self._like.cells
        self.cells: dict[Hashable, int] = cells
        self.coordinates: Any = coordinates.drop_dims(coordinates.sizes.keys() - {*cells, self.along})
        self._length = self.data.sizes[self.along]

    def restore(self, stream: _native.Stream, by_row: bool) -> Any:
        return alone(self.spread(stream))

    def spread(self, stream: _native.Stream) -> Any:
        """A result as a Dataset, in which a figure that a cell lacks is missing."""
        import pyarrow as pa
        import pyarrow.compute as pc
        import xarray as xr

        table, keys = pa.table(stream), stream.keys()
        columns = dict(zip(table.column_names, table.columns, strict=True))
        leading = [columns.pop(name) for name in table.column_names[: len(keys)]]
        sizes, labels = dict(self.cells) if keys else {}, {}
        places = leading[0].to_numpy().astype(np.int64) if keys else np.zeros(table.num_rows, np.int64)
        if "row" in columns:
            times = (columns.pop("row").to_numpy() - 1) % max(self._length, 1)
        elif len(keys) > 1:
            if keys[1] not in self._orders or pc.count_distinct(self._orders[keys[1]]).as_py() < self._length:
                raise ValueError(f"windows on a grid need an order with one value for each {self.along!r}")
            times = pc.index_in(leading[1], self._orders[keys[1]]).to_numpy()
        if "row" in table.column_names or len(keys) > 1:
            places, sizes[self.along] = places * self._length + times, self._length
        for name in LABELS:
            if name in columns:
                codes, labels[name] = _coded(columns.pop(name))
                places, sizes[name] = places * len(labels[name]) + codes, len(labels[name])

        shape = tuple(sizes.values())
        is_whole = len(places) == math.prod(shape) and bool(np.all(places[1:] > places[:-1]))

        def placed(column: Any) -> Any:
            if pa.types.is_string(column.type):
                codes, words = _coded(column)
                values = words[codes]
            else:
                values = np.require(column.cast(pa.float64()).to_numpy(), requirements="W")
            if not is_whole:
                known, values = (
                    values,
                    np.full(math.prod(shape), "" if values.dtype == object else np.nan, values.dtype),
                )
                values[places] = known
            # Without `fastpath`, xarray searches text for dates, and makes a new string of each cell.
            return xr.Variable(tuple(sizes), values.reshape(shape), fastpath=True)

        coordinates = self.coordinates.drop_dims(self.coordinates.sizes.keys() - sizes.keys())
        figures = unique(columns, [*coordinates.coords, *sizes])
        return xr.Dataset({name: placed(column) for name, column in figures.items()}, coordinates.coords).assign_coords(
            labels
        )

    def without_rows(self) -> Source:
        bare = super().without_rows()
        bare.matrices = []
        return bare


def alone(results: Any) -> Any:
    """Results without a dimension for a single target."""
    return results.squeeze("target") if results.sizes.get("target") == 1 else results


def _coded(column: Any) -> tuple[Any, Any]:
    """Each row's code, and the words in the order in which they come."""
    coded = column.fill_null("").dictionary_encode().combine_chunks()
    return coded.indices.to_numpy(), np.array(coded.dictionary.to_pylist(), dtype=object)


def _arrow(name: str, values: Any) -> Any:
    import pyarrow as pa

    try:
        return pa.array(values, from_pandas=values.dtype == object)
    except (pa.ArrowException, TypeError) as error:
        raise ValueError(f"`{name}` holds neither numbers, text nor NumPy's times: {error}") from None
