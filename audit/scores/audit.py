"""The audit of membership scores that any other system produced."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dpaudit.attacks import roc
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.evidence import Counts, Design, Scores
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.judge.independent import measure
from dpaudit.audit.core.judge.power import MARGIN
from dpaudit.audit.core.judge.ruling import Ruling, Standard
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.ranks import rank_plot
from dpaudit.audit.core.report import Basis, Cause, Measurement, Report, Verdict
from dpaudit.audit.core.roc_plot import measured_roc, roc_plot
from dpaudit.audit.runtime.clock import stoppable, timed

_LOW_FPRS = (0.01, 0.001)
_FALSE_POSITIVES_NEEDED = 10
# In standard deviations of the AUC by chance: about 1 in 100, and 1 in 100,000.
_PERHAPS_REVERSED, _CLEARLY_REVERSED = 2.33, 4.26
_REVERSED_AUC = 0.48

_ASSUMED = {
    Design.INDEPENDENT: "That each score comes from its own fresh run, with an attack fixed first.",
    Design.ONE_RUN: "That each canary had its own fair coin, which the attack did not see.",
    Design.OBSERVATIONAL: "That members and non-members come from the same population.",
}


@timed("scores")
def audit_scores(
    scores: ArrayLike,
    member: ArrayLike,
    claim: Claim | None = None,
    *,
    design: str,
    delta: float = 0.0,
    lower_is_member: bool = False,
    confidence: float = 0.95,
    seed: int | None = None,
    time_limit: float | None = None,
) -> Report:
    """Judge membership scores against a claim.

    Args:
        scores: One score per trial, higher meaning "member".
        member: True or 1 where the record was really used.
        claim: Without one, the report has figures and no verdict.
        design: `independent` (a fresh run per score), `one-run` (canaries included by their own
            fair coins) or `observational` (one given model; no verdict).
        delta: The δ at which ε is bounded where there is no claim.
        lower_is_member: Set it for scores such as a loss.
        confidence: A true claim is called violated at most 1 - `confidence` of the time.
        seed: Breaks ties in the one-run design. The default is 0, so equal input gives an equal
            report.
        time_limit: Seconds after which the audit gives up, and is inconclusive.
    """
    judge = Judge(claim, confidence=confidence, seed=0 if seed is None else seed, delta=delta)
    evidence = _evidence(scores, member, checked_design(design), lower_is_member)
    attack = "negated score" if lower_is_member else "score"
    observed = None
    if evidence.design is Design.OBSERVATIONAL:
        observed = list(_rates_at_low_fpr(evidence, judge, attack))
        if claim is not None:
            _doubt_observed(evidence, judge)
    elif (ruling := _weighed(evidence, judge, attack)).refuted:
        judge.accuse(
            ruling,
            Cause.UNEXPLAINED,
            "The scores tell members from non-members better than the claim allows. "
            "Scores alone cannot show why.",
            "Check that the experiment follows the stated design. Then run `dpaudit training` or "
            "`dpaudit mechanism` on the code to find the cause.",
            {"summary": f"the {evidence.design} scores as given", "design": evidence.design},
        )
    elif claim is not None:
        _doubt_ties(evidence, ruling, judge)
        _doubt_direction(evidence, judge, lower_is_member)

    sides = evidence.members, evidence.non_members
    auc, advantage = roc.auc(*sides), roc.advantage(*sides)
    named = {"members": evidence.members, "non-members": evidence.non_members}
    plots = [rank_plot("Scores on both sides", f"the {attack}", named)]
    if observed is not None:
        plots.insert(
            0, roc_plot(claim.curve if claim else None, measured_roc(evidence, judge.level(1)))
        )
    report = judge.report(
        "scores",
        runs=sum(map(len, sides)),
        auc=auc,
        observed=observed,
        untested=["Attacks stronger than the one behind these scores.", _ASSUMED[evidence.design]],
        details={"design": evidence.design, "advantage": advantage},
        plots=plots,
        provenance=record(design=design, lower_is_member=lower_is_member),
    )
    warnings = (*_orientation(evidence, report, lower_is_member), *_cautions(evidence, claim))
    return replace(report, warnings=warnings, notes=tuple(_notes(evidence, report, advantage)))


def checked_design(design: str) -> Design:
    """The design with this name."""
    if design not in list(Design):
        raise InputError(f"Unknown design {design!r}. Choose from: {', '.join(Design)}.")
    return Design(design)


def _evidence(
    scores: ArrayLike, member: ArrayLike, design: Design, lower_is_member: bool
) -> Scores:
    try:
        values, labels = np.asarray(scores, dtype=np.float64), np.asarray(member, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"Scores must be numbers, and member 0 or 1: {error}") from error
    if values.ndim != 1 or values.shape != labels.shape:
        raise InputError(
            f"Give one score and one member label per trial, but their shapes are {values.shape} "
            f"and {labels.shape}."
        )
    if values.size == 0:
        raise InputError("There are no scores. Give some of members and some of non-members.")
    if (missing := np.flatnonzero(np.isnan(values))).size:
        raise InputError(
            f"{missing.size:,} scores are NaN, the first at index {missing[0]}. Leaving them out "
            "could hide a leak, so give each one a number."
        )
    if (other := np.flatnonzero((labels != 0) & (labels != 1))).size:
        raise InputError(f"member must be 0 or 1, but is {labels[other[0]]:g} at index {other[0]}.")
    values = -values if lower_is_member else values
    return Scores(values[labels == 1], values[labels == 0], design)


def _rates_at_low_fpr(evidence: Scores, judge: Judge, attack: str) -> Iterator[Measurement]:
    tail = judge.level(1) / 2
    unjudged = Standard(None, None, Basis.CLAIM, judge.delta)
    for fpr in _LOW_FPRS:
        threshold = roc.threshold_at_fpr(evidence.non_members, fpr)
        counts = Counts(
            int(roc.count_above(evidence.members, threshold)),
            len(evidence.members),
            int(roc.count_above(evidence.non_members, threshold)),
            len(evidence.non_members),
        )
        name = f"{attack} above the threshold that aims at an FPR of {fpr * 100:g}%"
        yield measure(name, counts, unjudged, tail, tail)


def _weighed(scores: Scores, judge: Judge, attack: str) -> Ruling:
    with stoppable():
        return judge.weigh(scores, share=1, attack=attack)


def _weighed_aside(scores: Scores, judge: Judge) -> Ruling:
    """A ruling that spends none of the audit's budget, and so can only cast doubt."""
    aside = Judge(judge.claim, confidence=judge.confidence, seed=judge.seed)
    return _weighed(scores, aside, "")


