"""Starts a network from the same weights in every run.

After a little training, a network's random initial weights hide a record better than its noise
does, so the final model looks private though training added no noise at all. No accountant counts
that as privacy: a proof of DP-SGD holds for initial weights that the attacker knows.

Only initialisers whose scale follows from a layer's shape are fixed. One that takes a scale, such
as `nn.init.normal_`, could be how the target draws its noise.

Dropout between a network's layers hides a record too, and the proof holds for any masks as well. So
it gets the mask that drops nothing.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

_SCALED_BY_SHAPE = (
    "kaiming_normal_",
    "kaiming_uniform_",
    "orthogonal_",
    "xavier_normal_",
    "xavier_uniform_",
)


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
