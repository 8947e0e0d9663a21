"""A table of published counts, read as answers about the secret and held against the claim."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from dpaudit import theory
from dpaudit.attacks.queries.reconstruction import Release
from dpaudit.attacks.queries.reconstruction.system import Flags, Floats, Indices, membership
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.queries.reconstruction.conditions import Matcher, SecretValues, plain

_COUNT, _SCALE, _DEVIATION = "count", "noise_scale", "noise_sd"
_LAYOUT = (
    "Give public columns, the secret column and `count`; or public columns and one column of "
    "counts for each value of the secret."
)
# People round the noise that they state, and composing rounds up.
_TOLERANCE = 1.01
_FPRS = np.geomspace(1e-9, 0.5, 200)
# The chance that counts with the stated noise are doubted.
_LEVEL = 1e-6


@dataclass(frozen=True)
class Published:
    """`members` (counts by rows) and `counted` (counts by values) say what each count covers."""

    members: Any
    counted: Flags
    answers: Floats
    noise_sd: Floats
    gaussian: bool
    places: list[str]
    """Where each answer stands, for messages."""
    warnings: list[str]

    @property
    def release(self) -> Release:
        return Release.of_counts(
            self.members, self.counted, self.answers, self.noise_sd, gaussian=self.gaussian
        )


def published_labels(counts: pd.DataFrame, secret: str, public: Matcher) -> list[Any]:
    """The secret's values as the counts name them, where the data has no such column."""
    own = Matcher(counts)
    if (name := own.name(secret)) is not None:
        named = counts[name].dropna().unique().tolist()
        labels = [label for label in named if plain(label) not in ("*", "all", "any", "total")]
    else:
        others = (_COUNT, _SCALE, _DEVIATION, "total")
        labels = [c for c in counts.columns if public.name(c) is None and plain(c) not in others]
    if len(labels) < 2:
        raise InputError(
            f"The data has no column {secret!r}, and the counts name fewer than two of its values. "
            "Check --secret, or add the column to the data."
        )
    return sorted(labels, key=plain)


def read_published(
    counts: pd.DataFrame,
    secret: str,
    public: Matcher,
    values: SecretValues,
    noise: tuple[float | None, float | None],
) -> Published:
    """`noise` is the Laplace scale and the Gaussian deviation, for a table that gives neither."""
    own = Matcher(counts)
    deviations, gaussian = _noise(counts, own, *noise)
    cells = _count_columns(counts, own, secret, public, values)
    groups = [name for name in counts.columns if public.name(name) is not None]
    rows, counted, answers, spread, places, unread, empty = [], [], [], [], [], 0, 0
    for number, line in enumerate(counts.to_dict("records")):
        place = f"row {number} of the counts (counted from 0)"
        members = np.flatnonzero(public.rows({name: line[name] for name in groups}, place))
        for name in cells:
            condition = line.get(own.name(secret)) if name == own.name(_COUNT) else name
            marks = values.matching(condition, place)
            if not math.isfinite(answer := float(pd.to_numeric(line[name], errors="coerce"))):
                unread += 1
            elif not (members.size and marks.any()):
                empty += 1
            elif not marks.all():
                rows.append(members)
                counted.append(marks)
                answers.append(answer)
                spread.append(deviations[number])
                places.append(place)
    if not rows:
        raise InputError(f"No count concerns the secret of any row of the data. {_LAYOUT}")
    if not all(0 <= deviation < math.inf for deviation in spread):
        raise InputError("The noise of each count must be a number of at least 0.")
    members = membership(rows, len(public.frame))
    warnings = [
        f"Counts that {flaw} were left out."
        for flaw, count in (("are blank or no number", unread), ("match no row or value", empty))
        if count
    ]
    return Published(
        members, np.array(counted), np.array(answers), np.array(spread), gaussian, places, warnings
    )


def _count_columns(
    counts: pd.DataFrame, own: Matcher, secret: str, public: Matcher, values: SecretValues
) -> list[Any]:
    reserved = {own.name(name) for name in (secret, _SCALE, _DEVIATION)}
    others = [c for c in counts.columns if c not in reserved and public.name(c) is None]
    if own.name(_COUNT) is not None:
        strange = [name for name in others if name != own.name(_COUNT)]
    else:
        strange = [name for name in others if not _names_values(values, name)]
    if strange:
        raise InputError(
            f"The published table has a column {strange[0]!r} that the data lacks. Add it to the "
            f"data if it says who is counted, and otherwise remove it. {_LAYOUT}"
        )
    if not others:
        raise InputError(f"The published table has no counts. {_LAYOUT}")
    return others


