"""Games that start a network from the same weights in every run.

After a little training, a network's random initial weights hide a record better than its noise
does, so the final model looks private though training added no noise at all. No accountant counts
that as privacy: a proof of DP-SGD holds for initial weights that the attacker knows.

Only initialisers whose scale follows from a layer's shape are fixed. One that takes a scale, such
as `nn.init.normal_`, could be how the target draws its noise.

Dropout between a network's layers hides a record too, and the proof holds for any masks as well. So
it gets the mask that drops nothing.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, Self
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models import deviation
from dpaudit.attacks.models.coins import CoinAttack, by_coin, filled, thresholds
from dpaudit.attacks.models.signals import Floats, Mask, class_margin
from dpaudit.audit.model.games.game import (
    BaseTable,
    CanaryGame,
    Examples,
    ManyCanaries,
    OneCanary,
    tamed,
)
from dpaudit.audit.model.games.planting import DISTANT, FAR_REACH, FEW, SCATTERED, Planter
from dpaudit.audit.model.trainer import Stream, Trainer

# Canaries' gradients drown one another unless each has about so many weights to itself.
_WEIGHTS_PER_CANARY = 10
# Among so many points, an untrained network is sure of each class somewhere.
_POINTS_TRIED = 512
# In log-odds. Beyond this, a row that is fitted has next to no gradient.
_SURE_MARGIN = 10.0
_SCALED_BY_SHAPE = (
    "kaiming_normal_",
    "kaiming_uniform_",
    "orthogonal_",
    "xavier_normal_",
    "xavier_uniform_",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class FromFixedWeights(CanaryGame):
    """Every run's network starts from the weights that `weights_seed` gives."""

    weights_seed: int

    @property
    def fixes_weights(self) -> bool:
        return True

    def conditions(self) -> AbstractContextManager[None]:
        return InitialWeights(self.weights_seed).fixed()


class SeveralFromFixedWeights(FromFixedWeights, ManyCanaries):
    """As few canaries as the first layer can keep apart."""


