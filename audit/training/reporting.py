"""Writes the report on a script, from what was weighed about each of its fits."""

from collections.abc import Iterator
from typing import Any

from dpaudit.audit.core import provenance
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.report import Cause, Report
from dpaudit.audit.training.observe.log import Log
from dpaudit.audit.training.request import Request
from dpaudit.audit.training.verdict import summary
from dpaudit.audit.training.verdict.charges import Docket
from dpaudit.audit.training.verdict.inquiry import USE_AUDIT_STEP, Inquiry

_SCOPE = {
    "private": "the rows that noisy steps read, in any copy or slice",
    "public": ["the number of records"],
}
_NO_PRIVATE_STEP = (
    "No step was seen that adds noise to a batch from a torch DataLoader, in the script's own "
    "process."
)
_NAMES_ROWS = (
    "This report names the rows that canaries were made from by number, and no value of them."
)
_UNTESTED = (
    "Steps between those that were probed, except for their batches, accounts and size.",
    "What the script does with private records outside its steps: preprocessing, tuning, choosing "
    "a checkpoint, and printing losses.",
    *summary.ALWAYS_UNTESTED,
)


def write_report(
    request: Request,
    log: Log,
    inquiries: list[Inquiry],
    judged: list[Inquiry],
    delta: float,
    whole: Docket,
) -> Report:
    """`judged` are the fits with a claim, already weighed. `whole` is about all the steps."""
    main = max(judged[::-1], key=lambda one: (bool(one.docket.causes), bool(one.outcomes)))
    assert main.promise is not None
    judge = Judge(
        Claim(main.promise.epsilon, delta), confidence=request.confidence, seed=request.seed
    )
    dockets = [main.docket, *(inquiry.docket for inquiry in judged if inquiry is not main), whole]
    if main.docket.causes <= {Cause.RANDOMNESS}:
        dockets.insert(0, dockets.pop())  # A fixed seed must not hide a fault of the algorithm.
    for inquiry in judged:
        # Of many fits only some are probed, as only some steps of one fit are.
        if inquiry is not main and not inquiry.outcomes:
            inquiry.docket.doubts.clear()
    for docket in dockets:
        docket.file(judge)
    probed = sum(len(inquiry.outcomes) for inquiry in judged)
    ending = ", where --max-steps stopped the script" if log.stopped_early else ""
    notes = [f"Watched {len(log.steps):,} steps{ending}, and probed {probed}."]
    details = _details(log, main)
    share = summary.detectable_share(main.probes)
    if share and not any(docket.causes or docket.doubts for docket in dockets):
        details["smallest_fault"] = {"epsilon": main.epsilon_with_noise(share), "delta": None}
    if not any(docket.causes for docket in dockets):
        notes += [*summary.reach(main.probes), summary.PREMISES_ONLY]
    if main.probes:
        notes.append(_NAMES_ROWS)
    return judge.report(
        "training",
        runs=_trials(inquiries),
        untested=dict.fromkeys([*(u for d in dockets for u in d.untested), *_gaps(log)]),
        notes=dict.fromkeys([*notes, *(note for docket in dockets for note in docket.notes)]),
        warnings=dict.fromkeys([*(w for d in dockets for w in d.warnings), *_warnings(log, main)]),
        details=details,
        grids=summary.grid(main.probes),
        plots=summary.plots(main.probes),
        provenance=_provenance(request),
    )


def _gaps(log: Log) -> Iterator[str]:
    if log.stopped_early:
        yield f"Everything after step {len(log.steps):,}, and the ε of the whole run."
    yield from _UNTESTED


def _warnings(log: Log, main: Inquiry) -> Iterator[str]:
    assert main.promise is not None
    epsilon = main.promise.epsilon
    if log.targets and epsilon > 1.02 * (target := max(t.epsilon for t in log.targets)):
        yield f"The noise was calibrated for ε = {target:.3g}, but the claim is {epsilon:.3g}."


def _details(log: Log, main: Inquiry) -> dict[str, Any]:
    sampling = main.sampling
    return {
        **_SCOPE,
        "steps": len(log.steps),
        "stopped_early": log.stopped_early,
        "records": sampling and sampling.records,
        "sample_rate": sampling and sampling.mean_rate,
        "recomputed_epsilon": main.recomputed_epsilon,
        "probes": summary.rows(main.probes),
    }


def report_nothing_private(
    request: Request, log: Log, inquiries: list[Inquiry], reason: str | None = None
) -> Report:
    claim = None if request.epsilon is None else Claim(request.epsilon, request.delta or 0.0)
    failures = [line for inquiry in inquiries for line in inquiry.lost_probes()]
    seen = f"{len(log.steps):,} updates and {log.batches:,} batches from a torch DataLoader"
    judge = Judge(claim, confidence=request.confidence, seed=request.seed)
    judge.cannot_clear(reason or _NO_PRIVATE_STEP)
    return judge.report(
        "training",
        runs=_trials(inquiries),
        untested=["Noise, clipping, sampling and accounting.", *dict.fromkeys(failures)],
        notes=[f"Watched {seen}. {USE_AUDIT_STEP}"],
        details={**_SCOPE, "steps": len(log.steps), "stopped_early": log.stopped_early},
        provenance=_provenance(request),
    )


def _trials(inquiries: list[Inquiry]) -> int:
    return sum(outcome.trials for inquiry in inquiries for outcome in inquiry.outcomes)


def _provenance(request: Request) -> dict[str, Any]:
    script = request.folder / request.script
    if request.secret_seed:  # A hash of the script would confirm a guess at its seed.
        arguments = provenance.without_seeds(request.arguments)
        return provenance.record(arguments=arguments, max_steps=request.max_steps)
    return provenance.record(
        target=script, arguments=request.arguments, max_steps=request.max_steps
    )
