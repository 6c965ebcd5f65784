"""M-estimates and quantile fits from each way in, beside plain NumPy and SciPy's linear programs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import manyfit


def m_estimate(x, y, weights, loss):
    x, y = x * np.sqrt(weights)[:, None], y * np.sqrt(weights)
    (rows, width), own = x.shape, np.ones(len(y))
    for _ in range(300):
        estimates = np.linalg.lstsq(x * np.sqrt(own)[:, None], y * np.sqrt(own))[0]
        residuals = y - x @ estimates
        sizes = abs(residuals) / np.median(abs(residuals)) * 0.6745
        near = np.minimum(sizes / 4.685, 1) ** 2
        own = np.minimum(1, 1.345 / sizes) if loss == "huber" else (1 - near) ** 2
    slopes = sizes <= 1.345 if loss == "huber" else (1 - near) * (1 - 5 * near)
    correction = (1 + width * slopes.var(ddof=1) / (rows * slopes.mean() ** 2)) / slopes.mean()
    return estimates, ((residuals * own) ** 2).sum() / (rows - width) * correction**2 * np.linalg.inv(x.T @ x)


def quantile_fit(x, y, weights, quantile):
    x, y = x * weights[:, None], y * weights
    dual = optimize.linprog(-y, A_eq=x.T, b_eq=np.zeros(x.shape[1]), bounds=(quantile - 1, quantile))
    estimates, at = -dual.eqlin.marginals, stats.norm.ppf(quantile)
    residuals = y - x @ estimates
    half = (stats.norm.ppf(0.975) ** 2 * 1.5 * stats.norm.pdf(at) ** 2 / (2 * at**2 + 1) / len(y)) ** (1 / 3)
    while half > min(quantile, 1 - quantile):
        half /= 2
    spread = min(residuals.std(ddof=1), stats.iqr(residuals) / 1.34)
    bandwidth = (stats.norm.ppf(quantile + half) - stats.norm.ppf(quantile - half)) * spread
    bread = np.linalg.inv(x.T * stats.norm.pdf(residuals, scale=bandwidth) @ x)
    return estimates, quantile * (1 - quantile) * bread @ x.T @ x @ bread


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("kind", [{"loss": "huber"}, {"loss": "bisquare"}, {"quantile": 0.5}, {"quantile": 0.03}])
def test_frames_and_arrays_get_the_plain_answers(kind, device):
    random = np.random.default_rng(1)
    x = np.dstack([np.ones((4, 70)), random.normal(3, 2, (4, 70, 2))])
    y, weights = x.sum(axis=2) + random.standard_t(2, (4, 70)), random.lognormal(size=(4, 70)) * 100
    y[random.random(y.shape) < 0.1] = np.nan
    columns = {"g": np.arange(280) // 70, "a": x[..., 1], "b": x[..., 2], "y": y, "w": weights}
    frame = pd.DataFrame({name: values.ravel() for name, values in columns.items()}).sample(frac=1, random_state=1)
    fit = manyfit.fit(frame, "y ~ a + b", "g", weights="w", device=device, **kind)

    plain = m_estimate if "loss" in kind else quantile_fit
    fits = [plain(x[g, kept], y[g, kept], weights[g, kept], **kind) for g, kept in enumerate(~np.isnan(y))]
    estimates, covariances = map(np.array, zip(*fits, strict=True))
    assert set(fit.models["status"]) == {"ok"}
    assert_allclose(fit.coefficients["estimate"], estimates.ravel(), rtol=1e-9)
    assert_allclose(fit.covariance["covariance"], covariances.ravel(), rtol=1e-9)
    assert_allclose(manyfit.lstsq(x, y, weights=weights, device=device, **kind), estimates, rtol=1e-9)


def test_lstsq_gives_the_sandwich_of_an_m_estimate():
    random = np.random.default_rng(3)
    x = random.normal(size=(200, 3))
    y = x.sum(axis=1) + (1 + abs(x[:, 0])) * random.standard_t(2, size=200)
    solution = manyfit.lstsq(x[None], y[None], loss="huber", se="hc1", full=True)
    residuals = y - x @ m_estimate(x, y, np.ones(200), "huber")[0]
    limit = 1.345 * np.median(abs(residuals)) / 0.6745
    inner = x[abs(residuals) <= limit]
    influences = (x * residuals.clip(-limit, limit)[:, None]) @ np.linalg.inv(inner.T @ inner)
    assert_allclose(solution.std_errors[0], np.sqrt((influences**2).sum(axis=0) * 200 / 197), rtol=1e-9)
