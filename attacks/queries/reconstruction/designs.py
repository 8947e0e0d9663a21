"""Queries that reveal many rows at once. They are made as they are asked, and need no storage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from scipy import linalg, sparse

from dpaudit.attacks.queries.reconstruction.system import Floats, Indices, membership

# Larger systems are reduced to one estimate per row, since decoding them would gain little.
_LARGEST_DECODED_ORDER, _MOST_DECODED_ROUNDS = 128, 8


@dataclass(frozen=True)
class QueryDesign(ABC):
    """`rounds` of queries over all `rows`, cut off after `limit` queries."""

    rows: int
    rounds: int
    limit: int

    def __len__(self) -> int:
        return min(self.limit, self.rounds * self._per_round)

    def __iter__(self) -> Iterator[Indices]:
        return islice(
            (rows for turn in range(self.rounds) for rows in self._round(turn)), len(self)
        )

    def members(self) -> Any:
        """The rows that each of `sums` covers."""
        return membership(list(self), self.rows)

    def sums(self, answers: Floats) -> Floats:
        """What to decode, from the answers in order. NaN stands for a refusal in both."""
        return answers

    @property
    @abstractmethod
    def _per_round(self) -> int: ...

    @abstractmethod
    def _round(self, turn: int) -> Iterator[Indices]: ...


@dataclass(frozen=True)
class SingleRows(QueryDesign):
    """Each row alone: best where each row has its own noise or its own budget."""

    @property
    def _per_round(self) -> int:
        return self.rows

    def _round(self, turn: int) -> Iterator[Indices]:
        return iter(np.arange(self.rows)[:, None])


@dataclass(frozen=True)
class Hadamard(QueryDesign):
    """Each round asks `order` orthogonal queries about each block of fewer than `order` rows.

    m answers about a block leave each of its rows 2/√m of one answer's noise. Blocks share no
    query, so time and memory grow with the size of the queries. No round repeats another, so a
    cache does not help. `padding` other rows join each query, where small ones are refused.
    """

    order: int
    padding: int
    seed: int

    def members(self) -> Any:
        return sparse.eye_array(self.rows, format="csr") if self._reduced else super().members()

    def sums(self, answers: Floats) -> Floats:
        if not self._reduced:
            return answers
        given = np.full((self.rounds, len(self._blocks), self.order), np.nan)
        given.flat[: len(answers)] = answers
        total, counts = np.zeros(self.rows), np.zeros(self.rows)
        for turn in range(self.rounds):
            for (block, signs), some in zip(self._signs(turn), given[turn], strict=True):
                # Least squares. The patterns are balanced, so centring removes the padding.
                if (kept := ~np.isnan(some)).sum() > 1:
                    total[block] += (some[kept] - some[kept].mean()) @ signs[kept]
                    counts[block] += kept.sum()
        return 2 * total / np.where(counts > 0, counts, np.nan)

    @property
    def _reduced(self) -> bool:
        large = self.order > _LARGEST_DECODED_ORDER or self.rounds > _MOST_DECODED_ROUNDS
        return large or self.padding > 0

    @property
    def _blocks(self) -> list[Indices]:
        count = math.ceil(self.rows / min(self.order - 1, self.rows - self.padding))
        return np.array_split(np.arange(self.rows), count)

    @property
    def _per_round(self) -> int:
        return len(self._blocks) * self.order

    def _round(self, turn: int) -> Iterator[Indices]:
        for block, signs in self._signs(turn):
            padding = np.arange(block[-1] + 1, block[-1] + 1 + self.padding) % self.rows
            for chosen in signs > 0:
                yield np.concatenate([block[chosen], padding])

    def _signs(self, turn: int) -> Iterator[tuple[Indices, Any]]:
        rng = np.random.default_rng([self.seed, turn])
        patterns = linalg.hadamard(self.order, dtype=np.int8)
        for block in self._blocks:
            columns = 1 + rng.permutation(self.order - 1)[: len(block)]
            flips = rng.choice(np.array([-1, 1], dtype=np.int8), len(block))
            yield block, patterns.take(columns, axis=1) * flips