def _names_values(values: SecretValues, name: Any) -> bool:
    try:
        return bool(values.matching(name, "").any())
    except InputError:
        return False


def _noise(
    counts: pd.DataFrame, own: Matcher, scale: float | None, deviation: float | None
) -> tuple[np.ndarray, bool]:
    given = {
        kind: flag if (name := own.name(kind)) is None else counts[name]
        for kind, flag in ((_SCALE, scale), (_DEVIATION, deviation))
    }
    if sum(value is not None for value in given.values()) != 1:
        raise InputError(
            "Say once what noise the counts carry: --noise-scale for Laplace noise (0 if they are "
            f"exact) or --noise-sd for Gaussian noise, or a column {_SCALE} or {_DEVIATION}."
        )
    gaussian = given[_DEVIATION] is not None
    amounts = pd.to_numeric(given[_DEVIATION if gaussian else _SCALE], errors="coerce")
    spread = np.broadcast_to(np.asarray(amounts, dtype=np.float64), len(counts))
    return spread * (1.0 if gaussian else math.sqrt(2)), gaussian


def doubt_about_noise(published: Published, claim: Claim, truth: Indices | None) -> str | None:
    """Why the claim cannot stand. Counts may share their noise, so none of it is a refutation."""
    settle = "Check the noise that you stated, or audit the code behind the counts."
    # The claim may be meant for adding a person, which moves fewer counts than replacing one.
    adding = _worst_curve(published, published.counted.T)
    if _exceeds(adding, claim) and exceeds_for_replacing(published, claim):
        return f"With independent noise of the stated size, the counts exceed the claim. {settle}"
    if truth is not None and _too_accurate(published, truth):
        return f"The counts lie much closer to the true ones than the stated noise allows. {settle}"
    return None


def exceeds_for_replacing(published: Published, claim: Claim) -> bool:
    """Whether the counts that a replaced value moves have too little noise between them."""
    moved = (one != other for one, other in combinations(published.counted.T, 2))
    return _exceeds(_worst_curve(published, moved), claim)


def _worst_curve(published: Published, changes: Iterable[Flags]) -> theory.Curve | None:
    """For the worst row, where each change moves some of its counts. None if one is exact."""
    exact, noise = published.noise_sd == 0, published.noise_sd
    weights = np.where(exact, 1, noise) ** (-2.0 if published.gaussian else -1.0)
    worst, deviations = 0.0, noise[:0]
    for moved in changes:
        if (moved & exact).any():
            return None
        losses = published.members.T @ (moved * weights)
        if losses[row := int(losses.argmax())] > worst:
            holds_row = published.members[:, [row]].toarray().ravel() > 0
            worst, deviations = float(losses[row]), noise[moved & holds_row]
    if published.gaussian:
        return theory.gdp(math.sqrt(worst) / _TOLERANCE)
    epsilons = Counter((math.sqrt(2) / deviations / _TOLERANCE).tolist())
    return theory.compose((theory.laplace(epsilon), n) for epsilon, n in epsilons.items())


def _exceeds(curve: theory.Curve | None, claim: Claim) -> bool:
    if curve is None:
        return True
    if claim.epsilon is not None:
        return curve.epsilon(claim.delta) > claim.epsilon
    return bool((curve.tpr(_FPRS) > claim.curve.tpr(_FPRS)).any())


def _too_accurate(published: Published, truth: Indices) -> bool:
    holders = published.members @ np.eye(published.counted.shape[1])[truth]
    true = (holders * published.counted).sum(axis=1)
    # Clamping and suppression make many a true 0 exact.
    kept = (true > 0) & (published.noise_sd > 0)
    if not kept.any():
        return False
    noise = published.noise_sd[kept]
    reach = np.maximum(noise / 5, 0.5)  # At least what rounding makes exact.
    if published.gaussian:
        chances = special.erf(reach / noise / math.sqrt(2))
    else:
        chances = -np.expm1(-reach / noise * math.sqrt(2))
    close = int((np.abs(published.answers - true)[kept] < reach).sum())
    # The root leaves room for post-processing, which can halve the error.
    return bool(stats.binom.sf(close - 1, len(noise), math.sqrt(chances.mean())) < _LEVEL)
