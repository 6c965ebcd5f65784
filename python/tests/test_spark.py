"""On a real cluster of two executors, Spark gives the local answer."""

import os
import sys

import pandas as pd
import pytest
from pyspark.sql import SparkSession

import manyfit


@pytest.fixture(scope="module")
def spark():
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    builder = SparkSession.builder.master("local-cluster[2,1,1024]").config("spark.ui.enabled", "false")
    session = builder.config("spark.executor.memory", "512m").config("spark.sql.shuffle.partitions", "3").getOrCreate()
    yield session
    session.stop()


def assert_same(found, wanted, keys):
    found, wanted = (table.sort_values(keys, ignore_index=True) for table in (found.toPandas(), wanted))
    pd.testing.assert_frame_equal(found, wanted[found.columns], check_dtype=False, rtol=1e-9)
    assert set(found.columns) == set(wanted.columns)


def test_every_table(spark, frame):
    # Only one group has the level `rare`, so most partitions lack its column.
    frame.loc[(frame.g == "a") & (frame.s == "r"), "s"] = "rare"
    months = dict(a="Jan-2024", b="Feb-2024", c="Mar-2024", d="Apr-2024", e="May-2024")
    frame = frame.replace({"g": months}).rename(columns={"g": "the.key"})
    arguments = dict(formula="y ~ x + s", by="the.key", weights="w", lags=1)
    rows = spark.createDataFrame(frame)
    ours, local = manyfit.spark.fit(rows, partitions=4, **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.coefficients, local.coefficients, ["the.key", "term"])
    assert_same(ours.models, local.models, ["the.key"])
    assert_same(ours.wide, local.wide, ["the.key"])
    assert_same(ours.average, local.average, ["term"])
    assert_same(ours.rows, frame.join(local.rows[["target", "fitted", "residual", "status"]]), ["the.key", "t"])
    assert "MapInArrow" in ours.coefficients._jdf.queryExecution().toString()


def test_a_curve(spark, frame):
    frame = frame.assign(y=9 * 0.9**frame.t + frame.x / 10, first=8.0)
    arguments = dict(formula="y ~ a * exp(-k * t)", by="g", parameters=["a", "k"], start={"a": "first"}, pool=True)
    ours, local = manyfit.spark.fit(spark.createDataFrame(frame), **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.coefficients, local.coefficients, ["g", "term"])
    assert_same(ours.test("log(2) / k"), local.test("log(2) / k"), ["g"])


def test_all_partitions_agree_on_a_binomial_success(spark, frame):
    # Most partitions see only the success.
    frame["won"] = ((frame.g != "a") | (frame.t % 3 == 0)).map({True: "yes", False: "no"})
    arguments, rows = dict(formula="won ~ x", by="g", family="binomial", firth=True), spark.createDataFrame(frame)
    ours, local = manyfit.spark.fit(rows, partitions=5, **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.coefficients, local.coefficients, ["g", "term"])
    assert_same(ours.scores(rows), local.scores(frame), ["g"])
    with pytest.raises(ValueError, match="two levels"):
        manyfit.spark.fit(rows, "s ~ x", "g", family="binomial")


def test_all_partitions_agree_on_the_baseline(spark, frame, tmp_path):
    # Only one group has the first level of each category.
    frame = frame.assign(k=(frame.t % 3 + 9).where(frame.g == "a", frame.t % 2 + 10))
    frame.loc[(frame.g != "a") & (frame.s == "p"), "s"] = "q"
    arguments, hypotheses = dict(formula="y ~ s + i(k)", by="g"), ["s[r]", "k[11]", "s[r] - s[q]"]
    ours = manyfit.spark.fit(spark.createDataFrame(frame), partitions=5, **arguments)
    local = manyfit.fit(frame, **arguments)
    wanted = local.test(hypotheses)
    assert list(wanted.status) == ["ok"] * 3 + ["not_estimable", "not_estimable", "ok"] * 4
    assert_same(ours.test(hypotheses), wanted, ["g", "hypothesis"])
    assert_same(ours.coefficients, local.coefficients, ["g", "term"])
    ours.save(tmp_path / "model")
    saved = manyfit.load(tmp_path / "model").test(hypotheses).to_pandas()
    pd.testing.assert_frame_equal(saved, wanted, check_dtype=False, rtol=1e-9)


