"""`na=`: further marks for a missing value."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import manyfit

RANDOM, ROWS = np.random.default_rng(0), 60
CLEAN = pd.DataFrame(
    {
        "g": np.arange(ROWS) % 2 * -9,
        "y": RANDOM.normal(size=ROWS).astype("float32").astype(float),
        "x": RANDOM.integers(0, 50, ROWS).astype(float),
        "code": RANDOM.integers(1, 4, ROWS).astype(float),
        "arm": RANDOM.choice(["a", "b"], ROWS),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.permutation(ROWS), "D"),
    }
)
for at, name in enumerate(CLEAN.columns[1:]):
    CLEAN.loc[[at, 11 + 7 * at], name] = None
MARKED = CLEAN.fillna({"y": -999.9, "x": -9, "code": -9, "arm": "ND", "day": pd.Timestamp("1900-01-01")})
MARKS, FORMULA = [-9, -999.9, "ND", "1900-01-01"], "y ~ x + C(code) + arm + day"


def estimates(data, formula=FORMULA, by="g", **options):
    table = manyfit.fit(data, formula, by, **options).coefficients
    return np.array([table["estimate"], table["std_error"], table["n"]])


def test_marks_in_every_format(tmp_path):
    narrow = MARKED.astype({"y": "float32", "x": "int8", "arm": "category"})
    MARKED.to_csv(tmp_path / "points.csv", index=False)
    MARKED.to_csv(tmp_path / "commas.csv", index=False, sep=";", decimal=",")
    CLEAN.to_csv(tmp_path / "words.csv", index=False, na_rep="ND")
    narrow.to_parquet(tmp_path / "narrow.parquet")
    narrow.to_feather(tmp_path / "narrow.arrow")
    for data in [MARKED, narrow, pl.from_pandas(narrow), *tmp_path.iterdir()]:
        # The key -9 stays a group.
        assert_allclose(estimates(data, na=MARKS), estimates(CLEAN), rtol=1e-9, err_msg=str(data))
    assert not np.allclose(estimates(MARKED, "y ~ x"), estimates(CLEAN, "y ~ x"))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x", {"cluster": "code"}),
        ("y ~ day | code", {}),
        ("y ~ 1", {"weights": "x"}),
        ("y ~ lag(x, rows=1)", {"order": "day"}),
        ("arm ~ x", {"family": "binomial"}),
    ],
)
def test_marks_in_every_role_but_keys(tmp_path, formula, options):
    MARKED.to_csv(tmp_path / "marked.csv", index=False)
    for data in [MARKED, tmp_path / "marked.csv"]:
        assert_allclose(estimates(data, formula, na=MARKS, **options), estimates(CLEAN, formula, **options), rtol=1e-9)


def test_marks_in_a_table_larger_than_memory(tmp_path):
    marked, clean = (
        pd.concat([frame] * 3000).assign(g=lambda own: np.arange(len(own)) % 7) for frame in (MARKED, CLEAN)
    )
    marked.to_parquet(tmp_path / "large.parquet", row_group_size=10_000)
    assert not manyfit.fit(tmp_path / "large.parquet", FORMULA, "g", memory="8MB")._model.is_in_memory()
    assert_allclose(estimates(tmp_path / "large.parquet", na=MARKS, memory="8MB"), estimates(clean), rtol=1e-9)


@pytest.mark.filterwarnings("ignore:the matrix .* left out")
@pytest.mark.parametrize("formula", ["m ~ z", "z ~ each(m)", "z ~ m"])
def test_marks_in_a_matrix(tmp_path, formula):
    sheet = pd.DataFrame({"id": [f"s{at}" for at in range(ROWS)], "z": RANDOM.normal(size=ROWS)})
    clean, marked = (frame[["x", "code"]].set_axis(sheet.id).T for frame in (CLEAN, MARKED))
    marked.to_csv(tmp_path / "matrix.csv")
    wanted = estimates(sheet, formula, None, matrix={"m": clean})
    arrays = [marked.to_numpy("int8"), marked.replace(-9, -999.9).to_numpy("float32")]
    for matrix in [marked, marked.reset_index(), tmp_path / "matrix.csv", *arrays]:
        assert_allclose(estimates(sheet, formula, None, matrix={"m": matrix}, na=MARKS), wanted, rtol=1e-9)


def test_new_data_has_the_marks_of_the_fit_and_its_own(tmp_path):
    fit, wanted = manyfit.fit(MARKED, FORMULA, na=MARKS), manyfit.fit(CLEAN, FORMULA).predict(CLEAN).fitted
    other = MARKED.replace({"x": {-9: -1}})
    assert wanted.isna().any()
    for model in [fit, pickle.loads(pickle.dumps(fit))]:
        assert_allclose(model.predict(MARKED).fitted, wanted)
        assert_allclose(model.predict(other, na=-1).fitted, wanted)
    fit.save(tmp_path / "model")
    other.to_csv(tmp_path / "new.csv")
    command = [sys.executable, "-m", "manyfit", "predict", "model", "new.csv", "--na", "-1", "-o", "out.csv"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_allclose(pd.read_csv(tmp_path / "out.csv").fitted, wanted)
