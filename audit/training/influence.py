"""Tests whether some steps reach the private model, by running the script with them disturbed."""

import pickle
import subprocess
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from dpaudit.audit.training import launch
from dpaudit.audit.training.disturbance import Disturbance, Trace
from dpaudit.audit.training.observe.log import Step
from dpaudit.audit.training.request import Request

# In seconds, and as a multiple of the real run's. A disturbed loop may never converge.
_LEAST_PATIENCE, _PATIENCE = 120, 10
# In private steps. Below the second, starting Python again costs more than it could save.
_SHORT, _LONG = 4, 200


class Path(Enum):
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

    path: Path
    reason: str = ""


class _UnknownError(Exception):
    """The runs cannot be compared."""


def _kinds(steps: Sequence[Step]) -> frozenset[Hashable]:
    return frozenset(part.kind for step in steps for part in step.parts or [step])


class Influences:
    """All runs have the same randomness, so equal checksums mean no dependence."""

    def __init__(
        self, request: Request, private: Sequence[Step], seconds: float, tell: Callable[[], None]
    ) -> None:
        self._request = replace(request, environment={"PYTHONHASHSEED": "0", **request.environment})
        self._private = _kinds(private)
        self._first_private = min(step.index for step in private)
        self._steps, self._seconds, self._tell = private, seconds, tell

    def of(self, steps: Sequence[Step]) -> Influence:
        """A dependence mostly shows at once, so the start of a long run is tried first."""
        after = [step.index for step in self._steps if step.index >= steps[0].index]
        if len(after) > _LONG:
            early = [[s for s in some if s.index <= after[_SHORT]] for some in (self._steps, steps)]
            request = replace(self._request, max_steps=after[_SHORT] + 1)
            start = Influences(request, early[0], self._seconds, self._tell)._of(early[1])
            if start.path is Path.STEPS:
                return start
        return self._of(steps)

    def _of(self, steps: Sequence[Step]) -> Influence:
        try:
            path = self._path(steps)
            # Only a difference needs this: it could come from randomness that is not fixed.
            if path is not Path.NONE and self._repeated != self._control:
                raise _UnknownError("two runs under the same seeds gave different weights")
        except _UnknownError as error:
            return Influence(Path.UNKNOWN, str(error))
        return Influence(path)

    def _path(self, steps: Sequence[Step]) -> Path:
        kinds, control = _kinds(steps), self._control
        if kinds & self._private or not kinds | self._private <= control.steps.keys():
            raise _UnknownError("those steps could not be found again in a second run")
        disturbed = self._disturbed(kinds)
        if any(self._differ(disturbed, kind) for kind in self._private):
            return Path.STEPS
        if sum(map(len, disturbed.steps.values())) == self._request.max_steps:
            return Path.NONE  # The model is not finished.
        own = frozenset().union(*(step.parameters for step in steps))
        changed = self._changed(disturbed)
        later = any(step.index >= self._first_private for step in steps)
        results = [control.results[name] for name in changed]
        if not later and all(one.trained & own and not one.is_release for one in results):
            return Path.NONE
        mixed = [control.results[name] for name in changed & self._changed(self._without_private)]
        if any(result.is_release for result in mixed):
            return Path.RELEASE
        follows = any(self._differ(self._without_private, kind) for kind in kinds)
        return Path.BUILDS_ON if follows or any(one.is_module for one in mixed) else Path.NONE

    def _differ(self, trace: Trace, kind: Hashable) -> bool:
        own, usual = trace.steps.get(kind, []), self._control.steps[kind]
        # A run that is cut short has room for fewer of these steps if the others took longer.
        shared = None if self._request.max_steps is None else min(len(own), len(usual))
        if shared == 0:
            raise _UnknownError("a second run did not reach the same steps")
        return own[:shared] != usual[:shared]

    def _changed(self, trace: Trace) -> set[Hashable]:
        results = self._control.results
        return {n for n, one in trace.results.items() if n in results and one != results[n]}

    @cached_property
    def _control(self) -> Trace:
        return self._run(Counter())

    @cached_property
    def _repeated(self) -> Trace:
        return self._run(Counter())

    @cached_property
    def _without_private(self) -> Trace:
        trace = self._disturbed(self._private)
        if any(len(trace.steps.get(k, ())) != len(self._control.steps[k]) for k in self._private):
            raise _UnknownError("the number of private steps depends on their weights")
        return trace

    def _disturbed(self, kinds: frozenset[Hashable]) -> Trace:
        return self._run(Counter({kind: len(self._control.steps[kind]) for kind in kinds}))

    def _run(self, steps: Counter[Hashable]) -> Trace:
        request = self._request
        self._tell()
        request.order_file.write_bytes(pickle.dumps(Disturbance(self._private, steps)))
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        process = launch.start(request, "disturb", -1, **quiet)
        try:
            process.wait(_LEAST_PATIENCE + _PATIENCE * self._seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            raise _UnknownError("a second run did not end") from None
        if not request.answer_file.exists():
            raise _UnknownError(
                "a second run failed, in which programs and the network are refused"
            )
        trace: Trace = pickle.loads(request.answer_file.read_bytes())
        request.answer_file.unlink()
        return trace
