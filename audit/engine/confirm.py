"""Has a frozen attack judged on fresh runs. Nothing else that an audit draws is evidence."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from dpaudit.audit.core.evidence import Evidence
from dpaudit.audit.core.judge import Premise, Ruling
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.runtime.clock import Stopped

# The part of the share that all looks before the last have. It widens the last one's interval by
# about 3% at 99.9%. Under a cap they only serve an audit that is stopped, and get less.
_EARLY_SHARE, _EARLY_SHARE_IF_CAPPED = 0.3, 0.05
_GROWTH = 2
# Fewer runs refute no claim at all.
_FEWEST_RUNS = 16


def confirm(
    draw: Callable[[int], Evidence | None],
    budget: Budget,
    *,
    attack: str,
    premise: Premise | None = None,
    cost: int = 1,
    fewest: int | None = None,
) -> Ruling | None:
    """Stake the budget's share, and look at ever more trials until its runs are spent.

    The looks and their shares are fixed before the first trial. So the audit may stop at any time
    and for any reason, and the looks that it has taken keep their level.

    Args:
        draw: Makes so many more trials, spends their runs from the budget, and returns the evidence
            of all its trials so far. None where they give nothing to judge.
        attack: What makes the attack answer "member", in words that a report may hold.
        cost: The runs in one trial.
        fewest: The trials before which a look is of no use. By default, those of 16 runs.

    Returns:
        The look that refutes best, or else the last. None if none was taken.
    """
    (ruling,) = confirm_together(
        lambda trials: [draw(trials)],
        budget,
        attacks=[(attack, 1.0)],
        premise=premise,
        cost=cost,
        fewest=fewest,
    )
    return ruling


def confirm_together(
    draw: Callable[[int], Sequence[Evidence | None]],
    budget: Budget,
    *,
    attacks: Sequence[tuple[str, float]],
    premise: Premise | None = None,
    cost: int = 1,
    fewest: int | None = None,
) -> list[Ruling | None]:
    """The same for several attacks on the same trials, each with its part of the share."""
    judge, trials = budget.judge, 0
    best: list[Ruling | None] = [None] * len(attacks)
    looks = _looks(budget.left // cost, max(fewest or _FEWEST_RUNS // cost, 1), budget.capped)
    staked = budget.stake() if looks else 0.0
    with suppress(Stopped):
        for total, of_look in looks if staked > 0 else ():
            seen, trials = draw(total - trials), total
            for at, (evidence, (attack, own)) in enumerate(zip(seen, attacks, strict=True)):
                if evidence is not None:
                    share = staked * of_look * own
                    ruling = judge.weigh(evidence, share=share, attack=attack, premise=premise)
                    best[at] = _better(best[at], ruling)
            if not budget.capped and any(ruling and ruling.refuted for ruling in best):
                break
    return best


def _better(earlier: Ruling | None, later: Ruling) -> Ruling:
    if earlier is None or not earlier.refuted:
        return later
    return max(later, earlier, key=lambda one: (one.refuted, one.epsilon_lower or 0.0))


def last_share(budget: Budget) -> float:
    """The share that the last look would get, for planning how many runs it needs."""
    return budget.share * (1 - (_EARLY_SHARE_IF_CAPPED if budget.capped else _EARLY_SHARE))


def _looks(trials: int, fewest: int, capped: bool) -> list[tuple[int, float]]:
    """The trials up to each look, and its part of the share."""
    early: list[int] = []
    while (total := trials // _GROWTH ** (len(early) + 1)) >= fewest:
        early.append(total)
    part = (_EARLY_SHARE_IF_CAPPED if capped else _EARLY_SHARE) if early else 0.0
    last = [(trials, 1 - part)] if trials else []
    return [(total, part / len(early)) for total in reversed(early)] + last
