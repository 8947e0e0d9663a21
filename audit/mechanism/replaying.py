"""Attacks the pairs in a saved report again, on fresh runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import target_hash
from dpaudit.audit.core.report import Report
from dpaudit.audit.engine.drawing import Subject
from dpaudit.audit.engine.game import Channel, Games
from dpaudit.audit.engine.user_attacks import Score
from dpaudit.audit.mechanism.audit import audit_games
from dpaudit.audit.mechanism.domain import read_domain
from dpaudit.audit.mechanism.given import given_pair
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.recipes import Recipe
from dpaudit.audit.mechanism.seeds import try_seeds
from dpaudit.audit.mechanism.witness import Witnesses
from dpaudit.audit.runtime.clock import timed
from dpaudit.audit.runtime.seeds.trial import SeedTrial
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import bind


def _try_seeds(target: Callable[..., Any], given: Mapping[str, Any]) -> SeedTrial:
    report = checked_report(given["report"])
    bounds = (report.provenance.get("parameters") or {}).get("bounds")
    return try_seeds(target, {**given, "claim": report.claim, "bounds": bounds})


@timed("mechanism")
@with_fixed_seeds_judged(_try_seeds)
def replay(
    report: Report | Mapping[str, Any],
    target: Callable[..., Any],
    data: Any,
    *,
    neighbour: Any = None,
    arguments: Mapping[str, Any] | None = None,
    runs: int | None = None,
    attacks: Sequence[Score] = (),
    time_limit: float | None = None,
    confidence: float | None = None,
    seed: int | None = None,
    secret_seed: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Test a report's witnesses against `target` as it is now.

    The tables are those of the report, but the attack is learnt again, so a change that only moves
    or rescales the output does not pass for a fix.

    Args:
        report: From `audit_mechanism`, or its JSON as a mapping.
        target: The function of that audit, or its successor.
        data: The data of that audit. The report holds nothing by which to check that.
        neighbour: The neighbour of that audit, if it was given one.
        arguments: Further keyword arguments of `target`.
        runs: By default, the cap that the audit had, if any.
        attacks: Those of that audit, where one of them made a finding.
        confidence: By default, that of the report.
        time_limit, seed, secret_seed, workers, scheduler, progress: As for `audit_mechanism`.
    """
    report = checked_report(report)
    assert report.claim is not None
    needed = [
        finding.witness["attack"] for finding in report.findings if "attack" in finding.witness
    ]
    if needed and not attacks:
        raise InputError(f"A finding was made by your attack {needed[0]}. Give that attack again.")
    parameters = report.provenance.get("parameters") or {}
    level = report.confidence if confidence is None else confidence
    # The audit's own seed would repeat its runs.
    judge = Judge(report.claim, confidence=level, seed=seed + 1 if seed == report.seed else seed)
    setting = Setting.checked(data, report.claim, parameters.get("bounds"), neighbour)
    target = bind(target, arguments)
    result = audit_games(
        Subject.of(target, setting.domain, attacks=attacks),
        setting,
        [_games(finding.witness, setting) for finding in report.findings],
        judge,
        untested=[
            "Any pair but the witnesses. After a fix, run the whole audit again.",
            "That this is the data of that audit, from which the witnesses were built again.",
        ],
        black_box=bool(parameters.get("black_box")),
        runs=parameters.get("runs") if runs is None else runs,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    )
    changed = target_hash(target) != report.provenance.get("target_sha256")
    note = f"This is a replay. The target has {'' if changed else 'not '}changed since the audit."
    return replace(result, notes=(note, *result.notes))


def checked_report(report: Any) -> Report:
    """The report, refused unless it has witnesses to replay."""
    if isinstance(report, Mapping):
        report = Report.from_dict(report)
    if not isinstance(report, Report):
        raise InputError("Replay takes the report of one audit. Run that audit alone, with --json.")
    if report.audit not in ("mechanism", "release") or report.claim is None:
        raise InputError(
            f"This report is from `dpaudit {report.audit}`, and only those of `dpaudit mechanism` "
            "and `release` can be replayed. Run that audit again, with "
            f"--seed {report.seed} for the same runs."
        )
    if not report.findings:
        raise InputError("This report has no findings, so there is no witness to replay.")
    return report


def _games(witness: Mapping[str, Any], setting: Setting) -> Games:
    if set(witness) == {"summary"}:  # A fixed seed shows on any pair.
        return setting.games()
    try:
        recipe, channel = _recipe(witness["pair"], setting), Channel(witness["channel"])
        _check_neighbours(recipe, setting, bounded=channel is not Channel.MISSING_VALUES)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"A witness in this report is damaged, or does not fit this data "
            f"({type(error).__name__}: {error}). Give the data of that audit, or run it again."
        ) from error
    return Games([recipe], channel=channel)


def _check_neighbours(recipe: Recipe, setting: Setting, *, bounded: bool) -> None:
    """A report can be edited, and the claim covers only true neighbours."""
    first, second = sorted(recipe.tables(setting.domain), key=len, reverse=True)
    domain = read_domain(first, setting.claim.unit, setting.covered_bounds if bounded else None)
    given_pair(domain, second, setting.claim, may_be_equal=True)


def _recipe(pair: Mapping[str, Any], setting: Setting) -> Recipe:
    if pair["kind"] != "given":
        return Witnesses(setting.domain, setting.claim).from_dict(pair)
    if setting.given is None:
        raise InputError("That audit was given a neighbour. Give the same one again.")
    return setting.given
