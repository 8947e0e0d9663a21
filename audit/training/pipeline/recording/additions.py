"""Knows a noisy sum again when more noise is added to it, as in `total + noise - last`."""

from dataclasses import dataclass, replace
from typing import Any

from dpaudit.audit.training.pipeline.recording.following import Lineage, points_of

# A step has no more tensors, so older sums are finished.
_MOST_OPEN = 2000


@dataclass(frozen=True)
class OpenSum:
    """`start` has the first values of its noise so far, and `result` a few of the whole sum."""

    index: int
    row: Any
    lineage: Lineage
    start: Any
    result: Any

    def plus(self, lineage: Lineage, noise: Any) -> "OpenSum":
        ends = sorted(
            (self.lineage.first, self.lineage.last, lineage.first, lineage.last),
            key=lambda source: source.number,
        )
        return replace(
            self,
            lineage=Lineage(ends[0], ends[-1], whole=False),
            start=self.start + noise[: len(self.start)],
            result=self.result + points_of(noise).astype(self.result.dtype),
        )


class OpenSums:
    """Those of the step under way, by their results."""

    def __init__(self) -> None:
        self._sums: dict[bytes, OpenSum] = {}
        self._marks = -1

    def keep(self, one: OpenSum) -> None:
        if one.row["marks"] != self._marks or len(self._sums) > _MOST_OPEN:
            self._sums, self._marks = {}, int(one.row["marks"])
        self._sums[one.result.tobytes()] = one

    def take(self, value: Any, site: int, marks: int) -> OpenSum | None:
        """The sum whose result `value` is. One at the same site is a later step's."""
        one = self._sums.pop(points_of(value).astype(value.dtype).tobytes(), None)
        return one if one and marks == self._marks and one.row["site"] != site else None
