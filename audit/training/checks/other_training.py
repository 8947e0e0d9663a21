"""Training beside one private fit: pre-training, baselines, later fitting, and more private fits.

Steps without noise break the claim if they read private records and reach the private model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from dpaudit.attacks.batches.copies import Overlap
from dpaudit.audit.core.evidence import Bound
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.claims import ClaimSource
from dpaudit.audit.training.checks.findings import Findings
from dpaudit.audit.training.checks.fit import FitCheck
from dpaudit.audit.training.checks.fits import certain_epsilon, merged
from dpaudit.audit.training.checks.records import ReadRecords, RecordIndex
from dpaudit.audit.training.probe.influence import Influence, Influences, Pathway
from dpaudit.audit.training.probe.outcome import TOLERANCE
from dpaudit.audit.training.watch.log import LoggedStep

_MOSTLY = 0.8
_HOW = {
    Pathway.STEPS: "the private steps depend on their weights",
    Pathway.RELEASE: "their weights are part of the finished model",
}
# Past this many, fits are no longer compared pair by pair to show that their records differ.
_MOST_COMPARED = 40


def set_unfed_aside(steps: Sequence[LoggedStep]) -> tuple[list[LoggedStep], list[LoggedStep]]:
    """The steps that train on a loader's batches, and those whose inputs came from elsewhere."""
    groups = [list(group) for _, group in groupby(steps, lambda step: step.opening)]
    by_rank: defaultdict[int, list[LoggedStep]] = defaultdict(list)
    for group in groups:
        for rank, step in enumerate(one for one in group if one.population is not None):
            by_rank[rank].append(step)
    # An augmented batch is not the loader's, but it has the batch's size every time.
    derived = {
        step
        for alike in by_rank.values()
        if _follow_the_batch([step for step in alike if not step.after_pass])
        for step in alike
        if step.batches and not step.after_pass
    }
    aside: set[LoggedStep] = set()
    for group in groups:
        foreign = [step for step in group if _is_foreign(step) and step not in derived]
        fed = [step for step in group if step.batches and not step.after_pass]
        # A batch that no step seems to use was only reshaped, or picked from.
        aside |= set(foreign) - (set(fed) if set(fed) <= set(foreign) else set())
        if group[0] in aside and (own := [step for step in group if step not in aside]):
            own[0].reused = False
    return [s for s in steps if s not in aside], [s for s in steps if s in aside and s.loudness]


def _is_foreign(step: LoggedStep) -> bool:
    if step.noise_multiplier is not None or step.population is None:
        return step.noise_multiplier is None
    if step.reach is None:
        return step.ordinary and not step.batches
    sizes = [len(batch) for batch in step.batches]
    whole_pass = step.after_pass and step.reach.rows in (*sizes[-1:], sum(sizes))
    return not (step.reach.is_batch or whole_pass)


def _follow_the_batch(steps: Sequence[LoggedStep]) -> bool:
    sizes = [(s.reach.rows, len(s.batches[-1])) for s in steps if s.reach and s.batches]
    return sum(size > 0 and rows % size == 0 for rows, size in sizes) > _MOSTLY * len(sizes)


@dataclass(frozen=True)
class OtherTraining:
    """Steps of one model that are in no private fit."""

    steps: list[LoggedStep]
    from_loaders: bool
    noiseless: bool
    """Whether that was shown, by a probe or from their gradients."""
    influence: Influence | None = None
    """Where that has been tested already."""

    @staticmethod
    def of(steps: list[LoggedStep], check: FitCheck | None = None) -> "OtherTraining":
        bare = check is not None and any(
            (p := outcome.probe).exposure and p.stored_noise is None for outcome in check.outcomes
        )
        # Noise could also be added to the weights, between one step and the next.
        unbroken = len(steps) < 2 or any(_continues(*pair) for pair in pairwise(steps))
        ordinary = all(step.ordinary for step in steps if step.loudness) and unbroken
        without = all(step.noise_multiplier == 0 for step in steps)
        # A loop may go through a loader only to count its steps.
        deaf = check and check.outcomes and all(one.probe.deaf for one in check.outcomes)
        return OtherTraining(steps, check is not None and not deaf, bare or ordinary or without)


