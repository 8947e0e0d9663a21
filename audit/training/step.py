"""`audit_step`: the probes of a training script, on a plain function of arrays."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from dpaudit import theory
from dpaudit.attacks.gradients.dependence import BRIEF_SERIES
from dpaudit.attacks.gradients.noise import find_echo
from dpaudit.attacks.gradients.plan import Plan, effort_for
from dpaudit.attacks.gradients.probe import probe_step
from dpaudit.attacks.gradients.step import Array, Batch, Kind, StepFailedError, Update
from dpaudit.audit.core import provenance
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.report import Cause, Report
from dpaudit.audit.runtime.exits import exits_refused
from dpaudit.audit.training.probe.batches import takes_tokens
from dpaudit.audit.training.probe.chance import no_dropout
from dpaudit.audit.training.probe.function import StepFunction
from dpaudit.audit.training.probe.orders import Outcome
from dpaudit.audit.training.probe.precision import noting_autocast, rounding_of
from dpaudit.audit.training.step_seeds import origin_of_noise, weigh_origin
from dpaudit.audit.training.tensors import sketch
from dpaudit.audit.training.verdict import summary
from dpaudit.audit.training.verdict.charges import TOLERANCE, Docket
from dpaudit.audit.training.verdict.diagnosis import Probed
from dpaudit.audit.training.verdict.randomness import is_dependent
from dpaudit.audit.training.verdict.schedule import least_scale
from dpaudit.audit.training.verdict.steps import (
    BOUND_SHARE,
    trusted_effect,
    weigh_steps,
    why_unmeasured,
)

_STEPS_BETWEEN_PROBES, _SKETCH = 8, 512


def audit_step(
    target: Callable[..., Any],
    parameters: Any,
    data: Any,
    claim: Claim,
    *,
    sample_rate: float | None = None,
    steps: int | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    secret_seed: bool = False,
    progress: Progress = silent,
) -> Report:
    """Test the noise and clipping of one DP-SGD step, at `parameters` and a few steps later.

    Args:
        target: `step(parameters, batch)`, which returns the new parameters for a batch of any
            size. It keeps no state but its random generator. A parameter `rng` is given a NumPy
            generator, and a parameter `seed` a fresh integer, as for a JAX key.
        parameters: Arrays or tensors, alone or in tuples, lists and dicts. Optimizer state that
            the step needs goes here too.
        data: Likewise, with one record along the first axis of each. A batch has this form.
        claim: `Claim(dpsgd=...)` for the run, `Claim(gdp=...)` for one step, or (ε, δ) for the
            run together with `sample_rate` and `steps`.
        sample_rate: The chance that a record enters a batch.
        steps: How many steps the run takes.
        confidence: A correct step is accused at most 1 − `confidence` of the time.
        seed: Chooses the canaries and the trials' noise.
        secret_seed: The step's fixed seed will be kept secret, so judge the algorithm alone.
        progress: Called with a stage, the work done and its total.
    """
    judge = Judge(claim, confidence=confidence, seed=seed)
    allowed, rate = _allowed_mu(claim, sample_rate, steps)
    function = StepFunction(target, parameters, data)
    docket = Docket(confidence)
    effort = effort_for(function.size, 0.0)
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
        steps_left=_steps_claimed(claim, steps),
    )
    batch = Batch(tuple(range(plan.batch_size)))
    with exits_refused():
        origin = None if secret_seed else origin_of_noise(target, function, batch)
    with (
        exits_refused(),
        function.chance.set_aside(),
        function.chance.in_control(),
        no_dropout(function.models),
        noting_autocast(function.types),
    ):
        outcomes = list(_probe_twice(function, plan, progress))
    probes = [Probed(outcome, allowed) for outcome in outcomes]
    weigh_steps(docket, probes, fixed_size=plan.fixed_size)
    measured = any(trusted_effect(one, outcomes) for one in outcomes)
    if not (measured or docket.causes or is_dependent(outcomes)):
        docket.give_up(f"Noise and clipping, because {why_unmeasured(outcomes)}.")
    if Cause.RANDOMNESS not in docket.causes and any(one.probe.noised for one in outcomes):
        weigh_origin(docket, origin)
    docket.file(judge)
    details: dict[str, Any] = {"probes": summary.rows(probes)}
    share = summary.detectable_share(probes)
    if share and not (docket.causes or docket.doubts):
        epsilon = _epsilon_with_noise(claim, share / allowed, rate, plan.steps_left, share)
        details["smallest_fault"] = {"epsilon": epsilon, "delta": None}
    gaps = ["The sampler, the number of steps and any schedule: the step is all that was run."]
    return judge.report(
        "step",
        runs=function.calls,
        untested=[*docket.untested, *gaps, *summary.ALWAYS_UNTESTED],
        warnings=docket.warnings,
        notes=[] if docket.causes else [*summary.reach(probes), summary.PREMISES_ONLY],
        details=details,
        grids=summary.grid(probes),
        plots=summary.plots(probes),
        provenance=provenance.record(
            target=None if secret_seed else target, sample_rate=sample_rate, steps=steps
        ),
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


def _epsilon_with_noise(
    claim: Claim, sigma: float, rate: float | None, steps: int, share: float
) -> float | None:
    """With `share` of the noise that the claim needs, which leaves noise multiplier `sigma`."""
    if not claim.delta:
        return None
    if claim.gdp:
        return theory.gdp(1 / sigma).epsilon(claim.delta)
    phases = [(sigma, rate or 1.0, steps)]
    if claim.dpsgd is not None:
        phases = [(share * own, own_rate, count) for own, own_rate, count in claim.dpsgd]
    return theory.dpsgd_schedule(phases).epsilon(claim.delta)


def _steps_claimed(claim: Claim, steps: int | None) -> int:
    if claim.dpsgd is not None:
        return sum(count for _, _, count in claim.dpsgd)
    return steps or 1


def _probe_twice(function: StepFunction, plan: Plan, progress: Progress) -> Iterator[Outcome]:
    rng = np.random.default_rng(plan.seed)
    earlier: dict[int, Array] = {}
    counted = 0
    # The step's own generators run on from one call to the next, as they do in training.
    function.chance.start_from(int(rng.integers(2**32, 2**63)))  # No trial has such a seed.
    for index in range(_STEPS_BETWEEN_PROBES + 1):
        progress("Probing the step", index, _STEPS_BETWEEN_PROBES + 1)
        batch = Batch(tuple(rng.choice(plan.records, plan.batch_size, replace=False).tolist()))
        try:
            after, update = function.run(batch, int(rng.integers(2**31)))
            if index % _STEPS_BETWEEN_PROBES == 0:
                with function.chance.set_aside():
                    draw = _sketch(update) - _sketch(function(batch, 1))
                    plan = replace(plan, rounding=rounding_of(function.types))
                    probe = probe_step(function, plan, function.excused, loop=function.series)
                echo = find_echo(draw, earlier)
                trials, counted = function.calls - counted, function.calls
                yield Outcome(index, probe, trials, plan.batch_size, plan.rounding, echo, draw)
                effort = replace(plan.effort, games=0, series=BRIEF_SERIES)
                plan = replace(plan, seed=plan.seed + 1, effort=effort)
        except StepFailedError as error:
            raise TargetError(f"The step failed on a batch of your own records: {error}") from error
        function.parameters, earlier[index] = after, _sketch(update)


def _sketch(update: Update) -> Array:
    """Optimizer state repeats the weights' noise, so one tensor of each shape is enough."""
    by_shape = {v.shape: v for c, v in reversed(update.items()) if c.kind is Kind.WEIGHT}
    return sketch(values.ravel()[:_SKETCH] for values in by_shape.values())
