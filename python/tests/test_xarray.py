"""A fit for each cell of a Dataset."""

import copy
import pickle

import cftime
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


def tables(data, formula, **options):
    """The coefficients at once and under Dask, and the predictions of the data's own rows."""
    chunked = data.assign(
        {name: own.variable.chunk({"time": 10, "lat": 3}) for name, own in data.items() if own.ndim > 1}
    )
    fit, lazy = (manyfit.fit(own, formula, along="time", **options) for own in (data, chunked))
    return fit.coefficients, lazy.coefficients.compute(), fit.predict(data)


def assert_same_fits(data, clean, formula, **options):
    for found, wanted in zip(tables(data, formula, **options), tables(clean, formula), strict=True):
        xr.testing.assert_allclose(found.reset_coords(drop=True), wanted.reset_coords(drop=True), rtol=1e-9)


@pytest.mark.parametrize(
    ("dtype", "fills", "attrs"),
    [
        ("f4", [9.96921e36], {}),
        ("f8", [9.969209968386869e36], {"_FillValue": np.nan}),
        ("f4", [1e20], {"missing_value": 1e20}),
        ("f8", [np.float32(1e20)], {"missing_value": np.float32(1e20)}),
        ("f4", [-999.9, -1, -2], {"_FillValue": np.float32(-999.9), "missing_value": [-1, -2]}),
        ("i2", [-32767], {}),
        ("i2", [-32768], {"_FillValue": np.int16(-32768), "scale_factor": 0.01, "add_offset": 3.0}),
        ("i4", [-99], {"missing_value": "-99"}),
        ("i8", [-9223372036854775806], {"missing_value": 1e20}),
        ("u1", [255], {"_FillValue": 255.0, "missing_value": -1}),
    ],
)
def test_fill_values_are_missing(cube, dtype, fills, attrs):
    random = np.random.default_rng(2)
    clean, filled = cube.copy(), cube.copy()
    for name in ("rain", "step"):
        values, gaps = cube[name].values.astype(dtype), random.random(cube[name].shape) < 0.15
        clean[name] = (cube[name].dims, np.where(gaps, np.nan, values))
        values[gaps] = random.choice(np.array(fills, dtype), gaps.sum())
        filled[name] = (cube[name].dims, values, attrs)
    before = filled.copy(deep=True)
    assert_same_fits(filled, clean, "rain ~ step + sun")
    assert_same_fits(filled, clean, "sun ~ rain")
    xr.testing.assert_identical(filled, before)


def test_a_declared_mark_is_missing(cube):
    marked = cube.assign(rain=cube.rain.where(cube.rain > 9, -9), ndvi=cube.ndvi.fillna(-99.9))
    assert_same_fits(marked, cube.assign(rain=cube.rain.where(cube.rain > 9)), "ndvi ~ rain", na=[-9, -99.9])


def test_a_default_fill_is_missing_after_unpacking_but_not_where_it_is_data(cube):
    packed = cube.rain.astype("i2").where(cube.rain > 9, -32767).assign_attrs(scale_factor=0.01, add_offset=273.15)
    clean = cube.assign(rain=(cube.rain * 0.01 + 273.15).where(cube.rain > 9))
    assert_same_fits(xr.decode_cf(cube.assign(rain=packed)), clean, "sun ~ rain")
    for values in (packed.assign_attrs(_FillValue=-32768), cube.rain.astype("u1").where(cube.rain > 9, 255)):
        assert (manyfit.fit(cube.assign(rain=values), "sun ~ rain", along="time").models.n == 36).all()


@pytest.mark.parametrize("ordered", [False, True])
def test_a_categorical_keeps_its_order(cube, ordered):
    cube = cube.assign_coords(season=("time", pd.Categorical(cube.season.values, ["c", "a", "b"], ordered)))
    eager, lazy, predicted = tables(cube, "sun ~ season")
    assert list(eager.term.values) == ["Intercept", "season[a vs c]", "season[b vs c]"]
    assert_allclose(eager.estimate.sel(term="Intercept"), cube.sun[:, 2::3].mean("time"))
    assert_allclose(lazy.estimate, eager.estimate)
    assert_allclose(predicted.fitted[:, 0], cube.sun[:, ::3].mean("time"))


