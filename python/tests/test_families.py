"""Families: a sweep against extra precision, and each way in beside statsmodels."""

import os
import pickle
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from exact_families import Exact, is_separated, mp
from numpy.testing import assert_allclose
from scipy import stats

import manyfit

MODELS = [
    *(("binomial", link) for link in ["logit", "probit", "cloglog", "logit"]),
    ("quasibinomial", "logit"),
    *((family, "log") for family in ["poisson", "quasipoisson", "negative-binomial", "gamma"]),
]


def hard_problem(seed):
    """Shifted and scaled terms, rare events, huge counts, and rows that all but separate."""
    random = np.random.default_rng(seed)
    (family, link), rows, terms = (
        MODELS[seed % len(MODELS)],
        int(random.choice([8, 20, 45, 150])),
        random.integers(1, 4),
    )
    kinds = [
        random.normal,
        random.lognormal,
        lambda size: random.random(size) < 0.2,
        lambda size: random.integers(0, 4, size),
    ]
    x = np.column_stack([kinds[random.integers(4)](size=rows) for _ in range(terms)]).astype(float)
    slopes = random.normal(size=terms) * 10 ** random.uniform(-1, -0.2 if link == "log" else 1.2)
    offset = random.normal(size=rows) * random.choice([0, 0, 1]) + random.choice([0, 0, 0, 20])
    eta = np.minimum(x, 5) @ slopes + offset - offset.mean() + random.uniform(-3, 2)
    weights = random.integers(1, random.choice([2, 2, 5, 1000]), rows).astype(float)
    noise = np.exp(random.normal(size=rows) * random.choice([0.01, 0.3, 1]))
    if link != "log":
        y = random.binomial(weights.astype(int), 1 / (1 + np.exp(-eta))) / weights
        if random.random() < 0.25:
            # The first term separates all rows but one, which passes its neighbour by this much or ties with it.
            order, cut = np.argsort(x[:, 0]), random.integers(2, rows - 2)
            y[order] = np.arange(rows) >= cut
            x[order[cut - 1], 0] = x[order[cut], 0] + random.choice([0, 1]) * 10 ** random.uniform(-12, -1)
    elif family == "gamma":
        y = np.exp(eta) * noise * 10 ** random.uniform(-30, 30)
    else:
        y = random.poisson(np.exp(eta) * noise * random.choice([1, 1, 1e3, 1e8])).astype(float)
    if terms > 1 and random.random() < 0.2:
        x[:, 1] = x[:, 0] + x[:, 1] * 10 ** random.uniform(-6, -1)
    x = (x + np.round(10 ** random.uniform(0, 9, terms)) * (random.random(terms) < 0.25)) * 2.0 ** random.choice(
        [0, 0, 0, 40, -400, 400], terms
    )
    options = [{}, {}, {}, {"se": random.choice(["hc0", "hc2", "hc3"])}, {"ridge": 0.7}, {"elastic_net": 0.05}][
        random.integers(6)
    ]
    return (
        x,
        y,
        weights,
        offset,
        {"family": family, "link": link, **({"firth": True} if seed % len(MODELS) == 3 else options)},
    )


def errors_of(estimates, std_errors, model, exact, options):
    """The relative error of each figure of a fit."""
    theta, width = model.get("theta", np.inf), len(estimates)
    ours = [mp.mpf(value) for value in estimates] + ([mp.log(theta)] if theta < np.inf else [])
    is_penalised, share = (
        "ridge" in options or "elastic_net" in options,
        options.get("elastic_net", 0) * mp.fsum(exact.weights) / 2,
    )
    free = [j for j, value in enumerate(ours) if value or not is_penalised or j == 0 or j == width]
    best = ours
    # The rounding of a huge intercept alone moves every linear predictor, which takes more steps to undo.
    for _ in range(1 if abs(estimates[0]) < 1e7 else 4):
        best = exact.step(best, free, share, share + options.get("ridge", 0))
    if len(free) < len(ours):
        pulls = exact.gradient(best)
        assert all(
            abs(pulls[j]) <= share + 1e-60 * max(abs(row[j]) for row in exact.x) for j in range(width) if j not in free
        )
    figures = exact.figures(best, "none" if is_penalised else options.get("se", "classical"))
    spreads = figures.pop("std_error", [0] * width)
    if is_penalised:
        spreads[0] = 1 / mp.sqrt(mp.fsum(exact.scores(exact.rows(best))[1]))
    else:
        yield from (abs(ours / spread - 1) for ours, spread in zip(std_errors, spreads, strict=True))
    yield from (abs(ours[j] - best[j]) / max(abs(best[j]), spreads[j]) for j in free if j < width)
    yield from (
        abs(model[name] - value) / max(abs(value), 1e-3) for name, value in figures.items() if model[name] != value
    )


