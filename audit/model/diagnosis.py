"""Says what the canaries showed, why a claim fell, and what keeps it from being cleared."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy import special

from dpaudit.audit.core.evidence import Design
from dpaudit.audit.core.report import Cause
from dpaudit.audit.core.section import Section
from dpaudit.audit.model.candidate import Played, values_of
from dpaudit.audit.model.games.game import REFUSALS
from dpaudit.audit.model.games.kept_rows import KeptRows
from dpaudit.audit.model.games.planting import DISTANT, Planter
from dpaudit.audit.model.risk import rank_plot
from dpaudit.audit.model.verdict import CONTROL_RUNS, USUAL_RUNS, CanaryTest, may_show_size
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.theory import gdp

_USUAL_DELTA = 1e-5
# That of a gap of one standard deviation.
_PLAIN_ADVANTAGE = 0.38
# Bets win at about twice the standard errors that raise a doubt, and judge under half of a cap.
_MORE_RUNS = 10
OFFER_OF_BOUNDS = " If the claim covers only features within a range, give --bounds LO HI."
OFFER_OF_REPLACE = "If the size of the table is public, --neighbours replace may be what you mean."
UNCLIPPED = (
    Cause.SENSITIVITY,
    "One extreme record changes the model by more than any noise hides.",
    "Clip each record's influence, and take no scale, bound or norm from the data.",
)
_CHECK_TRAINING = (
    "Check that training adds the noise, and clips, as its accounting assumes. If it is DP-SGD, "
    "`dpaudit training` names the step at fault."
)


def conclude(test: CanaryTest, planter: Planter, refuted: bool) -> Section:
    """Give the judge a finding for each cause, and describe the games.

    Unless they or the trace have `refuted` the claim, it also gets the doubts.
    """
    judge, causes = test.budget.judge, set()
    for played in (one for one in test.played if one.ruling.refuted):
        game, (cause, message, remedy) = played.game, _diagnosis(test, played, planter)
        if game.kind is DISTANT and planter.bounds is None and not game.fixes_weights:
            remedy += OFFER_OF_BOUNDS
        coin = "chose between two records" if game.tails else "included or omitted it"
        chance = f"for each one, a fair coin {coin}"
        chance = "each drew one at random" if isinstance(game, KeptRows) else chance
        witness = {"summary": f"{game}, in {_runs(played)}; {chance}", **played.details()}
        if cause not in causes:
            judge.accuse(played.ruling, cause, message, remedy, witness)
        causes.add(cause)
    needed = None if refuted else _runs_needed(test)
    for doubt in () if refuted else _doubts(test, planter, needed):
        judge.cannot_clear(doubt)
    plots = (
        rank_plot(
            "Scores of canaries",
            {"included": one.heads, "left out or replaced": one.tails},
            f"{one.game}.",
        )
        for one in test.played
    )
    details = {"canaries": [one.details() for one in test.played]}
    figure = {"runs_needed": needed} if needed else {}
    return Section(details | figure, plots=(*plots,), notes=(*_notes(test),))


def untested(test: CanaryTest) -> Iterator[str]:
    for one in test.candidates:
        if one.error:
            yield f"A table with {one.game}: training on it ended in {one.error}."


def _runs(played: Played) -> str:
    runs = f"{played.runs:,} fresh {'run' if played.runs == 1 else 'runs'}"
    return f"{runs} from {played.game.weights.words}" if played.game.weights else runs


def _notes(test: CanaryTest) -> Iterator[str]:
    for one in test.played:
        trials = (
            "Each run was an independent trial"
            if one.game.design is Design.INDEPENDENT
            else "What counts is the number of right guesses, and the intervals only describe"
        )
        yield f"The verdict rests on {one.game} in {_runs(one)}, and not on real records. {trials}."
    for weights in sorted({one.game.weights.words for one in test.played if one.game.weights}):
        yield (
            f"Runs from {weights} test the training as its accounting sees it, and give no bound "
            "on ε. A model from a random start may leak less."
        )


def _doubts(test: CanaryTest, planter: Planter, needed: int | None) -> Iterator[str]:
    """Leaks that there were too few runs to prove, and the runs that are lacking."""
    if beating := [one.runs for one in test.played if _beats_claim(test, one)]:
        yield (
            "The attack guesses the canaries' coins better than the claim allows, though these "
            f"runs cannot prove a violation. Give --runs {_MORE_RUNS * max(beating)}."
        )
    elif any(_beyond_gaussian(test, one) for one in test.played if one.game.fixes_weights):
        yield (
            "From known initial weights, the canaries stand out more than Gaussian noise for this "
            "claim would let them, though these runs cannot prove a violation. Give more --runs, "
            "or test the noise itself with `dpaudit training`."
        )
    plain = any(one.candidate.advantage > _PLAIN_ADVANTAGE for one in test.played)
    if (planter.noiseless and plain) or any(map(_is_flawless, test.played)):
        yield (
            "The model shows no sign of noise that hides a canary, but there were too few runs to "
            "refute so large a claim. Ten times as many --runs add about 2.3 to the bound on ε."
        )
    if needed:
        yield f"To clear this claim, give --runs {needed}."
    elif not test.played:
        yield "No game with canaries could be judged. Give more --runs, or --bounds LO HI."


def _is_flawless(played: Played) -> bool:
    """Whether only the number of runs kept the attack from showing more."""
    seen = played.ruling.measurement
    return played.game.design is Design.INDEPENDENT and bool(seen and seen.tpr - seen.fpr == 1)


def _runs_needed(test: CanaryTest) -> int | None:
    """The `--runs` that could clear the claim, where these could not and more would help."""
    if test.can_clear or test.design is Design.ONE_RUN:
        return None
    usable = (one for one in test.candidates if one.game.search_runs and not one.error)
    # Each game that is judged before the last takes three quarters of the runs and the share.
    part = 0.25 ** max(0, len(test.played) - 1)
    runs = [test.runs_to_clear(one, part / 2) for one in usable if not one.game.fixes_weights]
    needed = USUAL_RUNS + 1.1 * min(runs, default=math.inf) / part
    return int(float(f"{needed:.2g}")) if math.isfinite(needed) else None


def _beats_claim(test: CanaryTest, played: Played) -> bool:
    """Whether its advantage would break the claim, if a run's canaries were independent trials."""
    if played.game.design is not Design.ONE_RUN or played.runs == 1:
        return False
    advantage = np.mean(played.heads > 0) - np.mean(played.tails > 0)
    error = 0.5 * math.sqrt(1 / len(played.heads) + 1 / len(played.tails))
    return bool(advantage - 3 * error > test.claim.curve.advantage())


