"""Many canaries in each fit for columns of free text, as a language model gets them.

A generator of text is often too slow for one target a fit. A few fits search, and only canaries
that stand out in them are judged, so this never clears a claim.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpaudit.attacks.synthetic.text import words
from dpaudit.attacks.texts import (
    FEWEST_WORDS,
    NEW_WORD_LENGTH,
    Floats,
    Mask,
    Words,
    by_coin,
    dealt,
    included,
    new_words,
    repeated,
    scores_in_turn,
    scores_of_few,
)
from dpaudit.audit.core.evidence import PooledScores
from dpaudit.audit.core.judge import Ruling
from dpaudit.audit.core.report import Cause
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.confirm import confirm
from dpaudit.audit.engine.drawing import Subject, hushed, outcome
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.synthetic.domain import MadeUp, Values
from dpaudit.audit.synthetic.frames import as_table
from dpaudit.audit.synthetic.leaks import Leak, LeakDiagnosis
from dpaudit.audit.synthetic.synthesizer import Synthesizer
from dpaudit.theory.thresholds import roc_bounds

_CANARIES, _FEW_CANARIES = 256, 8
# Where a small vocabulary allows few canaries, more fits make up the search's coins.
_SEARCH_FITS, _FIRST_COINS, _SEARCH_COINS = 4, 64, 512
# The most fits that are judged, for each that searched.
_JUDGED_FITS = 16
# In words. The claim covers any text, and this outweighs the noise on a count down to ε = 0.1.
_KNOWN_WORDS_LENGTH = 240
# Of the runs and of the share. The other games keep the rest, in case these canaries prove nothing.
_PART = 0.5
# How often chance may lift the search's ROC above the claim's curve.
_PROMISING = 0.1
# Free text has a few words, and most texts differ. A category may have a long name.
_WORDS_OF_TEXT, _DISTINCT = 3, 0.5
_STREAM = 0x7E87
_OF_KNOWN_WORDS = (
    Cause.UNEXPLAINED,
    "One record that repeats a few words makes them commoner in the synthetic text than the claim "
    "allows.",
    "Count a bounded number of words from each record, and scale the noise to that bound.",
)


@dataclass(frozen=True)
class WordGame:
    """Rows whose texts repeat words of their own, each under a fair coin, and `base` real rows."""

    own_words: list[Words]
    are_new: bool
    columns: tuple[int, ...]
    base: int
    replaces: bool

    def __str__(self) -> str:
        return f"{self.coins:,} canaries of {'new' if self.are_new else 'rare'} words"

    @property
    def coins(self) -> int:
        return len(self.own_words) // (1 + self.replaces)

    def table(self, values: Values, coins: Mask, rng: np.random.Generator) -> pd.DataFrame:
        chosen = np.flatnonzero(included(coins, self.replaces))
        rows = np.concatenate([chosen, len(self.own_words) + np.arange(self.base)]) % values.rows
        table = values.table(np.repeat(rows[:, None], len(values.names), axis=1))
        length = NEW_WORD_LENGTH if self.are_new else _KNOWN_WORDS_LENGTH
        texts = [repeated(self.own_words[at], length) for at in chosen]
        for at in self.columns:
            table.iloc[: len(chosen), at] = texts
        # Shuffled, so that no position gives a coin away.
        return table.iloc[rng.permutation(len(table))].reset_index(drop=True)

    def read(self, synthetic: pd.DataFrame) -> Floats:
        """How often each canary's words come out, in any column. It gets no coin."""
        counts = _word_counts(synthetic)
        seen = np.log1p([[sum(counts[word] for word in own) for own in self.own_words]])
        return by_coin(seen, self.replaces)


class WordFit(NamedTuple):
    """What one fit shows. If it failed, the values are NaN."""

    values: Floats
    copies_rows: bool = False


