"""Searches for the best pair and attack by successive halving, then confirms it on fresh runs.

Nothing seen in the search is evidence. Only `_confirm` asks the judge, with an attack that was
frozen, and a number of runs that was fixed, before the first of those runs.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc, ndtri

from dpaudit.attacks.events import Event, Tally
from dpaudit.attacks.features import Mask, Sides
from dpaudit.audit.errors import TargetError
from dpaudit.audit.evidence import Counts
from dpaudit.audit.judge import Ruling
from dpaudit.audit.mechanism.contender import Contender, advance
from dpaudit.audit.mechanism.drawing import Lens, Pair
from dpaudit.audit.mechanism.goal import Goal, goal_for
from dpaudit.audit.mechanism.screening import GROSS, Candidates, screen
from dpaudit.audit.mechanism.session import Budget, Session

# Standard errors by which a rate is doubted: for a long shot, to survive a round, to lead, and to
# end the search.
_BOLD, _HOPEFUL, _CAREFUL, _SURE = 0.9, 1.3, 2.6, 3.6
_LONG_SHOT_LEAD, _LONG_SHOT_SHARE = 0.3, 0.25
_CHOOSING = 2.2
_HALVING = 2.2
_CONFIRMING = 0.55
_EARLY_SHARE = 0.4
_FEWEST_TO_CONFIRM = 12
_MOST_TO_SHRINK = 4000


@dataclass(frozen=True)
class Trial:
    """An attack on a pair, and the judge's ruling on its fresh runs."""

    pair: Pair
    event: Event
    ruling: Ruling
    contender: Contender

    @property
    def sides(self) -> Sides:
        """Outputs on both tables from the search, for a diagnosis or a plot."""
        return self.contender.distinguisher.sides


def search(
    session: Session,
    candidates: Candidates,
    *,
    mask: Mask,
    lens: Lens = Lens.VALUES,
    share: float = 1.0,
    budget: Budget | None = None,
) -> list[Trial]:
    """Find and confirm the best attack, and beside it one that makes the target fail, if any.

    Args:
        mask: Keeps the user's values out of the attack's description.
        share: The part of the judge's significance budget to spend.
        budget: By default, all that the session has left.
    """
    return _Search(session, candidates, mask, lens, budget or session.budget).run(share)


