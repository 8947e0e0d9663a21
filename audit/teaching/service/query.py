"""A question about some rows, as weights on how many of them hold each value."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpaudit.audit.core.errors import InputError

Floats = NDArray[np.float64]
KINDS = ("count", "sum", "mean", "histogram")


@dataclass(frozen=True, eq=False, init=False)
class Query:
    """The `count` of rows that hold `value`, or the `sum`, `mean` or `histogram` of the rows."""

    kind: str
    rows: NDArray[np.intp]
    value: float | None

    def __init__(self, kind: str, rows: ArrayLike, value: float | None = None) -> None:
        if kind not in KINDS:
            raise InputError(f"Unknown kind of query {kind!r}. Choose from: {', '.join(KINDS)}.")
        if (kind == "count") != (value is not None):
            raise InputError("A count needs the value to count, and other queries take none.")
        numbers = np.asarray(rows)
        if numbers.ndim != 1 or not numbers.size or numbers.dtype.kind not in "iu":
            raise InputError("A query needs a list of at least one row number.")
        # A row that counted twice would double the sensitivity.
        distinct = np.array(sorted(set(numbers.tolist())), dtype=np.intp)
        for name, field in (("kind", kind), ("rows", distinct), ("value", value)):
            object.__setattr__(self, name, field)

    @property
    def key(self) -> tuple[str, float | None, bytes]:
        """Equal for the same question, however it was worded."""
        return self.kind, self.value, self.rows.tobytes()

    def weights(self, domain: Floats) -> Floats:
        """What a row adds to each part of the answer (parts by values)."""
        if self.kind == "histogram":
            return np.eye(len(domain))
        if self.kind == "count":
            if self.value not in domain:
                raise InputError(f"{self.value!r} is not in the service's domain.")
            return np.asarray((domain == self.value)[None] * 1.0)
        return domain[None] / (len(self.rows) if self.kind == "mean" else 1)

    def sensitivity(self, domain: Floats) -> float:
        """How far replacing one value can move the answer, summed over its parts."""
        if self.kind in ("count", "histogram"):
            return 1.0 if self.kind == "count" else 2.0
        return float(domain[-1] - domain[0]) / (len(self.rows) if self.kind == "mean" else 1)
