"""Follows the user's statements: what each one reads, and which statement made that.

A value is hashed when it is read, in parts, by the statement that last assigned or changed each.
"""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from dpaudit.audit.training.pipeline.recording.value_hashes import (
    Hashes,
    members,
    of_array,
    of_cell,
)
from dpaudit.audit.training.watch.hooks import Line, is_users_file
from dpaudit.audit.training.watch.statements import Dotted, ScriptStatement, statements_of

CallPath = tuple[Line, ...]
"""A statement, after the user's statements that called it."""
RETURNED = "()"
"""Ends the label of a value that a function of the user's gave back."""
_CODE = (ModuleType, FunctionType, BuiltinFunctionType, MethodType, type, type(None))
_OF_A_MODULE = ("_modules", "_parameters", "_buffers")
_USING_GRADIENTS = {"step", "grad", "grad_sample"}
# A single number is hashed so many times, and after that as any value is: at each power of two.
_OFTEN = 256
# One with more cells or members than these is hashed only the first two times.
_LARGE, _MOST_MEMBERS = 2**21, 2**15
_DEEPEST, _LONGEST_PATH = 16, 12
# Bound now, since the script's is diverted.
_stat = os.stat


class Moment(NamedTuple):
    """How far a run is."""

    tick: int
    sums: int
    tosses: int


@dataclass(frozen=True, slots=True)
class Assignment:
    """The statement that assigned or changed a value."""

    path: CallPath
    moment: Moment
    is_argument: bool = False


@dataclass(slots=True)
class ValuePart:
    """Those cells of a value that have one origin."""

    origin: Assignment
    hashes: Hashes = field(default_factory=Hashes)
    opaque: bool = False
    """Whether it could not be looked into, as an iterator or an open file cannot."""
    buffers: bool = False
    """Whether they are a torch module's."""


class ReadKey(NamedTuple):
    """Names one reading of a value by a statement, in any run."""

    label: str
    number: int
    sums: int


@dataclass
class StatementRuns:
    """All the times that one statement ran."""

    first: Moment
    """When it first ended."""
    last: Moment
    count: int = 0
    timing: int = 0
    """A hash of the times at which it ran."""
    branching: int = 0
    """A hash of the statements that came next."""
    writes_file: bool = False
    reads: dict[ReadKey, dict[CallPath, ValuePart]] = field(default_factory=dict)
    tosses: dict[ReadKey, int] = field(default_factory=dict)
    """Those before each reading."""


Dataflow = dict[CallPath, StatementRuns]


class Follower:
    """`progress` gives the sums and tosses so far. Statements that change `files` are marked."""

    def __init__(self, progress: Callable[[], tuple[int, int]], files: Sequence[str]) -> None:
        self.flow: Dataflow = {}
        self.origins = _Origins()
        self._progress, self._files, self._ticks = progress, files, count()
        self._stamps = self._stamp()
        self._readings: Counter[tuple[CallPath, str]] = Counter()
        self._sizes: dict[tuple[CallPath, str], int] = {}

    def now(self) -> Moment:
        return Moment(next(self._ticks), *self._progress())

    def entered(self, frame: FrameType, event: str, argument: Any) -> Any:
        """For `sys.settrace`."""
        code = frame.f_code
        if not (is_users_file(code.co_filename) and statements_of(code.co_filename)):
            return None
        # A comprehension or a lambda is part of its statement.
        if code.co_name.startswith("<") and code.co_name != "<module>":
            return None
        outer = frame.f_back
        while outer is not None and not isinstance(outer.f_trace, _FollowedFrame):
            outer = outer.f_back
        caller: Any = outer and outer.f_trace
        self.note_files(caller.path if caller else ())
        if isinstance(frame.f_trace, _FollowedFrame):  # A generator goes on.
            frame.f_trace.caller = caller
            return frame.f_trace
        return _FollowedFrame(self, frame, caller)

    def note_files(self, path: CallPath) -> None:
        """The statement that has just been running is to blame for any change."""
        if self._files and (stamps := self._stamp()) != self._stamps:
            self._stamps = stamps
            if path in self.flow:
                self.flow[path].writes_file = True

    def _stamp(self) -> list[tuple[int, int]]:
        stamps = []
        for file in self._files:
            with suppress(OSError):
                stamps.append(((status := _stat(file)).st_size, status.st_mtime_ns))
        return stamps

    def read(
        self, path: CallPath, label: str, value: Any, origin: Assignment, *, gradients: bool = False
    ) -> "_Walk | None":
        """Returns None if the value is not hashed this time."""
        self._readings[path, label] = number = self._readings[path, label] + 1
        size = self._sizes.get((path, label), 0)
        often, rarely = size <= 1 and number <= _OFTEN, size < _LARGE and number.bit_count() == 1
        if not (number <= 2 or often or rarely):
            return None
        walk, now = _Walk(self.origins, value, origin, gradients), self.now()
        self._sizes[path, label] = walk.size
        key = ReadKey(label, number, now.sums)
        self.flow[path].reads[key], self.flow[path].tosses[key] = walk.parts, now.tosses
        return walk


