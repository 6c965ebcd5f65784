import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def frame():
    """Five shuffled groups of forty rows, with a category, weights, clusters, a time order and gaps."""
    random = np.random.default_rng(1)
    rows = pd.DataFrame({"g": np.repeat(list("edcba"), 40), "t": np.tile(np.arange(40), 5)})
    rows["x"], rows["z"] = random.normal(size=200), random.lognormal(size=200)
    rows["s"], rows["firm"] = random.choice(["p", "q", "r"], 200), random.integers(0, 8, 200)
    rows["w"] = random.uniform(0.5, 2, 200)
    rows["y"] = 1 + 2 * rows.x - np.log(rows.z) + (rows.s == "q") + random.normal(size=200) * rows.z
    rows.loc[::17, "y"] = np.nan
    return rows.sample(frac=1, random_state=1).reset_index(drop=True)


SERVE = """
import json, sys
from manyfit import _native
for line in sys.stdin:
    print("exit", _native.command(json.loads(line)), file=sys.stderr, flush=True)
"""


@pytest.fixture(scope="session")
def command():
    """Runs the command, and returns its exit code and messages.

    One process serves all calls, since starting one takes longer than a fit.
    """
    pipes = dict(stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", SERVE], **pipes) as server:

        def run(*arguments):
            print(json.dumps(["manyfit", *map(str, arguments)]), file=server.stdin, flush=True)
            messages = ""
            for line in server.stderr:
                if line.startswith("exit "):
                    return int(line.split()[1]), messages
                messages += line
            raise RuntimeError(f"the command died: {messages}")

        yield run
