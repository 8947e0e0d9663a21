"""Names a leak by how the synthetic tables behave. Only the judge says whether there is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpaudit.attacks.outputs.features import Feature, Kind
from dpaudit.attacks.synthetic.summary import Of, Statistic
from dpaudit.audit.engine.goal import Goal
from dpaudit.audit.synthetic.domain import MadeUp
from dpaudit.audit.synthetic.leaks import Leak, LeakDiagnosis
from dpaudit.audit.synthetic.summaries import ROWS, Summaries, feature_of, statistics_in

_COPIES = Statistic(Of.COPIES)
_HARDLY_EVER = 0.04
_CAUTION = 3.0
_EDGES = (Of.LEAST, Of.GREATEST, Of.CLOSEST, Of.EQUAL, Of.DISTINCT)
_RELATIONS = (Of.BOTH, Of.CORRELATION)
# In records. Counting moves a share by at most one record's part of the table.
_HEAVY = 1.5

Control = Callable[[], Summaries | None]
"""Makes a few fits on the target beside one other record, if the runs allow."""


def diagnose(
    outputs: Summaries, goal: Goal, read: Sequence[Feature], control: Control
) -> LeakDiagnosis:
    """The likeliest fault, given the features that the attack reads."""
    case = _Case(outputs, goal, statistics_in(read), control)
    if read[0].kind is Kind.SCORE and not case.shows_alone:
        return LeakDiagnosis(Leak.UNEXPLAINED)
    rules: list[Callable[[], LeakDiagnosis | None]] = [
        case.failure,
        case.size,
        case.heavy_record,
        case.whole_rows,
        case.wording,
        case.fixed_seed,
        case.values_appear,
        case.codes_appear,
        case.no_fresh_noise,
        case.one_column,
        case.relation,
        case.many_columns,
    ]
    return next(filter(None, (rule() for rule in rules)), LeakDiagnosis(Leak.UNEXPLAINED))


def _travels_whole(outputs: Summaries) -> bool:
    """Whether the target comes out as a whole row, and not as values that meet by chance."""
    if not _only_with_target(outputs, _COPIES):
        return False
    columns = [s.columns[0] for s in outputs.of(Of.LIKE)]
    near = {at: outputs[_near(outputs, at)][0] for at in columns}
    copies = outputs.mean(_COPIES)[0]
    telling = [at for at in columns if _only_with_target(outputs, _near(outputs, at))]
    if len(columns) == 1:
        return bool(outputs.mean(Statistic(Of.EQUAL, (columns[0],)))[0] > 0.9 * copies)
    # A near copy may differ in a fifth of its columns, so chance is given the rarest fifth.
    shares = np.sort(np.nan_to_num(list(near.values())), axis=0)[len(columns) // 5 :]
    by_chance = shares.prod(axis=0).mean()
    together = all(copies >= 0.6 * np.nan_to_num(near[at]).mean() for at in telling)
    return bool(together and copies >= 3 * by_chance)


def _near(outputs: Summaries, at: int) -> Statistic:
    return Statistic(Of.NEAR if outputs.values.columns[at].ordered else Of.LIKE, (at,))


def _only_with_target(outputs: Summaries, statistic: Statistic) -> bool:
    member, other = outputs.seen(statistic)
    return member > 0 and other <= _HARDLY_EVER * member


@dataclass(frozen=True)
class _Case:
    outputs: Summaries
    goal: Goal
    used: Sequence[Statistic]
    control: Control

    @property
    def shows_alone(self) -> bool:
        """Whether any built-in statistic shows the leak."""
        return any(merit > self.goal.bar / 2 for merit in self._merits.values())

    def failure(self) -> LeakDiagnosis | None:
        member, other = (np.isnan(side).mean() for side in self.outputs[ROWS])
        read = list(self.used) not in ([], [ROWS])
        if max(member, other) <= 4 * min(member, other) or (read and abs(member - other) < 0.5):
            return None
        if member > other and self._missing:
            return LeakDiagnosis(Leak.MISSING_VALUES)
        refused = member > other and self.outputs.values.undeclared(self.outputs.game.target)
        return LeakDiagnosis(Leak.REFUSAL if refused else Leak.FAILURE)

    def size(self) -> LeakDiagnosis | None:
        if list(self.used) == [Statistic(Of.HEADER)]:
            return LeakDiagnosis(Leak.COLUMNS)
        if list(self.used) != [ROWS]:
            return None
        if min(self.outputs.seen(ROWS)) < _HARDLY_EVER < max(self.outputs.seen(ROWS)):
            return LeakDiagnosis(Leak.CELLS)
        return LeakDiagnosis(Leak.SIZE if self.outputs.game.rival is None else Leak.FILTERED_SIZE)

    def whole_rows(self) -> LeakDiagnosis | None:
        if not _travels_whole(self.outputs):
            return None
        # Rows that are copied need no company, and their count carries no noise.
        company = any(record == self.outputs.game.target for record, _ in self.outputs.game.crowd)
        return LeakDiagnosis(
            Leak.CELLS if company or self._scatters(_COPIES, 0) else Leak.COPIED_ROWS
        )

    def wording(self) -> LeakDiagnosis | None:
        outputs = self.outputs
        found = [s for s in outputs.of(Of.WORDING) if _only_with_target(outputs, s)]
        # Under a fixed seed, a few words of a public vocabulary may come out by its luck.
        if outputs.is_constant:
            found = [s for s in found if s.columns[0] in self._outlying or outputs.mean(s)[0] > 0.5]
        else:
            found = found or list(filter(self._rises, outputs.of(Of.WORDING)))
        return (
            LeakDiagnosis.among(Leak.COPIED_TEXT, (s.columns[0] for s in found)) if found else None
        )

    def fixed_seed(self) -> LeakDiagnosis | None:
        if self.outputs.is_constant and not self._appearing:
            return LeakDiagnosis(Leak.FIXED_SEED)
        return None

    def heavy_record(self) -> LeakDiagnosis | None:
        """A category that noise alone brings out, and that the target moves as many records would.

        Where the other records drown it, it seems to come out of the target alone.
        """
        heavy = [s for s in self.outputs.of(Of.LIKE) if self._outweighs(s)]
        if not heavy or (control := self.control()) is None:
            return None
        columns = [s.columns[0] for s in heavy if control.seen(s)[1]]
        return LeakDiagnosis.among(Leak.HEAVY_RECORD, columns) if columns else None

    def values_appear(self) -> LeakDiagnosis | None:
        outputs, appearing = self.outputs, self._appearing
        if not appearing:
            return None
        # Noisy counts that are written out row for row scatter just as a small sample does.
        written_out = not self._is_large and np.ptp(np.nan_to_num(outputs[ROWS][0])) > 0
        if all(map(self._is_faithful, appearing)) and not (outputs.is_constant or written_out):
            return LeakDiagnosis.among(Leak.UNNOISED_COLUMN, appearing)
        if all(np.isnan(outputs.summary.target[at]) for at in appearing):
            return LeakDiagnosis(Leak.MISSING_VALUES)
        if categories := [at for at in appearing if not self._is_ordered(at)]:
            return LeakDiagnosis.among(Leak.CATEGORIES, categories)
        if confined := list(filter(self._is_confined, appearing)):
            return LeakDiagnosis.among(Leak.RANGE, confined)
        if edged := [s.columns[0] for s in outputs.of(Of.EQUAL) if _only_with_target(outputs, s)]:
            return LeakDiagnosis.among(Leak.RANGE, edged)
        return LeakDiagnosis.among(Leak.UNBOUNDED, appearing) if self._outlying else None

    def codes_appear(self) -> LeakDiagnosis | None:
        """One more distinct value with the target, in a spelling that the audit cannot read."""
        counts = self.outputs.of(Of.UNMATCHED)
        found = [s for s in counts if self._rises(s) and np.ptp(self.outputs[s][1]) == 0]
        return (
            LeakDiagnosis.among(Leak.CATEGORIES, (s.columns[0] for s in found)) if found else None
        )

    def no_fresh_noise(self) -> LeakDiagnosis | None:
        """Only where the output is far larger than the input, so that noise would show."""
        outputs = self.outputs
        if not self._is_large:
            return None
        steady = [
            statistic.columns[0]
            for statistic in outputs.of(Of.LIKE)
            if self._merits[statistic] > self.goal.bar / 2
            and 0 < outputs.mean(statistic)[0] < 1
            and not any(self._scatters(statistic, side) for side in (0, 1))
        ]
        if faithful := [at for at in steady if self._is_faithful(at)]:
            return LeakDiagnosis.among(Leak.UNNOISED_COLUMN, faithful)
        categories = [at for at in steady if not self._is_ordered(at)]
        return LeakDiagnosis.among(Leak.STALE_NOISE, categories) if categories else None

    def one_column(self) -> LeakDiagnosis | None:
        alone = [s for s in self._single if self._merits[s] > self.goal.bar]
        alone = alone or [s for s in self.used if len(self.used) == len(s.columns) == 1]
        if not alone:
            return None
        if all(statistic.of is Of.MISSING for statistic in alone) or self._missing:
            return LeakDiagnosis(Leak.MISSING_VALUES)
        numbers = [s for s in alone if self._is_ordered(s.columns[0])]
        if edged := [s.columns[0] for s in numbers if s.of in _EDGES and self._is_rigid(s)]:
            return LeakDiagnosis.among(Leak.RANGE, edged)
        if piled := [s.columns[0] for s in numbers if self._piles_up(s.columns[0])]:
            return LeakDiagnosis.among(Leak.RANGE, piled)
        if numbers and self._outlying:
            return LeakDiagnosis.among(Leak.UNBOUNDED, (s.columns[0] for s in numbers))
        return LeakDiagnosis.among(Leak.TOO_LITTLE_NOISE, (s.columns[0] for s in alone))

    def relation(self) -> LeakDiagnosis | None:
        related = self.outputs.of(*_RELATIONS)
        best = max(related, key=self._merits.__getitem__, default=None)
        single = max((self._merits[statistic] for statistic in self._single), default=0.0)
        if best is None or self._merits[best] < max(1.5 * single, self.goal.bar / 2):
            return None
        if self.outputs.game.balanced:
            return LeakDiagnosis(Leak.STRUCTURE, best.columns)
        empty = best.of is Of.BOTH and _only_with_target(self.outputs, best)
        if empty and self._scatters(best, 0) and not any(map(self._is_ordered, best.columns)):
            return LeakDiagnosis(Leak.CELLS, best.columns)
        return LeakDiagnosis(Leak.CORRELATION, best.columns)

    def many_columns(self) -> LeakDiagnosis | None:
        leaking = {s.columns[0] for s in self._single if self._merits[s] > self.goal.bar / 5}
        if not leaking:
            return None
        return LeakDiagnosis.among(
            Leak.BUDGET if len(leaking) > 1 else Leak.TOO_LITTLE_NOISE, leaking
        )

    @cached_property
    def _appearing(self) -> list[int]:
        """The columns in which the target's value comes out only when it goes in."""
        outputs = self.outputs
        found = [s.columns[0] for s in outputs.of(Of.LIKE) if _only_with_target(outputs, s)]
        # Under a fixed seed, a value of a public domain may do so by the luck of that seed.
        return [at for at in found if at in self._outlying] if outputs.is_constant else found

    @cached_property
    def _is_large(self) -> bool:
        return bool(self.outputs.mean(ROWS)[0] >= 4 * self.outputs.summary.others.shape[1])

    @cached_property
    def _outlying(self) -> list[int]:
        return self.outputs.values.undeclared(self.outputs.game.target)

    @cached_property
    def _missing(self) -> bool:
        values = self.outputs.values
        return self.outputs.game.target == values.made_up(values.typical(1), MadeUp.MISSING)

    @cached_property
    def _single(self) -> list[Statistic]:
        return [statistic for statistic in self.outputs.statistics if len(statistic.columns) == 1]

    @cached_property
    def _merits(self) -> dict[Statistic, float]:
        """What each statistic would show alone, on the scale of `goal.bar`."""
        return {
            statistic: self.outputs.best_event(feature_of(statistic), self.goal, _CAUTION).merit
            for statistic in self.outputs.statistics
        }

    def _rises(self, statistic: Statistic) -> bool:
        """Whether the target raises it by more than it varies without the target."""
        member, other = map(np.nan_to_num, self.outputs[statistic])
        return bool(member.mean() > other.mean() + other.std())

    def _outweighs(self, share: Statistic) -> bool:
        if self._is_ordered(share.columns[0]) or share.columns[0] in self._outlying:
            return False
        member, other = map(np.nan_to_num, self.outputs[share])
        error = np.sqrt((member.var() + other.var()) / self.outputs.fits)
        shift = member.mean() - other.mean() - _CAUTION * error
        return bool(shift * self.outputs.summary.others.shape[1] > _HEAVY)

    def _is_ordered(self, at: int) -> bool:
        return self.outputs.values.columns[at].ordered

    def _is_confined(self, at: int) -> bool:
        """Whether, without the target, the synthetic numbers keep to the other records' range."""
        outside, usual = (
            self.outputs.mean(Statistic(of, (at,)))[1] for of in (Of.OUTSIDE, Of.USUAL)
        )
        # Code widens the empty range of a constant column a little. Beside an outlier, though, any
        # spread looks little.
        return outside < 0.01 or (usual > 0.99 and at not in self._outlying)

    def _is_rigid(self, statistic: Statistic) -> bool:
        """Whether a statistic keeps to one value on each side, as an edge does, and they differ."""
        low, high = np.nanquantile(np.array(self.outputs[statistic]), [0.3, 0.7], axis=1)
        return bool((high - low).max() < 0.1 * abs(low[0] - low[1]))

    def _piles_up(self, at: int) -> bool:
        """Whether continuous values pile up on a real one, as they do in bins cut at quantiles."""
        piled, distinct = (
            self.outputs.mean(Statistic(of, (at,))) for of in (Of.PILED, Of.DISTINCT)
        )
        return max(piled) > 0.2 and max(distinct) > 0.1 * self.outputs.mean(ROWS)[0] > 2

    def _scatters(self, share: Statistic, side: int) -> bool:
        """Whether a share varies between fits by more than the sampling of rows explains."""
        shares, rows = self.outputs[share][side], self.outputs[ROWS][side]
        kept = ~np.isnan(shares)
        if kept.sum() < 3:
            return False
        mean = shares[kept].mean()
        sampling = mean * (1 - mean) * np.mean(1 / rows[kept])
        return bool(shares[kept].var() > (1.2 + 4 / np.sqrt(kept.sum())) * sampling)

    def _is_faithful(self, at: int) -> bool:
        like = Statistic(Of.LIKE, (at,))
        ratio = self.outputs.mean(like)[0] / self.outputs.summary.true_shares[at]
        return bool(0.8 < ratio < 1.25) and not self._scatters(like, 0)
