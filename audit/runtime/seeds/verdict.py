"""Audits a function as fresh interpreters would run it, and then as if its seeds were secret."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ParamSpec

from dpaudit.audit.core.judge import with_doubt, with_finding
from dpaudit.audit.core.provenance import target_hash
from dpaudit.audit.core.report import Basis, Cause, Finding, Report, Verdict
from dpaudit.audit.core.settings import checked_seed
from dpaudit.audit.runtime.clock import Stopped, current_clock, without_evidence
from dpaudit.audit.runtime.exits import exits_refused
from dpaudit.audit.runtime.seeds.trial import SeedTrial
from dpaudit.audit.runtime.seeds.wrappers import AsFresh
from dpaudit.audit.runtime.targets import Target, bind, open_parameters

P = ParamSpec("P")
Start = Callable[[Target, Mapping[str, Any]], SeedTrial | None]
"""Checks an audit's arguments and tries its target. None where there is no function to call."""

_MESSAGE = (
    "The noise follows from a seed that is the same in every fresh run, so whoever has the code "
    "can subtract it."
)
_REMEDY = (
    "Draw the noise from a generator that is given no seed, such as np.random.default_rng(). If "
    "the seed will be kept secret, audit with --secret-seed."
)
_UNKNOWN = (
    "The noise follows from a generator that was given a seed, and the audit cannot tell whether "
    "that seed is the same in every fresh run. Give the generator no seed, or audit the function "
    "from a file of its own, or with --secret-seed if the seed stays secret."
)
_REPEATS = {
    "summary": "Fresh runs on your table all gave one output, and on a changed table another."
}
_WITH_SECRET = "The other figures are those of the target with secret seeds in place of its own."
# No audit starts with fewer runs.
_FEWEST_RUNS = 20
# The part of a cap on runs that is kept to tell a seed's fault from any other.
_SECOND_PART = 1 / 3
# Two audits of one fault give bounds on ε that are closer than this.
_CLEARLY_MORE = 0.5
# What an audit makes of noise that never varies. Only other seeds could tell the two apart.
_LIKE_FIXED_NOISE = (Cause.NOISE, Cause.UNEXPLAINED)
_WRITES_FILES = ("risk_table", "posteriors", "cache")


def with_fixed_seeds_judged(start: Start) -> Callable[[Callable[P, Report]], Callable[P, Report]]:
    """For an audit with the parameters `target`, `arguments`, `runs`, `seed` and `secret_seed`."""

    def decorate(audit: Callable[P, Report]) -> Callable[P, Report]:
        @wraps(audit)
        def judged(*args: P.args, **keywords: P.kwargs) -> Report:
            given = inspect.signature(audit).bind(*args, **keywords)
            given.apply_defaults()
            with exits_refused():
                return _audited(audit, start, given.arguments)

        return judged

    return decorate


def _audited(audit: Callable[..., Report], start: Start, given: dict[str, Any]) -> Report:
    if not callable(given["target"]):
        return audit(**given)
    target = bind(given["target"], given["arguments"])
    given |= {"target": target, "arguments": None, "seed": checked_seed(given["seed"])}
    if (trial := _tried(start, target, given)) is None:
        return audit(**given)
    report = _Audits(audit, given, trial).report()
    provenance = dict(report.provenance)
    # A hash of the source would confirm a guess at the seed.
    provenance["target_sha256"] = None if given["secret_seed"] else target_hash(target)
    if "runs" in (parameters := provenance["parameters"]) and given["runs"] is not None:
        provenance["parameters"] = {**parameters, "runs": given["runs"]}
    return replace(report, runs=report.runs + trial.runs, provenance=provenance)


def _tried(start: Start, target: Target, given: Mapping[str, Any]) -> SeedTrial | None:
    """The audit's own `rng` must not hide a fixed seed that the target would use without it."""
    if "rng" in open_parameters(target) and not given["secret_seed"]:
        default = inspect.signature(target).parameters["rng"].default
        if default is not inspect.Parameter.empty:
            trial = start(partial(target, rng=default), given)
            if trial is None or trial.finds_seeds:
                return trial
            if not trial.failed:
                trial.target = target
                return trial
    return start(target, given)


