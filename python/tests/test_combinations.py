"""Random combinations of options are refused as the manual says, or give the reference's answer in every way.

MANYFIT_SWEEP sets the number of cases. A failure names its seed, for `cases.draw`.
"""

import os
import pickle
import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet
import pytest
from cases import HEADINGS, OF_ERRORS, SHOWN_IN, STATED, Case, conflicts, draw

import manyfit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEEDS = range(int(os.environ.get("MANYFIT_SWEEP", 200)))
PROMISE = 1e-9
OF_ROWS = ("rows", "scores")
NAMES = ("coefficients", "wide", "models", "average", "tests", "covariance", "variances", "random")
NAMES += (*OF_ROWS, "new rows", "new scores")
OVER_ALL_FITS = {"moderate", "pool", "adjust"}
REFUSAL = "does not combine|needs"
# These say how an answer was found.
UNPROMISED = {"route", "iterations", "condition"}


def table(fit, name, new):
    """One of a fit's tables, or the words in which it is refused."""
    makers = {"scores": fit.scores, "new rows": lambda: fit.predict(new), "new scores": lambda: fit.scores(new)}
    try:
        made = makers.get(name, lambda: getattr(fit, name))()
    except ValueError as refusal:
        return str(refusal)
    if isinstance(made, pl.DataFrame):
        # pyarrow cannot filter polars' own kind of text.
        return made.to_arrow(compat_level=pl.CompatLevel.oldest())
    return pa.Table.from_pandas(made, preserve_index=False) if isinstance(made, pd.DataFrame) else pa.table(made)


def fitted(case, data=None, **changes):
    return manyfit.fit(case.data if data is None else data, case.formula, **case.options | changes)


def to_pandas(table):
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)


def floats(table, name):
    return table[name].cast(pa.float64()).to_numpy()


def labels(table, names):
    return list(zip(*(table[name].cast(pa.string()).to_pylist() for name in names), strict=True)) or [()] * len(table)


def scale(table, name):
    """The size against which each figure of a column is measured."""
    size = np.abs(floats(table, name))
    if name.endswith("p_value"):
        # Its logarithm grows with the square of the statistic.
        return 4 * size * (1 - np.log(np.maximum(size, 1e-300)))
    if name.endswith("std_error"):
        return size
    if name in ("estimate", "conf_low", "conf_high"):
        # Where the error is zero or unknown, the target's rounding is the limit.
        error = floats(table, "std_error")
        return np.fmax(np.fmax(size, np.abs(floats(table, "estimate"))), np.where(error > 0, error, 1e-4))
    if name == "covariance" and "component" not in table.column_names:
        fits = labels(table, table.column_names[: table.column_names.index("term")])
        pairs = list(zip(fits, table["term"].to_pylist(), table["other_term"].to_pylist(), strict=True))
        own = {(fit, a): value for (fit, a, b), value in zip(pairs, size, strict=True) if a == b}
        return 2 * np.fmax(size, [np.sqrt(own[fit, a] * own[fit, b]) for fit, a, b in pairs])
    return np.fmax(size, 1)


@dataclass
class Answer:
    """The reference's tables for a case."""

    case: Case
    tables: dict
    doubtful: set
    """The keys of the groups in which the promise of 9 digits is withdrawn."""

    def compare(self, name, got):
        wanted, options = self.tables[name], self.case.options
        if isinstance(wanted, str) or isinstance(got, str):
            assert type(got) is type(wanted), f"{name}: only one refuses: {got if isinstance(got, str) else wanted}"
            return
        assert got.column_names == wanted.column_names, f"{name} has {got.column_names}"
        if self.doubtful:
            if name == "average" or options.keys() & OVER_ALL_FITS:
                return
            got, wanted = map(self.without_doubt, (got, wanted))
        assert len(got) == len(wanted), f"{name} has {len(got)} rows, not {len(wanted)}"
        for column in wanted.schema:
            if column.name in UNPROMISED:
                continue
            if pa.types.is_floating(column.type):
                ours, theirs = floats(got, column.name), floats(wanted, column.name)
                with np.errstate(invalid="ignore"):
                    is_near = np.isfinite(theirs) & (np.abs(ours - theirs) <= PROMISE * scale(wanted, column.name))
                same = is_near | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            else:
                kind = getattr(column.type, "value_type", column.type)
                ours, theirs = (own[column.name].cast(kind).to_pylist() for own in (got, wanted))
                same = [one == other for one, other in zip(ours, theirs, strict=True)]
            for row in np.flatnonzero(np.logical_not(same))[:1]:
                raise AssertionError(f"{name}: {column.name} is {ours[row]!r} in {wanted.slice(row, 1).to_pylist()}")

    def without_doubt(self, table):
        keys = labels(table, self.case.options.get("by", []))
        return table.filter(np.array([key not in self.doubtful for key in keys], bool))

    def compare_all(self, fit, names=NAMES, restore=lambda name, table: table):
        for name in names:
            got = table(fit, name, self.case.new)
            self.compare(name, got if isinstance(got, str) else restore(name, got))


