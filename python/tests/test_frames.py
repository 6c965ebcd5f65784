"""Each kind of frame in, and the same kind out."""

import json
import re
import subprocess
import sys
from datetime import timedelta

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import manyfit


def test_every_kind_gives_the_same_numbers_in_its_own_kind(frame, tmp_path):
    wanted = manyfit.fit(frame, "y ~ x + s", by="g").coefficients
    frame.to_parquet(tmp_path / "data.parquet")
    table = pa.Table.from_pandas(frame)
    kinds = [
        (pl.from_pandas(frame), pl.DataFrame),
        (pl.from_pandas(frame).lazy(), pl.DataFrame),
        (table, pa.Table),
        (table.to_batches()[0], pa.Table),
        (table.to_reader(7), pa.Table),
        (duckdb.sql("SELECT * FROM frame"), pa.Table),
        (tmp_path / "data.parquet", pa.Table),
        (str(tmp_path / "data.parquet"), pa.Table),
    ]
    assert isinstance(wanted, pd.DataFrame)
    for data, kind in kinds:
        found = manyfit.fit(data, "y ~ x + s", by=["g"]).coefficients
        assert isinstance(found, kind)
        pd.testing.assert_frame_equal(found.to_pandas(), wanted)


PANDAS_KEYS = [
    pd.Categorical(["b", "a", None], categories=["z", "b", "a"], ordered=True),
    pd.Categorical([7, 3, 5]),
    pd.array([2**60 + 1, 2**60, None], dtype="Int64"),
    pd.array([True, False, None], dtype="boolean"),
    pd.array(["b", "a", None], dtype="string[python]"),
    pd.array([3, 1, 2], dtype="int16[pyarrow]"),
    pd.Series(["b", "a", None], dtype=object),
    pd.Series([3, 1, 2], dtype="uint8"),
    pd.Series([0.5, -1, np.nan], dtype="float32"),
    pd.to_datetime(["2024-03-01", "2024-01-01", None]).tz_localize("Europe/Zurich"),
    pd.period_range("2024-01", periods=3, freq="M")[::-1],
]


@pytest.mark.parametrize("keys", PANDAS_KEYS, ids=lambda keys: str(keys.dtype))
def test_pandas_keys_keep_their_type(keys):
    frame = pd.DataFrame({"k": keys, "y": [0.0, 1.0, 2.0]})
    wide = manyfit.fit(frame, "y ~ 1", by="k").wide.sort_values("Intercept", ignore_index=True)
    pd.testing.assert_series_equal(wide.k, frame.k)


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["9", "2", "1"]), pl.Int8, pl.String, pl.Decimal(5, 1)])
def test_polars_and_pyarrow_keys_keep_their_type(dtype):
    frame = pl.DataFrame({"k": pl.Series(["1", "2", None]).cast(dtype), "y": [0.0, 1.0, 2.0]})
    assert manyfit.fit(frame, "y ~ 1", by="k").wide["k"].equals(frame["k"], check_dtypes=True)
    keys = manyfit.fit(frame.to_arrow(), "y ~ 1", by="k").wide["k"]
    assert (keys.type, keys.to_pylist()) == (frame.to_arrow()["k"].type, frame["k"].to_list())


def test_an_index_nullable_values_and_categorical_terms(frame):
    wanted = manyfit.fit(frame[["g", "x", "firm", "y"]], "y ~ x + C(firm)", by="g").wide
    other = frame[["g", "t", "x", "firm", "y"]].astype({"y": "Float64", "firm": "category"}).set_index(["g", "t"])
    found = manyfit.fit(other, "y ~ .", by="g").wide
    assert_allclose(found.iloc[:, 2:-1], wanted.iloc[:, 2:-1])


def test_neither_side_changes_the_other_s_data(frame):
    frame["unused"] = [object()] * len(frame)
    before = frame.copy()
    fit, wanted = manyfit.fit(frame, "y ~ x"), manyfit.fit(before, "y ~ x").rows
    pd.testing.assert_frame_equal(frame, before)
    frame.loc[:, "x"] = 0.0
    pd.testing.assert_frame_equal(fit.rows, wanted)
    fit.coefficients.loc[0, "estimate"] = 0.0


def test_every_option_of_the_command_line_is_an_argument():
    usage = subprocess.run([sys.executable, "-m", "manyfit", "fit", "-h"], capture_output=True, text=True).stdout
    flags = {flag.replace("-", "_") for flag in re.findall(r"^ +(?:-\w, )?--([\w-]+)", usage, re.MULTILINE)}
    methods = {"table", "predict", "report", "output", "format", "quiet", "help"}
    assert flags - methods == {"by", *manyfit.Options.__annotations__} - {"partial"}


def test_options_take_python_s_types(frame):
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.t, "D")
    by_time = manyfit.fit(frame, "y ~ x", "g", order="day", window=timedelta(days=9), min_rows=np.int64(9), threads=1)
    by_rows = manyfit.fit(frame, "y ~ x", "g", order="day", window=9, memory="1GB", check=True)
    pd.testing.assert_frame_equal(by_time.wide, by_rows.wide)
    assert by_rows.summary.fits == 200 and by_rows.summary.worst_difference < 1e-9
    tests = manyfit.fit(frame, "y ~ x + z", "g", permutations=99, test="x", seed=3).coefficients
    assert list(tests.dropna().term) == ["x"] * 5
    assert manyfit.fit(frame, "y ~ x", "g", lags=1).average.n.tolist() == [5, 5]


def test_errors_are_exceptions_with_the_command_s_messages(frame):
    calls = [
        (ValueError, "the nearest is `firm`", lambda: manyfit.fit(frame, "y ~ frim")),
        (ValueError, "--window needs --order", lambda: manyfit.fit(frame, "y ~ x", window=5)),
        (ValueError, "se: unknown variant `hc9`", lambda: manyfit.fit(frame, "y ~ x", se="hc9")),
        (ValueError, "absent.csv", lambda: manyfit.fit("absent.csv", "y ~ x")),
        (ValueError, "column `s`", lambda: manyfit.fit(frame.assign(s=["a", 1.5] * 100), "y ~ s")),
        (ValueError, "no column `x`", lambda: manyfit.fit(frame, "y ~ x", "g").predict(frame[["g"]])),
        (TypeError, "unexpected option 'rigde'", lambda: manyfit.fit(frame, "y ~ x", rigde=1)),
        (TypeError, "not list", lambda: manyfit.fit([1, 2], "y ~ x")),
        (RuntimeError, "no usable GPU", lambda: manyfit.fit(frame, "y ~ x", device="gpu", adapter="none such")),
    ]
    for kind, message, call in calls:
        with pytest.raises(kind, match=re.escape(message)):
            call()


def test_the_views_show_keys_as_text(frame):
    fit = manyfit.fit(frame.assign(g="<script>" + frame.g), "y ~ x", "g")
    assert "5 fits (5 ok); 12 rows dropped" in repr(fit) and "<script>a  y       Intercept" in repr(fit)
    assert "&lt;script&gt;a" in fit._repr_html_() and "<script" not in fit._repr_html_()


def test_pandas_polars_and_spark_are_optional():
    code = "import sys, json, manyfit; manyfit.lstsq([[1.0]], [1.0]); print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert not {"pandas", "polars", "pyspark"} & set(loaded)
