"""A game in the search: the attack that its runs teach, and the trial of that attack."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import chdtrc, rel_entr

from dpaudit.attacks.outputs.distinguisher import Distinguisher, contrast, exact_shifts
from dpaudit.attacks.outputs.events import Choice, Event, Tally
from dpaudit.attacks.outputs.features import Sides, joined_sides, one_side_fails
from dpaudit.audit.core.errors import TargetError
from dpaudit.audit.core.evidence import Counts
from dpaudit.audit.core.judge import Premise, Ruling
from dpaudit.audit.core.report import Measurement
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.confirm import confirm_together
from dpaudit.audit.engine.drawing import Drawn, Task
from dpaudit.audit.engine.game import Channel, Game
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.engine.search import SURE

# Past these, the runs of one game cost far more than the budget supposes.
_MOST_VALUES, _MOST_UNBATCHED_RUNS = 400_000_000, 20_000
# A diagnosis wants about this many outputs a side. The fresh runs make up what the search lacks.
_OUTPUTS_TO_DIAGNOSE = 200
# Enough batches for noise that a batch shares to show.
_FEWEST_BATCHES = 32
_IMPOSSIBLE = 1e-12
# The log of a ratio of scales that chance never gives.
_VASTLY = 20


@dataclass(eq=False)
class GameCandidate:
    """A game, what has been learnt of it, and what its runs cost."""

    game: Game
    goal: Goal
    channel: Channel = Channel.VALUES
    distinguisher: Distinguisher = field(default_factory=Distinguisher)
    size: float = 1.0
    features: int = 1
    rows: int = 0
    singly: bool = False
    overflowed: bool = False
    strength: float = 0.0
    """How far apart its sides looked in the screening."""
    fails_on_one_side: bool = False
    runs: int = 0
    """On each side, since the screening."""
    _choices: dict[tuple[float, float], Choice] = field(default_factory=dict)

    def screened(self, drawn: Drawn) -> "GameCandidate":
        """Take in a few paired runs, which rank the game and teach the attack nothing else."""
        assert drawn.sides is not None
        # Many features that differ by chance must not outweigh one that truly does.
        found = contrast(drawn.sides)
        strengths = np.sort(found.strength)[::-1]
        self.strength = math.hypot(*strengths[:2], *(strengths[2:] / 2))
        self.distinguisher.shifts = exact_shifts(drawn.sides)
        self.fails_on_one_side = one_side_fails(drawn.sides)
        self.note(drawn)
        # An overflow gives infinity, NaN or a constant. Vastly wider noise is another fault.
        if found.rescaling.max(initial=0) > _VASTLY and not any(s.failure[1] for s in drawn.sides):
            self.overflowed = False
        return self

    def note(self, drawn: Drawn) -> None:
        """Take in what a run costs."""
        self.singly |= drawn.singly
        self.overflowed |= drawn.overflowed
        self.rows = drawn.rows
        for side in drawn.sides or ():
            self.size = max(self.size, side.size)
            self.features = max(self.features, len(side.columns))

    def learn(self, results: Sequence[Drawn], *, paired: bool) -> None:
        """Take in the runs of the search."""
        for drawn in results:
            self.note(drawn)
            if drawn.sides is None:
                self.distinguisher.count(drawn.tallies)
        if stored := [drawn.sides for drawn in results if drawn.sides]:
            self.distinguisher.learn(stored, paired=paired)
            self.fails_on_one_side = one_side_fails(self.distinguisher.sides)
        self.runs += sum(drawn.runs for drawn in results) // 2
        self._choices.clear()

    def best(self, caution: float, margin: float = 0.0) -> Choice:
        if (key := (caution, margin)) not in self._choices:
            self._choices[key] = self.distinguisher.best(
                self.goal.merit, caution, margin=margin, rare=self.goal.rare
            )
        return self._choices[key]

    def beats_claim(self, caution: float = SURE) -> bool:
        return self.runs > 0 and self.best(caution).merit > self.goal.bar

    @property
    def plainly_fails(self) -> bool:
        return self.fails_on_one_side and self.beats_claim()

    def merit(self, caution: float, margin: float = 0.0) -> float:
        """A plain failure ranks last, so that it hides no deeper fault."""
        if not self.runs or self.plainly_fails:
            return -math.inf
        return self.best(caution, margin).merit - self.goal.bar

    def is_batched(self, sampler: Sampler) -> bool:
        return sampler.pilot.batched and not self.singly and self.channel is not Channel.TIMING

    def affordable(self, runs: int, sampler: Sampler) -> int:
        """`runs` on each side, or fewer where they are too costly."""
        if sampler.pilot.subject.takes_size and not self.is_batched(sampler):
            runs = min(runs, _MOST_UNBATCHED_RUNS)
        return min(runs, max(16, int(_MOST_VALUES / self.size)))


def advance(
    sampler: Sampler, budget: Budget, candidates: Sequence[GameCandidate], runs: int
) -> None:
    """Give each up to `runs` more, half on each side: stored while there is room, then tallied."""
    ends = [one.runs + one.affordable(runs // 2, sampler) for one in candidates]
    for storing in (True, False):
        pieces = []
        for one, end in zip(candidates, ends, strict=True):
            learnt, wanted = one.distinguisher, one.affordable(end - one.runs, sampler)
            # Single calls take turns, since drift over time would pass for a leak otherwise.
            paired = one.is_batched(sampler) and sampler.pilot.repeatable
            task = Task(one.game, wanted, one.channel, paired, singly=one.singly)
            if storing:
                task = replace(task, runs=min(wanted, learnt.room(one.features)))
            elif wanted > 0:
                learnt.freeze(one.goal.merit, one.goal.rare)
                task = replace(task, binnings=tuple(learnt.binnings))
            pieces.append(sampler.split(task, one.size, among=len(candidates)))
        results = sampler.draw([task for own in pieces for task in own], budget, "searching")
        for one, own in zip(candidates, pieces, strict=True):
            if own:
                one.learn([next(results) for _ in own], paired=own[0].paired)
        next(results, None)


@dataclass(frozen=True)
class FrozenAttack:
    """An event to confirm, its words for the report, and its part of the share."""

    event: Event
    words: str
    share: float = 1.0


@dataclass(frozen=True, eq=False)
class Confirmation:
    """An attack on a game, and the judge's ruling on its fresh runs."""

    candidate: GameCandidate
    event: Event
    ruling: Ruling
    sides: Sides
    """Outputs on both tables, for a diagnosis or a plot."""
    on_lone_key: bool = False

    @property
    def game(self) -> Game:
        return self.candidate.game

    @property
    def seen(self) -> Measurement:
        assert self.ruling.measurement is not None
        return self.ruling.measurement

    @property
    def counts(self) -> Counts:
        seen = self.seen
        hits = round(seen.tpr * seen.members), round(seen.fpr * seen.non_members)
        return Counts(hits[0], seen.members, hits[1], seen.non_members)


