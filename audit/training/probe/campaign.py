"""Decides, once the run is over, how deeply to probe each of the steps that were kept."""

import statistics
import time
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dpaudit.attacks.gradients.dependence import BRIEF_SERIES
from dpaudit.attacks.gradients.plan import Effort, Plan
from dpaudit.audit.training.observe.log import Step
from dpaudit.audit.training.probe.orders import Failure, Order, Outcome
from dpaudit.audit.training.probe.points import strangest_unprobed
from dpaudit.audit.training.probe.reruns import rerun
from dpaudit.audit.training.verdict.charges import TOLERANCE
from dpaudit.audit.training.verdict.inquiry import Inquiry
from dpaudit.audit.training.verdict.randomness import is_dependent
from dpaudit.audit.training.verdict.steps import BOUND_SHARE

if TYPE_CHECKING:
    from dpaudit.audit.training.session import Session

_MOST_REHEARSALS, _MOST_DEEP_FITS, _MOST_FAILURES = 3, 3, 3
_LEAST_PATIENCE, _LONGEST_SECOND_RUN = 60, 60


class Campaign:
    """The first and last steps of a fit get every experiment, and those between a brief probe."""

    def __init__(self, session: "Session", inquiries: list[Inquiry], seed: int) -> None:
        self._session, self._seed = session, seed
        self._workload, self._effort = session.watcher.workload, session.points.effort
        self._steps = {inquiry: self._probeable(inquiry) for inquiry in inquiries}
        self._done = 0
        self._orders: dict[int, Order] = {}

    def run(self) -> None:
        ended = time.monotonic()
        largest = sorted(self._steps, key=lambda inquiry: -len(inquiry.fit.steps))
        for rank, inquiry in enumerate(largest):
            steps = self._steps[inquiry]
            for step in steps:
                if len(inquiry.failures) >= _MOST_FAILURES and not inquiry.outcomes:
                    break
                deep = rank < _MOST_DEEP_FITS and (not inquiry.outcomes or step is steps[-1])
                self._probe(inquiry, step, self._effort_for(inquiry, deep=deep, games=rank == 0))
            if inquiry.outcomes and rank == 0 and not _suspect(inquiry):
                self._probe_strangest(inquiry)
        if not self._session.secret_seed:
            self._rerun([inquiry for inquiry in largest if inquiry.private], ended)

    def _rerun(self, inquiries: list[Inquiry], ended: float) -> None:
        """One fixed seed is a finding for the whole script."""
        for inquiry in inquiries[:_MOST_DEEP_FITS]:
            self._session.tell("Looking for a fixed seed", 0, None)
            inquiry.reruns += rerun(inquiry, self._orders, self._session.probe, ended)
            if any(one.same_noise for one in inquiry.reruns):
                break

    def _probe_strangest(self, inquiry: Inquiry) -> None:
        """No copy waits before a lone odd step, so reaching it takes a second run."""
        step = strangest_unprobed(inquiry.fit.steps, {one.index for one in self._steps[inquiry]})
        if step is None or not self._starts_with_batch(step):
            return
        if step.index * self._workload.seconds > _LONGEST_SECOND_RUN:
            reason = "it lies too far into the run, although the size of its update stands out"
            inquiry.failures.append(Failure(step.index, reason))
        else:
            self._probe(inquiry, step, self._effort_for(inquiry, deep=False, games=False))

    def _probeable(self, inquiry: Inquiry) -> list[Step]:
        session = self._session
        kept = session.standbys.keys() if session.forks else session.points.kept
        steps = [s for s in inquiry.fit.steps if s.index in kept and self._starts_with_batch(s)]
        if inquiry.fit.unfed > 0.4:
            return []
        if session.forks or len(steps) <= _MOST_REHEARSALS:
            return steps
        changed = [step for step in steps[1:-1] if step.index in session.points.changes]
        return [steps[0], *changed[:1], steps[-1]]

    @staticmethod
    def _starts_with_batch(step: Step) -> bool:
        return bool(step.batches) and not step.reused

    def _effort_for(self, inquiry: Inquiry, *, deep: bool, games: bool) -> Effort:
        """One game is played for the record, and one more to confirm a fault."""
        effort = self._effort if deep else self._effort.brief()
        played = [outcome for outcome in inquiry.outcomes if outcome.probe.game]
        if played or not games:
            effort = replace(effort, games=0)
        if any(outcome.probe.dependence for outcome in inquiry.outcomes):
            effort = replace(effort, series=BRIEF_SERIES)
        if _suspect(inquiry):
            effort = replace(effort.brief(), most_games=0, proofs=min(effort.proofs, 6))
        if any(outcome.probe.mixing for outcome in inquiry.outcomes):
            # Without them, these steps would seem to make up for the one that was found.
            effort = replace(effort, crowds=self._effort.crowds)
        confirmed = any(_exceeds(inquiry, outcome) for outcome in played)
        return replace(effort, most_games=0) if confirmed or len(played) > 1 else effort

    def _probe(self, inquiry: Inquiry, step: Step, effort: Effort) -> None:
        total = sum(map(len, self._steps.values()))
        self._session.tell(f"Probing step {step.index + 1:,}", min(self._done, total), total)
        self._done += 1
        order = Order(
            step=step.index,
            plan=self._plan(inquiry, step, effort),
            opening=step.opening,
            first_step=inquiry.fit.steps[0].index,
            batches=len(step.batches),
            after_pass=step.after_pass,
            by_optimizer=step.by_optimizer,
            baseline=step.baseline,
            sketched=step.sketched,
            one_model=step.one_model,
            ordinary=step.ordinary,
            patience=_LEAST_PATIENCE + int(50 * self._workload.longest),
            fork_each_trial=sum(outcome.forked for outcome in inquiry.outcomes) > 1,
        )
        self._orders[step.index] = order
        if isinstance(result := self._session.probe(order), Outcome):
            inquiry.outcomes.append(result)
        else:
            inquiry.failures.append(result)

    def _plan(self, inquiry: Inquiry, step: Step, effort: Effort) -> Plan:
        sizes = [len(one.batches[0]) for one in inquiry.fit.steps if one.batches]
        usual = int(statistics.median_high(sizes)) or effort.largest_batch
        fixed = inquiry.sampling is not None and inquiry.sampling.fixed_size
        effects = [outcome.probe.effect for outcome in inquiry.outcomes if outcome.probe.effect]
        assert step.population is not None
        identities = step.population.identities
        return Plan(
            records=0 if identities is None else len(identities),
            batch_size=max(1, usual - 1 if fixed else min(usual, effort.largest_batch)),
            effort=effort,
            level=inquiry.docket.level(BOUND_SHARE) / (len(self._steps[inquiry]) + 1),
            seed=int(np.random.SeedSequence([self._seed, step.index]).generate_state(1)[0]),
            bar=TOLERANCE * inquiry.expected_bar(step.index),
            fixed_size=fixed,
            steps_left=sum(one.index >= step.index for one in inquiry.fit.steps),
            favourites=tuple(effect.canary for effect in effects[:1]),
        )


def _suspect(inquiry: Inquiry) -> bool:
    """Whether a fault has been seen, which further probes need only place."""
    for outcome in inquiry.outcomes:
        probe = outcome.probe
        uneven = probe.noise_ratio and not (inquiry.sampling and inquiry.sampling.fixed_size)
        excessive = (inquiry.declared or probe.crowd) and _exceeds(inquiry, outcome)
        silenced = probe.silence and probe.silence.trials
        if (
            probe.exposure
            or (probe.sharing and probe.sharing.proved)
            or uneven
            or excessive
            or silenced
        ):
            return True
    return is_dependent(inquiry.outcomes)


def _exceeds(inquiry: Inquiry, outcome: Outcome) -> bool:
    effect = outcome.probe.effect
    bar = (TOLERANCE + outcome.rounding) * inquiry.expected_bar(outcome.step)
    return effect is not None and effect.mu_lower > bar
