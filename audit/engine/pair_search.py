"""Searches for the best pair and attack by successive halving, then confirms it on fresh runs.

Nothing seen in the search is evidence. Only `_confirm` asks the judge, with an attack that was
frozen, and a number of runs that was fixed, before the first of those runs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc, ndtri

from dpaudit.attacks.outputs.events import Event, Tally
from dpaudit.attacks.outputs.features import Mask, Sides
from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Ruling
from dpaudit.audit.engine.contender import Contender, advance
from dpaudit.audit.engine.drawing import Lens, Pair
from dpaudit.audit.engine.goal import Goal, goal_for
from dpaudit.audit.engine.lone_keys import Lead, find_lead, refutes
from dpaudit.audit.engine.screening import Candidates, screen
from dpaudit.audit.engine.session import Budget, Session

# Standard errors by which a rate is doubted: for a long shot, to survive a round, to lead, and to
# end the search.
_BOLD, _HOPEFUL, _CAREFUL, _SURE = 0.9, 1.3, 2.6, 3.6
_LONG_SHOT_LEAD, _LONG_SHOT_SHARE = 0.3, 0.25
_CHOOSING = 2.2
_HALVING = 2.2
_CONFIRMING = 0.55
# Of the significance budget that is left, for a verdict before the last look.
_EARLY_SHARE = 0.3
# A shorter look leaves out many pairs and blurs the cause, so it ends only a costly audit.
_THOROUGH_RUNS = 20_000
_DIAGNOSIS_RUNS, _DIAGNOSIS_FRACTION = 1200, 0.08
_FEWEST_TO_SEARCH = 8
# Of the runs that are left: to look for a lone key, and at most to confirm one.
_LEAD_SEARCH, _LEAD_CONFIRMATION = 0.25, 0.85
_LEAD_SHARE = 0.7
_HITS_OF_A_CLEAR_LEAD = 5
# A lead that refutes the claim at this level proves nothing, but rules out "not refuted".
_SUSPICION = 0.2
_MOST_TO_SHRINK = 4000

Describe = Callable[[Event, Contender], str]
"""Puts an attack on a pair into words that a report may hold."""


@dataclass(frozen=True)
class Trial:
    """An attack on a pair, and the judge's ruling on its fresh runs."""

    pair: Pair
    event: Event
    ruling: Ruling
    contender: Contender
    on_lone_key: bool = False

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
    runs = session.left(budget or session.budget)
    found = _Search(session, candidates, lambda event, _: event.describe(mask), lens, runs)
    found.explore(share)
    return found.conclude(share)


def search_in_looks(
    session: Session, tracks: Sequence[tuple[Candidates, Lens]], describe: Describe
) -> Iterator[tuple[Trial, int]]:
    """Search each track, with equal parts of the runs and of the significance budget.

    Each look starts afresh. Only the last must ask the judge: an earlier one does so where it has
    seen a clear violation, and a track that is refuted gets no further look. Each trial comes with
    the number of its track.
    """
    shares = dict.fromkeys(range(len(tracks)), 1 / len(tracks))
    thorough = min(_THOROUGH_RUNS, session.looks[-2:][0])
    for look in session.looks:
        session.begin(look)
        runs = session.left(session.budget)
        runs = (runs - min(_DIAGNOSIS_RUNS, math.ceil(runs * _DIAGNOSIS_FRACTION))) // len(tracks)
        if runs < _FEWEST_TO_SEARCH and look == session.looks[-1]:
            return
        searches = {n: _Search(session, tracks[n][0], describe, tracks[n][1], runs) for n in shares}
        for number, found in searches.items():
            found.explore(shares[number])
        clear = [number for number, found in searches.items() if found.is_clear]
        early: dict[int, list[Trial]] = {}
        for number in clear if thorough <= look < session.looks[-1] else ():
            early[number] = searches[number].conclude(shares[number] * _EARLY_SHARE)
            shares[number] *= 1 - _EARLY_SHARE
            if any(trial.ruling.refuted for trial in early[number]):
                del shares[number]
                yield from ((trial, number) for trial in early[number])
        if not shares or not session.goes_on(clear=look < thorough and clear == list(shares)):
            for number, share in shares.items():
                trials = early[number] if number in early else searches[number].conclude(share)
                yield from ((trial, number) for trial in trials)
            return


