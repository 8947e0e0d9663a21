"""Cuts text into the pieces that survive a light edit: its words, and runs of its letters.

Case, accents, spacing and punctuation are left out, so no change in those hides a copy.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

RUN_LENGTHS = (6, 12, 24, 48)
"""From a name to a clause. Where the vocabulary is small, only the long runs are rare."""

_ACCENTS_AND_JOINTS = re.compile(r"[\u0300-\u036f'’]|(?<=\d)[-./,](?=\d)")
_WORD = re.compile(r"[^\W\d_]+|\d+")
# Odd, so that it has an inverse modulo 2⁶⁴.
_BASE = 0x9E3779B97F4A7C15
# Hashing takes about 100 bytes for each letter of a batch.
_BATCH_LETTERS = 1 << 19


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