def _beyond_gaussian(test: CanaryTest, played: Played) -> bool:
    """Whether the AUC would break the claim if the noise is Gaussian, as DP-SGD's is."""
    delta = test.claim.delta or _USUAL_DELTA
    # At most this standard error (Birnbaum and Klose, 1957).
    error = 0.5 / math.sqrt(min(len(played.heads), len(played.tails)))
    mu = math.sqrt(2) * float(special.ndtri(max(played.auc - 3 * error, 0.5)))
    return bool(mu) and gdp(mu).epsilon(delta) > test.claim.curve.epsilon(delta)


def _rests_on_size(test: CanaryTest, played: Played) -> bool:
    """Whether the attack on one added canary also fires for any added row."""
    game, budget = played.game, test.budget
    budget.extend(may_show_size(game) * CONTROL_RUNS - budget.left)
    with suppress(Stopped):
        if may_show_size(game) and budget.left >= CONTROL_RUNS:
            padded = [game.resized(+1, besides=game.heads.y[0])] * CONTROL_RUNS
            tails = np.zeros((CONTROL_RUNS, 1), dtype=bool)
            outputs = played.candidate.play(tails, budget, "Looking for the cause", padded)
            return bool(np.mean(played.candidate.attack.scores(values_of(outputs)) > 0) > 0.75)
    return False


def _diagnosis(test: CanaryTest, played: Played, planter: Planter) -> tuple[Cause, str, str]:
    game = played.game
    if isinstance(game, KeptRows):
        return (
            Cause.UNPROTECTED_STATE,
            f"The model that the function returns holds training rows, in {game.stored_in}.",
            "Whoever receives the model can read them. Return one that keeps no rows.",
        )
    if _rests_on_size(test, played):
        return (
            Cause.UNPROTECTED_STATE,
            "The model reveals the number of rows: the attack fires for any added row.",
            OFFER_OF_REPLACE,
        )
    if played.candidate.attack.words in REFUSALS:
        return (
            Cause.DOMAIN,
            "One record decides whether training ends in an error, and the error gives it away.",
            "Clip or drop such records in place of refusing them.",
        )
    if planter.noiseless:
        return (
            Cause.NOISE,
            "The same table gave the same model twice, so no fresh noise hides a record.",
            "Train with a private algorithm, and check that its noise reaches the model.",
        )
    if game.weights:
        return (
            Cause.NOISE,
            f"From {game.weights.words}, the model gives away more of single records than the "
            "claim allows. A random start may hide them, but no accounting counts that.",
            _CHECK_TRAINING,
        )
    if played.candidate.is_single and game.kind is DISTANT and planter.bounds is None:
        return UNCLIPPED
    return (
        Cause.UNEXPLAINED,
        "The model remembers single records better than the claim allows. The final model alone "
        "cannot show why.",
        _CHECK_TRAINING,
    )
