"""Keyword arguments on their way to the Rust `Options`, which checks them."""

import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

Family = Literal["binomial", "poisson", "negative-binomial", "gamma", "quasibinomial", "quasipoisson"]
Link = Literal["logit", "probit", "cloglog", "log"]
Strength = float | Sequence[float] | NDArray[np.floating[Any]] | Literal["cv"]


class Machine(TypedDict, total=False):
    """Where to compute."""

    device: Literal["auto", "gpu", "gpu-portable", "cpu", "reference"]
    adapter: str | None
    backend: Literal["vulkan", "metal", "dx12", "gl"] | None
    threads: int | None


class Level(TypedDict, total=False):
    """The confidence level of intervals."""

    level: float


class Testing(Level, total=False):
    """How tests are listed."""

    adjust: Literal["bh", "by", "holm", "bonferroni"] | None
    max_p: float | None
    exponentiate: bool


class Reading(TypedDict, total=False):
    """How input is read."""

    na: str | float | Sequence[str | float] | None
    decimal: Literal["point", "comma"] | None
    dates: Literal["dmy", "mdy"] | None
    encoding: str | None


class Predicting(Level, Reading, total=False):
    """What stands beside fitted values."""

    interval: Literal["confidence", "prediction"] | None
    keep: str | Sequence[str] | None


class Solving(Machine, Level, total=False):
    """The options of `lstsq`."""

    family: Family | None
    link: Link | None
    firth: bool
    loss: Literal["huber", "bisquare"] | None
    quantile: float | None
    se: Literal["classical", "hc0", "hc1", "hc2", "hc3", "newey-west", "ar1"]
    lags: int | None


class Options(Solving, Testing, Predicting, total=False):
    """The options of `manyfit fit`, with underscores. `None` stands for the default."""

    weights: str | None
    matrix: Mapping[str, Any] | None
    id: str | None
    names: str | None
    cluster: str | Sequence[str] | None
    order: str | None
    window: int | str | timedelta | None
    step: int | str | timedelta | None
    panel: str | None
    min_rows: int | None
    half_life: float | str | timedelta | None
    parameters: str | Sequence[str] | None
    start: Mapping[str, float | str] | None
    lower: Mapping[str, float] | None
    upper: Mapping[str, float] | None
    ridge: Strength | None
    lasso: Strength | None
    elastic_net: Strength | None
    folds: int | str | None
    l1_ratio: float | None
    non_negative: bool
    standardize: bool
    permutations: int | None
    test: str | Sequence[str] | None
    seed: int | None
    hypothesis: str | Sequence[str] | None
    moderate: bool
    voom: bool
    ml: bool
    pool: bool
    diagnostics: bool
    check: bool
    memory: int | str | None


def names(value: object) -> list[str]:
    """One name or several, as a list."""
    if value is None:
        return []
    return [str(name) for name in value] if isinstance(value, Iterable) and not isinstance(value, str) else [str(value)]


def encode(options: Mapping[str, Any], known: Iterable[str], **internal: object) -> tuple[str, int]:
    """The options as JSON, and the number of threads, where 0 is one for each core. Matrices travel apart."""
    if unknown := options.keys() - known:
        raise TypeError(f"unexpected option {min(unknown)!r}; the options are {', '.join(known)}")
    given = {name: _plain(name, value) for name, value in options.items() if value is not None and name != "matrix"}
    threads = operator.index(given.pop("threads", 0))
    if not 0 <= threads <= 4096:
        raise ValueError(f"threads must be from 1 to 4096, not {threads}")
    return json.dumps(given | internal, allow_nan=False), threads


def _plain(name: str, value: Any) -> Any:
    if name in ("by", "cluster", "test", "hypothesis", "keep", "na"):
        return names(value)
    if name == "parameters":
        return value.split(",") if isinstance(value, str) else names(value)
    if name in ("start", "lower", "upper"):
        return _by_parameter(name, value)
    if name in ("ridge", "lasso", "elastic_net") and not isinstance(value, str) and np.ndim(value) > 0:
        return np.asarray(value, float).tolist()
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    if name in ("window", "step", "half_life", "memory"):
        return str(value)
    if name in ("se", "adjust", "family", "link", "loss") and isinstance(value, str):
        return value.lower().replace("_", "-")
    return value.item() if hasattr(value, "item") else value


def _by_parameter(option: str, values: Any) -> list[tuple[str, float | str]]:
    """Starts or bounds as pairs. `None` and an infinite bound stand for none."""
    if not hasattr(values, "items"):
        raise TypeError(f"`{option}` must be a dict such as {{'k': 0.1}}, not {type(values).__name__}")
    pairs: list[tuple[str, float | str]] = []
    for name, value in values.items():
        if isinstance(value, str) and option == "start":
            pairs.append((str(name), value))
        elif value is not None and value != {"lower": -math.inf, "upper": math.inf}.get(option):
            if isinstance(value, str) or not math.isfinite(value):
                raise ValueError(f"`{option}` of `{name}` must be a finite number, not {value!r}")
            pairs.append((str(name), float(value)))
    return pairs
