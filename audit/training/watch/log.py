"""What watching a run yields, as plain data."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpaudit.attacks.batches.copies import Values
from dpaudit.attacks.batches.sampler import Rows
from dpaudit.attacks.gradients.step import Array
from dpaudit.audit.training.watch.hooks import Line

RECORDS_PER_SOURCE = 2**40
"""A record's number is its source's times this, plus its position there."""


@dataclass(frozen=True, eq=False)
class Population:
    """The records behind a data set. Subsets and concatenations share their sources' numbers."""

    identities: Rows | None
    """The record at each position. None where the data set has no positions."""
    source: int = -1
    """Of a data set that has no positions."""

    def overlaps(self, other: "Population") -> bool:
        if self.identities is None or other.identities is None or self is other:
            return self is other
        return bool(np.isin(self.identities, other.identities).any())


@dataclass(frozen=True)
class OptimizerSetting:
    """What an Opacus optimizer says that it does."""

    noise_multiplier: float
    clip_norm: float
    divisor: float
    """What the noisy sum is divided by."""


@dataclass(frozen=True)
class AccountedStep:
    """One step as an accountant recorded it."""

    accountant: Any
    noise_multiplier: float
    sample_rate: float


@dataclass(frozen=True)
class Mark:
    """A few values of one trained tensor, by which a model is recognised."""

    owner: object
    before: Array
    after: Array


@dataclass(frozen=True)
class Reach:
    """What the model was last run on before an update."""

    is_batch: bool
    """Whether that was the very batch that a loader last handed out."""
    rows: int
    values: tuple[Values, ...] = ()
    """Otherwise, a short form of the inputs and labels."""


@dataclass(eq=False)
class LoggedStep:
    """One update of a model. Steps count from 0 here, and from 1 in reports."""

    index: int
    population: Population | None
    batches: list[Rows]
    """Positions in the data set. Several where gradients accumulate; none if none was new."""
    parameters: frozenset[object]
    mark: Mark
    setting: OptimizerSetting | None = None
    entry: AccountedStep | None = None
    entries: tuple[AccountedStep, ...] = ()
    """All that were recorded for it, where that is more than one."""
    opening: int = 0
    """The number of its first batch, among all that might have begun a step."""
    by_optimizer: bool = False
    reused: bool = False
    """Whether the same parameters had already been updated from these batches."""
    after_pass: bool = False
    """Whether it came only once the loader was exhausted."""
    doubt: str | None = None
    """Why its batches may not be the ones that it used."""
    from_store: bool = False
    """Whether it had no new batch while the script kept those of a whole earlier pass."""
    loudness: float = 0.0
    """The root mean square of the update, which noise mostly decides."""
    reach: Reach | None = None
    ordinary: bool = False
    """Whether plain gradient descent, or one of torch's optimizers, applied a loss's gradient."""
    parts: tuple["LoggedStep", ...] = ()
    """One for each optimizer, where several took part."""
    baseline: frozenset[object] = frozenset()
    """The parameters of a baseline that another optimizer trained on the same batch."""
    sketched: frozenset[object] = frozenset()
    """The parameters whose update stands for the step, if not those of its first optimizer."""
    one_model: bool = False
    """Whether what the run's other optimizers train was shown to reach the private model."""
    kind: Hashable = None
    """Names the steps like it, in a way that holds in another run of the script."""
    line: Line | None = None
    """Where the optimizer was called, or else where the loop asked for its next batch."""
    loader_line: Line | None = None
    """Where its DataLoader was made."""

    @property
    def noise_multiplier(self) -> float | None:
        """As the optimizer has it, or else the accountant."""
        source = self.setting or self.entry
        return None if source is None else source.noise_multiplier


@dataclass
class EpsilonReading:
    """A call by the script to an accountant's `get_epsilon`."""

    steps: int
    accountant: Any
    history: list[tuple[float, float, int]]
    delta: float
    epsilon: float
    line: Line | None
    in_loop: bool = False
    """Whether it lies inside the training loop, as a progress message does."""
    printed_after: int | None = None
    """The number of steps at which a statement that prints last made it, or named it."""


@dataclass(frozen=True)
class CalibratedTarget:
    """An ε for which the script had Opacus calibrate its noise."""

    steps: int
    epsilon: float
    delta: float
    noise_multiplier: float
    length: int
    """The steps that it is for."""


@dataclass
class RunLog:
    """All that was seen of one run."""

    steps: list[LoggedStep] = field(default_factory=list)
    batches: int = 0
    accountants: list[tuple[int, Any]] = field(default_factory=list)
    """Each with the number of steps that came before it."""
    readings: list[EpsilonReading] = field(default_factory=list)
    targets: list[CalibratedTarget] = field(default_factory=list)
    closing_output: str = ""
    """What the script printed after its last step."""
    stopped_early: bool = False
    stopped_by_clock: bool = False
    """Whether the time limit or Ctrl-C did that, rather than `max_steps`."""
    seed_lines: dict[int, Line | None] = field(default_factory=dict)
    """Where the script gave each seed to torch's default generator."""
    computed: list[list[tuple[Values, Values]]] = field(default_factory=list)
    """For some modules, the inputs and outputs of their calls that trained nothing."""
    drew_afterwards: bool = False
    """Whether the script drew random numbers after its last step, other than for a loader."""
    files_read: dict[str, int] = field(default_factory=dict)
    """Each with the time at which it had last been changed."""
    loop_turns: int | None = None
    """Of the training loop in the whole run, if it was stopped and its length could be told."""
    step_lines: list[Line] = field(default_factory=list)
    """The user's lines that one step ran."""
    column_loss: Line | None = None
    """Where ghost clipping was given a loss with more than one axis."""
    processes: int = 1
    """How many the script's training is spread over, as far as that was seen."""
