"""Says what a contest of canaries showed, why a claim fell, and what was not tested."""

from collections.abc import Iterator
from dataclasses import dataclass

from dpaudit.audit.evidence import Design
from dpaudit.audit.model.games import Bounds, Kind
from dpaudit.audit.model.verdict import Contest, Played
from dpaudit.audit.report import Cause

_TRAINING = "If it is DP-SGD, `dpaudit training` names the step at fault."


@dataclass(frozen=True)
class Habits:
    """What two runs on the same table show of the training function."""

    repeats_itself: bool
    """Both gave the same model."""
    seeds_itself: bool
    """Both asked for the same seed."""


def accuse(contest: Contest, habits: Habits, bounds: Bounds) -> None:
    """Turn a refutation, if there is one, into a finding."""
    for played in contest.played:
        if not played.ruling.refuted:
            continue
        game = played.pilot.game
        cause, message, remedy = _diagnosis(contest, played, habits, bounds)
        if game.kind is Kind.DISTANT and bounds is None:
            remedy += " If the claim covers only features within a range, give --bounds LO HI."
        coin = "chose between two records" if game.tails else "included or omitted it"
        witness = {
            "summary": f"{game}, in {played.runs:,} runs; for each one, a fair coin {coin}",
            **played.details(),
        }
        contest.judge.accuse(played.ruling, cause, message, remedy, witness)


def is_complete(contest: Contest, habits: Habits) -> bool:
    """False where the signs point to a leak that there were too few runs to prove."""
    noiseless = habits.repeats_itself and any(one.pilot.strength > 1 for one in contest.played)
    return not (noiseless or any(played.flawless for played in contest.played))


def cautions(contest: Contest, habits: Habits) -> Iterator[str]:
    """Warnings that the verdict alone would hide."""
    if habits.seeds_itself and not contest.trainer.keep_seeds:
        yield (
            "The function fixes a random seed. Whoever knows it can subtract any noise that "
            "follows from it, and then no ε holds: remove it before you release a model. "
            "This audit gave each run another seed; --keep-seeds tests the function as written."
        )
    refuted = any(played.ruling.refuted for played in contest.played)
    if not refuted and not is_complete(contest, habits):
        yield (
            "The model shows no sign of noise that hides a canary, but there were too few runs to "
            "refute so large a claim. Ten times as many --runs add about 2.3 to the bound on ε."
        )


def notes(contest: Contest) -> Iterator[str]:
    """How the bound came about."""
    for played in contest.played:
        trials = (
            "Each run was an independent trial"
            if played.design is Design.INDEPENDENT
            else "The bound rests on the count of right guesses, and the intervals only describe"
        )
        yield (
            f"The verdict and the bound on ε come from {played.pilot.game} in {played.runs:,} "
            f"fresh {'run' if played.runs == 1 else 'runs'}, and not from real records. {trials}."
        )
    if not any(played.ruling.could_refute for played in contest.played):
        yield "This claim needs more --runs: ten times as many add about 2.3 to the ceiling."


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
    if habits.seeds_itself and contest.trainer.keep_seeds and habits.repeats_itself:
        return (
            Cause.RANDOMNESS,
            "The function seeds itself, so the same table always gives the same model.",
            "Draw the noise from a secret seed. Without --keep-seeds, the audit tests the rest.",
        )
    if habits.repeats_itself:
        return (
            Cause.NOISE,
            "The same table gave the same model twice, so no fresh noise hides a record.",
            "Train with a private algorithm, and check that its noise reaches the model.",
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
        f"Check that training adds the noise, and clips, as its accounting assumes. {_TRAINING}",
    )
