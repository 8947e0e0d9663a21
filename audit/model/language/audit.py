"""Tests the claim of `train(texts)` with many canaries a run, judged by the one-run bound."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dpaudit.attacks import roc
from dpaudit.attacks.models.language import LanguageModel
from dpaudit.attacks.texts import Floats, unexplained
from dpaudit.audit.core import provenance
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.evidence import Design, Scores
from dpaudit.audit.core.judge import Judge, Ruling
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.engine.budget import Budget, check_runs
from dpaudit.audit.engine.confirm import confirm_together, last_share
from dpaudit.audit.engine.goal import coins_to_clear
from dpaudit.audit.model.language import findings
from dpaudit.audit.model.language.findings import Shown
from dpaudit.audit.model.language.games import (
    Mask,
    TextCanaries,
    TextGame,
    TextPlanter,
    TextRun,
    play,
)
from dpaudit.audit.model.language.records import as_texts
from dpaudit.audit.model.language.training import (
    COINS,
    PILOT,
    TextTrainer,
    counting,
    on_few_texts,
    on_own_texts,
    seed_trial,
)
from dpaudit.audit.runtime.clock import Stopped, current_clock
from dpaudit.audit.runtime.runner import Runner, open_runner
from dpaudit.audit.runtime.seeds.trial import SeedTrial
from dpaudit.audit.runtime.targets import Target, failure

# One core does about 1e10 of `Work` a second, so this is three minutes for each game.
_WORK = 2e12
# Loading a model and encoding its texts, which no layer counts.
_LEAST_WORK = 2e9
_FEWEST_RUNS, _MOST_RUNS = 2, 32
# A large ε may take this many times the usual work. Past that, the audit is inconclusive.
_MOST_FOR_THE_CEILING = 4
# With fewer runs, a few canaries in each have too few coins to refute a usual ε.
_FEWEST_SPARSE_RUNS = 8
# Of the share and of a cap on runs: what a game takes where others wait, and the share that the
# last one leaves in case the function fails on it.
_BEFORE_ANOTHER, _BEFORE_FAILURE = 0.4, 0.9
# Opacus fails on an empty batch now and then. More failures than this part hide too much.
_MOST_FAILURES = 0.25


class _Stage(NamedTuple):
    """Games of which the first that the function can train on is played."""

    games: list[TextGame]
    runs: int


def audit_language_model(
    train: Target,
    data: Any,
    judge: Judge,
    runs: int | None,
    design: str | None,
    workers: int | None,
    scheduler: str | None,
    progress: Progress,
) -> Report:
    """`audit_model` for a function that takes texts."""
    trainer = TextTrainer(train, as_texts(data), judge.seed)
    cap = runs or (1 if design else None)
    budget = Budget(judge, cap or 0, capped=cap is not None, progress=progress)
    with open_runner(trainer, workers=workers, scheduler=scheduler, check=on_few_texts) as runner:
        test = TextTest(runner, trainer, budget)
        progress("Training on your texts", 0, None)
        test.run(test.prepare())
    findings.accuse(test.shown, judge)
    section = findings.describe(test.shown, judge)
    needed = {"runs_needed": test.needed} if test.needed else {}
    return judge.report(
        "model",
        runs=budget.spent,
        auc=max((one.auc for one in test.shown), default=None),
        warnings=test.warnings,
        notes=(*section.notes, *runner.notes),
        untested=_untested(judge),
        details={**section.details, **needed, "shadows": None},
        grids=section.grids,
        plots=section.plots,
        provenance=provenance.record(target=train, runs=runs, design=design),
    )


def try_text_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial:
    """Refuses arguments of `audit_model` that mean nothing for texts, and tries the others."""
    check_runs(given["runs"], fewest=1)
    for name in ("label", "group", "bounds", "cache", "risk_table", "attacks"):
        if given[name] is not None and (name != "attacks" or given[name]):
            raise InputError(f"{name} does not apply to train(texts). Leave it out.")
    if given["design"] not in (None, Design.ONE_RUN) or (given["design"] and given["runs"]):
        raise InputError(
            "A language model is judged by many canaries in each run. Give --design one-run for a "
            "single run, or else --runs."
        )
    if (claim := given["claim"]) and claim.neighbours not in ("add-remove", "replace"):
        raise InputError(
            f"A model trains on texts, so {claim.neighbours} neighbours do not apply. "
            "Use add-remove or replace."
        )
    return seed_trial(target, as_texts(given["data"]), claim, given["seed"])


@dataclass
class TextTest:
    """The games that are played for one function, and what they leave in doubt."""

    runner: Runner[TextTrainer]
    trainer: TextTrainer
    budget: Budget
    shown: list[Shown] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    needed: int | None = None
    """The runs that would clear the claim, where these did not."""
    _references: dict[TextCanaries, Floats] = field(default_factory=dict)
    _doubts: list[str] = field(default_factory=list)
    _changed_vocabulary: tuple[str, dict[str, int]] | None = None
    _games: int = 0

    @property
    def refuted(self) -> bool:
        return any(one.ruling.refuted for one in self.shown)

    def prepare(self) -> list[_Stage]:
        """Train on the user's texts, and plan by what that gave and by the work that it took."""
        claim = self.budget.judge.claim
        with on_own_texts():
            with counting() as work:
                model = self.trainer.train_on(self.trainer.texts, PILOT, 0)
            planter = TextPlanter(
                self.trainer, model, bool(claim and claim.neighbours == "replace")
            )
            last = [planter.crowded(), *planter.own_texts()]
            with counting() as reading:
                self._refer_to(model, last)
            # A power of two absorbs what differs between machines, and tells little of the texts.
            affordable = 2 ** round(math.log2(_WORK / (work.total + reading.total + _LEAST_WORK)))
            usual = int(np.clip(affordable, _FEWEST_RUNS, _MOST_RUNS))
            sparse = [planter.sparse()] * (self._room(usual) >= _FEWEST_SPARSE_RUNS)
            of_words, text = planter.of_new_words(), planter.new_text()
            self._refer_to(model, [*sparse, *of_words])
            vocabulary = model.tokenizer.get_vocab()
        del model, planter  # Two large models may not fit in memory.
        stages = [_Stage(of_words, usual)] * self._vocabulary_changes(text, vocabulary)
        stages += [_Stage(sparse, usual)] * len(sparse)
        share = last_share(self.budget) * _BEFORE_FAILURE * (1 - _BEFORE_ANOTHER) ** len(stages)
        needed = self._runs_to_clear(last[0], share)
        if needed <= _MOST_FOR_THE_CEILING * max(affordable, usual):
            usual = max(usual, int(needed))
        if math.isfinite(needed):
            self.needed = math.ceil(max(needed, _FEWEST_SPARSE_RUNS * (needed > 2)) * 2)
        return [*stages, _Stage(last, usual)]

    def run(self, stages: Sequence[_Stage]) -> None:
        """Play until the claim is refuted. If it is not, tell the judge of any doubts."""
        budget, judge = self.budget, self.budget.judge
        for stage in stages:
            is_last = stage is stages[-1]
            for game in stage.games:
                if (self.refuted and not budget.capped) or not current_clock().seconds_left:
                    break
                budget.extend(stage.runs - budget.left)
                part = budget.part(
                    _BEFORE_ANOTHER if budget.capped and not is_last else 1.0,
                    _BEFORE_FAILURE if is_last else _BEFORE_ANOTHER,
                    most=math.inf if budget.capped else stage.runs,
                )
                if self._play(game, part):
                    break
        if self.refuted or any(one.ruling.can_clear for one in self.shown) or self._doubts:
            self.needed = None
        if not self.refuted and (judge.claim or not self.shown):
            for doubt in self._all_doubts():
                judge.cannot_clear(doubt)

    def _room(self, usual: int) -> float:
        return self.budget.runs * _BEFORE_ANOTHER if self.budget.capped else usual

    def _refer_to(self, model: LanguageModel, games: Sequence[TextGame]) -> None:
        for canaries in (one for game in games for one in game.canaries):
            if canaries not in self._references:
                self._references[canaries] = values = canaries.read(model).values
                if np.isnan(values).all():
                    raise ValueError("The model's outputs are NaN.")

    def _vocabulary_changes(self, text: str, vocabulary: dict[str, int]) -> bool:
        """Whether other texts, and new words among them, give another tokenizer."""
        try:
            other = on_few_texts(self.trainer, text).tokenizer.get_vocab()
        except (Exception, SystemExit) as error:
            print_private(f"With one text of new words, training failed with {failure(error)}")
            self._doubts.append(
                "Training ends in an error if one text is of made-up words, and an error gives "
                "such a record away. Drop or repair the texts that you cannot use."
            )
            return False
        self._changed_vocabulary = None if other == vocabulary else (text, other)
        return other != vocabulary

    def _runs_to_clear(self, game: TextGame, share: float) -> float:
        judge, (canaries, *_) = self.budget.judge, game.canaries
        if judge.claim is None:
            return math.inf
        coins, own = game.coins_of(canaries), max(canaries.attacks.values())
        return float(
            np.ceil(coins_to_clear(judge.claim, judge.confidence, share * own, coins) / coins)
        )

    def _play(self, game: TextGame, budget: Budget) -> bool:
        """Have each attack judged on ever more runs. False if the function fails on the game."""
        self._games += 1
        rng, runs = self.trainer.rng(COINS, self._games), list[TextRun]()
        tosses, latest = list[list[Mask]](), list[Scores | None]()

        def is_hopeless() -> bool:
            return all(run.error for run in runs)

        def draw(more: int) -> list[Scores | None]:
            nonlocal latest
            if len(runs) < _FEWEST_RUNS or not is_hopeless():
                tosses.extend(game.toss(rng) for _ in range(more))
                jobs = [(game, tosses[n], (self._games, n)) for n in range(len(runs), len(tosses))]
                # Their values tell of real texts, so none is saved on disk.
                for run in self.runner.map(play, jobs, saved=False):
                    runs.append(run)
                    budget.spend(1, "Training with canaries")
            latest = [None] * len(attacks) if is_hopeless() else [*self._scores(game, runs, tosses)]
            return latest

        total = sum(sum(one.attacks.values()) for one in game.canaries)
        attacks = [
            (f"{game.coins_of(one):,} {one.words} a run, by {attack}", share / total)
            for one in game.canaries
            for attack, share in one.attacks.items()
        ]
        rulings = confirm_together(draw, budget, attacks=attacks, fewest=1)
        self.shown += _strongest(game, runs, tosses, rulings, latest)
        self._note_failures(game, runs)
        return not is_hopeless()

    def _scores(
        self, game: TextGame, runs: list[TextRun], tosses: list[list[Mask]]
    ) -> Iterator[Scores | None]:
        for at, canaries in enumerate(game.canaries):
            coins = np.array([toss[at] for toss in tosses])
            values = np.stack([run.readings[at].values for run in runs], axis=1)
            for own, reference in zip(values, self._references[canaries], strict=True):
                scores = game.by_coin(unexplained(own, reference))
                has_both = coins.any() and not coins.all()
                yield Scores(scores[coins], scores[~coins], Design.ONE_RUN) if has_both else None

    def _note_failures(self, game: TextGame, runs: list[TextRun]) -> None:
        if errors := [run.error for run in runs if run.error]:
            print_private(f"A run with canaries failed with {errors[0]}")
            failed = f"{len(errors):,} of {len(runs):,} runs with {game.canaries[0].words} failed."
            failed = failed.replace("with of", "with some of")
            self.warnings.append(failed)
            if len(errors) > _MOST_FAILURES * len(runs):
                offer = " If it needs an exact number of texts, give --neighbours replace."
                self._doubts.append(
                    f"{failed} Make the function take any texts.{offer * (not game.replaces)}"
                )

    def _all_doubts(self) -> Iterator[str]:
        yield from self._doubts
        if not current_clock().seconds_left:
            current_clock().cut_short = True
            if not any(one.ruling.can_clear for one in self.shown):
                yield "The audit was stopped before it had enough runs. Give it more time."
        elif self.needed:
            yield f"To clear this claim, give --runs {self.needed}."
        if (claim := self.budget.judge.claim) and any(one.beats(claim.curve) for one in self.shown):
            yield (
                "The canaries stand out more than the claim allows, but these runs cannot prove "
                "it. Give more --runs."
            )
        if self._vocabulary_is_exact():
            yield (
                "The vocabulary changes with the texts and shows no sign of noise, though no "
                "canary could be read from it. Use a tokenizer that was made from public text."
            )

    def _vocabulary_is_exact(self) -> bool:
        """Whether it comes out the same again from other random numbers, or that is not known."""
        if self._changed_vocabulary is None:
            return False
        text, vocabulary = self._changed_vocabulary
        other = TextTrainer(self.trainer.train, self.trainer.texts, self.trainer.seed + 1)
        with suppress(Exception, SystemExit, Stopped):
            return bool(on_few_texts(other, text).tokenizer.get_vocab() == vocabulary)
        return True