@dataclass
class _Origins:
    """Each entry keeps its object alive, so that no other gets its identity."""

    assigned: dict[tuple[int, Any], Assignment] = field(default_factory=dict)
    """By the identity of a namespace, and a name in it."""
    changed: dict[int, Assignment] = field(default_factory=dict)
    touched: dict[int, int] = field(default_factory=dict)
    """The tick at which an object's change was last put down to a statement."""
    kept: dict[int, Any] = field(default_factory=dict)
    backward: Assignment | None = None


def _later(outer: Assignment, own: Assignment | None) -> Assignment:
    """Handing a value on to a function does not hide where its parts came from."""
    return own if own and (outer.is_argument or own.moment > outer.moment) else outer


class _Walk:
    """Hashes one value."""

    def __init__(self, origins: _Origins, value: Any, origin: Assignment, gradients: bool) -> None:
        self.value, self.origin, self.gradients = value, origin, gradients
        self.parts: dict[CallPath, ValuePart] = {}
        self.objects: dict[int, tuple[Any, int]] = {}
        """Each that is in it, with a hash of what it holds itself."""
        self._origins, self._members = origins, 0
        if not self._visit(value, origin, 1, 0, buffers=False):
            self._part(origin).opaque = True
        for part in self.parts.values():
            part.hashes.whole &= self._members < _MOST_MEMBERS

    @property
    def size(self) -> int:
        cells = sum(part.hashes.cells for part in self.parts.values())
        return max(cells, len(self.objects)) if self._members < _MOST_MEMBERS else _LARGE

    def _part(self, origin: Assignment) -> ValuePart:
        if origin.path not in self.parts:
            self.parts[origin.path] = ValuePart(origin)
        return self.parts[origin.path]

    def _visit(
        self, value: Any, origin: Assignment, place: int, depth: int, *, buffers: bool
    ) -> int:
        """Returns a hash by which its container would notice another in its place, or 0."""
        if isinstance(value, _CODE) or depth > _DEEPEST or id(value) in self.objects:
            return id(value)
        with suppress(Exception):  # A traced or freed array has no cells.
            if cell := of_cell(value):
                self._part(origin).hashes.add(cell, place)
                return cell.placed
            origin = _later(origin, self._origins.changed.get(id(value)))
            if array := of_array(value):
                self.objects[id(value)] = value, array.placed
                self._part(origin).hashes.add(array, place)
                self._part(origin).buffers |= buffers
                self._visit_gradient(value, origin, place, depth)
                return id(value)
            if (items := members(value)) is not None:
                self._visit_members(value, items, origin, place, depth, buffers)
                return id(value)
        return 0

    def _visit_members(
        self, value: Any, items: Any, origin: Assignment, place: int, depth: int, buffers: bool
    ) -> None:
        self.objects[id(value)], held = (value, 0), 0
        space = id(getattr(value, "__dict__", None))
        hashes = self._part(origin).hashes
        if isinstance(value, list | tuple):
            hashes.length = max(hashes.length, len(value))
        for key, member in items:
            if self._members >= _MOST_MEMBERS:
                break
            self._members += 1
            # The place has the key itself, and a dictionary's keys may be the records' words.
            name = of_cell(key) if isinstance(key, str) else None
            spot = hash((place, name.placed if name else key if isinstance(key, int) else 0))
            if name and isinstance(value, dict):
                hashes.words += name.words
            own = _later(origin, self._origins.assigned.get((space, key)))
            inside = buffers or (isinstance(key, str) and key == "_buffers")
            held += hash((spot, self._visit(member, own, spot, depth + 1, buffers=inside)))
        self.objects[id(value)] = value, held

    def _visit_gradient(self, value: Any, origin: Assignment, place: int, depth: int) -> None:
        """torch fills it in behind the back of the statement that calls `backward`."""
        if self.gradients and getattr(value, "is_leaf", False):
            assigned = self._origins.assigned.get((id(vars(value)), "grad"))
            own = _later(self._origins.backward or assigned or origin, assigned)
            self._visit(value.grad, own, hash((place,)), depth + 1, buffers=False)


