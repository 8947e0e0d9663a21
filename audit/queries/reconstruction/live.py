"""Collects answers from a live service for reconstruction, after a pilot on planted values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage, sparse

from dpaudit.attacks.queries.averaging import QueryGame, Wording, queries
from dpaudit.attacks.queries.reconstruction import Release, accuracy, refine
from dpaudit.attacks.queries.reconstruction.designs import Hadamard, QueryDesign, SingleRows
from dpaudit.attacks.queries.reconstruction.stages import Tempering
from dpaudit.attacks.queries.reconstruction.system import Floats, Indices
from dpaudit.audit.core.evidence import Design, Scores
from dpaudit.audit.queries.client import Client
from dpaudit.audit.queries.survey import Survey

# Neighbouring values end up this many deviations apart, which misreads 1 row in 4,000.
_SEPARATION = 7
_MOST_QUERIES = 200_000
_SMALL_ORDER, _LARGE_ORDER = 128, 1024
_GOOD_ENOUGH = 0.99


@dataclass
class LiveAttack:
    """One design of queries, and what a pilot taught about the noise in its answers."""

    client: Client
    design: QueryDesign
    levels: Floats
    noise_sd: Floats | None = None
    gaussian: bool = False
    answers: int = 0
    """How many the pilot got. On the real column, refusals could count its values."""

    @cached_property
    def per_value(self) -> bool:
        """Whether the service is opened once per value, on 0 and 1, since it clips higher codes."""
        return _merges_values(self.client, self.levels)

    @property
    def queries(self) -> int:
        """How many one reading asks."""
        return len(self.design) * len(self._encodings())

    @cached_property
    def _members(self) -> Any:
        return self.design.members()

    def pilot(self) -> tuple[Tempering, float]:
        """Attack random values, to learn the noise, how far to trust it, and its accuracy."""
        codes = self.client.rng.integers(len(self.levels), size=self.design.rows)
        sums = self._collect(codes)
        first = self._encodings()[0]
        self._learn_noise(sums[0] - self._members @ self._effects(first)[codes])
        uniform = np.full((len(codes), len(self.levels)), 1 / len(self.levels))
        release = self._release(sums)
        self.answers, posterior = len(release.answers), refine(release, uniform)
        return Tempering.fit(posterior, codes), float(accuracy(posterior, codes).mean())

    def read(self, codes: Indices) -> Release:
        """The answers about a column whose rows hold these values."""
        return self._release(self._collect(codes))

    def planted_scores(self, low: float, high: float) -> Scores | None:
        """One opening in which a fair coin sets each row, and the attack's belief in each coin."""
        coins = self.client.rng.integers(2, size=self.design.rows)
        effects = self._effects(ends := np.array([low, high]))
        sums = self._sums(ends[coins])
        if np.isnan(sums).all() or not np.ptp(coins) or not np.ptp(effects):
            return None
        belief = refine(self._of_sums(sums, effects), np.full((len(coins), 2), 0.5))[:, 1]
        return Scores(belief[coins == 1], belief[coins == 0], Design.ONE_RUN)

    def _encodings(self) -> Floats:
        """For each opening, what the service receives for each value."""
        return np.eye(len(self.levels)) if self.per_value else self.levels[None]

    def _effects(self, levels: Floats) -> Floats:
        return np.array([self.client.effect(level) for level in levels.tolist()])

    def _sums(self, values: Floats) -> Floats:
        stage = f"Asking {len(self.design):,} queries"
        return self.design.sums(self.client.ask(values, self.design, stage=stage)[0])

    def _collect(self, codes: Indices) -> list[Floats]:
        return [self._sums(levels[codes]) for levels in self._encodings()]

    def _learn_noise(self, errors: Floats) -> None:
        given = ~np.isnan(errors)
        sizes = np.minimum(np.abs(errors[given]), 1e50)
        self.noise_sd = np.full(len(errors), 1e50)
        if not sizes.size:
            return
        # Some services give later answers more noise. Elsewhere one figure is more precise.
        local = math.sqrt(2) * ndimage.median_filter(sizes, 15) / math.log(2)
        steady = local <= 10 * np.quantile(local, 0.1)
        sizes = sizes if steady.mean() > 0.9 or not local.min() else sizes[steady]
        deviation = float(np.sqrt(np.mean(sizes**2)))
        self.noise_sd[:] = deviation
        if len(sizes) < len(local):
            self.noise_sd[given] = np.where(steady, deviation, local)
        # The ratio is 0.71 for Laplace noise, and 0.80 for Gaussian noise.
        self.gaussian = bool(sizes.mean() > 0.76 * deviation)

    def _of_sums(self, sums: Floats, effects: Floats) -> Release:
        assert self.noise_sd is not None
        release = Release.of_sums(
            self._members, effects, sums, self.noise_sd, gaussian=self.gaussian
        )
        return _usable(release)

    def _release(self, sums: list[Floats]) -> Release:
        if not self.per_value:
            effects = self._effects(self.levels)
            return self._of_sums(sums[0], effects if np.ptp(effects) else self.levels)
        assert self.noise_sd is not None
        zero, one = self._effects(np.arange(2.0))
        counts = np.concatenate([some - zero * self._members.sum(axis=1) for some in sums])
        release = Release.of_counts(
            sparse.vstack([self._members] * len(sums)),
            np.repeat(np.eye(len(sums), dtype=bool), len(sums[0]), axis=0),
            counts / (one - zero),
            np.tile(self.noise_sd, len(sums)) / (one - zero),
            gaussian=self.gaussian,
        )
        return _usable(release)


