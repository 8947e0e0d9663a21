"""Real rows and sentences in the synthetic table that are too unusual to be there by chance.

Rates on members and controls show a leak only once some percent of the rows are copied. For a few
copies, the chance of a coincidence is estimated from how often real rows share each value or word.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import bdtrc, pdtrc

from dpaudit.attacks.synthetic.coding import joined, occurrences, row_keys
from dpaudit.attacks.synthetic.columns import Floats
from dpaudit.attacks.synthetic.text import WORDING, letters, words
from dpaudit.audit.synthetic.table.comparison import Comparison, FreeText
from dpaudit.theory import Curve

# Each costs a pass over the table, and more copies than this show in the rates.
_MOST_EXAMINED = 100
# The estimate sees only how pairs of columns or of words depend on each other.
_UNDERESTIMATE = 1000
# Tests at neighbouring ranks mostly agree, so a hundred of them count as about this many.
_LOOKS = 10
_TINY = 1e-200


@dataclass(frozen=True)
class _Match:
    """A member or a control that is in the synthetic table."""

    place: int
    """In the order of the `Comparison`."""
    chance: float
    """That one fresh row of the population is this one."""


def copied_rows(
    tables: Comparison,
    text: FreeText,
    scores: dict[Hashable, dict[str, Floats]],
    curve: Curve | None,
    level: float,
) -> list[int]:
    """The real rows, by number, that neither chance nor the claim puts in the synthetic table."""
    matches = list(_matching_rows(tables))
    for name, found in scores.items():
        matches.append(list(_matching_texts(text.columns[name], found[WORDING], text.released)))
        matches += map(_closest_texts, found.values())
    level /= len(matches)
    return sorted({row for one in matches for row in _beyond_chance(one, tables, curve, level)})


def _matching_rows(tables: Comparison) -> Iterator[list[_Match]]:
    """The rarest rows that are there whole; then those that lack one column, such as their key."""
    own = _keys(joined([tables.real, tables.holdout]).values)
    released = _keys(tables.synthetic.values)
    shares = np.array([_shares(column) for column in own])
    whole, released_whole = own.sum(axis=0), released.sum(axis=0)

    def found(keys: NDArray[np.uint64], among: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return np.asarray((occurrences(keys, among) > 0) & (occurrences(keys, keys) == 1))

    def rarest(
        places: NDArray[np.intp], agreeing: NDArray[np.bool_], ways: int
    ) -> Iterator[_Match]:
        rarity = (np.log(shares[:, places]) * agreeing).sum(axis=0)
        for at in _lowest(rarity, places):
            place, kept = int(places[at]), agreeing[:, at]
            equal = own[kept] == own[kept, place, None]
            yield _Match(place, ways * _chance_of_row(equal, shares[kept, place]))

    places = np.flatnonzero(found(whole, released_whole))
    yield list(rarest(places, np.ones((len(own), len(places)), dtype=bool), 1))
    if len(own) > 1:
        differing = np.full(len(whole), -1)
        for at in range(len(own)):
            differing[found(whole - own[at], released_whole - released[at])] = at
        places = np.flatnonzero(differing >= 0)
        yield list(rarest(places, np.arange(len(own))[:, None] != differing[places], len(own)))


def _matching_texts(column: pd.Series, scores: Floats, released: list[str]) -> Iterator[_Match]:
    """Among the texts that score highest, those whose every letter is in a synthetic one."""
    texts = column.dropna()
    lone = texts[~texts.duplicated(keep=False)]
    best = lone.iloc[_lowest(-scores[lone.index], lone.index.to_numpy())]
    everything = " ".join(map(letters, released))
    found = {
        place: ["", *words(text)] for place, text in best.items() if letters(text) in everything
    }
    if not found:
        return
    wanted = {word for sentence in found.values() for word in sentence}
    pairs = Counter(
        pair for text in texts for pair in pairwise(["", *words(text), ""]) if pair[0] in wanted
    )
    starts: Counter[str] = Counter()
    for (word, _), count in pairs.items():
        starts[word] += count
    for place, sentence in found.items():
        yield _Match(place, float(np.prod([pairs[p] / starts[p[0]] for p in pairwise(sentence)])))


def _closest_texts(scores: Floats) -> list[_Match]:
    """Those that score highest, however edited. Only their order says how unlikely they are."""
    places = np.flatnonzero(scores > 0)
    best = places[_lowest(-scores[places], places)]
    return [_Match(int(place), 1.0 + rank) for rank, place in enumerate(best)]


def _beyond_chance(
    matches: list[_Match], tables: Comparison, curve: Curve | None, level: float
) -> list[int]:
    """Rows that are too rare to be there at all, or have too few controls as rare beside them."""
    members, controls, tries = len(tables.real), len(tables.holdout), len(tables.synthetic)

    def allowed(chance: float) -> float:
        return members * (chance if curve is None else curve.tpr(chance))

    # A control can only be a coincidence. If it seemed unlikely, the estimates are too low.
    rarest = min((match.chance for match in matches if match.place >= members), default=1.0)
    factor = tries * _UNDERESTIMATE / min(1.0, max(rarest, _TINY) * tries * controls)
    of_members = allowed(1 / controls) / (allowed(1 / controls) + 1)
    places = np.array([match.place for match in matches], dtype=np.intp)
    copied: list[int] = []
    count, least = 0, level / _LOOKS
    for rank, at in enumerate(_lowest(np.array([m.chance for m in matches]), places), start=1):
        if places[at] >= members:
            continue
        copied.append(int(tables.order[places[at]]))
        expected = allowed(min(1.0, max(matches[at].chance, _TINY) * factor))
        # Over all ranks, these parts of the level add up to 1.
        too_rare = pdtrc(len(copied) - 1, expected) <= level / (rank * (rank + 1))
        so_many = bdtrc(len(copied) - 1, rank, of_members)
        if too_rare or so_many <= least:
            count, least = len(copied), min(least, so_many)
    return copied[:count]


def _lowest(values: Floats, places: NDArray[np.intp]) -> NDArray[np.intp]:
    """Where the few lowest values are. Ties go by a hash, or the members would always lead."""
    return np.lexsort((pd.util.hash_array(places), values))[:_MOST_EXAMINED]


def _keys(values: Floats) -> NDArray[np.uint64]:
    """A key for each cell. A row's keys can be added up, and so one column taken out again."""
    return np.array([row_keys(np.array([np.full_like(v, at), v])) for at, v in enumerate(values)])


def _shares(keys: NDArray[np.uint64]) -> Floats:
    """The chance of each row's value in another row. Good and Turing's, for a lone value."""
    company = occurrences(keys, keys) - 1
    lone = min(1.0, (np.sum(company == 1) + 2) / max(np.sum(company == 0), 1))
    return np.asarray(np.where(company > 0, company, lone) / len(keys))


def _chance_of_row(equal: NDArray[np.bool_], shares: Floats) -> float:
    """Rarest value first, and each further one given the earlier one that explains it best."""
    order = np.argsort(shares, kind="stable")
    marks = equal[order].astype(np.float32)
    together = marks @ marks.T - 1
    given = np.tril(together / np.maximum(together.diagonal(), 1), -1).max(axis=1)
    return float(np.maximum(shares[order], given).prod())
