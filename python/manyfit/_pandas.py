"""pandas frames, to Arrow and back."""

import json
from collections import defaultdict
from typing import Any

import numpy as np

from manyfit import _native
from manyfit._frames import BARE_INDEX, HEAD_COLUMNS, HEAD_ROWS, Choose, Source, unique

# Up to so many rows, copying a column takes less time than asking pandas for it.
_SHORT = 4096


class Pandas(Source):
    """Named levels of the index are columns that `.` does not take. Results by row carry the index."""

    # Whether an index without a name is a column too, since it may name the samples of a matrix.
    _offers_index = False

    def head(self) -> Any:
        import pyarrow as pa

        self._offers_index, frame = True, self.data.iloc[:HEAD_ROWS]
        levels = self._levels([str(name) for name in frame.columns.tolist()])
        columns = [(str(name), values) for name, values in frame.iloc[:, :HEAD_COLUMNS].items()]
        columns += [(name, frame.index.get_level_values(at)) for at, name in levels.items()]
        self._spelled: dict[str, tuple[Any, Any]] = {}
        arrays = []
        for name, values in columns:
            try:
                arrays.append(self._to_arrow(name, values))
            except ValueError:
                # It is refused later if the fit uses it.
                arrays.append(pa.nulls(len(frame)))
        about = json.dumps({"index_columns": list(levels.values())})
        return pa.table(arrays, names=[name for name, _ in columns], metadata={"pandas": about})

    def _levels(self, columns: list[str]) -> dict[int, str]:
        """The names of the levels of the index that count as columns, by their place."""
        given = self.data.index.names
        if self._offers_index and list(given) == [None]:
            given = [BARE_INDEX]
        return {at: str(name) for at, name in enumerate(given) if name is not None and str(name) not in columns}

    def select(self, choose: Choose) -> object:
        import pandas as pd
        import pyarrow as pa

        # `augment` needs the rows as they are now.
        frame = self.data = self.data.copy(deep=False)
        width = frame.shape[1]
        names = [str(name) for name in frame.columns.tolist()]
        named = self._levels(names)
        levels, names = list(named), [*names, *named.values()]
        used, unread = choose(names, len(levels))
        dtypes = frame.dtypes.tolist()
        arrays = _short_columns(frame, [at for at in used if at < width], dtypes) if len(frame) <= _SHORT else {}

        arrays |= {at: pa.nulls(len(frame)) for at in unread}
        self._index = frame.index
        # By name: the text of labels that Arrow has no type for, and the labels.
        self._spelled = {}
        # Holding the series makes pandas copy before it next writes to their memory.
        self._held = []
        categoricals = []
        for at in used:
            name = names[at]
            if at in arrays:
                self.types[name.strip()] = dtypes[at] if at < width else None
                continue
            values = frame.iloc[:, at] if at < width else frame.index.get_level_values(levels[at - width])
            self._held.append(values)
            self.types[name.strip()], arrays[at] = values.dtype, self._to_arrow(name, values)
            if isinstance(values.dtype, pd.CategoricalDtype):
                categoricals.append({"field_name": name, "pandas_type": "categorical"})
        # The native side reads this as it does in a file that pandas wrote.
        about = {"index_columns": [names[at] for at in used if at >= width], "columns": categoricals}
        columns = [arrays[at] for at in used]
        return pa.table(columns, names=[names[at] for at in used], metadata={"pandas": json.dumps(about)})

    def _to_arrow(self, name: str, values: Any) -> Any:
        import pandas as pd
        import pyarrow as pa

        if isinstance(values.dtype, pd.SparseDtype):
            values = pd.Series(values.array.to_dense())
        if _is_plain(values.dtype):
            # NaN is missing to the solver as it is, so floats need no search for it.
            return pa.array(values.to_numpy())
        categorical = isinstance(values.dtype, pd.CategoricalDtype)
        if isinstance(
            values.dtype.categories.dtype if categorical else values.dtype, pd.PeriodDtype | pd.IntervalDtype
        ):
            if categorical:
                codes, labels = values.array.codes, pd.Categorical(values.dtype.categories, dtype=values.dtype)
            else:
                codes, labels = values.array.factorize()
                order = labels.argsort()
                codes, labels = np.append(np.argsort(order), -1)[codes], labels.take(order)
            text = pd.Index([str(label) for label in labels], dtype=object)
            self._spelled[name.strip()] = text, labels
            keys, ordered = pa.array(codes, mask=codes < 0), not categorical or values.dtype.ordered
            return pa.DictionaryArray.from_arrays(keys, pa.array(text, pa.string()), ordered=ordered)
        try:
            return pa.array(values)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise ValueError(f"column `{name}` does not hold values of one flat type: {error}") from None

    def restore(self, stream: _native.Stream, by_row: bool) -> Any:
        import pandas as pd
        import pyarrow as pa

        table, keys = pa.table(stream), stream.keys()
        columns = {}
        for at, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
            key = keys[at] if at < len(keys) else ""
            if key in self._spelled:
                text, labels = self._spelled[key]
                columns[name] = labels.take(text.get_indexer(column.to_numpy()), allow_fill=True)
            else:
                columns[name] = _from_arrow(column, self.types[key] if at < len(keys) else None)
        frame = pd.DataFrame(columns, copy=False)
        if by_row:
            one_each = len(frame) == len(self._index)
            frame.index = self._index if one_each else self._index.take(frame["row"].to_numpy() - 1)
        return frame

    def without_rows(self) -> Source:
        bare = super().without_rows()
        vars(bare).update(_index=None, _held=[])
        return bare

    def beside(self, columns: dict[str, Any]) -> Any:
        import pandas as pd

        more = pd.DataFrame(unique(columns, self.data.columns), index=self.data.index, copy=False)
        return pd.concat([self.data, more], axis=1)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu"


def _short_columns(frame: Any, used: list[int], dtypes: list[Any]) -> dict[int, Any]:
    """The plain numbers among the `used` columns, if they are many, from one copy for each type."""
    import pyarrow as pa

    by_type = defaultdict(list)
    for at in used:
        by_type[dtypes[at]].append(at)
    arrays: dict[int, Any] = {}
    rows = len(frame)
    for dtype, columns in by_type.items():
        if _is_plain(dtype) and len(columns) > 16:
            whole = pa.array(frame.iloc[:, columns].to_numpy().T.ravel())
            arrays |= {at: whole.slice(place * rows, rows) for place, at in enumerate(columns)}
    return arrays


def _from_arrow(column: Any, dtype: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    # pandas 3 keeps text in Arrow arrays, and earlier versions as objects.
    if dtype is None and column.type == pa.string():
        dtype = pd.api.types.pandas_dtype("str")
    if hasattr(dtype, "__from_arrow__"):
        return dtype.__from_arrow__(column)
    if dtype is None:
        values = column.to_numpy()
        return values if values.flags.writeable else values.copy()
    if column.type == pa.string() and dtype.name != "category":
        return pd.Series(column.to_numpy(), dtype=object)
    return column.to_pandas(integer_object_nulls=True).astype(dtype)