def test_windows_and_early_errors(spark, frame):
    arguments = dict(formula="y ~ x", by="g", order="t", window=10, min_rows=5)
    rows = spark.createDataFrame(frame)
    assert_same(manyfit.spark.fit(rows, **arguments).wide, manyfit.fit(frame, **arguments).wide, ["g", "t"])
    with pytest.raises(ValueError, match="nearest is `firm`"):
        manyfit.spark.fit(rows, "y ~ frim", by="g")


def test_times_of_both_kinds_keep_their_type_and_value(spark, frame):
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    for kind in ("timestamp", "timestamp_ntz"):
        rows = spark.createDataFrame(frame).selectExpr(
            "g", "x", "y", f"cast(timestamp_seconds(t * 3600) as {kind}) as t"
        )
        windows = manyfit.spark.fit(rows, "y ~ x", by="g", order="t", window="5h")
        assert windows.wide.select("g", "t").exceptAll(rows.select("g", "t")).isEmpty() and windows.wide.count() == 200
        assert dict(manyfit.spark.fit(rows, "y ~ x", by="t").rows.dtypes)["t"] == kind


def test_a_level_must_be_in_some_partition(spark, frame):
    frame.loc[(frame.g == "a") & (frame.s == "r"), "s"] = "rare"
    rows = spark.createDataFrame(frame)
    assert (
        manyfit.spark.fit(rows, 'y ~ C(s, ref="rare")', by="g").coefficients.where("term like '%vs rare]'").count() == 2
    )
    for formula, options in [('y ~ C(s, ref="typo")', {}), ("y ~ s", dict(permutations=9, test="s[typo vs p]"))]:
        with pytest.raises(ValueError, match="no level `typo`"):
            manyfit.spark.fit(rows, formula, by="g", **options)


@pytest.mark.filterwarnings("ignore:.*kept apart")
def test_labels_are_as_typed_under_any_collation_and_encoding(spark, frame):
    frame = frame.replace({"g": {"b": "A", "c": "\u00e7", "d": "c\u0327"}, "s": {"q": "P"}})
    rows = spark.createDataFrame(frame).selectExpr(
        "collate(g, 'UTF8_LCASE') as g", "collate(s, 'UTF8_LCASE') as s", "y"
    )
    ours, local = manyfit.spark.fit(rows, "y ~ s", by="g"), manyfit.fit(frame, "y ~ s", by="g")
    assert_same(ours.wide, local.wide, ["g"])
    assert ours.wide.where("g = 'a'").count() == 1 and len(local.wide) == 4


@pytest.mark.parametrize("partitions", [2, 5])
def test_the_encodings_of_a_key_are_one_group_in_any_partitions(spark, partitions):
    # With so many keys, some would be split at any number of partitions unless all are hashed alike.
    encodings = [("\u00e9", "e\u0301"), ("\u1ec7", "e\u0302\u0323"), ("\ud55c", "\u1112\u1161\u11ab"), ("K", "\u212a")]
    keys = [(f"{first}{key}", f"{second}{key}") for first, second in encodings for key in range(10)]
    old = spark.createDataFrame(
        [(pair[x % 2], x, float(x), float(x * x)) for pair in keys for x in range(6)],
        "g string, t int, x double, y double",
    )
    ours = manyfit.spark.fit(old, "y ~ lag(x)", by="g", order="t", partitions=partitions)
    assert [row.n for row in ours.wide.collect()] == [5] * 40
    local = manyfit.fit(old.toPandas(), "y ~ lag(x)", by="g", order="t")
    spark.conf.set("spark.sql.adaptive.enabled", "false")
    for predicted in (ours.predict(old), manyfit.spark.predict(local, old)):
        assert predicted.where("status = 'ok'").count() == 5 * 40
    spark.conf.unset("spark.sql.adaptive.enabled")


