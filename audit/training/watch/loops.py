"""Estimates how long a run is from the loops around its step. Nothing here imports NumPy or torch.

Only names, arithmetic and lengths are evaluated, so the script is left as it was.
"""

import ast
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from dpaudit.audit.training.watch.hooks import is_users_file, script_frames
from dpaudit.audit.training.watch.statements import statement_at

_PURE = ("range", "len", "int", "min", "max", "round", "ceil")
_WRAPPERS = ("enumerate", "zip", "tqdm", "track", "reversed", "iter", "list", "sorted")


@dataclass(frozen=True)
class _Loop:
    syntax: ast.AST
    length: int | None
    item: Any
    """What its first variable holds."""


class LoopLengths:
    """Call `look` in the last two steps that are taken, or in all."""

    def __init__(self) -> None:
        self._earlier: list[_Loop] = []
        self._latest: list[_Loop] = []

    def look(self) -> None:
        frames = (one for one in script_frames() if is_users_file(one.f_code.co_filename))
        self._earlier, self._latest = self._latest, [one for f in frames for one in _loops(f)]

    def turns(self, within_a_step: int = 0) -> int | None:
        """Of the innermost loop that has moved on, in the whole run.

        A loop of length `within_a_step` is taken to go through the tensors of one step.
        """
        before = {loop.syntax: loop.item for loop in self._earlier}
        loops = list(self._latest)
        while loops and (
            loops[-1].length == within_a_step or before.get(loops[-1].syntax) is loops[-1].item
        ):
            loops.pop()
        lengths = [loop.length for loop in loops]
        return math.prod(filter(None, lengths)) if lengths and None not in lengths else None


def _loops(frame: FrameType) -> Iterator[_Loop]:
    """The outermost first. A comprehension counts in the frame of its statement."""
    statement = statement_at((frame.f_code.co_filename, frame.f_lineno))
    if statement is None or frame.f_code.co_name.endswith(("comp>", "genexpr>", "lambda>")):
        return
    names = frame.f_globals | dict(frame.f_locals)
    inline = [node for node in statement.nodes if isinstance(node, ast.comprehension)]
    loops: list[Any] = [one.syntax for one in (*statement.parents, statement) if one.is_loop]
    loops += inline
    for loop in loops:
        is_while, length = isinstance(loop, ast.While), None
        head = loop.test if is_while else loop.target
        with suppress(Exception):  # Such as a generator, which has no length.
            length = _limit(head, names) if is_while else _length(loop.iter, names)
        first = next((one.id for one in ast.walk(head) if isinstance(one, ast.Name)), "")
        yield _Loop(loop, length, names.get(first))


def _length(items: ast.expr, names: dict[str, Any]) -> int:
    if isinstance(items, ast.Call) and _function(items) in _WRAPPERS:
        return _length(items.args[0], names)
    if isinstance(items, ast.Call) and _function(items) == "trange":
        return len(range(*(_value(one, names) for one in items.args)))
    return len(_value(items, names))


def _limit(test: ast.expr, names: dict[str, Any]) -> int | None:
    """Of `while step < limit`."""
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Lt | ast.LtE):
        limit = _value(test.comparators[0], names)
        return limit if isinstance(limit, int) else None
    return None


def _value(expression: ast.expr, names: dict[str, Any]) -> Any:
    calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
    if any(_function(call) not in _PURE for call in calls):
        raise ValueError("It may have effects.")
    return eval(compile(ast.Expression(expression), "<loop>", "eval"), names)


def _function(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))
