"""What a guarantee allows an attacker, and where it protects less than it seems to."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from dpaudit.audit.accounting.rounding import percent_up, rounded_down, rounded_up
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.render.text import percent
from dpaudit.theory import Curve, checks, compare_composition, compose
from dpaudit.theory.composition import CompositionBounds
from dpaudit.theory.schedule import checked_phases
from dpaudit.theory.sgd import exposure

_FPRS = (1e-4, 1e-3, 0.01, 0.1)
_BASELINES = (1e-6, 1e-4, 0.01, 0.5)
_DELTAS = (1e-5, 1e-6, 1e-9)
_PRIOR, _FPR_FLOOR = 0.01, 1e-3
# δ·n above this is not "far below 1/n".
_MOST_EXPOSED = 0.01
# This δ is too large for any data set of more than ten records.
_LARGE_DELTA = 1e-3
_CERTAIN_GUESS, _CERTAIN_BELIEF = 0.99, 0.95
# The privacy loss that turns the default prior into a near certain belief.
_CERTAIN_LOSS = math.log(_CERTAIN_BELIEF / (1 - _CERTAIN_BELIEF) * (1 - _PRIOR) / _PRIOR)
_UNITS = ("record", "person")


class Caution(NamedTuple):
    """A warning. `kind` is "delta", "unit" or "certainty"."""

    kind: str
    message: str


@dataclass(frozen=True)
class Posterior:
    """The most that a belief in membership can become, from `prior`.

    `any_output` is 1 unless δ is 0. `precision` bounds every attack whose FPR is at least `fpr`.
    """

    prior: float
    any_output: float
    fpr: float
    precision: float


@dataclass(frozen=True)
class Risk:
    """A guarantee's risks, for `group` records over `releases` releases.

    `tpr`, `epsilon`, `bayes_risk` and `attack_success` answer the questions that were asked, and
    are None otherwise. The tables pair an FPR, a baseline or a δ with its bound.
    """

    claim: Claim
    unit: str
    group: int
    releases: int
    advantage: float
    fpr: float | None
    tpr: float | None
    at_delta: float | None
    epsilon: float | None
    prior: float | None
    bayes_risk: float | None
    baseline: float | None
    attack_success: float | None
    posterior: Posterior
    tpr_table: tuple[tuple[float, float], ...]
    success_table: tuple[tuple[float, float], ...]
    epsilon_table: tuple[tuple[float, float], ...]
    composition: CompositionBounds | None
    exposed_records: float | None
    warnings: tuple[Caution, ...]

    def to_dict(self) -> dict[str, Any]:
        """The risks as data, without the questions that were not asked."""
        data = {"format": 1, **asdict(self), "claim": self.claim.to_dict()}
        data["warnings"] = [warning._asdict() for warning in self.warnings]
        return {key: value for key, value in data.items() if value is not None}


def assess_risk(
    claim: Claim,
    *,
    fpr: float | None = None,
    at_delta: float | None = None,
    prior: float | None = None,
    baseline: float | None = None,
    records: int | None = None,
    unit: str | None = None,
    records_per_person: int | None = None,
    group: int = 1,
    releases: int = 1,
) -> Risk:
    """Every risk that a claim allows, with warnings.

    Args:
        fpr: Also give the largest TPR at this FPR.
        at_delta: Also give ε at this δ.
        prior: Also give the least error, and the posterior, from this belief in membership.
        baseline: Also give the success of reconstruction, from this chance without the release.
        records: The size of the data set, against which δ is checked.
        unit: What the guarantee protects: "record", or "person" with all their records.
        records_per_person: The most records that one person has.
        group: Give the risks for so many units at once, such as relatives.
        releases: Give the risks of so many releases, each with this guarantee.
    """
    unit = _checked_unit(claim, unit)
    records = None if records is None else checks.count("records", records, 1)
    releases, group = checks.count("releases", releases, 1), checks.count("group", group, 1)
    if at_delta is None and claim.epsilon is None and claim.delta:
        at_delta = claim.delta
    curve = compose([(claim.curve, releases)]).group(group)
    outright = curve.tpr(0.0) if _may_expose(claim) else 0.0
    delta = max(outright, _quoted_delta(claim, at_delta))
    belief, floor = _PRIOR if prior is None else prior, fpr or _FPR_FLOOR
    bayes_risk = None if prior is None else curve.bayes_risk(prior)
    posterior = Posterior(belief, curve.posterior(belief), floor, curve.posterior(belief, floor))
    exposed = None if records is None else records * delta
    warnings = [
        _delta_warning(delta, records, own=delta == outright, combined=group * releases > 1),
        _unit_warning(curve, unit, records_per_person, group),
        certainty_warning(claim, curve),
    ]
    return Risk(
        claim=claim,
        unit=unit,
        group=group,
        releases=releases,
        advantage=curve.advantage(),
        fpr=fpr,
        tpr=None if fpr is None else curve.tpr(fpr),
        at_delta=at_delta,
        epsilon=None if at_delta is None else curve.epsilon(at_delta),
        prior=prior,
        bayes_risk=bayes_risk,
        baseline=baseline,
        attack_success=None if baseline is None else curve.attack_success(baseline),
        posterior=posterior,
        tpr_table=tuple((x, curve.tpr(x)) for x in _with(_FPRS, fpr)),
        success_table=tuple((x, curve.attack_success(x)) for x in _with(_BASELINES, baseline)),
        epsilon_table=_epsilon_table(curve, at_delta, records),
        composition=_composition(claim, releases, at_delta),
        exposed_records=exposed,
        warnings=tuple(warning for warning in warnings if warning),
    )


def _checked_unit(claim: Claim, unit: str | None) -> str:
    if unit is None:
        return "record" if claim.unit is None else "person"
    if unit not in _UNITS:
        raise InputError(
            f"The unit must be record or person, not {unit!r}. Say person if the guarantee covers "
            "all of one person's records together."
        )
    return unit


def _with(values: tuple[float, ...], asked: float | None) -> list[float]:
    return sorted({*values} if asked is None else {*values, asked})


def _may_expose(claim: Claim) -> bool:
    """Whether the guarantee itself lets a record be published outright, with some chance."""
    if claim.dpsgd is not None:
        return exposure(checked_phases(claim.dpsgd)) > 0
    return claim.epsilon is not None and claim.delta > 0


def _quoted_delta(claim: Claim, at_delta: float | None) -> float:
    """The δ at which a guarantee with no ε of its own is summed up, or else 0."""
    return (at_delta or 0.0) if claim.epsilon is None and claim.laplace is None else 0.0


def _suitable_delta(records: int) -> float:
    return float(rounded_down(_MOST_EXPOSED / records, 2))


def _epsilon_table(
    curve: Curve, at_delta: float | None, records: int | None
) -> tuple[tuple[float, float], ...]:
    deltas = (0.0, *_DELTAS) if records is None else (0.0, *_DELTAS, _suitable_delta(records))
    pairs = [(delta, curve.epsilon(delta)) for delta in _with(deltas, at_delta)[::-1]]
    return tuple((d, e) for d, e in pairs if math.isfinite(e) or d == at_delta)


def _composition(claim: Claim, releases: int, at_delta: float | None) -> CompositionBounds | None:
    if releases == 1:
        return None
    if at_delta is None:
        own = claim.delta * releases if claim.epsilon is not None else 0.0
        at_delta = min(own + _DELTAS[0], 0.5)
    return compare_composition([(claim.curve, releases)], at_delta)


def _delta_warning(
    delta: float, records: int | None, *, own: bool, combined: bool
) -> Caution | None:
    """`own` is whether δ belongs to the guarantee, rather than to a summary of it.

    `combined` is whether it covers several releases or a group.
    """
    total = " in total" if own and combined else ""
    name = f"δ = {delta:.3g}{total}"
    if records is None:
        if not own or delta < _LARGE_DELTA * (1 - 1e-9):
            return None
        return Caution(
            "delta",
            f"{name} is large: it lets a mechanism expose {percent_up(delta)} of the records "
            "outright. Keep δ far below 1 / (number of records).",
        )
    if (exposed := delta * records) <= _MOST_EXPOSED * (1 + 1e-9):
        return None
    count = f"{exposed:,.0f}" if exposed >= 100 else f"{exposed:.3g}"
    share = f"{count} of the {records:,} records" if exposed >= 1 else f"{count} records"
    who = "A mechanism with this δ" if own else "A mechanism known only by ε at this δ"
    remedy = "Use a δ of at most" if own else "Quote ε at a δ of at most"
    return Caution(
        "delta",
        f"{name} is not far below 1/n = {1 / records:.3g}. {who} may expose {share} outright, on "
        f"average. {remedy} {_suitable_delta(records):g}{total}.",
    )


def _unit_warning(curve: Curve, unit: str, per_person: int | None, group: int) -> Caution | None:
    if per_person is None:
        return None
    per_person = checks.count("records_per_person", per_person, least=1)
    if unit == "person" or per_person <= group:
        return None
    person = curve.group(-(-per_person // group))
    epsilon = person.epsilon(0.0)
    pure = f"ε is {rounded_up(epsilon)} and " if math.isfinite(epsilon) else ""
    return Caution(
        "unit",
        f"The guarantee protects one record, but a person has up to {per_person:,}. For that "
        f"person {pure}the advantage is {percent_up(person.advantage())}, not "
        f"{percent_up(curve.advantage())}. Limit each person's records and make the person the "
        "unit.",
    )


def certainty_warning(claim: Claim, curve: Curve) -> Caution | None:
    """Warns where the best guess on even odds, or a 1% suspicion, can become near certain."""
    suspicion = f"a {percent(_PRIOR)} suspicion"
    if (accuracy := (1 + curve.advantage()) / 2) >= _CERTAIN_GUESS:
        reach = f"From even odds, a guess can be right {percent_up(accuracy)} of the time"
    elif (belief := curve.posterior(_PRIOR, _FPR_FLOOR / 100)) >= _CERTAIN_BELIEF:
        reach = f"An attack that seldom fires can turn {suspicion} into {percent_up(belief)}"
    elif claim.epsilon is None and (share := curve.delta(_CERTAIN_LOSS)) > _DELTAS[0]:
        # δ(ε) is at most the chance that the loss exceeds ε. Rare sampling hides such a tail.
        reach = (
            f"For at least one member in {math.ceil(1 / share):,}, the release may turn "
            f"{suspicion} into over {_CERTAIN_BELIEF:.0%}"
        )
    else:
        return None
    return Caution(
        "certainty",
        f"This guarantee allows near certainty about membership. {reach}. {_remedy(claim)}, or do "
        "not rely on the guarantee alone.",
    )


def _remedy(claim: Claim) -> str:
    if claim.epsilon is None:
        return "Add more noise" if claim.laplace is None else "Lower ε"
    if claim.delta < _LARGE_DELTA:
        return "Lower ε"
    return "Lower ε and δ" if claim.epsilon else "Lower δ"