def test_no_fit_that_is_ok_has_under_nine_digits_and_separation_is_exact():
    statuses, worst, faults = Counter(), defaultdict(float), []
    devices = ["cpu", "reference", *os.environ.get("MANYFIT_SWEEP_ALSO", "").split()]
    for seed in range(int(os.environ.get("MANYFIT_SWEEP", 72))):
        x, y, weights, offset, options = hard_problem(seed)
        frame = pl.DataFrame(x, [f"x{j}" for j in range(x.shape[1])]).with_columns(y=y, w=weights, o=offset)
        design = np.column_stack([np.ones(len(y)), x])
        sides = ((y == 1) * (options["link"] != "log") - 1 * (y == 0)).tolist()
        is_shrunk = "ridge" in options or "elastic_net" in options
        separated = "firth" not in options and is_separated(design[:, : 1 if is_shrunk else None], sides)
        columns = (
            [[mp.mpf(value) for value in row] for row in design],
            *([mp.mpf(value) for value in own] for own in (y, weights, offset)),
        )
        exact = Exact(options["family"], options["link"], *columns, firth="firth" in options)
        for device in devices:
            fit = manyfit.fit(frame, "y ~ x* + offset(o)", weights="w", device=device, **options)
            model = fit.models.row(0, named=True)
            statuses[model["status"]] += device == "cpu"
            # On a term of this size a penalty is so light that the weights at its optimum can underflow.
            may_stop = is_shrunk and abs(x).max() > 1e100
            if (model["status"] == "separated") != separated or (model["status"] == "not_converged" and not may_stop):
                faults.append((seed, device, model["status"]))
            elif model["status"] == "ok":
                error = float(max(errors_of(*fit.coefficients.select("estimate", "std_error"), model, exact, options)))
                worst[model["route"]] = max(worst[model["route"]], error)
                faults += [] if error <= 1e-9 else [(seed, device, error)]
    print(dict(statuses), dict(worst))
    assert not faults
    assert statuses["ok"] > statuses.total() / 2 and statuses["separated"] > statuses.total() / 20


@pytest.fixture
def trials(frame):
    random = np.random.default_rng(2)
    frame["tries"] = random.integers(0, 9, len(frame))
    chance = 1 / (1 + np.exp(0.3 - 0.8 * frame.x))
    frame["wins"] = random.binomial(frame.tries, chance)
    frame["won"] = random.random(len(frame)) < chance
    frame["visits"] = random.poisson(frame.w * np.exp(1 + 0.4 * frame.x + random.normal(0, 0.5, len(frame))))
    frame.loc[::19, "x"] = np.nan
    return frame


def theirs(rows, formula, family, **options):
    model = smf.glm(formula, rows, family=family, **options)
    return model.fit(model.fit(tol=1e-14).params, tol=1e-14)


def test_every_form_of_a_binomial_target(trials):
    def estimates(frame, target, **options):
        fit = manyfit.fit(frame, f"{target} ~ x", "g", family="binomial", **options)
        return np.array([fit.coefficients["estimate"], fit.coefficients["std_error"]])

    wanted, word = estimates(trials.assign(y=trials.won * 1.0), "y"), trials.won.map({True: "yes", False: "no"})
    trials = trials.assign(
        code=trials.won + 1,
        word=word,
        level=pd.Categorical(word, ["maybe", "yes", "no"]),
        share=trials.wins / trials.tries,
    )
    for target in ["won", "word", "factor(code)", 'I(word == "yes")', "cbind(won, 1 - won)"]:
        assert_allclose(estimates(trials, target), wanted, rtol=1e-9)
    assert_allclose(estimates(pl.from_pandas(trials), "word"), wanted, rtol=1e-9)
    assert_allclose(estimates(trials, "level") * [[-1], [1]], wanted, rtol=1e-9)
    assert_allclose(
        estimates(trials, "cbind(wins, tries - wins)"), estimates(trials, "share", weights="tries"), rtol=1e-9
    )

    both = manyfit.fit(trials, "cbind(wins, tries - wins) + word ~ x + s", "g", family="binomial").models
    rows = (
        trials[(trials.g == "a") & (trials.tries > 0)]
        .dropna(subset="x")
        .assign(losses=lambda own: own.tries - own.wins)
    )
    other = theirs(rows, "wins + losses ~ x + s", sm.families.Binomial())
    figures = both.iloc[0][["n", "deviance", "null_deviance", "log_likelihood", "aic"]].astype(float)
    assert_allclose(figures, [other.nobs, other.deviance, other.null_deviance, other.llf, other.aic], rtol=1e-9)
    assert set(manyfit.fit(trials, "cbind(wins, 2 - tries) ~ x", "g", family="binomial").models.status) == {
        "invalid_target"
    }
    with pytest.raises(ValueError, match=r"two levels.*`p`, `q` and `r`"):
        manyfit.fit(trials, "s ~ x", family="binomial")
    with pytest.raises(ValueError, match='needs `family="binomial"`'):
        manyfit.fit(trials, "cbind(wins, tries) ~ x")


