"""What the user says of their code: a guarantee, the neighbours that it covers, and the unit."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass, fields
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

from dpaudit.audit.core.errors import InputError

if TYPE_CHECKING:
    from dpaudit.theory import Curve

NEIGHBOURS = {
    "add-remove": "adding or removing one {unit}",
    "replace": "replacing one {unit}",
    "one-answer": "moving one answer by at most 1",
    "all-answers": "moving every answer by at most 1",
}
_GUARANTEES = ("epsilon", "gdp", "zcdp", "rdp", "laplace", "dpsgd")


@dataclass(frozen=True)
class Claim:
    """A privacy claim. Give exactly one of `epsilon`, `gdp`, `zcdp`, `rdp`, `laplace`, `dpsgd`.

    Attributes:
        epsilon: With `delta`, an (ε, δ) guarantee.
        delta: Beside any other guarantee, only the δ at which bounds on ε are quoted.
        neighbours: `add-remove`, `replace`, `one-answer` or `all-answers`.
        unit: The column that identifies a person. Without it, one record is protected.
        gdp: μ of Gaussian DP.
        zcdp: ρ of zero-concentrated DP.
        rdp: Rényi DP, as `(order, epsilon)` or a sequence of such pairs.
        laplace: ε of the Laplace mechanism, for that mechanism's own curve.
        dpsgd: `(noise_multiplier, sample_rate, steps)`, or a sequence of such phases.
    """

    epsilon: float | None = None
    delta: float = 0.0
    neighbours: str = "add-remove"
    unit: str | None = None
    _: KW_ONLY
    gdp: float | None = None
    zcdp: float | None = None
    rdp: tuple[Any, ...] | None = None
    laplace: float | None = None
    dpsgd: tuple[Any, ...] | None = None

    def __post_init__(self) -> None:
        given = [name for name in _GUARANTEES if getattr(self, name) is not None]
        if len(given) != 1:
            raise InputError(
                f"A claim needs exactly one guarantee, but has {' and '.join(given) or 'none'}. "
                f"Give one of: {', '.join(_GUARANTEES)}."
            )
        if self.neighbours not in NEIGHBOURS:
            raise InputError(
                f"Unknown neighbours {self.neighbours!r}. Choose from: {', '.join(NEIGHBOURS)}."
            )
        if self.unit is not None and self.neighbours.endswith(("answer", "answers")):
            raise InputError(
                f"A vector of answers has no people, so {self.neighbours} neighbours take no unit. "
                "Use add-remove or replace."
            )
        if self.dpsgd is not None and self.neighbours != "add-remove":
            raise InputError(
                f"The curve of DP-SGD holds for add-remove neighbours, not for {self.neighbours}. "
                "Use those, or claim an ε. In a risk assessment, group=2 covers a replaced record."
            )
        (name,) = given
        value = getattr(self, name)
        if name == "rdp":
            value = _rows(name, value, ("order", "epsilon"), _rdp_order)
        elif name == "dpsgd":
            value = _rows(name, value, ("noise_multiplier", "sample_rate", "steps"), _dpsgd_phase)
        else:
            value = _non_negative(name, value)
        object.__setattr__(self, name, value)
        object.__setattr__(self, "delta", checked_delta(self.delta))

    @cached_property
    def curve(self) -> "Curve":
        """The largest TPR that the claim allows at each FPR, for the claim's neighbours."""
        return self._curve().for_neighbours(self.neighbours)

    def _curve(self) -> "Curve":
        from dpaudit import theory

        if self.gdp is not None:
            return theory.gdp(self.gdp)
        if self.zcdp is not None:
            return theory.zcdp(self.zcdp)
        if self.rdp is not None:
            return theory.rdp(*zip(*self.rdp, strict=True))
        if self.laplace is not None:
            return theory.laplace(self.laplace)
        if self.dpsgd is not None:
            return theory.dpsgd_schedule(self.dpsgd)
        assert self.epsilon is not None
        return theory.approximate_dp(self.epsilon, self.delta)

    @property
    def guarantee(self) -> str:
        """The guarantee in a few words, such as "ε = 1, δ = 0"."""
        if self.gdp is not None:
            return f"Gaussian DP with μ = {self.gdp:g}"
        if self.zcdp is not None:
            return f"zCDP with ρ = {self.zcdp:g}"
        if self.rdp is not None:
            return "Rényi DP with " + ", ".join(f"ε = {e:g} at order {a:g}" for a, e in self.rdp)
        if self.laplace is not None:
            return f"the Laplace mechanism with ε = {self.laplace:g}"
        if self.dpsgd is not None:
            if len(self.dpsgd) > 1:
                return f"DP-SGD in {len(self.dpsgd):,} phases"
            sigma, rate, steps = self.dpsgd[0]
            length = "1 step" if steps == 1 else f"{steps:,} steps"
            return f"DP-SGD with noise multiplier {sigma:g}, sample rate {rate:g} and {length}"
        return f"ε = {self.epsilon:.4g}, δ = {self.delta:g}"

    def __str__(self) -> str:
        unit = "record" if self.unit is None else f"person (all rows of one {self.unit!r})"
        return f"{self.guarantee}, for {NEIGHBOURS[self.neighbours].format(unit=unit)}"

    def to_dict(self) -> dict[str, Any]:
        """The claim as data, without the guarantees that it does not use."""
        optional = _GUARANTEES[1:]
        return {k: v for k, v in asdict(self).items() if v is not None or k not in optional}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        return cls(**{field.name: data[field.name] for field in fields(cls) if field.name in data})


def checked_delta(delta: object) -> float:
    """δ as a float, refused unless it lies in [0, 1)."""
    if not _is_number(delta) or not 0 <= float(delta) < 1:  # type: ignore[arg-type]
        raise InputError(
            f"delta must be at least 0 and below 1, but is {delta!r}. "
            "It is a small probability, such as 1e-5."
        )
    return float(delta)  # type: ignore[arg-type]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _non_negative(name: str, value: Any) -> float:
    if not _is_number(value) or not 0 <= value < math.inf:
        raise InputError(
            f"{name} must be a finite number of at least 0, but is {value!r}. "
            "Give the value that the code claims."
        )
    return float(value)


def _rows(
    name: str, value: Any, parts: tuple[str, ...], check: Callable[..., tuple[float, ...]]
) -> tuple[tuple[float, ...], ...]:
    """One row or several, as a tuple of checked rows."""
    rows = list(value) if isinstance(value, Iterable) else []
    if rows and not isinstance(rows[0], Iterable):
        rows = [rows]
    if not rows or not all(hasattr(row, "__len__") and len(row) == len(parts) for row in rows):
        raise InputError(
            f"{name} must be ({', '.join(parts)}) or a sequence of those, but is {value!r}."
        )
    return tuple(check(*map(_non_negative, parts, row)) for row in rows)


def _rdp_order(order: float, epsilon: float) -> tuple[float, float]:
    if order <= 1:
        raise InputError(f"A Rényi order must be above 1, but is {order:g}. Give ORDER EPSILON.")
    return order, epsilon


def _dpsgd_phase(
    noise_multiplier: float, sample_rate: float, steps: float
) -> tuple[float, float, int]:
    if sample_rate > 1:
        raise InputError(
            f"sample_rate must be at most 1, but is {sample_rate:g}. "
            "It is the expected batch size divided by the number of records."
        )
    if not steps.is_integer():
        raise InputError(f"steps must be a whole number, but is {steps:g}.")
    return noise_multiplier, sample_rate, int(steps)
