"""Curves from frames, matrices and grids, against SciPy and against their own Jacobians."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
import xarray as xr
from numpy.testing import assert_allclose

import manyfit

DECAY, PARAMETERS = "y ~ a * exp(-k * t) + c", ["a", "k", "c"]
SPOT = dict(formula="light ~ a * exp(-((x - u)^2 + (y - v)^2) / (2 * s^2))", parameters="a,u,v,s", along=["y", "x"])


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


def jacobian(t, a, k, _):
    return np.column_stack([np.exp(-k * t), -a * t * np.exp(-k * t), np.ones(len(t))])


@pytest.fixture
def rows():
    random, t = np.random.default_rng(0), np.linspace(0, 8, 25)
    return pd.DataFrame({"t": t, "y": random.poisson(decay(t, 300, 0.6, 20)) * 1.0, "w": random.uniform(0.5, 2, 25)})


def test_scipys_answer(rows):
    rows.loc[3, "y"] = np.nan
    kept = rows.dropna()
    exact = dict(jac=jacobian, xtol=1e-15, ftol=1e-15)
    estimates, covariance = scipy.optimize.curve_fit(decay, kept.t.values, kept.y, [300, 1, 1], kept.w**-0.5, **exact)
    fit = manyfit.fit(rows, DECAY, parameters=PARAMETERS, weights="w", upper={"a": np.inf}, start={"k": np.float32(1)})
    assert_allclose(fit.coefficients.estimate, estimates, rtol=1e-7)
    assert_allclose(fit.covariance.covariance, covariance.ravel(), rtol=1e-6)


def test_bands_and_diagnostics_are_those_of_the_jacobian(rows):
    fit = manyfit.fit(rows, DECAY, parameters=PARAMETERS, weights="w", interval="prediction", diagnostics=True)
    estimates = fit.coefficients.estimate.to_numpy()
    design, fitted = jacobian(rows.t.values, *estimates), decay(rows.t.values, *estimates)
    linear = sm.OLS((rows.y - fitted) * rows.w**0.5, design * rows.w.values[:, None] ** 0.5).fit()
    influence = linear.get_influence()
    assert_allclose(fit.rows.fitted, fitted, rtol=1e-12)
    assert_allclose(fit.rows.leverage, influence.hat_matrix_diag, rtol=1e-8)
    assert_allclose(fit.rows.cooks_distance, influence.cooks_distance[0], rtol=1e-7)
    variance = np.einsum("ij,jk,ik->i", design, linear.cov_params(), design) + linear.scale
    assert_allclose(fit.rows.fitted_high - fitted, scipy.stats.t.ppf(0.975, 22) * variance**0.5, rtol=1e-8)


@pytest.mark.parametrize("family", [None, "poisson"])
def test_bands_and_derived_values_cover_at_their_level(family):
    random, t, groups = np.random.default_rng(1), np.linspace(0, 8, 20), 2000
    mean = np.tile(decay(t, 900, 0.6, 50), groups)
    y = random.poisson(mean) if family else random.normal(mean, 10)
    data = pd.DataFrame({"g": np.repeat(np.arange(groups), 20), "t": np.tile(t, groups), "y": y})
    fit = manyfit.fit(data, DECAY, "g", parameters=PARAMETERS, family=family, interval="confidence", level=0.9)
    # Three standard errors of a share of 2,000.
    assert abs(np.mean((fit.rows.fitted_low < mean) & (mean < fit.rows.fitted_high)) - 0.9) < 0.02
    half_life = fit.test(f"log(2) / k = {np.log(2) / 0.6}")
    assert abs(np.mean(half_life.p_value > 0.1) - 0.9) < 0.02


def test_a_curve_without_estimates_is_described_and_saved(rows):
    fit = manyfit.fit(rows.assign(y=3 + 2 * rows.t), DECAY, parameters=PARAMETERS, interval="confidence")
    assert list(fit.models.status) == ["not_identified"] and fit.coefficients.estimate.isna().all()
    assert_allclose(fit.rows.fitted, 3 + 2 * rows.t, rtol=1e-2)
    assert fit.rows.fitted_low.isna().all()
    saved = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_frame_equal(saved.models, fit.models)
    pd.testing.assert_frame_equal(saved.predict(rows), fit.predict(rows))


def test_a_parameter_at_its_bound_is_a_constant(rows):
    held = manyfit.fit(rows, DECAY, parameters=PARAMETERS, lower={"c": 40}, interval="confidence")
    fixed = manyfit.fit(rows, "y ~ a * exp(-k * t) + 40", parameters=["a", "k"], interval="confidence")
    assert_allclose(held.rows.fitted_low, fixed.rows.fitted_low, rtol=1e-9)
    tests = held.test("a / c", "exp(c)")
    assert_allclose(tests.std_error, [fixed.coefficients.std_error[0] / 40, np.nan], rtol=1e-9)
    assert list(tests.status) == ["at_bound"] * 2


def test_rows_where_the_curve_has_no_value(rows):
    fit = manyfit.fit(rows, "y ~ a * log(t + m)", parameters=["a", "m"], lower={"m": 0.01}, upper={"m": 5})
    assert list(fit.predict(pd.DataFrame({"t": [1, np.nan, -9]})).status) == ["ok", "missing_term", "not_estimable"]


def test_the_rows_of_a_matrix(rows):
    matrix = np.outer([1, 2, 3], rows.y)
    found = manyfit.fit(rows[["t"]], "wells" + DECAY[1:], parameters=PARAMETERS, matrix={"wells": matrix}).wide
    alone = manyfit.fit(rows, DECAY, parameters=PARAMETERS).wide
    assert_allclose(found[PARAMETERS], alone[PARAMETERS].values * [[1, 1, 1], [2, 1, 2], [3, 1, 3]], rtol=1e-9)


@pytest.mark.parametrize("chunks", [None, {"frame": 2, "x": 3}])
def test_a_spot_in_each_frame(chunks, tmp_path):
    y, x = np.arange(6)[:, None, None], np.linspace(10, 14, 5)
    u, v = np.array([[11.5, 12.0, 12.4], [2.0, 2.5, 3.1]])[:, :, None]
    light = 70 * np.exp(-((x - u) ** 2 + (y - v) ** 2) / 2)
    frames = xr.Dataset({"light": (("y", "frame", "x"), light), "guess": ("frame", u[:, 0] + 0.2)}, {"x": x})
    fit = manyfit.fit(frames.chunk(chunks) if chunks else frames, **SPOT, start={"u": "guess"}, lower={"u": 10})
    assert_allclose(fit.coefficients.estimate.transpose("term", "frame")[1:3], [u[:, 0], v[:, 0]], rtol=1e-9)
    assert_allclose(fit.rows.fitted.transpose("y", "frame", "x"), light, rtol=1e-8)
    if not chunks:
        fit.save(tmp_path / "model")
        new = xr.Dataset(coords={"x": x[:2], "y": [1, 2, 3]})
        found = manyfit.load(tmp_path / "model").predict(new).fitted
        assert_allclose(found.transpose("y", "frame", "x"), light[1:4, :, :2], rtol=1e-8)


def test_the_report_draws_the_curve_against_its_variable(rows):
    page = manyfit.fit(rows, DECAY, parameters=PARAMETERS, lower={"k": 0}).report()
    assert "nonlinear least squares" in page and "k ≥ 0" in page and "<bdi>t</bdi></div>" in page
    assert "all else at its mean" not in page


def test_bad_options(rows):
    with pytest.raises(TypeError, match="must be a dict"):
        manyfit.fit(rows, DECAY, parameters=PARAMETERS, start=[1, 1, 1])
    with pytest.raises(ValueError, match="`lower` of `k` must be a finite number"):
        manyfit.fit(rows, DECAY, parameters=PARAMETERS, lower={"k": np.nan})
    with pytest.raises(ValueError, match="names a dimension twice"):
        manyfit.fit(rows.set_index("t").to_xarray(), DECAY, parameters=PARAMETERS, along=["t", "t"])
