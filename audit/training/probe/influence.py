"""Tests whether some steps reach the private model, by running the script with them disturbed.

Under fixed randomness, whatever differs from an undisturbed run depends on those steps.
"""

import os
import random
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, wraps
from typing import Any, NoReturn

import numpy as np
import torch

from dpaudit.audit.runtime import seeding
from dpaudit.audit.runtime.clock import Stopped, current_clock, stoppable
from dpaudit.audit.training.probe.sandbox import forbid_outward_calls
from dpaudit.audit.training.process import Link, ScriptRun, further_run
from dpaudit.audit.training.watch.hooks import after_import, script_frames
from dpaudit.audit.training.watch.inventory import Inventory
from dpaudit.audit.training.watch.loaders import forgo_workers
from dpaudit.audit.training.watch.log import LoggedStep
from dpaudit.audit.training.watch.tensors import is_dense, sample
from dpaudit.audit.training.watch.watcher import Watcher

# Shares of a tensor's size. Training goes on through the first. The last changes hard labels too.
_NUDGE, _LAST_PUSH, _LEAST_SIZE = 0.02, 1.0, 0.05
# In seconds, and as a multiple of the real run's. A disturbed loop may never converge.
_LEAST_PATIENCE, _PATIENCE = 120, 10
# In private steps. Below the second, starting Python again costs more than it could save.
_SHORT, _LONG = 4, 200


@dataclass(frozen=True)
class Disturbance:
    """Steps are named by their `kind`."""

    private: frozenset[Hashable]
    steps: Mapping[Hashable, int]
    """The kinds to disturb, each with the number of its steps."""
    max_steps: int | None


@dataclass(frozen=True)
class FinalWeights:
    """The private tensors, a module that the script ends with, or a file that it saves."""

    digest: int
    is_release: bool
    """Whether it is those tensors, a module given to Opacus, or a file with their shapes."""
    is_module: bool = False
    holds_private: bool = False
    """A module may hold a baseline beside the private tensors."""
    trained: frozenset[object] = frozenset()
    """The numbers of the trained tensors in a module."""


@dataclass
class Checksums:
    """What a run computed, as checksums."""

    steps: dict[Hashable, list[int]] = field(default_factory=dict)
    results: dict[Hashable, FinalWeights] = field(default_factory=dict)


class DisturbedRun:
    """Made as soon as the script has imported torch."""

    def __init__(self, request: ScriptRun, link: Link) -> None:
        self._request, self._link, self._process = request, link, os.getpid()
        self._order: Disturbance = link.receive()
        self._checksums, self._private_steps = Checksums(), 0
        self._private: dict[int, torch.Tensor] = {}
        self._modules: dict[torch.nn.Module, bool] = {}
        self._generators = {id(one): one for _, one in seeding.generators(None)}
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
        results = self._checksums.results
        results["private"] = FinalWeights(_digest(self._private.values()), True)
        for module, wrapped in self._modules.items():
            own = list(module.parameters())
            serials = self._watcher.serials(own)
            number = self._numbered((serials, *(one.shape for one in own)))
            private = any(id(tensor) in self._private for tensor in own)
            digest = _digest([*own, *module.buffers()])
            results[number] = FinalWeights(digest, private and wrapped, True, private, serials)
        self._link.send(self._checksums)
        os._exit(0)

    def _numbered(self, name: object) -> Hashable:
        self._names[name] += 1
        return name, self._names[name]

    def _opening(self, current: object, batch: Any) -> Any:
        self._carry_on()
        return batch

    def _carry_on(self) -> None:
        most = self._order.max_steps
        if most is not None and len(self._watcher.log.steps) >= most:
            self._answer()

    def _stepped(self, step: LoggedStep, tensors: list[torch.Tensor]) -> None:
        if not self._checksums.steps:
            # From here on, the script could publish a model that the audit has spoiled.
            forbid_outward_calls()
        if step.kind not in self._checksums.steps:
            self._look_around(Inventory(script_frames()))
        digests = self._checksums.steps.setdefault(step.kind, [])
        # Adam's first steps follow little but the signs of their gradients.
        gradients = [one.grad for one in tensors if one.grad is not None]
        digests.append(_digest([*tensors, *gradients]))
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
        self._modules = dict.fromkeys(inventory.models, False) | self._modules
        self._modules |= dict.fromkeys(inventory.wrapped, True)
        found = [*(one for _, one in seeding.generators(None)), *inventory.generators]
        self._generators |= {id(one): one for one in found if one is not self._pushes}

    def _reseed(self) -> None:
        self._entropy.seed(f"{self._request.seed} {self._private_steps}")
        for generator in self._generators.values():
            seeding.seed_with(generator, np.random.SeedSequence(self._entropy.getrandbits(32)))

    def _note_saves(self, owner: Any, name: str) -> None:
        real = getattr(owner, name)

        @wraps(real)
        def saving(*arguments: Any, **keywords: Any) -> Any:
            saved = Inventory(roots=[(arguments, keywords)]).tensors
            shapes = {tensor.shape for tensor in self._private.values() if tensor.numel() > 1}
            has_weights = any(tensor.shape in shapes for tensor in saved)
            # Files are told apart by the line that saves them, since their names may vary.
            line = str([(frame.f_code.co_name, frame.f_lineno) for frame in script_frames()])
            self._checksums.results[self._numbered(line)] = FinalWeights(
                _digest(saved), has_weights
            )
            return real(*arguments, **keywords)

        setattr(owner, name, saving)


