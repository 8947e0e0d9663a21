"""How a library's mechanisms tell a trace what they do. This is all that an adapter needs.

    @replaces("a_library.mechanisms", "Laplace.randomise")
    def laplace(original, self, value):
        return add_noise(value, "laplace", self.sensitivity / self.epsilon)

The replacement runs only while a trace does, and only if the target has imported that module. It
must return what the library would, from the distribution that the library really uses.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import wraps
from typing import Any, Literal, TypeVar, cast

import numpy as np

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.trace import distributions
from dpaudit.audit.trace.additions import followed
from dpaudit.audit.trace.tape import ADAPTER_ENTRIES, CallSite, Tape, generator_at, playing

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
Noise = Literal["laplace", "gaussian", "discrete laplace", "discrete gaussian"]

REPLACEMENTS: dict[tuple[str, str], Callable[[Any], Any]] = {}
"""For each module and name, what makes the stand-in from the original."""

# The integral is exact for twice as many candidates, and close for thousands.
_MOST_NODES = 200
_CONTINUOUS = {"laplace": distributions.LAPLACE, "gaussian": distributions.GAUSSIAN}
_DISCRETE = {
    "discrete laplace": distributions.discrete_laplace,
    "discrete gaussian": distributions.discrete_gaussian,
}


def replaces(module: str, name: str) -> Callable[[F], F]:
    """Put a function in the place of `name`, which is `function` or `Class.method` in `module`.

    It is called with the original, and then with the original's arguments.
    """

    def register(replacement: F) -> F:
        def make(original: Any) -> Any:
            def stand_in(*args: Any, **keywords: Any) -> Any:
                tape = playing()
                if tape is None or tape.site() is None:
                    return original(*args, **keywords)
                before = len(tape.draws)
                return _followed(replacement(original, *args, **keywords), tape, before)

            ADAPTER_ENTRIES.add(stand_in.__code__)
            return wraps(original)(stand_in)

        REPLACEMENTS[module, name] = make
        return replacement

    return register


def _followed(result: Any, tape: Tape, before: int) -> Any:
    """Some code asks a library for noise on 0, and adds that to its own value."""
    if tape.follows_noise and type(result) is float and len(tape.draws) == before + 1:
        draw = tape.draws[-1]
        if not (draw.distribution.is_coin or np.any(draw.location)) and list(draw.result) == [
            result
        ]:
            return followed(result, tape, draw)
    return result


def add_noise(value: Any, noise: Noise, scale: Any) -> Any:
    """`value` plus independent noise on each of its numbers: a float, or an array of floats.

    The scale is b in e^(−|x|/b), or σ in e^(−x²/2σ²), and may be 0. Continuous noise also takes one
    scale for each number. Clamping, rounding and thresholds are for the adapter to apply.
    """
    if noise not in _CONTINUOUS and noise not in _DISCRETE:
        known = ", ".join([*_CONTINUOUS, *_DISCRETE])
        raise InputError(f"An adapter asked for {noise!r} noise. Choose from: {known}.")
    if not np.all(np.asarray(scale) >= 0):
        raise InputError("An adapter gave a scale that is not a number of at least 0.")
    if noise in _CONTINUOUS:
        distribution = _CONTINUOUS[noise]
    else:
        distribution, scale = _DISCRETE[noise](float(scale) or 1.0), float(scale > 0)
    tape, site = _caller()
    with tape.paused():
        draw = tape.draw(site, distribution, np.shape(value), value, scale, by_library=True)
    return draw.result.reshape(np.shape(value)).copy() if np.ndim(value) else float(draw.result[0])


def add_laplace_within(value: float, scale: float, low: float, high: float) -> float:
    """Laplace noise that is drawn again until the result lies in a range that holds `value`."""
    tape = _caller()[0]
    if not tape.redraws:
        tape.within_bounds = True
        return float(min(low + abs(add_noise(value, "laplace", scale) - low), high))
    draws = tape.draws
    while not low <= (noisy := add_noise(value, "laplace", scale)) <= high:
        if draws[-1].move is not None:
            draws[-1].move[:] = 0  # A draw that is thrown away costs nothing.
    if scale and (twin := draws[-1].recorded) and (move := draws[-1].move) is not None:
        # The chance to be kept differs between the two values, which adds to the loss.
        values = np.array([value, np.ravel(twin.location)[0]]).clip(low, high)
        kept = -np.expm1((low - values) / scale) - np.expm1((values - high) / scale)
        move += np.sign(move) * scale * abs(np.log(kept[0] / kept[1]))
    return float(noisy)


def select(weights: Any) -> int:
    """An index, with a chance in proportion to its weight."""
    tape, site = _caller()
    with tape.paused():
        return int(tape.draw(site, distributions.choice(weights), (), by_library=True).result[0])


def select_between(ends: Any, weights: Any) -> float:
    """A uniform number between two of the rising `ends`. Each gap has a weight."""
    tape, site = _caller()
    law = distributions.piecewise(*(np.asarray(one, np.float64) for one in (ends, weights)))
    with tape.paused():
        return float(tape.draw(site, law, (), by_library=True).result[0])


def account(
    name: str,
    inputs: Any,
    sample: Callable[[np.random.Generator], T],
    epsilon: Callable[[Any], float],
) -> T:
    """What `sample` gives, for a mechanism whose pure ε against other `inputs` can be worked out.

    That goes into the bill, and decides no verdict.
    """
    tape, site = _caller()
    with tape.paused():
        draw = tape.draw(site, distributions.Accounted(name, np.asarray), (), by_library=True)
        if draw.recorded and draw.recorded.accounted:
            others, output = draw.recorded.accounted
            draw.move = np.array([epsilon(others)])
        else:
            output = sample(generator_at(draw.result))
        draw.accounted = deepcopy(inputs), output
    return cast(T, deepcopy(output))


def permute_and_flip(scores: Any) -> int:
    """The first index, in a random order, that passes a coin of chance e^(its score − the best)."""
    chances = np.exp(np.subtract(scores, np.max(scores), dtype=np.float64))
    # Each has a uniform time of arrival, and wins if all that came before it fail.
    nodes, widths = np.polynomial.legendre.leggauss(min(len(chances) // 2 + 1, _MOST_NODES))
    failing = np.log1p(-np.outer((nodes + 1) / 2, chances))
    return select(chances * (widths @ np.exp(failing.sum(axis=1, keepdims=True) - failing)))


def seeded_by(generator: Any) -> None:
    """Say that the library would draw from this NumPy generator, whose state may be shared."""
    tape, site = _caller()
    if tape.reads_generators:
        with tape.paused():
            tape.marks.append((site, generator.random()))


def untraced(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call the library for its checks or for the form of its result, whose noise is not used."""
    with _caller()[0].paused():
        return function(*args, **keywords)


def unseen(what: str) -> None:
    """Say that `what` is about to draw noise that the adapter cannot describe. Reports name it."""
    tape, site = _caller()
    tape.unseen.add((what, site))


def _caller() -> tuple[Tape, CallSite]:
    tape = playing()
    if tape is None or (site := tape.site()) is None:
        raise InputError("An adapter may draw only inside a function marked with @replaces.")
    return tape, site
