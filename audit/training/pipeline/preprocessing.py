"""Finds statistics of the whole file that enter the gradients, and are never saved."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from dpaudit.audit.core.evidence import PValue
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.pipeline import locating
from dpaudit.audit.training.pipeline.changes import Changes
from dpaudit.audit.training.pipeline.diagnosis import PUBLIC_OR_NOISY, explained, where
from dpaudit.audit.training.pipeline.noise import WINDOW, NoisyRun
from dpaudit.audit.training.pipeline.outside import HELD
from dpaudit.audit.training.pipeline.recording.log import Rows
from dpaudit.audit.training.pipeline.replays import Replay

_SMALL_BATCH, _SMALL_BATCH_SHARE = 4, 0.1
# A statistic of the file shifts each gradient a little, and another record in its place by far.
_SLIGHT = 0.2
# Of the change to the sums. Rounding in single precision leaves about 1e-6.
_ADDS_UP = 1e-4
# So many times a control's misfit is no rounding, whatever the precision.
_PAST_THE_CONTROL = 30
# Of two moves: half precision parts equal ones by 1%, and one in deviations of the noise is real.
_ALIKE, _LEAST_MOVE = 0.05, 1e-3


def weigh_preprocessing(run: NoisyRun, changes: Changes, findings: Findings) -> bool:
    """Returns whether rows keep their places when their features change."""
    return _Search(run, changes, findings).weigh()


def accuse_preprocessing(
    findings: Findings, source: locating.LeakSource, p_value: float = 0.0
) -> None:
    message = (
        "A record moves steps whose batch it is not in, since a statistic of the whole file enters "
        "the gradients without noise."
    )
    ruling = findings.weigh(PValue(p_value), 0.01 if p_value else 0, "steps without the record")
    message, remedy, line = explained(source, message, PUBLIC_OR_NOISY)
    findings.accuse(ruling, Cause.UNPROTECTED_STATE, message, remedy, {"summary": HELD}, line)


class _Misfit(NamedTuple):
    """Of the change that another file makes to the sums, what its two halves do not add up to."""

    excess: float
    change: float


class _Search:
    def __init__(self, run: NoisyRun, changes: Changes, findings: Findings) -> None:
        self.run, self.changes, self.findings = run, changes, findings
        # In a narrower window, a single step that stays would clear a statistic.
        self.window = min(WINDOW, len(run.steps))
        self.short: dict[str, Any] = {"max_steps": run.max_steps(self.window)}
        self.rows = max((toss.size for toss in run.steps.batches if toss), default=0)
        self.has_coins = bool(run.steps.coin_sites)
        self.cleared: set[str] = set()
        """Columns that were shown to reach a step only through its own records."""

    def weigh(self) -> bool:
        changes, in_place = self.changes, True
        for columns, other in self._other_files():
            if (found := self._misfit(other)) is None or not found.change:
                continue
            if found.excess <= _ADDS_UP * found.change:
                self.cleared = columns
            else:
                in_place = self._weigh_small_batches(columns)
                if (columns <= self.cleared or not self.has_coins) and not self.findings.causes:
                    self._weigh_misfit(columns, other, found)
            break
        else:
            in_place = self._weigh_small_batches(set(changes.roles))
        left = [name for name in changes.roles if name not in self.cleared]
        if left and not (self.findings.causes or self.findings.doubts):
            self._weigh_shares(left)
        return in_place

    def _other_files(self) -> Iterator[tuple[set[str], Replay]]:
        """A stratified split puts other records in each place if the label changes."""
        run, changes = self.run, self.changes
        every, frame = set(changes.roles), changes.frame
        if run.unlike and run.unlike.table is not None:
            table = run.unlike.table
            yield {name for name in every if not table[name].equals(frame[name])}, run.unlike
        binary = {name for name in changes.classes if frame[name].nunique() == 2}
        fewer = every - binary - set(list(changes.roles)[-1:]), set(changes.features)
        for columns in fewer[: 2 - (fewer[0] == fewer[1])]:
            if columns:
                yield columns, run.base.replay(changes.turned(columns), **self.short)

    def _misfit(self, other: Replay) -> _Misfit | None:
        """Two files with half of each have the sums of the two, if no record affects another's.

        None where the script takes other steps on them, or picks other rows.
        """
        assert other.table is not None
        run, replays = self.run, [other]
        for half in locating.halves(self.changes.records, self.changes.frame, other.table):
            if replays[-1].failed or replays[-1].reordered:
                return None
            replays.append(run.base.replay(half, **self.short))
        sums = run.steps.sums[run.steps.sums < min(one.in_step for one in replays)]
        if replays[-1].failed or replays[-1].reordered or not len(sums):
            return None
        own = run.base.recording.sums["sketch"][sums]
        whole, first, second = (
            np.nan_to_num((one.own.sums["sketch"][sums] - own) / run.steps.scales[sums])
            for one in replays
        )
        excess, change = np.linalg.norm(whole - first - second), np.linalg.norm([first, second])
        return _Misfit(float(excess), float(change))

    def _weigh_misfit(self, columns: set[str], other: Replay, found: _Misfit) -> None:
        """A cap at a quantile or a filled gap moves few steps. So does what mixes a batch.

        The control tells them apart: its halves are shuffled, which changes no statistic.
        """
        assert other.table is not None
        run, findings = self.run, self.findings
        shuffled = self.changes.shuffled_in_halves(columns)
        control = self._misfit(run.base.replay(shuffled, **self.short))
        if control is None or found.excess < _PAST_THE_CONTROL * control.excess:
            findings.untested.append(
                "Statistics of the file that are not saved and change only a few records, such as "
                "a cap at a quantile."
            )
            return
        source = locating.source_of_preprocessing(run, other.table)
        if self.has_coins:
            accuse_preprocessing(findings, source)
        elif source.kind:  # Small batches have not shown that the rows keep their places.
            findings.doubts.append(
                f"What a record adds to a step depends on other records, through "
                f"{where(source.line)}. If that is a statistic of the file, take it from public "
                "knowledge or add noise to it. If it splits sorted rows, split the file ahead."
            )

    def _weigh_small_batches(self, among: set[str]) -> bool:
        """A step without any changed record must not move. Returns whether rows stay in place."""
        if not self.has_coins:
            return True
        run, changes, findings = self.run, self.changes, self.findings
        units, level = len(changes.records.units), findings.level(0.01)
        # So few units are changed that all steps would hardly hold one.
        share = min(_SMALL_BATCH_SHARE, (level / 4) ** (1 / self.window) / 2) / _SMALL_BATCH
        order = np.random.default_rng([run.base.plan.entropy, 3]).permutation(units)
        rows = changes.records.rows_of(order[: max(1, int(share * units))])
        base = run.base.varied(batch_size=_SMALL_BATCH, constant=run.side_sites, **self.short)
        steps, kept = run.steps.in_run(base.recording), True
        for columns in (changes.features, sorted(among - set(changes.features))):
            if base.failed or not columns:
                continue
            if (replay := base.replay(changes.turned(columns, rows))).failed or replay.reordered:
                continue
            mus = steps.mus(replay.moves())[: self.window]
            # A script may hold a record several times.
            chance = min(1.0, 2 * _SMALL_BATCH * len(rows) / min(self.rows, len(changes.frame)))
            p_value = float(special.bdtrc((mus > 0).sum() - 1, (mus >= 0).sum(), chance))
            if p_value > level:
                self.cleared |= set(columns)
                continue
            others = steps.mus(base.replay(changes.rolled()).moves())
            moved = others[others > 0]
            if len(moved) and np.median(mus[mus > 0]) < _SLIGHT * np.median(moved):
                source = locating.source_of_preprocessing(run, changes.turned(columns))
                accuse_preprocessing(findings, source, p_value)
                return True
            kept &= columns is not changes.features
            if (others > 0).mean() > 0.5 and not kept:  # A script that sorts its rows ignores that.
                findings.doubts.append(
                    "Changing a few records moves steps that they are not in, as a vocabulary or "
                    "codes that are read from the records would. Fix those from public knowledge."
                )
        return kept

    def _weigh_shares(self, columns: list[str]) -> None:
        """For columns by which rows are put in order, on files with only two kinds of record.

        A step with one record then has one of two values in any order, and a step with two has one
        of three at equal distances. Any other value follows from the shares of the two kinds.
        """
        changes, steps, count = self.changes, self.run.steps, len(self.changes.frame)
        tosses = sum(len(steps.recording.tosses_at(site)) for site in steps.coin_sites)
        is_plain = self.has_coins and not (changes.records.unit or self.run.base.plan.ranks)
        is_plain &= 2 * self.rows > count and tosses < 1.5 * len(steps)
        files = [changes.of_two_kinds(np.arange(count) % 10 < tenths) for tenths in (5, 1, 9)]
        # Some scripts fail on a batch of one.
        for size in (1, 2) if is_plain else ():
            if (odd := self._odd_steps(files, size)) is None:
                continue
            if odd.sum() < 2:
                return
            rng = np.random.default_rng([self.run.base.plan.entropy, 4])
            even = [changes.of_two_kinds(rng.permutation(count) % 10 < 5) for _ in range(2)]
            if (control := self._odd_steps([files[0], *even], size)) is None or control.any():
                break
            source = locating.source_of_preprocessing(self.run, *changes.in_two_shares())
            accuse_preprocessing(self.findings, source)
            return
        self.findings.untested.append(
            f"Statistics of {listing(columns)} that shape the steps but are not saved, such as "
            "class weights."
        )

    def _odd_steps(self, files: list[pd.DataFrame], size: int) -> Rows | None:
        run = self.run
        base = run.base.varied(files[0], batch_size=size, constant=run.side_sites, **self.short)
        steps, mus = run.steps.in_run(base.recording), []
        for table in files[1:]:
            if base.failed or (replay := base.replay(table)).failed or replay.resized:
                return None
            mus.append(steps.mus(replay.moves()))
        near, far = np.sort(mus, axis=0)
        ratios = far[near > _LEAST_MOVE] / near[near > _LEAST_MOVE]
        return np.asarray((ratios > 1 + _ALIKE) & (np.abs(ratios / size - 1) > _ALIKE))
