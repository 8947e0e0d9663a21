"""After the script has ended: probe its copies, weigh all that was seen, and write the report."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dpaudit.audit import provenance
from dpaudit.audit.claim import Claim
from dpaudit.audit.errors import InputError
from dpaudit.audit.judge import Judge
from dpaudit.audit.report import Cause, Report
from dpaudit.audit.training.observe.log import Log
from dpaudit.audit.training.probe.campaign import Campaign
from dpaudit.audit.training.request import Request
from dpaudit.audit.training.verdict import summary
from dpaudit.audit.training.verdict.charges import Charge, Docket, listing
from dpaudit.audit.training.verdict.fits import split_into_fits
from dpaudit.audit.training.verdict.inquiry import USE_AUDIT_STEP, Inquiry
from dpaudit.audit.training.verdict.promises import promise_for, script_delta

if TYPE_CHECKING:
    from dpaudit.audit.training.session import Session

_UNTESTED = (
    "Steps between those that were probed, except for their batches, accounts and size.",
    "What the script does with private records outside its steps: preprocessing, tuning, choosing "
    "a checkpoint, and printing losses.",
    *summary.ALWAYS_UNTESTED,
)


def examine(request: Request, session: "Session | None") -> Report:
    """`session` is None if the script never imported torch."""
    if session is None:
        return _nothing_private(request, Log(), [])
    session.finish()
    log = session.watcher.log
    delta = request.delta or script_delta(log)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inquiries = _open_inquiries(request, log, delta)
        if delta is None and any(inquiry.fit.declares_noise for inquiry in inquiries):
            raise _no_delta()
        Campaign(session, inquiries, request.seed).run()
        judged = _those_with_a_claim(request, inquiries, delta)
        if not judged or delta is None:
            return _nothing_private(request, log, inquiries)
        return _report(request, log, inquiries, judged, delta)


def _open_inquiries(request: Request, log: Log, delta: float | None) -> list[Inquiry]:
    fits = split_into_fits(log.steps)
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
            f"{request.script} has no Opacus accountant that reports a finite ε, so there is no "
            "claim to test. Give the one that it makes, such as --epsilon 3 --delta 1e-5."
        )
    return [inquiry for inquiry in private if inquiry.promise]


def _no_delta() -> InputError:
    return InputError(
        "The script gave Opacus no δ, and ε means nothing without one. Give it, such as "
        "--delta 1e-5."
    )


def _report(
    request: Request, log: Log, inquiries: list[Inquiry], judged: list[Inquiry], delta: float
) -> Report:
    for inquiry in judged:
        inquiry.weigh()
    others = [inquiry for inquiry in inquiries if inquiry not in judged]
    remarks = [remark for other in others for remark in _weigh_unclaimed(other, judged)]
    main = max(judged[::-1], key=lambda one: (bool(one.docket.causes), bool(one.outcomes)))
    assert main.promise is not None
    judge = Judge(
        Claim(main.promise.epsilon, delta), confidence=request.confidence, seed=request.seed
    )
    dockets = [main.docket, *(inquiry.docket for inquiry in judged if inquiry is not main)]
    for docket in dockets:
        docket.file(judge)
    probed = sum(len(inquiry.outcomes) for inquiry in judged)
    ending = ", where --max-steps stopped the script" if log.stopped_early else ""
    notes = [f"Watched {len(log.steps):,} steps{ending}, and probed {probed}."]
    if not any(docket.causes for docket in dockets):
        notes += [*summary.reach(main.probes), summary.PREMISES_ONLY]
    return judge.report(
        "training",
        runs=_trials(inquiries),
        untested=dict.fromkeys([*(u for d in dockets for u in d.untested), *_gaps(log, judged)]),
        notes=dict.fromkeys([*notes, *(note for docket in dockets for note in docket.notes)]),
        warnings=dict.fromkeys(
            [*remarks, *(w for d in dockets for w in d.warnings), *_warnings(log, main)]
        ),
        details=_details(log, main),
        grids=summary.grid(main.probes),
        plots=summary.plots(main.probes),
        provenance=_provenance(request),
        complete=all(one.docket.complete for one in judged if one is main or one.outcomes),
    )


def _weigh_unclaimed(other: Inquiry, judged: list[Inquiry]) -> Iterator[str]:
    """Training without noise is pre-training or a baseline, unless it joins a private fit."""
    first, last = (other.fit.steps[end].index + 1 for end in (0, -1))
    steps = f"Steps {first:,} to {last:,}"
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
    what = (
        "another model on the private records"
        if sharing
        else "on other records, taken to be public"
    )
    yield f"{steps} train {what}. No claim was tested for them."


def _gaps(log: Log, judged: list[Inquiry]) -> Iterator[str]:
    if log.stopped_early:
        yield f"Everything after step {len(log.steps):,}, and the ε of the whole run."
    if len(judged) > 1:
        yield f"The total ε of the {len(judged)} private fits. Each was held to its own claim."
    yield from _UNTESTED


def _warnings(log: Log, main: Inquiry) -> Iterator[str]:
    if log.seeded:
        yield (
            f"The script seeds the generators of {listing(sorted(log.seeded))}. Whoever learns a "
            "seed can remove the noise or tell the batches, so train a model for release without "
            "one."
        )
    assert main.promise is not None
    epsilon = main.promise.epsilon
    if log.targets and epsilon > 1.02 * (target := max(t.epsilon for t in log.targets)):
        yield f"The noise was calibrated for ε = {target:.3g}, but the claim is {epsilon:.3g}."


def _details(log: Log, main: Inquiry) -> dict[str, Any]:
    sampling = main.sampling
    return {
        "steps": len(log.steps),
        "stopped_early": log.stopped_early,
        "records": sampling and sampling.records,
        "sample_rate": sampling and sampling.mean_rate,
        "recomputed_epsilon": main.recomputed_epsilon,
        "probes": summary.rows(main.probes),
    }


def _nothing_private(request: Request, log: Log, inquiries: list[Inquiry]) -> Report:
    claim = None if request.epsilon is None else Claim(request.epsilon, request.delta or 0.0)
    failures = [line for inquiry in inquiries for line in inquiry.lost_probes()]
    seen = f"{len(log.steps):,} updates and {log.batches:,} batches from a torch DataLoader"
    return Judge(claim, confidence=request.confidence, seed=request.seed).report(
        "training",
        runs=_trials(inquiries),
        untested=["Noise, clipping, sampling and accounting.", *failures],
        notes=[f"No private step was seen in {seen}. {USE_AUDIT_STEP}"],
        details={"steps": len(log.steps), "stopped_early": log.stopped_early},
        provenance=_provenance(request),
        complete=False,
    )


def _trials(inquiries: list[Inquiry]) -> int:
    return sum(outcome.trials for inquiry in inquiries for outcome in inquiry.outcomes)


def _provenance(request: Request) -> dict[str, Any]:
    script = request.folder / request.script
    return provenance.record(
        target=script, arguments=request.arguments, max_steps=request.max_steps
    )
