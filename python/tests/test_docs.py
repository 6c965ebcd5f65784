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
