"""`audit_step`: the probes of a training script, on a plain function of arrays."""

import linecache
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from dpaudit import theory
from dpaudit.attacks.gradients.noise import find_echo
from dpaudit.attacks.gradients.plan import ProbePlan, effort_for
from dpaudit.attacks.gradients.probe import probe_step
from dpaudit.attacks.gradients.step import Array, Batch, ChannelKind, StepFailedError, Update
from dpaudit.audit.core import provenance
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.report import Cause, Report
from dpaudit.audit.runtime import seeding
from dpaudit.audit.runtime.clock import Stopped, current_clock, timed
from dpaudit.audit.runtime.exits import exits_refused
from dpaudit.audit.runtime.seeds.kept import Origin, origins
from dpaudit.audit.runtime.seeds.requests import Requests, watching
from dpaudit.audit.training.arrays import sketch
from dpaudit.audit.training.checks.findings import Findings
from dpaudit.audit.training.checks.fits import least_scale
from dpaudit.audit.training.checks.randomness import SECRET_SEED, accuse_of_fixed_seed, is_dependent
from dpaudit.audit.training.checks.reporting import (
    ALWAYS_UNTESTED,
    PREMISES_ONLY,
    detectable_share,
    noise_grid,
    power_notes,
    probe_rows,
    step_plots,
)
from dpaudit.audit.training.checks.steps import (
    BOUND_SHARE,
    trusted_effects,
    weigh_steps,
    why_unmeasured,
)
from dpaudit.audit.training.probe.batches import takes_tokens
from dpaudit.audit.training.probe.function import StepFunction
from dpaudit.audit.training.probe.outcome import TOLERANCE, ProbedStep
from dpaudit.audit.training.watch.hooks import Line

_STEPS_BETWEEN_PROBES, _SKETCH = 8, 512
# A coarse update, such as a few signs, may come out the same by chance.
_CALLS, _CALLS_IF_SMALL, _SMALL = 2, 32, 64


