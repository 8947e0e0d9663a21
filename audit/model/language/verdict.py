"""Plans the games for `train(texts)`, has them judged, and says what they leave in doubt."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dpaudit.attacks.texts import Floats, Mask, by_coin, included, scores_in_turn
from dpaudit.audit.core.evidence import Design, PooledScores, Scores
from dpaudit.audit.core.judge import Ruling
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.engine.confirm import confirm_together, last_share
from dpaudit.audit.engine.goal import coins_to_clear, runs_to_clear
from dpaudit.audit.model.language.findings import Shown
from dpaudit.audit.model.language.games import NewWords, TextGame, TextPlanter, TextRun, play
from dpaudit.audit.model.language.training import (
    COINS,
    PILOT,
    TextTrainer,
    counting,
    on_own_texts,
    probe,
)
from dpaudit.audit.model.repeated_noise import judge_repeated_noise
from dpaudit.audit.runtime.clock import current_clock
from dpaudit.audit.runtime.runner import Runner
from dpaudit.audit.runtime.seeds.restarts import SECONDS_APART
from dpaudit.audit.runtime.targets import failure

# One core does about 1e10 of `Work` a second, so this is three minutes for each game.
_WORK = 2e12
# Loading a model and encoding its texts, which no layer counts.
_LEAST_WORK = 2e9
_FEWEST_RUNS, _MOST_RUNS = 2, 32
# A large ε, or a leak that is nearly proven, may take this many times the usual work.
_MORE = 4
# Bets need a few runs to win. Until then the latest run is judged alone.
_FEWEST_POOLED = 4
# Of the share, what a game takes where another waits, and where another may follow.
_BEFORE_ANOTHER, _BEFORE_MORE = 0.4, 0.85
# How often chance may lift a ROC above the claim's curve: for more runs, and for a doubt.
_PROMISING, _TELLING = 0.5, 0.05
# Opacus fails on an empty batch now and then. More failures than this part hide too much.
_MOST_FAILURES = 0.25


class _Plan(NamedTuple):
    """What a run on the user's own texts settles."""

    of_rare_tokens: list[TextGame]
    of_new_words: list[TextGame]
    new_text: str
    vocabulary: dict[str, int]
    affordable_runs: int


@dataclass
class GameRuns:
    """The runs of one game. Each serves the later ones as a reference."""

    game: TextGame
    number: int
    runner: Runner[TextTrainer]
    rng: np.random.Generator
    tosses: list[list[Mask]] = field(default_factory=list)
    runs: list[TextRun] = field(default_factory=list)
    rulings: dict[int, Ruling] = field(default_factory=dict)
    """By the place of a kind of canary in the game."""

    @property
    def errors(self) -> list[str]:
        return [run.error for run in self.runs if run.error]

    @property
    def is_of_tokenizer(self) -> bool:
        return isinstance(self.game.canaries[0], NewWords)

    @property
    def is_unplayable(self) -> bool:
        return len(self.errors) == len(self.runs) >= _FEWEST_RUNS

    def confirm(self, budget: Budget) -> None:
        """Have each kind of canary judged on ever more fresh runs."""
        game, first = self.game, len(self.runs)

        def draw(more: int) -> list[Scores | None]:
            self._play(0 if self.is_unplayable else more, budget)
            return [self._evidence(at, first) for at in range(len(game.canaries))]

        total = sum(one.share for one in game.canaries)
        attacks = [
            (f"{game.coins_of(one):,} {one.words} a run, by {one.attack}", one.share / total)
            for one in game.canaries
        ]
        for at, ruling in enumerate(confirm_together(draw, budget, attacks=attacks, fewest=1)):
            if ruling:
                both = ruling, self.rulings.get(at, ruling)
                self.rulings[at] = max(both, key=lambda one: (one.refuted, one.can_clear))

    def shown(self) -> Iterator[Shown]:
        trained = [n for n, run in enumerate(self.runs) if not run.error]
        for at, ruling in self.rulings.items():
            scores, coins = self._scored(at, trained)
            canaries, planted = self.game.canaries[at], included(coins, self.game.replaces)
            answers = [self.runs[n].readings[at].completed for n in trained]
            whole = None if answers[0] is None else np.array(answers)
            completed = None if whole is None else (whole[planted], whole[~planted])
            pooled = Scores(scores[coins], scores[~coins])
            yield Shown(canaries, coins.shape[1], len(trained), ruling, pooled, completed)

    def _play(self, more: int, budget: Budget) -> None:
        done = len(self.runs)
        self.tosses[done:] = [self.game.toss(self.rng) for _ in range(more)]
        jobs = [(self.game, self.tosses[n], (self.number, n)) for n in range(done, done + more)]
        # Their values tell of real texts, so none is saved on disk.
        for run in self.runner.map(play, jobs, saved=False):
            self.runs.append(run)
            budget.spend(1, "Training with canaries")

    def _scored(self, at: int, runs: slice | list[int]) -> tuple[Floats, Mask]:
        reference = self.game.references[at]
        failed = np.full(reference.shape, np.nan)
        values = np.array([failed if run.error else run.readings[at].values for run in self.runs])
        coins = np.array([toss[at] for toss in self.tosses[: len(self.runs)]])
        values, reference = (by_coin(one, self.game.replaces) for one in (values, reference))
        return scores_in_turn(values, coins, reference)[runs], coins[runs]

    def _evidence(self, at: int, first: int) -> Scores | None:
        is_pooled = len(self.runs) - first >= _FEWEST_POOLED
        judged = slice(first if is_pooled else -1, None)
        scores, coins = self._scored(at, judged)
        if all(run.error for run in self.runs[judged]) or coins.all() or not coins.any():
            return None
        if is_pooled:
            return PooledScores(scores, coins)
        return Scores(scores[coins], scores[~coins], Design.ONE_RUN)