def _digest(tensors: Iterable[torch.Tensor]) -> int:
    dense = (tensor for tensor in tensors if is_dense(tensor) and tensor.is_floating_point())
    return zlib.crc32(b"".join(sample(tensor).tobytes() for tensor in dense))


class Pathway(Enum):
    """By which way some steps reach the private model."""

    NONE = auto()
    STEPS = auto()
    """The private steps depend on them."""
    RELEASE = auto()
    """The finished model, or a file that holds it, depends on them."""
    BUILDS_ON = auto()
    """Other weights, which may or may not be released, depend on both them and the model."""
    UNKNOWN = auto()


@dataclass(frozen=True)
class Influence:
    """`reason` says why the path is unknown."""

    path: Pathway
    reason: str = ""


class _IncomparableError(Exception):
    """The runs cannot be compared."""


def _kinds(steps: Sequence[LoggedStep]) -> frozenset[Hashable]:
    return frozenset(part.kind for step in steps for part in step.parts or [step])


class Influences:
    """All runs have the same randomness, so equal checksums mean no dependence."""

    def __init__(
        self,
        request: ScriptRun,
        private: Sequence[LoggedStep],
        seconds: float,
        tell: Callable[[], None],
    ) -> None:
        self._request = request
        self._private = _kinds(private)
        self._first_private = min(step.index for step in private)
        self._steps, self._seconds, self._tell = private, seconds, tell

    def of(self, steps: Sequence[LoggedStep]) -> Influence:
        """A dependence mostly shows at once, so the start of a long run is tried first."""
        after = [step.index for step in self._steps if step.index >= steps[0].index]
        if len(after) > _LONG:
            early = [[s for s in some if s.index <= after[_SHORT]] for some in (self._steps, steps)]
            request = replace(self._request, max_steps=after[_SHORT] + 1)
            start = Influences(request, early[0], self._seconds, self._tell)._of(early[1])
            if start.path is Pathway.STEPS:
                return start
        return self._of(steps)

    def _of(self, steps: Sequence[LoggedStep]) -> Influence:
        try:
            path = self._path(steps)
            # Only a difference needs this: it could come from randomness that is not fixed.
            if path is not Pathway.NONE and self._repeated != self._control:
                raise _IncomparableError("two runs under the same seeds gave different weights")
        except _IncomparableError as error:
            return Influence(Pathway.UNKNOWN, str(error))
        return Influence(path)

    def _path(self, steps: Sequence[LoggedStep]) -> Pathway:
        kinds, control = _kinds(steps), self._control
        if kinds & self._private or not kinds | self._private <= control.steps.keys():
            raise _IncomparableError("those steps could not be found again in a second run")
        disturbed = self._disturbed(kinds)
        if any(self._differ(disturbed, kind) for kind in self._private):
            return Pathway.STEPS
        if sum(map(len, disturbed.steps.values())) == self._request.max_steps:
            return Pathway.NONE  # The model is not finished.
        own = frozenset().union(*(step.parameters for step in steps))
        changed = self._changed(disturbed)
        later = any(step.index >= self._first_private for step in steps)
        results = [control.results[name] for name in changed]
        if not later and all(one.trained & own and not one.holds_private for one in results):
            return Pathway.NONE
        mixed = [control.results[name] for name in changed & self._changed(self._without_private)]
        if any(result.is_release for result in mixed):
            return Pathway.RELEASE
        follows = any(self._differ(self._without_private, kind) for kind in kinds)
        return Pathway.BUILDS_ON if follows or any(one.is_module for one in mixed) else Pathway.NONE

    def _differ(self, run: Checksums, kind: Hashable) -> bool:
        own, usual = run.steps.get(kind, []), self._control.steps[kind]
        # A run that is cut short has room for fewer of these steps if the others took longer.
        shared = None if self._request.max_steps is None else min(len(own), len(usual))
        if shared == 0:
            raise _IncomparableError("a second run did not reach the same steps")
        return own[:shared] != usual[:shared]

    def _changed(self, run: Checksums) -> set[Hashable]:
        results = self._control.results
        return {n for n, one in run.results.items() if n in results and one != results[n]}

    @cached_property
    def _control(self) -> Checksums:
        return self._run(Counter())

    @cached_property
    def _repeated(self) -> Checksums:
        return self._run(Counter())

    @cached_property
    def _without_private(self) -> Checksums:
        run = self._disturbed(self._private)
        if any(len(run.steps.get(k, ())) != len(self._control.steps[k]) for k in self._private):
            raise _IncomparableError("the number of private steps depends on their weights")
        return run

    def _disturbed(self, kinds: frozenset[Hashable]) -> Checksums:
        return self._run(Counter({kind: len(self._control.steps[kind]) for kind in kinds}))

    def _run(self, steps: Counter[Hashable]) -> Checksums:
        self._tell()
        patience = _LEAST_PATIENCE + _PATIENCE * self._seconds
        try:
            current_clock().check()
            with further_run(self._request, "disturb", patience) as link, stoppable():
                link.send(Disturbance(self._private, steps, self._request.max_steps))
                checksums: Checksums | None = link.receive()
        except Stopped:
            raise _IncomparableError("the audit was stopped") from None
        if checksums is None:
            raise _IncomparableError(
                "a second run, in which programs and the network are refused, failed or did not end"
            )
        return checksums
