"""Updates beside the private ones: pre-training, baselines, and what is fitted afterwards.

They break the claim if they read private records, get no noise, and reach the private model.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from dpaudit.attacks.batches.copies import Overlap
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.influence import Influence, Influences, Path
from dpaudit.audit.training.observe.log import Step
from dpaudit.audit.training.verdict.charges import Charge, Docket
from dpaudit.audit.training.verdict.inquiry import Inquiry
from dpaudit.audit.training.verdict.promises import Source
from dpaudit.audit.training.verdict.records import Sources

_MOSTLY = 0.8
_HOW = {
    Path.STEPS: "the private steps depend on their weights",
    Path.RELEASE: "their weights are part of the finished model",
}


def set_unfed_aside(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """The steps that train on a loader's batches, and those whose inputs came from elsewhere."""
    groups = [list(group) for _, group in groupby(steps, lambda step: step.opening)]
    by_rank: defaultdict[int, list[Step]] = defaultdict(list)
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
    aside: set[Step] = set()
    for group in groups:
        foreign = [step for step in group if _is_foreign(step) and step not in derived]
        fed = [step for step in group if step.batches and not step.after_pass]
        # A batch that no step seems to use was only reshaped, or picked from.
        aside |= set(foreign) - (set(fed) if set(fed) <= set(foreign) else set())
        if group[0] in aside and (own := [step for step in group if step not in aside]):
            own[0].reused = False
    return [s for s in steps if s not in aside], [s for s in steps if s in aside and s.loudness]


def _is_foreign(step: Step) -> bool:
    if step.noise_multiplier is not None or step.population is None:
        return step.noise_multiplier is None
    if step.reach is None:
        return step.ordinary and not step.batches
    sizes = [len(batch) for batch in step.batches]
    whole_pass = step.after_pass and step.reach.rows in (*sizes[-1:], sum(sizes))
    return not (step.reach.is_batch or whole_pass)


def _follow_the_batch(steps: Sequence[Step]) -> bool:
    sizes = [(s.reach.rows, len(s.batches[-1])) for s in steps if s.reach and s.batches]
    return sum(size > 0 and rows % size == 0 for rows, size in sizes) > _MOSTLY * len(sizes)


@dataclass(frozen=True)
class Side:
    """Steps of one model that are in no private fit."""

    steps: list[Step]
    from_loaders: bool
    noiseless: bool
    """Whether that was shown, by a probe or from their gradients."""
    influence: Influence | None = None
    """Where that has been tested already."""

    @staticmethod
    def of(steps: list[Step], inquiry: Inquiry | None = None) -> "Side":
        bare = inquiry is not None and any(
            (p := outcome.probe).exposure and p.stored_noise is None for outcome in inquiry.outcomes
        )
        # Noise could also be added to the weights, between one step and the next.
        unbroken = len(steps) < 2 or any(_continues(*pair) for pair in pairwise(steps))
        ordinary = all(step.ordinary for step in steps if step.loudness) and unbroken
        without = all(step.noise_multiplier == 0 for step in steps)
        # A loop may go through a loader only to count its steps.
        deaf = inquiry and inquiry.outcomes and all(one.probe.deaf for one in inquiry.outcomes)
        return Side(steps, inquiry is not None and not deaf, bare or ordinary or without)


def set_baseline_aside(
    steps: Sequence[Step], influences_on: Callable[[list[Step]], Influences]
) -> list[Side]:
    """What another optimizer trains on private batches is probed only if it reaches the model."""
    parts = [part for step in steps for part in step.parts]
    altered = {part.parameters for part in parts if part.loudness and not part.ordinary}
    others: list[Step] = []
    shared: dict[Step, list[Step]] = {}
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
    return [Side(others, True, True, influence)]


