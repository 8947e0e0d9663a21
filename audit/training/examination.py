"""After the script has ended: probe its copies, and weigh all that was seen."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpaudit.audit.errors import InputError
from dpaudit.audit.report import Cause, Report
from dpaudit.audit.training.observe.log import Log, Step
from dpaudit.audit.training.probe.campaign import Campaign
from dpaudit.audit.training.reporting import report_nothing_private, write_report
from dpaudit.audit.training.request import Request
from dpaudit.audit.training.verdict.charges import Charge, Docket
from dpaudit.audit.training.verdict.fits import split_into_fits
from dpaudit.audit.training.verdict.inquiry import Inquiry
from dpaudit.audit.training.verdict.promises import promise_for, script_delta
from dpaudit.audit.training.verdict.side_steps import set_public_aside, weigh_plain_steps

if TYPE_CHECKING:
    from dpaudit.audit.training.session import Session


def examine(request: Request, session: "Session | None") -> Report:
    """`session` is None if the script never imported torch."""
    if session is None:
        return report_nothing_private(request, Log(), [])
    session.finish()
    log = session.watcher.log
    delta = request.delta or script_delta(log)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        steps, public = set_public_aside(log.steps)
        inquiries = _open_inquiries(request, log, steps, delta)
        if delta is None and any(inquiry.fit.declares_noise for inquiry in inquiries):
            raise _no_delta()
        Campaign(session, inquiries, request.seed).run()
        judged = _those_with_a_claim(request, inquiries, delta)
        if not judged or delta is None:
            return report_nothing_private(request, log, inquiries)
        for inquiry in judged:
            inquiry.weigh()
            weigh_plain_steps(inquiry, steps)
        others = [inquiry for inquiry in inquiries if inquiry not in judged]
        remarks = [remark for other in others for remark in _weigh_unclaimed(other, judged)]
        if public:
            what = "train on inputs that came from no loader. Those are taken to be public."
            remarks.append(f"{_some(public)} {what}")
        return write_report(request, log, inquiries, judged, delta, remarks)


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
    private = [inquiry for inquiry in inquiries if inquiry.private]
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


def _weigh_unclaimed(other: Inquiry, judged: list[Inquiry]) -> Iterator[str]:
    """Training without noise is pre-training or a baseline, unless it joins a private fit."""
    steps = _some(other.fit.steps)
    sharing = [one for one in judged if any(map(one.fit.shares_records, other.fit.populations))]
    bare = next((outcome for outcome in other.outcomes if outcome.probe.exposure), None)
    for inquiry in sharing if bare is not None and not other.private else ():
        assert bare is not None
        joined = not bare.model.isdisjoint(inquiry.fit.model.parameters) or any(
            not outcome.model.isdisjoint(other.fit.model.parameters) for outcome in inquiry.outcomes
        )
        if joined:
            message = (
                f"{steps} train part of the private model on the private records, and add no noise."
            )
            witness = {
                "summary": f"Step {bare.step + 1:,} under fresh seeds.",
                "step": bare.step + 1,
            }
            remedy = "Train that part with the private optimizer too, or on public records."
            ruling = inquiry.docket.weigh_bound(True, 0, "a part that is trained without noise")
            inquiry.docket.charge(ruling, Charge(Cause.UNPROTECTED_STATE, message, remedy, witness))
            return
    if not sharing:
        yield f"{steps} train on other records, taken to be public. No claim was tested for them."
    else:
        yield (
            f"{steps} train other weights on the private records{' without noise' * bool(bare)}. "
            "They are taken to be a baseline: the claim does not cover releasing them."
        )


def _some(steps: list[Step]) -> str:
    return f"Some steps ({len(steps):,}, from step {steps[0].index + 1:,} on)"
