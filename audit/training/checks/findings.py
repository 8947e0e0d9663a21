"""Findings wait here until all checks are done, so that the gravest can be reported first."""

from collections.abc import Iterable, Mapping
from typing import Any

from dpaudit.attacks.outputs import features
from dpaudit.audit.core.evidence import Evidence
from dpaudit.audit.core.judge import Judge, Premise, Ruling
from dpaudit.audit.core.location import Location
from dpaudit.audit.core.report import Cause
from dpaudit.audit.engine.budget import Budget
from dpaudit.audit.training.watch.hooks import Line

_NAMES_SHOWN = 5
_GRAVITY = [
    Cause.DOMAIN,
    Cause.UNPROTECTED_STATE,
    Cause.RANDOMNESS,
    Cause.CLIPPING,
    Cause.NOISE,
    Cause.SAMPLING,
    Cause.COMPOSITION,
    Cause.ACCOUNTING,
]


class Findings:
    """What the checks of one fit have found, with `share` of the judge's chance of error."""

    def __init__(self, judge: Judge, share: float = 1.0) -> None:
        self.judge, self._share = judge, share
        self._found: list[tuple[bool, Ruling, Cause, tuple[str, str, Any], Line | None]] = []
        self.untested: list[str] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.doubts: list[str] = []
        """Why the fit cannot be cleared. Each says what is unknown, and what would settle it."""
        self._of_steps: set[str] = set()

    @property
    def causes(self) -> set[Cause]:
        return {cause for _, _, cause, _, _ in self._found}

    def level(self, share: float) -> float:
        return self.judge.level(share * self._share)

    def budget(self, runs: int, share: float) -> Budget:
        return Budget(self.judge, runs).part(share=share * self._share / self.judge.unspent)

    def weigh(
        self, evidence: Evidence, share: float, attack: str, premise: Premise | None = None
    ) -> Ruling:
        return self.judge.weigh(evidence, share=share * self._share, attack=attack, premise=premise)

    def accuse(
        self,
        ruling: Ruling,
        cause: Cause,
        message: str,
        remedy: str,
        witness: Mapping[str, Any],
        line: Line | None,
        *,
        last: bool = False,
    ) -> None:
        """With `last`, it is listed after all others, which it must not hide."""
        self._found.append((last, ruling, cause, (message, remedy, witness), line))

    def give_up(self, test: str) -> None:
        """The claim needs a test that could not be run. `test` names it, and says why."""
        self.untested.append(test)
        self.doubt_steps(f"The claim needs a test that could not be run. {test}")

    def doubt_steps(self, reason: str) -> None:
        """A doubt about the noise or the batches of the noisy steps, which a replay measures."""
        self.doubts.append(reason)
        self._of_steps.add(reason)

    @property
    def doubts_only_steps(self) -> bool:
        return self._of_steps.issuperset(self.doubts)

    def hand_over(self) -> None:
        for reason in () if self.causes else self.doubts:
            self.judge.cannot_clear(reason)
        if self.causes:
            self.untested += [d for d in self.doubts if not d.endswith(tuple(self.untested))]
        self._found.sort(key=lambda one: (one[0], _GRAVITY.index(one[2])))
        for _, ruling, cause, words, line in self._found:
            self.judge.accuse(ruling, cause, *words, location=line and Location.of(*line))


def listing(names: Iterable[str]) -> str:
    """Such as "a, b and 3 more"."""
    return features.listing(names, _NAMES_SHOWN)
