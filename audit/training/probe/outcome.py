"""What the probe of one step found, or why it was lost."""

import math
from dataclasses import dataclass
from typing import Any

from dpaudit.attacks.batches.sampler import Rows
from dpaudit.attacks.gradients.noise import Echo
from dpaudit.attacks.gradients.probe import Probe
from dpaudit.attacks.gradients.step import Array
from dpaudit.audit.core.evidence import Scores
from dpaudit.audit.core.judge import EPSILON_TOLERANCE
from dpaudit.audit.training.watch.hooks import Line
from dpaudit.audit.training.watch.log import OptimizerSetting

TOLERANCE = 1 + EPSILON_TOLERANCE
"""Differences under 1% are not findings."""


@dataclass(frozen=True)
class StepDraws:
    """What a step drew, by which to know it in another run. Updates are samples, on one batch."""

    own: Array | None
    """The update with the noise that the real step draws."""
    seeded: tuple[Array, ...]
    """Updates under seeds that all probes share."""
    noise_seed: int | None
    """That of torch's default generator, if the noise comes from it."""
    coin_seed: int | None
    """Likewise, if the sampler's coins do."""
    system_seed: int
    """The one that the system gave that generator."""
    batches: tuple[Rows, ...]
    """One from each of the last steps, up to this one."""


@dataclass(eq=False)
class ProbedStep:
    """A probe that ran to its end."""

    step: int
    probe: Probe
    trials: int
    batch_size: int
    rounding: float
    """The share by which the precision of the arithmetic alone may move a clip norm."""
    echo: Echo | None
    own_noise: Array | None
    """A sample of the noise that the real step draws, less a draw that all probes share."""
    draws: StepDraws | None = None
    row_numbers: bool = True
    """Whether canaries name rows of the data set, rather than of the step's own batch."""
    apart: tuple[str, ...] = ()
    """Weights without noise that may be another model's, and so are no `exposure` of the probe."""
    allowed: float = math.inf
    """The largest μ that the claim allows at this step."""
    setting: OptimizerSetting | None = None
    line: Line | None = None
    clipping_line: Line | None = None
    """Where the user's own code seems to clip."""
    column_loss: Line | None = None
    """Where ghost clipping is given a loss with more than one axis."""
    scores: Scores | None = None
    """Of the membership game, if it was played on this step."""
    copies: int = 1
    """Of the canary, in that game."""

    @property
    def number(self) -> int:
        """The step, counted from 1."""
        return self.step + 1

    @property
    def bar(self) -> float:
        """The μ above which the step is at fault."""
        return (TOLERANCE + self.rounding) * self.allowed

    def witness(self, canary: object, **figures: Any) -> dict[str, Any]:
        rows = "" if self.row_numbers else " (rows of that step's own batch)"
        batch = self.probe.crowd or "one batch"
        return {
            "summary": f"Step {self.number:,}, on {batch} with and without {canary}{rows}.",
            "step": self.number,
            "canary": str(canary),
            "needed_noise_multiplier": 1 / self.allowed,
            **figures,
        }


@dataclass(frozen=True)
class LostProbe:
    """A probe that did not."""

    step: int
    reason: str
