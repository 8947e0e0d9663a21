"""All the tests of one fit, and the bar that each of its steps is held to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from dpaudit.attacks.batches.sampler import usual_rate
from dpaudit.audit.core.evidence import Bound
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.accounting import (
    declared_for,
    pool_entries,
    weigh_accounts,
    weigh_rate,
)
from dpaudit.audit.training.checks.claims import ClaimSource, ScriptClaim
from dpaudit.audit.training.checks.diagnosis import is_public
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.checks.fits import (
    ModelFit,
    SgdPhase,
    certain_epsilon,
    least_scale,
    phases_of,
    spread_over_steps,
)
from dpaudit.audit.training.checks.randomness import is_dependent
from dpaudit.audit.training.checks.sampling import (
    POISSON_REMEDY,
    read_sampling,
    supported_epsilon,
    weigh_empty_batches,
    weigh_joined_batches,
    weigh_sampler,
)
from dpaudit.audit.training.checks.steps import StepOf, trusted_effects, weigh_steps, why_unmeasured
from dpaudit.audit.training.probe.outcome import TOLERANCE, LostProbe, ProbedStep
from dpaudit.audit.training.watch.log import LoggedStep

USE_AUDIT_STEP = "dpaudit.audit_step audits a plain step(parameters, batch) function instead."
_ROUGHLY, _AS_DECLARED = 0.85, 0.05
# Noise mostly decides an update's size, so one that is smaller by this factor may have less.
_QUIETER = 1.5


@dataclass(eq=False)
class FitCheck:
    """Made before the fit is probed, so that probes know what would be suspect."""

    fit: ModelFit
    claim: ScriptClaim | None
    delta: float | None
    findings: Findings
    outcomes: list[ProbedStep] = field(default_factory=list)
    failures: list[LostProbe] = field(default_factory=list)
    unprobed: list[int] = field(default_factory=list)
    """The steps that would have been probed, had the audit not been stopped."""
    recomputed_epsilon: float | None = None
    earlier: list[SgdPhase] = field(default_factory=list)
    """Steps of the run that this one resumes."""
    secret_rate: float | None = None
    """The sample rate, if the claim needs the batches to be secret."""

    def __post_init__(self) -> None:
        self.sampling = read_sampling(self.fit, self.findings)
        pool_entries(self.fit, self.sampling)
        self._places = {step.index: place for place, step in enumerate(self.fit.steps)}
        claim = self.claim
        self.declared = declared_for(self.fit, claim, self.sampling) if claim else None
        self.companions: dict[int, float] = {}
        """By step: the μ of other private optimizers that train on the same batch."""

    @property
    def private(self) -> bool:
        """Whether any of its steps adds noise, or says that it does."""
        probes = (outcome.probe for outcome in self.outcomes)
        return self.fit.declares_noise or any(
            p.noised or p.stored_noise is not None for p in probes
        )

    @property
    def fixed_size(self) -> bool:
        return self.sampling is not None and self.sampling.fixed_size

    def step(self, index: int) -> LoggedStep:
        return self.fit.steps[self._places[index]]

    def expected_bar(self, index: int) -> float:
        """The largest μ that the claim allows at this step, if undeclared noise is constant."""
        if self.declared is None:
            return 1 / self._scale if self._scale else math.inf
        sigma, entry = self.declared.noise_multipliers[self._places[index]], self.step(index).entry
        sigma = min(sigma, entry.noise_multiplier) if entry else sigma
        own = 1 / (sigma * self._scale) if sigma * self._scale else math.inf
        return math.hypot(own, self.companions.get(index, 0.0))

    @cached_property
    def _scale(self) -> float:
        """The noise multiplier that the claim needs, as a share of the declared one if any."""
        if self.claim is None or self.delta is None:
            return 1.0 if self.declared else 0.0
        epsilon = self.claim.epsilon
        if self.declared is None:
            return min(
                1e9, least_scale(self._phases([1.0] * len(self.fit.steps)), epsilon, self.delta)
            )
        if self.claim.source is not ClaimSource.USER:
            return 1.0
        phases = phases_of(self.declared.noise_multipliers, self.declared.rates)
        return min(1.0, least_scale(phases, epsilon, self.delta))

    def weigh(self, step_of: StepOf) -> None:
        assert self.claim is not None and self.delta is not None
        terms = self.claim.epsilon, self.delta
        if self.claim.doubt:
            self.findings.doubts.append(self.claim.doubt)
        self.outcomes.sort(key=lambda outcome: outcome.step)
        others = self._others_rate()
        self._set_bars(rate_is_to_blame=others is not None)
        weigh_steps(self.findings, self.outcomes, step_of, fixed_size=self.fixed_size)
        measured = self._measured_mus()
        if others is not None and measured and self.sampling and not self.sampling.departure:
            spent = certain_epsilon(self._phases(measured), self.delta)
            weigh_rate(self.findings, self.sampling, ("the others'", others), spent, terms[0])
        mus = measured
        if self.declared is not None:
            mus = [1 / sigma if sigma else math.inf for sigma in self.declared.noise_multipliers]
        sampling = self.sampling if self._sampler_is_known() else None
        if sampling is not None and mus is not None:
            weigh_sampler(self.findings, self.fit, sampling, mus, *terms)
        if self.declared is not None:
            self.recomputed_epsilon = weigh_accounts(
                self.findings,
                self.fit,
                self.claim,
                self.declared,
                sampling,
                self.delta,
                self.earlier,
            )
        if sampling is not None and mus is not None and not self.findings.causes:
            weigh_empty_batches(self.findings, sampling, mus, *terms)
            if sampling.pooled:
                weigh_joined_batches(self.findings, self.fit, sampling, mus, *terms)
        self._note_gaps(measured is not None)
        if sampling is not None and mus is not None and sampling.can_amplify:
            needed = supported_epsilon(sampling, mus, self.delta) > TOLERANCE * terms[0]
            self.secret_rate = sampling.mean_rate if needed else None

    def phases(self) -> list[SgdPhase]:
        """What its steps spend: as declared, or else as measured. Nothing if neither is known."""
        if self.declared is not None:
            return phases_of(self.declared.noise_multipliers, self.declared.rates)
        return self._phases(self._measured_mus() or [])

    def epsilon_with_more_steps(self, more: int) -> float | None:
        """At the noise that was last measured, unless that would tell the size of a gradient."""
        effects = trusted_effects(self.outcomes)
        public = [effect.mu for one, effect in effects.items() if is_public(one, effect)]
        if not public or self.sampling is None or self.delta is None:
            return None
        rate = self.declared.rates[-1] if self.declared else self.sampling.mean_rate
        sigma = self.declared and self.declared.noise_multipliers[-1]
        # Within the error of the measurement, the declared figure is the more exact.
        sigma = sigma if sigma and abs(sigma * public[-1] - 1) < _AS_DECLARED else 1 / public[-1]
        phases = [*self.earlier, (sigma, min(rate, 1.0), len(self.fit.steps) + more)]
        return certain_epsilon(phases, self.delta)

    def epsilon_with_noise(self, share: float) -> float:
        """ε if every step had only this share of the noise that the claim needs."""
        assert self.claim is not None and self.delta is not None
        mus = [self.expected_bar(step.index) / share for step in self.fit.steps]
        phases = self._phases(mus)
        if self.declared is not None:
            phases = phases_of([1 / min(mu, 1e3) for mu in mus], self.declared.rates)
        return max(self.claim.epsilon, certain_epsilon(phases, self.delta))

    def _phases(self, mus: list[float], rate: float | None = None) -> list[SgdPhase]:
        rate = rate or (self.sampling.rate.lower if self.sampling else 0.0)
        sigmas = [1 / min(max(mu, 1e-3), 1e3) for mu in mus if mu]
        return phases_of(sigmas, [rate] * len(sigmas))

    def _measured_mus(self) -> list[float] | None:
        """A lower bound at each step, taking μ not to dip between two probes."""
        bounds = {one.step: e.mu_lower for one, e in trusted_effects(self.outcomes).items()}
        if not bounds:
            return None
        bounds = dict(sorted((dict.fromkeys(self.unprobed, 0.0) | bounds).items()))
        if any(outcome.probe.noise_ratio for outcome in self.outcomes):
            # Rescaled measurements may be too high where there is momentum.
            return [min(bounds.values())] * len(self._places)
        return spread_over_steps(list(self._places), list(bounds), list(bounds.values()))

    def _set_bars(self, *, rate_is_to_blame: bool) -> None:
        """Undeclared noise may follow a schedule, so all steps are scaled to the claim together."""
        assert self.claim is not None and self.delta is not None
        for one in self.outcomes:
            one.allowed = self.expected_bar(one.step)
            if rate_is_to_blame and one.probe.effect:
                one.allowed = max(one.allowed, one.probe.effect.mu)
        measured = self._measured_mus()
        if self.declared or measured is None or not any(map(_is_near_its_bar, self.outcomes)):
            return
        scale = least_scale(self._phases(measured), self.claim.epsilon, self.delta)
        # A step that is within the constant bar is not to blame for others that are far above it.
        for one in self.outcomes:
            if scale:
                one.allowed = max(one.allowed, measured[self._places[one.step]] / scale)
            elif self.unprobed:
                one.allowed = math.inf

    def _others_rate(self) -> float | None:
        """Without an accountant: the usual rate, if the noise would do but for those drawn most."""
        sampling, measured = self.sampling, self._measured_mus()
        if (
            self.declared
            or not measured
            or not sampling
            or sampling.rate.records == sampling.records
        ):
            return None
        assert self.claim is not None and self.delta is not None
        bar = TOLERANCE * self.claim.epsilon
        spent = certain_epsilon(self._phases(measured), self.delta)
        usual = min(sampling.mean_rate, usual_rate(sampling.steps, sampling.records))
        # Only the cause depends on this rough rate, so it gets the benefit of the doubt.
        doubt = _ROUGHLY if sampling.rate.lower * _ROUGHLY**2 > usual else 1.0
        kindest = certain_epsilon(self._phases(measured, doubt * usual), self.delta)
        return usual if kindest <= bar < spent else None

    def _sampler_is_known(self) -> bool:
        fit, findings = self.fit, self.findings
        doubts = [step.doubt for step in fit.steps if step.doubt]
        if findings.causes and any(
            o.probe.silence and o.probe.silence.trials for o in self.outcomes
        ):
            findings.give_up("The sampler, because the loop chooses among its batches.")
        elif len(doubts) > 0.3 * len(fit.steps):
            findings.give_up(f"The sampler, because {doubts[-1]}.")
        elif self.sampling is None and not self._weigh_stored_batches():
            reason = "the loader does not number its records"
            if fit.unfed > 0.4:
                reason = "the steps do not take their batches one by one from a DataLoader"
            findings.give_up(f"The sampler, because {reason}. {USE_AUDIT_STEP}")
        elif self.sampling is not None and self._samples_inside_the_step():
            findings.give_up(
                f"The sampler, because the loop picks records itself. {USE_AUDIT_STEP}"
            )
        else:
            return self.sampling is not None
        return False

    def _samples_inside_the_step(self) -> bool:
        """A canary that counts only by chance shows that the loader's batch is not the real one."""
        assert self.sampling is not None
        effects = [outcome.probe.effect for outcome in self.outcomes]
        by_chance = any(effect is None or not effect.exact for effect in effects)
        noised = all(outcome.probe.noised for outcome in self.outcomes)
        return by_chance and noised and self.sampling.mean_rate > 0.99

    def _weigh_stored_batches(self) -> bool:
        steps = self.fit.steps
        drawn = sum(len(step.batches) for step in steps if not step.reused)
        replayed = sum(step.from_store and step.setting is not None for step in steps)
        if replayed <= 1.5 * drawn or drawn < 3:
            return False
        message = (
            f"The script drew {drawn:,} batches, kept them, and took {len(steps):,} steps without "
            "drawing again. Batches that are used again are not fresh Poisson samples."
        )
        witness = {"summary": "The numbers of batches and steps.", "batches": drawn}
        ruling = self.findings.weigh(Bound(replayed, drawn), 0, "stored batches")
        line = steps[0].loader_line or steps[0].line
        self.findings.accuse(ruling, Cause.SAMPLING, message, POISSON_REMEDY, witness, line)
        return True

    def lost_probes(self) -> Iterator[str]:
        for reason in dict.fromkeys(failure.reason for failure in self.failures):
            steps = [f"{one.step + 1:,}" for one in self.failures if one.reason == reason]
            yield f"The probe of step {listing(steps)}, because {reason}."

    def _unmeasured_changes(self) -> Iterator[int]:
        """Steps whose probe failed, and that train other weights or seem to have less noise."""
        measured = {outcome.step for outcome in trusted_effects(self.outcomes)}
        tried = {*(o.step for o in self.outcomes), *(failure.step for failure in self.failures)}
        for index in sorted(tried - measured):
            step = self.step(index)
            if not any(map(len, step.batches)):
                continue
            alike = [self.step(one) for one in measured]
            alike = [one for one in alike if one.parameters == step.parameters]
            if not any(_scaled_size(step) * _QUIETER > _scaled_size(one) for one in alike):
                yield index

    def _note_gaps(self, measured: bool) -> None:
        findings = self.findings
        findings.untested += self.lost_probes()
        if apart := next((outcome for outcome in self.outcomes if outcome.apart), None):
            findings.doubts.append(
                f"Step {apart.step + 1:,} also trains {listing(list(apart.apart))} on the private "
                "records, without noise. These were not seen to affect the noisy update, and the "
                "claim fails if they are released. If they are a baseline, train it in a loop of "
                "its own."
            )
        trusted = trusted_effects(self.outcomes)
        unmeasured = [outcome for outcome in self.outcomes if outcome not in trusted]
        if findings.causes or is_dependent(self.outcomes):
            return
        if not measured:
            findings.give_up(
                f"Noise and clipping, because {why_unmeasured(unmeasured)}. {USE_AUDIT_STEP}"
            )
        elif unmeasured:
            steps = listing([f"{outcome.step + 1:,}" for outcome in unmeasured])
            reason = why_unmeasured(unmeasured)
            findings.untested.append(f"Noise and clipping at step {steps}, because {reason}.")
        if measured and (unusual := list(self._unmeasured_changes())):
            steps = listing([f"{index + 1:,}" for index in unusual])
            findings.doubts.append(
                f"The noise could not be measured at step {steps}, where other weights are trained "
                "or the update is smaller than at any measured step. Audit such steps alone."
            )
        if self.sampling is not None and self.sampling.skipped:
            findings.untested.append(
                f"The batches that led to no update of their own ({self.sampling.skipped:,}). They "
                "are taken to have been skipped, for a reason that owes nothing to their records."
            )


def _scaled_size(step: LoggedStep) -> float:
    """Of its update, in units of the noise that Opacus says it has."""
    setting = step.setting
    noise = setting and setting.noise_multiplier * setting.clip_norm / setting.divisor
    return step.loudness / (noise or 1.0)


def _is_near_its_bar(probed: ProbedStep) -> bool:
    """Whether a higher bar could change what is found at this step."""
    probe = probed.probe
    above = probe.effect is not None and probe.effect.mu_lower > probed.allowed
    return above or bool(probe.carry or probe.light_tails or probe.mixing)
