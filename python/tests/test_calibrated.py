"""CR2 and AR(1) errors against their definitions, voom, exponentiated tables, and the lines on unsafe tests."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import manyfit

pytestmark = pytest.mark.filterwarnings("ignore:.*are unsafe")

EXAMPLES = Path(__file__).parents[2] / "examples"
DEVICES = ["cpu", "reference"]


def panel(seed, units=9, rows=90):
    """Clusters of unequal sizes in no order, of which a third are treated from some year on."""
    random = np.random.default_rng(seed)
    data = pd.DataFrame({"unit": np.arange(rows) % units, "t": np.arange(rows)})
    data["year"] = np.where(data.t < units, 0, random.integers(0, 4, rows))
    data.loc[2 * rows // 3 :, "unit"] = 1
    data["x"], data["w"] = random.normal(size=rows), random.lognormal(size=rows)
    data["d"] = ((data.unit % 3 == 0) & (data.year > 0)) * 1.0
    data["y"] = data.x + random.normal(size=units)[data.unit] + random.normal(size=rows)
    data.loc[5, "y"] = np.nan
    return data.sample(frac=1, random_state=seed)


def cr2(data, design, weights):
    """The error and the degrees of freedom of a combination, from the n x n matrices of their definition."""
    roots = np.sqrt(data.w.to_numpy())
    influence = np.linalg.pinv(design * roots[:, None])
    annihilator = np.eye(len(data)) - design * roots[:, None] @ influence
    own, vectors = np.pad(weights, (0, design.shape[1] - len(weights))) @ influence, []
    for rows in data.groupby("unit").indices.values():
        values, basis = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        basis = basis[:, values > 1e-10]
        vectors.append(annihilator[:, rows] @ (basis / np.sqrt(values[values > 1e-10])) @ basis.T @ own[rows])
    products = np.array(vectors) @ np.array(vectors).T
    return np.linalg.norm(vectors @ (data.y.to_numpy() * roots)), np.trace(products) ** 2 / (products**2).sum()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("effects", [[], ["unit"], ["year"], ["unit", "year"]])
@pytest.mark.parametrize(("units", "rows"), [(9, 90), (60, 400)])
def test_cr2_is_that_of_the_model_with_dummies(device, effects, units, rows):
    data = panel(units, units, rows)
    used = data.dropna()
    design = np.column_stack([used.x, used.d, np.ones(len(used)), *(pd.get_dummies(used[own]) for own in effects)])
    expected = np.array([cr2(used, design, weights) for weights in ([1, 0], [0, 1], [2, -1])])
    dummies = "y ~ x + d" + "".join(f" + C({own})" for own in effects)
    for formula in {dummies, " | ".join(filter(None, ["y ~ x + d", " + ".join(effects)]))}:
        fit = manyfit.fit(data, formula, weights="w", cluster="unit", se="hc2", device=device)
        found, test = fit.coefficients.set_index("term").loc[["x", "d"]], fit.test("2 * x - d")
        assert set(found.status) == {"ok"}
        assert_allclose(np.vstack([found[["std_error", "df"]], test[["std_error", "df_resid"]]]), expected, rtol=1e-9)
        assert_allclose(found.p_value, 2 * stats.t.sf(abs(found.statistic), found.df), rtol=1e-9)
        assert_allclose(found.conf_high - found.estimate, stats.t.ppf(0.975, found.df) * found.std_error, rtol=1e-9)


@pytest.mark.parametrize("device", DEVICES)
def test_cr2_has_no_error_for_one_treated_cluster(device):
    data = panel(1).assign(d=lambda data: data.unit == 0)
    found = manyfit.fit(data, "y ~ x + d", cluster="unit", se="hc2", device=device).coefficients
    assert list(found.status) == ["ok", "ok", "no_errors"]
    assert list(found.df.isna()) == [False, False, True]


def test_cr2_by_row_is_hc2():
    by_row, hc2 = (manyfit.fit(panel(2), "y ~ x + d", se="hc2", cluster=own).coefficients for own in ("t", None))
    assert_allclose(by_row.std_error, hc2.std_error, rtol=1e-11)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("groups", "rows"), [(20, 40), (1, 700)])
def test_ar1_counts_fewer_rows(device, groups, rows):
    random = np.random.default_rng(3)
    noise = random.normal(size=(rows, groups))
    for t in range(1, rows):
        noise[t] += np.linspace(0.6, -0.3, groups) * noise[t - 1]
    data = pd.DataFrame({"g": np.tile(np.arange(groups), rows), "t": np.repeat(np.arange(rows), groups)})
    data = data.assign(y=np.where(data.t == 7, np.nan, noise.ravel()), w=random.uniform(1, 2, len(data)))
    options = dict(by="g", order="t", weights="w", device=device)
    found = manyfit.fit(data.sample(frac=1, random_state=0), "y ~ t", se="ar1", **options)
    plain = manyfit.fit(data, "y ~ t", **options)
    residuals = (plain.rows.residual * np.sqrt(data.w)).dropna().groupby(data.g)
    r = residuals.apply(lambda own: max(own.to_numpy()[1:] @ own.to_numpy()[:-1] / (own @ own), 0)).to_numpy()
    df = np.repeat((rows - 1) * (1 - r) / (1 + r) - 2, 2)
    assert_allclose(found.coefficients.df, df, rtol=1e-9)
    assert_allclose(found.coefficients.std_error, plain.coefficients.std_error * np.sqrt((rows - 3) / df), rtol=1e-9)
    assert_allclose(found.test("t").p_value, found.coefficients.p_value[1::2], rtol=1e-9)
    assert_allclose(found.models.f_p_value, found.coefficients.p_value[1::2], rtol=1e-9)


def test_ar1_with_under_one_degree_of_freedom_has_no_errors():
    data = pd.DataFrame({"t": np.arange(30), "y": np.cos(np.arange(30) / 30 * 2 * np.pi)})
    found = manyfit.fit(data, "y ~ t", order="t", se="ar1").coefficients
    assert set(found.status) == {"no_errors"} and found[["std_error", "df"]].isna().all(axis=None)


@pytest.fixture
def counts():
    """The example's samples, with a column for each gene."""
    genes = pd.read_csv(EXAMPLES / "counts.tsv", sep="\t", index_col=0).T
    return pd.read_csv(EXAMPLES / "samples.csv").join(genes, on="sample")


