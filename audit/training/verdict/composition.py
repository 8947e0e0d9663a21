"""Several private fits, each within the claim, may spend more than it together."""

from collections.abc import Iterator, Sequence

from dpaudit.attacks.batches.copies import Overlap
from dpaudit.audit.training.verdict.charges import TOLERANCE, Docket
from dpaudit.audit.training.verdict.inquiry import Inquiry
from dpaudit.audit.training.verdict.promises import Source
from dpaudit.audit.training.verdict.records import Records, Sources
from dpaudit.audit.training.verdict.schedule import certain_epsilon, merged

# Past this many, fits are no longer compared pair by pair to show that their records differ.
_MOST_COMPARED = 40


def weigh_together(
    judged: Sequence[Inquiry], sources: Sources, delta: float, docket: Docket
) -> None:
    """An accountant's ε is about its own model. The user's is about the whole script."""
    by_model: dict[object, list[Inquiry]] = {}
    for inquiry in judged:
        assert inquiry.promise is not None
        whole = inquiry.promise.source is Source.USER
        by_model.setdefault(None if whole else inquiry.fit.model, []).append(inquiry)
    for fits in by_model.values():
        claimed = max(one.promise.epsilon for one in fits if one.promise)
        if len(fits) < 2 or _spent(fits, delta) <= TOLERANCE * claimed:
            continue
        for group in _on_the_same_records(fits, sources):
            if len(group) > 1 and (spent := _spent(group, delta)) > TOLERANCE * claimed:
                docket.cannot_clear(_reason(group, spent, claimed))
                return
    if len(by_model) > 1:
        docket.untested.append(
            f"The total ε of the {len(judged)} private fits. Each was held to its own claim."
        )


def _spent(fits: Sequence[Inquiry], delta: float) -> float:
    return certain_epsilon(merged(phase for inquiry in fits for phase in inquiry.phases()), delta)


def _on_the_same_records(fits: Sequence[Inquiry], sources: Sources) -> Iterator[list[Inquiry]]:
    """A script that counts two fits on one accountant itself takes their records to be the same."""
    groups: list[tuple[Records, list[Inquiry]]] = []
    for inquiry in fits:
        records = sources.read_by(inquiry.fit.steps)
        own = set(map(id, inquiry.fit.accountants))
        for others, group in groups:
            counted_together = not own.isdisjoint(map(id, group[0].fit.accountants))
            too_many = len(groups) > _MOST_COMPARED
            if counted_together or too_many or sources.overlap(records, others) is not Overlap.NONE:
                group.append(inquiry)
                break
        else:
            groups.append((records, [inquiry]))
    return (group for _, group in groups)


def _reason(fits: Sequence[Inquiry], spent: float, claimed: float) -> str:
    total = f"together they spend ε = {spent:.3g} or more, against the claimed {claimed:.3g}"
    if len({inquiry.fit.model for inquiry in fits}) == 1:
        return (
            f"The model is trained on {len(fits)} data sets in turn, whose rows could not be "
            f"paired. If they hold the same records, {total}. Build each as a Subset of one data "
            "set, or transform the rows as they are read."
        )
    return (
        f"The script trains {len(fits)} private models on what may be the same records. If all are "
        f"released, or one is chosen by its results, {total}. Claim that, or audit one fit."
    )
