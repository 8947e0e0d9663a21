"""Holds the batches that a fit was fed against Poisson sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit import theory
from dpaudit.attacks.batches.sampler import (
    Departure,
    Flaw,
    Rate,
    Rows,
    departures,
    inclusion_rate,
    sample_rate,
)
from dpaudit.audit.core.evidence import Bound, PValue
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.findings import Findings
from dpaudit.audit.training.checks.fits import ModelFit, certain_epsilon, phases_of
from dpaudit.audit.training.probe.outcome import TOLERANCE
from dpaudit.audit.training.watch.hooks import Line

# Thousands of draws make real departures overwhelming, so these need little of the budget.
FLAW_SHARE, RATE_SHARE, _EMPTY_SHARE = 0.002, 0.1, 0.02
_NO_ROWS = np.zeros(0, dtype=np.int64)
POISSON_REMEDY = (
    "Draw each batch afresh, with every record included by its own coin at the accounted rate. "
    "With Opacus, keep poisson_sampling=True and iterate over the loader that make_private returns."
)


@dataclass(frozen=True)
class SeenSampler:
    """What the records of each step say of the sampler."""

    steps: list[Rows]
    records: int
    rate: Rate
    departure: Departure | None
    """The most specific one that is significant."""
    fixed_size: bool
    """Whether the sizes of batches are public, so that a step may divide by them."""
    pooled: bool
    """Whether steps join several Poisson batches, so that a record may enter one twice."""
    skipped: int
    """How many batches with records led to no update."""
    skipped_empty: int
    line: Line | None
    """Where the DataLoader was made."""

    @property
    def can_amplify(self) -> bool:
        random = self.departure is None or self.departure.flaw is Flaw.FIXED_SIZE
        return random and self.mean_rate < 1

    @property
    def mean_rate(self) -> float:
        return sum(map(len, self.steps)) / (len(self.steps) * self.records)


def read_sampling(fit: ModelFit, findings: Findings) -> SeenSampler | None:
    """None where the records of a step cannot be told."""
    if fit.identities is None or fit.unfed > 0.4:
        return None
    try:
        batches = [fit.records_in(step) for step in fit.steps]
    except IndexError:
        # The data set is indexed by keys of its own, and not by position.
        return None
    skipped = 0
    if _skips_batches(fit):
        skipped = sum(len(batch) > 0 for own in batches for batch in own[:-1])
        batches = [[b for b in own[:-1] if not len(b)] + own[-1:] for own in batches]
    steps = [np.concatenate([_NO_ROWS, *own]) for own in batches]
    if not any(map(len, steps)):
        return None
    records, level = len(fit.identities), findings.level(FLAW_SHARE) / 2
    singly = [batch for own in batches for batch in own]
    # An empty batch that the loop skipped was a draw of the sampler all the same.
    empty = [batch for own in batches for batch in own[:-1] if not len(batch)]
    found = [one for one in departures(steps, records) if one.p_value <= level]
    accumulates = any(len(batch) for own in batches for batch in own[:-1])
    pooled = False
    if found and len(singly) > len(steps) - sum(not own for own in batches):
        pooled = all(one.p_value > level for one in departures(singly, records))
        found = [] if pooled else found
    return SeenSampler(
        steps,
        records,
        sample_rate(steps + empty, records, findings.level(RATE_SHARE)),
        found[0] if found else None,
        len(set(map(len, steps))) == 1
        or any(one.flaw in (Flaw.FIXED_SIZE, Flaw.SHUFFLED) for one in found),
        pooled and sum(len(own) > 1 for own in batches) > len(steps) / 2,
        skipped,
        0 if accumulates else len(empty),
        fit.steps[-1].loader_line or fit.steps[-1].line,
    )


def _skips_batches(fit: ModelFit) -> bool:
    """Most steps take one batch, and the rest do not take one sample in consecutive parts."""
    several = [step.batches for step in fit.steps if sum(map(bool, map(len, step.batches))) > 1]
    in_parts = all((np.diff(np.concatenate(own)) > 0).all() for own in several)
    return 2 * len(several) < len(fit.steps) and not in_parts


def supported_epsilon(sampling: SeenSampler, mus: Sequence[float], delta: float) -> float:
    """ε without any credit for sampling, which holds for every sampler that ignores the data."""
    exposure = np.zeros(sampling.records)
    for rows, mu in zip(sampling.steps, mus, strict=True):
        drawn, copies = np.unique(rows, return_counts=True)
        exposure[drawn] += (copies * min(mu, 1e6)) ** 2
    return theory.gdp(math.sqrt(exposure.max())).epsilon(delta)


def weigh_sampler(
    findings: Findings,
    fit: ModelFit,
    sampling: SeenSampler,
    mus: Sequence[float],
    epsilon: float,
    delta: float,
) -> None:
    """A sampler that is not Poisson is a fault only if the claim needs it to be."""
    departure = sampling.departure
    supported = math.inf if departure is None else supported_epsilon(sampling, mus, delta)
    if departure is not None and departure.flaw is Flaw.FIXED_SIZE:
        # Fresh samples of a fixed size amplify as Poisson ones do, at twice the sensitivity.
        halved = [1 / max(2 * mu, 1e-9) for mu in mus]
        phases = phases_of(halved, [sampling.rate.lower] * len(mus))
        supported = min(supported, certain_epsilon(phases, delta))
    harmless = supported <= TOLERANCE * epsilon
    p_value = 1.0 if departure is None or harmless else min(1.0, 2 * departure.p_value)
    ruling = findings.weigh(PValue(p_value, len(sampling.steps) > 1), FLAW_SHARE, "the sampler")
    if departure is None:
        return
    what = _describe(departure, fit, sampling)
    if not ruling.refuted:
        findings.notes.append(
            f"{what} The claim does not need Poisson sampling: ε is {supported:.3g}."
        )
        return
    message = (
        f"The batches are not Poisson samples. {what} This sampler supports ε = {supported:.3g}, "
        f"against the claimed {epsilon:.3g}."
    )
    witness = {
        "summary": f"The row numbers in the batches of {len(sampling.steps):,} steps.",
        "flaw": departure.flaw,
        "seen": departure.seen,
        "expected": departure.expected,
        "supported_epsilon": supported,
    }
    findings.accuse(ruling, Cause.SAMPLING, message, POISSON_REMEDY, witness, sampling.line)


def weigh_empty_batches(
    findings: Findings, sampling: SeenSampler, mus: Sequence[float], epsilon: float, delta: float
) -> None:
    """Skipping empty batches, with their noise, raises the rate in the steps that are taken.

    Where the other records have no gradient, those steps are exactly DP-SGD at the higher rate.
    """
    steps = sampling.steps
    expected_empty = len(steps) * math.exp(-sampling.mean_rate * sampling.records)
    skips = all(map(len, steps)) and (sampling.skipped_empty or expected_empty > 10)
    if not skips or sampling.departure is not None:
        return
    level = findings.level(_EMPTY_SHARE)
    rate = inclusion_rate(steps, sampling.records, level)
    phases = phases_of([1 / max(mu, 1e-9) for mu in mus], [rate.lower] * len(mus))
    spent = certain_epsilon(phases, delta)
    ruling = findings.weigh(Bound(spent, TOLERANCE * epsilon, level), _EMPTY_SHARE, "empty batches")
    what = (
        f"Empty batches are skipped, so the steps that are taken hold a record with chance "
        f"{rate.estimate:.3g} (at least {rate.lower:.3g})."
    )
    remedy = "Take the step, with its noise, on an empty batch too."
    if not ruling.refuted:
        likely = phases_of([1 / max(mu, 1e-9) for mu in mus], [rate.estimate] * len(mus))
        if certain_epsilon(likely, delta) > TOLERANCE * epsilon:
            findings.doubts.append(
                f"{what} The claim fails at the first rate, and holds at the second. {remedy}"
            )
        else:
            findings.warnings.append(f"{what} The noise is enough for that rate. {remedy}")
        return
    message = f"{what} They support no ε below {spent:.3g}, against the claimed {epsilon:.3g}."
    witness = {
        "summary": f"The row numbers in the batches of {len(steps):,} steps.",
        "sample_rate": rate.estimate,
        "sample_rate_lower": rate.lower,
        "supported_epsilon": spent,
    }
    findings.accuse(ruling, Cause.SAMPLING, message, remedy, witness, sampling.line)


def weigh_joined_batches(
    findings: Findings,
    fit: ModelFit,
    sampling: SeenSampler,
    mus: Sequence[float],
    epsilon: float,
    delta: float,
) -> None:
    """A step that joins k Poisson batches may hold a record k times.

    It reveals no more than k steps that share out its noise, and less by an unknown amount.
    """
    parts = [max(1, len(step.batches)) for step in fit.steps]
    sigmas = [
        1 / max(mu * k**0.5, 1e-9) for mu, k in zip(mus, parts, strict=True) for _ in range(k)
    ]
    rate = sampling.rate.lower * len(parts) / len(sigmas)
    spent = certain_epsilon(phases_of(sigmas, [rate] * len(sigmas)), delta)
    if spent > TOLERANCE * epsilon:
        findings.doubts.append(
            "Steps join several Poisson batches, so a record may enter one step twice. Accounted "
            f"batch by batch, they spend ε = {spent:.3g}, against the claimed {epsilon:.3g}. Draw "
            "one sample for each step, and split it as Opacus's BatchMemoryManager does."
        )


def _describe(departure: Departure, fit: ModelFit, sampling: SeenSampler) -> str:
    seen, expected, steps = departure.seen, departure.expected, len(sampling.steps)
    if reused := [step for step in fit.steps if step.reused and step.batches]:
        return (
            f"{len(reused):,} steps, from step {reused[0].index + 1:,}, train again on the batch "
            "of the step before."
        )
    return {
        Flaw.DUPLICATES: f"{seen:,} of {steps:,} steps hold the same record more than once.",
        Flaw.REPLAYED: f"{seen:,} of {steps:,} batches are exact repeats of earlier ones.",
        Flaw.SHUFFLED: (
            f"They go through the records in turn, as shuffling does: {seen:,} draws repeat a "
            f"recent one, where Poisson sampling gives about {expected:,.0f}."
        ),
        Flaw.FIXED_SIZE: (
            f"{seen:,} of {steps:,} batches have the same size, where Poisson sampling gives at "
            f"most about {expected:,.0f}."
        ),
    }[departure.flaw]
