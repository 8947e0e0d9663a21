"""What a step costs, by counts that are the same on every machine and in every run."""

import statistics
import time
from typing import Any

import torch

from dpaudit.audit.training.nesting import tensors_in

_MOST_MEASURED = 25
# Rough seconds on one core.
_PER_OPERATION, _PER_INPUT, _PER_GRADIENT, _PER_TOKEN_AND_WEIGHT = 1e-4, 5e-7, 2e-9, 1e-11


class Workload:
    """Measures the first steps of a run."""

    def __init__(self) -> None:
        self.weights = 0
        """How many numbers the script's models hold, frozen ones included."""
        self.trained = 0
        """How many the largest update changes."""
        self._counted: list[float] = []
        self._timed: list[float] = []
        self._records = self._inputs = self._tokens = self._operations = 0
        self._started = 0.0

    @property
    def seconds(self) -> float:
        """About how long one step takes."""
        return statistics.median_low(self._counted or [0.0])

    @property
    def longest(self) -> float:
        """The processor time of the slowest step that was measured."""
        return max(self._timed, default=0.0)

    def batch_handed(self, batch: Any, records: int) -> None:
        if len(self._timed) < _MOST_MEASURED:
            tensors = tensors_in(batch)
            self._records, self._inputs = records, sum(one.numel() for one in tensors)
            self._tokens = sum(one.numel() for one in tensors if one.dtype is torch.int64)
            self._operations, self._started = operations_so_far(), time.process_time()

    def step_ended(self) -> None:
        if len(self._timed) < _MOST_MEASURED and (self._inputs or self._records):
            self._timed.append(time.process_time() - self._started)
            self._counted.append(
                _PER_OPERATION * (operations_so_far() - self._operations)
                + _PER_INPUT * self._inputs
                + _PER_GRADIENT * self._records * self.trained
                + _PER_TOKEN_AND_WEIGHT * self._tokens * self.weights
            )


def operations_so_far() -> int:
    """Autograd numbers the operations that it records."""
    return int(torch._C._autograd._get_sequence_nr())
