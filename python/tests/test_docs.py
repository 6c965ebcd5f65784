"""The examples in the README and the manual run as they stand."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cases import STATED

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
    arguments, shown = re.search(r"\$ cargo run -- (.*?)\n(.*?)\$ ", PAGES[0].read_text("utf-8"), re.DOTALL).groups()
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
    "`--loss`": "--loss huber",
    "`--quantile`": "--quantile 0.5",
    "curve": "--parameters a,b",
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
    "`--predict`": "--predict {folder}/rows.csv",
    "`--save`": "--save {folder}/model",
}
PARTS = {"mixed": " + (1 | firm)", "scan": " + each(z)", "effects": " | s", "instruments": " | w ~ firm"}


def test_the_table_of_what_combines_is_true(command, frame, tmp_path):
    frame.assign(y=frame.y.gt(1).astype(int)).to_csv(rows := tmp_path / "rows.csv", index=False)

    def outcome(pair):
        formula = "y ~ a * exp(b * x)" if "curve" in pair else "y ~ x"
        formula += "".join(part for name, part in PARTS.items() if name in pair)
        flags = [flag.format(folder=tmp_path) for name in pair if name not in PARTS for flag in FEATURES[name].split()]
        flags = ["b" if flag == "x" and "curve" in pair else flag for flag in flags]
        code, _ = command("fit", rows, formula, "--by", "g", "-o", tmp_path / "out.csv", *flags)
        return {0: "yes", 2: "no"}[code]

    assert len(STATED) > 150
    assert {pair: outcome(pair) for pair in STATED} == STATED
