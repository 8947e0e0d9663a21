"""The first look at every game, which decides which get more runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from dpaudit.attacks.outputs.distinguisher import contrast
from dpaudit.attacks.outputs.features import Sample
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.candidate import GameCandidate
from dpaudit.audit.engine.effort import work_grows
from dpaudit.audit.engine.game import Chain, Channel, Game, Games, Limit
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.engine.sampler import Sampler

# A strength that hardly any noise at all could explain.
_GROSS = 3.0
VAST = 10 * _GROSS
"""Greater strengths count as equal, so that the simplest of such games wins."""
_LONG_TABLE = 2000
# On each side. Two show a gross leak, and serve only where four would leave out some of the core.
_FEWEST_RUNS, _USUAL_RUNS = 2, 4
_RUNS_WORTH_A_RESERVE = 2000
_MOST_CANDIDATES = 32
# Where the ranks are mostly chance, the extremes on the full and on the empty table all go on.
_CORE_BY_CHANCE = 5
_CHAIN_RUNS = 12
# Rounding moves the output on both sides of a limit, by amounts that seldom differ this much.
_JUMP = 50


@dataclass
class Screening:
    """Turns games into candidates, on a small part of the budget."""

    sampler: Sampler
    games: Games
    goal: Goal
    budget: Budget
    is_whole: bool = False
    """Whether the runs were enough to look at every game."""
    _failed: set[bool] = field(default_factory=set)

    @property
    def saw_failure(self) -> bool:
        """Whether some tables gave an exception, None or NaN, and others did not."""
        return len(self._failed) > 1

    def candidates(self) -> list[GameCandidate]:
        """Those that deserve more runs, in the order of their games."""
        games, pilot, total = self.games, self.sampler.pilot, self.budget.left
        usual = [*games.core, *games.others]
        self.is_whole = len(usual) == 1
        if len(usual) == 1 and total >= 100 * _USUAL_RUNS:
            return self.screened(usual, _USUAL_RUNS)
        if len(usual) == 1:
            only = self._candidate(usual[0])
            only.size, only.features = pilot.size, math.ceil(pilot.size)
            return [only]
        repeatable = pilot.repeatable and games.channel.reads_values
        allowed = total * (0.08 if repeatable and total > 20_000 else 0.15)
        fewest = _USUAL_RUNS if allowed >= 2 * _USUAL_RUNS * len(games.core) else _FEWEST_RUNS
        allowed = max(allowed, min(total / 4, 2 * fewest * len(games.core)))
        tried = usual[: max(1, int(allowed / 2 / fewest))]
        most = 512 if pilot.batched else 32 if repeatable else 256
        runs = int(np.clip(allowed / 2 / (len(tried) + len(games.reserve)), fewest, most))
        entries = self.screened(tried, min(runs, max(1, total // 8)))
        swollen = max(one.size for one in entries) > 20 * pilot.size + 200
        # Where noise does not cancel, a few runs rank mostly by chance, and more bury the best.
        has_room = repeatable or len(tried) == len(usual)
        self.is_whole = len(tried) == len(usual) and total >= _RUNS_WORTH_A_RESERVE
        if not swollen and has_room and total >= _RUNS_WORTH_A_RESERVE:
            entries += self.screened(self._unusual(int(allowed / 4 / runs), runs), runs)
        if games.channel is not Channel.MISSING_VALUES:
            entries = [one for one in entries if not one.overflowed] or entries
        # A long table slows every later round, so it stays only if it shows what no short one does.
        short = max((one.strength for one in entries if one.rows <= _LONG_TABLE), default=-1.0)
        entries = [
            c for c in entries if c.rows <= _LONG_TABLE or c.strength > min(1.05 * short, _GROSS)
        ]
        places = int(np.clip(math.sqrt(total) / 14, 2, _MOST_CANDIDATES))
        core = places // 3
        if not has_room and games.channel.reads_values and total >= _RUNS_WORTH_A_RESERVE:
            core = max(core, _CORE_BY_CHANCE)
        core = min(core, len(games.core))
        return _chosen(entries, core, max(places, core + 1))

    def screened(self, games: Sequence[Game], runs: int) -> list[GameCandidate]:
        results = list(self.sampler.screen(games, runs, self.budget, self.games.channel))
        self._failed.update(side.failure[1] > 0 for one in results for side in one.sides or ())
        return [self._candidate(g).screened(one) for g, one in zip(games, results, strict=True)]

    def _candidate(self, game: Game) -> GameCandidate:
        return GameCandidate(game, self.goal, self.games.channel)

    def _unusual(self, most: int, runs: int) -> list[Game]:
        """Far-out games, and those at which the output changes its nature."""
        games, chains = self.games, self.budget.part(0.05)
        breaks = list(filter(None, (self._break_in(chain, chains) for chain in games.chains)))
        grows = any(list(self.sampler.runner.map(work_grows, games.gauges)))
        self.budget.spend(2 * len(games.gauges), "screening")
        if grows:
            self.sampler.untested.add(
                "Very large numbers, since the target's work grows with the value in a record."
            )
            return breaks
        casts = [limit.game for limit in games.limits if self._jumps(limit, runs)]
        return [*games.reserve[:most], *breaks, *casts]

    def _jumps(self, limit: Limit, runs: int) -> bool:
        below, across = self.screened([limit.below, limit.across], runs)
        return across.fails_on_one_side or across.strength > max(1, _JUMP * below.strength)

    def _break_in(self, chain: Chain, budget: Budget) -> Game | None:
        """Narrow down, by quarters, on the step that is least like the others."""
        seen: dict[int, Sample] = {}
        low, high = 0, chain.links
        while high - low > 1:
            points = sorted({low + (high - low) * quarter // 4 for quarter in range(5)})
            new = [point for point in points if point not in seen]
            if budget.left < 2 * _CHAIN_RUNS * len(new):
                return None
            links = [chain.link(min(point, chain.links - 1)) for point in new]
            results = self.sampler.screen(links, _CHAIN_RUNS, budget)
            for point, drawn in zip(new, results, strict=True):
                assert drawn.sides is not None
                seen[point] = drawn.sides[point == chain.links]
            odd = _oddest([seen[point] for point in points], np.diff(points))
            low, high = points[odd : odd + 2]
        return chain.link(low)


def _chosen(entries: list[GameCandidate], core: int, places: int) -> list[GameCandidate]:
    """The strongest, and the core. Games with one and the same effect would crowd others out."""
    effects = {
        one: "failure" if one.fails_on_one_side else f"{one.strength:.6g}" for one in entries
    }
    distinct = {effects[one]: one for one in reversed(entries)}.values()
    ranked = sorted(entries, key=lambda one: (one not in distinct, -min(one.strength, VAST)))
    # Gross leaks are all found at once, so they leave room for faults of other kinds.
    surplus = [one for one in ranked if one.strength > _GROSS][max(2, places // 2) :]
    ranked = [one for one in ranked if one not in surplus] + surplus
    chosen = list(dict.fromkeys([*entries[:core], *ranked]))[:places]
    chosen += [one for one in entries if one.fails_on_one_side][:1]
    return [one for one in entries if one in chosen]


def _oddest(samples: list[Sample], lengths: np.ndarray) -> int:
    found = [contrast(step) for step in pairwise(samples)]
    nature = [
        np.abs(step.spread).max(initial=0) + 2 * np.abs(step.presence).max(initial=0)
        for step in found
    ]
    # A total drifts at each step. Only a jump in that drift is of interest.
    drift = np.array([step.shift.sum() for step in found])
    usual = np.median(drift / lengths) * lengths
    jump = np.abs(drift - usual) / (2 + np.abs(usual))
    # No jump outweighs an output that comes or goes at every run, which counts 2π.
    return int(np.argmax(nature + jump / (1 + jump / (2 * np.pi))))
