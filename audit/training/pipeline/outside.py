"""Finds what depends on the records without going through a noisy sum."""

import numpy as np
import pandas as pd
from scipy import special

from dpaudit.audit.core.evidence import PValue
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.pipeline import locating
from dpaudit.audit.training.pipeline.changes import Changes
from dpaudit.audit.training.pipeline.diagnosis import PUBLIC_OR_NOISY, explained, where
from dpaudit.audit.training.pipeline.naming import saved_names
from dpaudit.audit.training.pipeline.noise import WINDOW, NoisyRun
from dpaudit.audit.training.pipeline.recording.saved import ARRAY, Keys
from dpaudit.audit.training.pipeline.replays import Changed, Replay, Symptom
from dpaudit.audit.training.process import ScriptRun
from dpaudit.audit.training.watch.hooks import Line

_HELD = "The script ran on two files of one size, with the same coins and the same noisy sums."
_SMALL_BATCH, _SMALL_BATCH_SHARE = 4, 0.1
# A statistic of the file shifts each gradient a little, and another record in its place by far.
_SLIGHT = 0.2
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
    findings.accuse(ruling, cause, message, remedy, {"summary": _HELD, **witness}, line)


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
    outputs = run.base.recording.ending.outputs
    timed = {
        (kind, what)
        for kind, what in unsure & same.symptoms
        if kind is Changed.PRINTED
        or (kind is Changed.SAVED and not outputs.get(what, "").startswith(ARRAY))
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


def _accuse_of_saving(
    request: ScriptRun, run: NoisyRun, differing: set[Keys], findings: Findings
) -> None:
    saved, noisy = saved_names(request, run, differing), len(run.steps) + len(run.steps.statistics)
    how = "though every noisy sum is the same" if noisy else "and no noise is added to them"
    message = f"The script saves {listing(saved)}, which depends on the records, {how}."
    remedy = (
        "Save only what follows from public data and noisy values. If the file is not released, "
        "name those that are with --output."
    )
    source = locating.source_of_saved(run, {keys[0] for keys in differing})
    if noisy:
        accuse(findings, Cause.UNPROTECTED_STATE, *explained(source, message, remedy), saved=saved)
    else:
        accuse(findings, Cause.NOISE, message, remedy, source.line, saved=saved)


def weigh_preprocessing(run: NoisyRun, changes: Changes, findings: Findings) -> bool:
    """A step without any changed record must not move. Returns whether rows keep their places."""
    steps, units = run.steps, len(changes.records.units)
    window = min(WINDOW, len(steps))  # In a narrower one, a single step that stays would clear it.
    # So few units are changed that all steps would hardly hold one.
    share = min(_SMALL_BATCH_SHARE, (findings.level(0.01) / 4) ** (1 / window) / 2) / _SMALL_BATCH
    chosen = np.random.default_rng([run.base.plan.entropy, 3]).permutation(units)[
        : max(1, int(share * units))
    ]
    rows = changes.records.rows_of(chosen)
    plan = {
        "batch_size": _SMALL_BATCH,
        "max_steps": run.max_steps(window),
        "constant": run.side_sites,
    }
    base = run.base.varied(**plan)
    kept = True
    for columns in (changes.features, sorted(set(changes.roles) - set(changes.features))):
        replay = base.replay(changes.turned(columns, rows)) if columns and not base.failed else None
        if replay is None or replay.failed or replay.reordered:
            findings.untested += [_UNSAVED] * bool(columns)
            continue
        mus = steps.in_run(base.recording).mus(replay.moves())[:window]
        sizes = [toss.size for toss in steps.batches if toss]
        # A script may hold a record several times.
        chance = min(1.0, 2 * _SMALL_BATCH * len(rows) / min(max(sizes), len(changes.frame)))
        p_value = float(special.bdtrc((mus > 0).sum() - 1, (mus >= 0).sum(), chance))
        if p_value > findings.level(0.01):
            continue
        others = steps.in_run(base.recording).mus(base.replay(changes.rolled()).moves())
        if (others > 0).any() and np.median(mus[mus > 0]) < _SLIGHT * np.median(others[others > 0]):
            accuse_preprocessing(findings, run, changes.turned(columns), PValue(p_value), 0.01)
            return True
        kept &= columns is not changes.features
        if (others > 0).mean() > 0.5 and not kept:  # A script that sorts its rows ignores that.
            findings.doubts.append(
                "Changing a few records moves steps that they are not in, as a vocabulary or "
                "codes that are read from the records would. Fix those from public knowledge."
            )
        findings.untested.append(_UNSAVED)
    return kept


_UNSAVED = (
    "Statistics of some columns that shape the steps but are not saved, such as class weights."
)


def accuse_preprocessing(
    findings: Findings, run: NoisyRun, table: pd.DataFrame, evidence: PValue, share: float
) -> None:
    """On `table`, the statistic is another."""
    message = (
        "A record moves steps whose batch it is not in, since a statistic of the whole file enters "
        "every gradient without noise."
    )
    ruling = findings.weigh(evidence, share, "steps without the record")
    source = locating.source_of_preprocessing(run, table)
    message, remedy, line = explained(source, message, PUBLIC_OR_NOISY)
    findings.accuse(ruling, Cause.UNPROTECTED_STATE, message, remedy, {"summary": _HELD}, line)


def accuse_lasting(run: NoisyRun, findings: Findings) -> None:
    message = "One record in one batch moves all later steps, though every noisy sum is the same."
    remedy = (
        "Let only the noisy sum change the weights. Divide it by a fixed number, give every tensor "
        "noise, and keep momentum and statistics only of noisy values."
    )
    summary = "A replay with the same noisy sums, in which one batch lacks one record."
    words = explained(locating.source_of_lasting(run), message, remedy)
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
