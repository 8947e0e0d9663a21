"""Decides which records are in each batch.

Every outcome of the coins is one that the script must allow for, so the audit picks a telling one:
the records are dealt into about 1/q batches, which come round in turn. A record that then moves
more than one step in a round has more than one coin.
"""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dpaudit.audit.training.pipeline.recording.log import Toss
from dpaudit.audit.training.pipeline.recording.plan import RunPlan

# Bound now, since the recorder replaces this method.
_permutation = np.random.Generator.permutation
_ROUNDS = 1009


def cycle_of(chance: float) -> int:
    """The batches in a round. They are no larger than the script expects. 1 means no dealing."""
    return math.ceil(1 / chance - 1e-6) if 1e-9 < chance <= 0.5 else 1


class Coins:
    """The tosses of one run."""

    def __init__(self, plan: RunPlan) -> None:
        self.tosses: list[Toss] = []
        self.rank = 0, 1
        """This process's, and how many there are."""
        self._plan = plan
        self._counts: Counter[int] = Counter()
        self._fallen: Counter[int] = Counter()
        self._open: dict[int, Toss] = {}
        self._followed: dict[int, Any] = {}

    def toss(self, toss: Toss, fallen: Any) -> Any:
        """For a flat mask."""
        if toss.site in self._plan.constant:
            return np.full_like(fallen, toss.chance >= 0.5)
        if len(fallen) == 1:
            return np.array([self._one_coin(toss, bool(fallen[0]))])
        (number, shard, shards), mask = self._begin(toss), fallen.copy()
        if size := self._plan.batch_size:
            size = max(1, size // shards)
            mask = _places(toss.size) // size == number % max(1, toss.size // size)
        elif toss.even and (cycle := cycle_of(toss.chance)) > 1:
            # A record that two shards hold then moves two steps.
            mask = _places(toss.size) % cycle == self._batch(number, cycle, shard)
        if self._flips(toss.site):
            # An empty batch may take another path through the script.
            choices = np.flatnonzero(mask if mask.sum() > 1 or mask.all() else ~mask)
            coin, some = self._plan.coin, zlib.crc32(str(number).encode()) + self._plan.other_coins
            if coin is None or coin >= len(mask) or mask.sum() == mask[coin]:
                coin = choices[some % len(choices)]
            mask[coin] ^= True
            toss.flipped = True
        return mask

    def loses_a_record(self, toss: Toss, chosen: Sequence[Any]) -> bool:
        """For a batch that no coins chose."""
        toss.holds = len(chosen) > 0 and self._followed.setdefault(toss.size, chosen[0]) in chosen
        self._begin(toss)
        toss.flipped = self._flips(toss.site)
        return toss.flipped and len(chosen) > 1

    def _batch(self, number: int, cycle: int, shard: int = 0) -> int:
        """Each round starts elsewhere, or groups that take turns would always get the same."""
        number = number if self._plan.held_toss is None else self._plan.held_toss
        return (number + shard + int(_places(_ROUNDS)[number // cycle % _ROUNDS])) % cycle

    def _begin(self, toss: Toss) -> tuple[int, int, int]:
        self._counts[toss.site] += 1
        turn = _, shard, _ = self._turn(toss.site)
        if shard and self._plan.shares and toss.site in self._plan.shares.coins:
            self._open[toss.site].size += toss.size
        else:
            self.tosses.append(toss)
            self._open[toss.site] = toss
        return turn

    def _turn(self, site: int) -> tuple[int, int, int]:
        """The number of the site's last batch, and which of how many shards it was chosen from."""
        number, ranks, shares = self._counts[site] - 1, self._plan.ranks, self._plan.shares
        if shares and site in shares.coins:
            return *divmod(number, shares.clients), shares.clients
        return (number, *self.rank) if ranks and site in ranks.apart else (number, 0, 1)

    def _flips(self, site: int) -> bool:
        """A step loses one record in all, so its shards take turns."""
        number, shard, shards = self._turn(site)
        turn = zlib.crc32(str(number).encode()) // 7 % shards
        return number in self._plan.flipped.get(site, ()) and shard == turn

    def _one_coin(self, coin: Toss, fallen: bool) -> bool:
        """Single coins between two noisy sums are one toss."""
        toss = self._open.get(coin.site)
        if toss is None or toss.sums != coin.sums:
            self._begin(toss := coin)
            self._open[coin.site], toss.size, self._fallen[coin.site] = toss, 0, 0
        place, number = toss.size, self._counts[toss.site] - 1
        toss.size, toss.chance = place + 1, max(toss.chance, coin.chance)
        if size := self._plan.batch_size:
            fallen = place // size == number
        elif (cycle := cycle_of(coin.chance)) > 1:
            own = (place + zlib.crc32(str(place // cycle).encode())) % cycle
            fallen = own == self._batch(number, cycle)
        self._fallen[toss.site] += fallen
        is_next = fallen and self._fallen[toss.site] > self._plan.other_coins
        is_chosen = is_next if self._plan.coin is None else place == self._plan.coin
        if is_chosen and not toss.flipped and self._flips(toss.site):
            toss.flipped, fallen = True, not fallen
        return fallen


@lru_cache(maxsize=64)
def _places(size: int) -> Any:
    return _permutation(np.random.Generator(np.random.PCG64(size)), size)
