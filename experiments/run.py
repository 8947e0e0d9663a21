"""What a study is given, and what it records beside its results."""

import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from experiments.user_table import UserTable

Row = dict[str, Any]


@dataclass
class Run:
    """One run of one study. Times stay here, so that the results depend on the seed alone."""

    quick: bool
    seed: int
    table: UserTable | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    """Of programs outside Python."""
    skipped: list[Row] = field(default_factory=list)
    timings: list[Row] = field(default_factory=list)

    def rng(self, *purpose: str | float) -> np.random.Generator:
        """A generator for one purpose, so that a skipped row changes no other."""
        return np.random.default_rng([self.seed, *(zlib.crc32(str(p).encode()) for p in purpose)])

    def seed_for(self, *purpose: str | float) -> int:
        """Likewise, for code that takes a seed."""
        return int(self.rng(*purpose).integers(2**31))

    def skip(self, rows: str, reason: str) -> None:
        """Say which rows are missing from the results, and why."""
        self.skipped.append({"rows": rows, "reason": reason})
        print(f"skipped {rows}: {reason}", file=sys.stderr)

    @contextmanager
    def timed(self, task: str) -> Iterator[None]:
        """Add a row to timings.csv. Processor time leaves out any child process."""
        print(task, file=sys.stderr, flush=True)
        processor, wall = time.process_time(), time.perf_counter()
        yield
        self.timings.append(
            {
                "task": task,
                "cpu_seconds": time.process_time() - processor,
                "wall_seconds": time.perf_counter() - wall,
            }
        )
