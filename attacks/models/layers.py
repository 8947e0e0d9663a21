"""Canaries whose gradients fall in one linear layer of a network, each in a direction of its own.

There a record's gradient is the outer product of the layer's input and its output's gradient. So
two thin matrices hold the directions of many records, and the angles between them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from torch import Tensor, nn
from torch.func import functional_call

from dpaudit.attacks.models.signals import Floats

Weights = Mapping[str, Tensor]

# The sum of a canary's squared cosines with all others. At μ = 1 it costs the attack 2% of μ.
CROSSTALK = 0.15
# A record whose output's gradient is shorter than this is nearly learnt.
_LEAST_ERROR = 0.3
# Longer gradients are near overflow in single precision, once they are squared.
_LONGEST_GRADIENT = 1e15
_BATCH = 256


class Directions(NamedTuple):
    """The way in which each record moves a layer's weights. Rows have length 1, or else 0."""

    outputs: NDArray[np.float32]
    inputs: NDArray[np.float32]

    def take(self, which: NDArray[Any]) -> "Directions":
        return Directions(self.outputs[which], self.inputs[which])

    def along(self, weights: Tensor) -> Floats:
        """How far the layer's weights reach in each direction."""
        matrix = weights.detach().cpu().double().numpy()
        return np.asarray(np.sum((self.outputs @ matrix) * self.inputs, axis=1))

    def cosines(self) -> NDArray[np.float32]:
        """Between every two of them."""
        return (self.outputs @ self.outputs.T) * (self.inputs @ self.inputs.T)

    def agreement(self, other: "Directions") -> NDArray[np.float32]:
        """The cosine of each with its counterpart."""
        outputs, inputs = (np.sum(a * b, axis=1) for a, b in zip(self, other, strict=True))
        return np.asarray(outputs * inputs)


def nearly_orthogonal(directions: Directions, most: int) -> NDArray[np.intp]:
    """Greedily, as many of them as disturb one another little."""
    squares = directions.cosines() ** 2
    crosstalk, chosen = np.where(squares.diagonal() > 0.5, 0.0, np.inf), list[int]()
    while len(chosen) < most and crosstalk.min(initial=np.inf) <= CROSSTALK:
        # Rounded, so that the last digits of a product decide no tie.
        chosen.append(int(crosstalk.round(4).argmin()))
        crosstalk += squares[chosen[-1]]
    return np.array(chosen, dtype=np.intp)


@dataclass(frozen=True, eq=False)
class Network:
    """A module that is asked with other weights than its own, and is left as it was.

    Attributes:
        ask: Asks the model that is, or holds, the module about some records.
        classes: Those of the labels, or None in regression.
    """

    module: nn.Module
    ask: Callable[[NDArray[Any]], object]
    classes: NDArray[Any] | None

    def inputs(self, x: NDArray[Any]) -> Tensor:
        """What the module gets when the model is asked about `x`."""
        seen: list[Tensor] = []
        with self.module.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            self.ask(x)
        return torch.cat(seen)[: len(x)]

    def linear_layers(self, inputs: Tensor) -> list[str]:
        """The names of the weights of those that are used once, on a row for each record."""
        with self._watched() as calls:
            self.module(inputs)
        names, own = [call.name for call in calls], dict(self.module.named_parameters())
        flat = (call.name for call in calls if call.input.shape[:-1] == (len(inputs),))
        return [name for name in flat if names.count(name) == 1 and name in own]

    def logits(self, weights: Weights, inputs: Tensor) -> Floats:
        with torch.no_grad():
            batches = torch.split(inputs, _BATCH)
            return np.concatenate([_array(self._run(weights, x)[0]) for x in batches])

    def reaches(self, weights: Weights, layer: str, inputs: Tensor) -> bool:
        """Whether these records give the layer any input, without which it has no gradient."""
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
            parts.append((_unit_rows(slopes), _unit_rows(calls[layer].input)))
        return Directions(*map(np.concatenate, zip(*parts, strict=True)))

    def efficiency(
        self, trained: Weights, layer: str, inputs: Tensor, labels: NDArray[Any], aim: Directions
    ) -> float:
        """The mean part of a clip norm of 1 by which these records move the layer along `aim`."""
        leaves = {name: value.detach().requires_grad_() for name, value in trained.items()}
        parts = np.zeros(len(labels))
        for row in range(len(labels)):
            logits = self._run(leaves, inputs[[row]])[0]
            pull = self._pull(logits, labels[[row]])
            found = torch.autograd.grad(logits, [*leaves.values()], pull, materialize_grads=True)
            length = float(torch.stack([one.double().norm() for one in found]).norm())
            if length < _LONGEST_GRADIENT:
                (moved,) = aim.take(np.array([row])).along(found[[*leaves].index(layer)])
                parts[row] = moved / max(length, 1.0)
        return float(parts.mean())

    def _pull(self, logits: Tensor, labels: NDArray[Any]) -> Tensor:
        """The way in which the usual losses move each record's logits, unless it is learnt."""
        values = np.nan_to_num(_array(logits))
        if self.classes is None:
            pull = np.sign(labels[:, None] - values)
        elif (width := values.shape[1]) == 1:
            pull = (labels == self.classes[-1])[:, None] - special.expit(values)
        else:
            columns = self.classes if width == len(self.classes) else np.arange(width)
            pull = (labels[:, None] == columns) - special.softmax(values, axis=1)
        pull[np.linalg.norm(pull, axis=1) < _LEAST_ERROR] = 0
        return torch.as_tensor(pull).to(logits)

    def _run(self, weights: Weights, inputs: Tensor) -> tuple[Tensor, dict[str, "_Call"]]:
        """The logits, from before any softmax, and what each linear layer saw."""
        with self._watched() as calls:
            answer = functional_call(self.module, dict(weights), (inputs,))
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


def _array(values: Tensor) -> Floats:
    return values.detach().cpu().double().numpy()


def _unit_rows(values: Tensor) -> NDArray[np.float32]:
    rows = np.nan_to_num(_array(values), posinf=0, neginf=0)
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    return np.asarray(rows / lengths, dtype=np.float32)