def _usable(release: Release) -> Release:
    """Without answers that cover no row, as refusals do, or whose noise drowns any sum."""
    return release.select((np.diff(release.matrix.indptr) > 0) & (release.noise_sd < 1e6))


def _merges_values(client: Client, levels: Floats) -> bool:
    if len(levels) == 2:
        return False
    effects = [client.effect(level) for level in levels.tolist()]
    merged = bool(np.any(np.diff(effects) < np.diff(levels) / 4))
    return merged and client.effect(1.0) - client.effect(0.0) > 0.25


def best_attack(
    client: Client, survey: Survey, base: QueryGame, levels: Floats
) -> tuple[LiveAttack, Tempering]:
    """The design that recovers most in a pilot."""
    tried = []
    for design in _designs(client, survey, base, levels):
        attack = LiveAttack(client, design, levels)
        tempering, recovered = attack.pilot()
        tried.append((recovered, attack, tempering))
        if recovered >= _GOOD_ENOUGH:
            break
    return max(tried, key=lambda one: one[0])[1:]


def _designs(
    client: Client, survey: Survey, base: QueryGame, levels: Floats
) -> Iterator[QueryDesign]:
    rows, per_value = len(client.values), _merges_values(client, levels)
    step = 1.0 if per_value else float(np.diff(levels).min())
    needed = (2 * _SEPARATION * _deviation(client, base) / step) ** 2
    budget = _budget(client, survey)
    needed = min(needed, budget or math.inf)
    openings = len(levels) if per_value else 1
    limit = max(_MOST_QUERIES // openings, 5 * rows)
    least, most = client.sizes[0], client.sizes[-1]
    if least < rows and most > 1:
        order = _SMALL_ORDER if needed <= 8 * _SMALL_ORDER else _LARGE_ORDER
        # A block's queries take about half of its rows, and should all be answered.
        order = min(order, _power_of_two(min(rows + 1, budget or limit, limit)))
        order = order if most == rows else min(order, max(_power_of_two(most) // 2, 4))
        padding = least if least > max(0.2 * min(order, rows), 1) else 0
        rounds = max(min(math.ceil(needed / order), limit // rows), 1)
        yield Hadamard(rows, rounds, limit, order, padding, int(client.rng.integers(2**31)))
    if least in (1, rows):
        yield SingleRows(rows, max(min(math.ceil(needed / 4), 4, limit // rows), 1), limit)


def _budget(client: Client, survey: Survey) -> int | None:
    """How many answers the service gives, unless it only refuses queries that look alike."""
    if survey.answers is None:
        return None
    values, size = client.values, client.size_near(_SMALL_ORDER // 4)
    count = 2 * survey.answers + _SMALL_ORDER // 4
    asked = queries(Wording.RESIZE, 0, len(values), size, count, client.rng)
    given = int(np.sum(~np.isnan(client.ask(values, asked))))
    return None if given > 2 * survey.answers else survey.answers


def _deviation(client: Client, base: QueryGame) -> float:
    """The standard deviation of one answer's noise, a little overstated."""
    game = replace(base, size=client.size_near(_SMALL_ORDER // 2))
    errors = client.readings(game, 200, 0.04).errors[:, 0]
    errors = errors[~np.isnan(errors)]
    return 1.1 * float(errors.std()) * abs(client.gap(game)) if errors.size else 1.0


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 3).bit_length()
