"""One step of the script as the attacks see it. Its trials run in a copy, and are checked here."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dpaudit.attacks.gradients.carry import KeptValues
from dpaudit.attacks.gradients.dependence import StepSeries
from dpaudit.attacks.gradients.plan import ProbePlan
from dpaudit.attacks.gradients.probe import Probe, probe_step
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    ChannelKind,
    StepFailedError,
    StepSkippedError,
    Update,
    norm,
)
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.training.probe.outcome import ProbedStep, StepDraws
from dpaudit.audit.training.probe.trial import (
    CopyEndedError,
    CopyFacts,
    CopyOrder,
    LoopTrial,
    TrialResult,
    TrialServer,
    with_buffers,
)
from dpaudit.audit.training.process import Link

_SHARED_SEED, _MOST_LAG, _CHECK_EVERY = 1, 3, 64
# Where no seed controls the noise, two like trials differ too.
_BEYOND_SCATTER = 10


class ScriptStep:
    """Raises `CopyEndedError` if the copy dies, or if restoring it turns out to miss some state.

    Args:
        avoid: The changes of canaries that have crashed the loop, each with its amount.
    """

    def __init__(self, link: Link, order: CopyOrder, avoid: Collection[tuple[str, float]]) -> None:
        self._link, self.order, self._avoid = link, order, avoid
        self._facts: CopyFacts = self._ask(order)
        self._base = Batch(())
        self.trials = self._lag = self._batches = 0
        self._control: Array | None = None

    def probe(self, plan: ProbePlan) -> ProbedStep:
        """Raises `StepFailedError` if the step does not run on the user's own rows."""
        facts, order = self._facts, self.order
        if facts.records < 2:
            raise StepFailedError("its batches cannot be taken apart into records")
        size = min(plan.batch_size, facts.records)
        self._base = Batch(tuple(range(size)))
        own = self._trial(LoopTrial(self._base, None, sketched=True)).sketch
        fresh = self._take_control()
        draws = self._draws(own, fresh.sketch, plan.seed)
        draw = None if draws.own is None else draws.own - draws.seeded[0]
        outcome = ProbedStep(order.step, Probe(()), 0, size, fresh.rounding, None, draw, draws)
        if order.seeds_only and draw is not None and draw.any():
            return outcome
        del fresh
        thorough = plan.effort.climbs or plan.effort.crowds
        plan = replace(
            plan,
            records=facts.records,
            batch_size=size,
            tokens=facts.tokens,
            rounding=outcome.rounding,
            unusual=self._ask(TrialServer.unusual_rows)[0] if thorough else (),
            favourites=plan.favourites if facts.records == plan.records else (),
        )
        # A first step may skip the clearing that later ones start with.
        memory = self if order.step > order.first_step else None
        probe = probe_step(self, plan, self._excused, memory, self._series)
        while probe.deaf and not probe.silence and self._lag < _MOST_LAG:
            # A loop that reads ahead trains on our batch only after some that it already holds.
            self._lag += 1
            self._take_control()
            plan = replace(plan, steps_left=plan.steps_left - 1)
            probe = probe_step(self, plan, self._excused, loop=self._series)
        if apart := self._apart(probe):
            probe.exposure = None
        self.check()
        echo = None if draw is None else self._ask(partial(TrialServer.echo, draw=draw))[0]
        outcome.probe, outcome.trials, outcome.echo = probe, self.trials, echo
        outcome.apart, outcome.row_numbers = apart, facts.row_numbers
        return outcome

    def __call__(self, batch: Batch, seed: int, /) -> Update:
        return self._checked(LoopTrial(batch, seed)).update

    def kept(self, batch: Batch, seed: int, /) -> KeptValues:
        return self._checked(LoopTrial(batch, seed, collects=True)).kept

    def inheriting(self, kept: KeptValues, batch: Batch, seed: int, /) -> Update:
        return self._checked(LoopTrial(batch, seed, inherits=kept)).update

    def follow(self, earlier: "ScriptStep") -> None:
        """Get ready to go on with the trials of another copy of this step."""
        self._base, self._lag = earlier._base, earlier._lag
        self._take_control()

    def check(self) -> None:
        """Where trials share one process, a trial that is repeated must give the same result."""
        if not self.order.forks and self._control is not None:
            again = _digest(self._trial(LoopTrial(self._base, _SHARED_SEED)).update)
            # Kernels on a GPU may add up in another order each time.
            same = again.shape == self._control.shape
            if not same or norm(again - self._control) > 1e-4 * norm(self._control):
                raise CopyEndedError("a repeated trial gave another result", None)

    def _apart(self, probe: Probe) -> tuple[str, ...]:
        """Weights without noise, unless they affect the noisy ones or were given to Opacus."""
        exposure = probe.exposure
        if self.order.one_model or exposure is None or exposure.partial or not probe.noised:
            return ()
        # Under Adam, a record may show in a weight's running mean alone.
        owners = {channel: channel.name.rpartition(" of ")[2] for channel in exposure.whole}
        trained = (ChannelKind.WEIGHT, ChannelKind.OPTIMIZER, ChannelKind.VARIABLE)
        bare = {name for channel, name in owners.items() if channel.kind in trained}
        theirs = with_buffers(bare, self._facts.buffers)
        if not theirs.issuperset(owners.values()) or bare & self._facts.wrapped:
            return ()
        noisy = [one.channel for one in probe.effect.tensors] if probe.effect else probe.noisy
        usual, again, disturbed = (
            self._trial(LoopTrial(self._base, _SHARED_SEED, disturbs=frozenset(names))).update
            for names in ((), (), bare)
        )
        scatter, change = (norm(_digest(one.minus(usual, noisy))) for one in (again, disturbed))
        return tuple(sorted(bare)) if change <= _BEYOND_SCATTER * scatter else ()

    def _draws(self, own: Array | None, fresh: Array | None, torch_seed: int) -> StepDraws:
        seed = _SHARED_SEED + 1 if self.order.seeds_only else None
        other = self._trial(
            LoopTrial(self._base, seed, sketched=True, torch_seed=torch_seed)
        ).sketch
        draws = self._facts.draws
        if own is None or fresh is None or other is None:
            return draws
        if not own.shape == fresh.shape == other.shape:
            return draws
        # Fresh noise moves the update about as far as another seed does, and augmentation less.
        noise_seed = draws.noise_seed if norm(other - own) > 0.7 * norm(fresh - own) else None
        return replace(draws, own=own, seeded=(fresh, other), noise_seed=noise_seed)

    def _ask(self, message: object) -> Any:
        with stoppable():
            self._link.send(message)
            answer = self._link.receive()
        if answer is None:
            raise CopyEndedError("the copy hung or died", None)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _trial(self, trial: LoopTrial) -> TrialResult:
        self.trials += 1
        result: TrialResult = self._ask(replace(trial, lag=self._lag))
        return result

    def _take_control(self) -> TrialResult:
        """The trial that later ones are compared with."""
        result = self._trial(LoopTrial(self._base, _SHARED_SEED, sketched=True))
        self._batches, self._control = result.batches, _digest(result.update)
        return result

    def _series(self, series: StepSeries, /) -> Array:
        batches, seeds = zip(*series.steps, strict=True)
        # A loop that reads ahead trains on each batch so many steps after it has taken it.
        steps = zip(batches + batches[-1:] * self._lag, (0,) * self._lag + seeds, strict=True)
        series = replace(series, steps=tuple(steps))
        self.trials += len(series.steps)
        found = np.array(self._ask(LoopTrial(*series.steps[0], series=series)).series)
        if not np.isfinite(found).all():
            raise StepFailedError("the update is not finite")
        adds_up = [
            channel.kind in (ChannelKind.VARIABLE, ChannelKind.BUFFER)
            and channel not in series.rewound
            for channel, where in series.coordinates.items()
            for _ in where
        ]
        return np.where(adds_up, np.diff(found, axis=0, prepend=0), found)[self._lag :]

    def _checked(self, trial: LoopTrial) -> TrialResult:
        if (canary := trial.batch.canary) and (canary.change, canary.amount) in self._avoid:
            raise StepFailedError("this kind of canary crashes the loop")
        if self.trials % _CHECK_EVERY == 0:
            self.check()
        result = self._trial(replace(trial, batches=None if self._lag else self._batches))
        if result.skipped or result.batches != self._batches:
            raise StepSkippedError("the loop skipped the batch")
        if not all(np.isfinite(values).all() for values in result.update.values()):
            raise StepFailedError("the update is not finite")
        return result

    def _excused(self, batch: Batch) -> bool | None:
        """A guard for NaN is not accused. A step of several batches may only have been put off."""
        with_canary, without = (
            self._trial(LoopTrial(one, _SHARED_SEED, batches=1, notes_overflows=True)).overflows
            for one in (batch, batch.without_canary())
        )
        if with_canary - without:
            return True
        return None if self._lag or self._batches > 1 else False


def _digest(update: Update) -> Array:
    parts = [values.ravel()[:256] for values in update.values()]
    return np.concatenate([np.zeros(0), *parts])
