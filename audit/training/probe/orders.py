"""What a copy of the script is asked to do at one step, and what it answers."""

import pickle
from dataclasses import dataclass
from pathlib import Path

from dpaudit.attacks.batches.sampler import Rows
from dpaudit.attacks.gradients.noise import Echo
from dpaudit.attacks.gradients.plan import Plan
from dpaudit.attacks.gradients.probe import Probe
from dpaudit.attacks.gradients.step import Array


@dataclass(frozen=True)
class Order:
    """A probe of the step that starts with the next batch."""

    step: int
    plan: Plan
    opening: int
    """How many batches that might have begun a step came before this one."""
    first_step: int
    """Where the training of this model began."""
    batches: int
    """How many batches the real step took."""
    after_pass: bool
    by_optimizer: bool
    patience: int
    """Seconds after which a trial is given up."""
    baseline: frozenset[object] = frozenset()
    """The log's numbers for the parameters of a baseline, which is no part of the release."""
    sketched: frozenset[object] = frozenset()
    one_model: bool = False
    ordinary: bool = False
    """These three are as the log's `Step` has them."""
    fork_each_trial: bool = False
    avoid: frozenset[str] = frozenset()
    """The kinds of canary that have crashed the loop."""
    seeds_only: bool = False
    """Whether it is for a second run, which only has to show what the script draws."""


@dataclass(frozen=True)
class Randomness:
    """Samples of a step's update on one batch."""

    own: Array
    """With the noise that the real step draws."""
    seeded: tuple[Array, ...]
    """Under seeds that all probes share."""
    from_system: bool
    """Whether the noise is known to differ in a fresh run."""


@dataclass(frozen=True)
class Outcome:
    """A probe that ran to its end."""

    step: int
    probe: Probe
    trials: int
    batch_size: int
    rounding: float = 0.0
    """The share by which the precision of the arithmetic alone may move a clip norm."""
    echo: Echo | None = None
    own_noise: Array | None = None
    """A sample of the noise that the real step draws, less a draw that all probes share."""
    model: frozenset[object] = frozenset()
    """The trained parameters of every model that the step changes."""
    forked: bool = False
    """Whether restoring failed, so that each trial had a process of its own."""
    row_numbers: bool = True
    """Whether canaries name rows of the data set, rather than of the step's own batch."""
    randomness: Randomness | None = None
    torch_seed: int = 0
    """The one that the default generator had at this step."""
    coins_from_system: bool = True
    batches: tuple[Rows, ...] = ()
    """One from each of the last steps, up to this one."""
    apart: tuple[str, ...] = ()
    """Weights without noise that may be another model's, and so are no `exposure` of the probe."""

    @property
    def noise_may_be_seeded(self) -> bool:
        noised = self.probe.noised or self.probe.stored_noise is not None
        return noised and self.randomness is not None and not self.randomness.from_system


@dataclass(frozen=True)
class Failure:
    """A probe that did not."""

    step: int
    reason: str
    canary: str | None = None
    """The kind of canary on which the loop crashed."""


def read_answer(file: Path, step: int) -> Outcome | Failure:
    """What a copy left in `file`, which is then removed."""
    try:
        result: Outcome | Failure = pickle.loads(file.read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        return Failure(step, "the copy hung or died")
    file.unlink()
    return result
