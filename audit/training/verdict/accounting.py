"""Recomputes ε from the steps that were taken, and holds the claim against it."""

import math
import statistics
from dataclasses import dataclass

from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.observe.log import Entry, Step
from dpaudit.audit.training.verdict.charges import TOLERANCE, Charge, Docket
from dpaudit.audit.training.verdict.fits import Fit
from dpaudit.audit.training.verdict.promises import Promise, Source
from dpaudit.audit.training.verdict.sampling import POISSON_REMEDY, RATE_SHARE, Sampling
from dpaudit.audit.training.verdict.schedule import certain_epsilon, phases_of


@dataclass(frozen=True)
class Declared:
    """For each step, the noise multiplier and sample rate that the script says it uses."""

    noise_multipliers: list[float]
    rates: list[float]


def pool_entries(fit: Fit, sampling: Sampling | None) -> None:
    """A loop may noise and account for each of the batches that it accumulates into one update.

    The update then has the sum of their rates and of their variances. The sampler tells this from
    a loop that records one batch several times, which only overstates ε.
    """
    steps = [step for step in fit.steps if step.entries and step.setting is None]
    if sampling is None or not steps:
        return
    drawn = statistics.fmean(sum(map(len, step.batches)) for step in steps) / sampling.records
    one_each = statistics.fmean(step.entries[0].sample_rate for step in steps)
    for step in steps if drawn > 1.4 * one_each else ():
        entries = step.entries[: max(1, len(step.batches))]
        step.entry = Entry(
            entries[0].accountant,
            math.hypot(*(entry.noise_multiplier for entry in entries)),
            sum(entry.sample_rate for entry in entries),
        )


def declared_for(fit: Fit, promise: Promise, sampling: Sampling | None) -> Declared | None:
    """A step that declares nothing is given the kindest values that the script names anywhere."""
    history = promise.history
    named = [sigma for step in fit.steps if (sigma := step.noise_multiplier) is not None]
    if not named and promise.recorded == len(fit.steps):
        by_step = [(sigma, rate) for sigma, rate, steps in history for _ in range(steps)]
        return Declared([sigma for sigma, _ in by_step], [rate for _, rate in by_step])
    if not (named := named or [sigma for sigma, _, _ in history]):
        return None
    rates = [step.entry.sample_rate for step in fit.steps if step.entry]
    rates = rates or [rate for _, rate, _ in history] or [sampling.rate.lower if sampling else 0.0]
    most_noise, least_rate = max(named), min(rates)
    return Declared(
        [most_noise if (sigma := s.noise_multiplier) is None else sigma for s in fit.steps],
        [step.entry.sample_rate if step.entry else least_rate for step in fit.steps],
    )


def weigh_accounts(
    docket: Docket,
    fit: Fit,
    promise: Promise,
    declared: Declared,
    sampling: Sampling | None,
    delta: float,
) -> float:
    """Returns ε as recomputed. Only a figure that is certainly too low is a finding."""
    rates, accounted = declared.rates, statistics.fmean(declared.rates)
    if sampling is not None and sampling.rate.estimate < 0.8 * accounted:
        rates = [rate * sampling.rate.lower / accounted for rate in rates]
    spent = certain_epsilon(phases_of(declared.noise_multipliers, rates), delta)
    ruling = docket.weigh_bound(spent > TOLERANCE * promise.epsilon, 0, "the accounts")
    if ruling.refuted:
        why, remedy = _explain(fit, promise)
        message = (
            f"The {len(fit.steps):,} steps spend ε = {spent:.3g} or more, against the claimed "
            f"{promise.epsilon:.3g}. {why}"
        )
        witness = {
            "summary": "ε recomputed from the noise multiplier and sample rate of each step taken.",
            "steps": len(fit.steps),
            "recorded_steps": promise.recorded,
            "recomputed_epsilon": spent,
        }
        docket.charge(ruling, Charge(Cause.ACCOUNTING, message, remedy, witness))
    if sampling is not None and Cause.SAMPLING not in docket.causes:
        _weigh_rate(docket, sampling, declared, max(spent, promise.epsilon), promise, delta)
    return spent