class _Search:
    def __init__(
        self, session: Session, candidates: Candidates, mask: Mask, lens: Lens, budget: Budget
    ) -> None:
        assert session.judge.claim is not None
        self.session, self.candidates, self.mask = session, candidates, mask
        self.lens, self.budget = lens, budget
        self.goal: Goal = goal_for(session.judge.claim)
        self.failing: Contender | None = None
        self.owed = int((budget.floor - session.spent) * _CONFIRMING)

    def run(self, share: float) -> list[Trial]:
        field = screen(self.session, self.candidates, self.lens, self.budget)
        may_stop = self.budget.deadline is not None
        rounds = self._rounds(field, may_stop)
        trials: list[Trial] = []
        for number, (fraction, survivors) in enumerate(rounds, start=1):
            self._play(field, fraction)
            field = self._ranked(field)[:survivors]
            clear = self._is_clear(field[0]) or (self.failing is not None and number > 2)
            if may_stop and clear and number < len(rounds):
                trials = self._conclude(field, share * _EARLY_SHARE, early=True)
                if any(trial.ruling.refuted for trial in trials):
                    return trials
                share, may_stop = share * (1 - _EARLY_SHARE), False
        return self._conclude(field, share, early=False) or trials

    def _rounds(self, field: list[Contender], may_stop: bool) -> list[tuple[float, int]]:
        """For each round: its fraction of what is then left, and how many pairs survive it."""
        total = self.session.left(self.budget)
        halvings = math.ceil(math.log(len(field), _HALVING))
        count = max(halvings, 3 if total > 5000 else 1)
        fraction = 1 - _CONFIRMING ** (1 / count)
        rounds = [
            (fraction, max(2, math.ceil(len(field) / _HALVING**number)))
            for number in range(1, count + 1)
        ]
        if (
            may_stop
            and total > 5000
            and (len(field) == 1 or max(c.strength for c in field) > GROSS)
        ):
            rounds.insert(0, (fraction / 6, len(field)))
        return rounds

    def _play(self, field: list[Contender], fraction: float) -> None:
        pace = float(np.mean([contender.seconds_per_run for contender in field]))
        runs = int(self.session.left(self.budget, pace) * fraction / 2 / len(field))
        if runs or not field[0].runs:
            advance(
                self.session, field, max(runs, 1 + (self.budget.deadline is not None)), self.goal
            )

    def _ranked(self, field: list[Contender]) -> list[Contender]:
        """Best first. A plain failure is set aside, so that it hides no deeper fault."""
        ranked = sorted(field, key=lambda c: -round(c.best(self.goal, _HOPEFUL).merit, 6))
        failing = [c for c in ranked if c.fails_on_one_side and self._is_clear(c)]
        if failing and self.failing is None:
            self.failing = failing[0]
        return [contender for contender in ranked if contender not in failing] or ranked

    def _is_clear(self, contender: Contender) -> bool:
        return contender.best(self.goal, _SURE).merit > self.goal.bar

    def _conclude(self, field: list[Contender], share: float, *, early: bool) -> list[Trial]:
        leader = max(field, key=lambda c: round(c.best(self.goal, _CAREFUL).merit, 6))
        finalists = [leader]
        if self.failing is not None and not leader.fails_on_one_side:
            finalists = [leader, self.failing] if self._is_clear(leader) else [self.failing]
        finalists = [self._shrunk(c) if self._is_clear(c) else c for c in finalists]
        # However long the search took, the verdict gets its part of the runs.
        budget = replace(self.budget, floor=self.session.spent + self.owed)
        trials = []
        for contender in finalists:
            left = self.session.left(budget, contender.seconds_per_run) // 2
            runs = left if contender is finalists[-1] else int(left * 0.8)
            if early:
                runs = min(runs, max(4 * contender.runs, left // (8 * len(finalists))))
            # A slow target may overrun its time, since a verdict needs a few runs at least.
            spare = (self.budget.runs - self.session.spent) // 2
            runs = contender.affordable(min(max(runs, _FEWEST_TO_CONFIRM), spare), self.session)
            if runs > 0:
                trials.append(self._confirm(contender, runs, share / len(finalists)))
        return trials

    def _shrunk(self, contender: Contender) -> Contender:
        """The smallest form of the pair that leaks about as clearly, in the same way."""
        choice = contender.best(self.goal, _CAREFUL)
        blatant = choice.tpr > 0.3 and choice.fpr < 0.003
        budget = self.session.part(0.25 if blatant else 0.1, self.budget)
        runs = min(contender.runs, _MOST_TO_SHRINK // 20 if blatant else _MOST_TO_SHRINK)
        # Fewer runs show less, above all where an event never happens on one side.
        rates = np.array([choice.tpr * 0.7]), np.array([max(choice.fpr, 12 / runs)])
        needed = float(self.goal.merit(*rates)[0])
        while (smaller := self._smaller(contender, runs, needed, budget)) is not None:
            contender = smaller
        return contender

    def _smaller(
        self, contender: Contender, runs: int, needed: float, budget: Budget
    ) -> Contender | None:
        for pair in self.candidates.simpler(contender.pair):
            if self.session.left(budget, contender.seconds_per_run) < 2 * runs + 64:
                break
            (drawn,) = self.session.compare("shrinking", [pair], 16, self.lens)
            rival = Contender.screened(pair, self.lens, drawn)
            advance(self.session, [rival], runs, self.goal)
            alike = rival.fails_on_one_side == contender.fails_on_one_side
            if alike and self._is_clear(rival) and rival.best(self.goal, _CAREFUL).merit >= needed:
                return rival
        return None

    def _confirm(self, contender: Contender, runs: int, share: float) -> Trial:
        events = self._events(contender, runs, share)
        task = replace(contender.task(runs), rulers=tuple(event.ruler for event in events))
        results = list(self.session.draw("confirming", self.session.split(task, contender.size)))
        trials = []
        for number, (event, own_share) in enumerate(events.items()):
            tallies = [drawn.tallies[number] for drawn in results]
            hits = np.array([[event.hits(side) for side in tally] for tally in tallies])
            tried = np.array([tally.sum(axis=1) for tally in tallies])
            if self.session.batched and self.lens is not Lens.TIME and not contender.singly:
                _check_independent(hits, tried)
            sides = list(zip(hits.sum(axis=0).tolist(), tried.sum(axis=0).tolist(), strict=True))
            counts = Counts(*sides[event.likelier], *sides[1 - event.likelier])
            attack = event.describe(self.mask)
            ruling = self.session.judge.weigh(counts, share=own_share, attack=attack)
            self.session.judge.illustrate(ruling, _roc(event, contender, np.sum(tallies, axis=0)))
            trials.append(Trial(contender.pair, event, ruling, contender))
        return max(trials, key=lambda t: (t.ruling.refuted, t.ruling.epsilon_lower or 0.0))

    def _events(self, contender: Contender, runs: int, share: float) -> dict[Event, float]:
        """The safest event, and perhaps a long shot that was seen too seldom to be sure of."""
        safe = contender.best(self.goal, self._caution(contender, runs, share))
        bold = contender.best(self.goal, _BOLD)
        if (
            bold.fpr < safe.fpr / 4
            and bold.merit > max(self.goal.bar, safe.merit) + _LONG_SHOT_LEAD
        ):
            return {
                safe.event: share * (1 - _LONG_SHOT_SHARE),
                bold.event: share * _LONG_SHOT_SHARE,
            }
        return {safe.event: share}

    def _caution(self, contender: Contender, runs: int, share: float) -> float:
        """Doubt for having chosen among many events, plus the margin that the judge will take."""
        margin = -float(ndtri(self.session.judge.level(share) / 2))
        return round(_CHOOSING + margin * min(1.0, math.sqrt(contender.runs / runs)), 1)


def _roc(event: Event, contender: Contender, tallies: Tally) -> list[Counts]:
    """Ever wider events on the fresh runs, in an order that the search's runs fixed."""
    sums = np.cumsum(tallies[:, event.ranked_bins(contender.distinguisher.sides)], axis=1)
    caught, flagged = sums[event.likelier].tolist(), sums[1 - event.likelier].tolist()
    return [Counts(a, caught[-1], b, flagged[-1]) for a, b in zip(caught, flagged, strict=True)]


def _check_independent(hits: np.ndarray, trials: np.ndarray) -> None:
    """Refuse batches whose counts scatter far more than those of independent outputs could."""
    for found, tried in zip(hits.T, trials.T, strict=True):
        rate = found.sum() / tried.sum()
        variance = tried * rate * (1 - rate)
        if len(found) < 4 or variance.min() < 10:
            continue
        if chdtrc(len(found) - 1, ((found - tried * rate) ** 2 / variance).sum()) < 1e-12:
            raise TargetError(
                "The outputs that the target returns for one call with `size` are not independent "
                "of each other. Draw all of the noise afresh for each, or remove the parameter."
            )
