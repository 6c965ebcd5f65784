"""Calendar time from pandas and xarray."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import manyfit


@pytest.fixture
def days():
    random, t = np.random.default_rng(0), pd.date_range("2023-01-01", "2024-06-15", freq="B", tz="Asia/Tokyo")
    frame = pd.DataFrame({"t": t, "x": random.normal(size=len(t)), "y": random.normal(size=len(t))})
    return frame[frame.x > -1.5]


def test_monthly_betas_are_those_of_pandas_also_from_its_csv(days, tmp_path):
    ends = days.groupby([days.t.dt.year, days.t.dt.month]).t.max()
    windows = [days[(days.t > end - pd.DateOffset(months=6)) & (days.t <= end)] for end in ends]
    wanted = [np.nan] * 6 + [np.polyfit(rows.x, rows.y, 1)[0] for rows in windows[6:]]
    days.to_csv(tmp_path / "days.csv", index=False)
    for data in (tmp_path / "days.csv", days):
        fit = manyfit.fit(data, "y ~ x", order="t", window="6mo", step="1mo")
        np.testing.assert_allclose(fit.wide["x"].to_numpy(), wanted, rtol=1e-9)
    augmented = fit.augment()
    np.testing.assert_allclose(augmented.beta_x[days.t.isin(ends)], wanted, rtol=1e-9)
    assert augmented.beta_x[~days.t.isin(ends)].isna().all()


def test_periods_have_months(days):
    months = days.groupby(days.t.dt.tz_localize(None).dt.to_period("M"))[["x", "y"]].mean().reset_index()
    by_hand = months.assign(x=months.x.shift(3), q=months.t.dt.quarter)
    ours = manyfit.fit(months, "y ~ lag(x, '1q') + quarter(t)", order="t").coefficients
    np.testing.assert_allclose(ours.estimate, manyfit.fit(by_hand, "y ~ x + q").coefficients.estimate, rtol=1e-9)


def test_a_grid_has_its_steps_among_its_times(days):
    days = days.assign(t=days.t.dt.tz_localize(None))
    grid = xr.Dataset({"y": (("cell", "t"), np.outer([1, 2], days.y)), "x": ("t", days.x)}, {"t": days.t.to_numpy()})
    options = dict(formula="y ~ x + month(t)", window="6mo", step="1q")
    wanted = manyfit.fit(days, order="t", **options).wide.dropna()
    for data in (grid, grid.chunk(cell=1)):
        found = manyfit.fit(data, along="t", **options).wide.x.dropna("t")
        assert list(found.t.values) == list(wanted.t.to_numpy())
        np.testing.assert_allclose(found, np.outer([1, 2], wanted.x), rtol=1e-9)
