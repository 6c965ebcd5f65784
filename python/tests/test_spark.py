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
    frame = frame.rename(columns={"g": "the.key"})
    arguments = dict(formula="y ~ x + s", by="the.key", weights="w", lags=1)
    rows = spark.createDataFrame(frame)
    ours, local = manyfit.spark.fit(rows, partitions=4, **arguments), manyfit.fit(frame, **arguments)
    assert_same(ours.coefficients, local.coefficients, ["the.key", "term"])
    assert_same(ours.models, local.models, ["the.key"])
    assert_same(ours.wide, local.wide, ["the.key"])
    assert_same(ours.average, local.average, ["term"])
    assert_same(ours.rows, frame.join(local.rows[["target", "fitted", "residual"]]), ["the.key", "t"])
    assert "MapInArrow" in ours.coefficients._jdf.queryExecution().toString()


def test_windows_and_early_errors(spark, frame):
    arguments = dict(formula="y ~ x", by="g", order="t", window=10, min_rows=5)
    rows = spark.createDataFrame(frame)
    assert_same(manyfit.spark.fit(rows, **arguments).wide, manyfit.fit(frame, **arguments).wide, ["g", "t"])
    with pytest.raises(ValueError, match="nearest is `firm`"):
        manyfit.spark.fit(rows, "y ~ frim", by="g")
