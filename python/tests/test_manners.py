"""Threads, signals and forks."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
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


def test_ctrl_c_stops_a_long_call(frame):
    # A test run in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer's thread can only send the signal if the call has released the GIL.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        manyfit.fit(frame, "y ~ x + z", "g", permutations=10**9, device="cpu")
    assert time.monotonic() - start < 30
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
