"""Finds the script's own code, and acts on its imports. Nothing here imports NumPy or torch."""

import builtins
import operator
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar

from dpaudit.audit.runtime.patching import ImportHook

Line = tuple[str, int]
"""A file and a line in it."""
_OWN_CODE = str(Path(__file__).parents[2])
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def script_frames() -> list[FrameType]:
    """The calling thread's frames from the script's own inwards, without the audit's."""
    frames, frame = [], sys._getframe(1).f_back
    while frame is not None and frame.f_code.co_name != "_execute_script":
        if not frame.f_code.co_filename.startswith(_OWN_CODE):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


@cache
def is_users_file(file: str | None) -> bool:
    """Whether code from this file is the user's own, rather than a library's."""
    if not file or file.startswith(("<frozen", _OWN_CODE, *_LIBRARIES)):
        return False
    return "site-packages" not in file and "dist-packages" not in file


def users_frame() -> FrameType | None:
    """The innermost one that runs the user's own code."""
    frames = reversed(script_frames())
    return next((frame for frame in frames if is_users_file(frame.f_code.co_filename)), None)


def users_line() -> Line | None:
    frame = users_frame()
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def note_lines(lines: list[Line]) -> Callable[[], None]:
    """Adds each of the user's lines that this thread runs, until the result is called."""
    before, seen = sys.gettrace(), set(lines)
    running = {frame: frame.f_trace for frame in script_frames()}

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if not is_users_file(frame.f_code.co_filename):
            return None
        if event == "line" and (line := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.add(line)
            lines.append(line)
        return trace

    def stop() -> None:
        sys.settrace(before)
        while running:
            followed, earlier = running.popitem()
            followed.f_trace = earlier

    for frame in running:
        frame.f_trace = trace
    sys.settrace(trace)
    return stop


class LoopCounter:
    """What `enumerate` gives the user's loops. They branch on its count, so trials set it back."""

    alive: ClassVar["weakref.WeakSet[LoopCounter]"] = weakref.WeakSet()

    def __init__(self, items: Iterable[Any], start: int) -> None:
        self._items, self.count = iter(items), operator.index(start)
        self.alive.add(self)

    def __iter__(self) -> "LoopCounter":
        return self

    def __next__(self) -> tuple[int, Any]:
        item = next(self._items)
        self.count += 1
        return self.count - 1, item


def count_loops() -> None:
    """Before the script starts, so that all its libraries know one and the same `enumerate`."""
    real: Any = enumerate

    def create(cls: type, iterable: Iterable[Any], start: int = 0) -> Any:
        own = is_users_file(sys._getframe(1).f_code.co_filename)
        plain = not own or isinstance(iterable, Sequence)
        return real.__new__(cls, iterable, start) if plain else LoopCounter(iterable, start)

    counting = type("enumerate", (real,), {"__new__": create, "__module__": "builtins"})
    vars(builtins)["enumerate"] = counting


def after_import(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules and name not in _HOOK.actions:
        action()
        return
    if _HOOK not in sys.meta_path:
        sys.meta_path.insert(0, _HOOK)
    _HOOK.actions.setdefault(name, []).append(action)


def cancel_actions() -> None:
    """The script has ended, and whatever is imported from here on is the audit's own."""
    _HOOK.actions.clear()


_HOOK = ImportHook()
