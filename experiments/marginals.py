"""A quick MST, for the benchmarks and the tests."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import nnls

Floats = NDArray[np.float64]
Columns = tuple[int, ...]

_HEAVY = 1e3


@dataclass(frozen=True)
class Mst:
    """MST (McKenna, Miklau and Sheldon, 2021), for a few columns that hold 0, 1, 2 and so on.

    A third of the budget measures single columns, a third chooses a tree of pairs with the
    exponential mechanism, and a third measures those. Inference is least squares over the whole
    domain, which has the same optimum as message passing and is far quicker on a small one.

    The budget is that of zCDP, with ρ = μ²/2. With no tree to choose, that is μ-Gaussian DP.
    """

    sizes: tuple[int, ...]
    mu: float
    noise: float = 1.0
    """The share of the Gaussian noise that it really adds."""
    pairs: bool = True
    """Without them, single columns have the whole budget."""
    rows: int = 500

    def __call__(self, table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        codes = np.clip(table.to_numpy(dtype=np.int64), 0, np.array(self.sizes) - 1)
        cells = np.ravel_multi_index(tuple(codes.T), self.sizes)
        counts = np.bincount(cells, minlength=math.prod(self.sizes)).astype(np.float64)
        singles: list[Columns] = [(at,) for at in range(len(self.sizes))]
        measured, tree = self._measure(counts, singles, rng), []
        if self.pairs:
            tree = self._select(counts, self._infer(measured, []), rng)
            measured += self._measure(counts, tree, rng)
        ends = np.cumsum(self._infer(measured, tree))
        # As in the reference code, expected counts are rounded and not sampled.
        drawn = np.searchsorted(ends, (np.arange(self.rows) + rng.random()) / self.rows * ends[-1])
        rows = np.column_stack(np.unravel_index(rng.permutation(drawn), self.sizes))
        return pd.DataFrame(rows, columns=table.columns)

    def _measure(
        self, counts: Floats, marginals: list[Columns], rng: np.random.Generator
    ) -> list[tuple[Floats, Floats]]:
        """Each marginal's query and its answer, both scaled to noise of 1."""
        sigma = math.sqrt(len(marginals) * (3 if self.pairs else 1)) / self.mu
        queries = [_query(self.sizes, one) / sigma for one in marginals]
        return [(q, q @ counts + rng.normal(0, self.noise, len(q))) for q in queries]

    def _select(self, counts: Floats, guess: Floats, rng: np.random.Generator) -> list[Columns]:
        count = len(self.sizes)
        epsilon, tree, parts = 2 * self.mu / math.sqrt(3 * (count - 1)), [], list(range(count))
        for _ in range(count - 1):
            pairs = [(a, b) for a, b in combinations(range(count), 2) if parts[a] != parts[b]]
            errors = [np.abs(_query(self.sizes, pair) @ (counts - guess)).sum() for pair in pairs]
            a, b = pairs[np.argmax(np.array(errors) * epsilon / 2 + rng.gumbel(size=len(pairs)))]
            parts = [parts[a] if part == parts[b] else part for part in parts]
            tree.append((a, b))
        return list(tree)

    def _infer(self, measured: list[tuple[Floats, Floats]], tree: list[Columns]) -> Floats:
        """Of the counts that fit best and have the likeliest total, those of greatest entropy."""
        queries, answers = np.vstack([q for q, _ in measured]), np.hstack([a for _, a in measured])
        total = max(np.linalg.lstsq(queries, answers)[0].sum(), 1.0)
        fixed = np.vstack([queries, np.full(queries.shape[1], _HEAVY)])
        fitted = nnls(fixed, np.append(answers, _HEAVY * total))[0] / total

        def spread(columns: Columns) -> Floats:
            query = _query(self.sizes, columns)
            return np.asarray(np.maximum(query @ fitted, 1e-12) @ query)

        singles = [spread((at,)) for at in range(len(self.sizes))]
        links = [spread((a, b)) / (singles[a] * singles[b]) for a, b in tree]
        return np.asarray(total * np.prod([*singles, *links], axis=0))


@cache
def _query(sizes: tuple[int, ...], columns: Columns) -> Floats:
    """Sums the counts of the whole domain into those of these columns."""
    kept = np.indices(sizes).reshape(len(sizes), -1)[list(columns)]
    cells = np.ravel_multi_index(tuple(kept), [sizes[at] for at in columns])
    return np.asarray(np.arange(cells.max() + 1)[:, None] == cells, dtype=np.float64)
