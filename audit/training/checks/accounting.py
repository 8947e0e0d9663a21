"""Recomputes ε from the steps that were taken, and holds the claim against it."""

import math
import statistics
from dataclasses import dataclass

from dpaudit.audit.core.evidence import Bound
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.claims import ClaimSource, ScriptClaim
from dpaudit.audit.training.checks.findings import Findings
from dpaudit.audit.training.checks.fits import ModelFit, SgdPhase, certain_epsilon, phases_of
from dpaudit.audit.training.checks.resuming import RESUMED
from dpaudit.audit.training.checks.sampling import POISSON_REMEDY, RATE_SHARE, SeenSampler
from dpaudit.audit.training.probe.outcome import TOLERANCE
from dpaudit.audit.training.watch.log import AccountedStep, LoggedStep


@dataclass(frozen=True)
class Declared:
    """For each step, the noise multiplier and sample rate that the script says it uses."""

    noise_multipliers: list[float]
    rates: list[float]


def pool_entries(fit: ModelFit, sampling: SeenSampler | None) -> None:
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
        step.entry = AccountedStep(
            entries[0].accountant,
            math.hypot(*(entry.noise_multiplier for entry in entries)),
            sum(entry.sample_rate for entry in entries),
        )


def declared_for(
    fit: ModelFit, claim: ScriptClaim, sampling: SeenSampler | None
) -> Declared | None:
    """A step that declares nothing is given the kindest values that the script names anywhere."""
    history = claim.history
    named = [sigma for step in fit.steps if (sigma := step.noise_multiplier) is not None]
    if not named and claim.recorded == len(fit.steps):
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
    findings: Findings,
    fit: ModelFit,
    claim: ScriptClaim,
    declared: Declared,
    sampling: SeenSampler | None,
    delta: float,
    earlier: list[SgdPhase],
) -> float:
    """Returns ε as recomputed. Only a figure that is certainly too low is a finding."""
    rates, accounted = declared.rates, statistics.fmean(declared.rates)
    if sampling is not None and sampling.rate.estimate < 0.8 * accounted:
        rates = [rate * sampling.rate.lower / accounted for rate in rates]
    spent = certain_epsilon(earlier + phases_of(declared.noise_multipliers, rates), delta)
    ruling = findings.weigh(Bound(spent, TOLERANCE * claim.epsilon), 0, "the accounts")
    if ruling.refuted:
        why, remedy = _explain(fit, claim)
        if earlier and claim.source is ClaimSource.USER:
            why, remedy = RESUMED
        message = (
            f"The {len(fit.steps):,} steps spend ε = {spent:.3g} or more, against the claimed "
            f"{claim.epsilon:.3g}. {why}"
        )
        witness = {
            "summary": "ε recomputed from the noise multiplier and sample rate of each step taken.",
            "steps": len(fit.steps),
            "recorded_steps": claim.recorded,
            "recomputed_epsilon": spent,
        }
        findings.accuse(
            ruling, Cause.ACCOUNTING, message, remedy, witness, claim.line or fit.steps[-1].line
        )
    if sampling is None or Cause.SAMPLING in findings.causes:
        return spent
    if sampling.rate.lower > TOLERANCE * accounted > 0:
        rates = [one * sampling.rate.lower / accounted for one in declared.rates]
        drawn = certain_epsilon(earlier + phases_of(declared.noise_multipliers, rates), delta)
        if drawn > TOLERANCE * spent:
            weigh_rate(findings, sampling, ("the accounted", accounted), drawn, claim.epsilon)
    return spent


def weigh_rate(
    findings: Findings,
    sampling: SeenSampler,
    usual: tuple[str, float],
    spent: float,
    claimed: float,
) -> None:
    """`spent` is ε at the lower bound on the rate. `usual` is a lower rate, and whose it is."""
    bound = Bound(spent, TOLERANCE * claimed, findings.level(RATE_SHARE))
    if not (ruling := findings.weigh(bound, RATE_SHARE, "the sample rate")).refuted:
        return
    rate, (whose, accounted) = sampling.rate, usual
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
    findings.accuse(ruling, Cause.SAMPLING, message, remedy, witness, sampling.line)


def _explain(fit: ModelFit, claim: ScriptClaim) -> tuple[str, str]:
    """The likeliest reason, and its remedy."""
    taken, recorded = len(fit.steps), claim.recorded
    if claim.source is ClaimSource.EARLY_READING:
        return (
            f"The script read ε after {recorded:,} steps and then trained on.",
            "Call get_epsilon after the last step.",
        )
    if claim.source is ClaimSource.OTHER_ACCOUNTANT:
        return (
            f"The script prints the ε of another accountant, which was given {recorded:,} steps.",
            "Report get_epsilon of the accountant that recorded the steps, after the last one.",
        )
    if claim.source is ClaimSource.TARGET:
        return (
            "The noise was calibrated for that target, but for less training than took place.",
            "Calibrate for all the epochs that are run, or report get_epsilon after the last step.",
        )
    if len(fit.accountants) > 1:
        return (
            f"They are split over {len(fit.accountants)} accountants. The last has {recorded:,}.",
            "Keep one PrivacyEngine for all of training, and restore its accountant on resuming.",
        )
    if recorded < taken and (claim.history or claim.source is not ClaimSource.USER):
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
    if claim.mechanism == "gdp":
        return (
            "Opacus's GDP accountant is an approximation, and here it is too low.",
            'Use PrivacyEngine(accountant="prv").',
        )
    return (
        "That follows from the noise multiplier and sample rate in use.",
        "Claim the recomputed ε, or add noise: dpaudit calibrate says how much.",
    )


def _overstates_noise(step: LoggedStep) -> bool:
    if step.setting is None or step.entry is None:
        return False
    return step.entry.noise_multiplier > TOLERANCE * step.setting.noise_multiplier
