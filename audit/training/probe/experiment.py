"""Runs the attacks through whatever carries out single trials, and checks those trials."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dpaudit.attacks.gradients.canaries import Canary
from dpaudit.attacks.gradients.carry import Leftovers
from dpaudit.attacks.gradients.dependence import Series
from dpaudit.attacks.gradients.noise import find_echo
from dpaudit.attacks.gradients.probe import Probe, probe_step
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    Kind,
    StepFailedError,
    StepSkippedError,
    Update,
    norm,
)
from dpaudit.audit.training.probe.batches import Collated
from dpaudit.audit.training.probe.orders import Failure, Outcome, Randomness
from dpaudit.audit.training.probe.stage import Result, Stage, Trial

_SHARED_SEED, _MOST_LAG, _CHECK_EVERY = 1, 3, 64
# Where no seed controls the noise, two like trials differ too.
_BEYOND_SCATTER = 10


class DriftError(Exception):
    """A trial that was repeated gave another result, so restoring missed some state."""


class Experiment:
    """With `restoring`, trials share one process, and a control trial is repeated among them."""

    def __init__(self, stage: Stage, run: Callable[[Trial], Result], *, restoring: bool) -> None:
        self._stage, self._run, self._restoring = stage, run, restoring
        plan, records = stage.order.plan, stage.maker.records
        size = min(plan.batch_size, records)
        self._plan = replace(
            plan, records=records, batch_size=size, unusual=stage.unusual, tokens=stage.tokens
        )
        if records != plan.records:
            self._plan = replace(self._plan, favourites=())
        self._base = Batch(tuple(range(self._plan.batch_size)))
        self._trials = self._lag = self._batches = 0
        self._control: Array | None = None
        # Read now: between trials, another thread is busy restoring the script's objects.
        self._models = stage.models()

    def conclude(self) -> Outcome | Failure:
        step = self._stage.order.step
        if self._plan.records < 2:
            return Failure(step, "its batches cannot be taken apart into records")
        try:
            return self._outcome(step)
        except StepFailedError as error:
            return Failure(step, str(error))
        except DriftError:
            return Failure(step, "a repeated trial gave another result")

    def _outcome(self, step: int) -> Outcome:
        own = self._trial(Trial(self._base, None, sketched=True)).sketch
        fresh = self._take_control()
        randomness = self._randomness(own, fresh.sketch)
        draw = None if randomness is None else randomness.own - randomness.seeded[0]
        stage = self._stage
        seen = Outcome(
            step,
            Probe(noised=True),
            self._trials,
            self._plan.batch_size,
            randomness=randomness,
            torch_seed=stage.torch_seed,
            coins_from_system=stage.coins_from_system,
            batches=stage.batches,
        )
        if stage.order.seeds_only and draw is not None and draw.any():
            return seen
        changed = {channel.name for channel in fresh.update if channel.kind is Kind.WEIGHT}
        plan = replace(self._plan, rounding=fresh.rounding)
        del fresh
        # A first step may skip the clearing that later ones start with.
        memory = self if step > self._stage.order.first_step else None
        probe = probe_step(self._step, plan, self._excused, memory, self._series)
        while probe.deaf and not probe.silence and self._lag < _MOST_LAG:
            # A loop that reads ahead trains on our batch only after some that it already holds.
            self._lag += 1
            self._take_control()
            plan = replace(plan, steps_left=plan.steps_left - 1)
            probe = probe_step(self._step, plan, self._excused, loop=self._series)
        if apart := self._apart(probe):
            probe = replace(probe, exposure=None)
        self._check_control()
        sketches, first = self._stage.watcher.sketches, self._stage.order.first_step
        earlier = {index: one for index, one in sketches.items() if index >= first}
        return replace(
            seen,
            probe=probe,
            trials=self._trials,
            rounding=plan.rounding,
            echo=None if draw is None else find_echo(draw, earlier),
            own_noise=draw,
            model=self._model(changed),
            apart=apart,
            forked=not self._restoring,
            row_numbers=isinstance(self._stage.maker, Collated),
        )

    def _apart(self, probe: Probe) -> tuple[str, ...]:
        """Weights without noise, unless they share a module with the noisy ones or affect them."""
        exposure, effect = probe.exposure, probe.effect
        if self._stage.order.one_model or exposure is None or exposure.partial or effect is None:
            return ()
        # Under Adam, a record may show in a weight's running mean alone.
        owners = {channel: channel.name.rpartition(" of ")[2] for channel in exposure.whole}
        bare = {name for c, name in owners.items() if c.kind in (Kind.WEIGHT, Kind.OPTIMIZER)}
        noisy = [tensor.channel for tensor in effect.tensors]
        if not self._stage.with_buffers(bare).issuperset(owners.values()):
            return ()
        if any(own & bare and own & {one.name for one in noisy} for own, _ in self._models):
            return ()
        usual, again, disturbed = (
            self._trial(Trial(self._base, _SHARED_SEED, disturbs=frozenset(names))).update
            for names in ((), (), bare)
        )
        scatter, change = (norm(_digest(one.minus(usual, noisy))) for one in (again, disturbed))
        return tuple(sorted(bare)) if change <= _BEYOND_SCATTER * scatter else ()

    def _randomness(self, own: Array | None, fresh: Array | None) -> Randomness | None:
        second_run = self._stage.order.seeds_only
        seed = _SHARED_SEED + 1 if second_run else None
        other = self._trial(Trial(self._base, seed, sketched=True, as_fresh_run=True)).sketch
        if own is None or fresh is None or other is None:
            return None
        if not own.shape == fresh.shape == other.shape:
            return None
        if second_run:
            return Randomness(own, (fresh, other), from_system=False)
        # Fresh noise moves the update about as far as another seed does, and augmentation less.
        return Randomness(own, (fresh,), from_system=norm(other - own) > 0.7 * norm(fresh - own))

    def _trial(self, trial: Trial) -> Result:
        self._trials += 1
        return self._run(replace(trial, lag=self._lag))

    def _take_control(self) -> Result:
        """The trial that later ones are compared with."""
        result = self._trial(Trial(self._base, _SHARED_SEED, sketched=True))
        self._batches, self._control = result.batches, _digest(result.update)
        return result

    def leftovers(self, batch: Batch, seed: int, /) -> Leftovers:
        return self._checked(Trial(batch, seed, collects=True)).leftovers

    def inheriting(self, leftovers: Leftovers, batch: Batch, seed: int, /) -> Update:
        return self._checked(Trial(batch, seed, inherits=leftovers)).update

    def _step(self, batch: Batch, seed: int) -> Update:
        return self._checked(Trial(batch, seed)).update

    def _series(self, series: Series, /) -> Array:
        batches, seeds = zip(*series.steps, strict=True)
        # A loop that reads ahead trains on each batch so many steps after it has taken it.
        steps = zip(batches + batches[-1:] * self._lag, (0,) * self._lag + seeds, strict=True)
        series = replace(series, steps=tuple(steps))
        self._trials += len(series.steps)
        found = np.array(self._run(Trial(*series.steps[0], series=series)).series)
        if not np.isfinite(found).all():
            raise StepFailedError("the update is not finite")
        adds_up = [
            channel.kind in (Kind.VARIABLE, Kind.BUFFER) and channel not in series.rewound
            for channel, where in series.coordinates.items()
            for _ in where
        ]
        return np.where(adds_up, np.diff(found, axis=0, prepend=0), found)[self._lag :]

    def _checked(self, trial: Trial) -> Result:
        batch = trial.batch
        if batch.canary is not None and kind_of(batch.canary) in self._stage.order.avoid:
            raise StepFailedError("this kind of canary crashes the loop")
        if self._trials % _CHECK_EVERY == 0:
            self._check_control()
        result = self._trial(replace(trial, batches=None if self._lag else self._batches))
        if result.skipped or result.batches != self._batches:
            raise StepSkippedError("the loop skipped the batch")
        if not all(np.isfinite(values).all() for values in result.update.values()):
            raise StepFailedError("the update is not finite")
        return result

    def _excused(self, batch: Batch) -> bool | None:
        """A guard for NaN is not accused. A step of several batches may only have been put off."""
        with_canary, without = (
            self._trial(Trial(one, _SHARED_SEED, batches=1, notes_overflows=True)).overflows
            for one in (batch, Batch(batch.rows))
        )
        if with_canary - without:
            return True
        return None if self._lag or self._batches > 1 else False

    def _check_control(self) -> None:
        if self._restoring and self._control is not None:
            again = _digest(self._trial(Trial(self._base, _SHARED_SEED)).update)
            # Kernels on a GPU may add up in another order each time.
            same = again.shape == self._control.shape
            if not same or norm(again - self._control) > 1e-4 * norm(self._control):
                raise DriftError

    def _model(self, changed: set[str]) -> frozenset[object]:
        return frozenset(
            one for names, serials in self._models if names & changed for one in serials
        )


def kind_of(canary: Canary) -> str:
    return f"{canary.change} {canary.amount:g}"


def _digest(update: Update) -> Array:
    parts = [values.ravel()[:256] for values in update.values()]
    return np.concatenate([np.zeros(0), *parts])