def confirm_attacks(
    sampler: Sampler,
    budget: Budget,
    candidate: GameCandidate,
    attacks: Sequence[FrozenAttack],
    *,
    premise: Premise | None = None,
    fewest: int | None = None,
    group: int = 1,
) -> Confirmation | None:
    """Spend the budget's runs and share on these attacks, and return the one that does best.

    Args:
        group: How many records the game's tables are apart.
    """
    budget = budget.part(most=2 * candidate.affordable(budget.left // 2, sampler))
    events, batched = [attack.event for attack in attacks], candidate.is_batched(sampler)
    binnings = tuple(event.binning for event in events)
    task = Task(candidate.game, 0, candidate.channel, singly=candidate.singly, binnings=binnings)
    tallies: list[list[Tally]] = [[] for _ in events]
    kept = [candidate.distinguisher.sides] if candidate.runs else []

    def draw(trials: int) -> list[Counts]:
        lacking = _OUTPUTS_TO_DIAGNOSE - sum(sides[0].runs for sides in kept)
        tasks, pieces = [], _FEWEST_BATCHES if batched and not tallies[0] else 1
        for piece in sampler.split(replace(task, runs=trials), candidate.size, fewest=pieces):
            tasks.append(replace(piece, keeps_outputs=lacking > 0))
            lacking -= piece.runs
        for drawn in sampler.draw(tasks, budget, "confirming"):
            kept.extend(filter(None, [drawn.sides]))
            for own, tally in zip(tallies, drawn.tallies, strict=True):
                own.append(tally)
        seen = zip(events, tallies, strict=True)
        return [replace(_counts(event, own, batched), group=group) for event, own in seen]

    words = [(attack.words, attack.share) for attack in attacks]
    rulings = confirm_together(draw, budget, attacks=words, premise=premise, cost=2, fewest=fewest)
    found = []
    for event, own, ruling in zip(events, tallies, rulings, strict=True):
        if ruling is not None:
            ranking = candidate.distinguisher.sides
            budget.judge.illustrate(ruling, _roc(event, ranking, np.sum(own, axis=0)))
            found.append(Confirmation(candidate, event, ruling, joined_sides(kept)))
    return max(found, key=lambda c: (c.ruling.refuted, c.ruling.epsilon_lower or 0.0), default=None)


def _counts(event: Event, tallies: list[Tally], batched: bool) -> Counts:
    hits = np.array([[event.hits(side) for side in tally] for tally in tallies])
    tried = np.array([tally.sum(axis=1) for tally in tallies])
    if batched and _scatter_too_much(hits, tried):
        raise TargetError(
            "The outputs that the target returns for one call with `size` are not independent "
            "of each other. Draw all of the noise afresh for each, or remove the parameter."
        )
    sides = list(zip(hits.sum(axis=0).tolist(), tried.sum(axis=0).tolist(), strict=True))
    return Counts(*sides[event.likelier], *sides[1 - event.likelier])


def _scatter_too_much(hits: np.ndarray, tried: np.ndarray) -> bool:
    """A G-test of the batches on each side. Twice its usual freedom covers small counts."""
    expected = tried * hits.sum(axis=0) / tried.sum(axis=0)
    surprise = rel_entr(hits, expected) + rel_entr(tried - hits, tried - expected)
    return bool((chdtrc(2 * len(hits), 2 * surprise.sum(axis=0)) < _IMPOSSIBLE).any())


def _roc(event: Event, ranking: Sides, tallies: Tally) -> list[Counts]:
    """Ever wider events on the fresh runs, in an order that the search's runs fixed."""
    sums = np.cumsum(tallies[:, event.ranked_bins(ranking)], axis=1)
    caught, flagged = sums[event.likelier].tolist(), sums[1 - event.likelier].tolist()
    return [Counts(a, caught[-1], b, flagged[-1]) for a, b in zip(caught, flagged, strict=True)]