@pytest.mark.parametrize("calendar", ["360_day", "noleap", "all_leap", "julian", "standard"])
def test_a_model_calendar_counts_its_own_days(cube, calendar):
    # Ten days apart, across a February, in a year that NumPy's nanoseconds cannot hold.
    days = 10 * np.arange(36)
    model = cube.assign_coords(time=cftime.num2date(days, "days since 0850-01-10", calendar))
    real = cube.assign_coords(time=np.datetime64("2001-01-01", "s") + days.astype("m8[D]"))
    cases = [("sun ~ time", {"se": "newey-west"}), ("sun ~ lag(rain, '20d')", {}), ("sun ~ rain", {"window": "90d"})]
    for formula, options in cases:
        found, lazy, wanted = (
            manyfit.fit(own, formula, along="time", **options).rows for own in (model, model.chunk(time=9), real)
        )
        assert np.isfinite(wanted.fitted).mean() > 0.6
        assert_allclose(found.fitted, wanted.fitted, rtol=1e-8, atol=1e-10)
        xr.testing.assert_allclose(lazy.compute(), found)
    windows = manyfit.fit(model, "sun ~ rain", along="time", window="90d").models
    assert list(windows.time.values) == list(model.time.values) and (windows.n[..., 9:] == 9).all()

    fit = manyfit.fit(model, "sun ~ time", along="time")
    later = fit.predict(xr.Dataset(coords={"time": cftime.num2date([350, 1350], "days since 0850-01-10", calendar)}))
    assert_allclose(later.fitted.diff("time").squeeze(), 1000 * np.polyfit(days, cube.sun.T, 1)[0], rtol=1e-8)
    with pytest.raises(ValueError, match=r"`time`.*holds numbers"):
        fit.predict(cube.assign_coords(time=days))
    if calendar == "standard":
        assert np.isfinite(fit.predict(real).fitted).all()
    else:
        with pytest.raises(ValueError, match=f"`time` was fitted in the calendar {calendar}"):
            fit.predict(real)


@pytest.mark.parametrize("lon", [None, np.linspace(0.1, 1, 5, dtype="f4"), list("vwxyz"), pd.interval_range(0, 5)])
def test_a_saved_or_pickled_grid_predicts(cube, lon, tmp_path):
    cube = cube.assign_coords(time=cftime.num2date(np.arange(36), "days since 2000-01-01", "noleap"))
    cube = cube if lon is None else cube.assign_coords(lon=lon)
    fit = manyfit.fit(cube, "ndvi ~ time + rain", along="time")
    fit.save(tmp_path / "first")
    pickle.loads(pickle.dumps(manyfit.load(tmp_path / "first"))).save(tmp_path / "second")
    for again in (manyfit.load(tmp_path / "second"), pickle.loads(pickle.dumps(fit)), copy.copy(fit)):
        for new in (cube, cube.transpose("lon", "lat", ...).chunk()):
            xr.testing.assert_allclose(
                again.predict(new, interval="confidence"), fit.predict(cube, interval="confidence")
            )
        xr.testing.assert_allclose(again.scores(cube), fit.scores(cube))
        everywhere = again.predict(xr.Dataset({"rain": 5}, {"time": cube.time[:2]}))
        assert everywhere.fitted.shape == (4, 5, 2) and list(everywhere.lat) == [60, 50, 40, 30]
        other = cftime.num2date(np.arange(36), "days since 2000-01-01", "360_day")
        for new, cause in [
            (cube.sortby("lat"), "lat"),
            (cube.isel(lon=[0]), "cells"),
            (cube.assign(time=other), "noleap"),
        ]:
            with pytest.raises(ValueError, match=cause):
                again.predict(new)


def test_chunks_by_time_become_blocks_of_cells(cube):
    wanted = manyfit.fit(cube, "ndvi ~ rain", along="time").coefficients
    # A cell has 36 rows of 12 bytes.
    for cells, lat, lon in [(20, (4,), (5,)), (11, (2, 2), (5,)), (3, (1, 1, 1, 1), (2, 3))]:
        with dask.config.set({"array.chunk-size": cells * 36 * 12}):
            found = manyfit.fit(cube.chunk(time=1), "ndvi ~ rain", along="time").coefficients
        assert (found.chunksizes["lat"], found.chunksizes["lon"]) == (lat, lon)
        xr.testing.assert_allclose(found.compute(), wanted)