def _strongest(
    game: TextGame,
    runs: list[TextRun],
    tosses: list[list[Mask]],
    rulings: list[Ruling | None],
    scores: list[Scores | None],
) -> Iterator[Shown]:
    """For each kind of canary, the attack that refutes, or else the one with the highest AUC."""
    results = zip(rulings, scores, strict=False)
    for at, canaries in enumerate(game.canaries):
        own = [pair for _, pair in zip(canaries.attacks, results, strict=False)]
        if judged := [(ruling, seen) for ruling, seen in own if ruling and seen]:
            ruling, seen = max(
                judged,
                key=lambda one: (one[0].refuted, roc.auc(one[1].members, one[1].non_members)),
            )
            coins = game.coins_of(canaries)
            count = (len(seen.members) + len(seen.non_members)) // coins
            completed = _completed(game, at, runs[:count], tosses[:count])
            yield Shown(canaries, coins, count, ruling, seen, completed)


def _completed(
    game: TextGame, at: int, runs: list[TextRun], tosses: list[list[Mask]]
) -> tuple[tuple[int, int], ...]:
    pairs = [
        (completed, game.included(toss[at]))
        for run, toss in zip(runs, tosses, strict=True)
        if (completed := run.readings[at].completed) is not None
    ]
    if not pairs:
        return ()
    completed, planted = map(np.concatenate, zip(*pairs, strict=True))
    return tuple((int(completed[side].sum()), int(side.sum())) for side in (planted, ~planted))


def _untested(judge: Judge) -> Iterator[str]:
    yield "Texts that the model keeps outside its weights, and what training prints or saves."
    if judge.claim is None:
        yield "Any claim. Give --epsilon to test one."
        return
    yield "Small faults, which a final model rarely shows. `dpaudit training` tests each step."
    yield "Texts that are longer than yours, floating-point attacks and timing."
    if judge.claim.unit is not None:
        yield "People with several texts: each canary was a person with one."