def set_baseline_aside(
    steps: Sequence[LoggedStep], influences_on: Callable[[list[LoggedStep]], Influences]
) -> list[OtherTraining]:
    """What another optimizer trains on private batches is probed only if it reaches the model."""
    parts = [part for step in steps for part in step.parts]
    altered = {part.parameters for part in parts if part.loudness and not part.ordinary}
    others: list[LoggedStep] = []
    shared: dict[LoggedStep, list[LoggedStep]] = {}
    for step in steps:
        # Without Opacus, a baseline is what always gets its loss's gradient as it is.
        own = [p for p in step.parts if (p.setting if step.setting else p.parameters in altered)]
        if 0 < len(own) < len(step.parts):
            shared[step] = own
            others += [part for part in step.parts if part not in own and part.loudness]
    if not others:
        return []
    private = [
        p for s in steps for p in shared.get(s) or s.parts or [s] if s.setting or s in shared
    ]
    if (influence := influences_on(private).of(others)).path in _HOW:
        for step in steps:
            step.one_model = True
        return []
    baseline = frozenset().union(*(part.parameters for part in others))
    for step, own in shared.items():
        step.baseline, step.parts = baseline, tuple(own) if len(own) > 1 else ()
        step.parameters = frozenset().union(*(part.parameters for part in own))
        step.mark, step.kind, step.loudness = own[0].mark, own[0].kind, own[0].loudness
    return [OtherTraining(others, True, True, influence)]


def weigh_other_training(
    others: Sequence[OtherTraining],
    judged: Sequence[FitCheck],
    sources: RecordIndex,
    influence_of: Callable[[Sequence[LoggedStep]], Influence],
    findings: Findings,
) -> None:
    """Nothing is run again once there is a finding, other than a fixed seed."""
    if not others:
        return
    steps = [step for check in judged for step in check.fit.steps]
    private = sources.read_by(steps)
    # An accountant's figure leaves out these steps, whatever noise they have.
    unaccounted = all(one.claim and one.claim.source is not ClaimSource.USER for one in judged)
    groups: defaultdict[tuple[Overlap, bool], list[OtherTraining]] = defaultdict(list)
    for one in others:
        overlap = sources.overlap(
            sources.read_by(one.steps, from_loaders=one.from_loaders), private
        )
        if overlap is Overlap.SOME and all(step.after_pass for step in one.steps):
            # The pass may have served something else, such as an evaluation.
            own = sources.overlap(sources.read_by(one.steps, from_loaders=False), private)
            overlap = max(own, Overlap.UNKNOWN)
        groups[overlap, overlap is Overlap.SOME and (one.noiseless or unaccounted)].append(one)
    for (overlap, certain), group in sorted(groups.items(), reverse=True):
        some = _some(group)
        if overlap is Overlap.NONE:
            findings.notes.append(
                f"{some} train on other records: no copy of a private one was found among their "
                "rows. The claim does not cover those records."
            )
            continue
        direct = next((one for one in group if _plainly_reaches(one, judged)), None)
        if direct is None and any(one.findings.causes - {Cause.RANDOMNESS} for one in judged):
            findings.untested.append(f"Whether other training reaches the private model. {some}.")
            continue
        known = group[0].influence if len(group) == 1 else None
        influence = Influence(Pathway.STEPS) if direct else known or influence_of(_steps_of(group))
        if influence.path is Pathway.NONE:
            findings.notes.append(
                f"{some} train a baseline. Disturbing its weights left the private model as it "
                "was. The claim does not cover releasing it, or anything measured of it."
            )
        elif certain and influence.path in _HOW:
            _accuse(
                findings, [direct] if direct else group, steps, None if direct else influence.path
            )
        else:
            findings.doubts.append(f"{some} {_doubt(overlap, influence)}")


def _plainly_reaches(one: OtherTraining, judged: Sequence[FitCheck]) -> bool:
    """Whether a private step starts from its weights, or it goes on with the private ones."""
    first, last = one.steps[0], one.steps[-1]
    for check in judged:
        steps = check.fit.steps
        before = next((step for step in reversed(steps) if step.index < first.index), None)
        after = next((step for step in steps if step.index > last.index), None)
        if after is not None and _continues(last, after):
            return True
        if (
            before
            and _continues(before, first)
            and not first.parameters.isdisjoint(before.parameters)
        ):
            return True
    return False


def _continues(earlier: LoggedStep, later: LoggedStep) -> bool:
    left = earlier.mark.after
    return not np.array_equal(earlier.mark.before, left) and np.array_equal(left, later.mark.before)


