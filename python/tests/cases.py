"""Seeded tables that are small and awkward, each with a random combination of options."""

import re
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path

import numpy as np
import pyarrow as pa

ERRORS, TABLES = "`--se`, `--cluster`", "`wide`, `models`, `rows`, `scores`"
OF_ERRORS = (ERRORS, "`--moderate`")
LOSS, QUANTILE = "`--loss`", "`--quantile`"
BINOMIAL = ("binomial", "quasibinomial")
WITH_VOOM = {"weights", "mixed", "`--hypothesis`", "`--adjust`, `--max-p`", "`--pool`", "`covariance`", "`average`"}


def what_combines():
    """The manual's table: for each pair of its headings, "yes" or "no"."""
    page = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")
    section = page.split("## What combines")[1].split("\n## ")[0]
    lines = re.findall(r"^\|(.*)\|$", re.sub(r"\[(.*?)\]\(.*?\)", r"\1", section), re.MULTILINE)
    heads, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    return {(row[0], head): cell for row in rows for head, cell in zip(heads[1:], row[1:], strict=True) if cell}


STATED = what_combines()
HEADINGS = sorted({heading for pair in STATED for heading in pair})
ALLOWED = [pair for pair, cell in STATED.items() if cell == "yes"]

# The tables in which an option shows. The command prints one, so it must suit them all.
SHOWN_IN = {
    "`--hypothesis`": {"tests"},
    "`--adjust`, `--max-p`": {"coefficients", "tests", "average"},
    "`--pool`": {"coefficients", "average"},
    "`--interval`": {"rows"},
    "`--diagnostics`": {"rows"},
    "`--predict`": {"rows", "scores"},
    TABLES: {"wide", "models", "rows", "scores"},
    "`covariance`": {"covariance"},
    "`average`": {"average"},
}


def conflicts(features):
    """The pairs among them that the table refuses, and the notes under it."""
    of_average = {("`average`", own): "yes" if "`--pool`" in features else "no" for own in OF_ERRORS}
    stated = STATED | of_average
    return [pair for pair in permutations(features, 2) if stated.get(pair) == "no"]


class Dice:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def some(self, probability, **options):
        return {name: value for name, value in options.items() if self.chance(probability)}


@dataclass
class Case:
    seed: int
    features: list[str]
    """Headings of the manual's table."""
    table: str
    """The one that the command is to print."""
    formula: str = ""
    options: dict = field(default_factory=dict)
    data: pa.Table = field(default=None, repr=False)
    new: pa.Table = field(default=None, repr=False)


