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
    pd.PeriodIndex(["2024Q3", None, "2024Q1"], freq="Q"),
    pd.cut([3, 1, np.nan], [0, 2, 4]),
    pd.IntervalIndex.from_tuples([(10, 11), (2, 3), (0, 1)]),
]


@pytest.mark.parametrize("keys", PANDAS_KEYS, ids=lambda keys: str(keys.dtype))
def test_pandas_keys_keep_their_type(keys):
    frame = pd.DataFrame({"k": keys, "y": [0.0, 1.0, 2.0]})
    wide = manyfit.fit(frame, "y ~ 1", by="k").wide.sort_values("Intercept", ignore_index=True)
    pd.testing.assert_series_equal(wide.k, frame.k)


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["9", "1", "2"]), pl.Int8, pl.String, pl.Decimal(5, 1)])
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


def test_an_index_is_used_only_by_name(frame, tmp_path):
    indexed = frame.set_index(["t", "firm"])[["x", "y"]]
    indexed.to_parquet(tmp_path / "t.parquet")
    for data in (indexed, pa.Table.from_pandas(indexed), tmp_path / "t.parquet"):
        assert np.array(manyfit.fit(data, "y ~ .", cluster="firm", threads=1).coefficients["term"]).tolist() == [
            "Intercept",
            "x",
        ]
        assert np.array(manyfit.fit(data, "y ~ . + t").coefficients["term"]).tolist() == ["Intercept", "x", "t"]


def test_a_column_that_the_formula_takes_away_may_hold_anything(frame):
    few = frame[["x", "y", "t"]]
    for data in (few.assign(t=[1, "a"] * 100), few.set_index("t"), pl.from_pandas(few), pa.Table.from_pandas(few)):
        fit = manyfit.fit(data, "y ~ . - t")
        assert len(fit.coefficients) == 2 and len(fit.predict(data)) == 200


def test_results_by_row_carry_the_index(frame):
    kept = frame[frame.x > 0].set_index("firm", append=True)
    for options in [{}, dict(order="t", window=5), dict(memory="1MB")]:
        assert manyfit.fit(kept, "y ~ x", by="g", **options).rows.index.equals(kept.index)
    fit = manyfit.fit(kept, "y + z ~ x", by="g")
    assert_allclose(fit.rows.query("target == 'z'").eval("fitted + residual").sub(kept.z), 0, atol=1e-12)
    assert fit.predict(kept.tail(3)).index.equals(kept.tail(3).index.repeat(2))


def test_many_short_columns_give_what_each_gives_alone():
    wide = pd.DataFrame(np.random.default_rng(1).normal(size=(30, 80))).add_prefix("y").assign(x=np.arange(30))
    wide = wide.astype({f"y{at}": "float32" for at in range(0, 80, 2)})
    assert_allclose(manyfit.fit(wide, "y* ~ x").wide.x, np.polyfit(wide.x, wide.iloc[:, :80].to_numpy(float), 1)[0])


@pytest.mark.parametrize("options", [{}, dict(order="t", window=50), dict(memory="1MB")], ids=str)
@pytest.mark.parametrize("changed", ["g", "t", "x", "y"])
def test_changing_a_borrowed_array_gives_the_first_answer_or_an_error(options, changed):
    random = np.random.default_rng(1)
    arrays = dict(g=np.arange(30_000) // 300, t=np.arange(30_000), x=np.float32(random.normal(size=30_000)))
    arrays["y"] = random.normal(size=30_000)
    copies = pa.table({name: array.copy() for name, array in arrays.items()})
    fit, wanted = (manyfit.fit(table, "y ~ x", "g", **options) for table in (pa.table(arrays), copies))
    arrays[changed][[20_000, 20_500]] = arrays[changed][[20_500, 20_000]]
    tables = [lambda fit: fit.wide, lambda fit: fit.rows, lambda fit: fit.report()]
    for make in tables + [lambda fit: fit.predict(copies.slice(20_000, 1))] * ("window" not in options):
        try:
            assert make(fit) == make(wanted)
        except ValueError as error:
            assert "changed" in str(error) and changed in "xy"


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
    methods = {"table", "predict", "save", "report", "output", "format", "quiet", "help"}
    assert flags - methods == {"by", *manyfit.Options.__annotations__}


def test_options_take_python_s_types(frame):
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.t, "D")
    by_time = manyfit.fit(frame, "y ~ x", "g", order="day", window=timedelta(days=9), min_rows=np.int64(9), threads=1)
    by_rows = manyfit.fit(frame, "y ~ x", "g", order="day", window=9, memory="1GB", check=True)
    pd.testing.assert_frame_equal(by_time.wide, by_rows.wide)
    assert by_rows.summary.fits == 200 and by_rows.summary.worst_difference < 1e-9
    tests = manyfit.fit(frame, "y ~ x + z", "g", permutations=99, test="x", seed=3).coefficients
    assert list(tests.dropna().term) == ["x"] * 5
    assert manyfit.fit(frame, "y ~ x", "t", lags=1).average.n.tolist() == [40, 40]


def test_errors_are_exceptions_with_the_command_s_messages(frame):
    calls = [
        (ValueError, "the nearest is `firm`", lambda: manyfit.fit(frame, "y ~ frim")),
        (ValueError, "`window` needs `order`", lambda: manyfit.fit(frame, "y ~ x", window=5)),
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
