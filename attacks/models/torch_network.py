"""The `Network` of a torch module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call

from dpaudit.attacks.models.layers import LONGEST_GRADIENT, Directions, Weights, as_array, pull_on
from dpaudit.attacks.models.signals import Floats

_BATCH = 256


@dataclass(frozen=True, eq=False)
class TorchNetwork:
    """A module that is asked with other weights than its own, and is left as it was.

    Attributes:
        ask: Asks the model that is, or holds, the module about some records.
        classes: Those of the labels, or None in regression.
    """

    module: nn.Module
    ask: Callable[[NDArray[Any]], object]
    classes: NDArray[Any] | None

    def inputs(self, x: NDArray[Any]) -> Tensor:
        seen: list[Tensor] = []
        with self.module.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            self.ask(x)
        return torch.cat(seen)[: len(x)]

    def linear_layers(self, inputs: Tensor) -> list[str]:
        with self._watched() as calls:
            self.module(inputs)
        names, own = [call.name for call in calls], dict(self.module.named_parameters())
        flat = (call.name for call in calls if call.input.shape[:-1] == (len(inputs),))
        return [name for name in flat if names.count(name) == 1 and name in own]

    def logits(self, weights: Weights, inputs: Tensor) -> Floats:
        with torch.no_grad():
            batches = torch.split(inputs, _BATCH)
            logits = torch.cat([self._run(weights, x)[0] for x in batches])
        return as_array(logits).astype(float)

    def reaches(self, weights: Weights, layer: str, inputs: Tensor) -> bool:
        with torch.no_grad():
            return bool(self._run(weights, inputs)[1][layer].input.any())

    def directions(
        self, weights: Weights, layer: str, inputs: Tensor, labels: NDArray[Any]
    ) -> Directions:
        parts = []
        for start in range(0, len(labels), _BATCH):
            logits, calls = self._run(weights, inputs[start : start + _BATCH])
            pull = self._pull(logits, labels[start : start + _BATCH])
            (slopes,) = torch.autograd.grad(logits, calls[layer].nudge, pull)
            parts.append(Directions.of(as_array(slopes), as_array(calls[layer].input)))
        return Directions(*map(np.concatenate, zip(*parts, strict=True)))

    def efficiency(
        self, trained: Weights, layer: str, inputs: Tensor, labels: NDArray[Any], aim: Directions
    ) -> float:
        leaves = {name: value.requires_grad_() for name, value in self._tensors(trained).items()}
        parts = np.zeros(len(labels))
        for row in range(len(labels)):
            logits = self._run(leaves, inputs[[row]])[0]
            pull = self._pull(logits, labels[[row]])
            found = torch.autograd.grad(logits, [*leaves.values()], pull, materialize_grads=True)
            length = float(torch.stack([one.double().norm() for one in found]).norm())
            if length < LONGEST_GRADIENT:
                (moved,) = aim.take(np.array([row])).along(as_array(found[[*leaves].index(layer)]))
                parts[row] = moved / max(length, 1.0)
        return float(parts.mean())

    def _pull(self, logits: Tensor, labels: NDArray[Any]) -> Tensor:
        pull = pull_on(as_array(logits).astype(float), labels, self.classes)
        return torch.as_tensor(pull).to(logits)

    def _tensors(self, weights: Mapping[str, Any]) -> dict[str, Tensor]:
        own = self.module.get_parameter
        return {name: torch.as_tensor(value).to(own(name)) for name, value in weights.items()}

    def _run(self, weights: Mapping[str, Any], inputs: Tensor) -> tuple[Tensor, dict[str, "_Call"]]:
        """The logits, from before any softmax, and what each linear layer saw."""
        with self._watched() as calls:
            answer = functional_call(self.module, self._tensors(weights), (inputs,))
        last = calls[-1].output
        is_head = not torch.is_tensor(answer) or answer.numel() == last.numel()
        return (last if is_head else answer).reshape(len(inputs), -1), {c.name: c for c in calls}

    @contextmanager
    def _watched(self) -> Iterator[list["_Call"]]:
        """Without dropout, and without the hooks by which Opacus collects gradients."""
        calls: list[_Call] = []
        names = {part: f"{name}.weight".lstrip(".") for name, part in self.module.named_modules()}

        def note(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
            nudge = torch.zeros_like(output, requires_grad=True)
            calls.append(_Call(names[layer], given[0], output + nudge, nudge))
            # The next layer may work in place.
            return calls[-1].output.clone()

        with ExitStack() as stack:
            for part in names:
                quiet = {"training": False, "_backward_hooks": {}}
                stack.callback(vars(part).update, {name: vars(part)[name] for name in quiet})
                vars(part).update(quiet)
                if isinstance(part, nn.Linear):
                    stack.enter_context(part.register_forward_hook(note))
            yield calls


class _Call(NamedTuple):
    name: str
    input: Tensor
    output: Tensor
    nudge: Tensor
    """Zeros that were added to the output, and so have its gradient."""
