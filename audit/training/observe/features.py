"""Remembers what models computed outside training, to trace features and logits to their rows."""

from collections import deque
from contextlib import suppress

import torch

from dpaudit.attacks.batches.copies import Values
from dpaudit.audit.training.observe.rows import shortened

# Encoders come first and calibration last, so the modules in the middle give way.
_MOST_MODULES, _NUMBERS_PER_MODULE = 8, 2**21

Computed = deque[tuple[Values, Values]]


class Features:
    """The latest inputs and outputs of each outermost module."""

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
