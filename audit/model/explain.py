"""Says what a contest of canaries showed, why a claim fell, and what was not tested."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from scipy import special

from dpaudit import theory
from dpaudit.audit.evidence import Design
from dpaudit.audit.model.contest import Contest, Played
from dpaudit.audit.model.games import Kind
from dpaudit.audit.model.planting import Bounds
from dpaudit.audit.report import Cause

_USUAL_DELTA = 1e-5
_CHECK_TRAINING = (
    "Check that training adds the noise, and clips, as its accounting assumes. If it is DP-SGD, "
    "`dpaudit training` names the step at fault."
)


@dataclass(frozen=True)
class Habits:
    """What two runs on the same table show of the training function."""

    repeats_itself: bool
    """Both gave the same model."""


def accuse(contest: Contest, habits: Habits, bounds: Bounds) -> None:
    """Turn a refutation, if there is one, into a finding."""
    for played in contest.played:
        if not played.ruling.refuted:
            continue
        game = played.pilot.game
        cause, message, remedy = _diagnosis(contest, played, habits, bounds)
        if game.kind is Kind.DISTANT and bounds is None and not game.fixes_weights:
            remedy += " If the claim covers only features within a range, give --bounds LO HI."
        coin = "chose between two records" if game.tails else "included or omitted it"
        runs = f"{played.runs:,} runs" + " from the same initial weights" * game.fixes_weights
        witness = {
            "summary": f"{game}, in {runs}; for each one, a fair coin {coin}",
            **played.details(),
        }
        contest.judge.accuse(played.ruling, cause, message, remedy, witness)


def is_complete(contest: Contest, habits: Habits) -> bool:
    """False where the signs point to a leak that there were too few runs to prove."""
    noiseless = habits.repeats_itself and any(one.pilot.strength > 1 for one in contest.played)
    return not (noiseless or any(played.flawless for played in contest.played))


def cautions(contest: Contest, habits: Habits) -> Iterator[str]:
    """Warnings that the verdict alone would hide."""
    if not contest.refuted and not is_complete(contest, habits):
        yield (
            "The model shows no sign of noise that hides a canary, but there were too few runs to "
            "refute so large a claim. Ten times as many --runs add about 2.3 to the bound on ε."
        )
    elif not contest.refuted and (suggested := _suggested_epsilon(contest)):
        yield (
            f"From known initial weights, the canaries stand out as Gaussian noise with ε ≈ "
            f"{suggested:.2g} would let them, though these runs cannot prove it. Give more --runs, "
            "or test the noise itself with `dpaudit training`."
        )


def notes(contest: Contest) -> Iterator[str]:
    """How the bound came about."""
    for played in contest.played:
        game = played.pilot.game
        runs = f"{played.runs:,} fresh {'run' if played.runs == 1 else 'runs'}"
        runs += " from the same initial weights" * game.fixes_weights
        trials = (
            "Each run was an independent trial"
            if played.design is Design.INDEPENDENT
            else "What counts is the number of right guesses, and the intervals only describe"
        )
        yield f"The verdict rests on {game} in {runs}, and not on real records. {trials}."
    if any(played.pilot.game.fixes_weights for played in contest.played):
        yield "Runs from the same initial weights test the training, and give no bound on ε."
    if not any(played.ruling.could_refute for played in contest.played):
        yield "This claim needs more --runs: ten times as many add about 2.3 to the ceiling."


def _suggested_epsilon(contest: Contest) -> float | None:
    """ε if the noise is Gaussian, as DP-SGD's is, where that is above the claim. No verdict."""
    claim = contest.judge.claim
    assert claim is not None
    delta = claim.delta or _USUAL_DELTA
    for played in contest.played:
        if played.pilot.game.fixes_weights:
            # At most this standard error (Birnbaum and Klose, 1957).
            error = 0.5 / math.sqrt(min(len(played.heads), len(played.tails)))
            mu = math.sqrt(2) * float(special.ndtri(max(played.auc - 3 * error, 0.5)))
            if mu and (epsilon := theory.gdp(mu).epsilon(delta)) > claim.curve.epsilon(delta):
                return epsilon
    return None


def _diagnosis(
    contest: Contest, played: Played, habits: Habits, bounds: Bounds
) -> tuple[Cause, str, str]:
    game = played.pilot.game
    if contest.rests_on_size(played):
        return (
            Cause.UNPROTECTED_STATE,
            "The model reveals the number of rows: the attack fires for any added row.",
            "If the size of the table is public, --neighbours replace may be what you mean.",
        )
    if habits.repeats_itself:
        return (
            Cause.NOISE,
            "The same table gave the same model twice, so no fresh noise hides a record.",
            "Train with a private algorithm, and check that its noise reaches the model.",
        )
    if game.fixes_weights:
        return (
            Cause.NOISE,
            "From known initial weights, the model gives away single records. Its random start "
            "may hide them, but no accounting counts that.",
            _CHECK_TRAINING,
        )
    if len(game) == 1 and game.kind is Kind.DISTANT and bounds is None:
        return (
            Cause.SENSITIVITY,
            "One extreme record changes the model by more than any noise hides.",
            "Clip each record's influence, and take no scale, bound or norm from the data.",
        )
    return (
        Cause.UNEXPLAINED,
        "The model remembers single records better than the claim allows. The final model alone "
        "cannot show why.",
        _CHECK_TRAINING,
    )