def test_the_encodings_of_a_level_name_one_term_in_all_partitions(spark, frame):
    frame.loc[frame.s == "q", "s"] = frame.g.map(lambda key: "q\u00e9" if key < "c" else "qe\u0301")
    ours, local = (
        manyfit.spark.fit(spark.createDataFrame(frame), "y ~ s", "g", partitions=5),
        manyfit.fit(frame, "y ~ s", "g"),
    )
    assert_same(ours.average, local.average, ["term"])


def test_all_partitions_read_the_digits_of_an_order_alike(spark, frame):
    frame["month"] = 202001 + frame.t // 12 * 100 + frame.t % 12
    # One value that is no month makes plain numbers of all.
    plain = frame.assign(month=frame.month.mask((frame.g == "a") & (frame.t == 39), 202399))
    arguments = dict(formula="x ~ lag(z)", by="g", order="month")
    for data, pairs in [(frame, 39), (plain, 36)]:
        rows = spark.createDataFrame(data)
        ours = manyfit.spark.fit(rows, partitions=5, **arguments)
        assert [row.n for row in ours.wide.where("g != 'a'").collect()] == [pairs] * 4
    with pytest.raises(ValueError, match="`z`: it held numbers"):
        ours.predict(rows.selectExpr("g", "month", "timestamp_seconds(z) as z"))


@pytest.mark.parametrize("options", [{}, {"max_p": 0.2}, {"max_p": 0.2, "adjust": "bh"}])
def test_a_scan_is_spread_by_group(spark, frame, options):
    arguments = dict(formula="y + z ~ each(x + w + t) * s", by="g", **options)
    ours = manyfit.spark.fit(spark.createDataFrame(frame), partitions=3, **arguments)
    assert_same(ours.coefficients, manyfit.fit(frame, **arguments).coefficients, ["g", "target", "term"])


def test_lags_curves_and_matrices(spark, frame):
    frame = frame.assign(flag=frame.w > frame.w.median(), sample=[f"s{at}" for at in range(len(frame))])
    rows = spark.createDataFrame(frame)
    formula = "y ~ lag(y) + poly(x, 2) + w:flag + I(s == 'r') + offset(x)"
    arguments = dict(formula=formula, by="g", order="t", weights="sqrt(w)")
    ours, local = manyfit.spark.fit(rows, **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.wide, local.wide, ["g"])
    assert_same(ours.predict(rows).select("sample", "fitted"), frame[["sample"]].join(local.rows.fitted), ["sample"])

    genes = frame.set_index("sample")[["y", "w"]].T
    arguments = dict(formula="genes ~ x", by="g", matrix={"genes": genes}, id="sample")
    found = manyfit.spark.fit(rows, **arguments).coefficients
    assert_same(found, manyfit.fit(frame, "y + w ~ x", "g").coefficients, ["g", "target", "term"])
    with pytest.raises(ValueError, match="no order"):
        manyfit.spark.fit(rows, "genes ~ x", matrix={"genes": genes.to_numpy()})


def test_the_work_over_all_fits_sees_every_partition(spark, frame):
    frame.loc[(frame.g == "a") & (frame.s == "p"), "s"] = "q"
    arguments = dict(formula="y + z ~ x + s", by="g", moderate=True, pool=True, adjust="bh", max_p=0.9)
    ours, local = manyfit.spark.fit(spark.createDataFrame(frame), **arguments), manyfit.fit(frame, **arguments)
    with pytest.warns(UserWarning, match="different baselines"):
        assert_same(ours.coefficients, local.coefficients, ["g", "target", "term"])
    assert_same(ours.average, local.average, ["target", "term"])
    assert_same(ours.test("s[r] - s[q]", "s"), local.test("s[r] - s[q]", "s"), ["g", "target", "hypothesis"])
    assert_same(ours.covariance, local.covariance, ["g", "target", "term", "other_term"])
    with pytest.raises(ValueError, match="no level `typo`"):
        ours.test("s[typo]")