@cache
def answer(seed):
    """None if the manual says that the case is refused."""
    case = draw(seed)
    if conflicts(case.features):
        return None
    fit = fitted(case, device="reference", check=False)
    tables = {name: table(fit, name, case.new) for name in NAMES}
    doubtful = set()
    for own in (tables[name] for name in ("coefficients", "models", "tests") if not isinstance(tables[name], str)):
        # Of bisquare's several solutions, rounding picks one.
        doubts = ["ill_conditioned", *["not_unique"] * (case.options.get("loss") == "bisquare")]
        is_doubtful = np.isin(own["status"].to_pylist(), doubts)
        if "condition" in own.column_names:
            # It is an estimate, and may fall on the other side of 1e6 on another route.
            is_doubtful |= floats(own, "condition") > 1e5
        doubtful.update(labels(own.filter(is_doubtful), case.options.get("by", [])))
    return Answer(case, tables, doubtful)


def for_all(check):
    """Tries each case that is not refused, and returns what the tries do."""
    returned, failures = [], []
    for seed in SEEDS:
        try:
            if wanted := answer(seed):
                returned.append(check(wanted, wanted.case))
        except Exception as failure:
            failures.append(f"{draw(seed)}\n    {type(failure).__name__}: {str(failure)[:600]}")
    assert not failures, "\n".join(failures)
    return returned


def routes(fit):
    models = table(fit, "models", None)
    return set() if isinstance(models, str) else set(models["route"].to_pylist())


def test_on_the_cpu():
    def check(wanted, case):
        wanted.compare_all(fit := fitted(case, device="cpu"))
        return "cpu" in routes(fit)

    assert np.mean(for_all(check)) > 0.5


@pytest.fixture
def gpu():
    try:
        manyfit.lstsq(np.ones((1, 2, 1)), np.ones((1, 2)), device="gpu")
    except RuntimeError:
        if "CI" in os.environ:
            raise
        pytest.skip("needs a GPU")


def test_on_the_gpu(gpu):
    def check(wanted, case):
        wanted.compare_all(fit := fitted(case, device=["gpu", "gpu-portable"][case.seed % 2]))
        can_show_it = not {"family", "window", "effects", "instruments", "scan"} & set(case.features)
        return "gpu" in routes(fit) if can_show_it else np.nan

    assert np.nanmean(for_all(check)) > 0.5


def unshuffled(order):
    """Restores the table `rows` of a fit to the rows in this order."""

    def restore(name, table):
        if name != "rows":
            return table
        rows = order[table["row"].to_numpy() - 1] + 1
        return table.set_column(table.column_names.index("row"), "row", [rows]).take(np.argsort(rows, kind="stable"))

    return restore


def test_shuffled():
    def check(wanted, case):
        order = np.random.default_rng(case.seed).permutation(len(case.data))
        batches = case.data.take(order).to_batches(max_chunksize=1 + case.seed % 50)
        wanted.compare_all(fitted(case, pa.Table.from_batches(batches)), restore=unshuffled(order))

    for_all(check)


