"""Finds what depends on the records without going through a noisy sum."""

from dpaudit.audit.core.evidence import PValue
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.pipeline import locating
from dpaudit.audit.training.pipeline.changes import Changes
from dpaudit.audit.training.pipeline.diagnosis import PUBLIC_OR_NOISY, explained, where
from dpaudit.audit.training.pipeline.naming import saved_names
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.recording.saved import Keys
from dpaudit.audit.training.pipeline.replays import Changed, Replay, Symptom
from dpaudit.audit.training.process import ScriptRun
from dpaudit.audit.training.watch.hooks import Line

HELD = "The script ran on two files of one size, with the same coins and the same noisy sums."
_BY_SITE = {
    Changed.SHAPE: (
        Cause.DOMAIN,
        "The size of the model depends on the records.",
        "Fix the vocabulary, categories and classes ahead from public knowledge, or choose them "
        "with noise.",
    ),
    Changed.SCALE: (
        Cause.NOISE,
        "The size of the noise depends on the records, as with a clip norm or a bound that is "
        "taken from them, or with noise only where there is a gradient.",
        "Give every value noise of a public scale, or of one that follows from noisy values.",
    ),
    Changed.CHANCE: (
        Cause.SAMPLING,
        "The chance that a record is sampled depends on the records.",
        "Sample every record at one public rate.",
    ),
    Changed.STEPS: (
        Cause.UNPROTECTED_STATE,
        "Which steps are taken depends on the records without noise, as when training stops early "
        "or skips a step by the private loss.",
        "Decide that from public data or from noisy values.",
    ),
}


def accuse(
    findings: Findings,
    cause: Cause,
    message: str,
    remedy: str,
    line: Line | None,
    **witness: object,
) -> None:
    """For what was seen for certain."""
    ruling = findings.weigh(PValue(0.0), 0, "a replay")
    findings.accuse(ruling, cause, message, remedy, {"summary": HELD, **witness}, line)


def weigh_differences(request: ScriptRun, run: NoisyRun, findings: Findings) -> None:
    """Of the replay on other records."""
    if run.changes is None:
        return
    if lines := run.base.recording.ending.uncounted:
        findings.doubts.append(
            f"The mechanism at {listing(sorted(map(where, lines)))} does something else than add "
            "Laplace or Gaussian noise, so its ε could not be counted. Audit that part with "
            "`dpaudit release`."
        )
    if (replay := run.unlike) is None:
        findings.doubts.append(
            "The script failed, or trained on another number of records, on every file with other "
            "values. So its outputs could not be compared. Let it accept any values of its columns."
        )
        return
    certain = _certain(request, run, replay, findings)
    if run.varying and any(kind is Changed.SAVED for kind, _ in certain):
        reached = run.base.replay(redrawn=run.varying).symptoms
        if not certain.isdisjoint(one for one in reached if one[0] is Changed.SAVED):
            _accuse_at_site(run, Changed.SCALE, replay.base.line(min(run.varying)), findings)
    for kind in _BY_SITE:
        for site in sorted(site for own, site in certain if own is kind)[:1]:
            line = replay.own.line(site) if site in replay.own.ending.sites else None
            if kind is not Changed.SCALE and site in run.steps.statistic_sites:
                findings.doubts.append(
                    f"The number of noisy values at {where(line)} depends on the records, as with "
                    "keys over a threshold. Audit that part with `dpaudit release`."
                )
            else:
                _accuse_at_site(run, kind, line, findings)
            return
    _weigh_outputs(request, run, replay, certain, findings)
    if not (request.outputs or findings.causes):
        _weigh_unsaved(replay, findings)


def _accuse_at_site(run: NoisyRun, kind: Changed, line: Line | None, findings: Findings) -> None:
    cause, message, remedy = _BY_SITE[kind]
    source = locating.source_of_symptom(run, kind, line)
    message, _, found = explained(source, message, remedy)
    accuse(findings, cause, message, remedy, found)


def _certain(request: ScriptRun, run: NoisyRun, replay: Replay, findings: Findings) -> set[Symptom]:
    """Those symptoms that neither chance nor noise that was not followed can explain."""
    symptoms, counts_prints = replay.symptoms, "-" in request.outputs
    if all(kind is Changed.PRINTED for kind, _ in symptoms) and not (symptoms and counts_prints):
        return symptoms
    control = run.base.replay(redrawn=run.unexplained_sites)
    unsure = symptoms if control.failed else symptoms & control.symptoms
    unsure = {one for one in unsure if counts_prints or one[0] is not Changed.PRINTED}
    if not unsure:
        return symptoms
    same = run.base.replay() if run.unexplained_sites else control
    arrays = run.base.recording.ending.saved_arrays
    timed = {
        (kind, what)
        for kind, what in unsure & same.symptoms
        if kind is Changed.PRINTED or (kind is Changed.SAVED and what not in arrays)
    }
    if names := saved_names(request, run, (keys for kind, keys in timed if kind is Changed.SAVED)):
        findings.untested.append(f"Saved values that differ in any two runs: {listing(names)}.")
    if unsure - timed or (same.moves() > 0).any():
        lines = {run.base.recording.line(site) for site in run.unexplained_sites}
        source = (
            f"the draws at {listing(sorted(map(where, lines)))}"
            if lines
            else "draws that were not seen"
        )
        findings.doubts.append(
            f"What the script writes depends on the records, and on {source}, which the audit "
            "could not follow into a sum. Draw Gaussian or Laplace noise from NumPy, torch or JAX, "
            "and add it with +."
        )
    return symptoms - unsure


