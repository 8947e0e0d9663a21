"""All the tests of one fit, and the bar that each of its steps is held to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from dpaudit.attacks.batches.sampler import usual_rate
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.observe.log import Step
from dpaudit.audit.training.probe.orders import Failure, Outcome
from dpaudit.audit.training.verdict.accounting import (
    declared_for,
    pool_entries,
    rate_charge,
    weigh_accounts,
)
from dpaudit.audit.training.verdict.charges import TOLERANCE, Charge, Docket, listing
from dpaudit.audit.training.verdict.diagnosis import Probed
from dpaudit.audit.training.verdict.fits import Fit
from dpaudit.audit.training.verdict.promises import Promise, Source
from dpaudit.audit.training.verdict.randomness import is_dependent
from dpaudit.audit.training.verdict.sampling import (
    POISSON_REMEDY,
    RATE_SHARE,
    read_sampling,
    supported_epsilon,
    weigh_empty_batches,
    weigh_joined_batches,
    weigh_sampler,
)
from dpaudit.audit.training.verdict.schedule import (
    Phase,
    certain_epsilon,
    least_scale,
    phases_of,
    spread_over_steps,
)
from dpaudit.audit.training.verdict.seeds import Rerun, weigh_seeds
from dpaudit.audit.training.verdict.steps import trusted_effect, weigh_steps, why_unmeasured

USE_AUDIT_STEP = "dpaudit.audit_step audits a plain step(parameters, batch) function instead."
_ROUGHLY = 0.85
# Noise mostly decides an update's size, so one that is smaller by this factor may have less.
_QUIETER = 1.5


@dataclass(eq=False)
class Inquiry:
    """Made before the fit is probed, so that probes know what would be suspect."""

    fit: Fit
    promise: Promise | None
    delta: float | None
    docket: Docket
    outcomes: list[Outcome] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    reruns: list[Rerun] = field(default_factory=list)
    probes: list[Probed] = field(default_factory=list)
    recomputed_epsilon: float | None = None

    def __post_init__(self) -> None:
        self.sampling = read_sampling(self.fit, self.docket)
        pool_entries(self.fit, self.sampling)
        self._places = {step.index: place for place, step in enumerate(self.fit.steps)}
        promise = self.promise
        self.declared = declared_for(self.fit, promise, self.sampling) if promise else None
        self.companions: dict[int, float] = {}
        """By step: the μ of other private optimizers that train on the same batch."""

    @property
    def private(self) -> bool:
        """Whether any of its steps adds noise, or says that it does."""
        probes = (outcome.probe for outcome in self.outcomes)
        return self.fit.declares_noise or any(
            p.noised or p.stored_noise is not None for p in probes
        )

    def step(self, index: int) -> Step:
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
        if self.promise is None or self.delta is None:
            return 1.0 if self.declared else 0.0
        epsilon = self.promise.epsilon
        if self.declared is None:
            return min(
                1e9, least_scale(self._phases([1.0] * len(self.fit.steps)), epsilon, self.delta)
            )
        if self.promise.source is not Source.USER:
            return 1.0
        phases = phases_of(self.declared.noise_multipliers, self.declared.rates)
        return min(1.0, least_scale(phases, epsilon, self.delta))

    def weigh(self) -> None:
        assert self.promise is not None and self.delta is not None
        if self.promise.doubt:
            self.docket.cannot_clear(self.promise.doubt)
        self.outcomes.sort(key=lambda outcome: outcome.step)
        measured = self._measured_mus()
        bars = self._bars(measured)
        self.probes = [Probed(o, bars[o.step], self.step(o.step).setting) for o in self.outcomes]
        if not self._uneven_rate_is_to_blame(measured):
            fixed_size = self.sampling is not None and self.sampling.fixed_size
            weigh_steps(self.docket, self.probes, fixed_size=fixed_size)
        mus = measured
        if self.declared is not None:
            mus = [1 / sigma if sigma else math.inf for sigma in self.declared.noise_multipliers]
        sampling = self.sampling if self._sampler_is_known() else None
        if sampling is not None and mus is not None:
            weigh_sampler(self.docket, self.fit, sampling, mus, self.promise.epsilon, self.delta)
        if self.declared is not None:
            self.recomputed_epsilon = weigh_accounts(
                self.docket, self.fit, self.promise, self.declared, sampling, self.delta
            )
        if sampling is not None and mus is not None and not self.docket.causes:
            weigh_empty_batches(self.docket, sampling, mus, self.promise.epsilon, self.delta)
            if sampling.pooled:
                weigh_joined_batches(
                    self.docket, self.fit, sampling, mus, self.promise.epsilon, self.delta
                )
        self._note_gaps(measured is not None)
        amplified = (
            sampling is not None
            and mus is not None
            and supported_epsilon(sampling, mus, self.delta) > TOLERANCE * self.promise.epsilon
        )
        weigh_seeds(self.docket, self.reruns, amplified=amplified)

    def phases(self) -> list[Phase]:
        """What its steps spend: as declared, or else as measured. Nothing if neither is known."""
        if self.declared is not None:
            return phases_of(self.declared.noise_multipliers, self.declared.rates)
        return self._phases(self._measured_mus() or [])

    def epsilon_with_noise(self, share: float) -> float:
        """ε if every step had only this share of the noise that the claim needs."""
        assert self.promise is not None and self.delta is not None
        mus = [self.expected_bar(step.index) / share for step in self.fit.steps]
        phases = self._phases(mus)
        if self.declared is not None:
            phases = phases_of([1 / min(mu, 1e3) for mu in mus], self.declared.rates)
        return max(self.promise.epsilon, certain_epsilon(phases, self.delta))

    def _phases(self, mus: list[float], rate: float | None = None) -> list[Phase]:
        rate = rate or (self.sampling.rate.lower if self.sampling else 0.0)
        return phases_of([1 / min(max(mu, 1e-3), 1e3) for mu in mus], [rate] * len(mus))

    def _measured_mus(self) -> list[float] | None:
        """A lower bound at each step, taking μ not to dip between two probes."""
        effects = {o.step: e for o in self.outcomes if (e := trusted_effect(o, self.outcomes))}
        if not effects:
            return None
        indices = [step.index for step in self.fit.steps]
        bounds = [effect.mu_lower for effect in effects.values()]
        if any(outcome.probe.noise_ratio for outcome in self.outcomes):
            # Rescaled measurements may be too high where there is momentum.
            return [min(bounds)] * len(indices)
        return spread_over_steps(indices, list(effects), bounds)

    def _bars(self, measured: list[float] | None) -> dict[int, float]:
        """Undeclared noise may follow a schedule, so all steps are scaled to the claim together."""
        bars = {outcome.step: self.expected_bar(outcome.step) for outcome in self.outcomes}
        if self.declared is not None or measured is None or len(set(measured)) == 1:
            return bars
        assert self.promise is not None and self.delta is not None
        scale = least_scale(self._phases(measured), self.promise.epsilon, self.delta)
        if scale == 0 or math.isinf(scale):
            return bars
        # A step that is within the constant bar is not to blame for others that are far above it.
        own = {step: measured[self._places[step]] / scale for step in bars}
        return {step: max(bars[step], own[step]) for step in bars}

    def _uneven_rate_is_to_blame(self, measured: list[float] | None) -> bool:
        """Without an accountant: whether the noise would do, but for the records drawn most."""
        sampling = self.sampling
        if (
            self.declared
            or measured is None
            or not sampling
            or sampling.rate.records == sampling.records
        ):
            return False
        assert self.promise is not None and self.delta is not None
        bar = TOLERANCE * self.promise.epsilon
        spent = certain_epsilon(self._phases(measured), self.delta)
        usual = min(sampling.mean_rate, usual_rate(sampling.steps, sampling.records))
        # Only the cause depends on this rough rate, so it gets the benefit of the doubt.
        doubt = _ROUGHLY if sampling.rate.lower * _ROUGHLY**2 > usual else 1.0
        if not certain_epsilon(self._phases(measured, doubt * usual), self.delta) <= bar < spent:
            return False
        if sampling.departure is None:
            ruling = self.docket.weigh_bound(True, RATE_SHARE, "the sample rate")
            charge = rate_charge(sampling, usual, spent, self.promise.epsilon, "the others'")
            self.docket.charge(ruling, charge)
        return True

    def _sampler_is_known(self) -> bool:
        fit, docket = self.fit, self.docket
        doubts = [step.doubt for step in fit.steps if step.doubt]
        if docket.causes and any(o.probe.silence and o.probe.silence.trials for o in self.outcomes):
            docket.give_up("The sampler, because the loop chooses among its batches.")
        elif len(doubts) > 0.3 * len(fit.steps):
            docket.give_up(f"The sampler, because {doubts[-1]}.")
        elif self.sampling is None and not self._weigh_stored_batches():
            reason = "the loader does not number its records"
            if fit.unfed > 0.4:
                reason = "the steps do not take their batches one by one from a DataLoader"
            docket.give_up(f"The sampler, because {reason}. {USE_AUDIT_STEP}")
        elif self.sampling is not None and self._samples_inside_the_step():
            docket.give_up(f"The sampler, because the loop picks records itself. {USE_AUDIT_STEP}")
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
        ruling = self.docket.weigh_bound(True, 0, "stored batches")
        self.docket.charge(ruling, Charge(Cause.SAMPLING, message, POISSON_REMEDY, witness))
        return True

    def lost_probes(self) -> Iterator[str]:
        for reason in dict.fromkeys(failure.reason for failure in self.failures):
            steps = [f"{one.step + 1:,}" for one in self.failures if one.reason == reason]
            yield f"The probe of step {listing(steps)}, because {reason}."

    def _unmeasured_changes(self) -> Iterator[int]:
        """Steps whose probe failed, and that train other weights or seem to have less noise."""
        measured = {o.step for o in self.outcomes if trusted_effect(o, self.outcomes)}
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
        docket = self.docket
        docket.untested += self.lost_probes()
        if apart := next((outcome for outcome in self.outcomes if outcome.apart), None):
            docket.cannot_clear(
                f"Step {apart.step + 1:,} also trains {listing(list(apart.apart))} on the private "
                "records, without noise. These were not seen to affect the noisy update, and the "
                "claim fails if they are released. If they are a baseline, train it in a loop of "
                "its own."
            )
        unmeasured = [o for o in self.outcomes if trusted_effect(o, self.outcomes) is None]
        if docket.causes or is_dependent(self.outcomes):
            return
        if not measured:
            docket.give_up(
                f"Noise and clipping, because {why_unmeasured(unmeasured)}. {USE_AUDIT_STEP}"
            )
        elif unmeasured:
            steps = listing([f"{outcome.step + 1:,}" for outcome in unmeasured])
            reason = why_unmeasured(unmeasured)
            docket.untested.append(f"Noise and clipping at step {steps}, because {reason}.")
        if measured and (unusual := list(self._unmeasured_changes())):
            steps = listing([f"{index + 1:,}" for index in unusual])
            docket.cannot_clear(
                f"The noise could not be measured at step {steps}, where other weights are trained "
                "or the update is smaller than at any measured step. Audit such steps alone."
            )
        if self.sampling is not None and self.sampling.skipped:
            docket.untested.append(
                f"The batches that led to no update of their own ({self.sampling.skipped:,}). They "
                "are taken to have been skipped, for a reason that owes nothing to their records."
            )


def _scaled_size(step: Step) -> float:
    """Of its update, in units of the noise that Opacus says it has."""
    setting = step.setting
    noise = setting and setting.noise_multiplier * setting.clip_norm / setting.divisor
    return step.loudness / (noise or 1.0)
