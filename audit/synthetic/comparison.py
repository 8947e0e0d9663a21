"""Real, held-out and synthetic rows on one scale, checked for what would distort the figures."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from dpaudit.attacks.synthetic.coding import MOST_CELLS, Coded, Coding, occurrences, row_keys
from dpaudit.attacks.synthetic.columns import UNKNOWN
from dpaudit.audit.errors import InputError
from dpaudit.audit.synthetic.frames import checked_holdout, listing

_SHIFT_LEVEL = 1e-4
_SUSPECT_OVERLAP, _GROSS_OVERLAP = 0.05, 0.5


@dataclass(frozen=True)
class Comparison:
    """The three tables, in the columns that they share and with their rows in random order."""

    coding: Coding
    real: Coded
    holdout: Coded
    synthetic: Coded
    warnings: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [str(column.name) for column in self.coding.columns]


def compare(
    real: pd.DataFrame, holdout: pd.DataFrame, synthetic: pd.DataFrame, rng: np.random.Generator
) -> Comparison:
    """Code the tables. Raises `InputError` where they cannot be compared."""
    names = [name for name in real.columns if name in synthetic.columns]
    if not names:
        raise InputError(
            f"The synthetic table has none of the real table's columns, {listing(real)}. "
            "Give its columns the same names."
        )
    holdout = checked_holdout(holdout, names)
    coding = Coding.fit(pd.concat([real[names], holdout[names]], ignore_index=True))
    coded = [coding(table) for table in (real, holdout, synthetic)]
    warnings = (
        *_other_columns(real, synthetic),
        *_unreadable(coding, synthetic, coded[2]),
        *_overlap(coded[0], coded[1]),
        *_shift(coding, coded[0], coded[1]),
    )
    members, controls, released = (table.sample(len(table), rng) for table in coded)
    return Comparison(coding, members, controls, released, warnings)


def _other_columns(real: pd.DataFrame, synthetic: pd.DataFrame) -> Iterator[str]:
    if absent := [name for name in real.columns if name not in synthetic.columns]:
        yield f"The synthetic table lacks {listing(absent)}, which the figures leave out."
    # Such names are not shown, since one-hot columns are named after real values.
    if extra := sum(name not in real.columns for name in synthetic.columns):
        yield (
            f"The figures leave out the synthetic columns that the real table lacks ({extra:,}). "
            "Those may leak too."
        )


def _unreadable(coding: Coding, table: pd.DataFrame, coded: Coded) -> Iterator[str]:
    for column, values in zip(coding.columns, coded.values, strict=True):
        given = table[column.name].notna().to_numpy()
        lost = np.isnan(values) if column.ordered else values == UNKNOWN
        is_key = not column.ordered and len(set(column.codes.values())) > MOST_CELLS
        if not is_key and given.any() and lost[given].mean() > 0.5:
            yield (
                f"Most synthetic values of {column.name!r} are not written like the real ones, so "
                "the figures understate what that column reveals. Decode it first."
            )


def _overlap(real: Coded, holdout: Coded) -> Iterator[str]:
    """Members among the controls make any leak look small."""
    keys = row_keys(real.values)
    shared = np.mean(occurrences(row_keys(holdout.values), keys) > 0)
    excess = shared - np.mean(occurrences(keys, keys) > 1)
    if excess < 2.5 / np.sqrt(min(len(real), len(holdout))) and excess < 0.99:
        return
    message = (
        f"{shared:.0%} of the held-out rows are in the real table too, which hides leaks. "
        "Hold out only rows that the generator never saw."
    )
    if excess > _GROSS_OVERLAP:
        raise InputError(message)
    if excess > _SUSPECT_OVERLAP:
        yield message


def _shift(coding: Coding, real: Coded, holdout: Coded) -> Iterator[str]:
    shifted = []
    for column, *sides in zip(coding.columns, real.cells, holdout.cells, strict=True):
        counts = np.array([np.bincount(cells, minlength=MOST_CELLS) for cells in sides])
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        kept = expected.min(axis=0) >= 5
        statistic = ((counts - expected)[:, kept] ** 2 / expected[:, kept]).sum()
        if kept.any() and chdtrc(kept.sum(), statistic) < _SHIFT_LEVEL / len(coding.columns):
            shifted.append(column.name)
    if shifted:
        yield (
            f"The held-out rows differ from the real ones in {listing(shifted)}. An attack can "
            "exploit that with no leak at all. Split one table at random."
        )
