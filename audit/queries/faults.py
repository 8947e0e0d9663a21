"""The faults of a query service, in words."""

from dataclasses import dataclass
from typing import Any

from dpaudit.attacks.queries.averaging import Wording
from dpaudit.audit.core.judge import Ruling
from dpaudit.audit.core.report import Cause
from dpaudit.audit.queries.contest import Outcome
from dpaudit.audit.queries.conversation import Persistence


@dataclass(frozen=True)
class Kind:
    cause: Cause
    message: str
    remedy: str


@dataclass(frozen=True)
class Fault:
    kind: Kind
    ruling: Ruling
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

SMALL_NOISE = Kind(Cause.NOISE, "The noise is too small: one answer alone beats the claim.", _SCALE)
NO_NOISE = Kind(
    Cause.NOISE,
    "The answers carry no noise, so one alone beats the claim. Rounding and a least size of query "
    "do not hide a row from someone who knows the others.",
    _SCALE,
)
EXACT_FOR_SOME_SUMS = Kind(
    Cause.NOISE,
    "Some true sums always get the same answer, while others get noise, so the answer shows "
    "whether the sum is one of them.",
    "Add the noise whatever the true sum is, 0 included. Round or suppress only the noisy value.",
)
NOISE_BELOW_DECLARED = Kind(
    Cause.NOISE, "The noise is too small for the ε that each query is said to spend.", _SCALE
)
REPEATED_NOISE = Kind(
    Cause.RANDOMNESS,
    "Every opening gives a query the same noise, so it can be learnt once and subtracted.",
    _FRESH,
)
CANCELLING_NOISE = Kind(
    Cause.RANDOMNESS, "The noise of different answers is related, and cancels between them.", _FRESH
)
TELLING_REFUSALS = Kind(
    Cause.UNPROTECTED_STATE,
    "Whether the service refuses depends on the secret values, and that choice has no noise.",
    "Decide on refusals from the query, the budget and noisy values only.",
)
TELLING_WORDS = Kind(
    Cause.UNPROTECTED_STATE,
    "The text or the type of a refusal depends on the secret values, and has no noise.",
    "Refuse in the same words whatever the values are. Put no true answer in an error.",
)
NO_CLIPPING = Kind(
    Cause.SENSITIVITY,
    "Values are not clipped to fixed bounds, so one large value shows through the noise.",
    "Clip each value to public bounds, and scale the noise to them. If no value can lie outside "
    "some bounds, give them with --bounds.",
)
REJECTED_VALUE = Kind(
    Cause.DOMAIN,
    "The service fails or refuses when one value is out of its range, which reveals that value.",
    "Clip such values instead. If none can occur, give the range with --bounds.",
)
_WHY_UNBOUNDED = {
    Wording.REPEAT: "repeated queries cancel the noise",
    Wording.REORDER: "the same rows in a new order count as a new query, and cancel the noise",
    Wording.REWORD: "queries that hold the row among different rows cancel the noise",
    Wording.RESIZE: "queries of other sizes are still answered, and cancel the noise",
    Wording.DIFFERENCE: "differences between queries cancel the noise",
    Wording.SWAP: "differences between queries cancel the noise",
}


def overspending(wording: Wording, persistence: Persistence, refuses: bool) -> Kind:
    """Composition, with the way round the budget that worked."""
    if persistence.waits:
        why = "it renews itself as time passes"
    elif persistence.retries:
        why = "the service answers again after refusing"
    elif refuses and wording is not Wording.RESIZE:
        why = "the service refuses only after it has given more answers than the claim pays for"
    else:
        why = _WHY_UNBOUNDED[wording]
    return Kind(Cause.COMPOSITION, f"The budget is not enforced: {why}.", _CHARGE)


OVERSPENT_AT_ONCE = Kind(
    Cause.COMPOSITION,
    "The budget is not enforced: the service answers a query that costs more than the total.",
    _CHARGE,
)
RECONSTRUCTED = Kind(
    Cause.COMPOSITION,
    "The budget is not enforced: together, the answers give away secrets planted in the rows.",
    _CHARGE,
)


def fault(kind: Kind, outcome: Outcome) -> Fault:
    """The witness holds planted values only."""
    plan = outcome.attack.plan
    summary = f"row {plan.row} set to {plan.low:g} or {plan.high:g}, then {plan}"
    witness = {
        "summary": summary,
        "row": plan.row,
        "low": plan.low,
        "high": plan.high,
        "queries": plan.length,
        "query_size": plan.size,
        "wording": plan.wording.name.lower(),
        "statistic": outcome.attack.statistic,
    }
    return Fault(kind, outcome.ruling, witness)