@pytest.mark.parametrize("device", DEVICES)
def test_voom_gives_what_edger_and_limma_print(counts, device):
    fit = manyfit.fit(counts, "gene* ~ arm + age", voom=True, device=device)
    found = fit.coefficients.query("term == 'arm[treated vs control]'").set_index("target")
    assert found.status.value_counts().to_dict() == {"ok": 114, "too_few_counts": 6}
    printed = [[2.1194085408, 10.6129844708, 2.998264404e-16], [-0.1761540158, -0.8617540557, 0.3917515388]]
    assert_allclose(found.loc[["gene1", "gene50"], ["estimate", "statistic", "p_value"]], printed, rtol=1e-6)
    assert fit.summary.dropped_rows == 0


def test_voom_analyses_each_group_alone(counts):
    other = counts.assign(**counts.filter(like="gene").iloc[::-1].reset_index(drop=True) // 3)
    other.loc[2, "age"] = np.nan
    data = pd.concat([counts.assign(cell="a"), other.assign(cell="b"), counts[:1].assign(cell="c")])
    for memory in (None, "2MB"):
        both = manyfit.fit(
            data.sample(frac=1, random_state=0), "gene* ~ arm + age", by="cell", voom=True, memory=memory
        )
        for cell, alone in [("a", counts), ("b", other.dropna())]:
            found = both.coefficients.query(f"cell == '{cell}'").drop(columns="cell").reset_index(drop=True)
            assert_frame_equal(found, manyfit.fit(alone, "gene* ~ arm + age", voom=True).coefficients, rtol=1e-8)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"gene3": [4, -1, *range(10)]}, {}, "`gene3` is -1 in sample 2"),
        ({"gene3": [4, 5, np.nan, *range(9)]}, {}, "`gene3` is missing in sample 3"),
        ({f"gene{at}": range(12) for at in range(1, 121)}, {}, "sample 1 has none"),
        ({}, {"family": "poisson"}, "does not combine with `family`"),
        ({}, {"moderate": True}, "moderated already"),
        ({}, {"exponentiate": True}, "log2"),
    ],
)
def test_voom_refuses(counts, change, options, message):
    with pytest.raises(ValueError, match=message):
        manyfit.fit(counts.assign(**change), "gene* ~ arm", voom=True, **options)


def test_what_has_no_meaning_is_refused(counts, tmp_path):
    with pytest.raises(ValueError, match="normalised values"):
        manyfit.fit(counts, "gene* ~ arm", voom=True).predict(counts)
    fit = manyfit.fit(panel(1), "y ~ x + d", cluster="unit", se="hc2")
    with pytest.raises(ValueError, match="no joint tests"):
        fit.test("x, d")
    fit.save(tmp_path / "model")
    with pytest.raises(ValueError, match="need the clusters"):
        manyfit.load(tmp_path / "model").test("x - d")


@pytest.mark.parametrize("options", [{"voom": True}, {"se": "ar1", "order": "age"}, {"se": "hc2", "cluster": "sample"}])
def test_degrees_of_freedom_are_saved(counts, options, tmp_path):
    fit = manyfit.fit(counts, "gene* ~ arm", **options)
    fit.save(tmp_path / "model")
    assert "gene1" in fit.report()
    loaded = manyfit.load(tmp_path / "model")
    for name in ("coefficients", "models"):
        assert_frame_equal(getattr(loaded, name).to_pandas(), getattr(fit, name), check_dtype=False)


