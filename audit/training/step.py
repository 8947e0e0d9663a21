"""`audit_step`: the probes of a training script, on a plain function of arrays."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from dpaudit.attacks.gradient_noise import find_echo
from dpaudit.attacks.gradient_plan import Plan, effort_for
from dpaudit.attacks.gradient_probe import probe_step
from dpaudit.attacks.gradient_step import Array, Batch, Channel, Kind, StepFailedError, Update
from dpaudit.audit import provenance
from dpaudit.audit.claim import Claim
from dpaudit.audit.errors import InputError, TargetError
from dpaudit.audit.judge import Judge
from dpaudit.audit.progress import Progress, silent
from dpaudit.audit.report import Report
from dpaudit.audit.targets import failure
from dpaudit.audit.training.nesting import arrays_in, map_arrays
from dpaudit.audit.training.observe.inventory import Inventory
from dpaudit.audit.training.probe.batches import Sliced, takes_tokens
from dpaudit.audit.training.probe.chance import Chance, no_dropout
from dpaudit.audit.training.probe.orders import Outcome
from dpaudit.audit.training.probe.overflow import Overflows
from dpaudit.audit.training.probe.precision import noting_autocast, rounding_of
from dpaudit.audit.training.tensors import sketch, to_floats
from dpaudit.audit.training.verdict import summary
from dpaudit.audit.training.verdict.charges import TOLERANCE, Docket
from dpaudit.audit.training.verdict.diagnosis import Probed
from dpaudit.audit.training.verdict.schedule import least_scale
from dpaudit.audit.training.verdict.steps import (
    BOUND_SHARE,
    trusted_effect,
    weigh_steps,
    why_unmeasured,
)

_STEPS_BETWEEN_PROBES, _SKETCH = 8, 512


def audit_step(
    step: Callable[..., Any],
    parameters: Any,
    records: Any,
    claim: Claim,
    *,
    sample_rate: float | None = None,
    steps: int | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    progress: Progress = silent,
) -> Report:
    """Test the noise and clipping of one DP-SGD step, at `parameters` and a few steps later.

    Args:
        step: `step(parameters, batch)` returns the new parameters, for a batch of any size. It
            keeps no state but its random generator. A parameter `rng` is given a NumPy
            generator, and a parameter `seed` a fresh integer, as for a JAX key.
        parameters: Arrays or tensors, alone or in tuples, lists and dicts. Optimizer state that
            the step needs goes here too.
        records: Likewise, with one record along the first axis of each. A batch has this form.
        claim: `Claim(dpsgd=...)` for the run, `Claim(gdp=...)` for one step, or (ε, δ) for the
            run together with `sample_rate` and `steps`.
        sample_rate: The chance that a record enters a batch.
        steps: How many steps the run takes.
        confidence: A correct step is accused at most 1 − `confidence` of the time.
        seed: Chooses the canaries and the trials' noise.
        progress: Called with a stage, the work done and its total.
    """
    judge = Judge(claim, confidence=confidence, seed=seed)
    allowed, rate = _allowed_mu(claim, sample_rate, steps)
    function = _Function(step, parameters, records)
    docket = Docket(confidence)
    effort = effort_for(sum(array.size for _, array in _named(parameters)), 0.0)
    size = round(rate * function.records) if rate else effort.largest_batch
    plan = Plan(
        records=function.records,
        batch_size=max(1, min(size, effort.largest_batch, function.records - 1)),
        effort=effort,
        level=docket.level(BOUND_SHARE) / 2,
        seed=judge.seed,
        bar=TOLERANCE * allowed,
        fixed_size=rate == 1,
        tokens=takes_tokens(function.maker),
    )
    with (
        function.chance.set_aside(),
        function.chance.in_control(),
        no_dropout(function.models),
        noting_autocast(function.types),
    ):
        outcomes = list(_probe_twice(function, plan, progress))
    probes = [Probed(outcome, allowed) for outcome in outcomes]
    weigh_steps(docket, probes, fixed_size=plan.fixed_size)
    if not docket.causes and not any(trusted_effect(one, outcomes) for one in outcomes):
        docket.give_up(f"Noise and clipping, because {why_unmeasured(outcomes)}.")
    docket.file(judge)
    gaps = ["The sampler, the number of steps and any schedule: the step is all that was run."]
    return judge.report(
        "step",
        runs=function.calls,
        untested=[*docket.untested, *gaps, *summary.ALWAYS_UNTESTED],
        warnings=docket.warnings,
        notes=[] if docket.causes else [*summary.reach(probes), summary.PREMISES_ONLY],
        details={"probes": summary.rows(probes)},
        grids=summary.grid(probes),
        plots=summary.plots(probes),
        provenance=provenance.record(target=step, sample_rate=sample_rate, steps=steps),
        complete=docket.complete,
    )


def _allowed_mu(claim: Claim, rate: float | None, steps: int | None) -> tuple[float, float | None]:
    """The μ of one step that the claim allows, and the sample rate."""
    if not isinstance(claim, Claim) or claim.neighbours != "add-remove" or claim.unit is not None:
        raise InputError("Give a Claim for adding or removing one record, as DP-SGD makes.")
    if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) <= 1):
        raise InputError(f"sample_rate must be above 0 and at most 1, but is {rate!r}.")
    if steps is not None and not (isinstance(steps, Integral) and steps > 0):
        raise InputError(f"steps must be a whole number of at least 1, but is {steps!r}.")
    if claim.gdp:
        return claim.gdp, rate
    if claim.dpsgd is not None:
        sigma, rate, _ = min(claim.dpsgd)
    elif claim.epsilon and claim.delta and rate and steps:
        sigma = least_scale([(1.0, rate, steps)], claim.epsilon, claim.delta)
    else:
        raise InputError(
            "The claim does not say how much noise one step needs. Give Claim(dpsgd=(noise "
            "multiplier, sample rate, steps)), Claim(gdp=...) for one step, or an ε and a δ above "
            "0 together with sample_rate and steps."
        )
    if sigma == 0:
        raise InputError(f"No step needs noise to meet {claim.guarantee}. Give a stronger claim.")
    return 1 / sigma, rate


def _probe_twice(function: "_Function", plan: Plan, progress: Progress) -> Iterator[Outcome]:
    rng = np.random.default_rng(plan.seed)
    earlier: dict[int, Array] = {}
    counted = 0
    # The step's own generators run on from one call to the next, as they do in training.
    function.chance.start_from(plan.seed)
    for index in range(_STEPS_BETWEEN_PROBES + 1):
        progress("Probing the step", index, _STEPS_BETWEEN_PROBES + 1)
        batch = Batch(tuple(rng.choice(plan.records, plan.batch_size, replace=False).tolist()))
        try:
            after, update = function.run(batch, int(rng.integers(2**31)))
            if index % _STEPS_BETWEEN_PROBES == 0:
                with function.chance.set_aside():
                    draw = _sketch(update) - _sketch(function(batch, 1))
                    plan = replace(plan, rounding=rounding_of(function.types))
                    probe = probe_step(function, plan, function.excused)
                echo = find_echo(draw, earlier)
                trials, counted = function.calls - counted, function.calls
                yield Outcome(index, probe, trials, plan.batch_size, plan.rounding, echo, draw)
                plan = replace(plan, seed=plan.seed + 1, effort=replace(plan.effort, games=0))
        except StepFailedError as error:
            raise TargetError(f"The step failed on a batch of your own records: {error}") from error
        function.parameters, earlier[index] = after, _sketch(update)


class _Function:
    """The user's function as a `Step`."""

    def __init__(self, step: Callable[..., Any], parameters: Any, records: Any) -> None:
        if not callable(step):
            raise InputError(f"The step is {step!r}. Give a function step(parameters, batch).")
        self._step, self.parameters, self.maker = step, parameters, Sliced(records)
        self.records, self.calls = self.maker.records, 0
        if self.records < 2:
            raise InputError(
                "The records must be arrays with the same length, of at least 2, along their "
                "first axis. Give an array, or a tuple or dict of arrays."
            )
        if not any(_named(parameters)):
            raise InputError("The parameters hold no array of floats. Give the model's weights.")
        inventory = Inventory(roots=[step])
        self.chance, self.models = Chance(inventory.generators), inventory.models
        self.types = {one.dtype for one in arrays_in(parameters) if isinstance(one, torch.Tensor)}
        self._takes = inspect.signature(step).parameters.keys() & {"rng", "seed"}

    def __call__(self, batch: Batch, seed: int, /) -> Update:
        self.chance.reseed(seed)
        return self.run(batch, seed)[1]

    def excused(self, batch: Batch) -> bool:
        """Whether the canary makes the step overflow, or may do so where that cannot be seen."""
        assert batch.canary is not None
        if batch.canary.change != "none" and sys.modules.keys() & {"jax", "tensorflow"}:
            return True
        return bool(self._overflows(batch) - self._overflows(Batch(batch.rows)))

    def _overflows(self, batch: Batch) -> set[tuple[int, str]]:
        overflows = Overflows()
        self.run(batch, 0, overflows.noting())
        return overflows.places

    def run(
        self, batch: Batch, seed: int, watch: AbstractContextManager[None] | None = None
    ) -> tuple[Any, Update]:
        self.calls += 1
        offers = {"rng": np.random.Generator(np.random.PCG64(seed)), "seed": seed % 2**31}
        given = map_arrays(_copy, self.parameters), self.maker.make(batch)
        try:
            with watch or np.errstate(all="ignore"):
                after = self._step(*given, **{name: offers[name] for name in self._takes})
        except Exception as error:
            raise StepFailedError(failure(error)) from error
        old, new = dict(_named(self.parameters)), dict(_named(after))
        if old.keys() != new.keys() or any(old[name].shape != new[name].shape for name in old):
            raise InputError(
                "The step must return the new parameters, in the form and shapes that it was given."
            )
        if not all(np.isfinite(values).all() for values in new.values()):
            raise StepFailedError("the new parameters are not finite")
        return after, Update({Channel(Kind.WEIGHT, n): np.asarray(new[n] - old[n]) for n in old})


def _named(tree: Any, name: str = "parameters") -> Iterator[tuple[str, Array]]:
    """Each array of floats, with the path to it."""
    if isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _named(item, f"{name}[{key!r}]")
    elif isinstance(tree, torch.Tensor):
        yield from [(name, to_floats(tree))] if tree.is_floating_point() else []
    elif (array := np.asarray(tree)).dtype.kind == "f":
        yield name, array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def _copy(array: Any) -> Any:
    """The step may work in place."""
    if isinstance(array, torch.Tensor):
        return array.detach().clone().requires_grad_(array.requires_grad)
    return array.copy() if isinstance(array, np.ndarray) else array


def _sketch(update: Update) -> Array:
    """Optimizer state repeats the weights' noise, so one tensor of each shape is enough."""
    by_shape = {values.shape: values for values in reversed(update.values())}
    return sketch(values.ravel()[:_SKETCH] for values in by_shape.values())
