"""`lstsq` and `upload`."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import manyfit

RANDOM = np.random.default_rng(1)
X, Y, W = RANDOM.normal(size=(6, 30, 4)), RANDOM.normal(size=(6, 30, 3)), RANDOM.uniform(0.5, 2, (6, 30))


def numpy_lstsq(x, y, w=1.0):
    root = np.sqrt(w * np.ones(x.shape[:2]))[..., None]
    return np.linalg.pinv(root * x.astype(float)) @ (root * y)


LAYOUTS = {
    "C": lambda a: a,
    "Fortran": np.asfortranarray,
    "columns together": lambda a: a.transpose(0, 2, 1).copy().transpose(0, 2, 1),
    "reversed": lambda a: a[::-1, ::-1, ::-1],
    "every other": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "f32": lambda a: a.astype(np.float32),
    "big-endian": lambda a: a.astype(">f8"),
    "integers": lambda a: (a * 100).astype(int),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), offset=1).reshape(a.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS.keys())
def test_any_layout(layout):
    x, y = layout(X), layout(Y)
    assert_allclose(manyfit.lstsq(x, y), numpy_lstsq(x, y), rtol=1e-9)
    assert_allclose(manyfit.upload(x).lstsq(y, W), numpy_lstsq(x, y, W), rtol=1e-9)


def test_shapes():
    assert_allclose(manyfit.lstsq(X, Y[..., 0], W[0]), numpy_lstsq(X, Y, W[0])[..., 0])
    assert_allclose(manyfit.lstsq(X[0], Y[0]), numpy_lstsq(X, Y)[0])
    assert manyfit.lstsq(X[0], Y[0, :, 0]).shape == (4,)
    assert manyfit.lstsq(X[:0], Y[:0]).shape == (0, 4, 3)
    for x, y, w in [(X, Y[:, 1:], None), (X[0, 0], Y, None), (X, Y, W.T), (X * 1j, Y, None), (X, Y[..., :0], None)]:
        with pytest.raises(ValueError):
            manyfit.lstsq(x, y, w)


def test_a_problem_without_an_answer_spoils_no_other():
    x, y = X.copy(), np.ma.masked_array(Y[..., 0], False)
    x[1, :, 3], y[2, 2:], y[3, 0] = x[1, :, 0], np.ma.masked, np.ma.masked
    found = manyfit.lstsq(x, y, full=True)
    assert list(found.status) == ["ok", "collinear", "too_few_rows", "ok", "ok", "ok"]
    assert list(np.isnan(found.coefficients).sum(axis=1)) == [0, 1, 4, 0, 0, 0]
    assert_allclose(found.coefficients[3], numpy_lstsq(X[:, 1:], Y[:, 1:])[3, :, 0])
    assert_array_equal(np.isnan(found.std_errors), np.isnan(found.coefficients))


def test_a_design_keeps_what_was_uploaded():
    x = X.copy()
    design = manyfit.upload(x)
    x[:] = 0
    assert_allclose(design.lstsq(Y), numpy_lstsq(X, Y))


def test_masks_are_gaps_at_any_depth_and_keep_the_type():
    a, b, y = np.random.default_rng(1).normal(size=(3, 40)).astype(np.float32)
    assert np.isnan(manyfit.lstsq(np.ma.masked_array(np.c_[a, b, a + b]), y)[2])
    x, spoiled = np.c_[a, b], np.ma.masked_array(np.c_[a, b], mask=np.arange(80) == 0)
    spoiled.data[0, 0] = 1e6
    assert_allclose(manyfit.lstsq([list(spoiled), x], (y, y))[0], manyfit.lstsq(x[1:], y[1:]))


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({}, {}),
        ({"se": "hc1", "level": 0.9}, {"cov_type": "HC1"}),
        ({"se": "hc3"}, {"cov_type": "HC3"}),
        ({"se": "newey-west", "lags": 3}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 3, "use_correction": False}}),
    ],
)
def test_errors_tests_and_intervals_are_those_of_statsmodels(options, theirs):
    x, y = X.copy(), np.where(np.random.default_rng(2).random(Y.shape) < 0.03, np.nan, Y)
    x[::2, :, 1] = 1
    found = pickle.loads(pickle.dumps(manyfit.lstsq(x, y, full=True, **options)))
    assert len(found) == 3
    for group, target in np.ndindex(found.n.shape):
        fit = sm.OLS(y[group, :, target], x[group], missing="drop").fit(use_t=True, **theirs)
        ours = [part[group, :, target] for part in (found.std_errors, found.p_values, found.conf_low, found.conf_high)]
        assert_allclose(ours, [fit.bse, fit.pvalues, *fit.conf_int(1 - options.get("level", 0.95)).T], rtol=1e-9)
        assert found.n[group, target] == fit.nobs


def test_options_that_would_do_nothing_are_refused():
    for options in [{"se": "hc1"}, {"lags": 2, "full": True}, {"level": 95, "full": True}]:
        with pytest.raises(ValueError):
            manyfit.lstsq(X, Y, **options)