def test_predictions_and_saved_models(spark, frame, tmp_path):
    frame["g"] = frame.g.map(ord)
    old, new = frame[(frame.t < 30) & (frame.g > 97)], frame[frame.t >= 30].astype({"g": float})
    arguments = dict(formula="y ~ poly(x, 2) + s", by="g")
    ours, local = (
        manyfit.spark.fit(spark.createDataFrame(old), partitions=3, **arguments),
        manyfit.fit(old, **arguments),
    )
    wanted = new.join(local.predict(new, interval="confidence").drop(columns=["g", "row"]))
    rows = spark.createDataFrame(new)
    ours.save(tmp_path / "model")
    assert_same(ours.predict(rows, interval="confidence"), wanted, ["g", "t"])
    assert_same(
        manyfit.spark.predict(manyfit.load(tmp_path / "model"), rows, interval="confidence"), wanted, ["g", "t"]
    )
    assert_same(ours.scores(rows), local.scores(new), ["g"])
    with pytest.raises(ValueError, match="no column `s`"):
        ours.predict(rows.drop("s"))


def test_effects_and_instruments(spark, frame, tmp_path):
    frame = frame.assign(p=frame.z + frame.w)
    arguments = dict(formula="y ~ x | s + firm | p ~ z", by="g", cluster="firm")
    ours, local = manyfit.spark.fit(spark.createDataFrame(frame), **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.coefficients, local.coefficients, ["g", "term"])
    assert_same(ours.models, local.models, ["g"])
    ours.save(tmp_path / "model.parquet")
    pd.testing.assert_frame_equal(manyfit.load(tmp_path / "model.parquet").predict(frame), local.rows, rtol=1e-9)


def test_calendars_and_panels(spark, frame):
    frame = frame.assign(day=pd.Timestamp("2024-01-20 12:00") + pd.to_timedelta(3 * frame.t, "D"), late=frame.t > 12)
    rows = spark.createDataFrame(frame)
    arguments = dict(formula="y ~ x", by="g", order="day", window="1mo", step="1mo")
    ours, local = manyfit.spark.fit(rows, **arguments).wide.toPandas(), manyfit.fit(frame, **arguments).wide
    pd.testing.assert_series_equal(ours.sort_values(["g", "day"], ignore_index=True).x, local.x, rtol=1e-9)
    arguments = dict(formula="y ~ lag(x) + i(weekday(day))", by=["g", "late"], order="t", panel="g")
    ours, local = manyfit.spark.fit(rows, partitions=7, **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.coefficients, local.coefficients, ["g", "late", "term"])
    assert_same(ours.scores(rows), local.scores(frame), ["g", "late"])
    with pytest.raises(ValueError, match="`panel` must be one of the keys"):
        manyfit.spark.fit(rows, **arguments | {"by": "late"})


def test_a_mixed_model(spark, frame):
    arguments = dict(formula="y ~ x + (x || firm)", by="g", adjust="bh")
    ours, local = manyfit.spark.fit(spark.createDataFrame(frame), **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.coefficients, local.coefficients, ["g", "term"])
    assert_same(ours.variances, local.variances, ["g", "component", "term", "other_term"])
    assert_same(ours.random, local.random, ["g", "level", "term"])


@pytest.mark.parametrize("options", [dict(lasso="cv", folds=4), dict(ridge=[1, 10]), dict(upper={"x": 0.5})])
def test_chosen_penalties_and_bounds(spark, frame, options):
    arguments = dict(formula="y ~ x + z", by="g", **options)
    ours, local = manyfit.spark.fit(spark.createDataFrame(frame), **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.models, local.models, ["g"])
    assert_same(ours.average, local.average, ["term"])


@pytest.mark.parametrize("options", [dict(cluster="firm", se="hc2"), dict(se="ar1", order="t"), dict(voom=True)])
def test_tests_with_their_own_degrees_of_freedom(spark, frame, options):
    frame = frame.assign(**{f"gene{at}": (frame.t * at % 17 + 3) * at for at in range(1, 13)})
    arguments = dict(formula="gene* ~ x", by="g", adjust="bh", **options)
    ours, local = manyfit.spark.fit(spark.createDataFrame(frame), **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.coefficients, local.coefficients, ["g", "target", "term"])
