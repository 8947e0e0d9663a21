"""Tells what the model was run on before an update, without changing what it does."""

import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as modules

from dpaudit.attacks.batches.copies import Values
from dpaudit.attacks.gradients.step import Array, norm
from dpaudit.audit.training.arrays import tensors_in
from dpaudit.audit.training.watch.log import Reach
from dpaudit.audit.training.watch.movement import WeightChange
from dpaudit.audit.training.watch.points import operations_so_far
from dpaudit.audit.training.watch.tables import Allowance, shortened
from dpaudit.audit.training.watch.tensors import sample

_MOST_CALLS, _GIVEN_PER_CALL, _MOST_SAVED, _COMPARED = 4, 2, 6, 64
# Float32 gradients that were only rescaled, as by clip_grad_norm_, agree far more closely.
_RESCALED = 1e-6
# Leaves room for weight decay, and for the rounding of a small step.
_DESCENDED = 1e-2
# Encoders come first and calibration last, so the modules in the middle give way.
_MOST_MODULES, _NUMBERS_PER_MODULE = 8, 2**21
Computed = deque[tuple[Values, Values]]
_MOST_NODES = 20_000


@dataclass
class _ModuleCall:
    """One of an outermost module, with the numbers of the operations that autograd recorded."""

    first: int
    end: float = math.inf
    used: bool = False
    given: list[torch.Tensor] = field(default_factory=list)


