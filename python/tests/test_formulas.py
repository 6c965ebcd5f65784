"""What formulas make of a frame's own types."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import manyfit


@pytest.mark.parametrize("frequency", ["Y", "Q", "M", "W", "W-WED"])
def test_a_lag_of_periods_crosses_no_gap(frequency):
    random = np.random.default_rng(1)
    whole = pd.DataFrame({"t": pd.period_range("2019-11-01", periods=70, freq=frequency), "y": random.normal(size=70)})
    frame = whole.sample(55, random_state=1)
    by_hand = frame.assign(before=frame.y.reindex(frame.index - 2).to_numpy())
    found, wanted = manyfit.fit(frame, "y ~ lag(y, 2)", order="t").rows, manyfit.fit(by_hand, "y ~ before").rows
    pd.testing.assert_series_equal(found.fitted, wanted.fitted)


def test_comparisons_truth_values_and_patterns_in_any_frame(frame):
    frame = frame.assign(flag=(frame.w > 1).astype("boolean").mask(frame.t == 3), s=frame.s.astype("category"))
    frame = frame.rename(columns={"x": "x1", "t": "x2"})
    is_set = frame.flag.astype(float)
    by_hand = frame.assign(r=(frame.s != "r") * 1.0, off=frame.w * (1 - is_set), on=frame.w * is_set)
    wanted = manyfit.fit(by_hand, "y ~ x1 + r + off + on", "g").coefficients.estimate
    for data in (frame, pl.from_pandas(frame), pl.from_pandas(frame).lazy()):
        assert_allclose(manyfit.fit(data, "y ~ x? - *2 + I(s != 'r') + w:flag", "g").coefficients["estimate"], wanted)