@pytest.mark.parametrize("more", [{}, {"pool": True, "adjust": "bh"}, {"pool": True, "memory": "2MB"}])
def test_exponentiating_changes_only_estimates_and_intervals(frame, more):
    options = dict(by="g", family="binomial", hypothesis="x - z", **more)
    plain, found = (manyfit.fit(frame, "I(y > 1) ~ x + z", exponentiate=own, **options) for own in (False, True))
    for name in ("coefficients", "tests", "average", "wide"):
        table = getattr(plain, name)
        changed = table.filter(["estimate", "conf_low", "conf_high", "pooled_estimate", "Intercept", "x", "z"])
        assert_frame_equal(getattr(found, name), table.assign(**np.exp(changed)), rtol=1e-12)


def cautions(data, formula, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = manyfit.fit(data, formula, **options)
        notes = len(fit.coefficients) and fit.summary.notes
    assert set(notes) <= {str(warning.message) for warning in caught}
    return [note for note in notes if "unsafe" in note]


@pytest.fixture(scope="module")
def series():
    """300 groups of 120 rows, with well-behaved columns and their awkward twins."""
    random, count = np.random.default_rng(4), 36_000
    data = pd.DataFrame({"g": np.arange(count) // 120, "t": np.arange(count) % 120})
    data["x"], data["y"], data["zero"] = *random.normal(size=(2, count)), 0.0
    data["count"], data["rare"] = random.poisson(3, count), random.poisson(0.05, count)
    data["revenue"], data["reads"] = random.gamma(0.5, 50, count), random.negative_binomial(2, 0.004, count)
    data["smooth"] = data.y.ewm(alpha=0.2).mean()
    return data.assign(carrier=(data.t < 3) * 1.0, many=data.t // 2, few=data.t // 20, treated=(data.t < 6) * 1.0)


@pytest.mark.parametrize(
    ("formula", "options", "remedy"),
    [
        ("revenue ~ x", {"family": "poisson"}, '300 fits are unsafe; use `family="quasipoisson"`'),
        ("revenue ~ x | few", {"family": "poisson"}, "quasipoisson"),
        ("reads ~ x", {"family": "negative-binomial", "by": ["g", "few"]}, "`voom`"),
        ("y ~ carrier", {"se": "hc1"}, "300 fits are unsafe; use CR2"),
        ("y ~ x + each(carrier)", {"se": "hc3"}, "CR2"),
        ("y ~ treated", {"cluster": "many"}, "CR2"),
        ("y ~ x", {"cluster": "few"}, "CR2"),
        ("smooth ~ t", {"order": "t"}, 'about 300 fits are unsafe; use `se="ar1"`'),
        ("smooth ~ t", {"order": "t", "se": "newey-west", "memory": "4MB"}, "ar1"),
        ("reads ~ x", {"moderate": True}, "`voom`"),
        ("y + zero ~ x", {"moderate": True}, "leave those targets out"),
        ("count + rare ~ x", {"family": "poisson"}, None),
        ("I(y > 1) ~ x", {"family": "binomial", "se": "hc1"}, None),
        ("revenue ~ x", {"family": "poisson", "cluster": "many"}, None),
        ("reads ~ x", {"family": "negative-binomial"}, None),
        ("y ~ x + t", {"se": "hc1"}, None),
        ("y ~ x + each(count)", {"se": "hc1"}, None),
        ("y ~ treated", {"cluster": "many", "se": "hc2"}, None),
        ("y ~ t", {"order": "t"}, None),
        ("smooth ~ t", {"order": "t", "se": "ar1"}, None),
        ("y + count ~ x", {"moderate": True}, None),
    ],
)
def test_a_line_says_when_tests_are_unsafe(series, formula, options, remedy):
    found = cautions(series, formula, **{"by": "g"} | options)
    assert [remedy in line for line in found] == [True] if remedy else found == []


def test_the_command_and_the_report_have_that_line(series, command, tmp_path):
    series.to_parquet(data := tmp_path / "series.parquet")
    outputs = ["-o", tmp_path / "out.csv", "--report", tmp_path / "page.html"]
    code, messages = command("fit", data, "revenue ~ x", "--by", "g", "--family", "poisson", *outputs)
    assert code == 0 and messages.count("use --family quasipoisson") == 1
    assert (tmp_path / "page.html").read_text("utf-8").count("use --family quasipoisson") == 1


def test_voom_leaves_out_a_sample_that_lacks_a_label():
    random = np.random.default_rng(0)
    counts = pd.DataFrame(random.poisson(random.lognormal(4, 1, 50), (9, 50))).add_prefix("gene")
    rows = counts.assign(arm=[*"abab", None, *"abab"])
    whole, complete = (manyfit.fit(own, "gene* ~ arm", voom=True).coefficients for own in (rows, rows.dropna()))
    pd.testing.assert_frame_equal(whole, complete)
    assert set(whole.n) == {8}
