"""Absorbed effects and instruments, from frames."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import manyfit


def test_effects_are_statsmodels_dummies_whatever_holds_their_labels(frame):
    frame = frame[frame.t % 7 > 0].assign(day=lambda rows: pd.to_datetime(rows.t % 5, unit="D"))
    frame = frame.assign(s=pd.Categorical(frame.s, ["r", "unused", "p", "q"], ordered=True))
    plain = frame.astype({"s": str}).dropna()
    wanted = smf.wls("y ~ x + z + C(day) + C(firm):s", plain, weights=plain.w).fit(cov_type="HC0")
    for data in (frame, pl.from_pandas(frame)):
        fit = manyfit.fit(data, "y ~ x + z | day + firm^s", weights="w", se="hc0")
        np.testing.assert_allclose(fit.coefficients["estimate"], wanted.params[["x", "z"]], rtol=1e-9)
        np.testing.assert_allclose(fit.coefficients["std_error"], wanted.bse[["x", "z"]], rtol=1e-9)
    loaded = pickle.loads(pickle.dumps(manyfit.fit(frame, "y ~ x + z | day + firm^s", weights="w")))
    new = plain.iloc[::-3].astype({"firm": float})
    pd.testing.assert_series_equal(loaded.predict(new).fitted, wanted.fittedvalues[new.index], check_names=False)


def test_predictions_need_no_instruments(frame):
    fit = manyfit.fit(frame.assign(p=frame.z + frame.w), "y ~ x | s | p ~ z", "g")
    new = frame.assign(p=frame.z + frame.w).drop(columns=["z", "y"])
    pd.testing.assert_series_equal(fit.predict(new).fitted, fit.augment().fitted)
    assert (fit.models.first_stage_f > 10).all()
    with pytest.raises(ValueError, match="absorbing effects does not combine with"):
        fit.predict(new, interval="confidence")
