"""Google's C++ library, as python-dp binds it. PipelineDP draws through it."""

import math
import struct
from typing import Any
from weakref import WeakKeyDictionary

from scipy.special import ndtri

from dpaudit.audit.trace.adapter import Noise, add_noise, replaces, select, unseen

_MECHANISMS, _SELECTION = "pydp._pydp._mechanisms", "pydp._pydp._partition_selection"
_ALGORITHMS = "pydp.algorithms._algorithm"
_settings_of: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def _noise_of(mechanism: Any) -> tuple[Noise, float]:
    is_laplace = hasattr(mechanism, "diversity")
    return ("laplace", mechanism.diversity) if is_laplace else ("gaussian", mechanism.std)


@replaces(_MECHANISMS, "NumericalMechanism.add_noise")
def _add_noise(original: Any, mechanism: Any, result: Any) -> float:
    """A whole number gets continuous noise, rounded."""
    is_whole = isinstance(original(mechanism, result), int)
    noisy: float = add_noise(result, *_noise_of(mechanism))
    return round(noisy) if is_whole else noisy


@replaces(_MECHANISMS, "NumericalMechanism.noised_value_above_threshold")
def _above(original: Any, mechanism: Any, value: float, threshold: float) -> bool:
    return bool(add_noise(value, *_noise_of(mechanism)) > threshold)


def _should_keep(original: Any, strategy: Any, num_users: int) -> bool:
    chance = strategy.probability_of_keep(num_users)
    return bool(select([1 - chance, chance]))


def _value_if_kept(original: Any, strategy: Any, num_users: int) -> float | None:
    """The scale is not exposed, but follows from the chance to keep a count near the threshold."""
    if num_users < 1:
        return None
    count = math.floor(strategy.threshold) + 1
    gap, dropped = count - strategy.threshold, 1 - strategy.probability_of_keep(count)
    if "Laplace" in type(strategy).__name__:
        noisy = add_noise(num_users, "laplace", -gap / math.log(2 * dropped) if dropped else 0)
    else:
        noisy = add_noise(num_users, "gaussian", -gap / ndtri(dropped))
    return noisy if noisy > strategy.threshold else None


for _kind in ("Laplace", "Gaussian", "TruncatedGeometric", "PreThresholding"):
    _strategy = f"{_kind}PartitionSelectionStrategy"
    replaces(_SELECTION, f"{_strategy}.should_keep")(_should_keep)
    replaces(_SELECTION, f"{_strategy}.noised_value_if_should_keep")(_value_if_kept)


@replaces(_ALGORITHMS, "MetaAlgorithm.__init__")
def _built(original: Any, algorithm: Any, **settings: Any) -> None:
    original(algorithm, **settings)
    _settings_of[algorithm] = settings


@replaces(_ALGORITHMS, "MetaAlgorithm.result")
@replaces(_ALGORITHMS, "MetaAlgorithm.quick_result")
def _result(original: Any, algorithm: Any, *args: Any, **keywords: Any) -> Any:
    """The library sums the entries itself, and its summary holds the totals."""
    result, name = original(algorithm, *args, **keywords), type(algorithm).__name__
    given = _settings_of.get(algorithm, {})
    low, high = given.get("lower_bound"), given.get("upper_bound")
    is_bounded = name in ("BoundedSum", "BoundedMean") and None not in (low, high)
    if not given or not (is_bounded or name == "Count"):
        unseen(f"python-dp's {name}")
        return result
    unit = given["l0_sensitivity"] * given["linf_sensitivity"] / algorithm.epsilon
    totals = _fields(_fields(_fields(algorithm.serialize().to_bytes())[2]).get(2, b""))
    if name == "Count":
        return round(add_noise(totals.get(1, 0), "laplace", unit))
    assert low is not None and high is not None
    (total,) = _fields(totals[1 if name == "BoundedSum" else 2]).values()
    if name == "BoundedSum":
        noisy = add_noise(total, "laplace", unit * max(abs(low), abs(high)))
        return round(noisy) if isinstance(result, int) else noisy
    count, middle = totals.get(1, 0), (low + high) / 2
    noisy_count = max(1, round(add_noise(count, "laplace", 2 * unit)))
    # Floats are summed from the middle. Whole numbers get whole noise, and are moved there after.
    shift = count * middle if isinstance(total, int) else 0
    noisy = add_noise(total - shift, "laplace", unit * (high - low))
    noisy = round(noisy + shift % 1) - shift % 1 if isinstance(total, int) else noisy
    return float(min(max(noisy / noisy_count + middle, low), high))


def _fields(message: bytes) -> dict[int, Any]:
    """A protocol buffer's integers, doubles and nested messages, by field number."""
    rest = iter(message)

    def number(first: int) -> int:
        value, shift = first & 127, 7
        while first > 127:
            first = next(rest)
            value, shift = value | (first & 127) << shift, shift + 7
        return value - (value >> 63 << 64)

    fields: dict[int, Any] = {}
    for byte in rest:
        field, form = divmod(number(byte), 8)
        size = 8 if form == 1 else number(next(rest))
        content = bytes(next(rest) for _ in range(size)) if form else size
        fields[field] = struct.unpack("<d", content)[0] if form == 1 else content  # type: ignore[arg-type]
    return fields


def _leave_unseen(module: str, name: str) -> None:
    @replaces(f"pydp._pydp.{module}", name)
    def native(original: Any, *args: Any, **keywords: Any) -> Any:
        unseen(f"python-dp's {name}")
        return original(*args, **keywords)


for _kind in ("Laplace", "Gaussian", "Geometric"):
    _leave_unseen("_distributions", f"{_kind}Distribution.sample")
    _leave_unseen("_distributions", f"{_kind}Distribution.get_uniform_double")
for _name in ("compute_quantiles", "compute_quantiles_and_confidence_intervals"):
    _leave_unseen("_algorithms", f"QuantileTree.{_name}")
for _name in ("Geometric", "UniformDouble"):
    _leave_unseen("_util", _name)
