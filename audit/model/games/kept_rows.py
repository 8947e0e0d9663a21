"""A game that picks, from a model's arrays, the one of many candidates that it trained on.

A model that never saw any of K candidates names the chosen one with chance 1/K. The table with that
one is a neighbour of the table without it, so the claim allows only its TPR at an FPR of 1/K.
A few runs therefore refute a large ε, even where the model keeps only some of its rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import canaries
from dpaudit.attacks.models.coins import CoinAttack
from dpaudit.attacks.models.signals import Floats, Mask
from dpaudit.audit.core.evidence import Counts, Design
from dpaudit.audit.model import stored
from dpaudit.audit.model.games.game import CanaryGame, CanaryKind, Examples
from dpaudit.audit.model.games.planting import Planter
from dpaudit.audit.model.trainer import Stream, Trainer

STORED = CanaryKind("stored", "looked for in the model's own arrays")
# They fill most of one batch.
_CANDIDATES = 1800
# The first show a model that keeps most rows, and the second one that keeps 2% at ε = 1.
_RUNS, _RUNS_IF_LIKELY = 16, 256


class HeldAttack:
    """Names the candidate that the arrays hold. It needs no search."""

    words = "the candidate that they hold"
    unsettled = False

    def scores(self, outputs: Floats) -> Floats:
        return np.nan_to_num(outputs)

    def rates(self, caution: float) -> tuple[Floats, Floats]:
        return np.ones(1), np.full(1, 1 / _CANDIDATES)


@dataclass(frozen=True, eq=False, kw_only=True)
class KeptRows(CanaryGame):
    """One of many new rows replaces a real one, and is looked for in `stored_in`."""

    stored_in: str
    most_runs: int
    design = Design.INDEPENDENT

    def __str__(self) -> str:
        return f"1 canary of {len(self):,} candidates ({self.kind.words})"

    def read(self, trainer: Trainer, model: Any, seen: NDArray[Any]) -> Floats:
        return stored.scores_in(model, self.stored_in, self.heads.x)

    def unread(self, trainer: Trainer, refused: bool) -> Floats:
        return np.full(len(self), np.nan)

    def attacks(self, trainer: Trainer, outputs: Floats, coins: Mask) -> Sequence[CoinAttack]:
        return [HeldAttack()]

    def coins(self, rng: np.random.Generator, runs: int) -> Mask:
        return np.asarray(rng.integers(len(self), size=(runs, 1)) == np.arange(len(self)))

    def evidence(self, scores: Floats, coins: Mask) -> Counts | None:
        """One guess among K in each run is an FPR of 1/K, which the judge rounds up."""
        right = int(np.sum((scores.argmax(axis=1) == coins.argmax(axis=1)) & scores.any(axis=1)))
        # Finding nothing here must not clear a claim.
        return Counts(right, len(coins), len(coins), coins.size) if right else None


def with_kept_rows(planter: Planter) -> Iterator[CanaryGame]:
    """For a model that seems to keep rows. A wrong label makes a candidate a support vector."""
    if (place := planter.stored_in) is not None:
        x = canaries.unique(planter.real.x, _CANDIDATES, planter.rng)
        heads = Examples(x, planter.unlike(planter.predicted(x, np.resize(planter.real.y, len(x)))))
        runs = _RUNS_IF_LIKELY if _keeps_members(planter, place) else _RUNS
        base = planter.base(STORED, 1)
        yield KeptRows(STORED, planter.task, base, heads, None, 0, stored_in=place, most_runs=runs)


def _keeps_members(planter: Planter, place: str) -> bool:
    """Whether a model of half the rows keeps those, and not rows that it has from elsewhere."""
    trainer, member = planter.trainer, np.ones(len(planter.real.y), dtype=bool)
    member[planter.spare[::2]] = False
    try:
        model = trainer.train_on(*planter.real.take(member), trainer.sequence(Stream.CANARIES, 0))
        held = stored.scores_in(model, place, planter.real.x) > 0
    except Exception:  # The shadow models will fail too, and say why.
        return True
    return bool(held[member].mean() > 2 * held[~member].mean())
