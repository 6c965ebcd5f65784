"""`matrix=`."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import manyfit

RANDOM = np.random.default_rng(1)
SHEET = pd.DataFrame({"sample": [f"s{at}" for at in range(40)], "site": np.arange(40) % 2, "x": RANDOM.normal(size=40)})
COUNTS = RANDOM.integers(0, 100, (5, 40))


def as_columns(values, by=None):
    wide = SHEET.join(pd.DataFrame(np.ma.filled(values.astype(float), np.nan).T).add_prefix("g"))
    return manyfit.fit(wide, "g? ~ x", by).coefficients


LAYOUTS = {
    "int8": lambda a: a.astype(np.int8),
    "f32 by column": lambda a: np.asfortranarray(a, np.float32),
    "reversed": lambda a: a[::-1, ::-1],
    "every other": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "a corner": lambda a: np.tile(a, (1, 9))[:, :40],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "big-endian": lambda a: a.astype(">i4"),
    "long": lambda a: a.astype(np.longdouble),
    "truth": lambda a: a > 50,
    "masked": lambda a: np.ma.masked_greater(a, 90),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS.keys())
@pytest.mark.parametrize("by", [None, "site"])
def test_any_array(layout, by):
    got = manyfit.fit(SHEET, "m ~ x", by, matrix={"m": layout(COUNTS)}).coefficients
    assert_allclose(got[["estimate", "std_error", "n"]], as_columns(layout(COUNTS), by)[["estimate", "std_error", "n"]])


def test_any_frame_or_file(tmp_path):
    indexed = pd.DataFrame(COUNTS, [f"g{at}" for at in range(5)], SHEET["sample"].tolist()).iloc[:, ::-1]
    flat = indexed.reset_index(names="gene")
    indexed.to_parquet(tmp_path / "indexed.parquet")
    flat.iloc[[0, 2, 1, 3, 4]].sort_index().to_parquet(tmp_path / "flat.parquet")
    flat.to_feather(tmp_path / "flat.arrow")
    indexed.to_csv(tmp_path / "indexed.csv.gz")
    frames = [
        indexed,
        flat,
        flat.astype({"s3": "Int64"}),
        pl.from_pandas(flat),
        pl.from_pandas(flat).lazy(),
        pa.table(flat),
    ]
    for matrix in [*frames, *tmp_path.iterdir()]:
        fit = manyfit.fit(SHEET[["x", "sample"]], "m ~ x", matrix={"m": matrix}, id="sample")
        pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).coefficients, as_columns(COUNTS))
    with pytest.warns(UserWarning, match="left out: `s39`"):
        manyfit.fit(SHEET[:39], "m ~ x", matrix={"m": indexed})
    with pytest.raises(ValueError, match="no column for the sample `s39`"):
        manyfit.fit(SHEET, "m ~ x", matrix={"m": indexed.drop(columns="s39")})


def test_an_array_is_read_in_place_and_a_change_is_noticed():
    counts = COUNTS.astype(np.uint8)
    fit = manyfit.fit(SHEET, "m ~ x", matrix={"m": counts})
    counts[3, 7] += 1
    with pytest.raises(ValueError, match="has changed"):
        _ = fit.rows


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        ({"m": COUNTS.T}, "40 rows"),
        ({"m": COUNTS[0]}, "shape"),
        ({"m": COUNTS * 1j}, "real"),
        ({"m": COUNTS[:0]}, "no variables"),
    ],
)
def test_a_bad_array_is_refused(matrix, cause):
    with pytest.raises(ValueError, match=cause):
        manyfit.fit(SHEET, "m ~ x", matrix=matrix)
