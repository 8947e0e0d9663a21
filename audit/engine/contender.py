"""A pair of neighbours in the running, with all that has been seen of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dpaudit.attacks.outputs.distinguisher import Distinguisher, contrast, exact_shifts
from dpaudit.attacks.outputs.events import Choice
from dpaudit.attacks.outputs.features import Kind, Sample, Sides, Special
from dpaudit.audit.engine.drawing import Drawn, Lens, Pair, Task
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.engine.session import Session

_MOST_VALUES = 400_000_000
_MOST_SINGLE_RUNS = 20_000


@dataclass(eq=False)
class Contender:
    """A pair, its distinguisher, and what its runs cost."""

    pair: Pair
    lens: Lens
    size: float
    singly: bool = False
    overflowed: bool = False
    features: int = 1
    strength: float = 0.0
    """How far apart its sides looked in the first few runs."""
    failed_at_first: bool = False
    rows: int = 0
    runs: int = 0
    """On each side, since those first few."""
    distinguisher: Distinguisher = field(default_factory=Distinguisher)
    _choices: dict[float, Choice] = field(default_factory=dict)

    @classmethod
    def screened(cls, pair: Pair, lens: Lens, drawn: Drawn) -> "Contender":
        """From a few runs of both sides."""
        assert drawn.sides is not None
        found = contrast(drawn.sides)
        # Many features that differ by chance must not outweigh one that truly does.
        strengths = np.sort(found.strength)[::-1]
        strength = math.hypot(*strengths[:2], *(strengths[2:] / 2))
        contender = cls(pair, lens, 1.0, strength=strength)
        contender.distinguisher.shifts = exact_shifts(drawn.sides)
        contender.failed_at_first, contender.rows = one_side_fails(drawn.sides), drawn.rows
        contender.note(drawn)
        return contender

    def note(self, drawn: Drawn) -> None:
        self.singly |= drawn.singly
        self.overflowed |= drawn.overflowed
        for side in drawn.sides or ():
            self.size = max(self.size, side.size)
            self.features = max(self.features, len(side.columns))

    def affordable(self, runs: int, session: Session) -> int:
        """`runs`, or fewer where each costs far more than the budget supposes."""
        unbatched = self.singly or self.lens is Lens.TIME or session.pilot.singly
        if unbatched and session.pilot.subject.takes_size:
            runs = min(runs, _MOST_SINGLE_RUNS)
        return min(runs, max(16, int(_MOST_VALUES / self.size)))

    def task(self, runs: int) -> Task:
        return Task(self.pair, runs, self.lens, singly=self.singly)

    def best(self, goal: Goal, caution: float) -> Choice:
        if caution not in self._choices:
            self._choices[caution] = self.distinguisher.best(goal.merit, caution)
        return self._choices[caution]

    def forget_choices(self) -> None:
        self._choices.clear()

    @property
    def fails_on_one_side(self) -> bool:
        return one_side_fails(self.distinguisher.sides)


def one_side_fails(sides: Sides) -> bool:
    """Whether one side mostly gives an exception, None or NaN, and the other never does."""
    rates = sorted(failure(side)[1] for side in sides)
    return rates[0] == 0 and rates[1] > 0.5


def failure(sample: Sample) -> tuple[str, float]:
    """The most common of the outputs that are no value, in words, and its share of the runs."""
    worst = "", 0.0
    specials = [
        (code, label.words)
        for code, label in sample.labels.items()
        if isinstance(label, Special) and label.failed
    ]
    for feature, column in sample.columns.items():
        if feature.kind is Kind.LABEL:
            for code, words in specials:
                if (share := float(np.mean(column == code))) > worst[1]:
                    worst = words, share
    return worst


def advance(session: Session, contenders: Sequence[Contender], runs: int, goal: Goal) -> None:
    """Give each up to `runs` more on each side: stored while there is room, and then tallied."""
    wanted = [contender.affordable(runs, session) for contender in contenders]
    stored = [
        min(count, contender.distinguisher.room(contender.features))
        for contender, count in zip(contenders, wanted, strict=True)
    ]
    storing = [contender.task(n) for contender, n in zip(contenders, stored, strict=True)]
    for contender, count, done in zip(
        _run(session, contenders, storing), wanted, stored, strict=True
    ):
        if count > done and not contender.distinguisher.frozen:
            contender.distinguisher.freeze(goal.merit)
    tallying = [
        replace(
            c.task(c.affordable(count - done, session)), binnings=tuple(c.distinguisher.binnings)
        )
        for c, count, done in zip(contenders, wanted, stored, strict=True)
    ]
    list(_run(session, contenders, tallying))


def _run(
    session: Session, contenders: Sequence[Contender], tasks: Sequence[Task]
) -> Iterator[Contender]:
    """Each contender, as soon as it has taken in the runs of its task."""
    pieces = [
        session.split(task, contender.size, len(contenders)) if task.runs else []
        for contender, task in zip(contenders, tasks, strict=True)
    ]
    results = session.draw("searching", [piece for own in pieces for piece in own])
    for contender, own in zip(contenders, pieces, strict=True):
        if own:
            _absorb(contender, [next(results) for _ in own])
        yield contender
    next(results, None)


def _absorb(contender: Contender, results: list[Drawn]) -> None:
    batches: list[Sides] = []
    for drawn in results:
        contender.note(drawn)
        if drawn.sides is None:
            contender.distinguisher.count(drawn.tallies)
        else:
            batches.append(drawn.sides)
    if batches:
        contender.distinguisher.learn(batches)
    contender.runs += sum(drawn.runs for drawn in results) // 2
    contender.forget_choices()
