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
Mask = NDArray[np.bool_]
Words = tuple[str, ...]

MOST_WORDS, FEWEST_WORDS = 4, 2
"""Different words in a canary. The first half is its prompt, and the second its secret."""
NEW_WORD_LENGTH = 24
"""A vocabulary takes what is frequent, so a canary says its new words many times."""
# No language has a word of so many random letters.
_LETTERS = 8
# Chinese characters: there are many, and no normal form or change of case alters one.
_FIRST_CHARACTER, _CHARACTERS = 0x4E00, 20_900
# Of a statistic's spread: what is left where nothing changed it, as with frozen weights.
_ROUNDING, _TINY = 1e-9, 1e-100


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


def included(coins: Mask, replaces: bool) -> Mask:
    """The texts that go in. Under replace, a coin chooses between one of each half."""
    return np.concatenate([coins, ~coins], axis=-1) if replaces else coins


def by_coin(values: Floats, replaces: bool) -> Floats:
    """From a value for each text to one for each coin, higher for heads."""
    return np.subtract(*np.split(values, 2, axis=-1)) if replaces else values


def scores_in_turn(values: Floats, coins: Mask, reference: Floats) -> Floats:
    """By run and canary, higher for heads. A run's scores rest on earlier runs' coins alone.

    Most of a value is how easy the text is for any model. So a score is what is left of it once the
    reference and the earlier runs have predicted it. A run whose values are NaN scores 0.

    Args:
        values: By run, statistic and canary. The earlier runs show how much each statistic tells.
        reference: The values of a run without canaries.
    """
    scores, faces = np.zeros(coins.shape), 2.0 * coins - 1
    earlier, earlier_faces = np.zeros(reference.shape), np.zeros(coins.shape[1])
    products, agreement = np.zeros((len(reference),) * 2), np.zeros(len(reference))
    for run in np.flatnonzero(np.isfinite(values).any(axis=(1, 2))):
        own = _centred(values[run])
        rows = zip(own, _centred(reference), earlier, strict=True)
        left = np.array([_residual(row, *known, earlier_faces) for row, *known in rows])
        shares = left.std(axis=1) / np.maximum(own.std(axis=1), _TINY)
        left = np.array([_scaled(row) for row in left]) * (shares > _ROUNDING)[:, None]
        if agreement.any():
            weights = np.maximum(np.linalg.lstsq(products, agreement)[0], 0)
            scores[run] = _scaled(weights @ left)
        else:
            # With no coin to go by: the first statistic, unless another is far better predicted.
            scores[run] = left[np.argmin(np.where(shares > _ROUNDING, shares.clip(max=0.5), 1))]
        earlier, earlier_faces = earlier + own, earlier_faces + faces[run]
        products, agreement = products + left @ left.T, agreement + left @ faces[run]
    return scores


def scores_of_few(values: Floats) -> Floats:
    """By run and canary: each value beside those of the earlier runs. A run of NaN scores 0.

    Among a few canaries, a fit within the run would explain their coins away too.
    """
    scores = np.zeros(values.shape)
    known = np.flatnonzero(np.isfinite(values).all(axis=1))
    counts = values.shape[1] * np.arange(1, len(known) + 1)
    means, squares = (np.cumsum((values[known] ** power).sum(axis=1)) / counts for power in (1, 2))
    spreads = np.sqrt(np.maximum(squares - means**2, _ROUNDING))
    scores[known[1:]] = (values[known[1:]] - means[:-1, None]) / spreads[:-1, None]
    return scores


def _residual(values: Floats, *predictors: Floats) -> Floats:
    columns = np.array([_scaled(one - one.mean()) for one in predictors]).T
    return np.asarray(values - columns @ np.linalg.lstsq(columns, values)[0])


def _scaled(values: Floats) -> Floats:
    return values / max(float(values.std()), _TINY)


def _centred(values: Floats) -> Floats:
    """Each row about its mean, which also stands for what is not finite."""
    known = np.isfinite(values)
    means = np.where(known, values, 0).sum(axis=1) / np.maximum(known.sum(axis=1), 1)
    return np.where(known, values - means[:, None], 0.0)
