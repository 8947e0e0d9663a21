"""The kinds of leak in a generator, each with its cause, its message and its remedy."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import StrEnum

from dpaudit.audit.core.report import Cause
from dpaudit.audit.synthetic.frames import listing


class Leak(StrEnum):
    """A finding's `witness["leak"]`. The gravest come first."""

    COPIED_ROWS = "copied-rows"
    COPIED_TEXT = "copied-text"
    CATEGORIES = "categories-from-data"
    RANGE = "range-from-data"
    CELLS = "cells-from-data"
    COLUMNS = "columns-from-data"
    FIXED_SEED = "fixed-seed"
    STALE_NOISE = "stale-noise"
    UNNOISED_COLUMN = "unnoised-column"
    HEAVY_RECORD = "votes"
    STRUCTURE = "structure"
    CORRELATION = "correlation"
    UNBOUNDED = "unbounded"
    MISSING_VALUES = "missing-values"
    BUDGET = "budget-per-column"
    TOO_LITTLE_NOISE = "too-little-noise"
    REFUSAL = "refusal"
    FAILURE = "failure"
    SIZE = "size"
    FILTERED_SIZE = "filtered-size"
    UNEXPLAINED = "unexplained"


_FRESH = "Draw fresh noise at each fit, from a generator that the operating system seeds."
_WORDS = {
    Leak.COPIED_ROWS: (
        Cause.UNPROTECTED_STATE,
        "Real rows are copied: the target comes out whole or lightly changed, only if it went in.",
        "Make every synthetic row from noisy statistics. Never resample or jitter real rows.",
    ),
    Leak.COPIED_TEXT: (
        Cause.UNPROTECTED_STATE,
        "Real text is passed on: the target's words in {} come out, if it went in.",
        "Write text from noisy statistics over a public vocabulary. Editing real text, or taking "
        "the vocabulary from it, protects nothing.",
    ),
    Leak.CATEGORIES: (
        Cause.DOMAIN,
        "The categories of {} are read from the data: one appears only if records have it.",
        "List the categories in advance and add noise to every count, the empty ones too. Or keep "
        "only those whose noisy count passes a threshold set by δ.",
    ),
    Leak.RANGE: (
        Cause.DOMAIN,
        "The range or the bins of {} are read from the data: one record moves them.",
        "Fix the range and the bins in advance and clip to them, or spend budget on finding them.",
    ),
    Leak.CELLS: (
        Cause.DOMAIN,
        "A combination of values in {} appears only if records have it, so the domain is read from "
        "the data: only cells that are not empty get noise.",
        "Add noise to every cell of a public domain, or keep only the cells whose noisy count "
        "passes a threshold set by δ.",
    ),
    Leak.COLUMNS: (
        Cause.DOMAIN,
        "The synthetic table's columns depend on one record, so the domain is read from the data.",
        "Fix the columns and their encoding in advance.",
    ),
    Leak.FIXED_SEED: (
        Cause.RANDOMNESS,
        "Every fit on one table gives the same output, so the generator has a fixed seed or no "
        "randomness. Noise that can be predicted hides nothing.",
        f"Remove the fixed seed. {_FRESH}",
    ),
    Leak.STALE_NOISE: (
        Cause.RANDOMNESS,
        "The shares in {} are distorted, but vary between fits by sampling alone, so the noise has "
        "a fixed seed or is not random.",
        _FRESH,
    ),
    Leak.UNNOISED_COLUMN: (
        Cause.NOISE,
        "The shares in {} follow the real ones as closely as sampling allows: they get no noise.",
        "Give every column a part of the budget, and sample it from noisy counts.",
    ),
    Leak.HEAVY_RECORD: (
        Cause.SENSITIVITY,
        "One record moves the shares in {} as far as many would, so it counts more than once, as "
        "when teachers share rows or rare records are weighted up.",
        "Let each record enter each count or vote once, or scale the noise to its weight.",
    ),
    Leak.STRUCTURE: (
        Cause.NOISE,
        "One record among hundreds changes the relation between {}, so the structure of the model "
        "is chosen without noise.",
        "Choose the structure with the exponential mechanism and count its cost, or fix it first.",
    ),
    Leak.CORRELATION: (
        Cause.NOISE,
        "The relation between {} gives the target away, though no column does alone, so that "
        "correlation gets too little noise or none.",
        "Add noise to every correlation or joint count, and count it in the budget.",
    ),
    Leak.UNBOUNDED: (
        Cause.SENSITIVITY,
        "One outlier moves the numbers in {} far more than they vary between fits.",
        "Clip each value to a public range before it enters any statistic, and scale the noise to "
        "that range.",
    ),
    Leak.MISSING_VALUES: (
        Cause.MISSING_VALUES,
        "Whether one record has missing values shows in the output.",
        "Treat missing as one more public category, with a noisy count.",
    ),
    Leak.BUDGET: (
        Cause.COMPOSITION,
        "No column alone was seen to beat the claim, but {} do together, so their costs add up to "
        "more than is claimed.",
        "Split the budget among the columns, or claim the total.",
    ),
    Leak.TOO_LITTLE_NOISE: (
        Cause.NOISE,
        "There is too little noise in {}.",
        "Check the noise against the sensitivity and each column's part of the budget. Replacing a "
        "record moves two counts, so it needs twice the Laplace noise of adding one.",
    ),
    Leak.REFUSAL: (
        Cause.DOMAIN,
        "The generator fails if one record holds an unexpected value, and that reveals the record.",
        "Ignore, clip or bucket unknown values. If the claim covers only certain values, declare "
        "them with --domain, and the audit stays inside them.",
    ),
    Leak.FAILURE: (
        Cause.DOMAIN,
        "The generator fails on one table and not on its neighbour. Whether it answers is an "
        "output too.",
        "Return a synthetic table for every input, however small or uniform.",
    ),
    Leak.SIZE: (
        Cause.NOISE,
        "The number of synthetic rows gives away the number of real ones.",
        "If the size of the table is public, --neighbours replace may be what you mean. Otherwise "
        "fix the size, or add noise to it.",
    ),
    Leak.FILTERED_SIZE: (
        Cause.NOISE,
        "The number of synthetic rows depends on what one record holds.",
        "Return a fixed or a noisy number of rows, whatever was dropped or merged.",
    ),
    Leak.UNEXPLAINED: (
        Cause.UNEXPLAINED,
        "An attack on the synthetic tables did better than the claim allows.",
        "Check that every statistic of the real table gets noise, and that their costs add up.",
    ),
}


@dataclass(frozen=True)
class LeakDiagnosis:
    """A kind of leak, and the places of the columns that show it."""

    leak: Leak
    columns: tuple[int, ...] = ()

    @classmethod
    def among(cls, leak: Leak, columns: Iterable[int]) -> "LeakDiagnosis":
        return cls(leak, tuple(sorted(set(columns))))

    def witness(self, names: tuple[Hashable, ...]) -> dict[str, object]:
        return {"leak": self.leak, "columns": [str(names[at]) for at in self.columns]}

    def explain(self, names: tuple[Hashable, ...]) -> tuple[Cause, str, str]:
        """The cause, the message and the remedy."""
        cause, message, remedy = _WORDS[self.leak]
        return cause, message.format(listing([names[at] for at in self.columns] or names)), remedy
