"""Says what a contest of canaries showed, why a claim fell, and what was not tested."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from scipy import special

from dpaudit import theory
from dpaudit.audit.core.evidence import Design
from dpaudit.audit.core.report import Cause
from dpaudit.audit.model.contest import Contest, Played
from dpaudit.audit.model.games import Kind
from dpaudit.audit.model.planting import Bounds
from dpaudit.audit.model.search import REFUSALS

_USUAL_DELTA = 1e-5
# With more runs the search tries more games, and each look has a smaller share of the budget.
_SEARCH_RUNS, _SPARE_RUNS = 40, 1.5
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
        chance = (
            "each drew one at random"
            if game.kind is Kind.STORED
            else f"for each one, a fair coin {coin}"
        )
        witness = {
            "summary": f"{game}, in {runs}; {chance}",
            **played.details(),
        }
        contest.judge.accuse(played.ruling, cause, message, remedy, witness)


def doubts(contest: Contest, habits: Habits) -> Iterator[str]:
    """Signs of a leak that there were too few runs to prove, and the runs that are lacking."""
    if contest.refuted:
        return
    noiseless = habits.repeats_itself and any(one.pilot.strength > 1 for one in contest.played)
    if noiseless or any(played.flawless for played in contest.played):
        yield (
            "The model shows no sign of noise that hides a canary, but there were too few runs to "
            "refute so large a claim. Ten times as many --runs add about 2.3 to the bound on ε."
        )
    elif suggested := _suggested_epsilon(contest):
        yield (
            f"From known initial weights, the canaries stand out as Gaussian noise with ε ≈ "
            f"{suggested:.2g} would let them, though these runs cannot prove it. Give more --runs, "
            "or test the noise itself with `dpaudit training`."
        )
    if needed := runs_needed(contest):
        yield f"To clear this claim, give --runs {needed}."
    elif not contest.played:
        yield "No game with canaries could be judged. Give more --runs, or --bounds LO HI."


def runs_needed(contest: Contest) -> int | None:
    """The `--runs` that could clear the claim, where these could not and more would help."""
    on_claim = [one for one in contest.played if not one.pilot.game.fixes_weights]
    if contest.refuted or contest.design is Design.ONE_RUN:
        return None
    if any(one.ruling.can_clear for one in on_claim):
        return None
    shortfall = min((one.ruling.shortfall for one in on_claim), default=math.inf)
    if math.isinf(shortfall):
        return None
    return int(float(f"{_SEARCH_RUNS + _SPARE_RUNS * shortfall * contest.runs:.2g}"))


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
    if game.kind is Kind.STORED:
        return (
            Cause.UNPROTECTED_STATE,
            f"The model that the function returns holds training rows, in {game.stored_in}.",
            "Whoever receives the model can read them. Return one that keeps no rows.",
        )
    if contest.rests_on_size(played):
        return (
            Cause.UNPROTECTED_STATE,
            "The model reveals the number of rows: the attack fires for any added row.",
            "If the size of the table is public, --neighbours replace may be what you mean.",
        )
    if len(game) == 1 and played.pilot.threshold.words in REFUSALS:
        return (
            Cause.DOMAIN,
            "One record decides whether training ends in an error, and the error gives it away.",
            "Clip or drop such records in place of refusing them.",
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