@timed("step")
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
    time_limit: float | None = None,
    progress: Progress = silent,
) -> Report:
    """Test the noise and clipping of one DP-SGD step, at `parameters` and a few steps later.

    Args:
        target: `step(parameters, batch)`, which returns the new parameters for a batch of any
            size. It keeps no state but its random generator. A parameter `rng` is given a NumPy
            generator, and a parameter `seed` a fresh integer, as for a JAX key.
        parameters: Arrays or tensors, alone or nested in tuples, lists, dicts and dataclasses.
            Optimizer state that the step needs goes here too.
        data: Likewise, with one record along the first axis of each. A batch has this form.
        claim: `Claim(dpsgd=...)` for the run, `Claim(gdp=...)` for one step, or (ε, δ) for the
            run together with `sample_rate` and `steps`.
        sample_rate: The chance that a record enters a batch.
        steps: How many steps the run takes.
        confidence: A correct step is accused at most 1 − `confidence` of the time.
        seed: Chooses the canaries and the trials' noise.
        secret_seed: The step's fixed seed will be kept secret, so judge the algorithm alone.
        time_limit: Seconds after which to report what the probes so far support.
        progress: Called with a stage, the work done and its total.
    """
    judge = Judge(claim, confidence=confidence, seed=seed)
    allowed, rate = _allowed_mu(claim, sample_rate, steps)
    function = StepFunction(target, parameters, data)
    findings = Findings(judge)
    effort = effort_for(function.size, 0.0)
    size = round(rate * function.records) if rate else effort.largest_batch
    plan = ProbePlan(
        records=function.records,
        batch_size=max(1, min(size, effort.largest_batch, function.records - 1)),
        effort=effort,
        level=findings.level(BOUND_SHARE) / 3,
        seed=judge.seed,
        bar=TOLERANCE * allowed,
        fixed_size=rate == 1,
        tokens=takes_tokens(function.maker),
        steps_left=_steps_claimed(claim, steps),
    )
    # Each probe by its step, with the parameters that it started from.
    found: dict[int, tuple[ProbedStep, Any]] = {}

    def step_of(probed: ProbedStep) -> AbstractContextManager[StepFunction]:
        function.parameters = found[probed.step][1]
        return nullcontext(function)

    with exits_refused():
        origin = _origin_of_noise(function, Batch(tuple(range(plan.batch_size))), secret_seed)
        with function.in_control():
            with suppress(Stopped):
                for one in _probe_twice(function, plan, progress):
                    one.allowed, one.line = allowed, function.line
                    found[one.step] = one, function.parameters
            probes = [one for one, _ in found.values()]
            weigh_steps(findings, probes, step_of, fixed_size=plan.fixed_size)
    if current_clock().cut_short:
        findings.doubts.append("The audit was stopped before it had tested the step in full.")
    elif not (trusted_effects(probes) or findings.causes or is_dependent(probes)):
        findings.give_up(f"Noise and clipping, because {why_unmeasured(probes)}.")
    if Cause.RANDOMNESS not in findings.causes and any(one.probe.noised for one in probes):
        _weigh_origin(findings, origin)
    findings.hand_over()
    details: dict[str, Any] = {"probes": probe_rows(probes)}
    share = detectable_share(probes)
    if share and not (findings.causes or findings.doubts):
        epsilon = _epsilon_with_noise(claim, share / allowed, rate, plan.steps_left, share)
        details["smallest_fault"] = {"epsilon": epsilon, "delta": None}
    gaps = ["The sampler, the number of steps and any schedule: the step is all that was run."]
    return judge.report(
        "step",
        runs=function.calls,
        untested=[*findings.untested, *gaps, *ALWAYS_UNTESTED],
        warnings=findings.warnings,
        notes=[] if findings.causes else [*power_notes(probes), PREMISES_ONLY],
        details=details,
        grids=noise_grid(probes),
        plots=step_plots(probes),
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


def _probe_twice(
    function: StepFunction, plan: ProbePlan, progress: Progress
) -> Iterator[ProbedStep]:
    rng = np.random.default_rng(plan.seed)
    earlier: dict[int, Array] = {}
    counted = 0
    # The step's own generators run on from one call to the next, as they do in training.
    function.control.reseed(int(rng.integers(2**32, 2**63)), salted=False)  # Unlike any trial's.
    # A full probe that the clock cuts off would leave no evidence at all.
    efforts = [plan.effort.brief()] * math.isfinite(current_clock().deadline) + [plan.effort]
    for index in range(_STEPS_BETWEEN_PROBES + 1):
        progress("Probing the step", index, _STEPS_BETWEEN_PROBES + 1)
        batch = Batch(tuple(rng.choice(plan.records, plan.batch_size, replace=False).tolist()))
        try:
            after, update = function.run(batch, int(rng.integers(2**31)))
            for effort in efforts if index % _STEPS_BETWEEN_PROBES == 0 else ():
                rounding = function.control.rounding
                own = replace(plan, seed=plan.seed + index, effort=effort, rounding=rounding)
                with function.control.set_aside():
                    draw = _sketch(update) - _sketch(function(batch, 1))
                    probe = probe_step(function, own, function.excused, loop=function.series)
                echo = find_echo(draw, earlier)
                trials, counted = function.calls - counted, function.calls
                yield ProbedStep(index, probe, trials, plan.batch_size, rounding, echo, draw)
        except StepFailedError as error:
            raise TargetError(f"The step failed on a batch of your own records: {error}") from error
        function.parameters, earlier[index] = after, _sketch(update)
        efforts = [plan.effort.again()]


def _sketch(update: Update) -> Array:
    """Optimizer state repeats the weights' noise, so one tensor of each shape is enough."""
    by_shape = {v.shape: v for c, v in reversed(update.items()) if c.kind is ChannelKind.WEIGHT}
    return sketch(values.ravel()[:_SKETCH] for values in by_shape.values())


def _origin_of_noise(function: StepFunction, batch: Batch, secret_seed: bool) -> Origin | None:
    """None where it comes from the system. It runs the step, and must be the first to do so."""
    target = function.target
    kept = dict(seeding.generators(target))
    with suppress(StepFailedError):
        first, requests, used = _call(function, batch, 0, ())
        if secret_seed:
            return None
        seeded = origins(target, {place: kept[place] for place in used})
        if not seeded and not requests.seeds:
            return None
        calls = _CALLS if function.size >= _SMALL else _CALLS_IF_SMALL

        def repeats(places: Collection[str]) -> bool:
            updates = (_call(function, batch, n, places)[0] for n in range(calls))
            expected = next(updates)
            return all(np.array_equal(one[c], expected[c]) for one in updates for c in first)

        if repeats(seeded):
            fixed = [place for place in seeded if seeded[place] is Origin.FIXED]
            known = _in_source(function.line, requests.seeds) and (
                fixed == list(seeded) or repeats(fixed)
            )
            return Origin.FIXED if known else Origin.UNKNOWN
        # It may count its own calls, and make a seed of that.
        no_other = not (requests.from_system or function.takes_randomness or used - seeded.keys())
        return Origin.UNKNOWN if requests.seeds and no_other else None
    return None


def _weigh_origin(findings: Findings, origin: Origin | None) -> None:
    """For a step that was seen to add noise."""
    if origin is Origin.FIXED:
        message = (
            "The step's noise follows from a seed that is the same in every fresh run, so whoever "
            "has the code can subtract it."
        )
        witness = {"summary": "The step, as fresh interpreters would run it.", "step": 1}
        accuse_of_fixed_seed(findings, message, witness, None)
    elif origin is Origin.UNKNOWN:
        findings.doubts.append(
            "The step's noise follows from a seed, and the audit cannot tell whether that is the "
            f"same in every fresh run. Draw it from a parameter `rng` or `seed`. {SECRET_SEED}"
        )


def _call(
    function: StepFunction, batch: Batch, number: int, fixed: Collection[str]
) -> tuple[Update, Requests, set[str]]:
    """With new states in all generators but the `fixed`. Also gives the places of those it used."""
    kept = dict(seeding.generators(function.target))
    own = {place: seeding.state_of(kept[place]) for place in fixed}
    with seeding.preserved_random_state():
        seeding.reseed(function.target, np.random.SeedSequence(number))
        for place, state in own.items():
            seeding.set_state(kept[place], state)
        before = {place: seeding.fingerprint(one) for place, one in kept.items()}
        requests = Requests()
        update = function.run(batch, number, watching(requests))[1]
        used = {place for place, one in kept.items() if seeding.fingerprint(one) != before[place]}
    return update, requests, used


def _in_source(line: Line | None, seeds: set[str]) -> bool:
    """Whether these seeds are made only of numbers in the step's file, and the first of a count."""
    source = "".join(linecache.getlines(line[0])) if line else ""
    written = {"0", "1", *re.findall(r"\d+", source.replace("_", ""))}
    return written.issuperset(re.findall(r"\d+", " ".join(seeds)))
