"""Which games are worth playing against this service. Each is a variation on a `base` game."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dpaudit.attacks.queries.averaging import QueryGame, RowReadings, Wording, within_class
from dpaudit.audit.queries.client import Client
from dpaudit.audit.queries.survey import SURVEYED_QUERIES, Freshness, Survey

# The most queries in one opening, and row numbers in all of them, which bound a run's cost.
LONGEST, _MOST_ENTRIES = 65_536, 4_000_000
_FIRST_LENGTH, _GROWTH = 16, 8
# A budget of at most so many answers is simply used up.
_SMALL_BUDGET = 512
# So many runs give the noise to within a quarter, and show a game that leaves no doubt.
_PILOT, _CLEARLY_NOISIER = 20, 1.3
# Beyond any bound that a service would clip to and any 32-bit integer, yet far from overflow.
_FAR = 1e12
_NEARER = (1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e9)
# Noise alone can make nearer values seem up to twice as far apart.
_CLEARLY_WIDER = 4


def pilot(client: Client, game: QueryGame) -> RowReadings:
    return client.readings(game, _PILOT, 0.1)


def far_values(client: Client, base: QueryGame) -> list[QueryGame]:
    """One query about a far value, on each side where the answers follow it or stop."""
    sides = {_FAR: replace(base, high=_FAR), -_FAR: replace(base, low=-_FAR)}
    return [game for end, game in sides.items() if not _is_clipped(client, end)]


def widest(client: Client, base: QueryGame) -> QueryGame:
    """The two values that move an answer most. Far ones may be dropped, or wrap around."""
    far = [base.low, base.high, *(end for end in (-_FAR, _FAR) if _is_clipped(client, end))]
    nearer = [*far, *(sign * level for level in _NEARER for sign in (-1, 1))]
    answered = [level for level in nearer if client.measured_effect(level) is not None]
    games = [
        replace(base, low=min(levels, key=client.effect), high=max(levels, key=client.effect))
        for levels in (far, answered or far)
    ]
    return games[client.gap(games[1]) > _CLEARLY_WIDER * client.gap(games[0])]


def within_noise(client: Client, base: QueryGame) -> QueryGame:
    """Two values that a hundred answers or so tell apart, where the service has no range."""
    errors = np.abs(pilot(client, base).errors[:, 0] * client.gap(base))
    if not (errors := errors[errors > 0]).size:
        return base
    step = 10.0 ** math.floor(math.log10(np.median(errors)))
    return replace(base, high=max(base.high, base.low + step))


def _is_clipped(client: Client, end: float) -> bool:
    return abs(client.effect(end)) <= _FAR / 10


def one_answer(client: Client, survey: Survey, base: QueryGame) -> list[QueryGame]:
    """One query: small, large, of equal rows, and at counts where the service changes its mind."""
    middle = replace(base, size=client.size_near(32))
    counts = [0, middle.size - 1, *_edges(client, survey, middle)]
    games = [base, middle, replace(base, size=client.sizes[-1])]
    return list(dict.fromkeys([*games, *(replace(middle, planted=count) for count in counts)]))


def _edges(client: Client, survey: Survey, game: QueryGame) -> Iterator[int]:
    """Counts of high rows at which one more flips a refusal, or moves an answer without noise."""

    def outcome(count: int) -> float | None:
        planted = replace(game, planted=min(count, game.size - 1))
        values = planted.column(client.values, high=count == game.size)
        answer = client.ask(values, game.queries(len(values)))[0, 0]
        return None if np.isnan(answer) else 0.0 if survey.noise is Freshness.FRESH else answer

    for low, high in ((0, game.size // 2), (game.size // 2, game.size)):
        if (first := outcome(low)) == outcome(high):
            continue
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if outcome(middle) == first else (low, middle)
        yield low


def many_answers(
    client: Client, survey: Survey, base: QueryGame, epsilon: float
) -> list[QueryGame]:
    """Each wording at the length that pays. One that leaves no doubt about the row is enough."""
    # The noise left in the estimate at which nearly every run is called rightly.
    enough = 1 / (2 * math.sqrt(2 * min(epsilon, 20) + 0.25))
    games: list[QueryGame] = []
    least_spread = math.inf
    tried, most_given = min(_SMALL_BUDGET + 2 * (survey.answers or 0), SURVEYED_QUERIES), 0
    for game in _wordings(client, base):
        if game.wording is Wording.RESIZE and not all(other.limit for other in games):
            continue
        game = replace(game, length=max(min(tried, _MOST_ENTRIES // 8 // game.size), 1))
        values = game.column(client.values, high=True)
        answers = client.ask(values, game.queries(len(values)))[0]
        given = np.flatnonzero(~np.isnan(answers))
        # Where one budget covers all sizes, this game would only take runs from the others.
        if game.wording is Wording.RESIZE and len(given) <= most_given:
            continue
        if len(given) < 2 or (len(given) > _FIRST_LENGTH and not np.ptp(answers[given])):
            continue
        most_given = max(most_given, len(given))
        limit = int(given[-1]) + 1 if given[-1] < 0.9 * game.length - 1 else None
        game, spread = _lengthened(client, game, limit or _longest(game), enough)
        # Differences double independent noise, so they pay only where noise cancels.
        if game.wording.paired and spread > _CLEARLY_NOISIER * least_spread:
            continue
        least_spread = min(least_spread, spread)
        games.append(replace(game, limit=limit) if game.length == limit else game)
        if spread <= enough:
            return games[-1:]
        if game.length == LONGEST:
            break
    return games


def asking_on(games: list[QueryGame]) -> list[QueryGame]:
    """A game that shows whether the moment of a refusal, or its words, depend on the row."""
    return [replace(game, length=2 * game.length + 2) for game in games if game.limit][:1]


def never_ends(client: Client, game: QueryGame) -> bool:
    """Whether more answers kept removing noise, and the service gave all that a game can ask."""
    if game.length < max(_longest(game), _SMALL_BUDGET):
        return False
    return not np.isnan(client.history[game].values[:, -1]).all()


def _longest(game: QueryGame) -> int:
    return min(LONGEST, _MOST_ENTRIES // game.size)


def _wordings(client: Client, base: QueryGame) -> Iterator[QueryGame]:
    # Enough rows to be listed in many orders, and to be chosen in many ways.
    few = next((size for size in client.sizes if size >= 4), client.sizes[-1])
    choices = [
        (Wording.REPEAT, base.size),
        (Wording.REWORD, few),
        (Wording.REORDER, client.size_near(max(few, 12))),
        (Wording.DIFFERENCE, base.size),
        (Wording.SWAP, few),
        (Wording.REWORD, client.size_near(max(few, 64))),
        (Wording.REPEAT, client.sizes[-1]),
        (Wording.RESIZE, few),
    ]
    for wording, size in dict.fromkeys(choices):
        if wording in (Wording.REPEAT, Wording.REORDER) or size < len(client.values):
            yield replace(base, wording=wording, size=size)


def _lengthened(
    client: Client, game: QueryGame, most: int, enough: float
) -> tuple[QueryGame, float]:
    """Ask more while that still removes noise."""
    game = replace(game, length=most if most <= _SMALL_BUDGET else _FIRST_LENGTH)
    spread = _spread(pilot(client, game))
    proven, proven_spread = game, spread
    while enough < spread < math.inf and game.length < most:
        growth = min(_GROWTH, max(2.0, 1.2 * (spread / enough) ** 2), most / game.length)
        game, wider = replace(game, length=round(game.length * growth)), spread
        spread, growth = _spread(pilot(client, game)), game.length / proven.length
        # Independent noise falls with the square root, which only several short steps can show.
        if spread <= proven_spread * 1.1 / growth**0.25:
            proven, proven_spread = game, spread
        elif growth >= 4 or spread > 2 * wider:
            return proven, proven_spread
    return game, spread


def _spread(readings: RowReadings) -> float:
    """The noise in the mean reading, where the row's two values lie 1 apart."""
    if len(readings) < _PILOT / 2:
        return math.inf
    means, high = readings.filled.mean(axis=1), readings.high
    noise = float(within_class(means, high).std())
    signal = abs(means[high].mean() - means[~high].mean())
    # Clamped answers move by less than the row does. Under much noise that cannot be measured.
    return noise / min(max(float(signal) + noise, 1e-9), 1.0) if noise or signal else math.inf
