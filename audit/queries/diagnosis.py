"""Names the cause of a service's fault, and estimates what its answers spend. Neither refutes."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dpaudit import theory
from dpaudit.attacks import roc
from dpaudit.attacks.queries import averaging
from dpaudit.attacks.queries.averaging import QueryGame, RowReadings, Wording
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.judge import Ruling
from dpaudit.audit.core.report import Cause
from dpaudit.audit.engine.goal import trials_to_refute
from dpaudit.audit.queries.candidates import Confirmed
from dpaudit.audit.queries.client import Client
from dpaudit.audit.queries.service import Persistence
from dpaudit.audit.queries.survey import Freshness, Survey

_FEWEST_PASSES, _FEWEST_ALIKE = 5, 20


class QueryTest(StrEnum):
    """Where two find one cause, the later one is reported: the claim says more than a premise."""

    DECLARED = "the declared noise"
    PAID = "the answers that are paid for"
    ONE = "one answer"
    MANY = "many answers"
    FAR = "a far value"


class _Explanation(NamedTuple):
    cause: Cause
    message: str
    remedy: str


class ServiceFault(NamedTuple):
    ruling: Ruling
    kind: _Explanation
    witness: dict[str, Any]


_CHARGE = (
    "Charge every fresh answer to one budget, for example with dpaudit.Ledger, and refuse for good "
    "once it is spent."
)
_SCALE = "Give each answer noise of scale (upper bound - lower bound) / its ε."
_FRESH = (
    "Draw independent noise for each new answer, from a generator that no seed or query fixes. "
    "Draw any secret key inside `open`."
)

SMALL_NOISE = _Explanation(
    Cause.NOISE, "The noise is too small: one answer alone beats the claim.", _SCALE
)
NO_NOISE = _Explanation(
    Cause.NOISE,
    "The answers carry no noise, so one alone beats the claim. Rounding and a least size of query "
    "do not hide a row from someone who knows the others.",
    _SCALE,
)
EXACT_FOR_SOME_SUMS = _Explanation(
    Cause.NOISE,
    "Some true sums always get the same answer, while others get noise, so the answer shows "
    "whether the sum is one of them.",
    "Add the noise whatever the true sum is, 0 included. Round or suppress only the noisy value.",
)
NOISE_BELOW_DECLARED = _Explanation(
    Cause.NOISE, "The noise is too small for the ε that each query is said to spend.", _SCALE
)
REPEATED_NOISE = _Explanation(
    Cause.RANDOMNESS,
    "Every opening gives a query the same noise, so it can be learnt once and subtracted.",
    _FRESH,
)
CANCELLING_NOISE = _Explanation(
    Cause.RANDOMNESS, "The noise of different answers is related, and cancels between them.", _FRESH
)
TELLING_REFUSALS = _Explanation(
    Cause.UNPROTECTED_STATE,
    "Whether the service refuses depends on the secret values, and that choice has no noise.",
    "Decide on refusals from the query, the budget and noisy values only.",
)
TELLING_WORDS = _Explanation(
    Cause.UNPROTECTED_STATE,
    "The text or the type of a refusal depends on the secret values, and has no noise.",
    "Refuse in the same words whatever the values are. Put no true answer in an error.",
)
NO_CLIPPING = _Explanation(
    Cause.SENSITIVITY,
    "Values are not clipped to fixed bounds, so one large value shows through the noise.",
    "Clip each value to public bounds, and scale the noise to them. If no value can lie outside "
    "some bounds, give them with --bounds.",
)
REJECTED_VALUE = _Explanation(
    Cause.DOMAIN,
    "The service fails or refuses when one value is out of its range, which reveals that value.",
    "Clip such values instead. If none can occur, give the range with --bounds.",
)
OVERSPENT_AT_ONCE = _Explanation(
    Cause.COMPOSITION,
    "The budget is not enforced: the service answers a query that costs more than the total.",
    _CHARGE,
)
RECONSTRUCTED = _Explanation(
    Cause.COMPOSITION,
    "The budget is not enforced: together, the answers give away secrets planted in the rows.",
    _CHARGE,
)
_WHY_UNBOUNDED = {
    Wording.REPEAT: "repeated queries cancel the noise",
    Wording.REORDER: "the same rows in a new order count as a new query, and cancel the noise",
    Wording.REWORD: "queries that hold the row among different rows cancel the noise",
    Wording.RESIZE: "queries of other sizes are still answered, and cancel the noise",
    Wording.DIFFERENCE: "differences between queries cancel the noise",
    Wording.SWAP: "differences between queries cancel the noise",
}


def faults(
    refuted: Mapping[QueryTest, Confirmed], client: Client, survey: Survey, paid: int | None
) -> list[ServiceFault]:
    """One for each cause. `paid` is how many answers the claim pays for at the declared ε."""
    found: dict[Cause, ServiceFault] = {}
    for test in (test for test in QueryTest if test in refuted):
        game, statistic = refuted[test].game, refuted[test].statistic
        seen, kind = client.history[game], _overspending(game, client.persistence)
        if test is QueryTest.FAR:
            rejected = statistic in (averaging.REFUSALS, averaging.WORDS)
            kind = REJECTED_VALUE if rejected else NO_CLIPPING
        elif shown := _shown_by(game, statistic, seen, survey.noise):
            kind = shown
        elif test is QueryTest.ONE and paid == 0 and not found:
            kind = OVERSPENT_AT_ONCE
        elif test in (QueryTest.ONE, QueryTest.DECLARED):
            small = SMALL_NOISE if test is QueryTest.ONE else NOISE_BELOW_DECLARED
            kind = EXACT_FOR_SOME_SUMS if _noise_on_one_side(seen) else small
        elif game.answered.length <= (paid or 0):
            kind = NOISE_BELOW_DECLARED
        elif found and ((game.limit and paid is None) or not look_independent(seen)):
            continue  # Too little noise may explain it.
        found[kind.cause] = ServiceFault(refuted[test].ruling, kind, _witness(game, statistic))
    return list(found.values())


def _shown_by(
    game: QueryGame, statistic: str, seen: RowReadings, noise: Freshness
) -> _Explanation | None:
    """Faults that any test may run into."""
    if statistic in (averaging.REFUSALS, averaging.WORDS):
        return TELLING_REFUSALS if statistic == averaging.REFUSALS else TELLING_WORDS
    if noise is not Freshness.FRESH:
        return REPEATED_NOISE if noise is Freshness.REPEATED else NO_NOISE
    if game.wording.paired and np.allclose(seen.errors[:, 0], 0):
        return CANCELLING_NOISE
    cancels = averaging.dependence(seen.filled, seen.high) < 0.85 - 3 * math.sqrt(2 / len(seen))
    # A service that never refuses is at fault whatever its noise.
    return CANCELLING_NOISE if cancels and game.limit else None


def _overspending(game: QueryGame, persistence: Persistence) -> _Explanation:
    """Composition, with the way round the budget that worked."""
    if persistence.waits:
        why = "it renews itself as time passes"
    elif persistence.retries:
        why = "the service answers again after refusing"
    elif game.limit and game.wording is not Wording.RESIZE:
        why = "the service refuses only after it has given more answers than the claim pays for"
    else:
        why = _WHY_UNBOUNDED[game.wording]
    return _Explanation(Cause.COMPOSITION, f"The budget is not enforced: {why}.", _CHARGE)


def _witness(game: QueryGame, statistic: str) -> dict[str, Any]:
    """It holds planted values only, and no word of a refusal."""
    return {
        "summary": f"row {game.row} set to {game.low:g} or {game.high:g}, then {game}",
        "row": game.row,
        "low": game.low,
        "high": game.high,
        "queries": game.length,
        "query_size": game.size,
        "wording": game.wording.name.lower(),
        "statistic": statistic,
    }


def _noise_on_one_side(seen: RowReadings) -> bool:
    """Whether one of the row's values always gives one first answer, and the other gives many."""
    sides = [side[~np.isnan(side)] for side in seen.sides(seen.values[:, 0])]
    if min(map(len, sides)) < _FEWEST_ALIKE:
        return False
    commonest = [np.unique(side, return_counts=True)[1].max() / len(side) for side in sides]
    return bool(max(commonest) == 1 and min(commonest) < 0.75)


