"""After the script has ended: probe its copies, and weigh all that was seen."""

import warnings
from functools import partial
from typing import TYPE_CHECKING

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.report import Report
from dpaudit.audit.training.influence import Influences
from dpaudit.audit.training.observe.log import Log, Step
from dpaudit.audit.training.probe.campaign import Campaign
from dpaudit.audit.training.reporting import report_nothing_private, write_report
from dpaudit.audit.training.request import Request
from dpaudit.audit.training.verdict.charges import Docket
from dpaudit.audit.training.verdict.composition import weigh_together
from dpaudit.audit.training.verdict.fits import split_by_model, split_into_fits
from dpaudit.audit.training.verdict.inquiry import Inquiry
from dpaudit.audit.training.verdict.promises import promise_for, script_delta
from dpaudit.audit.training.verdict.records import Sources
from dpaudit.audit.training.verdict.roles import private_fits, why_not_dp_sgd
from dpaudit.audit.training.verdict.side_steps import (
    Side,
    set_baseline_aside,
    set_unfed_aside,
    weigh_sides,
)

if TYPE_CHECKING:
    from dpaudit.audit.training.session import Session

_SEVERAL_PROCESSES = (
    "The script trains in several processes, whose gradients and noise are joined outside the one "
    "that is watched. Run it on one process to audit its steps."
)


def examine(request: Request, session: "Session | None") -> Report:
    """`session` is None if the script never imported torch."""
    if session is None:
        return report_nothing_private(request, Log(), [])
    session.finish()
    log = session.watcher.log
    if log.processes > 1:
        return report_nothing_private(request, log, [], _SEVERAL_PROCESSES)
    delta = request.delta or script_delta(log)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        steps, unfed = set_unfed_aside(log.steps)
        alongside = set_baseline_aside(steps, partial(_influences, request, session))
        sources = Sources(log)
        for own in split_by_model(steps).values():
            sources.link_copies(own)
        inquiries = _open_inquiries(request, log, steps, delta)
        if delta is None and any(inquiry.fit.declares_noise for inquiry in inquiries):
            raise _no_delta()
        Campaign(session, inquiries, request.seed).run()
        if reason := why_not_dp_sgd(log, inquiries):
            return report_nothing_private(request, log, inquiries, reason)
        judged = _those_with_a_claim(request, inquiries, delta)
        if not judged or delta is None:
            return report_nothing_private(request, log, inquiries)
        for inquiry in judged:
            inquiry.weigh()
        sides = [Side.of(one.fit.steps, one) for one in inquiries if one not in judged]
        sides += [*map(Side.of, _alike(unfed)), *alongside]
        # What follows weighs certain facts only, so it needs no share of the chance of error.
        whole = Docket(request.confidence, 0)
        private = [step for inquiry in judged for step in inquiry.fit.steps]
        weigh_sides(sides, judged, sources, _influences(request, session, private).of, whole)
        if not any(inquiry.docket.causes for inquiry in judged):
            weigh_together(judged, sources, delta, whole)
        return write_report(request, log, inquiries, judged, delta, whole)


def _influences(request: Request, session: "Session", private: list[Step]) -> Influences:
    tell = partial(session.tell, "Running the script again", 0, None)
    return Influences(request, private, session.seconds, tell)


def _alike(steps: list[Step]) -> list[list[Step]]:
    groups: dict[object, list[Step]] = {}
    for model, own in split_by_model(steps).items():
        for step in own:
            groups.setdefault((model, step.kind), []).append(step)
    return list(groups.values())


def _open_inquiries(
    request: Request, log: Log, steps: list[Step], delta: float | None
) -> list[Inquiry]:
    fits = split_into_fits(steps)
    inquiries = []
    for fit in fits:
        promise = None if delta is None else promise_for(fit, fits, log, delta, request.epsilon)
        inquiries.append(Inquiry(fit, promise, delta, Docket(request.confidence, 1 / len(fits))))
    for inquiry in inquiries:
        for step in inquiry.fit.steps:
            after = log.steps[step.index + 1 : step.index + 4]
            sigmas = [
                s.noise_multiplier for s in after if s.opening == step.opening and not s.reused
            ]
            if mus := [1 / sigma for sigma in sigmas if sigma]:
                inquiry.companions[step.index] = sum(mu**2 for mu in mus) ** 0.5
    return inquiries


def _those_with_a_claim(
    request: Request, inquiries: list[Inquiry], delta: float | None
) -> list[Inquiry]:
    """The private fits. If none is, a claim must be about the longest that could be probed."""
    private = private_fits(inquiries)
    if not private:
        bare = [one for one in inquiries if any(o.probe.exposure for o in one.outcomes)]
        claimed = [one for one in bare if request.epsilon is not None or one.promise]
        private = sorted(claimed, key=lambda inquiry: len(inquiry.fit.steps))[-1:]
    if private and not any(inquiry.promise for inquiry in private):
        if request.epsilon is not None:
            raise _no_delta()
        raise InputError(
            f"{request.script.name} has no Opacus accountant that reports a finite ε, so there "
            "is no claim to test. Give the one that it makes, such as --epsilon 3 --delta 1e-5."
        )
    return [inquiry for inquiry in private if inquiry.promise]


def _no_delta() -> InputError:
    return InputError(
        "The script gave Opacus no δ, and ε means nothing without one. Give it, such as "
        "--delta 1e-5."
    )
