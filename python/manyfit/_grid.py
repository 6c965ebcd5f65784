"""An xarray Dataset as a table with a group for each cell, and its results as Datasets."""

import json
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyfit import _cf, _matrices, _native
from manyfit._frames import Choose, Source, unique
from manyfit._pandas import Pandas

# The native side takes a table in pieces of up to so many rows.
_PIECE_ROWS = 1 << 16

# The columns of a result that become its dimensions.
LABELS = ("target", "component", "level", "term", "other_term", "hypothesis")

# The dimensions of the rows, of which the last varies fastest.
Along = tuple[Hashable, ...]


@dataclass
class Layout:
    """What new data must share with the grid that was fitted."""

    along: Along
    key: str
    cells: dict[Hashable, int]
    coordinates: Any
    calendars: dict[str, str]
    """Of each variable that holds dates, by its name in lower case."""


class Grid(Source):
    """The rows run along some dimensions within each cell of the others. Coordinates are an index."""

    def __init__(self, data: Any, along: Along, like: Layout | None = None) -> None:
        """New data is `like` the grid that was fitted: it has the same cells, or is the same for all."""
        super().__init__(data)
        named: list[object] = [*along] or [[]]
        for dim in named:
            if dim not in list(data.dims):
                raise ValueError(f"`along` must name a dimension, one of {list(data.dims)}, and not {dim!r}")
        if len(set(along)) < len(along):
            raise ValueError(f"`along` names a dimension twice: {list(along)}")
        self._rows = {dim: data.sizes[dim] for dim in along}
        self.along, self._like = along, like
        self._variables = {str(name): name for name in [*data.data_vars, *data.coords, *along]}
        self.key: str = like.key if like else next(iter(unique({"cell": None}, self._variables)))
        self._orders: dict[str, Any] = {}
        self._calendars: dict[str, str] = {}

    def for_new(self, data: object) -> Source:
        if not hasattr(data, "coords"):
            raise TypeError(f"the fit of a Dataset predicts for a Dataset, not {type(data).__name__}")
        like = Layout(self.along, self.key, self.cells, self.coordinates, self._calendars)
        return Grid(as_dataset(data), self.along, like)

    def describe_cells(self) -> str:
        indexes = {dim: self.coordinates[dim].values for dim in self.cells if dim in self.coordinates.coords}
        cells = [
            {"name": str(dim), "size": size} | (_spelled(indexes[dim]) if dim in indexes else {})
            for dim, size in self.cells.items()
        ]
        along = str(self.along[0]) if len(self.along) == 1 else list(map(str, self.along))
        return json.dumps({"along": along, "key": self.key, "cells": cells, "calendars": self._calendars})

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
        count, length = math.prod(self.cells.values()), math.prod(self._rows.values())
        step = max(_PIECE_ROWS // max(length, 1), 1)
        lengths = [min(step, count - start) * length for start in range(0, count, step)] or [0]

        def repeated(piece: Any) -> Any:
            """Every piece is the same memory."""
            return pa.chunked_array([piece.slice(0, rows) for rows in lengths])

        columns, whole = {}, self.cells | self._rows
        for name, variable in variables.items():
            if name in unread:
                columns[name] = repeated(pa.nulls(lengths[0]))
            elif set(variable.dims) <= set(self.along):
                self._orders[name] = self._column(name, variable, self._rows)
                columns[name] = repeated(self._orders[name].take(np.tile(np.arange(length), min(step, count))))
            elif is_numpy(variable) and variable.dtype.kind in "fiu" and self._like is None:
                values = _broadcast(variable.dims, _cf.without_fills(variable), whole)
                self.matrices.append(_matrices.strided(name, values[np.newaxis]).as_column())
                columns[name] = repeated(pa.nulls(lengths[0]))
            else:
                columns[name] = self._column(name, variable, whole)
        # The native side reads this as it does in a file that pandas wrote.
        listed = [name for name, variable in variables.items() if variable.dtype.name == "category"]
        about = {"columns": [{"field_name": name, "pandas_type": "categorical"} for name in listed]}
        columns[self.key] = np.repeat(np.arange(count, dtype=np.uint32), length)
        return pa.table(columns, metadata={"pandas": json.dumps(about)})

    def _column(self, name: str, variable: Any, sizes: dict[Hashable, int]) -> Any:
        """A variable as one Arrow array over some dimensions."""
        if not is_numpy(variable):
            # NumPy would lose what only pandas has a type for, such as the order of a categorical.
            import pandas as pd

            table: Any = Pandas(pd.DataFrame({name: variable.to_index_variable().to_index()})).select(
                lambda *_: ([0], [])
            )
            places = _broadcast(variable.dims, np.arange(variable.size), sizes)
            return table.column(0).combine_chunks().take(places.ravel())
        values, calendar = _cf.counted(name, _cf.without_fills(variable))
        if calendar is not None:
            self._calendars[name.lower()] = calendar
            if self._like and (fitted := self._like.calendars.get(name.lower(), calendar)) != calendar:
                raise ValueError(f"`{name}` was fitted in the calendar {fitted}, and the new data has {calendar}")
        return _arrow(name, _broadcast(variable.dims, values, sizes).ravel())

    def _find_cells(self, variables: list[Any]) -> None:
        import xarray as xr

        widest_first = sorted(variables, key=lambda variable: -variable.ndim)
        cells = {
            dim: size for variable in widest_first for dim, size in variable.sizes.items() if dim not in self.along
        }
        coordinates = self.data.coords.to_dataset()
        if self._like is not None:
            if any(self._like.cells.get(dim) != size for dim, size in cells.items()):
                raise ValueError(f"the new data has the cells {cells}, and the fit {self._like.cells}")
            fitted = self._like.coordinates.drop_dims(list(self.along), errors="ignore")
            coordinates = xr.merge([fitted, coordinates], join="exact", compat="override")
            cells = self._like.cells
        self.cells: dict[Hashable, int] = cells
        self.coordinates: Any = coordinates.drop_dims(coordinates.sizes.keys() - {*cells, *self.along})
        self._length = math.prod(self._rows.values())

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
            order = self._orders[keys[1]].cast(leading[1].type) if keys[1] in self._orders else None
            if order is None or pc.count_distinct(order).as_py() < self._length:
                raise ValueError(f"windows on a grid need an order with one value for each {self.along[0]!r}")
            times = pc.index_in(leading[1], order).to_numpy()
        if "row" in table.column_names or len(keys) > 1:
            places, sizes = places * self._length + times, sizes | self._rows
        for name in LABELS:
            if name in columns:
                # A grid may have a dimension of that name, as one of pressure levels has.
                dim = next(iter(unique({name: None}, [*self.coordinates.coords, *sizes, *self.along])))
                codes, labels[dim] = _coded(columns.pop(name))
                places, sizes[dim] = places * len(labels[dim]) + codes, len(labels[dim])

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


class SavedGrid(Source):
    """What a saved model knows of its grid. It predicts for Datasets, and for frames that number the cells."""

    def __init__(self, description: str) -> None:
        super().__init__(None)
        self._description = description

    def for_new(self, data: object) -> Source:
        if not hasattr(data, "coords"):
            return super().for_new(data)
        import xarray as xr

        new, grid = as_dataset(data), json.loads(self._description)
        cells, indexes = {cell["name"]: cell["size"] for cell in grid["cells"]}, {}
        for cell in filter(lambda cell: "labels" in cell, grid["cells"]):
            # Labels that NumPy has no type for are saved only as text, so the new data's own stand for them.
            if cell["name"] not in new.coords or _spelled(new[cell["name"]].values)["labels"] != cell["labels"]:
                indexes[cell["name"]] = np.array(cell["labels"], cell["type"])
        like = Layout(dimensions(grid["along"]), grid["key"], cells, xr.Dataset(coords=indexes), grid["calendars"])
        return Grid(new, like.along, like)


def dimensions(along: Any) -> Along:
    """One dimension or several, as a tuple."""
    return tuple(along) if isinstance(along, list | tuple) else (along,)


def as_dataset(data: Any) -> Any:
    """A Dataset, also of a named DataArray."""
    return data if hasattr(data, "data_vars") else data.to_dataset()


def _spelled(labels: Any) -> dict[str, Any]:
    """An index as text, and the type that turns that text into the index again, if one does."""
    return {"labels": list(map(str, labels)), "type": labels.dtype.str if labels.dtype.kind in "fiuM" else "O"}


def is_numpy(variable: Any) -> bool:
    """Whether it has one of NumPy's types, and not one of pandas'."""
    return isinstance(variable.dtype, np.dtype)


def _broadcast(dims: tuple[Hashable, ...], values: Any, sizes: dict[Hashable, int]) -> Any:
    """A view of an array, whose axes are `dims`, that has all the dimensions of `sizes` in their order."""
    own = values.transpose([dims.index(dim) for dim in sizes if dim in dims])
    return np.broadcast_to(
        own[tuple(slice(None) if dim in dims else np.newaxis for dim in sizes)], tuple(sizes.values())
    )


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
        raise ValueError(f"`{name}` holds neither numbers, text nor times: {error}") from None