class OneFromFixedWeights(FromFixedWeights, OneCanary):
    """Its runs are so alike that each can be held against those that came up tails."""

    @property
    def _stand_ins(self) -> Examples:
        choices, first = np.unique(self.base.choice, return_index=True)
        return Examples(self.base.stand_ins[choices], self.base.labels[first])

    def read(self, trainer: Trainer, model: Any, seen: NDArray[Any]) -> Floats:
        """The user's scores, the canary's margin, and then those of the stand-ins."""
        asked = Examples.joined(self.heads, self.tails, self._stand_ins)
        margins = np.clip(self.margins(trainer, model, seen, asked)[0], -1e12, 1e12)
        own, others = np.split(margins, [2 if self.tails else 1])
        margin = own[0] - own[1:].sum()
        return np.concatenate([tamed(trainer.scores(model)), [margin], np.nan_to_num(others)])

    def unread(self, trainer: Trainer, refused: bool) -> Floats:
        return np.full(len(trainer.attacks) + 1 + len(self._stand_ins.y), np.nan)

    def attacks(self, trainer: Trainer, outputs: Floats, coins: Mask) -> Sequence[CoinAttack]:
        own = deviation.fit(*by_coin(filled(outputs), coins), first=len(trainer.attacks))
        return [*thresholds(outputs, coins, trainer.attack_names), own]

    def for_search(self, run: int, coins: Mask) -> Self:
        """Gives both runs of a pair one size of table: that of tails, and next that of heads.

        DP-SGD takes the size to be public, and a network shows it. So the search must learn to
        disregard it, and never be drawn to a game by it.
        """
        return self if self.tails else self.resized(run // 2 % 2 - int(coins[0]))


def from_fixed_weights(planter: Planter) -> Iterator[CanaryGame]:
    """For a function that initialises torch layers."""
    if "torch" not in sys.modules:
        return
    trainer, task, (x, y) = planter.trainer, planter.task, planter.real
    weights = InitialWeights(int(planter.rng.integers(2**31)))
    with weights.fixed():
        model = trainer.train_on(x, y, trainer.sequence(Stream.CANARIES, 1))
    if not weights.drawn:
        return
    planter = replace(planter, model=model)
    kind = DISTANT if planter.has_floats else SCATTERED
    # Far rows saturate a bounded network, so a near canary has the first layer to itself.
    alone = SCATTERED if planter.has_floats and _is_bounded(planter) else kind
    weights.rewind()
    first_layer = x[0].size * (1 if task.classes is None else len(task.classes))
    several = min(planter.many // FEW, first_layer // _WEIGHTS_PER_CANARY)
    # One canary is read far more sharply than each of very few.
    if several >= FEW:
        base, sides = _quiet_base(planter, several), planter.sides(kind, several, FAR_REACH)
        yield SeveralFromFixedWeights(kind, task, base, *sides, weights_seed=weights.seed)
    base, sides = _quiet_base(planter, 1), planter.sides(alone, 1, FAR_REACH)
    yield OneFromFixedWeights(alone, task, base, *sides, search_runs=8, weights_seed=weights.seed)


def _is_bounded(planter: Planter) -> bool:
    """Whether the model stays unsure even far from the data, as with tanh or a layer norm."""
    predictions = planter.predict(planter.invented(DISTANT, _POINTS_TRIED, FAR_REACH))
    if predictions is None or planter.task.classes is None:
        return False
    return bool(np.median(class_margin(predictions, predictions.argmax(axis=1))) < _SURE_MARGIN)


def _quiet_base(planter: Planter, canaries: int) -> BaseTable:
    """Rows that the untrained model fits already, so that only canaries move it."""
    rows, classes = planter.base(SCATTERED, canaries).rows, planter.task.classes
    labels, choice = planter.real.y[rows], np.zeros(len(rows), dtype=np.intp)
    if classes is None:
        points = planter.within_bounds(np.zeros_like(planter.real.x[:1]))
    else:
        kind = DISTANT if planter.has_floats else SCATTERED
        points = planter.invented(kind, _POINTS_TRIED, FAR_REACH)
    if (predictions := planter.predict(points)) is None:
        return BaseTable(rows, labels, points[:1], choice)
    if classes is None:
        limits = (-np.inf, np.inf) if planter.bounds is None else (labels.min(), labels.max())
        labels[:] = np.clip(np.nan_to_num(predictions[0, 0]), *limits)
        return BaseTable(rows, labels, points, choice)
    margins = np.nan_to_num(
        [class_margin(predictions, np.full(len(points), place)) for place in range(len(classes))]
    )
    surest = margins.max(axis=1).argmax()
    choice = np.where(np.isin(rows, planter.spare), surest, np.searchsorted(classes, labels))
    return BaseTable(rows, classes[choice], points[margins.argmax(axis=1)], choice)


class InitialWeights:
    """What torch's initialisers draw from `seed` in one run."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.drawn: list[tuple[Any, Any]] = []
        """Each tensor that was initialised, with a copy of its first values."""

    @contextmanager
    def fixed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for home, name in _initialisers():
                stack.enter_context(
                    mock.patch.object(home, name, self._seeded(getattr(home, name)))
                )
            if (torch := sys.modules.get("torch")) is not None:
                home = torch.nn.functional
                stack.enter_context(mock.patch.object(home, "dropout", _keeping_all(home.dropout)))
            yield

    def rewind(self) -> None:
        """Undo the training of the model that was built meanwhile."""
        for tensor, first in self.drawn:
            # A frozen layer was not trained, and may hold weights that were loaded since.
            frozen = (
                isinstance(tensor, sys.modules["torch"].nn.Parameter) and not tensor.requires_grad
            )
            if tensor.shape == first.shape and not (frozen or first.is_meta):
                tensor.data.copy_(first)

    def _seeded(self, initialise: Callable[..., Any]) -> Callable[..., Any]:
        torch = sys.modules["torch"]

        @wraps(initialise)
        def seeded(*args: Any, **kwargs: Any) -> Any:
            # The noise that follows must come from the run's own random state.
            state = torch.default_generator.get_state()
            torch.default_generator.manual_seed(self.seed + len(self.drawn))
            try:
                result = initialise(*args, **kwargs)
            finally:
                torch.default_generator.set_state(state)
            tensors = [result] if torch.is_tensor(result) else args[0].parameters(recurse=False)
            self.drawn += [(tensor, tensor.detach().clone()) for tensor in tensors]
            return result

        return seeded


def _keeping_all(dropout: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(dropout)
    def kept(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        # Dropout on data, gradients or each record's loss could be how the target samples.
        hidden = input.requires_grad and input.ndim > 1 and input.shape[-1] > 1
        if training and hidden and 0 < p < 1:
            return input / (1 - p)
        return dropout(input, p, training, inplace)

    return kept


def _initialisers() -> list[tuple[Any, str]]:
    if (torch := sys.modules.get("torch")) is None:
        return []
    layers = torch.nn.Linear, torch.nn.modules.conv._ConvNd, torch.nn.RNNBase
    return [
        *((layer, "reset_parameters") for layer in layers),
        *((torch.nn.init, name) for name in _SCALED_BY_SHAPE),
    ]
