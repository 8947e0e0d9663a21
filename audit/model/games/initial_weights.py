"""Starts a network from the same weights in every run.

After a little training, a network's random initial weights hide a record better than its noise
does, so the final model looks private though training added no noise at all. No accountant counts
that as privacy: a proof of DP-SGD holds for initial weights that the attacker knows.

Torch's initialisers whose scale follows from a layer's shape are fixed. Any other draw could be how
the target makes its noise, so it is fixed only once training has shown it to be a layer's start.

Dropout between a network's layers hides a record too, and the proof holds for any masks as well. So
it gets the mask that drops nothing.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from dpaudit.attacks.models.layers import as_array
from dpaudit.audit.model.draws import DrawnLayer, layers_drawn_as
from dpaudit.audit.runtime.patching import replaced

_SCALED_BY_SHAPE = (
    "kaiming_normal_",
    "kaiming_uniform_",
    "orthogonal_",
    "xavier_normal_",
    "xavier_uniform_",
)


@dataclass(frozen=True)
class InitialWeights:
    """What torch's initialisers draw from `seed`, with weights of some shapes times a factor.

    Attributes:
        layers: The draws to fix in place of those, for a network that starts in another way.
    """

    seed: int
    factors: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    layers: tuple[DrawnLayer, ...] = ()

    @property
    def words(self) -> str:
        return (
            "initial weights that the audit chose" if self.factors else "the same initial weights"
        )

    @contextmanager
    def fixed(self) -> Iterator[dict[Any, Any]]:
        """Gives each tensor that is initialised meanwhile, with a copy of its first values."""
        drawing = _Drawing(self)
        with ExitStack() as stack:
            if (torch := sys.modules.get("torch")) is not None:
                for home, name in () if self.layers else _initialisers(torch.nn):
                    stack.enter_context(replaced(home, name, drawing.seeded(getattr(home, name))))
                home = torch.nn.functional
                stack.enter_context(replaced(home, "dropout", _keeping_all(home.dropout)))
            if self.layers:
                stack.enter_context(layers_drawn_as(self.layers, self.factors, drawing.drawn))
            yield drawing.drawn


def is_scaled(parameter: str) -> bool:
    """Whether a factor applies to the parameter of this name. Biases keep their size."""
    return "weight" in parameter.rpartition(".")[2]


class _Drawing:
    """The initialisers' calls in one run."""

    def __init__(self, weights: InitialWeights) -> None:
        self.drawn: dict[Any, Any] = {}
        self._weights, self._calls, self._busy = weights, 0, False

    def seeded(self, initialise: Callable[..., Any]) -> Callable[..., Any]:
        torch = sys.modules["torch"]

        @wraps(initialise)
        def seeded(*args: Any, **kwargs: Any) -> Any:
            if self._busy:  # A layer calls on an initialiser.
                return initialise(*args, **kwargs)
            # The noise that follows must come from the run's own random state.
            state = torch.default_generator.get_state()
            torch.default_generator.manual_seed(self._weights.seed + self._calls)
            self._calls, self._busy = self._calls + 1, True
            try:
                result = initialise(*args, **kwargs)
            finally:
                self._busy = False
                torch.default_generator.set_state(state)
            if torch.is_tensor(result):
                self._note("weight", result)
            else:
                for name, tensor in args[0].named_parameters(recurse=False):
                    self._note(name, tensor)
            return result

        return seeded

    def _note(self, name: str, tensor: Any) -> None:
        if is_scaled(name):
            tensor.data.mul_(self._weights.factors.get(tuple(tensor.shape), 1.0))
        self.drawn[tensor] = as_array(tensor).copy()


def _keeping_all(dropout: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(dropout)
    def kept(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        # Dropout on data, gradients or each record's loss could be how the target samples.
        hidden = input.requires_grad and input.ndim > 1 and input.shape[-1] > 1
        if training and hidden and 0 < p < 1:
            return input / (1 - p)
        return dropout(input, p, training, inplace)

    return kept


def _initialisers(nn: Any) -> list[tuple[Any, str]]:
    layers = nn.Linear, nn.modules.conv._ConvNd, nn.RNNBase, nn.Embedding
    return [
        *((layer, "reset_parameters") for layer in (*layers, nn.GroupNorm, nn.LayerNorm)),
        *((nn.init, name) for name in _SCALED_BY_SHAPE),
    ]