def _weigh_rate(
    docket: Docket,
    sampling: Sampling,
    declared: Declared,
    explained: float,
    promise: Promise,
    delta: float,
) -> None:
    rate, accounted = sampling.rate, statistics.fmean(declared.rates)
    spent = 0.0
    if rate.lower > TOLERANCE * accounted > 0:
        rates = [one * rate.lower / accounted for one in declared.rates]
        spent = certain_epsilon(phases_of(declared.noise_multipliers, rates), delta)
    ruling = docket.weigh_bound(spent > TOLERANCE * explained, RATE_SHARE, "the sample rate")
    if ruling.refuted:
        docket.charge(ruling, rate_charge(sampling, accounted, spent, promise.epsilon))


def rate_charge(
    sampling: Sampling, accounted: float, spent: float, claimed: float, whose: str = "the accounted"
) -> Charge:
    rate = sampling.rate
    uneven = rate.records < sampling.records
    who = "Some records are" if uneven else "Records are"
    message = (
        f"{who} drawn with chance {rate.estimate:.3g} per step (at least {rate.lower:.3g}), "
        f"against {whose} {accounted:.3g}. This sampler supports no ε below {spent:.3g}, "
        f"against the claimed {claimed:.3g}."
    )
    witness = {
        "summary": f"The row numbers in the batches of {len(sampling.steps):,} steps.",
        "sample_rate": rate.estimate,
        "sample_rate_lower": rate.lower,
        "accounted_sample_rate": accounted,
        "supported_epsilon": spent,
    }
    remedy = f"{POISSON_REMEDY} Give no record extra weight or a second place in the data set."
    return Charge(Cause.SAMPLING, message, remedy, witness)


def _explain(fit: Fit, promise: Promise) -> tuple[str, str]:
    """The likeliest reason, and its remedy."""
    taken, recorded = len(fit.steps), promise.recorded
    if promise.source is Source.EARLY_READING:
        return (
            f"The script read ε after {recorded:,} steps and then trained on.",
            "Call get_epsilon after the last step.",
        )
    if promise.source is Source.OTHER_ACCOUNTANT:
        return (
            f"The script prints the ε of another accountant, which was given {recorded:,} steps.",
            "Report get_epsilon of the accountant that recorded the steps, after the last one.",
        )
    if promise.source is Source.TARGET:
        return (
            "The noise was calibrated for that target, but for less training than took place.",
            "Calibrate for all the epochs that are run, or report get_epsilon after the last step.",
        )
    if len(fit.accountants) > 1:
        return (
            f"They are split over {len(fit.accountants)} accountants. The last has {recorded:,}.",
            "Keep one PrivacyEngine for all of training, and restore its accountant on resuming.",
        )
    if recorded < taken and (promise.history or promise.source is not Source.USER):
        missed = next((step.index + 1 for step in fit.steps if step.entry is None), None)
        where = "" if missed is None else f", and first missed step {missed:,}"
        return (
            f"The accountant holds only {recorded:,} of them{where}.",
            "Record every optimizer step, and keep the whole history. Steps get lost when a "
            "checkpoint lacks the accountant, or attach_step_hook replaces its hook.",
        )
    if (step := next(filter(_overstates_noise, fit.steps), None)) and step.setting and step.entry:
        return (
            f"At step {step.index + 1:,} the optimizer used noise multiplier "
            f"{step.setting.noise_multiplier:.3g}, and the accountant recorded "
            f"{step.entry.noise_multiplier:.3g}.",
            "Record the noise multiplier that is in use at each step.",
        )
    if promise.mechanism == "gdp":
        return (
            "Opacus's GDP accountant is an approximation, and here it is too low.",
            'Use PrivacyEngine(accountant="prv").',
        )
    return (
        "That follows from the noise multiplier and sample rate in use.",
        "Claim the recomputed ε, or add noise: dpaudit calibrate says how much.",
    )


def _overstates_noise(step: Step) -> bool:
    if step.setting is None or step.entry is None:
        return False
    return step.entry.noise_multiplier > TOLERANCE * step.setting.noise_multiplier
