"""New data, saved in the ways that people save files, gives the clean predictions or a message."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import manyfit


def spelled(layout):
    return lambda dates: dates.dt.strftime(layout)


def digits(layout):
    return lambda dates: dates.dt.strftime(layout).astype(int)


# By column, the ways in which tools rewrite it. Those before `None` lose nothing, and a file of them must be read.
REWRITES = {
    "day": [
        lambda dates: dates.dt.date,
        lambda dates: dates.astype("M8[s]"),
        lambda dates: dates.astype("M8[ns]").dt.tz_localize("UTC"),
        None,
        *map(spelled, ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%B %d, %Y", "%Y-%m-%dT%H:%M:%SZ"]),
        *map(digits, ["%Y%m%d", "%Y"]),
        lambda dates: (dates - pd.Timestamp("1899-12-30")).dt.days,
        lambda dates: (dates - pd.Timestamp("1970-01-01")).dt.days.astype(float),
        lambda dates: dates.astype("M8[ms]").astype("int64"),
        lambda dates: dates - pd.Timestamp("1899-12-30"),
    ],
    "year": [
        lambda years: years.astype(float),
        lambda years: years.astype("Int16"),
        None,
        lambda years: years.astype(str),
        lambda years: pd.to_datetime(years.astype(str)),
        lambda years: pd.to_datetime(years.astype(str)).dt.date,
        lambda years: pd.to_datetime(years.astype(str)).dt.strftime("%d.%m.%Y"),
        # As pandas and spreadsheets misread a year, when they are told that it is a date.
        pd.to_datetime,
        lambda years: pd.to_datetime(years, unit="D", origin="1899-12-30"),
    ],
    "month": [
        lambda months: months.astype(float),
        None,
        *(
            lambda months, rewrite=rewrite: rewrite(pd.to_datetime(months.astype(str), format="%Y%m"))
            for rewrite in [*map(spelled, ["%Y-%m", "%b-%Y", "%b-%y", "%Y-%m-%d"]), *map(digits, ["%Y%m%d", "%y%m"])]
        ),
    ],
}
MODELS = [
    ("day", "y ~ day + x", {}),
    ("day", "y ~ poly(day, 2)", {}),
    ("day", "y ~ lag(x, '1d')", {"order": "day"}),
    ("day", "y ~ lag(x, rows=1)", {"order": "day"}),
    ("day", "y ~ x + I(day == '{day}')", {}),
    ("day", "y ~ 1", {"by": "day"}),
    ("year", "y ~ year", {}),
    ("year", "y ~ x", {"by": "year"}),
    ("year", "y ~ x | year", {}),
    ("year", "y ~ x + C(year)", {}),
    ("month", "y ~ lag(x)", {"order": "month"}),
]


def held(frame, path, way):
    """A frame as a file or as another library's frame."""
    if way == "pandas":
        return frame
    if way == "polars":
        return pl.from_pandas(frame)
    path = path.with_suffix(".parquet" if way == "parquet" else ".csv")
    if way == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False, **({"sep": ";", "decimal": ","} if way == "semicolons" else {}))
    return path


WAYS = ["csv", "semicolons", "parquet", "pandas", "polars"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("column", "formula", "options"), MODELS)
def test_new_data_is_never_silently_misread(column, formula, options, seed, tmp_path):
    random, steps = np.random.default_rng([seed, len(formula)]), np.arange(40)
    day = pd.Timestamp("2019-01-01") + pd.to_timedelta(random.integers(2000) + steps, "D")
    old = pd.DataFrame({"day": day, "year": 2015 + steps // 8, "month": 202001 + steps // 12 * 100 + steps % 12})
    old["x"], old["y"] = random.normal(size=(2, 40))
    # Few rows often leave open whether the day or the month comes first.
    start = random.integers(30)
    new, formula = old[start : start + random.integers(3, 11)], formula.format(day=day[start + 1].date())
    wanted = manyfit.fit(old, formula, **options).predict(new).fitted
    assert wanted.notna().sum() >= 2

    fit = manyfit.fit(held(old, tmp_path / "old", random.choice(WAYS)), formula, **options)
    fit.save(tmp_path / "model")
    models, rewrites, refused = [fit, manyfit.load(tmp_path / "model")], REWRITES[column], 0
    for index, rewrite in enumerate(rewrites):
        for way in WAYS if rewrite else []:
            data = held(new.assign(**{column: rewrite(new[column])}), tmp_path / "new", way)
            try:
                found = models[random.integers(2)].predict(data)
            except ValueError as error:
                assert f"`{column}`" in str(error) and index > rewrites.index(None), (index, way)
                refused += 1
            else:
                # A label may not be found, as with 2016.0 beside a decimal comma, and then its status says so.
                is_unseen = np.isin(found["status"].to_numpy(), ["unseen_group", "unseen_level"])
                assert not is_unseen.any() or (column, index) == ("year", 0) or index > rewrites.index(None)
                fitted = found["fitted"].to_numpy()
                assert_allclose(fitted, wanted.mask(is_unseen), rtol=1e-8, err_msg=f"rewrite {index} as {way}")
    assert refused
