"""OpenDP. A measurement runs in Rust, but records the calls that built it.

So the adapter takes a measurement apart. Its transformations run in the library, and only the noise
comes from the trace.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from dpaudit.audit.trace.adapter import (
    add_noise,
    permute_and_flip,
    replaces,
    select,
    unseen,
    untraced,
)
from dpaudit.audit.trace.adapters.opendp_polars import private_frame

Arguments = Mapping[str, Any]

_COMPOSITORS = ("adaptive_composition", "sequential_composition", "fully_adaptive_composition")
_RANDOM_TRANSFORMATIONS = ("impute_uniform_float", "ordered_random")
# Noise on a finer grid of floats is continuous, as far as any attack but one on low bits can tell.
_FINEST_GRID = -30
_data_of: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""What each compositor was given, on which it answers later queries."""


def _recipe(built: Any) -> tuple[str, Arguments]:
    call = getattr(built, "__opendp_dict__", {})
    return call.get("__function__", "").removeprefix("make_"), call.get("__kwargs__", {})


def _invoke(original: Any, measurement: Any, arg: Any) -> Any:
    return _measured(measurement, arg)


def _ask(original: Any, queryable: Any, query: Any) -> Any:
    if queryable not in _data_of:
        unseen("an OpenDP queryable")
        return original(queryable, query)
    untraced(original, queryable, query)  # It refuses a query that is over the budget.
    return _measured(query, _data_of[queryable])


def _transform(original: Any, transformation: Any, arg: Any) -> Any:
    for name, given in _steps(transformation):
        cuts = name == "resize" and (len(arg) > given["size"] or "Insert" in str(given["MO"]))
        shuffles = name == "stable_lazyframe" and "shuffle" in given["lazyframe"].explain()
        if cuts or shuffles or name in _RANDOM_TRANSFORMATIONS:
            unseen(f"OpenDP's make_{name}")
    return original(transformation, arg)


for _method in ("__call__", "invoke"):
    for _kind, _replacement in {
        "Measurement": _invoke,
        "Odometer": _invoke,
        "Queryable": _ask,
        "OdometerQueryable": _ask,
        "Transformation": _transform,
    }.items():
        replaces("opendp.mod", f"{_kind}.{_method}")(_replacement)


@replaces("opendp.core", "measurement_function")
def _bare_function(original: Any, this: Any) -> Any:
    unseen("the bare function of an OpenDP measurement")
    return original(this)


def _steps(transformation: Any) -> Iterator[tuple[str, Arguments]]:
    name, given = _recipe(transformation)
    if name == "chain_tt":
        yield from (*_steps(given["transformation0"]), *_steps(given["transformation1"]))
    else:
        yield name, given


def _measured(measurement: Any, arg: Any) -> Any:
    name, given = _recipe(measurement)
    if name == "chain_mt":
        return _measured(given["measurement1"], given["transformation0"](arg))
    if name == "chain_pm":
        function = _recipe(given["postprocess1"])[1].get("function", given["postprocess1"])
        return function(_measured(given["measurement0"], arg))
    if name in ("composition", "basic_composition"):
        return [_measured(part, arg) for part in given["measurements"]]
    if "measurement" in given and name != "select_private_candidate":
        return _measured(given["measurement"], arg)  # Only its privacy map is another.
    core = sys.modules["opendp.core"]
    is_odometer = type(measurement).__name__ == "Odometer"
    native = core.odometer_invoke if is_odometer else core.measurement_invoke
    if name in ("user_measurement", "_make_measurement"):
        return native(measurement, arg)  # Its function is Python's, and is traced as such.
    result = untraced(native, measurement, arg)
    if name in _COMPOSITORS or _recipe(given.get("odometer"))[0] in _COMPOSITORS:
        _data_of[result] = arg
        return result
    traced = _LEAVES[name](measurement, name, given, arg) if name in _LEAVES else NotImplemented
    if traced is NotImplemented:
        unseen(f"OpenDP's make_{name or 'measurement'}")
        return result
    return np.array(traced, result.dtype) if isinstance(result, np.ndarray) else traced


