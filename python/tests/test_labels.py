"""One table gives one result, whatever holds it, with every type of label in every role."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest
from numpy.testing import assert_allclose

import manyfit

COUNT, GROUPS = 12, 1500
STEPS = range(COUNT)
DOSES = ["none", "trace", "low", "mid", "high", "over", "g", "f", "e", "d", "c", "b"]

# Each in the order in which it is listed, and with the order of its time if it has one.
LABELS = {
    "text": (sorted(["25.1", "25.10", "007", "7", "A", "b", "Zürich", "Bern", "a b", "x=1", "é", "1e3"]), None),
    "integers": ([step**2 - 9 for step in STEPS], STEPS),
    "long integers": ([1_700_000_000_000_000_000 + step for step in STEPS], STEPS),
    "floats": ([step * 2.5 - 5 for step in STEPS], STEPS),
    "decimals": ([Decimal(10**19 + step) / 100 for step in range(1, 2 * COUNT, 2)], STEPS),
    "dates": ([datetime.date(2023, 11, 13) + datetime.timedelta(9 * step) for step in STEPS], STEPS),
    "times": (pd.date_range("2024-03-30 09:00", periods=COUNT, freq="7h"), STEPS),
    "nanoseconds": (pd.to_datetime([1_700_000_000_000_000_001 + 50 * step for step in STEPS]), STEPS),
    "months": (pd.period_range("2023-08", periods=COUNT, freq="M"), STEPS),
    "weeks": (pd.period_range("2023-11-20", periods=COUNT, freq="W-WED"), STEPS),
    "quarters": (pd.period_range("2023Q2", periods=COUNT, freq="Q"), STEPS),
    "named months": (
        sorted(f"{month:%b-%Y}" for month in pd.date_range("2023-01", periods=COUNT, freq="MS")),
        [3, 7, 11, 1, 0, 6, 5, 2, 4, 10, 9, 8],
    ),
    "ordered": (pd.Categorical(DOSES, DOSES, ordered=True), STEPS),
    "truth values": ([False, True], None),
}

ROLES = {
    "key": ("y ~ x", dict(by="label"), "coefficients"),
    "level": ("y ~ x + C(label)", dict(by="h"), "coefficients"),
    "cluster": ("y ~ x", dict(by="h", cluster="label"), "coefficients"),
    "order": ("y ~ x", dict(by="g", order="label", se="newey-west", lags=2), "coefficients"),
    "lagged key": ("y ~ x", dict(by="label", lags=2), "average"),
}


def holders(frame, folder):
    """The frame in every format. Text files and folders' names cannot declare an order."""
    frame.to_parquet(folder / "t.parquet")
    frame.to_feather(folder / "t.arrow")
    spelled = frame.assign(label=frame.label.astype(str))
    held = {"parquet": folder / "t.parquet", "arrow": folder / "t.arrow", "pandas": frame}
    held["pyarrow"] = pa.Table.from_pandas(frame)
    if isinstance(frame.label.dtype, pd.CategoricalDtype):
        held["polars"] = pl.from_pandas(spelled).cast({"label": pl.Enum(DOSES)})
        held["polars"].write_parquet(folder / "enum.parquet")
        return held | {"enum": folder / "enum.parquet"}
    held["polars"] = pl.from_pandas(spelled if isinstance(frame.label.dtype, pd.PeriodDtype) else frame)
    frame.to_csv(folder / "t.csv", index=False)
    spelled.to_parquet(folder / "hive", partition_cols=["label"])
    return held | {"csv": folder / "t.csv", "folder": folder / "hive"}


def column(table, name):
    return np.asarray(table[name].to_numpy(), dtype=float)


