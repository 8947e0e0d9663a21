"""Attacks that never ask the model. Where one works, members and non-members differ anyway."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dpaudit.attacks import roc

_MOST_RECORDS = 4000
_MOST_FEATURES = 1000
_LEAST_RECORDS = 4


class Blind(NamedTuple):
    """An AUC on records that the attack did not learn from."""

    auc: float
    sigmas: float
    """How many standard deviations that is above chance."""


def on_features(x: NDArray[Any], member: NDArray[np.bool_], rng: np.random.Generator) -> Blind:
    """Trees find shifts of shape, and a linear model small shifts of many features."""
    rows = _sample(member, rng)
    flat = x[rows].reshape(len(rows), -1)
    flat = flat[:, rng.permutation(flat.shape[1])[:_MOST_FEATURES]].astype(np.float64)
    attackers = [
        ExtraTreesClassifier(60, min_samples_leaf=5, random_state=int(rng.integers(2**31))),
        make_pipeline(StandardScaler(), LogisticRegression(C=0.01)),
    ]
    tamed = np.arcsinh(np.clip(np.nan_to_num(flat), -1e30, 1e30))
    return max(_held_out(attacker, tamed, member[rows]) for attacker in attackers)


def on_texts(texts: Sequence[str], member: NDArray[np.bool_], rng: np.random.Generator) -> Blind:
    """Words, punctuation and length give away a different source or date."""
    rows = _sample(member, rng)
    marked = [f"{texts[row]} length{len(texts[row]).bit_length()}" for row in rows]
    words = TfidfVectorizer(token_pattern=r"\w+|\S", sublinear_tf=True, max_features=20_000)
    attacker = make_pipeline(words, LogisticRegression())
    return _held_out(attacker, np.array(marked, dtype=object), member[rows])


def _sample(member: NDArray[np.bool_], rng: np.random.Generator) -> NDArray[np.intp]:
    sides = (np.flatnonzero(member), np.flatnonzero(~member))
    return np.concatenate([rng.permutation(side)[:_MOST_RECORDS] for side in sides])


def _held_out(attacker: Any, x: NDArray[Any], member: NDArray[np.bool_]) -> Blind:
    if min(member.sum(), (~member).sum()) < _LEAST_RECORDS:
        return Blind(0.5, 0.0)
    scores = attacker.fit(x[::2], member[::2]).predict_proba(x[1::2])[:, 1]
    sides = np.sort(scores[member[1::2]]), np.sort(scores[~member[1::2]])
    auc, spread = roc.auc(*sides), roc.auc_spread_by_chance(*sides)
    return Blind(auc, (auc - 0.5) / spread if spread else 0.0)
