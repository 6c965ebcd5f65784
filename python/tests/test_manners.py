"""Threads, signals and forks."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import manyfit

X = np.random.default_rng(1).normal(size=(300, 50, 3))
INHERITED = {}


def test_threads_may_call_at_once(frame):
    def both(scale):
        return manyfit.lstsq(X, scale * X[..., 0])[0, 0], manyfit.fit(frame, f"I({scale} * x) ~ x", "g").wide.x[0]

    with ThreadPoolExecutor(8) as pool:
        assert_allclose(list(pool.map(both, range(1, 41))), np.arange(1, 41).repeat(2).reshape(-1, 2))


def test_one_fit_s_table_does_not_wait_for_another_s(frame):
    slow, entered, released = manyfit.fit(frame, "y ~ x"), threading.Event(), threading.Event()
    slow._table = lambda _: entered.set() or released.wait(30)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: slow.wide)
        assert entered.wait(30) and len(manyfit.fit(frame, "y ~ x").wide) == 1
        released.set()
        assert waiting.result()


def long_table(rows, terms):
    values = np.random.default_rng(1).normal(size=(terms + 1, rows))
    return pa.table(
        {"y": values[0], "t": np.arange(rows)} | {f"x{at}": values[at + 1] + 9 * values[0] for at in range(terms)}
    )


@pytest.mark.parametrize(
    ("rows", "terms", "options"),
    [
        (200, 2, dict(permutations=10**9)),
        (200_000, 2, dict(order="t", window="expanding", se="hc3")),
        (20_000, 1000, dict(device="reference")),
        (20_000, 1000, dict(device="reference", lasso=1e-6)),
    ],
    ids=str,
)
def test_ctrl_c_stops_a_long_call(frame, rows, terms, options):
    table = long_table(rows, terms)
    # A test run in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer's thread can only send the signal if the call has released the GIL.
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        print(manyfit.fit(table, "y ~ . - t", **{"device": "cpu", **options}).wide)
    # Each would take minutes. The bound leaves room for a busy machine.
    assert time.monotonic() - start < 10
    assert len(manyfit.fit(frame, "y ~ x", "g").wide) == 5


def in_child(device):
    try:
        fresh = manyfit.lstsq(X, X[..., 1], device=device)[0, 1]
    except RuntimeError as error:
        return str(error)
    return fresh, INHERITED["design"].lstsq(X[..., 1])[0, 1], len(INHERITED.pop("fit").models)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_forked_worker_neither_hangs_nor_crashes(frame, device):
    try:
        INHERITED.update(design=manyfit.upload(X, device=device), fit=manyfit.fit(frame, "y ~ x", "g", device=device))
    except RuntimeError:
        if os.environ.get("CI"):
            raise
        pytest.skip("needs a GPU")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_allclose(pool.apply_async(in_child, ["auto"]).get(60), (1, 1, 5))
        assert device == "cpu" or "spawn" in pool.apply_async(in_child, ["gpu"]).get(60)
