"""Thousands to millions of independent regressions in one call, on any GPU or none.

`fit` takes a frame and a formula, and `load` opens a saved fit.
`lstsq` and `upload` take NumPy arrays; `spark.fit` takes a Spark frame.
"""

from manyfit import spark
from manyfit._arrays import Design, Solution, lstsq, upload
from manyfit._fit import Fit, Summary, fit, load
from manyfit._native import VERSION as __version__
from manyfit._options import Options

__all__ = ["Design", "Fit", "Options", "Solution", "Summary", "__version__", "fit", "load", "lstsq", "spark", "upload"]
