"""The examples in the README and the manual run as they stand."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(language, code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, (language, code) in enumerate(
        re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
]


@pytest.mark.parametrize(("language", "code"), BLOCKS)
def test_example(language, code, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands = [["-c", code]] if language == "python" else [["-m", *shlex.split(line)] for line in code.splitlines()]
    for command in commands:
        done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_the_readme_shows_what_its_command_prints():
    arguments, shown = re.search(
        r"\$ cargo run --release -- (.*?)\n(.*?)\$ ", PAGES[0].read_text("utf-8"), re.DOTALL
    ).groups()
    command = [sys.executable, "-m", "manyfit", *shlex.split(arguments), "--format=table"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout + done.stderr == shown


# What stands for each heading in the table of what combines.
FEATURES = {
    "weights": "--weights w",
    "`--se`, `--cluster`": "--se hc1",
    "penalties": "--ridge 1",
    "window": "--window 20 --order t",
    "permutations": "--permutations 9",
    "family": "--family poisson",
    "outliers": "--loss huber",
    "`--firth`": "--family binomial --firth",
    "`--hypothesis`": "--hypothesis x",
    "`--adjust`, `--max-p`": "--adjust bh --max-p 1",
    "`--moderate`": "--moderate",
    "`--pool`": "--pool",
    "`--interval`": "--interval confidence --table rows",
    "`--diagnostics`": "--diagnostics --table rows",
    "`wide`, `models`, `rows`, `scores`": "--table scores",
    "`covariance`": "--table covariance",
    "`average`": "--table average",
    "`--predict`": "--predict rows.csv",
    "`--save`": "--save model",
}
PARTS = {"scan": " + each(z)", "effects": " | s", "instruments": " | w ~ firm"}


def test_the_table_of_what_combines_is_true(frame, tmp_path):
    frame.assign(y=frame.y.gt(1).astype(int)).to_csv(tmp_path / "rows.csv", index=False)
    section = (ROOT / "docs/models.md").read_text("utf-8").split("## What combines")[1].split("\n## ")[0]
    lines = re.findall(r"^\|(.*)\|$", re.sub(r"\[(.*?)\]\(.*?\)", r"\1", section), re.MULTILINE)
    heads, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    stated = {(row[0], head): cell for row in rows for head, cell in zip(heads[1:], row[1:], strict=True) if cell}
    commands = {}
    for pair in stated:
        formula = "y ~ x" + "".join(part for name, part in PARTS.items() if name in pair)
        flags = " ".join(FEATURES[name] for name in pair if name not in PARTS)
        commands[pair] = ["manyfit", "fit", "rows.csv", formula, "--by", "g", "-o", "out.csv", *flags.split()]
    # One process runs them all, since starting one takes longer than a fit.
    script = f"from manyfit import _native; print(*map(_native.command, {list(commands.values())}))"
    codes = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout.split()
    assert len(stated) > 150
    assert {pair: {"0": "yes", "2": "no"}[code] for pair, code in zip(stated, codes, strict=True)} == stated
