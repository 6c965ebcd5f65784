"""The same numbers as a loop over statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.regression.rolling import RollingOLS

import manyfit

# statsmodels puts categories first.
OURS, THEIRS = "y ~ s + x + log(z) + x:s", "y ~ s + x + np.log(z) + x:s"
ORDER = [0, 1, 2, 3, 6, 4, 5]

KINDS = [
    ({}, lambda rows: {}),
    *[({"se": f"hc{kind}"}, lambda rows, kind=kind: {"cov_type": f"HC{kind}"}) for kind in range(4)],
    ({"cluster": "firm"}, lambda rows: {"cov_type": "cluster", "cov_kwds": {"groups": rows.firm}}),
    ({"se": "newey-west", "order": "t", "lags": 3}, lambda rows: {"cov_type": "HAC", "cov_kwds": {"maxlags": 3}}),
]


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("options", "covariance"), KINDS)
def test_coefficients_and_models(frame, weights, options, covariance):
    fit = manyfit.fit(frame, OURS, by="g", weights=weights, level=0.9, **options)
    for key, rows in frame.dropna().sort_values("t").groupby("g"):
        theirs = smf.wls(THEIRS, rows, weights=rows.w if weights else 1.0).fit(use_t=True, **covariance(rows))
        wanted = np.column_stack([theirs.params, theirs.bse, theirs.tvalues, theirs.pvalues, theirs.conf_int(0.1)])
        assert_allclose(fit.coefficients.query("g == @key").loc[:, "estimate":"conf_high"], wanted[ORDER], rtol=1e-8)
        model = fit.models.set_index("g").loc[key]
        ours = model[["n", "r_squared", "adj_r_squared", "rss", "log_likelihood", "f_statistic"]].astype(float)
        assert_allclose(
            ours, [theirs.nobs, theirs.rsquared, theirs.rsquared_adj, theirs.ssr, theirs.llf, theirs.fvalue]
        )


def test_fitted_values_and_predictions(frame):
    fit, rows = manyfit.fit(frame, OURS, by="g"), frame[frame.g == "c"]
    theirs = smf.ols(THEIRS, rows).fit()
    assert_allclose(fit.rows.fitted[rows.index], theirs.predict(rows))
    new = rows.drop(columns="y").assign(x=3.0)
    assert_allclose(fit.predict(new).fitted, theirs.predict(new))


def test_rolling_windows(frame):
    frame = frame.fillna(0.0)
    ours = manyfit.fit(frame, "y ~ x", by="g", order="t", window=10).wide.query("g == 'b'")
    theirs = RollingOLS.from_formula("y ~ x", frame[frame.g == "b"].sort_values("t"), window=10).fit()
    assert_allclose(ours[["Intercept", "x"]], theirs.params, rtol=1e-8)
