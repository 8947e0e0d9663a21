"""Finds real text, wherever in a synthetic table it turns up.

Text is cut into the fragments that survive a light edit: its words, and runs of its letters. Case,
accents, spacing and punctuation are left out, so no change in those hides a copy. Wording that many
people share counts for little, and alike for members and controls.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from dpaudit.attacks.synthetic.columns import Floats, factorized

RUN_LENGTHS = (6, 12, 24, 48)
"""From a name to a clause. Where the vocabulary is small, only the long runs are rare."""

_ACCENTS_AND_JOINTS = re.compile(r"[\u0300-\u036f'’]|(?<=\d)[-./,](?=\d)")
_WORD = re.compile(r"[^\W\d_]+|\d+")
# Odd, so that it has an inverse modulo 2⁶⁴.
_BASE = 0x9E3779B97F4A7C15
# Hashing takes about 100 bytes for each letter of a batch.
_BATCH_LETTERS = 1 << 19
# Each is sought in every synthetic table.
_MOST_OF_A_KIND = 12
_SHORTEST_WORD = 3
WORDING = "the wording of {} in one synthetic text"
_ANY_ORDER = "the words of {}, in any order, in one synthetic text"
_RARE_WORDS = "rare words of {} anywhere in the synthetic table"

# Texts meet through their rarest fragments first, until this much work is done. That keeps time
# linear, and a few thousand texts are still compared in full.
_LEAST_MEETINGS, _MEETINGS_PER_FRAGMENT = 30_000_000, 10
_MEETINGS_AT_ONCE = 2_000_000
# A part of the usual text's weight. Without it, chance would put the shortest texts on top.
_SHORTNESS = 0.25


@dataclass(frozen=True)
class Fragments:
    """The fragments of several texts. Each array has an entry for each fragment."""

    texts: NDArray[np.int32]
    """The place of the text that holds it."""
    keys: NDArray[np.uint64]
    is_word: NDArray[np.bool_]


def words(text: str) -> list[str]:
    """Runs of letters, and numbers without the marks that group their digits."""
    return _WORD.findall(
        _ACCENTS_AND_JOINTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    )


def letters(text: str) -> str:
    """The words of a text, run together."""
    return "".join(words(text))


def fragments(texts: Sequence[str]) -> Fragments:
    """All words, and a sample of the runs that is the same wherever a passage stands."""
    parts = [part for first, batch in _batches(texts) for part in _hashed(batch, first)]
    return Fragments(
        np.concatenate([part.texts for part in parts]),
        np.concatenate([part.keys for part in parts]),
        np.concatenate([part.is_word for part in parts]),
    )


def _batches(texts: Sequence[str]) -> Iterator[tuple[int, list[list[str]]]]:
    first, size = 0, 0
    batch: list[list[str]] = []
    for text in texts:
        if size > _BATCH_LETTERS:
            yield first, batch
            first, size, batch = first + len(batch), 0, []
        batch.append(words(text))
        size += len(text)
    yield first, batch


def _hashed(batch: list[list[str]], first: int) -> Iterator[Fragments]:
    """With a polynomial hash, any run's key follows from the difference of two running sums."""
    every = [word for text in batch for word in text]
    codes = np.frombuffer("".join(every).encode("utf-32-le"), dtype=np.uint32)
    powers, inverses = (
        np.cumprod(np.full(len(codes), base, dtype=np.uint64))
        for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(codes * powers)])

    def keys(starts: NDArray[np.intp], ends: NDArray[np.intp]) -> NDArray[np.uint64]:
        return np.asarray(pd.util.hash_array((sums[ends] - sums[starts]) * inverses[starts]))

    lengths = np.array([len(word) for word in every], dtype=np.intp)
    of_word = np.repeat(np.arange(len(batch), dtype=np.int32), [len(text) for text in batch])
    ends = np.cumsum(lengths)
    yield Fragments(of_word + first, keys(ends - lengths, ends), np.ones(len(every), dtype=bool))
    of_letter = np.repeat(of_word, lengths)
    sizes = np.bincount(of_letter, minlength=len(batch))
    for length in RUN_LENGTHS:
        last = of_letter[length - 1 :]
        starts = np.flatnonzero(of_letter[: len(last)] == last)
        found, owners = keys(starts, starts + length), of_letter[starts]
        # A sample that covers each letter about twice is enough, but a short text has few runs.
        kept = (found % np.uint64(length // 2) == 0) | (sizes[owners] < 2 * length)
        yield Fragments(owners[kept] + first, found[kept], np.zeros(kept.sum(), dtype=bool))


def own_fragments(text: str, others: str) -> tuple[str, ...]:
    """Words and runs of letters of `text` that are not among the letters of the other records."""
    run = letters(text)
    kinds = [[word for word in words(text) if len(word) >= _SHORTEST_WORD]]
    kinds += [
        [run[at : at + length] for at in range(0, len(run) - length + 1, length // 2)]
        for length in RUN_LENGTHS
    ]
    found = []
    for kind in kinds:
        own = [fragment for fragment in kind if fragment not in others]
        found += own[:: len(own) // _MOST_OF_A_KIND + 1]
    return tuple(dict.fromkeys(found))


def text_scores(column: pd.Series, released: Fragments) -> dict[str, Floats]:
    """Each attack's score for each row of the population. The names have a gap for the column."""
    places, texts = factorized(column)
    rows = np.bincount(places[places >= 0], minlength=len(texts))
    own = fragments([str(text) for text in texts])
    codes, keys = pd.factorize(own.keys)
    real = _incidence(own.texts, codes, (len(texts), len(keys)))
    found = pd.Index(keys).get_indexer(released.keys)
    shape = int(released.texts.max(initial=0)) + 1, len(keys)
    holders = _incidence(released.texts[found >= 0], found[found >= 0], shape).T.tocsr()
    is_word = np.bincount(codes[own.is_word], minlength=len(keys)) > 0
    company = rows @ real
    weights = np.log((len(column) + 1) / company)
    scores = {
        WORDING: _containment(real, holders, weights) / rows,
        _ANY_ORDER: _containment(real, holders, weights * is_word) / rows,
        _RARE_WORDS: real @ (is_word * (np.diff(holders.indptr) > 0) / company**2),
    }
    return {attack: np.append(score, 0.0)[places] for attack, score in scores.items()}


def _incidence(
    texts: NDArray[np.int32], codes: NDArray[np.intp], shape: tuple[int, int]
) -> csr_array:
    matrix = csr_array((np.ones(len(codes), np.float32), (texts, codes.astype(np.int32))), shape)
    matrix.data[:] = 1
    return matrix


def _containment(real: csr_array, holders: csr_array, weights: Floats) -> Floats:
    """For each real text, the greatest part of its weight that one synthetic text holds."""
    held = np.diff(holders.indptr).astype(np.int64) * (weights > 0)
    meetings = np.bincount(real.indices, minlength=len(weights)) * held
    order = np.argsort(meetings, kind="stable")
    allowed = max(_LEAST_MEETINGS, _MEETINGS_PER_FRAGMENT * real.nnz)
    too_common = order[np.cumsum(meetings[order]) > allowed]
    weights = weights.copy()
    weights[too_common] = held[too_common] = 0
    weighted = real.copy()
    weighted.data = (weights * (held > 0)).astype(np.float32)[real.indices]
    weighted.eliminate_zeros()
    blocks = np.flatnonzero(np.diff(np.cumsum(real @ held) // _MEETINGS_AT_ONCE)) + 1
    shared = np.zeros(real.shape[0])
    for start, end in zip([0, *blocks], [*blocks, len(shared)], strict=True):
        product = weighted[start:end] @ holders
        met = np.flatnonzero(np.diff(product.indptr))
        shared[start + met] = np.maximum.reduceat(product.data, product.indptr[met])
    totals = real @ weights
    if not totals.any():
        return shared
    return np.asarray(shared / (totals + _SHORTNESS * np.median(totals[totals > 0])))
