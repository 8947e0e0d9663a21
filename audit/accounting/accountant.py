"""An Opacus accountant that yields the run's trade-off curve.

Importing it registers it, for `PrivacyEngine(accountant="dpaudit")`.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from opacus.accountants import IAccountant, register_accountant

from dpaudit.theory import Curve, ParameterError, dpsgd_schedule

_Phase = tuple[float, float, int]
_SAME_HISTORY = ("rdp", "prv", "gdp")


class CurveAccountant(IAccountant):  # type: ignore[misc]
    """Accounts for Poisson-sampled DP-SGD, with add-remove neighbours.

    `history` is the only state, since Opacus assigns to it when it searches for a noise multiplier.
    """

    history: list[_Phase]

    def __init__(self) -> None:
        self.history = []

    @classmethod
    def mechanism(cls) -> str:
        """The name that `PrivacyEngine` knows this accountant by."""
        return "dpaudit"

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        """Record one step."""
        # Plain floats keep a checkpoint loadable with `weights_only=True`.
        setting = float(noise_multiplier), float(sample_rate)
        if self.history and tuple(self.history[-1][:2]) == setting:
            self.history[-1] = (*setting, self.history[-1][2] + 1)
        else:
            self.history.append((*setting, 1))

    @property
    def curve(self) -> Curve:
        """The curve of the steps so far."""
        return _curve(tuple((sigma, rate, steps) for sigma, rate, steps in self.history))

    def get_epsilon(self, delta: float, **options: Any) -> float:
        """ε at `delta`. It ignores the options that Opacus passes on for other accountants."""
        return self.curve.epsilon(delta)

    def __len__(self) -> int:
        return sum(steps for _, _, steps in self.history)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a checkpoint, which one of Opacus's own accountants may have written."""
        if state_dict and state_dict.get("mechanism") in _SAME_HISTORY:
            state_dict = {**state_dict, "mechanism": self.mechanism()}
        super().load_state_dict(state_dict)
        # Opacus keeps the checkpoint's own list, which later steps would alter.
        self.history = [(sigma, rate, steps) for sigma, rate, steps in self.history]


@lru_cache(maxsize=4)
def _curve(history: tuple[_Phase, ...]) -> Curve:
    if any(rate > 1 for _, rate, _ in history):
        raise ParameterError(
            "A step has a sample rate above 1, so it accumulated more than one pass over the data "
            "and a record may count twice in it. Take a step at least once in each epoch."
        )
    return dpsgd_schedule(history)


register_accountant(CurveAccountant.mechanism(), CurveAccountant, force=True)
