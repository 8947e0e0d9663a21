"""A further run of the script, under fixed randomness, in which some steps' weights are disturbed.

Whatever differs from an undisturbed run depends on those steps, by whichever way it came.
"""

import os
import pickle
import random
import sys
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NoReturn

import torch

from dpaudit.audit.training.generators import global_generators, seed_with
from dpaudit.audit.training.imports import after_import
from dpaudit.audit.training.observe.inventory import Inventory, script_frames
from dpaudit.audit.training.observe.loaders import forgo_workers
from dpaudit.audit.training.observe.log import Step
from dpaudit.audit.training.observe.watcher import Watcher
from dpaudit.audit.training.probe.sandbox import forbid_outward_calls
from dpaudit.audit.training.request import Request
from dpaudit.audit.training.tensors import is_dense, sample

# Shares of a tensor's size. Training goes on through the first. The last changes hard labels too.
_NUDGE, _LAST_PUSH, _LEAST_SIZE = 0.02, 1.0, 0.05


@dataclass(frozen=True)
class Disturbance:
    """Steps are named by their `kind`."""

    private: frozenset[Hashable]
    steps: Mapping[Hashable, int]
    """The kinds to disturb, each with the number of its steps."""


@dataclass(frozen=True)
class Result:
    """A module that the script holds at its end, or a file that it saves."""

    digest: int
    is_release: bool
    """Whether it is the private model itself, or a file with weights of the same shapes."""
    is_module: bool = False
    trained: frozenset[object] = frozenset()
    """The numbers of the trained tensors in a module."""


@dataclass
class Trace:
    """What a run computed, as checksums."""

    steps: dict[Hashable, list[int]] = field(default_factory=dict)
    results: dict[Hashable, Result] = field(default_factory=dict)


class DisturbedRun:
    """Made as soon as the script has imported torch."""

    def __init__(self, request: Request) -> None:
        self._request, self._process = request, os.getpid()
        self._order: Disturbance = pickle.loads(request.order_file.read_bytes())
        self._trace, self._private_steps = Trace(), 0
        self._private: dict[int, torch.Tensor] = {}
        self._modules: dict[torch.nn.Module, None] = {}
        self._generators: dict[int, Any] = {}
        self._sizes: dict[object, float] = {}
        self._names: Counter[object] = Counter()
        self._entropy = random.Random()
        self._pushes = torch.Generator().manual_seed(0)
        os.urandom = random._urandom = self._entropy.randbytes  # type: ignore[attr-defined]
        self._reseed()
        self._watcher = Watcher(self._opening, self._carry_on)
        self._watcher.stepped = self._stepped
        self._watcher.attach()
        forgo_workers()
        self._note_saves(torch, "save")
        after_import(
            "safetensors.torch",
            lambda: self._note_saves(sys.modules["safetensors.torch"], "save_file"),
        )

    def script_ended(self, error: BaseException | None) -> None:
        if error is None and os.getpid() == self._process:
            self._watcher.finish()
            self._answer()

    def _answer(self) -> NoReturn:
        self._look_around(Inventory(script_frames(), [vars(sys.modules["__main__"])]))
        for module in self._modules:
            own = list(module.parameters())
            number = self._numbered((self._watcher.serials(own), *(one.shape for one in own)))
            is_private = any(id(tensor) in self._private for tensor in own)
            digest = _digest([*own, *module.buffers()])
            self._trace.results[number] = Result(
                digest, is_private, True, self._watcher.serials(own)
            )
        self._request.answer_file.write_bytes(pickle.dumps(self._trace))
        os._exit(0)

    def _numbered(self, name: object) -> Hashable:
        self._names[name] += 1
        return name, self._names[name]

    def _opening(self, current: object, batch: Any) -> Any:
        self._carry_on()
        return batch

    def _carry_on(self) -> None:
        most = self._request.max_steps
        if most is not None and len(self._watcher.log.steps) >= most:
            self._answer()

    def _stepped(self, step: Step, tensors: list[torch.Tensor]) -> None:
        if not self._trace.steps:
            # From here on, the script could publish a model that the audit has spoiled.
            forbid_outward_calls()
        if step.kind not in self._trace.steps:
            self._look_around(Inventory(script_frames()))
        digests = self._trace.steps.setdefault(step.kind, [])
        digests.append(_digest(tensors))
        if step.kind in self._order.private:
            self._private_steps += 1
            self._private |= {id(tensor): tensor for tensor in tensors}
        if len(digests) <= (last := self._order.steps.get(step.kind, 0)):
            for place, tensor in enumerate(tensors):
                self._push(tensor, (step.kind, place), last=len(digests) == last)
            self._watcher.movement.reset()
        # A baseline that stops early after another number of steps must not shift the noise.
        self._reseed()

    def _push(self, tensor: torch.Tensor, name: object, *, last: bool) -> None:
        if name not in self._sizes:
            self._sizes[name] = max(
                float(tensor.detach().float().square().mean()) ** 0.5, _LEAST_SIZE
            )
        push = torch.randn(tensor.shape, generator=self._pushes) * self._sizes[name]
        tensor.data.add_(push.to(tensor), alpha=_LAST_PUSH if last else _NUDGE)

    def _look_around(self, inventory: Inventory) -> None:
        self._modules |= dict.fromkeys(inventory.models)
        self._generators |= {
            id(one): one for one in inventory.generators if one is not self._pushes
        }

    def _reseed(self) -> None:
        self._entropy.seed(f"{self._request.seed} {self._private_steps}")
        for generator in (*global_generators(), *self._generators.values()):
            seed_with(generator, self._entropy.getrandbits(32))

    def _note_saves(self, owner: Any, name: str) -> None:
        real = getattr(owner, name)

        @wraps(real)
        def saving(*arguments: Any, **keywords: Any) -> Any:
            saved = Inventory(roots=[(arguments, keywords)]).tensors
            shapes = {tensor.shape for tensor in self._private.values() if tensor.numel() > 1}
            has_weights = any(tensor.shape in shapes for tensor in saved)
            # Files are told apart by the line that saves them, since their names may vary.
            line = str([(frame.f_code.co_name, frame.f_lineno) for frame in script_frames()])
            self._trace.results[self._numbered(line)] = Result(_digest(saved), has_weights)
            return real(*arguments, **keywords)

        setattr(owner, name, saving)


def _digest(tensors: Iterable[torch.Tensor]) -> int:
    dense = (tensor for tensor in tensors if is_dense(tensor) and tensor.is_floating_point())
    return zlib.crc32(b"".join(sample(tensor).tobytes() for tensor in dense))