def look_independent(seen: RowReadings) -> bool:
    """False where the answers share noise, as those from one noisy copy of the data do."""
    chance = math.sqrt(2 / len(seen))
    return averaging.dependence(seen.filled.clip(0, 1), seen.high) < 1.05 + 2 * chance


def suggested_epsilon(seen: RowReadings, delta: float, caution: float = 3) -> float:
    """The answers' summed ε, read from how often they pass the higher value; less at δ > 0.

    It is lowered by `caution` standard errors. Chance passes 3 of them 1 time in 700.
    """
    passed = seen.values >= 1
    # Each answer counts for itself, since some may be refused or may leave the row out.
    passes = passed.sum(axis=0)
    passed = passed[:, passes >= max(_FEWEST_PASSES, passes.max() / 10)]
    high, low = passed[seen.high], passed[~seen.high]
    if not (high.any() and low.any()):
        return 0.0
    rates, error = passed.mean(axis=0), math.sqrt(1 / len(high) + 1 / len(low))
    # Unlike the log of a ratio, this has no bias to add up over many answers. It is tanh(ε / 2).
    contrast = np.sum((high.mean(axis=0) - low.mean(axis=0)) / (2 * rates))
    contrast -= caution * error * math.sqrt(np.sum((1 - rates) / rates)) / 2
    total = 2 * math.atanh(np.clip(contrast / len(rates), 0, 1 - 1e-9)) * len(rates)
    return min(total, theory.gdp(max(_separation(seen) - caution * error, 0)).epsilon(delta))


def runs_for_excess(seen: RowReadings, claim: Claim, level: float) -> float:
    """How many runs a refutation would take if the scores were Gaussian."""
    fprs = np.geomspace(1e-5, 0.3, 10)
    rates = zip(special.ndtr(special.ndtri(fprs) + _separation(seen)), fprs, strict=True)
    return 2 * min(trials_to_refute(claim.curve, level, *pair) or math.inf for pair in rates)


def _separation(seen: RowReadings) -> float:
    """The μ of two Gaussians with the same AUC."""
    statistics = averaging.statistics(seen)
    scores = (statistics[name](seen) for name in (averaging.LIKELIHOOD, averaging.MEAN))
    auc = max(roc.auc(*seen.sides(some)) for some in scores)
    return float(math.sqrt(2) * special.ndtri(np.clip(auc, 0.5, 1 - 1e-9)))