def _is_pure(measurement: Any) -> bool:
    return "MaxDivergence" in str(measurement.output_measure)


def _noise(measurement: Any, name: str, given: Arguments, arg: Any) -> Any:
    shape: Any = "laplace" if _is_pure(measurement) else "gaussian"
    kind = re.findall(r"\b([iuf])(\d+|size)\b", str(measurement.input_carrier_type))
    if not kind:
        return NotImplemented
    letter, bits = kind[-1]
    values, scale, k = np.asarray(arg, np.float64), given["scale"], given.get("k")
    if letter == "f" and (k is None or k < _FINEST_GRID):
        return np.asarray(add_noise(values, shape, scale)).tolist()
    shape = f"discrete {shape}"
    if letter == "f":
        step = 2.0 ** given["k"]
        return (step * np.asarray(add_noise(np.rint(values / step), shape, scale / step))).tolist()
    limits = np.iinfo(f"{letter}{int(bits.replace('size', '64')) // 8}")
    low, high = given.get("bounds") or (limits.min, limits.max)
    noisy = add_noise(np.clip(values, low, high), shape, scale)
    whole = [min(max(int(value), low), high) for value in np.ravel(noisy)]
    return whole if values.ndim else whole[0]


def _thresholded(measurement: Any, name: str, given: Arguments, arg: Any) -> Any:
    """The library itself applies its threshold, in a twin that adds no more noise."""
    noisy = {key: _noise(measurement, name, given, arg[key]) for key in sorted(arg)}
    twin = getattr(sys.modules["opendp.measurements"], f"make_{name}")(**{**given, "scale": 0.0})
    return dict(sorted(untraced(twin, noisy).items()))


def _selected(measurement: Any, name: str, given: Arguments, arg: Any) -> Any:
    if not given["scale"]:
        return NotImplemented
    lowest = given.get("negate") or str(given.get("optimize")).lower() == "min"
    scores = np.asarray(arg, np.float64) / given["scale"] * (-1 if lowest else 1)
    # Since it has make_noisy_max, even make_report_noisy_max_gumbel flips coins.
    flips = _is_pure(measurement) and hasattr(sys.modules["opendp.measurements"], "make_noisy_max")
    left, chosen = list(range(len(scores))), []
    for _ in range(min(given.get("k", 1), len(left))):
        own = scores[left]
        chosen.append(left.pop(permute_and_flip(own) if flips else select(np.exp(own - own.max()))))
    return chosen if "k" in given else chosen[0]


def _quantile(measurement: Any, name: str, given: Arguments, arg: Any) -> Any:
    candidates = sorted(given["candidates"])
    scores = sys.modules["opendp.transformations"].make_quantile_score_candidates(
        given["input_domain"], given["input_metric"], candidates, given["alpha"]
    )(arg)
    # The scores are whole numbers, in units of a record over the denominator that it gives alpha.
    size = given["input_domain"].size
    units = min(Fraction(given["alpha"]).denominator, (2**64 - 1) // size if size else 10_000)
    choice = {"scale": given["scale"] * units, "negate": True}
    index = _selected(measurement, name, choice, scores)
    return index if index is NotImplemented else candidates[index]


def _response(measurement: Any, name: str, given: Arguments, arg: Any) -> Any:
    labels, honest = sorted(set(given.get("categories", (False, True)))), given["prob"]
    lying = (1 - honest) / (len(labels) - 1) if arg in labels else 1
    return labels[select([honest if label == arg else lying for label in labels])]


_LEAVES: dict[str, Callable[[Any, str, Arguments, Any], Any]] = {
    **dict.fromkeys(("laplace", "gaussian", "geometric", "noise"), _noise),
    **dict.fromkeys(("laplace_threshold", "gaussian_threshold", "noise_threshold"), _thresholded),
    **dict.fromkeys(("noisy_max", "noisy_top_k", "report_noisy_max_gumbel"), _selected),
    **dict.fromkeys(("randomized_response", "randomized_response_bool"), _response),
    "private_quantile": _quantile,
    "private_lazyframe": lambda measurement, _, given, arg: private_frame(measurement, given, arg),
}
