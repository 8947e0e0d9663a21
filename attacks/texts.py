"""Canaries of text, and the score of each in many runs.

After Panda, Tang, Nasr, Choquette-Choo and Mittal, "Privacy Auditing of Large Language Models"
(2025): a canary is made of tokens that no other record has, so nothing else trains them.
"""

from collections.abc import Sequence
from itertools import cycle, islice
from string import ascii_lowercase

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Words = tuple[str, ...]

MOST_WORDS, FEWEST_WORDS = 4, 2
"""Different words in a canary. The first half is its prompt, and the second its secret."""
# No language has a word of so many random letters.
_LETTERS = 8
# Chinese characters: there are many, and no normal form or change of case alters one.
_FIRST_CHARACTER, _CHARACTERS = 0x4E00, 20_900


def dealt(words: Sequence[str], count: int, rng: np.random.Generator) -> list[Words]:
    """For each canary, some of the first `words`. They share words only if there are too few."""
    size = FEWEST_WORDS if FEWEST_WORDS <= len(words) / count < MOST_WORDS else MOST_WORDS
    needed, used = count * size, min(count * size, len(words))
    order = np.concatenate([rng.permutation(used) for _ in range(-(-needed // used))])
    return [tuple(words[at] for at in own) for own in order[:needed].reshape(count, size)]


def new_words(count: int, rng: np.random.Generator) -> list[Words]:
    """For each canary, a word and a character that no vocabulary holds unless it read them."""
    letters = rng.choice(list(ascii_lowercase), (count, _LETTERS))
    characters = _FIRST_CHARACTER + rng.choice(_CHARACTERS, count, replace=False)
    return [("".join(row), chr(code)) for row, code in zip(letters, characters, strict=True)]


def repeated(words: Words, length: int, joiner: str = " ") -> str:
    """The words in turn until there are `length`, so a text that is cut short still has them."""
    return joiner.join(islice(cycle(words), length))


def unexplained(values: Floats, reference: Floats) -> Floats:
    """What is left of each value, by run and text, once the other runs have predicted it.

    Most of a value is how easy the text is for any model. This sees no coin, so the runs that are
    judged may serve one another. A value that is NaN scores 0.

    Args:
        reference: The values of a run without canaries.
    """
    values, known = _centred(values), np.isfinite(values)
    others = (values.sum(axis=0) - values) / np.maximum(known.sum(axis=0) - known, 1)
    predictors = np.stack(np.broadcast_arrays(others, _centred(reference[None])), axis=-1)
    weights = np.linalg.lstsq(predictors[known], values[known])[0]
    return np.where(known, values - predictors @ weights, 0.0)


def _centred(values: Floats) -> Floats:
    known = np.isfinite(values)
    means = np.where(known, values, 0).sum(axis=1) / np.maximum(known.sum(axis=1), 1)
    return np.where(known, values - means[:, None], 0.0)
