"""Puts what was confirmed into words, witnesses and pictures.

No figure in a report is in the units of the output, not even on made-up tables, since a target may
hold a bound or a total of the data in itself. Outputs appear as ranks, and shifts as multiples of
the noise. The figures themselves go to standard error.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpaudit.attacks.outputs.events import Event
from dpaudit.attacks.outputs.features import Feature, Kind, Sample, Sides, Unread
from dpaudit.audit.core.ranks import rank_plot
from dpaudit.audit.core.report import Cause
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.engine.candidate import Confirmation, GameCandidate
from dpaudit.audit.engine.drawing import RUNNING_TIME
from dpaudit.audit.engine.game import Channel, Game
from dpaudit.audit.engine.sampler import Sampler
from dpaudit.audit.mechanism import symptoms
from dpaudit.audit.mechanism.clocks import moved_by_the_data
from dpaudit.audit.mechanism.diagnosis import (
    LARGEST_RATIO,
    LONE_KEY,
    OF_CHANNEL,
    SIZE_HINT,
    Case,
    Diagnosis,
    times,
)
from dpaudit.audit.mechanism.masking import Names, Vocabulary
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.probes import Probes
from dpaudit.audit.mechanism.recipes import Moves, Recipe
from dpaudit.audit.mechanism.symptoms import MeasuredNoise
from dpaudit.audit.mechanism.witness import Witnesses
from dpaudit.audit.render.figures import Plot
from dpaudit.audit.render.text import percent
from dpaudit.audit.runtime.clock import Stopped

_UNREAD = {
    Unread.ORDER: "An order of keys that varies within or between batches (return a list of pairs "
    "to attack it).",
    Unread.LATE_ITEMS: "Single items far into a long array or list.",
    Unread.PRIVATE: "The output's private attributes and bookkeeping.",
}
# Two attacks on one fault give bounds on ε that are closer than this.
_CLEARLY_MORE = 0.5
RISK_FIGURES = (
    "This report holds risk figures, and may name your rows by number. It leaves out their values, "
    "and any threshold or scale that could come from them."
)


@dataclass
class Reporter:
    """Explains what one audit has found."""

    sampler: Sampler
    setting: Setting
    _known: dict[Sides, Names] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._judge = self.sampler.budget.judge
        self._witnesses = Witnesses(self.setting.domain, self.setting.claim)
        self._vocabulary = Vocabulary(self.sampler.pilot.subject.target, self.setting.seen)

    def attack(self, event: Event, candidate: GameCandidate) -> str:
        """An event in words that a report may hold."""
        return self._names_in(candidate, candidate.distinguisher.sides).event(event)

    def _names(self, found: Confirmation) -> Names:
        return self._names_in(found.candidate, found.sides)

    def _names_in(self, candidate: GameCandidate, sides: Sides) -> Names:
        if sides not in self._known:
            recipe = _recipe(candidate.game)
            made_up = self._witnesses.is_made_up(recipe)
            self._known[sides] = Names(
                self._vocabulary,
                sides,
                symptoms.noises(sides, candidate.distinguisher.shifts),
                public_difference=self._witnesses.differs_in_public(recipe),
                public_tables=made_up or isinstance(recipe, Moves),
                made_up=made_up,
            )
        return self._known[sides]

    def accuse(self, refuting: list[Confirmation]) -> None:
        """One finding for each fault."""
        neighbours, said = self.setting.neighbours, set()
        for found, channel in _by_channel(refuting):
            probes = Probes(self.sampler, neighbours, found) if neighbours else None
            known = LONE_KEY if found.on_lone_key else OF_CHANNEL.get(channel)
            diagnosis = known or self._diagnosis(found, probes)
            if diagnosis in said:
                continue
            said.add(diagnosis)
            plain = not known and diagnosis.cause not in (Cause.RANDOMNESS, Cause.MISSING_VALUES)
            remedy = diagnosis.remedy + f" {SIZE_HINT}" * bool(
                plain and probes and probes.rests_on_size()
            )
            witness = self.witness(found) | {"channel": channel.value}
            self._judge.accuse(found.ruling, diagnosis.cause, diagnosis.message, remedy, witness)
            self._tell_in_full(found)

    def _diagnosis(self, found: Confirmation, probes: Probes | None) -> Diagnosis:
        tells_shift = not self._witnesses.moves_a_real_number(_recipe(found.game))
        claim, noisy = self.setting.claim, self.sampler.pilot.noisy
        return Case(found, claim, self._names(found), tells_shift, probes, noisy).diagnosis()

    def doubt(self, confirmations: Iterable[Confirmation]) -> None:
        """Refuse to clear an output that told the tables apart every time, in too few runs."""
        for found in confirmations:
            if what := self._always_telling(found):
                self._judge.cannot_clear(
                    f"In every run, {what}. Correct noise can do that for a while, so only more "
                    "runs would settle it (--runs)."
                )
                self._tell_in_full(found)
                return

    def _always_telling(self, found: Confirmation) -> str | None:
        names, seen = self._names(found), found.seen
        perfect = seen.tpr == 1 and seen.fpr == 0
        if found.ruling.refuted or self.setting.claim.curve.tpr(0.0) >= 1:
            return None
        exact = [noise.feature for noise in names.noises if noise.is_exact and noise.moved]
        read = found.event.binning.view.features
        # Noise may have shown since: in the search's runs that were not kept, or in the fresh ones.
        if not perfect:
            kept_all = found.sides[0].runs >= found.candidate.runs > 1
            exact = [f for f in exact if kept_all and f not in (*read, *self.sampler.pilot.noisy)]
        if exact:
            return f"{names.listed(exact)} told the tables apart, with no noise at all"
        return f"{names.view(found.event.binning.view)} told the tables apart" if perfect else None

    def _tell_in_full(self, found: Confirmation) -> None:
        names = self._names(found)
        tables = _recipe(found.game).describe(self.setting.domain)
        lines = [f"The witness is {tables}. Then {found.event.in_full()}."]
        if noise := self._most_exposed(found):
            lines.append(
                f"It moves {noise.feature.place} by {abs(noise.shift):,.4g}, and the "
                f"noise there has a scale of {noise.scale:,.3g} (deviation {noise.deviation:,.3g})."
            )
        lines += [f"{shown} stands for {true}." for true, shown in names.withheld.items()]
        print_private(" ".join(lines))

    def witness(self, found: Confirmation) -> dict[str, Any]:
        """The pair as a recipe, and the event in words."""
        seen, recipe = found.seen, _recipe(found.game)
        rates = (percent(seen.tpr), percent(seen.fpr))[:: -1 if found.event.likelier else 1]
        tables = self._witnesses.describe(recipe)
        read = found.event.binning.view.features[0]
        return {
            "summary": f"{tables}. Then {seen.attack}: {rates[0]} against {rates[1]}",
            "pair": self._witnesses.to_dict(recipe),
            "table_sizes": self._witnesses.table_sizes(recipe),
            **self._estimates(found),
            **({"attack": read.path[0]} if read.kind is Kind.SCORE else {}),
        }

    def _most_exposed(self, found: Confirmation) -> MeasuredNoise | None:
        return next((noise for noise in self._names(found).noises[:1] if noise.moved), None)

    def _estimates(self, found: Confirmation) -> dict[str, Any]:
        """How far the pair moves the most exposed number, in units of that number's noise."""
        if (noise := self._most_exposed(found)) is None:
            return {}
        hidden = noise.is_exact or self._witnesses.moves_a_real_number(_recipe(found.game))
        return {
            "measured_on": self._names(found).place(noise.feature),
            "sensitivity": None if hidden else float(f"{min(noise.loss, LARGEST_RATIO):.2g}"),
            "noise_scale": 0.0 if noise.is_exact else 1.0,
            "noise_deviation": 0.0 if noise.is_exact else round(noise.deviation / noise.scale, 1),
        }

    def notes(self, found: Confirmation) -> Iterator[str]:
        """What the search came closest with, for a claim that stood."""
        if found.ruling.refuted:
            return
        yield f"The most telling pair was {self._witnesses.describe(_recipe(found.game))}."
        figures = self._estimates(found)
        if figures.get("sensitivity"):
            yield (
                f"It moves {figures['measured_on']} by {times(figures['sensitivity'])} the scale "
                "of the noise there."
            )

    def unread(self) -> Iterator[str]:
        """The parts of these outputs that the attack passed over."""
        yield from (words for part, words in _UNREAD.items() if part in self.sampler.unread)
        drifting = self.sampler.pilot.drifting
        if numbers := sorted((f for f in drifting if f.kind is Kind.NUMBER), key=repr):
            yield f"What rises at each call, like a clock or a counter: {self._listed(numbers)}."

    def doubt_clocks(self, pairs: Sequence[Game]) -> None:
        """The search drops what rises at each call, so refuse to clear it if the data moves it."""
        moved = []
        with suppress(Stopped):  # The search is then stopped too, and clears nothing.
            moved = moved_by_the_data(self.sampler, pairs)
        if moved:
            self._judge.cannot_clear(
                f"From call to call, {self._listed(moved)} rises by a step that tells neighbours "
                "apart. Such calls are not independent trials. Make each call start afresh."
            )

    def _listed(self, features: list[Feature]) -> str:
        """Names for outputs on the user's own data."""
        own = Sample(0, {feature: np.empty(0) for feature in features})
        return Names(self._vocabulary, (own, own), [], True, False, False).listed(features)

    def plots(self, found: Confirmation) -> Iterator[Plot]:
        """What the attack looks at, on both tables."""
        view = found.event.binning.view
        if found.event.binning.kind is not Kind.LABEL:
            names = "first table", "second table"
            values = {name: view(side) for name, side in zip(names, found.sides, strict=True)}
            caption = f"The tables: {self._witnesses.describe(_recipe(found.game))}."
            what = self._names(found).view(view)
            yield rank_plot("Outputs on both neighbours", what, values, caption)


def _by_channel(refuting: list[Confirmation]) -> Iterator[tuple[Confirmation, Channel]]:
    """A side channel sees the output too, so it is named only if it adds to an ordinary leak."""
    ordinary = next((one for one in refuting if one.candidate.channel is Channel.VALUES), None)
    bar = (ordinary.ruling.epsilon_lower or 0.0) + _CLEARLY_MORE if ordinary else -1.0
    for found in refuting:
        channel = found.candidate.channel
        adds = (found.ruling.epsilon_lower or 0.0) > bar or found.candidate.fails_on_one_side
        if channel is Channel.TIMING and RUNNING_TIME not in found.event.binning.view.features:
            if not ordinary:
                yield found, Channel.VALUES
        elif channel is Channel.VALUES or adds:
            yield found, channel


def _recipe(game: Game) -> Recipe:
    assert isinstance(game, Recipe)
    return game
