"""What robust errors and a Dataset cost on a grid, beside the plain fit of its arrays."""

from functools import partial

import numpy as np
import xarray as xr

import manyfit
from track import COSTS, Result, Results, agree, timed


def grids() -> Results:
    random = np.random.default_rng(1)
    for times, cells in [(40, 500_000), (480, 50_000)]:
        x, y = np.c_[np.ones(times), np.arange(times)], random.standard_normal((times, cells))
        job = f"{times} times x {cells:,} cells"
        plain, found = timed(partial(manyfit.lstsq, x, y, full=True, device="cpu"))
        robust = timed(partial(manyfit.lstsq, x, y, full=True, se="newey-west", device="cpu"))[0]
        yield Result(COSTS, f"Newey-West in `lstsq`, {job}", "a plain fit", robust, plain, 1 / 4)

        cube = xr.Dataset({"y": (("t", "cell"), y)})
        table = partial(
            lambda cube, **more: manyfit.fit(cube, "y ~ t", along="t", device="cpu", **more).coefficients, cube
        )
        (plain, ours), robust = timed(table), timed(partial(table, se="newey-west"))[0]
        agree(ours["estimate"].T, found.coefficients)
        yield Result(COSTS, f"Newey-West on a Dataset, {job}", "a plain fit", robust, plain, 1 / 4)