class TextTest:
    """Plays the games for one function. Without a cap, it ends once the claim is refuted."""

    def __init__(self, runner: Runner[TextTrainer], trainer: TextTrainer, budget: Budget) -> None:
        self._runner, self._trainer, self._budget = runner, trainer, budget
        self._judge, self._claim = budget.judge, budget.judge.claim
        self._played: list[GameRuns] = []
        self._doubts: list[str] = []
        self._needed = math.inf
        self.warnings: list[str] = []
        self.runs_needed: int | None = None

    def run(self) -> list[Shown]:
        """What each kind of canary showed. Unless that refutes the claim, the judge gets doubts."""
        with on_own_texts():
            plan = self._pilot()
        changes, repeats_noise = self._probe(plan.new_text, plan.vocabulary)
        if repeats_noise:
            return []
        usual = min(max(plan.affordable_runs, _FEWEST_RUNS), _MOST_RUNS)
        if changes:
            self._play_first_of(plan.of_new_words, usual, _BEFORE_ANOTHER)
        self._needed = self._runs_to_clear(plan.of_rare_tokens[0], usual)
        if usual < self._needed <= _MORE * max(plan.affordable_runs, usual):
            usual = int(self._needed)
        self._play_first_of(plan.of_rare_tokens, usual, _BEFORE_MORE)
        for played in self._played:
            if not self._budget.capped and self._beats_claim(played, _PROMISING):
                self._confirm(played, _MORE * min(usual, _MOST_RUNS), _BEFORE_MORE)
        return self._concluded(changes)

    def _pilot(self) -> _Plan:
        """Train on the user's texts. That model is freed here, since two may not fit in memory."""
        replaces = self._claim is not None and self._claim.neighbours == "replace"
        with counting() as work:
            model = self._trainer.train_on(self._trainer.texts, PILOT, 0)
            planter = TextPlanter(self._trainer, model, replaces)
            games = planter.of_rare_tokens()
        if np.isnan(games[0].references[0][0]).all():
            raise ValueError("The model's outputs are NaN.")
        # A power of two absorbs what differs between machines, and tells little of the texts.
        affordable = int(2 ** round(math.log2(_WORK / (work.total + _LEAST_WORK))))
        vocabulary = model.tokenizer.get_vocab()
        return _Plan(games, planter.of_new_words(), planter.new_text(), vocabulary, affordable)

    def _probe(self, text: str, vocabulary: dict[str, int]) -> tuple[bool, bool]:
        """Whether other texts give another vocabulary, and whether the noise is known to repeat."""
        try:
            first = again = probe(self._trainer, [text])
            changes, may_repeat = first.vocabulary != vocabulary, first.sets_seeds and first.noise
            if self._claim and (changes or may_repeat):
                time.sleep(SECONDS_APART * bool(may_repeat))
                again = probe(self._trainer, [text], number=2)
        except (Exception, SystemExit) as error:
            print_private(f"With one text of new words, training failed with {failure(error)}")
            self._doubts.append(
                "Training ends in an error if one text is of made-up words, and an error gives "
                "such a record away. Drop or repair the texts that you cannot use."
            )
            return False, False
        if changes and again.vocabulary == first.vocabulary:
            self._doubts.append(
                "The vocabulary changes with the texts and shows no sign of noise. Use a tokenizer "
                "that was made from public text."
            )
        repeats = bool(self._claim and may_repeat) and again.noise == first.noise
        if repeats:
            judge_repeated_noise(self._judge, of_opacus=first.is_of_opacus)
        return changes, repeats and first.is_of_opacus

    def _runs_to_clear(self, game: TextGame, usual: int) -> float:
        if self._claim is None:
            return math.inf
        coins, share = game.coins_of(game.canaries[0]), last_share(self._budget) * _BEFORE_MORE
        share /= sum(one.share for one in game.canaries)
        if share <= 0:
            return math.inf
        in_one = coins_to_clear(self._claim, self._judge.confidence, share, coins) <= coins
        if in_one and usual < _FEWEST_POOLED:
            return 1
        return max(_FEWEST_POOLED, runs_to_clear(self._judge, share, coins))

    def _play_first_of(self, games: list[TextGame], runs: int, share: float) -> None:
        """The later games are for a function that fails on the earlier ones."""
        for game in games:
            number = len(self._played)
            played = GameRuns(game, number, self._runner, self._trainer.rng(COINS, number))
            self._played.append(played)
            self._confirm(played, runs, share)
            if not played.is_unplayable:
                return

    def _confirm(self, played: GameRuns, runs: int, share: float) -> None:
        budget = self._budget
        if budget.capped:
            played.confirm(budget.part(share if played.is_of_tokenizer else 1.0, share))
        elif not self._refuted:
            budget.extend(runs - budget.left)
            played.confirm(budget.part(share=share, most=runs))

    @property
    def _refuted(self) -> bool:
        return any(one.refuted for played in self._played for one in played.rulings.values())

    def _beats_claim(self, played: GameRuns, level: float) -> bool:
        claim = self._claim
        return claim is not None and any(one.beats(claim.curve, level) for one in played.shown())

    def _concluded(self, vocabulary_changes: bool) -> list[Shown]:
        shown = [one for played in self._played for one in played.shown()]
        if not shown:
            current_clock().check()
        for played in self._played:
            # Long new words may overflow the context, and short ones then take their place.
            if not (played.is_of_tokenizer and played.is_unplayable):
                self._note_failures(played)
        # A stop may have cut off the runs that a promising attack would have got.
        level = _TELLING if current_clock().seconds_left else _PROMISING
        if any(self._beats_claim(played, level) for played in self._played):
            self._doubts.append(
                "The canaries stand out more than the claim allows, but these runs cannot prove "
                "it, since those of one run are not independent trials. Give more --runs, or more "
                "time."
            )
        if not self._refuted and (self._claim or not shown):
            # A tokenizer that hides its canaries says nothing of the model.
            of_model = (one.rulings.values() for one in self._played if not one.is_of_tokenizer)
            if not any(ruling.can_clear for rulings in of_model for ruling in rulings):
                self._doubts.append(self._lack(vocabulary_changes))
            for doubt in self._doubts:
                self._judge.cannot_clear(doubt)
        return shown

    def _lack(self, vocabulary_changes: bool) -> str:
        runs = self._needed / (1 - _BEFORE_ANOTHER * vocabulary_changes)
        if not current_clock().seconds_left:
            return "The audit was stopped before it had the runs that a pass needs. Give it time."
        if not self._budget.spent < runs < math.inf:
            return "Too few runs with canaries could be judged."
        self.runs_needed = math.ceil(runs)
        return f"To clear this claim, give --runs {self.runs_needed}."

    def _note_failures(self, played: GameRuns) -> None:
        if errors := played.errors:
            game, runs = played.game, len(played.runs)
            print_private(f"A run with canaries failed with {errors[0]}")
            failed = f"{len(errors):,} of {runs:,} runs with {game.canaries[0].words} failed."
            self.warnings.append(failed)
            if len(errors) > _MOST_FAILURES * runs:
                offer = " If it needs an exact number of them, give --neighbours replace."
                self._doubts.append(
                    f"{failed} Make the function take any texts.{offer * (not game.replaces)}"
                )