def _weigh_outputs(
    request: ScriptRun, run: NoisyRun, replay: Replay, certain: set[Symptom], findings: Findings
) -> None:
    if differing := {keys for kind, keys in certain if kind is Changed.SAVED}:
        _accuse_of_saving(request, run, differing, findings)
    lines = sorted(filter(None, (line for kind, line in certain if kind is Changed.PRINTED)))
    if lines and "-" in request.outputs:
        message = f"What is printed at {where(lines[0])} depends on the records, and has no noise."
        source = locating.source_of_symptom(run, Changed.PRINTED, lines[0])
        accuse(findings, Cause.UNPROTECTED_STATE, *explained(source, message, PUBLIC_OR_NOISY))
    elif lines:
        findings.warnings.append(
            f"What is printed at {listing(map(where, lines))} depends on the records and carries "
            "no noise. The claim does not cover publishing it."
        )


def _weigh_unsaved(replay: Replay, findings: Findings) -> None:
    """Which variable is the model is a guess, so this accuses no one."""
    base, own = replay.base.ending, replay.own.ending
    if base.stopped or own.stopped or base.saved_arrays:
        return
    names = {
        key[1]
        for key, (early, last) in base.variables.items()
        if key in own.variables and own.variables[key][0] == early and own.variables[key][1] != last
    }
    if names:
        findings.doubts.append(
            f"The values in {listing(sorted(names))} follow from the noisy sums in training, and "
            "depend on the records when the script ends, as after steps without noise. The script "
            "saves no weights. Save those that you release, so that the audit can test them."
        )


def _accuse_of_saving(
    request: ScriptRun, run: NoisyRun, differing: set[Keys], findings: Findings
) -> None:
    saved, noisy = saved_names(request, run, differing), len(run.steps) + len(run.steps.statistics)
    source = locating.source_of_saved(run, differing)
    is_spread, verb = source.kind is locating.LeakKind.SPREAD, "depend" + "s" * (len(saved) == 1)
    how = ", though every noisy sum is the same" if noisy else ", and no noise is added"
    message = (
        f"The script saves {listing(saved)}, which {verb} on the records{how * (not is_spread)}."
    )
    remedy = (
        "Save only what follows from public data and noisy values. If the file is not released, "
        "name those that are with --output."
    )
    if noisy or is_spread:
        cause = Cause.NOISE if is_spread else Cause.UNPROTECTED_STATE
        accuse(findings, cause, *explained(source, message, remedy), saved=saved)
    else:
        accuse(findings, Cause.NOISE, message, remedy, source.line, saved=saved)


def accuse_lasting(run: NoisyRun, findings: Findings, *, rescaled: bool) -> None:
    message = (
        "One record in one batch moves later steps or the saved weights, though every noisy sum is "
        "the same."
    )
    remedy = (
        "Let only the noisy sum change the weights. Divide it by a fixed number, give every tensor "
        "noise, and keep momentum and statistics only of noisy values."
    )
    summary = "A replay with the same noisy sums, in which one batch lacks one record."
    source = locating.source_of_lasting(run)
    if rescaled:
        message = "The size of the noise changes when a batch lacks one record, and so tells of it."
        remedy = "Scale the noise by fixed numbers, and not by the size of the batch or its values."
        source = locating.LeakSource(source.line)
    words = explained(source, message, remedy)
    accuse(findings, Cause.UNPROTECTED_STATE, *words, summary=summary)


def weigh_size(run: NoisyRun, changes: Changes, findings: Findings) -> None:
    """Under a claim that hides the number of records."""
    units = len(changes.records.units)
    shorter = changes.frame.drop(changes.records.rows_of(range(units * 2 // 3, units)))
    replay = run.base.replay(shorter)
    symptoms = {one for one in replay.symptoms if one[0] is not Changed.PRINTED}
    if replay.failed:
        findings.doubts.append("The script fails on a shorter file, so it cannot hide its size.")
    elif symptoms - (run.unlike.symptoms if run.unlike else set()):
        message = (
            "With a third of the records removed and every noisy sum the same, the updates differ. "
            "The divisor of the sum, the sample rate or the number of steps follows from the size."
        )
        remedy = (
            "Set those from a public or a noisy count. Opacus takes all three from the DataLoader, "
            "so claim ε for a public size, or set them yourself."
        )
        line = locating.line_of_size(run, shorter)
        summary = (
            "The script ran on the file and on its first two thirds, with the same noisy sums."
        )
        accuse(findings, Cause.UNPROTECTED_STATE, message, remedy, line, summary=summary)