class ModelInputs:
    """Notes what modules are given, and what a backward pass computes from and leaves behind.

    `before_backward` says whether to look: None for no, or else whether a fresh batch is in use.
    """

    def __init__(self, before_backward: Callable[[], bool | None], allowance: Allowance) -> None:
        self._before_backward = before_backward
        self._allowance = allowance
        self._left: list[tuple[torch.Tensor, Array, Array]] = []
        """Each weight that the last backward pass reached, with samples of it and its gradient."""
        self._calls: deque[_ModuleCall] = deque(maxlen=_MOST_CALLS)
        self._saved: list[torch.Tensor] = []
        self._batch: set[int] = set()
        self._held: Counter[Hashable] = Counter()
        self.features = ModelOutputs()
        self._depth = 0
        self.listening = True

    def attach(self) -> None:
        modules.register_module_forward_pre_hook(self._entering)
        modules.register_module_forward_hook(self._leaving, always_call=True)
        real = torch.autograd.backward

        @wraps(real)
        def backward(tensors: Any, *arguments: Any, **keywords: Any) -> None:
            weights = []
            if self.listening and (fed := self._before_backward()) is not None:
                with suppress(Exception):  # An unusual graph must not break the user's run.
                    weights = self._read_graph(tensors_in(tensors), fed=fed)
            real(tensors, *arguments, **keywords)
            with suppress(Exception):
                self._left = [
                    (weight, sample(weight, _COMPARED), sample(weight.grad, _COMPARED))
                    for weight in weights
                    if weight.grad is not None and not weight._backward_hooks
                ]

        torch.autograd.backward = backward

    def batch_handed(self, batch: Any) -> None:
        self._forget()
        with suppress(Exception):
            self._batch = {one.untyped_storage().data_ptr() for one in tensors_in(batch)}

    def are_untouched(self, weights: list[torch.Tensor]) -> bool:
        """Whether their gradients are as the backward pass left them, but for a factor."""
        left = {id(weight): gradient for weight, _, gradient in self._left}
        if not all(id(weight) in left and weight.grad is not None for weight in weights):
            return False
        now = [sample(weight.grad, _COMPARED) for weight in weights if weight.grad is not None]
        before = np.concatenate([left[id(weight)] for weight in weights])
        return _is_along(before, np.concatenate(now), _RESCALED)

    def descents(self) -> list[WeightChange]:
        """The weights that have moved along their gradient since the last backward pass."""
        moves = [
            WeightChange(weight, before, after, weight)
            for weight, before, gradient in self._left
            if _is_along((after := sample(weight, _COMPARED)) - before, gradient, _DESCENDED)
        ]
        # Any move of a single number is along its gradient.
        return moves[::-1] if sum(len(move.after) for move in moves) > 4 else []

    def since_last_update(self, trained: Hashable | None) -> Reach | None:
        """None if no input was seen. Rows are kept for each set of `trained` weights, if given."""
        given, saved = [one for call in reversed(self._calls) for one in call.given], self._saved
        self._forget()
        with suppress(Exception):
            if inputs := given or saved:
                if any(one.untyped_storage().data_ptr() in self._batch for one in given):
                    return Reach(True, len(inputs[0]))
                kept = () if trained is None else self._keep(trained, [*given, *saved])
                return Reach(False, len(inputs[0]), kept)
        return None

    def _forget(self) -> None:
        self._calls.clear()
        self._saved, self._left = [], []

    def _keep(self, trained: Hashable, tensors: list[torch.Tensor]) -> tuple[Values, ...]:
        kept = []
        for tensor in {(one.data_ptr(), one.shape): one for one in tensors}.values():
            if not self._allowance.has_room(self._held[trained]):
                break
            if (values := shortened(tensor, padded=True)) is not None:
                kept.append(self._allowance.take(values, self._held[trained]))
                self._held[trained] += kept[-1].size
        return tuple(kept)

    def _read_graph(self, losses: list[torch.Tensor], *, fed: bool) -> list[torch.Tensor]:
        nodes = _nodes_behind(losses)
        # A model may also be run only to print its accuracy.
        numbers = [node._sequence_nr() for node in nodes]
        for call in self._calls:
            call.used |= any(call.first <= number < call.end for number in numbers)
        self._calls = deque((call for call in self._calls if call.used), maxlen=_MOST_CALLS)
        if not fed:
            # Labels are at one end of the graph, and inputs at the other.
            data = list(_data_in(nodes))
            self._saved = data[: _MOST_SAVED // 2] + data[_MOST_SAVED // 2 :][-_MOST_SAVED // 2 :]
        return [node.variable for node in nodes if hasattr(node, "variable")]

    def _entering(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        self._depth += 1
        if torch.is_grad_enabled():
            if self._depth == 1 or not self._calls:
                self._calls.append(_ModuleCall(operations_so_far()))
            if len(given := self._calls[-1].given) < _GIVEN_PER_CALL and _is_data(arguments):
                given.append(arguments[0])

    def _leaving(self, module: torch.nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._depth = max(0, self._depth - 1)
        if self._depth:
            return
        if self._calls and torch.is_grad_enabled():
            self._calls[-1].end = operations_so_far()
            if not self._calls[-1].given:
                self._calls.pop()
        if self.listening and _is_data(arguments) and _is_data([output]):
            self.features.note(module, arguments[0], output)


def _is_data(arguments: Any) -> bool:
    first = arguments[0] if arguments else None
    return type(first) is torch.Tensor and not first.requires_grad and first.ndim > 0


class ModelOutputs:
    """The latest inputs and outputs of each outermost module, to trace features to their rows."""

    def __init__(self) -> None:
        self.computed: dict[int, Computed] = {}
        self._held: dict[int, int] = {}

    def note(self, module: torch.nn.Module, given: torch.Tensor, output: torch.Tensor) -> None:
        with suppress(Exception):  # An unusual tensor must not break the user's run.
            output.untyped_storage()  # Fails early under vmap.
            before, after = shortened(given, padded=True), shortened(output)
            if before is None or after is None or len(given) != len(output):
                return
            rows, key = min(len(before), len(after)), id(module)
            calls = self.computed.setdefault(key, deque())
            calls.append((before[:rows], after[:rows]))
            self._held[key] = self._held.get(key, 0) + sum(part.size for part in calls[-1])
            while self._held[key] > _NUMBERS_PER_MODULE and len(calls) > 1:
                self._held[key] -= sum(part.size for part in calls.popleft())
            if len(self.computed) > _MOST_MODULES:
                middle = list(self.computed)[_MOST_MODULES // 2]
                del self.computed[middle], self._held[middle]


def _nodes_behind(losses: list[torch.Tensor]) -> list[Any]:
    nodes = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        if len(nodes) < _MOST_NODES:
            fresh = dict.fromkeys(one for one, _ in node.next_functions if one and one not in seen)
            seen.update(fresh)
            nodes += fresh
    return nodes


def _data_in(nodes: list[Any]) -> Iterator[torch.Tensor]:
    """What the backward pass keeps and does not train: inputs, labels and frozen weights."""
    for node in nodes:
        kind: Any = type(node)
        for name in _saved_names(kind):
            with suppress(Exception):
                # A hook would run part of the model again, as in activation checkpointing.
                if getattr(node, f"_raw{name}").unpack_hook is None:
                    saved = getattr(node, name)
                    if type(saved) is torch.Tensor and not saved.requires_grad and saved.ndim:
                        yield saved


@cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def _is_along(first: Array, second: Array, tolerance: float) -> bool:
    """Whether one is a multiple of the other."""
    if first.shape != second.shape or not (size := norm(first) * norm(second)):
        return False
    return abs(float(first.astype(float) @ second.astype(float))) > (1 - tolerance) * size
