"""Mixed models against the textbook's dense formulas in 60 digits, and in each of Python's interfaces."""

from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from mpmath import mp

import manyfit


def sample(seed, ratio):
    random = np.random.default_rng(seed)
    a = np.repeat(np.arange(6), [2, 6, 3, 5, 2, 4])
    rows = pd.DataFrame({"a": a, "b": a // 2, "c": random.integers(0, 3, len(a)), "w": random.lognormal(size=len(a))})
    rows["x"] = random.normal(size=len(a))
    rows["stamp"] = 1.7e9 + np.round(3600 * rows.x)
    of_a, slopes, of_b, of_c = np.sqrt(ratio) * random.normal(size=(4, 6))
    rows["y"] = of_a[a] + slopes[a] * rows.x * (seed % 2) + of_b[rows.b] + of_c[rows.c] * (seed == 4)
    rows["y"] += random.normal(size=len(a))
    return rows


def trace(left, right):
    return mp.fsum(left[i, j] * right[j, i] for i in range(left.rows) for j in range(left.rows))


@pytest.mark.parametrize("ratio", [9, 1e8])
@pytest.mark.parametrize(
    ("seed", "term", "random", "ml"),
    [
        (0, "x", "(1 | a)", False),
        (1, "stamp", "(stamp | a)", False),
        (2, "x", "(1 | a) + (1 | b)", True),
        (4, "x", "(1 | a) + (1 | c)", False),
        (3, "x", "(x || a)", True),
    ],
)
def test_the_textbook_formulas(seed, term, random, ml, ratio):
    rows = sample(seed, ratio)
    fit = manyfit.fit(rows, f"y ~ {term} + {random}", weights="w", ml=ml)
    assert fit.models.status.item() == "ok"
    with mp.workdps(60):
        column = {"Intercept": [1.0] * len(rows), term: rows[term].tolist()}
        x, y = mp.matrix([*column.values()]).T, mp.matrix(rows.y.tolist())

        def dummies(factor, name):
            return mp.diag(column[name]) * mp.matrix(pd.get_dummies(rows[factor]).astype(int).values.tolist())

        # The targets' covariance is linear in the variances.
        directions, variances = [], mp.matrix(fit.variances.covariance.tolist())
        for own in fit.variances[:-1].itertuples():
            half = dummies(own.component, own.term) * dummies(own.component, own.other_term).T
            directions.append(half if own.term == own.other_term else half + half.T)
        directions.append(mp.diag([1 / mp.mpf(weight) for weight in rows.w]))

        # Newton's steps from our answer give the exact one.
        for _ in range(3):
            inverse = (
                sum((own * size for own, size in zip(directions, variances, strict=True)), mp.zeros(len(rows))) ** -1
            )
            covariance = (x.T * inverse * x) ** -1
            projection = inverse - inverse * x * covariance * x.T * inverse
            scores, traced = projection * y, [(inverse if ml else projection) * own for own in directions]
            moved = [own * scores for own in directions]
            gradient = mp.matrix(
                [trace(own, mp.eye(len(rows))) - (scores.T * to)[0] for own, to in zip(traced, moved, strict=True)]
            )
            hessian = mp.zeros(len(directions))
            for i, j in combinations_with_replacement(range(len(directions)), 2):
                hessian[i, j] = hessian[j, i] = 2 * (moved[i].T * projection * moved[j])[0] - trace(
                    traced[i], traced[j]
                )
            variances -= hessian**-1 * gradient

        def assert_near(ours, exact, errors):
            for own, wanted, error in zip(ours, exact, errors, strict=True):
                assert abs(own - wanted) <= 1e-9 * max(abs(wanted), error)

        assert_near(fit.variances.covariance, variances, [0] * len(directions))
        influence, errors = covariance * x.T * inverse, [mp.sqrt(covariance[at, at]) for at in range(2)]
        slopes = [mp.matrix([(influence * own * influence.T)[at, at] for own in directions]) for at in range(2)]
        freedoms = [error**4 / (own.T * hessian**-1 * own)[0] for error, own in zip(errors, slopes, strict=True)]
        assert_near(fit.coefficients.estimate, influence * y, errors)
        assert_near([*fit.coefficients.std_error, *fit.coefficients.df], errors + freedoms, [0] * 4)
        free = len(rows) - 2 * (not ml)
        deviance = (
            free * mp.log(2 * mp.pi) - mp.log(mp.det(inverse) * (1 if ml else mp.det(covariance))) + (y.T * scores)[0]
        )
        assert_near(fit.models.log_likelihood, [-deviance / 2], [1])

        known = {(own.component, own.term, own.other_term): variances[own.Index] for own in fit.variances.itertuples()}
        for (factor, name), ours in fit.random.groupby(["component", "term"]):
            shared = mp.zeros(len(rows), len(ours))
            for other in column:
                shared += dummies(factor, other) * known.get((factor, name, other), known.get((factor, other, name), 0))
            explained = shared.T * inverse * shared
            errors = [mp.sqrt(known[factor, name, name] - explained[at, at]) for at in range(len(ours))]
            assert_near([*ours.estimate, *ours.std_error], [*(shared.T * scores), *errors], errors * 2)


def test_a_dataset_has_the_tables_of_its_cells():
    random = np.random.default_rng(0)
    donor = np.repeat(list("abcdef"), 4)
    values = random.normal(size=(3, 24)) + 2 * np.repeat(random.normal(size=(3, 6)), 4, axis=1)
    data = xr.Dataset({"y": (("level", "scan"), values), "donor": ("scan", donor)}, {"level": [850, 500, 200]})
    alone = manyfit.fit(pd.DataFrame({"y": values[1], "donor": donor}), "y ~ (1 | donor)")
    for own in (data, data.chunk(level=2)):
        fit = manyfit.fit(own, "y ~ (1 | donor)", along="scan")
        np.testing.assert_allclose(fit.random.estimate.sel(level=500).squeeze(), alone.random.estimate)
        assert list(fit.random.level_.values) == list("abcdef")
        variance = fit.variances.covariance.sel(level=500, component="donor", term="Intercept", other_term="Intercept")
        np.testing.assert_allclose(variance, alone.variances.covariance[0])


def test_voom_keeps_its_weights_and_filter():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"donor": np.repeat(np.arange(8), 3), "x": random.normal(size=24)})
    means = random.lognormal(4, 2, 80) * np.exp(0.3 * random.normal(size=(8, 80)))[rows.donor]
    rows = rows.join(pd.DataFrame(random.poisson(means * random.gamma(9, 1 / 9, means.shape))).add_prefix("g"))
    plain, mixed = (manyfit.fit(rows, f"g* ~ x{more}", voom=True, check=True) for more in ("", " + (1 | donor)"))
    status = mixed.coefficients.status
    assert set(status) == {"ok", "at_bound", "too_few_counts"}
    assert list(status == "too_few_counts") == list(plain.coefficients.status == "too_few_counts")
    # Without a variance between the donors, it is weighted least squares with tests of its own.
    ours, theirs = (fit.coefficients[status == "at_bound"] for fit in (mixed, plain))
    np.testing.assert_allclose(ours.estimate, theirs.estimate, rtol=1e-9)
    np.testing.assert_allclose(ours.df, 22)


def test_the_report_names_the_random_terms(frame, tmp_path):
    page = manyfit.fit(frame, "y ~ x + (x || firm)", by="g", adjust="bh").report(tmp_path / "fit.html")
    assert "linear mixed model" in page and "(1 + x || firm)" in page and "Satterthwaite" in page