def test_spilled(tmp_path):
    """A long key that is the same in every row makes a small table too large for the least memory."""

    def check(wanted, case):
        by = case.options.get("by", [])
        if "panel" in case.options:
            # The ballast would be a second key, beside which a spilled panel is refused.
            return False
        # The rows of a file whose groups lie together are fitted as they are read.
        keys = [(key, "ascending") for key in [*by, case.options.get("order", "id")]]
        order = pc.sort_indices(case.data, keys).to_numpy().astype(int) if case.seed % 2 else np.arange(len(case.data))
        ballast = "2024".ljust(600_000 // len(case.data))
        data, new = (own.append_column("ballast", [[ballast] * len(own)]) for own in (case.data.take(order), case.new))
        pa.feather.write_feather(data, path := tmp_path / "rows.arrow", compression="uncompressed", chunksize=16)
        # A check would be refused at once where a table is.
        fit = fitted(case, path if case.seed % 4 else data, by=[*by, "ballast"], memory="1MB", check=False)
        compared = 0
        assert not fit._model.is_in_memory()
        for name in NAMES:
            got = table(fit, name, new)
            if isinstance(got, str) and "a group that large" in got:
                continue
            if not isinstance(got, str):
                compared += 1
                got = unshuffled(order)(name, got.drop_columns([] if name == "average" else ["ballast"]))
            # Only the ballast is a key to average over.
            if by or name != "average":
                wanted.compare(name, got)
        return compared > 0

    assert np.mean(for_all(check)) > 0.6


def test_a_group_alone():
    def check(wanted, case):
        if "by" not in case.options or case.options.keys() & OVER_ALL_FITS:
            return False
        key = case.options["by"][0]
        is_own = pc.field(key) == case.data[key].drop_null()[-1]
        try:
            fit = fitted(case, case.data.filter(is_own))
        except ValueError as refusal:
            # A level that the formula names must be in the table.
            assert "has no level" in str(refusal)
            return False
        for name in ("coefficients", "models", "tests", "covariance", "scores"):
            whole, got = wanted.tables[name], table(fit, name, None)
            if not (isinstance(whole, str) or (isinstance(got, str) and "has no level" in got)):
                replace(wanted, tables={name: whole.filter(is_own)}).compare(name, got)
        return True

    assert np.mean(for_all(check)) > 0.3


def test_its_own_rows_as_new_ones():
    def check(wanted, case):
        if not case.options.keys() & {"diagnostics", "voom"} and not conflicts([*case.features, "`--predict`"]):
            wanted.compare("rows", fitted(case).predict(case.data))

    for_all(check)


def test_from_pandas_and_polars():
    def check(wanted, case):
        if case.seed % 2:
            frame, new = pl.from_arrow(case.data).lazy(), pl.from_arrow(case.new)
        else:
            # What a filter leaves has gaps in its index.
            frame, new = to_pandas(case.data), to_pandas(case.new)
            frame = frame.loc[frame.index.repeat(2)].reset_index(drop=True).iloc[::2]
        fit = fitted(case, frame)
        for name in NAMES:
            wanted.compare(name, table(fit, name, new))

    for_all(check)


def test_from_matrices():
    def check(wanted, case):
        matrix, formula, data = {}, case.formula, case.data
        for pattern, name in [("y*", "ys"), ("p?", "ps"), ("c?", "cs")]:
            if pattern in formula:
                names = [own for own in data.column_names if re.fullmatch(pattern[0] + r"\d+", own)]
                matrix[name] = data.select(["id", *names]).to_pandas().set_index("id").T.iloc[:, ::-1]
                formula, data = formula.replace(pattern, name), data.drop_columns(names)
        if matrix:
            names = "variable" if case.seed % 2 else None
            matrix = {name: own.reset_index(names=names) for name, own in matrix.items()} if names else matrix
            wanted.compare_all(fitted(replace(case, formula=formula), data, matrix=matrix, id="id", names=names))
        return bool(matrix)

    assert any(for_all(check))


def test_after_saving(tmp_path):
    def check(wanted, case):
        if conflicts([*case.features, "`--save`"]):
            with pytest.raises(ValueError, match="does not combine"):
                fitted(case).save(tmp_path / "model")
            return
        fitted(case).save(tmp_path / "model")
        fit = manyfit.load(tmp_path / "model")
        fit = pickle.loads(pickle.dumps(fit)) if case.seed % 2 else fit
        wanted.compare_all(fit, [name for name in NAMES if name not in OF_ROWS])

    for_all(check)


def flags(options):
    """Python's options as the command's."""
    options = {
        name: [f"{k}={v}" for k, v in own.items()] if isinstance(own, dict) else own for name, own in options.items()
    }
    options |= {name: ",".join(map(str, own)) for name, own in options.items() if isinstance(own, tuple)}
    listed = ((name, own) for name, value in options.items() for own in (value if isinstance(value, list) else [value]))
    return [f"--{name.replace('_', '-')}" + ("" if own is True else f"={own}") for name, own in listed]


def arguments(case, folder):
    """Writes a case's files, as Parquet or as text from the Continent, and returns the command that fits it."""
    # A process chooses its threads once.
    options = {name: value for name, value in case.options.items() if name != "threads"}
    # In text, a label that is missing stays as it was typed.
    listed = [*options.get("by", []), *options.get("keep", []), options.get("order", "id")]
    is_text = case.seed % 3 > 0 and not any(rows[name].null_count for rows in (case.data, case.new) for name in listed)
    for name, rows in [("data", case.data), ("new", case.new)]:
        if is_text:
            frame = to_pandas(rows).assign(note="café")
            frame.to_csv(folder / name, sep=";", decimal=",", encoding="cp1252", index=False)
            options |= dict(decimal="comma", dates="dmy", encoding="windows-1252")
        else:
            pa.parquet.write_table(rows, folder / name)
    options |= dict(table=case.table, format="arrow", output=folder / "out")
    options |= dict(predict=folder / "new") if "`--predict`" in case.features else {}
    options |= dict(save=folder / "model") if "`--save`" in case.features else {}
    return ["fit", folder / "data", case.formula, *flags(options)]


def test_from_the_command(command, tmp_path):
    def printed(*arguments):
        code, message = command(*arguments)
        assert code == 0, message
        return pa.feather.read_table(tmp_path / "out")

    def check(wanted, case):
        wanted.compare(printed_table(case), printed(*(fit := arguments(case, tmp_path))))
        if "`--save`" in case.features:
            name = case.table if case.table in OF_ROWS else "rows"
            options = {name: case.options[name] for name in ("interval", "keep") if name in case.options}
            options |= dict(table=name, format="arrow", output=tmp_path / "out")
            options |= dict(encoding="windows-1252") if "--decimal=comma" in fit else {}
            wanted.compare(f"new {name}", printed("predict", tmp_path / "model", tmp_path / "new", *flags(options)))

    for_all(check)


def would_not_show(pair):
    """Only the command refuses these, since in Python one fit gives every table."""
    first, second = pair
    return first in SHOWN_IN and (second == "permutations" or (first == "`average`" and second in OF_ERRORS))


def printed_table(case):
    return "new " * ("`--predict`" in case.features) + case.table


def test_the_others_are_refused(command, tmp_path):
    def in_python(case):
        try:
            fit = fitted(case)
            if "`--save`" in case.features:
                fit.save(tmp_path / "model")
            return table(fit, printed_table(case), case.new)
        except ValueError as refusal:
            return str(refusal)

    refused = [case for case in map(draw, SEEDS) if conflicts(case.features)]
    assert len(refused) > len(SEEDS) / 20
    for case in refused:
        code, message = command(*arguments(case, tmp_path))
        assert code == 2 and re.search(REFUSAL, message), case
        assert all(map(would_not_show, conflicts(case.features))) or re.search(REFUSAL, str(in_python(case))), case


def test_every_option_is_drawn():
    cases = [wanted.case for wanted in map(answer, SEEDS) if wanted]
    drawn = {name for case in cases for name in case.options}
    by_the_tests = {"device", "memory", "matrix", "id", "names", "decimal", "dates", "encoding"}
    assert set(manyfit._fit.OPTIONS) - drawn - by_the_tests == {"adapter", "backend"}
    assert {feature for case in cases for feature in case.features} == set(HEADINGS)
    pairs = {pair for case in cases for pair in permutations(case.features, 2)}
    assert {pair for pair, cell in STATED.items() if cell == "yes"} <= pairs
    assert any("^" in way for case in cases for way in case.options.get("cluster", []))
    assert np.mean([not answer(case.seed).doubtful for case in cases]) > 0.8
