"""Finds the script's variables that change from step to step, to see what becomes of them."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np

from dpaudit.audit.training.pipeline.recording.saved import fingerprint
from dpaudit.audit.training.pipeline.recording.value_hashes import members
from dpaudit.audit.training.watch.hooks import is_users_file, script_frames

# Enough for the weights of most models, and little work for a list of records.
_DEEPEST, _MOST_MEMBERS, _POINTS = 3, 32, 64
WATCHED_STEPS = (2, 3)


class Variables:
    """A function's variables are followed as objects, and a module's by their names."""

    def __init__(self) -> None:
        self._readers: dict[tuple[str, str], Any] = {}
        self._digests: dict[tuple[str, str], str] = {}

    def look(self, step: int) -> None:
        """As that step begins."""
        if step not in WATCHED_STEPS:
            return
        readers = {}
        for frame in script_frames():
            own = frame.f_locals if is_users_file(frame.f_code.co_filename) else {}
            for name, value in list(own.items()):
                scope = own if own is frame.f_globals else {name: value}
                readers[frame.f_code.co_name, name] = partial(scope.get, name)
        digests = {key: _digest(reader()) for key, reader in readers.items()}
        changed = [key for key, one in self._digests.items() if digests.get(key, one) != one]
        self._readers, self._digests = {key: readers[key] for key in changed}, digests

    def histories(self, *, to_the_end: bool) -> dict[tuple[str, str], tuple[str, str]]:
        """For each function and name: a digest from training, and one from the end if reached."""
        return {
            key: (self._digests[key], _digest(read()) if to_the_end else "")
            for key, read in self._readers.items()
        }


def _digest(value: Any) -> str:
    points: list[bytes] = []
    with suppress(Exception):  # Some arrays have no values, or have given them up.
        points += _points(value, _DEEPEST)
    return fingerprint(points)


def _points(value: Any, depth: int) -> Iterator[bytes]:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.nn.Module):
        for weights in value.parameters():
            yield from _points(weights, 0) if weights.requires_grad else ()
    elif "float" in str(getattr(type(value), "dtype", None) and value.dtype):
        if torch and isinstance(value, torch.Tensor):
            with torch._C.DisableTorchFunction():
                yield _some(value.detach().reshape(-1)).float().cpu().numpy().tobytes()
        elif np.size(value) > 1:
            yield _some(np.asarray(value).ravel()).tobytes()
    elif depth and not isinstance(value, ModuleType | type):
        for _, member in islice(members(value) or (), _MOST_MEMBERS):
            yield from _points(member, depth - 1)


def _some(values: Any) -> Any:
    return values[:: max(1, len(values) // _POINTS)]