def draw(seed):
    dice = Dice(seed)
    # Four seeds in five take their turn with the pairs that the table allows.
    pair = ALLOWED[(seed - seed // 5) % len(ALLOWED)] if seed % 5 < 4 else ()
    case = Case(seed, *features(dice, pair))
    # voom is no heading, since it has only some of the tables.
    is_voom = not pair and case.table not in SHOWN_IN[TABLES] and not conflicts(case.features)
    case.features = [own for own in case.features if own in WITH_VOOM or not is_voom]
    case.options = options(dice, case) | ({"voom": True} if is_voom else {})
    case.formula = formula(dice, case)
    family = "voom" if is_voom else case.options.get("family")
    shape = dict(family=family, keys=dice.pick(np.array(list("qzbxkmae")), np.arange(8) * 37 % 11))
    # A screen takes many targets.
    shape["targets"] = dice.pick(2, 2, 25) if "scan" in case.features else 25 if is_voom else 2
    case.data, case.new = (rows(dice, groups, **shape) for groups in (dice.pick(2, 3, 5, 7), 8))
    return case


def features(dice, pair):
    """The pair, more headings that mostly go together, and a table in which they all show."""
    chosen, tables = [], ["coefficients", *sorted(set.union(*SHOWN_IN.values()))]
    is_careless = not pair and dice.chance(0.6)
    for heading in [*pair, *dice.random.permutation(HEADINGS).tolist()]:
        more = [heading, "family"] if heading == "`--firth`" else [heading]
        left = [table for table in tables if table in SHOWN_IN.get(heading, tables)]
        is_possible = left and not {"`--predict`", "`--diagnostics`"} <= {heading, *chosen}
        if (heading in pair or dice.chance(0.4)) and is_possible and (is_careless or not conflicts(chosen + more)):
            chosen, tables = sorted({*chosen, *more}), left
    # Any other table is a heading of its own, or goes with one.
    is_plain = "coefficients" in tables
    return chosen, "coefficients" if is_plain else dice.pick(*tables)


def options(dice, case):
    has, pick, some = set(case.features), dice.pick, dice.some
    drawn = some(0.2, level=0.8) | some(0.1, check=True, threads=1, na=["2023"])
    if dice.chance(0.85) or has & {"`--pool`", "`average`"}:
        drawn["by"] = pick(["g"], ["g"], ["g", "half"])
    if "weights" in has:
        drawn["weights"] = pick("w", "w", "sqrt(z)")
    if ERRORS in has:
        kinds = ["hc0", "hc1", *([] if LOSS in has else ["newey-west"])]
        kinds += [] if has & {LOSS, "effects", "instruments"} else ["hc2", "hc3"]
        clusters = pick(["firm"], ["firm", "season"], ["season^s"], ["firm", "season^flag"])
        drawn |= pick({"se": pick(*kinds)}, {"cluster": clusters})
        is_least_squares = not has & {LOSS, "family", "curve"}
        if is_least_squares and "se" in drawn and dice.chance(0.3):
            drawn |= {"se": "ar1", "order": pick("t", "stamp")}
        elif is_least_squares and len(drawn.get("cluster", [])) == 1:
            drawn |= {} if has & {"instruments", "`--interval`", "`--hypothesis`"} else some(0.7, se="hc2")
    if drawn.get("se") == "newey-west":
        drawn |= {"order": pick("t", "stamp")} | some(0.5, lags=pick(0, 2, 50))
    elif case.table == "average" and "`--pool`" not in has and dice.chance(0.3):
        drawn |= {"by": ["season"], "lags": 1}
    if "penalties" in has:
        # A family is fitted anew at each strength, in each fold of each window.
        choices = [] if "effects" in has else [(0.003, 0.04, 0.7), *([] if has & {"family", "window"} else ["cv"] * 2)]
        size = pick(0.001, 0.05, 2.0, *choices, *choices)
        penalty = pick({"ridge": size}, {"lasso": size}, {"elastic_net": size} | some(0.5, l1_ratio=0.3), {})
        drawn |= penalty | some(0.3, standardize=True, non_negative=True) if penalty else {"non_negative": True}
        if penalty and size in choices:
            drawn |= some(0.6, folds=pick(3, "firm"))
        if not has & {"family", "curve"}:
            drawn |= some(0.25, lower={"x": -0.1}, upper={"x": 0.4})
    if "mixed" in has:
        drawn |= some(0.3, ml=True)
    if "window" in has:
        drawn["order"] = order = drawn.get("order") or pick("t", "stamp")
        lengths = ["12", "expanding", *(["20d", "1mo"] if order == "stamp" else [])]
        drawn |= {"window": pick(*lengths)} | some(0.6, min_rows=pick(3, 8))
        drawn |= some(0.3, half_life=pick("5", "9d" if order == "stamp" else "2.5"))
        drawn |= some(0.3, step=pick("4", "1w" if order == "stamp" else "9"))
    if "permutations" in has:
        drawn |= {"permutations": pick(19, 130)} | some(0.6, seed=7) | ({"test": ["x"]} if case.seed % 2 else {})
    if "`--firth`" in has:
        drawn |= {"family": "binomial", "firth": True}
    elif {"family", "curve"} <= has:
        drawn["family"] = "poisson"
    elif "family" in has:
        drawn["family"] = pick(*BINOMIAL, "poisson", "quasipoisson", "negative-binomial", "gamma")
        drawn |= some(0.5, link=pick("probit", "cloglog") if drawn["family"] in BINOMIAL else "log")
    if "curve" in has:
        drawn["parameters"] = ["a", "k"]
        drawn |= some(0.3, start=pick({"k": 0.4}, {"a": 1, "k": 0.5}), lower={"k": 0.25}, upper={"a": 5, "k": 2})
    if LOSS in has:
        drawn["loss"] = pick("huber", "bisquare")
    if QUANTILE in has:
        drawn["quantile"] = pick(0.5, 0.25, 0.9)
    if "`--adjust`, `--max-p`" in has:
        adjust, most = {"adjust": pick("bh", "by", "holm", "bonferroni")}, {"max_p": pick(0.1, 0.7)}
        drawn |= pick(adjust, most, adjust | most)
    if case.table in ("coefficients", "tests", "average") and "family" in has:
        drawn |= some(0.3, exponentiate=True)
    if "`--interval`" in has:
        drawn["interval"] = "confidence" if has & {"family", QUANTILE} else pick("confidence", "prediction")
    if case.table == "rows":
        drawn |= some(0.4, keep=pick(["id"], ["firm", "s"]))
    drawn |= {name: True for name in ("moderate", "pool", "diagnostics") if f"`--{name}`" in has}
    return drawn


def formula(dice, case):
    """Also gives the case the options that depend on its terms."""
    has, pick, drawn = set(case.features), dice.pick, case.options
    terms = ["log(z)", "u", "s", "flag", "stamp", "C(season)", "x:s", "z * flag", "I(x^2)", "p?", "offset(log(z) / 4)"]
    terms += ["I(x > 0)", "s:flag", "I(t / 10)", "weekday(stamp)", "C(quarter(stamp))"]
    if "window" not in has:
        terms += ["poly(z, 2)", "ns(z, df=3)", "scale(z)", "poly(stamp, 2)", "scale(z):s"]
    chosen = ["x", *dice.random.choice(terms, pick(0, 1, 1, 2, 2, 3), replace=False)]
    if dice.chance(0.15):
        order = drawn.setdefault("order", pick("t", "stamp"))
        chosen.append(pick("lag(x)" if order == "t" else 'lag(x, "1d")', "lag(z, rows=2)", "lag(s, rows=1)"))
        drawn |= dice.some(0.4, panel="g") if drawn.get("by") == ["g"] else {}
    if "curve" in has:
        chosen = [
            pick("a * exp(k * x)", "a * z^k", "a * plogis(k * x + (s == 'b'))", "a * exp(k * ifelse(flag, x, e))")
        ]
        chosen += [f"0 * {lag}" for lag in ["lag(z, rows=2)"] if "order" in drawn]
    if "voom" in drawn:
        chosen = [term for term in chosen if "offset" not in term]
    if "mixed" in has:
        chosen.append(pick("(1 | firm)", "(x || firm)", "(x | firm)", "(1 | firm) + (1 | half)", "(1 | firm/flag)"))
    if "scan" in has:
        chosen.append(pick("each(c?)", "each(c?)", "each(c?) * s", "each(log(c? + 1)):z"))
    if "`--hypothesis`" in has:
        tests = ["x = 1", "2 * x - 1", *(f"x, {term}" for term in chosen[1:] if term in ("u", "s", "stamp", "x:s"))]
        tests = ["k = 1", "log(2) / k", "a, exp(k) = 2"] if "curve" in has else [*tests, "exp(x) - 1"]
        drawn["hypothesis"] = [pick(*tests), pick(*tests, *(["s[b] - s[c]"] * 3 if "s" in chosen else []))]
    targets = ["y*"] if "voom" in drawn else ["y1", "y1", "y1 + y2", "y*"]
    if drawn.get("family") in BINOMIAL:
        targets += ["cbind(hits, tries - hits)", "answer", "I(e > 0)"]
    bars = [pick("firm", "firm + season", "season^s", "firm + season + s")] if "effects" in has else []
    bars += [pick("e ~ i1", "e ~ i1 + i2", "e + e:z ~ i1 * i2")] if "instruments" in has else []
    return " | ".join(
        [f"{pick(*targets)} ~ {' + '.join(chosen)}{' - 1' * (dice.chance(0.12) and 'curve' not in has)}", *bars]
    )


def rows(dice, groups, family, keys, targets):
    """Rows in no order. Some groups are tiny, lack a level or a key, or have a term that others explain."""
    random = dice.random
    lengths = [40, *(dice.pick(1, 2, 3, 5, 8, 15, 25, 25, 40, 60) for _ in range(groups - 1))]
    group, count = np.repeat(np.arange(groups), lengths), sum(lengths)
    x, u, e, i1, i2, p1, p2 = random.normal(size=(7, count))
    kind, level = random.integers(0, 6, groups)[group], random.integers(0, 3, count)
    level = np.select([group == 0, kind == 2, kind == 3], [level, np.maximum(level, 1), 2], level)
    t, tries = np.cumsum(random.choice([1, 1, 1, 3], count)), random.integers(0, 6, count)
    linear = 0.5 * x + 0.3 * (level == 1) + 0.2 * e
    share = 1 / (1 + np.exp(-linear))
    target = {
        None: lambda: np.where(random.random(groups)[group] < 0.04, 1 + 2 * x, linear + random.standard_t(3, count)),
        "binomial": lambda: random.binomial(1, share),
        "quasibinomial": lambda: random.binomial(4, share) / 4,
        "voom": lambda: random.negative_binomial(
            9, 9 / (9 + random.lognormal(4, 2) * np.exp(linear * random.random()))
        ),
        "gamma": lambda: random.gamma(3, np.exp(linear)),
    }.get(family, lambda: random.negative_binomial(3, 1 / (1 + np.exp(linear))))
    weights = random.lognormal(size=count) * random.choice([1, 0, -1], count, p=[0.958, 0.04, 0.002])
    columns = dict(x=x, z=random.lognormal(0, 0.5, count), u=np.select([kind == 0, kind == 1], [2 * x + 1, 3], u))
    columns |= dict(e=e + i1 + 0.5 * i2, i1=i1, i2=i2, p1=p1, p2=p2, w=weights, t=t)
    columns |= dict(s=np.array(list("abc"))[level], flag=random.random(count) < 0.4)
    columns |= dict(firm=random.integers(0, 6, count), season=random.integers(2020, 2024, count))
    columns |= dict(stamp=np.datetime64("2024-01-13T09:30", "us") + t * np.timedelta64(1, "D"))
    columns |= dict(tries=tries, hits=random.binomial(tries, share))
    columns |= dict(answer=np.where(random.random(count) < share, "yes", "no"))
    columns |= {f"c{at + 1}": random.binomial(2, share, count) * 1.0 for at, share in enumerate([0.4, 0.03, 0.2])}
    columns |= {f"y{at + 1}": target() * 1.0 for at in range(targets)}
    gaps = dice.pick(0, 0.01, 0.05)
    table = {
        "id": [f"row{at}" for at in range(count)],
        "g": pa.array(keys[group], mask=(group == 1) & dice.chance(0.3)),
        "half": group % 2 * random.integers(0, 2, count),
    }
    table |= {name: pa.array(values, mask=random.random(count) < gaps) for name, values in columns.items()}
    table |= {name: values for name, values in columns.items() if family == "voom" and name[0] == "y"}
    return pa.table(table).take(random.permutation(count))