@pytest.mark.filterwarnings("ignore:.*kept apart")
@pytest.mark.parametrize("kind", LABELS)
def test_every_holder_gives_the_result_of_plain_codes(kind, tmp_path):
    labels, times = LABELS[kind]
    random = np.random.default_rng(len(kind))
    group, step = np.divmod(random.permutation(COUNT * GROUPS), COUNT)
    code, x = step % len(labels), random.normal(size=len(step))
    plain = pd.DataFrame({"g": group, "h": group % 25, "x": x, "y": x * np.sin(code) + random.normal(size=len(x))})
    held = holders(plain.assign(label=pd.Series(labels).take(code).array), tmp_path)
    for role, (formula, options, name) in ROLES.items():
        in_time = "lags" in options
        if in_time and times is None:
            for data in held.values():
                with pytest.raises(ValueError, match="no order in time"):
                    getattr(manyfit.fit(data, formula, **options), name)
            continue
        coded = manyfit.fit(plain.assign(label=np.array(times)[code] if in_time else code), formula, **options)
        wanted, terms = getattr(coded, name), set()
        for index, (holder, data) in enumerate(held.items()):
            for memory in [None, "1MB"]:
                fit, case = manyfit.fit(data, formula, memory=memory, **options), f"{role} in {holder} under {memory}"
                found = getattr(fit, name)
                for figure in ["estimate", "std_error", "n"]:
                    assert_allclose(column(found, figure), wanted[figure], rtol=1e-9, atol=1e-12, err_msg=case)
                terms.add(tuple(str(term).lower() for term in found["term"].to_numpy()))
                if role in ("key", "level"):
                    # New data comes in another format than the fit's. A folder has its rows in another order.
                    new = list(held.values())[(index + 1 + bool(memory)) % len(held)]
                    fitted = np.sort(column(fit.predict(new), "fitted"))
                    assert_allclose(fitted, np.sort(coded.rows.fitted), rtol=1e-9, atol=1e-12, err_msg=case)
        assert len(terms) == 1, {names[2] for names in terms}


@pytest.mark.parametrize("frequency", ["Y", "Q-MAR", "2M", "W-MON", "W-SAT", "D", "h", "min", "s", "ms", "ns"])
def test_stored_periods_print_as_pandas_prints_them(frequency, tmp_path):
    periods = pd.PeriodIndex.from_ordinals([-123, -1, 0, 5, 648], freq=frequency)
    pd.DataFrame({"p": periods, "y": range(5)}).to_parquet(tmp_path / "t.parquet")
    printed = [str(period) for period in periods]
    assert manyfit.fit(tmp_path / "t.parquet", "y ~ 1", by="p").wide["p"].to_pylist() == printed


def test_bins_keep_their_order_and_spelling(frame, tmp_path):
    binned = frame.assign(bin=pd.cut(frame.z, [0, 0.5, 2, 10, 100]))
    binned.to_feather(tmp_path / "t.arrow")
    wanted = [f"bin[{label} vs (0.0, 0.5]]" for label in binned.bin.cat.remove_unused_categories().cat.categories[1:]]
    assert list(manyfit.fit(binned, "y ~ bin").coefficients.term)[1:] == wanted
    assert manyfit.fit(tmp_path / "t.arrow", "y ~ bin").coefficients["term"].to_pylist()[1:] == wanted


def test_an_unordered_categorical_is_listed_as_declared_but_lagged_in_time(frame):
    months = pd.Timestamp("2023-01") + pd.to_timedelta(31 * frame.t, "D")
    named = frame.assign(t=months.dt.strftime("%b-%Y").astype("category"))
    fit, wanted = (manyfit.fit(data, "y ~ x", by="t", lags=3) for data in (named, frame))
    assert list(fit.wide.t) == list(named.t.cat.categories)
    assert_allclose(fit.average.std_error, wanted.average.std_error)


def test_rare_column_types_serve_in_every_role(frame):
    frame = frame.sort_values("firm", ignore_index=True)
    table, polars = pa.Table.from_pandas(frame), pl.from_pandas(frame)
    rare = [
        frame.assign(firm=pd.arrays.SparseArray(frame.firm)),
        table.set_column(table.column_names.index("firm"), "firm", pa.compute.run_end_encode(table["firm"])),
        polars.cast({"firm": pl.Int128}),
    ]
    roles = [("y ~ x", dict(by="firm")), ("y ~ C(firm)", {}), ("y ~ firm", {}), ("y ~ x", dict(cluster="firm"))]
    for formula, options in roles:
        wanted = manyfit.fit(frame, formula, **options).coefficients
        for data in rare:
            assert_allclose(column(manyfit.fit(data, formula, **options).coefficients, "std_error"), wanted.std_error)
    for data in (frame.assign(no=None), table.append_column("no", pa.nulls(200)), polars.with_columns(no=None)):
        assert column(manyfit.fit(data, "y ~ x", by="no").wide, "n").tolist() == [188]
        for formula, options in [("y ~ no", {}), ("y ~ C(no)", {}), ("y ~ x", dict(cluster="no"))]:
            assert manyfit.fit(data, formula, **options).summary.statuses == {"too_few_rows": 1}


def test_twins_are_a_warning(frame):
    with pytest.warns(UserWarning, match="`A` and `a`"):
        fit = manyfit.fit(frame.replace({"g": {"b": "A"}}), "y ~ x", by="g")
    assert len(fit.summary.notes) == 1 and len(fit.wide) == 5