def test_a_saved_model_knows_which_level_is_the_success(trials, tmp_path):
    trials["word"] = trials.won.map({True: "yes", False: "no"})
    fit = manyfit.fit(trials, "word ~ x", "g", family="binomial", link="probit")
    fit.save(tmp_path / "model.parquet")
    new = trials[trials.won & trials.x.notna()].head(9).copy()
    new.loc[new.index[0], "word"] = "unheard of"
    for model in [fit, manyfit.load(tmp_path / "model.parquet"), pickle.loads(pickle.dumps(fit))]:
        found = model.predict(new)
        assert_allclose(found.fitted, fit.rows.fitted[new.index], rtol=1e-12)
        assert_allclose(found.residual, [np.nan, *(1 - found.fitted[1:])], rtol=1e-12)
        assert_allclose(np.array(model.models["deviance"]), fit.models.deviance)


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_rows_bands_diagnostics_and_tests(trials, family):
    trials["amount"] = trials.visits + (family == "gamma")
    options = {"family": family, "weights": "z", "interval": "confidence", "diagnostics": True}
    fit = manyfit.fit(trials, "amount ~ x + s + offset(log(w))", "g", **options)
    rows = trials[trials.g == "b"].dropna(subset="x")
    kind = sm.families.Poisson() if family == "poisson" else sm.families.Gamma(sm.families.links.Log())
    other = theirs(rows, "amount ~ x + s", kind, exposure=rows.w, var_weights=rows.z)
    ours, leverage = fit.rows.loc[rows.index], other.get_hat_matrix_diag(observed=False)
    assert_allclose(ours.fitted, other.mu, rtol=1e-7)
    assert_allclose(ours.residual, rows.amount - other.mu, atol=1e-6)
    assert_allclose(ours.leverage, leverage, rtol=1e-6)
    assert_allclose(ours.std_residual, other.resid_deviance / np.sqrt(other.scale * (1 - leverage)), atol=1e-6)
    assert_allclose(
        ours.cooks_distance, (other.resid_pearson / (1 - leverage)) ** 2 * leverage / (4 * other.scale), atol=1e-6
    )
    margin = np.sqrt(np.einsum("ij,jk,ik->i", other.model.exog, other.cov_params(), other.model.exog))
    critical = stats.norm.ppf(0.975) if family == "poisson" else stats.t.ppf(0.975, other.df_resid)
    assert_allclose(ours.fitted_high, other.mu * np.exp(critical * margin), rtol=1e-6)
    wald = other.wald_test(np.eye(4)[1:3], use_f=family == "gamma", scalar=True)
    test = fit.test("s").query("g == 'b'").iloc[0]
    assert_allclose([test.statistic, test.p_value], [wald.statistic, wald.pvalue], rtol=1e-5)


def test_spilled_parts_agree_on_the_levels_of_the_target(tmp_path):
    random = np.random.default_rng(3)
    frame = pl.DataFrame({"g": np.repeat(np.arange(3000), 60), "x": random.normal(size=180_000)})
    won = (random.logistic(size=180_000) < frame["x"].to_numpy()) | (frame["g"].to_numpy() >= 1500)
    frame.with_columns(y=np.where(won, "yes", "no")).write_parquet(tmp_path / "rows.parquet")
    whole, spilled = (
        manyfit.fit(tmp_path / "rows.parquet", "y ~ x", "g", family="binomial", firth=True, memory=memory)
        for memory in [None, "4MB"]
    )
    assert_allclose(np.array(spilled.wide["Intercept"]), np.array(whole.wide["Intercept"]), rtol=1e-9)
    assert np.array(whole.wide["Intercept"])[1500:].min() > 3
    spilled.save(tmp_path / "model.parquet")
    new = pl.DataFrame({"g": [7], "x": [0.5], "y": ["yes"]})
    assert manyfit.load(tmp_path / "model.parquet").predict(new)["residual"][0] > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"family": "poisson", "link": "probit"}, "only the link log"),
        ({"link": "logit"}, "needs `family`"),
        ({"family": "poisson", "firth": True}, 'needs `family="binomial"`'),
        ({"family": "binomial", "firth": True, "ridge": 1}, "penalty of its own"),
        ({"family": "poisson", "permutations": 10}, "least squares"),
        ({"family": "gamma", "moderate": True}, "least squares"),
        ({"family": "poisson", "interval": "prediction"}, "confidence"),
        ({"family": "tweedie"}, "negative-binomial"),
    ],
)
def test_what_makes_no_sense_is_refused(trials, options, cause):
    with pytest.raises(ValueError, match=cause):
        manyfit.fit(trials, "visits ~ x", **options)


def test_arrays_take_a_family():
    random = np.random.default_rng(4)
    x = np.concatenate([np.ones((6, 80, 1)), random.normal(size=(6, 80, 2))], axis=2)
    y = (random.logistic(size=(6, 80, 2)) < x[..., 1:]).astype(float)
    y[5, :, 1] = x[5, :, 2] > 0
    found = manyfit.lstsq(x, y, family="binomial", full=True)
    other = sm.Logit(y[2, :, 1], x[2]).fit(disp=False, tol=1e-13)
    ours = [found.coefficients[2, :, 1], found.std_errors[2, :, 1], found.p_values[2, :, 1]]
    assert_allclose(ours, [other.params, other.bse, other.pvalues], rtol=1e-8)
    assert found.status[5].tolist() == ["ok", "separated"]
    assert np.isfinite(manyfit.lstsq(x, y, family="binomial", firth=True)).all()