def weigh_sides(
    sides: Sequence[Side],
    judged: Sequence[Inquiry],
    sources: Sources,
    influence_of: Callable[[Sequence[Step]], Influence],
    docket: Docket,
) -> None:
    """Nothing is run again once there is a finding, other than a fixed seed."""
    if not sides:
        return
    steps = [step for inquiry in judged for step in inquiry.fit.steps]
    private = sources.read_by(steps)
    # An accountant's figure leaves out these steps, whatever noise they have.
    unaccounted = all(one.promise and one.promise.source is not Source.USER for one in judged)
    groups: defaultdict[tuple[Overlap, bool], list[Side]] = defaultdict(list)
    for side in sides:
        overlap = sources.overlap(
            sources.read_by(side.steps, from_loaders=side.from_loaders), private
        )
        if overlap is Overlap.SOME and all(step.after_pass for step in side.steps):
            # The pass may have served something else, such as an evaluation.
            own = sources.overlap(sources.read_by(side.steps, from_loaders=False), private)
            overlap = max(own, Overlap.UNKNOWN)
        groups[overlap, overlap is Overlap.SOME and (side.noiseless or unaccounted)].append(side)
    for (overlap, certain), group in sorted(groups.items(), reverse=True):
        some = _some(group)
        if overlap is Overlap.NONE:
            docket.notes.append(
                f"{some} train on other records: no copy of a private one was found among their "
                "rows. The claim does not cover those records."
            )
            continue
        direct = next((one for one in group if _plainly_reaches(one, judged)), None)
        if direct is None and any(one.docket.causes - {Cause.RANDOMNESS} for one in judged):
            docket.untested.append(f"Whether other training reaches the private model. {some}.")
            continue
        known = group[0].influence if len(group) == 1 else None
        influence = Influence(Path.STEPS) if direct else known or influence_of(_steps_of(group))
        if influence.path is Path.NONE:
            docket.notes.append(
                f"{some} train a baseline. Disturbing its weights left the private model as it "
                "was. The claim does not cover releasing it, or anything measured of it."
            )
        elif certain and influence.path in _HOW:
            _charge(
                docket, [direct] if direct else group, steps, None if direct else influence.path
            )
        else:
            docket.cannot_clear(f"{some} {_doubt(overlap, influence)}")


def _plainly_reaches(side: Side, judged: Sequence[Inquiry]) -> bool:
    """Whether a private step starts from its weights, or it goes on with the private ones."""
    first, last = side.steps[0], side.steps[-1]
    for inquiry in judged:
        steps = inquiry.fit.steps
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


def _continues(earlier: Step, later: Step) -> bool:
    left = earlier.mark.after
    return not np.array_equal(earlier.mark.before, left) and np.array_equal(left, later.mark.before)


def _charge(docket: Docket, sides: list[Side], private: list[Step], path: Path | None) -> None:
    """`path` is None where the weights were seen to pass from one step to the other."""
    steps = _steps_of(sides)
    how = "they train the weights of the private model" if path is None else _HOW[path]
    noiseless = all(side.noiseless for side in sides)
    what = "without noise" if noiseless else "outside the accountant's ε"
    message = f"{_some(sides)} train on the private records {what}, and {how}."
    summary = "The rows that these steps read, and the weights before and after each step."
    if path is not None:
        summary = "The rows that these steps read, and a run in which their weights were disturbed."
    cause = Cause.UNPROTECTED_STATE
    if not noiseless or (
        path is None and any(step.setting for step in private) and not sides[0].from_loaders
    ):
        cause = Cause.ACCOUNTING
    elif not steps[0].parameters.isdisjoint(private[0].parameters):
        cause = Cause.NOISE
    remedy = "Take these steps with the private optimizer and its accountant, or on public records."
    ruling = docket.weigh_bound(True, 0, "training outside the private steps")
    witness = {"summary": summary, "step": steps[0].index + 1}
    docket.charge(ruling, Charge(cause, message, remedy, witness))


def _doubt(overlap: Overlap, influence: Influence) -> str:
    if overlap is Overlap.UNKNOWN:
        return (
            "train outside the private steps, on rows that could not be told from the private "
            "ones. Give them a DataLoader over a Subset of the same data set to settle it."
        )
    start = "train on the private records outside the private steps"
    if influence.path is Path.UNKNOWN:
        return (
            f"{start}. Whether they reach the private model is unknown, because "
            f"{influence.reason}. If they are a baseline, audit the script without them."
        )
    if influence.path is Path.BUILDS_ON:
        return (
            f"{start}, and their weights are combined with the private model's. The claim fails if "
            "the result is released. If it is not, audit the script without them."
        )
    return (
        f"{start}, and {_HOW[influence.path]}. Their noise could not be measured. Take them with "
        "the private optimizer and its loader."
    )


def _steps_of(sides: Sequence[Side]) -> list[Step]:
    return sorted((step for side in sides for step in side.steps), key=lambda step: step.index)


def _some(sides: Sequence[Side]) -> str:
    steps = _steps_of(sides)
    return f"Some steps ({len(steps):,}, from step {steps[0].index + 1:,} on)"
