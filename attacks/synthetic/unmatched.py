"""What a synthetic table says in values that are like no real one: edited text, or a code."""

import zlib

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.synthetic.fragments import RUN_LENGTHS, letters, words

# Each is sought in every synthetic table.
_MOST_OF_A_KIND = 12
_SHORTEST_WORD = 3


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


def share_found(fragments: tuple[str, ...], released: str) -> float:
    """The share of the fragments that are among the letters of a synthetic table."""
    return sum(fragment in released for fragment in fragments) / len(fragments)


def checksum(texts: list[str], places: NDArray[np.intp]) -> float:
    """From 0 to 1. It moves with the share of each distinct text, whatever code that is in."""
    sums = np.array([zlib.crc32(text.encode(errors="replace")) for text in texts])
    return float(sums[places[places >= 0]].mean() / 2**32)
