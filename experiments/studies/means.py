"""Each library's private mean behind one signature, for those that are installed.

A mean is `mean(data, size=, epsilon=, lower=, upper=)`, with `rng=` where it can be seeded, and
returns `size` releases. An `upper` of None stands for `max(data)`.
"""

import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit import CommandTarget
from experiments.run import Run

Floats = NDArray[np.float64]
R_SCRIPT = Path(__file__).with_name("laplace_mean.R")
_R_VERSIONS = (
    'cat(as.character(getRversion()), if (requireNamespace("diffpriv", quietly = TRUE)) '
    'as.character(packageVersion("diffpriv")))'
)


@dataclass(frozen=True)
class Library:
    """`neighbours` are those for which it claims ε. A secure generator is not `seeded`."""

    name: str
    mean: Callable[..., Any]
    neighbours: str = "replace"
    seeded: bool = True


def textbook(
    data: Floats,
    *,
    size: int,
    rng: np.random.Generator,
    epsilon: float,
    lower: float,
    upper: float | None,
) -> Floats:
    upper = _upper(data, upper)
    noise = rng.laplace(scale=(upper - lower) / (len(data) * epsilon), size=size)
    return np.asarray(np.clip(data, lower, upper).mean() + noise)


def diffprivlib(
    data: Floats,
    *,
    size: int,
    rng: np.random.Generator,
    epsilon: float,
    lower: float,
    upper: float | None,
) -> Floats:
    library = import_module("diffprivlib")
    state = np.random.RandomState(rng.integers(2**32))
    settings = {"epsilon": epsilon, "bounds": (lower, _upper(data, upper)), "random_state": state}
    # The default accountant remembers every call, which makes each one slower than the last.
    accountants = (library.BudgetAccountant() for _ in range(size))
    return np.array([library.tools.mean(data, accountant=one, **settings) for one in accountants])


def python_dp(
    data: Floats, *, size: int, epsilon: float, lower: float, upper: float | None
) -> Floats:
    bounded_mean = import_module("pydp.algorithms.laplacian").BoundedMean
    bounds, values = {"lower_bound": lower, "upper_bound": _upper(data, upper)}, data.tolist()
    means = (bounded_mean(epsilon=epsilon, dtype="float", **bounds) for _ in range(size))
    return np.array([mean.quick_result(values) for mean in means])


def opendp(data: Floats, *, size: int, epsilon: float, lower: float, upper: float | None) -> Floats:
    dp = import_module("opendp.prelude")
    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T=float, nan=False), len(data)), dp.symmetric_distance()
    mean = space >> dp.t.then_clamp((lower, _upper(data, upper))) >> dp.t.then_mean()
    # Replacing a record removes one and adds one, which is a symmetric distance of 2.
    noisy = mean >> dp.m.then_laplace(mean.map(2) / epsilon)
    return np.array([noisy(data) for _ in range(size)])


def _upper(data: Floats, upper: float | None) -> float:
    return float(data.max()) if upper is None else upper


_IN_PYTHON = {
    "diffprivlib": Library("diffprivlib", diffprivlib),
    "pydp.algorithms.laplacian": Library("python-dp", python_dp, "add-remove", seeded=False),
    "opendp.prelude": Library("OpenDP", opendp, seeded=False),
}


def installed(run: Run) -> Iterator[Library]:
    """The libraries that can run here. The others are recorded as skipped."""
    yield Library("textbook Laplace", textbook)
    for module, library in _IN_PYTHON.items():
        try:
            import_module(module)
        except ImportError as error:
            remedy = "Install dpaudit's extra `libraries`."
            run.skip(library.name, f"It cannot be imported ({error}). {remedy}")
        else:
            yield library
    yield from in_r(run)


def in_r(run: Run) -> Iterator[Library]:
    """R's diffpriv, or else its formula, or nothing. The process ends with the iteration."""
    if (rscript := shutil.which("Rscript")) is None:
        run.skip("R diffpriv", "Rscript is not on the PATH. Install R.")
        return
    asked = subprocess.run([rscript, "-e", _R_VERSIONS], capture_output=True, text=True)
    if asked.returncode or not asked.stdout.split():
        run.skip("R diffpriv", f"Rscript does not run: {asked.stderr.strip()[-200:]}")
        return
    run.versions |= dict(zip(("R", "diffpriv"), asked.stdout.split(), strict=False))
    if "diffpriv" in run.versions:
        name, flags = "R diffpriv", ["diffpriv"]
    else:
        name, flags = "R formula of diffpriv", []
        run.skip("R diffpriv", f"R lacks the package, so the rows of {name!r} stand in for it.")
    with closing(CommandTarget([rscript, str(R_SCRIPT), *flags])) as target:
        yield Library(name, target)
