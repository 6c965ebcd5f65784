"""On data with no effect, the tests of each recipe hold their level. With -s this prints the table in accuracy.md."""

import os

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import manyfit

pytestmark = pytest.mark.filterwarnings("ignore:.*are unsafe")

# Each simulation makes so many families of tests.
FAMILIES = int(os.environ.get("MANYFIT_SWEEP", 40))
TESTS = 50


def slope(fit, term):
    table = fit.coefficients
    return table[table.term == term].p_value.to_numpy()


def grouped(rows):
    count = FAMILIES * TESTS
    return pd.DataFrame({"g": np.repeat(np.arange(count), rows), "t": np.tile(np.arange(rows), count)})


def genes(random):
    """Three samples against three, whose libraries differ in depth."""
    means = np.exp(random.normal(5, 1.5, (1, 1000))) * random.uniform(0.5, 2, (FAMILIES * 6, 1))
    sizes = random.chisquare(20, 1000) / 20 / 0.05
    counts = pd.DataFrame(random.negative_binomial(sizes, sizes / (sizes + means))).add_prefix("y")
    data = counts.assign(g=np.arange(len(counts)) // 6, arm=list("aaabbb") * FAMILIES, depth=counts.sum(axis=1))
    plain = manyfit.fit(data, "y* ~ arm + offset(log(depth))", by="g", family="negative-binomial")
    return [slope(fit, "arm[b vs a]") for fit in (manyfit.fit(data, "y* ~ arm", by="g", voom=True), plain)]


def sessions(random):
    """500 users in each experiment, with several sessions each."""
    users = grouped(500)
    users["arm"], users["before"] = random.choice(["control", "b"], len(users)), random.gamma(4, 5, len(users))
    users["mean"] = users.before * random.gamma(4, 1 / 4, len(users))
    data = users.loc[users.index.repeat(1 + random.poisson(2, len(users)))]
    data = data.assign(spend=random.gamma(2, data["mean"] / 2))
    model = 'spend ~ C(arm, ref="control") + scale(before)'
    fits = [manyfit.fit(data, model, by="g", **errors) for errors in ({"cluster": "t"}, {"se": "hc3"})]
    return [fit.test("100 * arm[b] / Intercept").p_value.to_numpy() for fit in fits]


def trends(random):
    """70 years, with a lag-one autocorrelation of 0.5."""
    values = random.normal(size=(90, FAMILIES, TESTS))
    for year in range(1, 90):
        values[year] += 0.5 * values[year - 1]
    cube = xr.Dataset({"y": (("year", "lat", "lon"), values[20:])}, {"year": np.arange(1955, 2025)})
    fits = [manyfit.fit(cube, "y ~ I(year / 10)", along="year", se=se) for se in ("ar1", "newey-west")]
    return [fit.coefficients.isel(term=1).p_value.to_numpy() for fit in fits]


def prices(random):
    """Two years of weekly units, which vary more than Poisson's, at an elasticity of -1."""
    data = grouped(104)
    data["price"], data["promo"] = random.uniform(2, 4, len(data)), random.random(len(data)) < 0.3
    data["units"] = random.negative_binomial(10, 10 / (10 + 300 / data.price * (1 + 0.3 * data.promo)))
    choices = [{"family": "quasipoisson", "se": "hc3"}, {"family": "poisson"}]
    fits = [manyfit.fit(data, "units ~ log(price) + promo", by="g", **options) for options in choices]
    return [fit.test("log(price) = -1").p_value.to_numpy() for fit in fits]


def few_clusters(random):
    """Three treated clusters of twelve, with ten rows each."""
    data = grouped(120).assign(unit=lambda data: data.t // 10, treated=lambda data: data.t // 10 // 9)
    data["y"] = random.normal(size=len(data)) + np.repeat(random.normal(size=len(data) // 10), 10)
    return [slope(manyfit.fit(data, "y ~ treated", by="g", cluster="unit", se=se), "treated") for se in ("hc2", None)]


def markers(random):
    """300 samples, and markers with 2% gaps."""
    dosages = np.where(random.random((TESTS, 300)) < 0.02, np.nan, random.binomial(2, 0.3, (TESTS, 300)))
    matrices = {"snps": dosages, "genes": random.normal(size=(FAMILIES, 300))}
    table = manyfit.fit(pd.DataFrame({"age": random.uniform(20, 70, 300)}), "genes ~ each(snps) + age", matrix=matrices)
    return [table.coefficients.sort_values("target").p_value.to_numpy()]


def risk_prices(random):
    """120 months of 20 stocks, whose market has no premium."""
    betas, market = random.uniform(0.5, 1.5, 20), random.normal(0, 4, (FAMILIES * TESTS, 120, 1))
    returns = {"ret": (market * betas + random.normal(0, 8, (len(market), 120, 20))).reshape(len(market), -1)}
    data = pd.DataFrame({"month": np.repeat(np.arange(120), 20), "beta": np.tile(betas, 120)})
    average = manyfit.fit(data, "ret ~ beta", by="month", matrix=returns).average
    return [average[average.term == "beta"].p_value.to_numpy()]


def rates(p_values):
    """The share of tests that reject at 5%, and that of the families in which Benjamini and Hochberg find anything."""
    families = [np.sort(own[~np.isnan(own)]) for own in p_values.reshape(FAMILIES, -1)]
    discovers = [(own <= 0.05 * np.arange(1, len(own) + 1) / len(own)).any() for own in families]
    return np.mean(np.concatenate(families) < 0.05), np.mean(discovers)


@pytest.mark.parametrize("simulate", [genes, sessions, trends, prices, few_clusters, markers, risk_prices])
def test_a_recipe_holds_its_level(simulate):
    (size, false_discoveries), *plain = all_rates = list(map(rates, simulate(np.random.default_rng(1))))
    print(f"\n| {simulate.__name__} |", *(f"{rate:.1%} |" for pair in all_rates for rate in pair))
    assert 0.02 <= size <= 0.075
    # With no effect, every discovery is false. Three standard errors allow for the number of families.
    assert false_discoveries <= 0.05 + 3 * np.sqrt(0.05 * 0.95 / FAMILIES)
    assert all(other > 0.075 for other, _ in plain), "the simulation must be one that the plain method fails"
