"""How near an audit came to what the claim allows. It describes, and decides nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from dpaudit.audit.core import wording

# An attack that surely reaches this share leaves little to find.
_TIGHT = 0.75
# An interval on the share that is wider than this cannot tell a tight attack from a poor one.
_VAGUE = 0.4


@dataclass(frozen=True, kw_only=True)
class Tightness:
    """The best advantage (TPR - FPR) that was seen, as a share of what a curve allows."""

    allowed_by: str
    """Whose curve that is: "the claim", or a premise in words."""
    allowed_advantage: float
    share: float | None = None
    """None where a trace settled the matter, and no attack was run."""
    share_interval: tuple[float, float] | None = None
    traced_share: float | None = None
    """The most that any attack could reach on the pairs that a trace cleared."""
    usual_shares: Mapping[str, float] | None = None
    """Under (ε, δ): the most on "Laplace" or "Gaussian" noise that spends exactly the claim."""
    mu_lower: float | None = None
    """Under Gaussian DP: a lower bound on μ, at the report's confidence."""
    gdp_to_test: float | None = None
    """Where outputs look Gaussian with too little noise: the μ that the claimed (ε, δ) allows."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        values = {f.name: data.get(f.name) for f in fields(cls)}
        values["share_interval"] = values["share_interval"] and tuple(values["share_interval"])
        return cls(**values)  # type: ignore[arg-type]

    def lines(self, *, violated: bool) -> Iterator[tuple[str, str]]:
        """The figures, and what they say of the mechanism and of the attack."""
        if self.mu_lower is not None:
            bound = wording.lower_bound(self.mu_lower)
            yield (
                "Gaussian",
                f"μ is at least {bound}, in the test of {self.allowed_by.rstrip(',')}.",
            )
        yield "Tightness", " ".join([*self._figures(), *self._reading(violated)])
        if self.gdp_to_test is not None and not violated:
            yield (
                "Advice",
                "The outputs look Gaussian, with less noise than this ε and δ need. If the noise "
                f"is Gaussian, claim --gdp {self.gdp_to_test:g}, which takes far fewer runs to "
                "refute. This is no verdict.",
            )

    def _figures(self) -> Iterator[str]:
        allowed = (
            f"the advantage (TPR - FPR) of {self.allowed_advantage:.3g} "
            f"that {self.allowed_by} allows."
        )
        if self.share is not None and self.share_interval is not None:
            share, low, high = map(_percent, (self.share, *self.share_interval))
            yield f"The attack reached {share}{f' ({low} to {high})' * (low != high)} of {allowed}"
            allowed = "it."
        if self.traced_share is not None:
            most = _percent(self.traced_share)
            yield f"On the traced pairs, no attack can pass {most} of {allowed}"

    def _reading(self, violated: bool) -> Iterator[str]:
        low, high = self.share_interval or (0.0, 0.0)
        if violated:
            if high < 1:
                yield "The fault lies in rare outputs, or in what this attack does not read."
            return
        usual = self.usual_shares or {}
        if self.traced_share is not None:
            if self.traced_share < _TIGHT:
                yield "So the rest is out of any attack's reach there, and no weakness of this one."
        elif low > 1:
            yield "That is past the limit, though these trials do not prove it."
        elif low >= _TIGHT:
            yield (
                "So the mechanism has little or nothing to spare: what this attack does not read "
                "could take it past the limit."
            )
        elif high - low > _VAGUE:
            yield "The trials are too few to say more."
        elif self.gdp_to_test is None:
            yield (
                "Either the mechanism is cautious or the attack is weak. To tell, audit a copy "
                "that you know to break the claim: a weak attack stays low on that too."
            )
        if usual and low < _TIGHT:
            most = ", or ".join(f"{_percent(one)} if {noise}" for noise, one in usual.items())
            yield f"Noise that spends exactly the claim gives at most {most}."


def _percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.005 or not share else "under 1%"
