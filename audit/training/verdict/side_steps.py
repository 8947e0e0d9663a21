"""Updates beside the private ones: on public inputs, or on private records with no account."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from dpaudit.audit.report import Cause
from dpaudit.audit.training.observe.log import Step
from dpaudit.audit.training.verdict.charges import Charge
from dpaudit.audit.training.verdict.inquiry import Inquiry
from dpaudit.audit.training.verdict.promises import Source

_MOSTLY, _MOST_PUBLIC_PER_PRIVATE = 0.8, 4


def set_public_aside(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """The steps to judge, and those that train on inputs from none of the loaders."""
    groups = [list(group) for _, group in groupby(steps, lambda step: step.opening)]
    by_rank: defaultdict[int, list[Step]] = defaultdict(list)
    for group in groups:
        for rank, step in enumerate(group):
            by_rank[rank].append(step)
    # An augmented batch matches no row, but it has the batch's size every time.
    derived = {rank for rank, alike in by_rank.items() if _follow_the_batch(alike)}
    public: list[Step] = []
    for group in groups:
        foreign = [
            step
            for rank, step in enumerate(group)
            if _is_foreign(step) and not (rank in derived and step.batches)
        ]
        public += foreign if len(foreign) < len(group) else [s for s in foreign if not s.batches]
    if len(public) > _MOST_PUBLIC_PER_PRIVATE * (len(steps) - len(public)):
        return list(steps), []
    aside = set(public)
    for group in groups:
        if group[0] in aside and (own := [step for step in group if step not in aside]):
            own[0].reused = False
    return [step for step in steps if step not in aside], public


def _is_foreign(step: Step) -> bool:
    unclaimed = step.noise_multiplier is None and step.population is not None
    return unclaimed and step.reach is not None and step.reach.population is None


def _follow_the_batch(steps: Sequence[Step]) -> bool:
    sizes = [(s.reach.rows, len(s.batches[-1])) for s in steps if s.reach and s.batches]
    return sum(size > 0 and rows % size == 0 for rows, size in sizes) > _MOSTLY * len(sizes)


def weigh_plain_steps(inquiry: Inquiry, steps: Sequence[Step]) -> None:
    """In a fit that Opacus trains: other updates of its weights from its records, with no batch."""
    fit, docket = inquiry.fit, inquiry.docket
    plain = [
        step
        for step in steps
        if step.noise_multiplier is None
        and (step.after_pass or not step.batches)
        and step.reach is not None
        and step.reach.population is not None
        and fit.shares_records(step.reach.population)
        and not step.parameters.isdisjoint(fit.model.parameters)
    ]
    if not plain or not any(step.setting for step in fit.steps) or docket.causes:
        return
    what = (
        f"Step {plain[0].index + 1:,} trains the model on the private records, but neither "
        "Opacus's optimizer nor its accountant took part."
    )
    assert inquiry.promise is not None
    if inquiry.promise.source is Source.USER:
        docket.give_up(f"Whether a step without a batch adds noise of its own. {what}")
        return
    witness = {"summary": "The rows on which the model was run.", "step": plain[0].index + 1}
    remedy = "Take every step on private records with the private optimizer and its loader."
    ruling = docket.weigh_bound(True, 0, "a step outside the accounts")
    docket.charge(ruling, Charge(Cause.ACCOUNTING, f"{what} The ε leaves it out.", remedy, witness))
