"""The reconstructing attacker: the table as they see it, their knowledge, and their inference."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.attacks.queries.reconstruction import (
    STAGES,
    ImpossibleAnswerError,
    Release,
    propagate,
    reconstruct,
)
from dpaudit.attacks.queries.reconstruction.knowledge import (
    Statement,
    allowed_values,
    fit_prior,
    smallest_conflict,
    with_totals,
)
from dpaudit.attacks.queries.reconstruction.release import Floats, membership
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.queries.column import Column, read_column
from dpaudit.audit.queries.conditions import Matcher, Values
from dpaudit.audit.queries.knowledge import Source, auxiliary_prior, listed, read_knowledge
from dpaudit.audit.queries.published import published_labels

_MOST_VALUES = 50


@dataclass(frozen=True, eq=False)
class Attacker:
    """`column` is the truth, where the table has it. Only scoring and a live service use it."""

    public: Matcher
    labels: list[Any]
    column: Column | None
    statements: list[Statement]
    prior: Floats
    stages: tuple[str, ...]
    notes: list[str]
    warnings: list[str]

    def without_release(self) -> Floats:
        """The baseline's belief."""
        none = np.empty((0, len(self.labels)), dtype=bool)
        return self.infer(Release.of_counts(membership([], len(self.prior)), none, [], 0.0))

    def infer(self, release: Release, stages: Collection[str] | None = None) -> Floats:
        """Raises `ImpossibleAnswerError` where the release fails even without any knowledge."""
        try:
            known = with_totals(release, self.statements)
            return reconstruct(known, self.prior, self.stages if stages is None else stages)
        except ImpossibleAnswerError:
            propagate(release, np.ones(self.prior.shape, dtype=bool))
            conflict = smallest_conflict(self.statements, lambda some: self._fits(release, some))
            raise InputError(
                f"The background knowledge contradicts the release. No table gives these answers "
                f"and satisfies {listed(conflict)}. Correct or remove that."
            ) from None

    def _fits(self, release: Release, statements: Sequence[Statement]) -> bool:
        try:
            propagate(
                with_totals(release, statements), allowed_values(statements, self.prior.shape)
            )
        except ImpossibleAnswerError:
            return False
        return True


def prepare_attacker(
    data: pd.DataFrame,
    secret: str,
    *,
    counts: pd.DataFrame | None,
    knowledge: Source | None,
    auxiliary: pd.DataFrame | None,
    stages: Collection[str],
) -> Attacker:
    """Checks all that the user gave. With published `counts`, the data may lack the secret."""
    if not isinstance(data, pd.DataFrame) or not isinstance(auxiliary, pd.DataFrame | None):
        raise InputError("The data and any auxiliary table must be pandas DataFrames.")
    stages = (stages,) if isinstance(stages, str) else tuple(stages)
    if not stages or not set(stages) <= set(STAGES):
        raise InputError(f"The stages are {', '.join(STAGES)}, but {list(stages)} was given.")
    name = Matcher(data).name(secret)
    public = Matcher(data if name is None else data.drop(columns=name))
    if name is not None:
        column = read_column(data[name], f"The column {name!r}")
        labels = column.labels
    elif counts is not None:
        column, labels = None, published_labels(counts, secret, public)
    else:
        raise InputError(
            f"The data has no column {secret!r}. Its columns are: {', '.join(map(str, data))}."
        )
    if len(labels) > _MOST_VALUES:
        raise InputError(
            f"{secret!r} has {len(labels):,} distinct values, and reconstruction takes at most "
            f"{_MOST_VALUES}. Group them, or use `dpaudit averaging` for a number."
        )
    values = Values(labels)
    known = read_knowledge(knowledge, public, values)
    notes, counted = [], np.ones(len(labels))
    if auxiliary is not None:
        base, warnings = auxiliary_prior(auxiliary, secret, public, values)
        known.warnings.extend(warnings)
    else:
        if column is not None:
            # Otherwise learning how common each value is would pass for recovering secrets.
            counted += np.bincount(column.codes, minlength=len(labels))
            notes = [
                "With or without the release, the attacker starts from how common each value is."
            ]
        base = np.tile(counted / counted.sum(), (len(data), 1))
    prior = fit_prior(known.statements, base)
    if (
        column is not None
        and (wrong := np.flatnonzero(prior[np.arange(len(data)), column.codes] == 0)).size
    ):
        # In a report, this would confirm a guess at the secrets.
        print_private(f"The knowledge is wrong about {wrong.size:,} rows of the data.")
    return Attacker(public, labels, column, known.statements, prior, stages, notes, known.warnings)
