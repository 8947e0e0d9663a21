"""Priors from background knowledge: from statements, and from a table of other people."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from dpaudit.attacks.queries.reconstruction.system import (
    Flags,
    Floats,
    Indices,
    Release,
    membership,
)

if TYPE_CHECKING:
    import pandas as pd

_BINS = 8
_LEAST_FREQUENCY = 5
_MOST_ROUNDS = 300
# Published figures are rounded, so these differences are no contradiction.
_SHARE_SLACK, _RATIO_SLACK = 0.006, 0.02
# A rate that is known to be a multiple of another is not zero.
_LEAST_RATE = 1e-3


@dataclass(frozen=True, eq=False)
class Statement:
    """Something known about some rows. `label` names it in messages."""

    label: str
    rows: Indices


@dataclass(frozen=True, eq=False)
class Rule(Statement):
    """These rows can hold only the `allowed` values."""

    allowed: Flags


@dataclass(frozen=True, eq=False)
class KnownRows(Rule):
    """A rule about individuals, which says nothing of the population."""


@dataclass(frozen=True, eq=False)
class Share(Statement):
    """About this share of the rows hold `value`."""

    value: int
    share: float


@dataclass(frozen=True, eq=False)
class Total(Share):
    """Exactly this share of the rows hold `value`."""


@dataclass(frozen=True, eq=False)
class Ratio(Statement):
    """`value` is `times` as common in these rows as in all the others."""

    value: int
    times: float


def fit_prior(statements: Sequence[Statement], base: Floats) -> Floats:
    """`base` (rows by values), tilted by proportional fitting until the statements hold."""
    prior = _normalised(base * allowed_values(_of_population(statements), base.shape))
    for _ in range(_MOST_ROUNDS):
        before = prior.copy()
        for statement in statements:
            for rows, value, share in _targets(statement, prior):
                _tilt(prior, rows, value, share)
        if np.abs(prior - before).max() < 1e-6:
            break
    return _normalised(np.maximum(prior, 1e-12) * allowed_values(statements, base.shape))


def allowed_values(statements: Sequence[Statement], shape: tuple[int, ...]) -> Flags:
    """The values that the rules leave to each row."""
    allowed = np.ones(shape, dtype=bool)
    for statement in statements:
        if isinstance(statement, Rule):
            allowed[statement.rows] &= statement.allowed
    return allowed


def with_totals(release: Release, statements: Sequence[Statement]) -> Release:
    """The release and the known totals, as exact answers. Sums of many values cannot hold them."""
    totals = [statement for statement in statements if isinstance(statement, Total)]
    values = len(release.features)
    if not totals or (release.width == 1 and values > 2):
        return release
    exact = Release.of_counts(
        membership([total.rows for total in totals], release.rows),
        np.eye(values, dtype=bool)[[total.value for total in totals]],
        [round(total.share * len(total.rows)) for total in totals],
        0.0,
    )
    return release.joined(exact)


def consistent(statements: Sequence[Statement], shape: tuple[int, ...]) -> bool:
    """Whether some table could satisfy all the statements."""
    if not allowed_values(statements, shape).any(axis=1).all():
        return False
    exact = [statement for statement in statements if isinstance(statement, Rule | Total)]
    return _feasible(_of_population(statements), shape) and _feasible(exact, shape)


def smallest_conflict(
    statements: Sequence[Statement], holds: Callable[[Sequence[Statement]], bool]
) -> list[Statement]:
    """Statements that fail `holds` together, and of which none can be spared."""
    kept, chunk = list(statements), len(statements)
    while chunk:
        start = 0
        while start < len(kept):
            rest = kept[:start] + kept[start + chunk :]
            if holds(rest):
                start += chunk
            else:
                kept = rest
        chunk //= 2
    return kept


def _of_population(statements: Sequence[Statement]) -> list[Statement]:
    return [statement for statement in statements if not isinstance(statement, KnownRows)]


def _normalised(weights: Floats) -> Floats:
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _targets(statement: Statement, prior: Floats) -> Iterator[tuple[Indices, int, float]]:
    """Groups of rows, with the share that a value should have in each."""
    if isinstance(statement, Share):
        yield statement.rows, statement.value, statement.share
    elif isinstance(statement, Ratio):
        inside = len(statement.rows) / len(prior)
        rate = prior[:, statement.value].mean() / (inside * statement.times + 1 - inside)
        rate = min(rate, 0.999 / max(statement.times, 1.0))
        yield statement.rows, statement.value, rate * statement.times
        yield np.delete(np.arange(len(prior)), statement.rows), statement.value, rate


def _tilt(prior: Floats, rows: Indices, value: int, share: float) -> None:
    wanted, present = np.clip([share, prior[rows, value].mean()], 1e-6, 1 - 1e-6)
    prior[rows, value] *= wanted * (1 - present) / (present * (1 - wanted))
    prior[rows] = _normalised(prior[rows])


def _feasible(statements: Sequence[Statement], shape: tuple[int, ...]) -> bool:
    """Shares and ratios are linear in the rows' probabilities, so a linear program decides."""
    linear = [statement for statement in statements if isinstance(statement, Share | Ratio)]
    if not linear:
        return True
    allowed = allowed_values(statements, shape)
    inside = membership([statement.rows for statement in linear], shape[0]).toarray()
    _, first, sizes = np.unique(
        np.column_stack([inside.T, allowed]), axis=0, return_index=True, return_counts=True
    )
    weights, limits = [], []
    for statement, marks in zip(linear, inside[:, first], strict=True):
        for weight, limit in _inequalities(statement, marks * sizes, (1 - marks) * sizes):
            weights.append(np.outer(weight, np.arange(shape[1]) == statement.value).ravel())
            limits.append(limit)
    solution = linprog(
        np.zeros(len(first) * shape[1]),
        A_ub=sparse.csr_array(weights),
        b_ub=limits,
        A_eq=sparse.kron(sparse.eye_array(len(first)), np.ones((1, shape[1]))),
        b_eq=np.ones(len(first)),
        bounds=np.column_stack([np.zeros(allowed[first].size), allowed[first].ravel()]),
    )
    return bool(solution.status != 2)


def _inequalities(
    statement: Share | Ratio, inside: Floats, outside: Floats
) -> Iterator[tuple[Floats, float]]:
    """Weights of the cells' probabilities, and the most that their sum may be."""
    rate = inside / inside.sum()
    if isinstance(statement, Share):
        slack = 1e-9 if isinstance(statement, Total) else _SHARE_SLACK
        yield rate, statement.share + slack
        yield -rate, slack - statement.share
        return
    other = outside / outside.sum()
    yield rate - statement.times * (1 + _RATIO_SLACK) * other, 0.0
    yield statement.times * (1 - _RATIO_SLACK) * other - rate, 0.0
    yield -other, -_LEAST_RATE / max(statement.times, 1.0)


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