def attack_texts(
    sampler: Sampler, budget: Budget, table: pd.DataFrame, synthetic: pd.DataFrame, fewest: int
) -> bool:
    """Whether canaries in the table's free text refute the claim. If so, the judge has the finding.

    Args:
        synthetic: What the generator made of `table`, which shows the words that it can write.
        fewest: The rows that the generator needs.
    """
    values, claim = sampler.pilot.subject.data, budget.judge.claim
    assert claim is not None
    columns = tuple(at for at in range(table.shape[1]) if _is_free_text(values, table, at))
    if not columns:
        return False
    rng = np.random.default_rng([budget.judge.seed, _STREAM])
    real = _word_counts(table.iloc[:, list(columns)])
    written = _word_counts(synthetic.filter([values.names[at] for at in columns]))
    known = sorted(written, key=lambda word: (real[word], word))
    hands = [new_words(_CANARIES, rng)]
    if count := min(len(known) // FEWEST_WORDS // 2 * 2, _CANARIES):
        # Fewer, so that the report does not tell how many words came out.
        count = 1 << count.bit_length() - 1
        hands.append(dealt(known[: count * FEWEST_WORDS], count, rng))
    with suppress(Stopped):
        for number, own in enumerate(hands):
            game = WordGame(own, not number, columns, fewest, claim.neighbours == "replace")
            if _WordFits(game, sampler, synthetic, rng, number).refute(budget.part(_PART, _PART)):
                return True
    return False


class _WordFits:
    """The fits of one game. Each serves the later ones as a reference."""

    def __init__(
        self,
        game: WordGame,
        sampler: Sampler,
        synthetic: pd.DataFrame,
        rng: np.random.Generator,
        number: int,
    ) -> None:
        self._game, self._sampler, self._rng, self._number = game, sampler, rng, number
        self._reference = game.read(synthetic)
        self._coins, self._fits = np.empty((0, game.coins), dtype=bool), list[WordFit]()

    def refute(self, budget: Budget) -> bool:
        judge = budget.judge
        assert judge.claim is not None
        if not self._stands_out(budget):
            return False
        search_fits = len(self._fits)
        part = budget.part(most=budget.left if budget.capped else _JUDGED_FITS * search_fits)
        ruling = confirm(
            lambda fits: self._draw(fits, part, first=search_fits),
            part,
            attack=f"{self._game} a fit, by how often their words come out",
            fewest=search_fits,
        )
        if ruling is None or not ruling.refuted:
            judge.cannot_clear(
                f"Suspected, but not proved: {self._game} stood out in the synthetic text more "
                "than the claim allows. Give more --runs."
            )
            return False
        self._accuse(ruling, budget)
        return True

    def _stands_out(self, budget: Budget) -> bool:
        """The fits double while the canaries show, on too few coins to pass the claim."""
        assert budget.judge.claim is not None
        curve, fits = budget.judge.claim.curve, max(_SEARCH_FITS, _FIRST_COINS // self._game.coins)
        while budget.left >= 2 * fits:
            scores = self._draw(fits, budget, first=0)
            bounds = roc_bounds(scores.members, scores.non_members, _PROMISING)
            if (bounds.tpr_lower > curve.tpr(bounds.fpr_upper)).any():
                return True
            advantage = np.mean(scores.members > 0) - np.mean(scores.non_members > 0)
            if self._coins.size >= _SEARCH_COINS or advantage < curve.advantage() / 2:
                break
            fits = len(self._fits)
        return False

    def _draw(self, fits: int, budget: Budget, first: int) -> PooledScores:
        """Make so many more fits, and score all from the `first` on."""
        done, seed = len(self._fits), (budget.judge.seed, _STREAM, self._number)
        coins = self._rng.random((fits, self._game.coins)) < 0.5
        jobs = [(self._game, toss, (*seed, done + n)) for n, toss in enumerate(coins)]
        for fit in self._sampler.runner.map(_fit, jobs):
            self._fits.append(fit)
            budget.spend(1, "fitting with canaries of text")
        self._coins = np.concatenate([self._coins, coins])
        values = np.array([fit.values for fit in self._fits])
        if self._game.coins < _FEW_CANARIES:
            scores = scores_of_few(values[:, 0])
        else:
            scores = scores_in_turn(values, self._coins, self._reference)
        return PooledScores(scores[first:], self._coins[first:])

    def _accuse(self, ruling: Ruling, budget: Budget) -> None:
        game, names = self._game, self._sampler.pilot.subject.data.names
        if all(fit.copies_rows for fit in self._fits):
            diagnosis = LeakDiagnosis(Leak.COPIED_ROWS)
        else:
            leak = Leak.COPIED_TEXT if game.are_new else Leak.UNEXPLAINED
            diagnosis = LeakDiagnosis(leak, game.columns)
        why = _OF_KNOWN_WORDS if diagnosis.leak is Leak.UNEXPLAINED else diagnosis.explain(names)
        witness = {"summary": f"{game} in each fit, each with its own fair coin"}
        budget.judge.accuse(ruling, *why, witness | diagnosis.witness(names))
        self._sampler.untested.add("Further faults, as the audit ended at the first.")


def _fit(subject: Subject, job: tuple[WordGame, Mask, tuple[int, ...]]) -> WordFit:
    game, coins, seed = job
    synthesizer, (order, fitting) = subject.target, np.random.SeedSequence(seed).spawn(2)
    assert isinstance(synthesizer, Synthesizer)
    table = game.table(subject.data, coins, np.random.default_rng(order))
    with hushed():
        rng = reseed(synthesizer, fitting)
        synthetic = as_table(outcome(lambda: synthesizer.fit(table, rng)), subject.data.names)
    if synthetic is None:
        return WordFit(np.full((1, game.coins), np.nan))
    has_others = table.shape[1] > len(game.columns)
    return WordFit(game.read(synthetic), has_others and _rows(synthetic) <= _rows(table))


def _rows(table: pd.DataFrame) -> set[str]:
    return set(map(repr, table.itertuples(index=False, name=None)))


def _word_counts(table: pd.DataFrame) -> Counter[str]:
    cells = table.select_dtypes(exclude="number").to_numpy(dtype=object).flat
    return Counter(words(" ".join(cell for cell in cells if isinstance(cell, str))))


def _is_free_text(values: Values, table: pd.DataFrame, at: int) -> bool:
    """Only where the claim covers any text."""
    column, texts = values.by_column[at], table.iloc[:, at].dropna()
    if column.declared or MadeUp.NEW not in column.made_up:
        return False
    is_wordy = texts.str.split().str.len().median() >= _WORDS_OF_TEXT
    return bool(is_wordy and texts.nunique() > _DISTINCT * len(texts))