def _negated(scores: Scores) -> Scores:
    return Scores(-scores.members, -scores.non_members, scores.design)


def _doubt_ties(evidence: Scores, ruling: Ruling, judge: Judge) -> None:
    """The ceiling supposes that a threshold can fall between any two trials. Ties prevent that."""
    assert judge.claim is not None
    ordered = np.sort(np.concatenate([evidence.members, evidence.non_members]))
    lowest, highest = np.split(ordered, [len(evidence.non_members)])
    if ordered[0] == ordered[-1]:
        what = "Every score is the same, so this attack could not have found anything."
    elif lowest[-1] < highest[0] or not ruling.can_clear:
        return
    else:
        best = _weighed_aside(Scores(highest, lowest, evidence.design), judge)
        epsilon = judge.claim.epsilon
        if best.refuted and (epsilon is None or (best.epsilon_lower or 0.0) >= epsilon + MARGIN):
            return
        what = (
            "So many scores are equal that they could not have shown a clear violation, even had "
            "all the highest been members."
        )
    judge.cannot_clear(f"{what} Give scores that rank the trials, neither rounded nor clipped.")


def _doubt_direction(evidence: Scores, judge: Judge, lower_is_member: bool) -> None:
    """A few members with the lowest scores hardly move the AUC, and still break the claim."""
    if _weighed_aside(_negated(evidence), judge).refuted:
        judge.cannot_clear(
            "With their sign reversed, these scores do better than the claim allows. To judge "
            f"that, {'drop' if lower_is_member else 'add'} --lower-is-member."
        )


def _doubt_observed(evidence: Scores, judge: Judge) -> None:
    as_trials = replace(evidence, design=Design.INDEPENDENT)
    if any(_weighed_aside(scores, judge).refuted for scores in (as_trials, _negated(as_trials))):
        judge.cannot_clear(
            "These scores tell members from non-members better than the claim allows. That is a "
            "leak, or the two groups differ in some other way. The one-run or independent design "
            "would settle it."
        )


def _orientation(evidence: Scores, report: Report, lower_is_member: bool) -> Iterator[str]:
    """Scores that are the wrong way round look like no leak at all, so they must not pass."""
    assert report.auc is not None
    if report.auc >= 0.5:
        return
    spread = roc.auc_spread_by_chance(evidence.members, evidence.non_members)
    shortfall = 0.5 - report.auc
    remedy = (
        "Drop --lower-is-member"
        if lower_is_member
        else "For a loss or a distance, add --lower-is-member"
    )
    advice = (
        f"the wrong way round: the AUC is {report.auc:.3f}, and would be {1 - report.auc:.3f} "
        f"with the sign reversed. {remedy}, or check that member is 1 for members."
    )
    clear = shortfall > _CLEARLY_REVERSED * spread and report.auc < _REVERSED_AUC
    if clear and report.verdict is not Verdict.VIOLATED:
        raise InputError(f"The scores are {advice}")
    if shortfall > _PERHAPS_REVERSED * spread:
        yield f"The scores may be {advice}"


def _cautions(evidence: Scores, claim: Claim | None) -> Iterator[str]:
    members, non_members = evidence.members, evidence.non_members
    unjudged = claim is None or evidence.design is Design.OBSERVATIONAL
    if unjudged and members[0] == members[-1] == non_members[0] == non_members[-1]:
        yield "Every score is the same, so this attack could not have found anything."
    if evidence.design is Design.ONE_RUN and len(members) == len(non_members) > 10:
        yield (
            "Exactly half of the canaries are members. If that was by design, their coins were not "
            "independent and the bound is not guaranteed."
        )
    if evidence.design is Design.OBSERVATIONAL:
        for fpr in _LOW_FPRS:
            if (needed := round(_FALSE_POSITIVES_NEEDED / fpr)) > len(non_members):
                yield (
                    f"{len(non_members):,} non-members are too few for an FPR of {fpr * 100:g}%, "
                    f"which needs about {needed:,}."
                )


def _notes(evidence: Scores, report: Report, advantage: float) -> Iterator[str]:
    if evidence.design is Design.OBSERVATIONAL:
        yield f"The advantage (the largest TPR - FPR in this sample) is {advantage:.3f}."
        yield (
            "Records of one model are not independent trials, so these figures cannot bound ε. "
            "For a verdict, use the one-run or independent design."
        )
    if evidence.design is Design.ONE_RUN:
        yield "The bound rests on the count of right guesses. The intervals only describe."
        if report.verdict is Verdict.INCONCLUSIVE and report.delta > (1 - report.confidence) / 100:
            yield "One run says little at so large a δ, which may be the chance of revealing all."
    yield "This report holds risk figures, which come from the order of the scores, and no score."