class _Audits:
    """Only the first audit that it runs can turn the verdict, so each has the whole confidence."""

    def __init__(
        self, audit: Callable[..., Report], given: Mapping[str, Any], trial: SeedTrial
    ) -> None:
        self._audit, self._given, self._trial = audit, given, trial

    def report(self) -> Report:
        trial = self._trial
        if self._given["secret_seed"]:
            report = self._with_secret_seeds(1.0)
            return replace(
                report, notes=(*report.notes, "The target's seeds are taken to be secret.")
            )
        fixed, known = trial.fixed_generators
        if not trial.finds_seeds:
            return self._run(trial.target, 1.0)
        as_fresh = AsFresh.of(trial.target, fixed)
        if trial.claim is None:
            return self._run(as_fresh, 1.0)
        decided = trial.seeds_decide_all(fixed)
        if self._given.get("keep_seeds") and known:
            report = self._run(as_fresh, 1.0)
            if not decided:
                return report
            others = tuple(one for one in report.findings if one.cause not in _LIKE_FIXED_NOISE)
            return self._accused(replace(report, findings=others))
        if not decided:
            return self._compared(self._run(as_fresh, 1 - _SECOND_PART), known)
        report = self._with_secret_seeds(1.0)
        report = replace(report, notes=(*report.notes, _WITH_SECRET))
        return self._accused(report) if known else with_doubt(report, _UNKNOWN)

    def _compared(self, as_fresh: Report, known: bool) -> Report:
        """A seed is at fault where the attack needs it. One that only shuffles rows never is."""
        if as_fresh.verdict is not Verdict.VIOLATED:
            return as_fresh
        files = dict.fromkeys(name for name in _WRITES_FILES if name in self._given)
        secret = self._with_secret_seeds(_SECOND_PART, **files)
        runs = as_fresh.runs + secret.runs
        if as_fresh.findings[0].cause is Cause.RANDOMNESS:
            gain = True  # The audit saw the noise itself repeat.
        elif not current_clock().seconds_left:
            gain = False  # An audit that was cut off may have missed a leak that needs no seed.
        elif self._given["runs"] is None or None in (as_fresh.epsilon_lower, secret.epsilon_lower):
            # Without a cap an audit ends at its first refutation, so its bound says little.
            gain = secret.verdict is not Verdict.VIOLATED
        else:
            gain = (as_fresh.epsilon_lower or 0) > (secret.epsilon_lower or 0) + _CLEARLY_MORE
            # Fewer runs bound ε lower, but a leak that needs no seed still reaches the ceiling.
            gain &= (secret.epsilon_lower or 0) < (secret.epsilon_ceiling or 0) - _CLEARLY_MORE
        if not known:
            return replace(with_doubt(secret, _UNKNOWN), runs=runs)
        if not gain:
            return replace(as_fresh, runs=runs)
        report = replace(as_fresh, findings=secret.findings, runs=runs)
        return self._accused(report, as_fresh.findings[0])

    def _accused(self, report: Report, attack: Finding | None = None) -> Report:
        """The report with the seed's fault after any others, and the attack that showed it."""
        finding = Finding(Cause.RANDOMNESS, _MESSAGE, _REMEDY, Basis.PREMISE, None, _REPEATS)
        if attack is not None:
            finding = replace(attack, cause=Cause.RANDOMNESS, message=_MESSAGE, remedy=_REMEDY)
        return with_finding(report, replace(finding, location=self._trial.location))

    def _with_secret_seeds(self, part: float, **changes: Any) -> Report:
        trial = self._trial
        if trial.repeats_unseen:  # Each process would repeat the others.
            changes |= {"workers": 1, "scheduler": None}
        stays = self._given.get("keep_seeds") and not self._given["secret_seed"]
        return self._run(trial.target if stays else trial.with_secret_seeds(), part, **changes)

    def _run(self, target: Target, part: float, **changes: Any) -> Report:
        given = self._given
        if (runs := given["runs"]) is not None:
            runs = max(int((runs - self._trial.runs) * part), min(runs, _FEWEST_RUNS))
        try:
            return self._audit(**{**given, "target": target, "runs": runs, **changes})
        except Stopped:  # What the trial or an earlier audit has shown still stands.
            return without_evidence("", self._trial.claim, given["confidence"], given["seed"])
