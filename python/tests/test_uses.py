"""What is done with a fit: tests, pooling, saving, scoring and augmenting."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import manyfit


def test_tests_bands_and_diagnostics_are_those_of_statsmodels(frame):
    rows = frame.dropna()
    ours, theirs = manyfit.fit(rows, "y ~ x + z + s", diagnostics=True), smf.ols("y ~ x + z + s", rows).fit()
    tests = ours.test("2*x - z = 1", "s")
    single, joint = theirs.t_test("2*x - z = 1"), theirs.f_test("s[T.q], s[T.r]")
    assert_allclose(tests.statistic, [single.tvalue.item(), joint.fvalue], rtol=1e-9)
    assert_allclose(tests.p_value, [single.pvalue, joint.pvalue], rtol=1e-9)
    pair = ours.covariance.query("term == 'x' and other_term == 'z'").covariance
    assert_allclose(pair, theirs.cov_params().loc["x", "z"], rtol=1e-9)
    bands = ours.predict(rows, interval="prediction", level=0.8)[["fitted_low", "fitted_high"]]
    assert_allclose(bands, theirs.get_prediction(rows).conf_int(obs=True, alpha=0.2), rtol=1e-9)
    influence = theirs.get_influence()
    wanted = [influence.hat_matrix_diag, influence.resid_studentized_internal, influence.cooks_distance[0]]
    assert_allclose(ours.rows[["leverage", "std_residual", "cooks_distance"]].T, wanted, rtol=1e-9)
    assert_allclose(ours.scores().rmse, np.sqrt(np.mean(theirs.resid**2)), rtol=1e-9)


def test_a_pickled_fit_keeps_its_tables_types_and_orders(frame, tmp_path):
    frame["g"], frame["s"] = pd.Categorical(frame.g, list("caebd")), pd.Categorical(frame.s, list("rpq"))
    frame["half"] = pd.cut(frame.t, [-1, 19, 40])
    fit = manyfit.fit(frame[frame.z > 0.2], "y ~ x + s", by=["half", "g"], pool=True, adjust="bh", keep="t")
    fit.save(tmp_path / "model")
    pickled, loaded = pickle.loads(pickle.dumps(fit)), manyfit.load(tmp_path / "model")
    for table in ("coefficients", "wide", "models", "average"):
        pd.testing.assert_frame_equal(getattr(pickled, table), getattr(fit, table))
    for again in (pickled, loaded):
        pd.testing.assert_frame_equal(again.predict(frame.tail(50)), fit.predict(frame.tail(50)))
        assert_allclose(again.test("s[p] - s[q]")["p_value"], fit.test("s[p] - s[q]").p_value, rtol=1e-9)
        for needs_rows in (again.augment, again.scores):
            with pytest.raises(ValueError, match="saved model"):
                needs_rows()
    assert "10 fits" in repr(loaded) and len(copy.deepcopy(fit).rows) == len(fit.rows)
    longer = manyfit.fit(pd.concat([frame] * 50), "y ~ x + s", by=["half", "g"])
    assert len(pickle.dumps(longer)) < 1.1 * len(pickle.dumps(fit))


def test_a_report_spares_each_file_of_a_folder(frame, tmp_path):
    frame.to_parquet(member := tmp_path / "rows.parquet")
    before = member.read_bytes()
    with pytest.raises(ValueError, match="is the input"):
        manyfit.fit(tmp_path, "y ~ x").report(member)
    assert member.read_bytes() == before


def test_saving_spares_the_input_and_refuses_windows(frame, tmp_path):
    frame.to_parquet(path := tmp_path / "rows.parquet")
    with pytest.raises(ValueError, match="is the input"):
        manyfit.fit(path, "y ~ x").save(path)
    with pytest.raises(ValueError, match="window"):
        manyfit.fit(frame, "y ~ x", by="g", order="t", window=9).save(path)
    with pytest.raises(ValueError, match="not a saved model"):
        manyfit.load(path)
    assert len(pd.read_parquet(path)) == 200


@pytest.mark.parametrize("convert", [lambda rows: rows, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("memory", [None, "1MB"])
def test_augment_puts_each_figure_beside_its_row(frame, convert, memory):
    frame = pd.concat(frame.assign(g=frame.g + str(at)) for at in range(40)).assign(fitted=0.0).reset_index(drop=True)
    fit = manyfit.fit(convert(frame), "y + z ~ x", by="g", order="t", window=10, min_rows=5, memory=memory)
    found = pa.table(fit.augment()).to_pandas()
    assert found.columns[: frame.shape[1]].tolist() == frame.columns.tolist()
    wide = pa.table(fit.wide).to_pandas().query("target == 'z'")
    assert_allclose(found.beta_x_z, frame[["g", "t"]].merge(wide, how="left").x)
    assert_allclose(found.fitted_y + found.residual_y, frame.y.where(found.fitted_y.notna()))
    plain = pa.table(manyfit.fit(convert(frame), "z ~ x", by="g", memory=memory).augment())
    assert_allclose(plain["fitted_"].to_numpy() + plain["residual"].to_numpy(), frame.z)


def test_augment_is_of_the_rows_as_they_were_fitted(frame):
    fit = manyfit.fit(frame, "z ~ x", by="g")
    frame["z"] = frame.z.to_numpy()[::-1]
    found = fit.augment()
    assert_allclose(found.fitted + found.residual, found.z)
    with pytest.raises(TypeError, match="in memory"):
        manyfit.fit(pl.from_pandas(frame).lazy(), "z ~ x").augment()


def test_the_summary_suggests_fewer_rows_for_windows_with_gaps(frame):
    assert "`min_rows`" in str(manyfit.fit(frame, "y ~ x", by="g", order="t", window=20).summary)
    assert "min_rows" not in str(manyfit.fit(frame, "y ~ x", by="g", order="t", window=20, min_rows=5).summary)
