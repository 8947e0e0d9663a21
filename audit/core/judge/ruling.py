"""What one piece of evidence is held against, and what it shows."""

from dataclasses import dataclass, replace

from dpaudit.audit.core.report import Basis, Measurement
from dpaudit.theory import Curve


@dataclass(frozen=True)
class Premise:
    """A curve that must hold if the claim was computed rightly, such as that of one step."""

    curve: Curve
    description: str
    """A noun phrase that fits before "allows", such as "a step with noise multiplier 1.2"."""


@dataclass(frozen=True)
class Standard:
    """The curve that evidence is held against, if any, and the δ at which ε is bounded."""

    curve: Curve | None
    description: str | None
    basis: Basis
    delta: float
    epsilon: float | None = None
    """Set where the curve is that of plain (ε, δ)-DP."""
    mu: float | None = None
    """Set where the curve is that of a claim of Gaussian DP."""
    group: int = 1
    """The records that the curve covers at once. ε and μ are always those of one."""

    def for_group(self, size: int) -> "Standard":
        if size == 1 or self.curve is None:
            return replace(self, group=size)
        words = f"{self.description}, for a group of {size:,} records,"
        return replace(self, curve=self.curve.group(size), description=words, group=size)


@dataclass(frozen=True)
class Ruling:
    """What one piece of evidence shows, at its share of the budget."""

    refuted: bool
    could_refute: bool
    """Whether a perfect attack with these trials would have refuted."""
    basis: Basis
    measurement: Measurement | None = None
    epsilon_lower: float | None = None
    epsilon_ceiling: float | None = None
    shortfall: float = 1.0
    """Against the claim: by what factor the trials must grow before they can clear it."""
    mu_lower: float | None = None
    """Against a claim of Gaussian DP: the largest μ that this evidence refutes."""

    @property
    def can_clear(self) -> bool:
        """Whether finding nothing with these trials says anything."""
        return self.could_refute and self.shortfall == 1
