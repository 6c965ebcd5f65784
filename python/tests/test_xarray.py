"""A fit for each cell of a Dataset."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import manyfit


@pytest.fixture
def cube():
    random = np.random.default_rng(1)
    ndvi = random.normal(size=(36, 4, 5)).astype(np.float32)
    ndvi[random.random(ndvi.shape) < 0.1] = ndvi[:, 0, 0] = np.nan
    time = pd.date_range("2020-01-01", periods=36, freq="MS")
    return xr.Dataset(
        {
            "ndvi": (("time", "lat", "lon"), ndvi),
            "rain": (("lon", "time", "lat"), random.integers(1, 90, (5, 36, 4))),
            "sun": (("lat", "time"), random.normal(size=(4, 36))),
            "other": ("band", [1, 2]),
        },
        {
            "time": time,
            "lat": [60, 50, 40, 30],
            "season": ("time", np.array(["a", "b", "c"])[np.arange(36) % 3]),
            "step": ("time", np.arange(36)),
        },
    )


CASES = [
    ("ndvi ~ time + log(rain) + sun", {}, "coefficients"),
    ("ndvi + sun ~ poly(time, 2) + season", {"weights": "rain"}, "coefficients"),
    ("ndvi ~ time", {"se": "newey-west", "order": "time"}, "models"),
    ("ndvi ~ step + I(rain > 50)", {}, "wide"),
    ("ndvi ~ lag(sun, rows=1)", {"order": "time"}, "rows"),
    ("ndvi ~ sun", {"window": 12, "min_rows": 5, "order": "time"}, "coefficients"),
    ("ndvi ~ sun + rain", {"hypothesis": ["sun = rain", "sun"], "cluster": "rain"}, "tests"),
    ("ndvi ~ sun", {"max_p": 0.3}, "coefficients"),
]


@pytest.mark.parametrize(("formula", "options", "table"), CASES)
def test_cells_are_the_groups_of_the_long_table(cube, formula, options, table):
    long = cube.drop_vars("other").to_dataframe().reset_index()
    wanted = getattr(manyfit.fit(long, formula, ["lat", "lon"], **options), table)
    if table == "rows":
        wanted = wanted.assign(time=long["time"]).drop(columns="row")
    got = getattr(manyfit.fit(cube, formula, along="time", **options), table)
    found = got.sel({dim: xr.DataArray(wanted[dim].to_numpy(), dims="at") for dim in got.dims})
    assert list(got.dims)[:2] == ["lat", "lon"] and list(got.lat) == [60, 50, 40, 30]
    for name in set(wanted) - {*got.dims, "target"}:
        if found[name].dtype == object:
            assert list(found[name].values) == list(wanted[name].fillna(""))
        else:
            assert_allclose(found[name], wanted[name].astype(float), rtol=1e-8, atol=1e-12)
    assert int((got.status != "").sum()) == len(wanted)


def refuse(*_, **__):
    raise AssertionError("it was computed")


@pytest.mark.parametrize(("formula", "options", "table"), CASES)
def test_dask_stays_lazy_and_agrees(cube, formula, options, table):
    chunked = cube.chunk(lat=3, lon=2, time=10).assign_coords(cube.coords)
    with dask.config.set(scheduler=refuse):
        lazy = getattr(manyfit.fit(chunked, formula, along="time", **options), table)
    assert lazy.status.chunksizes["lon"] == (2, 2, 1)
    wanted = getattr(manyfit.fit(cube, formula, along="time", **options), table)
    xr.testing.assert_allclose(lazy.compute().reindex_like(wanted), wanted, rtol=1e-8)


def test_the_order_is_along_unless_one_is_given(cube):
    backwards = cube.isel(time=slice(None, None, -1))
    found, wanted = (
        manyfit.fit(data, "ndvi ~ lag(ndvi, rows=1)", along="time").coefficients for data in (backwards, cube)
    )
    xr.testing.assert_allclose(found, wanted)


def test_predictions_averages_and_augment(cube):
    fit = manyfit.fit(cube.ndvi, "ndvi ~ step", along="time")
    new = fit.predict(xr.Dataset(coords={"step": ("time", [0, 40])}))
    assert_allclose(new.fitted.isel(time=1), fit.wide.Intercept + 40 * fit.wide.step)
    assert_allclose(fit.average.estimate.sel(term="step"), fit.wide.step.mean())
    whole = fit.augment()
    assert_allclose((whole.fitted + whole.residual).transpose(*cube.ndvi.dims), cube.ndvi, atol=1e-12)
    xr.testing.assert_allclose(fit.predict(cube), fit.rows)


def test_arrays_are_read_in_place(cube):
    fit = manyfit.fit(cube, "ndvi ~ rain", along="time")
    cube.rain.values[2, 3, 1] += 1
    with pytest.raises(ValueError, match="has changed"):
        _ = fit.rows


def test_what_cannot_be_done_is_refused(cube):
    cases = [
        (cube, "ndvi ~ sun", {"along": "tim"}, "must name a dimension"),
        (cube, "ndvi ~ sun", {"along": "time", "by": "lat"}, "does not combine"),
        (cube, "ndvi ~ snow", {"along": "time"}, "no column `snow`"),
        (cube.chunk(), "ndvi ~ sun", {"along": "time", "adjust": "bh"}, "compute"),
        (cube.chunk(), "ndvi ~ C(rain)", {"along": "time"}, "not known until"),
    ]
    for data, formula, options, cause in cases:
        with pytest.raises(ValueError, match=cause):
            manyfit.fit(data, formula, **options)
    with pytest.raises(TypeError, match="along"):
        manyfit.fit(cube, "ndvi ~ sun")