class _Search:
    """One search within `runs`. Others may draw between its `explore` and its `conclude`."""

    def __init__(
        self, session: Session, candidates: Candidates, describe: Describe, lens: Lens, runs: int
    ) -> None:
        assert session.judge.claim is not None
        self.curve = session.judge.claim.curve
        self.session, self.candidates, self.lens = session, candidates, lens
        self.describe, self.left = describe, runs
        self.goal: Goal = goal_for(session.judge.claim)
        self.field: list[Contender] = []
        self.failing: Contender | None = None
        self.lead: Lead | None = None
        self.wanted = self.reserved = 0
        """The runs that the lead's verdict needs, and those of this search that it gets."""

    def explore(self, share: float) -> None:
        """Narrow the pairs down to the best two."""
        self.budget = Budget(self.session.spent + self.left)
        field = screen(self.session, self.candidates, self.lens, self.budget)
        self._seek_lead(share * _LEAD_SHARE)
        for fraction, survivors in self._rounds(len(field)):
            runs = int(self.session.left(self.budget) * fraction / 2 / len(field))
            if runs or not field[0].runs:
                advance(self.session, field, max(runs, 1), self.goal)
            field = self._ranked(field)[:survivors]
        self.field, self.left = field, self.session.left(self.budget)

    def _seek_lead(self, share: float) -> None:
        session = self.session
        budget = session.part(_LEAD_SEARCH, self.budget)
        lead = find_lead(session, self.candidates.lone, self.goal, budget)
        if lead and (wanted := lead.runs_to_refute(self.curve, session.judge.level(share))):
            self.lead, self.wanted = lead, wanted
            self.reserved = min(wanted, int(session.left(self.budget) * _LEAD_CONFIRMATION))
            self.budget = Budget(self.budget.runs - self.reserved)

    @property
    def is_clear(self) -> bool:
        """Whether the verdict is all but sure to be a violation."""
        if self.lead and self.lead.hits >= _HITS_OF_A_CLEAR_LEAD:
            return True
        return self.failing is not None or any(map(self._is_clear, self.field))

    def _rounds(self, pairs: int) -> list[tuple[float, int]]:
        """For each round: its fraction of what is then left, and how many pairs survive it."""
        halvings = math.ceil(math.log(pairs, _HALVING))
        count = max(halvings, 3 if self.session.left(self.budget) > 5000 else 1)
        fraction = 1 - _CONFIRMING ** (1 / count)
        return [(fraction, max(2, math.ceil(pairs / _HALVING**n))) for n in range(1, count + 1)]

    def _ranked(self, field: list[Contender]) -> list[Contender]:
        """Best first. A plain failure is set aside, so that it hides no deeper fault."""
        ranked = sorted(field, key=lambda c: -round(c.best(self.goal, _HOPEFUL).merit, 6))
        failing = [c for c in ranked if c.fails_on_one_side and self._is_clear(c)]
        if failing and self.failing is None:
            self.failing = failing[0]
        return [contender for contender in ranked if contender not in failing] or ranked

    def _is_clear(self, contender: Contender) -> bool:
        return contender.best(self.goal, _SURE).merit > self.goal.bar

    def conclude(self, share: float) -> list[Trial]:
        """Spend the remaining runs, and `share`, on the judge's verdict."""
        leader = max(self.field, key=lambda c: round(c.best(self.goal, _CAREFUL).merit, 6))
        trials = []
        lead = self.lead
        if lead and (lead.is_rare or not self._is_clear(leader)):
            trials.append(self._confirm_lead(lead, share * _LEAD_SHARE))
            if trials[0].ruling.refuted:
                return trials
            share *= 1 - _LEAD_SHARE
        else:
            self.left += self.reserved
        self.budget = Budget(self.session.spent + self.left)
        finalists = [leader]
        if self.failing is not None and not leader.fails_on_one_side:
            finalists = [leader, self.failing] if self._is_clear(leader) else [self.failing]
        finalists = [self._shrunk(c) if self._is_clear(c) else c for c in finalists]
        for contender in finalists:
            left = self.session.left(self.budget) // 2
            runs = left if contender is finalists[-1] else int(left * 0.8)
            runs = contender.affordable(runs, self.session)
            if runs > 0:
                events = self._events(contender, runs, share / len(finalists))
                trials.append(self._confirm(contender, events, runs))
        return trials

    def _confirm_lead(self, lead: Lead, share: float) -> Trial:
        runs = self.reserved + self.session.extend(self.wanted - self.reserved)
        if lead.hits >= _HITS_OF_A_CLEAR_LEAD:
            runs, self.left = runs + self.left // 2, self.left - self.left // 2
        runs = lead.contender.affordable(max(runs // 2, 1), self.session)
        trial = self._confirm(lead.contender, {lead.event: share}, runs)
        seen = trial.ruling.measurement
        assert seen is not None
        hits, runs = lead.hits + round(seen.tpr * seen.members), lead.contender.runs + seen.members
        suspect = refutes(self.curve, np.array([hits]), np.array([runs]), _SUSPICION).all()
        if suspect and not seen.fpr and not trial.ruling.refuted:
            self.session.judge.cannot_clear(
                f"One output showed in {hits:,} of {runs:,} runs with a record, and never without "
                "it, as when noise is missing or a threshold on keys is too low. That is too few "
                f"to refute the claim. About --runs {2 * self.wanted} would settle it."
            )
        return replace(trial, on_lone_key=lead.is_rare)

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
            if self.session.left(budget) < 2 * runs + 64:
                break
            (drawn,) = self.session.compare("shrinking", [pair], 16, self.lens)
            rival = Contender.screened(pair, self.lens, drawn)
            advance(self.session, [rival], runs, self.goal)
            alike = rival.fails_on_one_side == contender.fails_on_one_side
            if alike and self._is_clear(rival) and rival.best(self.goal, _CAREFUL).merit >= needed:
                return rival
        return None

    def _confirm(self, contender: Contender, events: dict[Event, float], runs: int) -> Trial:
        task = replace(contender.task(runs), binnings=tuple(event.binning for event in events))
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
            attack = self.describe(event, contender)
            ruling = self.session.judge.weigh(counts, share=own_share, attack=attack)
            self.session.judge.illustrate(ruling, _roc(event, contender, np.sum(tallies, axis=0)))
            trials.append(Trial(contender.pair, event, ruling, contender))
        return max(trials, key=lambda t: (t.ruling.refuted, t.ruling.epsilon_lower or 0.0))

    def _events(self, contender: Contender, runs: int, share: float) -> dict[Event, float]:
        """The safest event, and perhaps a long shot that was seen too seldom to be sure of."""
        safe = contender.best(self.goal, self._caution(contender, runs, share))
        bold = contender.best(self.goal, _BOLD)
        shot = contender.distinguisher.own_value() if safe.merit <= self.goal.bar else None
        leads = bold.merit > max(self.goal.bar, safe.merit) + _LONG_SHOT_LEAD
        if shot is None and leads and bold.fpr < safe.fpr / 4:
            shot = bold.event
        if shot is None:
            return {safe.event: share}
        return {safe.event: share * (1 - _LONG_SHOT_SHARE), shot: share * _LONG_SHOT_SHARE}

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
