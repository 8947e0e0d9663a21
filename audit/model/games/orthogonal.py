"""A game in which each canary has weights to itself, and no other row moves them.

All other rows are blank, and each canary lights a few features. In a linear model its margin then
shows its own clipped gradients under the noise, which is the very case that accounting assumes.
A canary must be long enough to be clipped, yet so short that it is never learnt.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models.coins import CoinAttack, MarginAttack
from dpaudit.attacks.models.signals import Floats, Mask
from dpaudit.audit.model.games.game import CanaryGame, CanaryKind, Examples, ManyCanaries
from dpaudit.audit.model.games.initial_weights import InitialWeights
from dpaudit.audit.model.games.planting import Planter
from dpaudit.audit.model.trainer import Trainer

ORTHOGONAL = CanaryKind("orthogonal", "each with a gradient of its own", is_extreme=True)
# Logits that training spreads by this much leave a canary's gradient nearly as it was at first.
_SPREAD = 0.7
# Canaries of this length are clipped by any usual norm, and give a bias 1% of their gradient.
_LONG = 10.0
# The second length is this many times the first, for a clip norm that the first does not reach.
_LONGER = 4.0
# With fewer canaries, four runs may make the best game look like the worst.
_ENOUGH = 100


@dataclass(frozen=True, eq=False)
class OrthogonalCanaries(ManyCanaries):
    """Each answer is read beside that for the same label on a blank row, which has the bias."""

    is_tight = True

    def read(self, trainer: Trainer, model: Any, seen: NDArray[Any]) -> Floats:
        """The canaries' margins, and then the model's scores for their labels alone."""
        sides = self.both_sides
        labels, label_of = np.unique(sides.y, return_inverse=True)
        asked = Examples.joined(sides, Examples(self.base.stand_ins[[0] * len(labels)], labels))
        answers = self.answers(trainer, model, seen, asked)[0][: len(asked.y)]
        if self.task.classes is None:
            scores = answers[:, 0] * np.sign(asked.y - trainer.records.y.mean())
        else:
            scores = answers[np.arange(len(answers)), np.searchsorted(self.task.classes, asked.y)]
        both = np.array([self.task.fit(answers, asked.y).margin, scores])
        own, blank = np.split(both, [len(sides.y)], axis=1)
        return np.ravel(own - np.nan_to_num(blank, posinf=0, neginf=0)[:, label_of])

    def unread(self, trainer: Trainer, refused: bool) -> Floats:
        return np.full(2 * len(self.both_sides.y), np.nan)

    def attacks(self, trainer: Trainer, outputs: Floats, coins: Mask) -> Sequence[CoinAttack]:
        """A model that centres its inputs moves all canaries of a label together. In one that
        treats each class apart, the other classes add only noise."""
        labels, attack = self.both_sides.y, partial(MarginAttack, outputs, coins, gaussian=True)
        return [
            attack(read=lambda runs: runs[:, : len(labels)]),
            attack(read=lambda runs: runs[:, : len(labels)], labels=labels.reshape(-1, len(self))),
            attack(read=lambda runs: runs[:, len(labels) :], words="the scores of their labels"),
        ]


def search_runs_for(canaries: int) -> int:
    return 4 if canaries >= _ENOUGH else 8


def with_orthogonal_canaries(
    planter: Planter, weights: InitialWeights | None = None
) -> Iterator[CanaryGame]:
    """For any model whose answers change smoothly. One run shows how far training moves them."""
    usual = planter.row_length
    first = _game(planter, usual, weights)
    if len(first) < 2 or not (spread := _spread(planter, first)):
        return
    longest = max(_LONGER * usual, _LONG)
    unlearnt = min(usual * _SPREAD / spread, longest)
    # A sum of the rows has no gradient that could fade, so one game is as long as real rows are.
    longer = min(max(_LONGER * unlearnt, 2 * usual), longest)
    short, long = (_game(planter, length, weights) for length in (unlearnt, longer))
    yield short
    lengths = [np.linalg.norm(game.heads.x[:1] - planter.blank) for game in (short, long)]
    if lengths[1] > 2 * lengths[0]:  # Bounds may leave them nearly alike.
        yield long


def _game(planter: Planter, length: float, weights: InitialWeights | None) -> OrthogonalCanaries:
    points, classes, blank = planter.on_axes(length), planter.task.classes, planter.blank
    # Labels on one axis pull at nearly right angles, as long as half of the classes are left out.
    count = planter.rounded(min(len(points) * max(1, planter.classes // 2), planter.many))
    turn, axis = np.divmod(np.arange(count), len(points))
    if classes is None:
        ends = np.resize([planter.real.y.min(), planter.real.y.max()], count)
        heads = Examples(points[axis], planter.unlike(ends, beyond=planter.is_unbounded))
    else:
        heads = Examples(points[axis], classes[(axis + turn) % len(classes)])
    tails = None
    if planter.replaces and planter.is_unbounded:
        tails = Examples(2 * blank - heads.x, heads.y)
    elif planter.replaces:
        tails = Examples(heads.x, planter.unlike(heads.y))
    base, runs = planter.blank_base(count), search_runs_for(count)
    return OrthogonalCanaries(ORTHOGONAL, planter.task, base, heads, tails, runs, weights=weights)


def _spread(planter: Planter, game: OrthogonalCanaries) -> float:
    """How far the canaries' logits lie from a blank row's after training. 0 where none can tell."""
    table = game.table(planter.real.x, np.arange(len(game)) % 2 == 0)
    asked = np.concatenate([planter.blank, game.heads.x])
    try:
        with game.conditions():
            answers = planter.task.predict(planter.train(table), asked, table.y, sharp=True)
    except (Exception, SystemExit):  # The other games do without blank rows.
        return 0.0
    with np.errstate(invalid="ignore"):
        moves = (answers[1:] - answers[0])[:, : planter.classes]
        if planter.task.classes is not None:
            moves -= moves.mean(axis=1, keepdims=True)
    spread = float(np.sqrt(np.mean(moves**2))) / planter.task.scale
    return spread if np.isfinite(spread) else 0.0
