"""Works back from a statement through what differs between two runs whose lines were followed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from dpaudit.audit.training.pipeline.recording.dataflow import (
    RETURNED,
    CallPath,
    Dataflow,
    ReadKey,
    ValuePart,
)
from dpaudit.audit.training.pipeline.recording.value_hashes import MODULUS, Hashes
from dpaudit.audit.training.watch.hooks import Line
from dpaudit.audit.training.watch.statements import ScriptStatement, statement_at


@dataclass(frozen=True, eq=False)
class ValueRead:
    """One statement read a part of a value that differs between the runs."""

    reader: CallPath
    key: ReadKey
    part: ValuePart

    @property
    def writer(self) -> CallPath:
        return self.part.origin.path

    @property
    def line(self) -> Line:
        """A single number that a function returns, such as a loss, counts at the call."""
        is_figure = self.key.label.endswith(RETURNED) and self.part.hashes.cells == 1
        return (self.reader if is_figure else self.writer)[-1]


@dataclass(frozen=True, eq=False)
class Slice:
    """All that leads to some statements."""

    dependences: list[ValueRead]
    """The earliest first."""
    chosen_by: dict[CallPath, CallPath | None]
    """For each statement: a branch or a selection on its way there, if there is one."""


def statement_of(path: CallPath) -> ScriptStatement:
    statement = statement_at(path[-1])
    assert statement is not None
    return statement


def paths_at(flow: Dataflow, line: Line | None) -> list[CallPath]:
    statement = statement_at(line)
    return [path for path in flow if statement and path[-1] == statement.line]


def paths_that_write(flow: Dataflow) -> list[CallPath]:
    """Those that changed a watched file, and those that used an open file which these made."""
    found = [path for path, runs in flow.items() if runs.writes_file]
    for writer in found:
        for path, runs in flow.items():
            parts = (parts.get(writer) for parts in runs.reads.values())
            if path not in found and any(part and part.opaque for part in parts):
                found.append(path)
    return found


def guards_of(flow: Dataflow, path: CallPath) -> list[CallPath]:
    """The branches and loops that decide whether it runs, and the statement that called it."""
    guards = [(*path[:-1], guard.line) for guard in statement_of(path).guards]
    return [one for one in (*guards, path[:-1]) if one in flow]


@dataclass(frozen=True, eq=False)
class RunPair:
    """`halves` are runs on two files that each take half their records from either."""

    base: Dataflow
    other: Dataflow
    halves: tuple[Dataflow, ...] = ()

    def differing(self, path: CallPath) -> list[ValueRead]:
        return self._differing.get(path, [])

    @cached_property
    def _differing(self) -> dict[CallPath, list[ValueRead]]:
        both = [path for path in self.base if path in self.other]
        return {path: list(self._compare(path)) for path in both}

    def _compare(self, path: CallPath) -> Iterator[ValueRead]:
        """What cannot be looked into may differ."""
        theirs = self.other[path].reads
        for key, parts in self.base[path].reads.items():
            if key not in theirs:
                continue
            differs = _total(parts).placed != _total(theirs[key]).placed
            for writer, part in (theirs[key] | parts).items():
                placed = {_hashes(one, writer).placed for one in (parts, theirs[key])}
                if part.opaque or (differs and len(placed) > 1):
                    yield ValueRead(path, key, part)

    def slice_to(self, ends: Iterable[CallPath], *, only_whether: bool = False) -> Slice:
        """With `only_whether`, it is what decides when `ends` run, and not what they read."""
        chosen_by: dict[CallPath, CallPath | None] = {}
        waiting: list[tuple[CallPath, CallPath | None]] = [(end, None) for end in ends]
        if only_whether:
            waiting = [one for end, _ in waiting for one in self._deciding(end, None)]
        for path, choice in waiting:
            if not choice and self.has_input(path) and statement_of(path).selects:
                choice = path
            if path not in chosen_by or (choice and not chosen_by[path]):
                chosen_by[path] = choice
                waiting += [(one, choice) for one in {d.writer: 0 for d in self.differing(path)}]
                waiting += self._deciding(path, choice)
        found = [one for path in chosen_by for one in self.differing(path) if not one.part.opaque]
        return Slice(sorted(found, key=lambda one: one.part.origin.moment), chosen_by)

    def _deciding(
        self, path: CallPath, choice: CallPath | None
    ) -> Iterator[tuple[CallPath, CallPath | None]]:
        """The guards that go another way, if the statement runs at other times."""
        if not self._differ_in("timing", path):
            return
        for guard in guards_of(self.base | self.other, path):
            if guard == path[:-1]:
                yield from self._deciding(guard, choice)
            elif self._differ_in("branching", guard) and statement_of(guard).is_branch:
                yield guard, choice or (guard if self.has_input(guard) else None)

    def _differ_in(self, name: str, path: CallPath) -> bool:
        return getattr(self.base.get(path), name, None) != getattr(self.other.get(path), name, None)

    def has_input(self, path: CallPath) -> bool:
        return bool(self.differing(path))

    def mixes(self, dependence: ValueRead, kind: str) -> bool:
        """Whether some cell follows from several records. `kind` names a sum of `Hashes`."""
        flows, key = (self.base, self.other, *self.halves), dependence.key
        runs = [flow[dependence.reader] for flow in flows if dependence.reader in flow]
        values = [one.reads[key] for one in runs if key in one.reads]
        # A filter on the records puts other records at each later turn of a loop.
        if len(values) < 4 or (key.number > 1 and len({one.count for one in runs}) > 1):
            return False
        if any(_is_overwritten(*one, dependence.writer) for one in zip(flows, values, strict=True)):
            return False
        parts = [_hashes(one, dependence.writer) for one in values]
        return _disagree(parts, kind) and _disagree(list(map(_total, values)), kind)


def _is_overwritten(flow: Dataflow, parts: dict[CallPath, ValuePart], writer: CallPath) -> bool:
    """A later statement, such as a cap, may change an array in only some of the runs."""
    if writer in parts or writer not in flow:
        return False
    return any(part.origin.moment > flow[writer].last for part in parts.values())


def _hashes(parts: dict[CallPath, ValuePart], writer: CallPath) -> Hashes:
    return parts[writer].hashes if writer in parts else Hashes()


def _total(parts: dict[CallPath, ValuePart]) -> Hashes:
    total = Hashes()
    for part in parts.values():
        total.add(part.hashes)
    return total


def _disagree(hashes: list[Hashes], kind: str) -> bool:
    base, other, first, second = (getattr(one, kind) for one in hashes)
    return all(one.whole for one in hashes) and bool((base + other - first - second) % MODULUS)