class _FollowedFrame:
    """The trace function of one call of the user's code."""

    def __init__(self, follower: Follower, frame: FrameType, caller: "_FollowedFrame | None"):
        self.caller, self.path = caller, CallPath()
        self._follower, self._statements = follower, statements_of(frame.f_code.co_filename)
        self._outer: CallPath = caller.path[:_LONGEST_PATH] if caller else ()
        self._statement: ScriptStatement | None = None
        self._began, self._walks = follower.now(), list[_Walk]()
        self._locals: dict[str, Assignment] = {}
        if caller:
            given = Assignment(caller.path, self._began, is_argument=True)
            self._locals = dict.fromkeys(frame.f_locals.keys() - frame.f_code.co_freevars, given)

    def __call__(self, frame: FrameType, event: str, result: Any) -> "_FollowedFrame":
        if event == "line":
            statement = self._statements.get(frame.f_lineno)
            if statement is not None and statement is not self._statement:
                self._end(frame, statement.line[1])
                self._begin(frame, statement)
        elif event == "return":
            self._end(frame, 0)
            caller, follower = self.caller, self._follower
            if caller and caller.path and self.path and not isinstance(result, _CODE):
                label = frame.f_code.co_name + RETURNED
                follower.read(caller.path, label, result, Assignment(self.path, follower.now()))
        return self

    def _begin(self, frame: FrameType, statement: ScriptStatement) -> None:
        follower, now = self._follower, self._follower.now()
        before = follower.flow[self.path].count if self.path else 0
        self._statement, self._began, self.path = statement, now, (*self._outer, statement.line)
        if self.path not in follower.flow:
            follower.flow[self.path] = StatementRuns(now, now)
        runs, gradients = follower.flow[self.path], bool(statement.attributes & _USING_GRADIENTS)
        runs.count, runs.timing = runs.count + 1, hash((runs.timing, before, now.sums))
        for dotted in statement.reads:
            value, origin, _ = self._resolve(frame, dotted)
            if origin is not None and not isinstance(value, _CODE):
                label = ".".join(dotted)
                walk = follower.read(self.path, label, value, origin, gradients=gradients)
                if walk and statement.may_change_objects:
                    self._walks.append(walk)

    def _end(self, frame: FrameType, following: int) -> None:
        if (statement := self._statement) is None:
            return
        follower, origins, self._statement = self._follower, self._follower.origins, None
        follower.note_files(self.path)
        runs, origin = follower.flow[self.path], Assignment(self.path, follower.now())
        runs.first = origin.moment if runs.count == 1 else runs.first
        runs.last, runs.branching = origin.moment, hash((runs.branching, following))
        while self._walks:
            self._note_changes(self._walks.pop(), origin)
        if "backward" in statement.attributes:
            origins.backward = origin
        for *owner, name in statement.assigns:
            if not owner and self._is_local(frame, name):
                self._locals[name] = origin
            elif not owner:
                origins.assigned[id(frame.f_globals), name] = origin
            elif runs.count <= _OFTEN:
                value, _, is_whole = self._resolve(frame, tuple(owner))
                if is_whole and isinstance(space := getattr(value, "__dict__", None), dict):
                    origins.assigned[id(space), name], origins.kept[id(space)] = origin, space
                    origins.touched[id(value)] = origin.moment.tick

    def _note_changes(self, before: _Walk, origin: Assignment) -> None:
        """Unless a statement further in has made them."""
        if not before.objects:
            return
        origins = self._follower.origins
        after = _Walk(origins, before.value, before.origin, before.gradients)
        for identity, (value, held) in before.objects.items():
            changed = after.objects.get(identity, (value, held))[1] != held
            if changed and origins.touched.get(identity, -1) < self._began.tick:
                origins.changed[identity], origins.kept[identity] = origin, value
                origins.touched[identity] = origin.moment.tick

    def _is_local(self, frame: FrameType, name: str) -> bool:
        return frame.f_locals is not frame.f_globals and name in frame.f_locals

    def _resolve(self, frame: FrameType, dotted: Dotted) -> tuple[Any, Assignment | None, bool]:
        """As far as plain attributes lead, so that no property runs. True if to the end."""
        name, assigned = dotted[0], self._follower.origins.assigned
        if self._is_local(frame, name):
            value, holder = frame.f_locals[name], self
            while name not in holder._locals and holder.caller:  # It is a closure's.
                holder = holder.caller
            origin = holder._locals.get(name)
        else:
            value, origin = frame.f_globals.get(name), assigned.get((id(frame.f_globals), name))
        for attribute in dotted[1:]:
            space = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
            spaces = [space, *map(space.get, _OF_A_MODULE)] if isinstance(space, dict) else []
            holders = (one for one in spaces if isinstance(one, dict) and attribute in one)
            if (holding := next(holders, None)) is None:
                return value, origin, False
            origin = origin and _later(origin, self._follower.origins.changed.get(id(value)))
            value, own = holding[attribute], assigned.get((id(space), attribute))
            origin = _later(origin, own) if origin else own
        return value, origin, True
