"""Which steps read the same records, whatever copies the script made of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from dpaudit.attacks.batches.copies import Copies, FieldView, Overlap, Values, find_copies
from dpaudit.attacks.batches.sampler import Rows
from dpaudit.audit.training.watch.log import RECORDS_PER_SOURCE, LoggedStep, Population, RunLog
from dpaudit.audit.training.watch.tables import SeenRows, views_of

# A new table is compared with this many of a model's earlier ones, and so many tables at most.
_MOST_ORIGINALS, _MOST_LINKED = 4, 300
# Two samples of one table that are expected to share this many rows share none with chance e^-20.
_SURELY_SHARED = 20
_NO_ROWS = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class ReadRecords:
    """Those that some steps read."""

    drawn: Rows
    """The numbers of those that were in a batch."""
    offered: Rows
    """The numbers of all in the loaders' data sets."""
    unnumbered: list[FieldView]


class RecordIndex:
    """The tables of one run."""

    def __init__(self, log: RunLog, tables: list[SeenRows]) -> None:
        self._tables, self._log = tables, log
        self._views = cache(lambda source: tables[source].views())
        self._copies = cache(lambda a, b: find_copies(self._views(a), self._views(b)))

    def link_copies(self, steps: Sequence[LoggedStep]) -> None:
        """Give a record one number in all the tables that these steps read."""
        populations = [p for p in dict.fromkeys(step.population for step in steps) if p is not None]
        numbered = [p.identities for p in populations if p.identities is not None]
        sources = list(dict.fromkeys(s for ids in numbered for s in _sources_in(ids)))
        if not 1 < len(sources) <= _MOST_LINKED:
            return
        numbers: dict[int, Rows] = {}
        originals: list[int] = []
        for source in sources:
            own = source * RECORDS_PER_SOURCE + np.arange(self._tables[source].size)
            for original in originals[:_MOST_ORIGINALS]:
                if (found := self._copies(source, original)).complete:
                    inside = (found.first < len(own)) & (found.second < len(numbers[original]))
                    own[found.first[inside]] = numbers[original][found.second[inside]]
                if source not in _sources_in(own):
                    break
            else:
                originals.append(source)
            numbers[source] = own
        linked: dict[bytes, Population] = {}
        replaced: dict[Population | None, Population] = {}
        for population in populations:
            if (old := population.identities) is not None:
                new = old.copy()
                for source in _sources_in(old):
                    here = old // RECORDS_PER_SOURCE == source
                    new[here] = numbers[source][old[here] % RECORDS_PER_SOURCE]
                kept = population if np.array_equal(old, new) else Population(new)
                replaced[population] = linked.setdefault(new.tobytes(), kept)
        for step in steps:
            step.population = replaced.get(step.population, step.population)

    def read_by(self, steps: Sequence[LoggedStep], *, from_loaders: bool = True) -> ReadRecords:
        batches: defaultdict[Population, list[Rows]] = defaultdict(list)
        for step in steps if from_loaders else ():
            if step.population is not None and (step.batches or step.setting):
                batches[step.population] += step.batches
        drawn, offered, unnumbered = [_NO_ROWS], [_NO_ROWS], []
        for population, own in batches.items():
            if (identities := population.identities) is None:
                unnumbered += self._views(population.source)
                continue
            positions = np.concatenate([_NO_ROWS, *own])
            known = len(positions) and positions.max() < len(identities)
            drawn.append(identities[positions] if known else identities)
            offered.append(identities)
        given = [
            (v, None)
            for s in steps
            if s.reach and not (from_loaders and s.batches)
            for v in s.reach.values
        ]
        unnumbered += views_of(given)
        unnumbered += self._inputs_behind(unnumbered, np.concatenate(offered))
        return ReadRecords(
            np.unique(np.concatenate(drawn)), np.unique(np.concatenate(offered)), unnumbered
        )

    def _inputs_behind(self, unnumbered: list[FieldView], offered: Rows) -> list[FieldView]:
        """Where rows are a model's outputs, such as features: the rows that it was run on."""
        behind = []
        for inputs, outputs in self._computed:
            matches = [find_copies([outputs], unnumbered).first]
            for source in _sources_in(offered):
                found = find_copies([outputs], self._views(source))
                own = np.isin(source * RECORDS_PER_SOURCE + found.second, offered)
                matches.append(found.first[own])
            rows = np.unique(np.concatenate(matches))
            if len(rows := rows[rows < len(inputs)]):
                behind.append(FieldView(inputs[rows], None))
        return behind

    @cached_property
    def _computed(self) -> list[tuple[Values, FieldView]]:
        joined = []
        for calls in self._log.computed:
            widths = [part.shape[1] for part in calls[-1]]
            alike = [call for call in calls if [part.shape[1] for part in call] == widths]
            inputs, outputs = map(np.concatenate, zip(*alike, strict=True))
            once = np.sort(FieldView(outputs, None).distinct[1])
            joined.append((inputs[once], FieldView(outputs[once], None)))
        return joined

    def overlap(self, records: ReadRecords, private: ReadRecords) -> Overlap:
        """UNKNOWN also where nothing was seen of the `records`."""
        if _shared(records, private, records.offered, records.offered):
            return Overlap.SOME
        best = Overlap.NONE if len(records.drawn) or records.unnumbered else Overlap.UNKNOWN
        for source, other, found in self._comparisons(records, private):
            first = None if source is None else source * RECORDS_PER_SOURCE + found.first
            second = None if other is None else other * RECORDS_PER_SOURCE + found.second
            if found.overlap is Overlap.SOME and _shared(records, private, first, second):
                return Overlap.SOME
            if found.overlap is Overlap.UNKNOWN or (found.overlap and not len(found.first)):
                best = Overlap.UNKNOWN
        return best

    def _comparisons(
        self, records: ReadRecords, private: ReadRecords
    ) -> Iterator[tuple[int | None, int | None, Copies]]:
        for source in _sources_in(records.offered):
            for other in _sources_in(private.offered):
                if source != other:
                    yield source, other, self._copies(source, other)
            yield source, None, find_copies(self._views(source), private.unnumbered)
        for other in _sources_in(private.offered):
            yield None, other, find_copies(records.unnumbered, self._views(other))
        yield None, None, find_copies(records.unnumbered, private.unnumbered)


def _sources_in(identities: Rows) -> list[int]:
    return list(np.unique(identities // RECORDS_PER_SOURCE).tolist())


def _shared(
    records: ReadRecords, private: ReadRecords, first: Rows | None, second: Rows | None
) -> bool:
    """Whether both read one record, which is `first[i]` to these and `second[i]` to the private."""
    if second is None:
        return first is None or bool(np.isin(first, records.drawn).any())
    read = second if first is None else second[np.isin(first, records.drawn)]
    if np.isin(read, private.drawn).any():
        return True
    # Samplers may split one data set. A short run, though, need not have drawn these rows yet.
    expected = (
        np.isin(read, private.offered).sum() * len(private.drawn) / max(len(private.offered), 1)
    )
    return bool(0 < expected < _SURELY_SHARED)
