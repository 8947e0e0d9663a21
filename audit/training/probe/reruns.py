"""Runs the script again in a fresh interpreter, where its noise or batches may be seeded."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from dpaudit.attacks.batches.sampler import Flaw
from dpaudit.audit.training.probe.orders import Failure, Order, Outcome
from dpaudit.audit.training.verdict.inquiry import Inquiry
from dpaudit.audit.training.verdict.seeds import CERTAIN, Rerun

# A seed that is read from the clock in whole seconds must have time to change.
_SECONDS_APART = 1.0


def rerun(
    inquiry: Inquiry,
    orders: Mapping[int, Order],
    probe: Callable[[Order], Outcome | Failure],
    ended: float,
) -> Iterator[Rerun]:
    """`ended` is the monotonic time at which the real run did."""
    rate = _secret_rate(inquiry)
    for first in _leads(inquiry, rate):
        time.sleep(max(0.0, ended + _SECONDS_APART - time.monotonic()))
        order = orders[first.step]
        plan = replace(order.plan, effort=order.plan.effort.brief(), steps_left=1)
        second = probe(replace(order, plan=plan, seeds_only=True))
        yield (found := Rerun(first, second, None if first.coins_from_system else rate))
        if isinstance(second, Failure) or (first.noise_may_be_seeded and found.same_noise):
            return


def _secret_rate(inquiry: Inquiry) -> float | None:
    """The sample rate, if the sampler is one that can amplify."""
    sampling = inquiry.sampling
    if sampling is None or sampling.mean_rate >= 1:
        return None
    amplifies = sampling.departure is None or sampling.departure.flaw is Flaw.FIXED_SIZE
    return sampling.mean_rate if amplifies else None


def _leads(inquiry: Inquiry, rate: float | None) -> list[Outcome]:
    """The first step that can settle each question, and the first after a change of seed."""
    outcomes = sorted(inquiry.outcomes, key=lambda outcome: outcome.step)
    noise = [one for one in outcomes if one.noise_may_be_seeded]
    coins = [one for one in outcomes if rate and not one.coins_from_system]
    telling = [one for one in coins if rate and rate ** sum(map(len, one.batches)) <= CERTAIN]
    chosen = {one.step: one for one in [*noise[:1], *(telling[:1] or coins[-1:])]}
    seeds = {one.torch_seed for one in chosen.values()}
    later = [one for one in (*noise, *telling) if one.torch_seed not in seeds]
    return [*chosen.values(), *later[:1]]
