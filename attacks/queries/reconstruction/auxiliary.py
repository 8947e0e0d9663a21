"""Learns how the secret goes with the public columns, from a table of other people."""

import warnings
from typing import TYPE_CHECKING

import numpy as np

from dpaudit.attacks.queries.reconstruction.release import Floats, Indices

if TYPE_CHECKING:
    import pandas as pd

_BINS = 8
_LEAST_FREQUENCY = 5


def learn_prior(
    auxiliary: "pd.DataFrame", secrets: Indices, values: int, public: "pd.DataFrame"
) -> Floats:
    """Each public row's probability of each value, by logistic regression on binned columns."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import OneHotEncoder

    shares = (np.bincount(secrets, minlength=values) + 1) / (len(secrets) + values)
    if public.columns.empty or len(set(secrets.tolist())) < 2:
        return np.tile(shares, (len(public), 1))
    known, unknown = (
        np.column_stack([_binned(table[name], auxiliary[name]) for name in public.columns])
        for table in (auxiliary, public)
    )
    encoder = OneHotEncoder(min_frequency=_LEAST_FREQUENCY, handle_unknown="infrequent_if_exist")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = LogisticRegression(C=0.5, max_iter=300).fit(encoder.fit_transform(known), secrets)
    prior = np.zeros((len(public), values))
    prior[:, model.classes_] = model.predict_proba(encoder.transform(unknown))
    # A value that the auxiliary table lacks is rare, and not impossible.
    return np.asarray((len(secrets) * prior + shares) / (len(secrets) + 1))


def _binned(column: "pd.Series", reference: "pd.Series") -> np.ndarray:
    if column.dtype.kind not in "biuf" or reference.dtype.kind not in "biuf":
        return np.asarray(column.to_numpy(object), dtype=str)
    numbers, known = column.to_numpy(float), reference.dropna().to_numpy(float)
    edges = np.unique(known)
    if len(edges) > 2 * _BINS:
        edges = np.unique(np.quantile(known, np.linspace(0, 1, _BINS + 1)[1:-1]))
    return np.where(np.isnan(numbers), -1, np.searchsorted(edges, numbers)).astype(str)