def _accuse(
    findings: Findings, others: list[OtherTraining], private: list[LoggedStep], path: Pathway | None
) -> None:
    """`path` is None where the weights were seen to pass from one step to the other."""
    steps = _steps_of(others)
    how = "they train the weights of the private model" if path is None else _HOW[path]
    noiseless = all(one.noiseless for one in others)
    what = "without noise" if noiseless else "outside the accountant's ε"
    message = f"{_some(others)} train on the private records {what}, and {how}."
    summary = "The rows that these steps read, and the weights before and after each step."
    if path is not None:
        summary = "The rows that these steps read, and a run in which their weights were disturbed."
    cause = Cause.UNPROTECTED_STATE
    if not noiseless or (
        path is None and any(step.setting for step in private) and not others[0].from_loaders
    ):
        cause = Cause.ACCOUNTING
    elif not steps[0].parameters.isdisjoint(private[0].parameters):
        cause = Cause.NOISE
    remedy = "Take these steps with the private optimizer and its accountant, or on public records."
    ruling = findings.weigh(Bound(len(steps), 0), 0, "training outside the private steps")
    witness = {"summary": summary, "step": steps[0].index + 1}
    findings.accuse(ruling, cause, message, remedy, witness, steps[0].line)


def _doubt(overlap: Overlap, influence: Influence) -> str:
    if overlap is Overlap.UNKNOWN:
        return (
            "train outside the private steps, on rows that could not be told from the private "
            "ones. Give them a DataLoader over a Subset of the same data set to settle it."
        )
    start = "train on the private records outside the private steps"
    if influence.path is Pathway.UNKNOWN:
        return (
            f"{start}. Whether they reach the private model is unknown, because "
            f"{influence.reason}. If they are a baseline, audit the script without them."
        )
    if influence.path is Pathway.BUILDS_ON:
        return (
            f"{start}, and their weights are combined with the private model's, or share its "
            "module. The claim fails if the result is released. If it is not, "
            "audit the script without them."
        )
    return (
        f"{start}, and {_HOW[influence.path]}. Their noise could not be measured. Take them with "
        "the private optimizer and its loader."
    )


def _steps_of(others: Sequence[OtherTraining]) -> list[LoggedStep]:
    return sorted((step for one in others for step in one.steps), key=lambda step: step.index)


def _some(others: Sequence[OtherTraining]) -> str:
    steps = _steps_of(others)
    return f"Some steps ({len(steps):,}, from step {steps[0].index + 1:,} on)"


def weigh_together(
    judged: Sequence[FitCheck], sources: RecordIndex, delta: float, findings: Findings
) -> None:
    """An accountant's ε is about its own model. The user's is about the whole script."""
    by_model: dict[object, list[FitCheck]] = {}
    for check in judged:
        assert check.claim is not None
        whole = check.claim.source is ClaimSource.USER
        by_model.setdefault(None if whole else check.fit.model, []).append(check)
    for fits in by_model.values():
        claimed = max(one.claim.epsilon for one in fits if one.claim)
        if len(fits) < 2 or _spent(fits, delta) <= TOLERANCE * claimed:
            continue
        for group in _on_the_same_records(fits, sources):
            if len(group) > 1 and (spent := _spent(group, delta)) > TOLERANCE * claimed:
                findings.doubts.append(_reason(group, spent, claimed))
                return
    if len(by_model) > 1:
        findings.untested.append(
            f"The total ε of the {len(judged)} private fits. Each was held to its own claim."
        )


def _spent(fits: Sequence[FitCheck], delta: float) -> float:
    return certain_epsilon(merged(phase for check in fits for phase in check.phases()), delta)


def _on_the_same_records(
    fits: Sequence[FitCheck], sources: RecordIndex
) -> Iterator[list[FitCheck]]:
    """A script that counts two fits on one accountant itself takes their records to be the same."""
    groups: list[tuple[ReadRecords, list[FitCheck]]] = []
    for check in fits:
        records = sources.read_by(check.fit.steps)
        own = set(map(id, check.fit.accountants))
        for others, group in groups:
            counted_together = not own.isdisjoint(map(id, group[0].fit.accountants))
            too_many = len(groups) > _MOST_COMPARED
            if counted_together or too_many or sources.overlap(records, others) is not Overlap.NONE:
                group.append(check)
                break
        else:
            groups.append((records, [check]))
    return (group for _, group in groups)


def _reason(fits: Sequence[FitCheck], spent: float, claimed: float) -> str:
    total = f"together they spend ε = {spent:.3g} or more, against the claimed {claimed:.3g}"
    if len({check.fit.model for check in fits}) == 1:
        return (
            f"The model is trained on {len(fits)} data sets in turn, whose rows could not be "
            f"paired. If they hold the same records, {total}. Build each as a Subset of one data "
            "set, or transform the rows as they are read."
        )
    return (
        f"The script trains {len(fits)} private models on what may be the same records. If all are "
        f"released, or one is chosen by its results, {total}. Claim that, or audit one fit."
    )
