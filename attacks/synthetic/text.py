"""Membership scores from the content of free text, wherever in a synthetic table it turns up.

As in `membership`, members and controls are mixed. Wording that many of them share counts for
little, and counts alike for both.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from dpaudit.attacks.synthetic.columns import Floats, factorized
from dpaudit.attacks.synthetic.fragments import Fragments, fragments

WORDING = "the wording of {} in one synthetic text"
_ANY_ORDER = "the words of {}, in any order, in one synthetic text"
_RARE_WORDS = "rare words of {} anywhere in the synthetic table"

# Texts meet through their rarest fragments first, until this much work is done. That keeps time
# linear, and a few thousand texts are still compared in full.
_LEAST_MEETINGS, _MEETINGS_PER_FRAGMENT = 30_000_000, 10
_MEETINGS_AT_ONCE = 2_000_000
# A part of the usual text's weight. Without it, chance would put the shortest texts on top.
_SHORTNESS = 0.25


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
