"""Scans from frames and arrays give the rows of the plain fits."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import manyfit


@pytest.fixture
def markers():
    values = np.random.default_rng(2).integers(0, 3, (6, 200)).astype("float32")
    values[np.random.default_rng(3).random(values.shape) < 0.05] = np.nan
    return values


def test_a_filtered_frame_against_statsmodels(frame, markers):
    data = frame.join(pd.DataFrame(markers.T).add_prefix("rs")).query("t > 2")
    data["rs0"], data["rs1"] = data.rs0.astype("Int8"), data.rs1 > 0
    found = manyfit.fit(data, "y ~ each(rs*) * x + s", weights="w", se="hc3").coefficients.set_index("term")
    assert len(found) == 12
    for name in ["rs0", "rs1", "rs5"]:
        rows = data.astype({name: float}).dropna(subset=["y", name])
        fit, terms = smf.wls(f"y ~ {name} * x + s", rows, weights=rows.w).fit(cov_type="HC3"), [name, f"{name}:x"]
        assert_allclose(found.loc[terms, ["estimate", "std_error"]].T, [fit.params[terms], fit.bse[terms]], rtol=1e-9)
        assert (found.n[terms] == len(rows)).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_array_gives_what_columns_do(frame, markers, order):
    options = dict(by="g", max_p=0.4, adjust="bh")
    columns = pl.from_pandas(frame.join(pd.DataFrame(markers.T).add_prefix("rs")))
    wanted = manyfit.fit(columns, "y + z ~ each(rs*) + x", **options).coefficients.to_pandas()
    found = manyfit.fit(frame, "y + z ~ each(m) + x", matrix={"m": np.asarray(markers, order=order)}, **options)
    assert 0 < len(wanted) < found.summary.fits == 60
    pd.testing.assert_frame_equal(found.coefficients.drop(columns="term"), wanted.drop(columns="term"), rtol=1e-9)


def test_a_long_scan_notices_that_its_array_has_changed():
    random = np.random.default_rng(4)
    matrix = {"genes": random.normal(size=(1000, 8)), "m": random.normal(size=(1000, 8))}
    fit = manyfit.fit(pd.DataFrame({"x": range(8)}), "genes ~ each(m) + x", matrix=matrix)
    matrix["m"][5, 5] = 0
    with pytest.raises(ValueError, match="changed"):
        _ = fit.coefficients


def test_refusals(frame):
    with pytest.raises(ValueError, match="`firm` must hold numbers"):
        manyfit.fit(frame.astype({"firm": "category"}), "y ~ each(firm + x)")
    with pytest.raises(ValueError, match="does not combine with `ridge`"):
        manyfit.fit(frame, "y ~ each(x + z)", ridge=1)
    fit = manyfit.fit(frame, "y ~ each(x + z)")
    for use in [lambda: fit.models, lambda: fit.predict(frame)]:
        with pytest.raises(ValueError, match="each"):
            use()
    assert "2 fits" in repr(fit)
