"""Puts trials into words, witnesses and pictures.

No figure in a report is in the units of the output, not even on made-up tables, since a target may
hold a bound or a total of the data in itself. Outputs appear as ranks, and shifts as multiples of
the noise. The figures themselves go to standard error.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dpaudit.attacks.outputs.events import Event
from dpaudit.attacks.outputs.features import Feature, Kind, Sample, Unread
from dpaudit.audit.core.ranks import rank_plot
from dpaudit.audit.core.report import Cause
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.engine.contender import Contender
from dpaudit.audit.engine.drawing import Pair
from dpaudit.audit.engine.pair_search import Trial
from dpaudit.audit.engine.session import Session
from dpaudit.audit.mechanism import symptoms
from dpaudit.audit.mechanism.clocks import moved_by_the_data
from dpaudit.audit.mechanism.diagnosis import LARGEST_RATIO, SIZE_HINT, Case, Diagnosis, times
from dpaudit.audit.mechanism.masking import Names, Vocabulary, unmasked
from dpaudit.audit.mechanism.plan import SIDE_CHANNELS, VALUES, Setting
from dpaudit.audit.mechanism.probes import Probes, seeds_itself
from dpaudit.audit.mechanism.recipes import Moves, Recipe
from dpaudit.audit.mechanism.symptoms import Noise
from dpaudit.audit.mechanism.witness import Witnesses
from dpaudit.audit.render.figures import Plot

_UNREAD = {
    Unread.ORDER: "An order of keys that varies within or between batches (return a list of pairs "
    "to attack it).",
    Unread.LATE_ITEMS: "Single items far into a long array or list.",
    Unread.PRIVATE: "The output's private attributes and bookkeeping.",
}
RISK_FIGURES = (
    "This report holds risk figures, and may name your rows by number. It leaves out their values, "
    "and all thresholds and scales."
)


@dataclass
class Narrator:
    """Explains the trials of one audit."""

    session: Session
    setting: Setting
    _known: dict[Contender, Names] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._witnesses = Witnesses(self.setting.domain, self.setting.claim)
        self._vocabulary = Vocabulary(self.session.pilot.subject.target, self.setting.seen)

    def attack(self, event: Event, contender: Contender) -> str:
        """An event in words that a report may hold."""
        return self._names(contender).event(event)

    def _names(self, contender: Contender) -> Names:
        if contender not in self._known:
            recipe, learnt = _recipe(contender), contender.distinguisher
            made_up = self._witnesses.is_made_up(recipe)
            self._known[contender] = Names(
                self._vocabulary,
                learnt.sides,
                symptoms.noises(learnt.sides, learnt.shifts),
                public_difference=self._witnesses.differs_in_public(recipe),
                public_tables=made_up or isinstance(recipe, Moves),
                made_up=made_up,
            )
        return self._known[contender]

    def accuse(self, trials: list[tuple[Trial, Diagnosis | None]]) -> None:
        """One finding for each fault. A refuting trial without a diagnosis gets one here."""
        judge, neighbours, said = self.session.judge, self.setting.neighbours, set()
        for trial, known in trials:
            probes = Probes(self.session, neighbours, trial) if neighbours else None
            diagnosis = known or self._diagnosis(trial, probes)
            if diagnosis in said:
                continue
            said.add(diagnosis)
            plain = not known and diagnosis.cause not in (Cause.RANDOMNESS, Cause.MISSING_VALUES)
            hint = f" {SIZE_HINT}" * bool(plain and probes and probes.rests_on_size())
            channel = known.cause.value if known and known.cause in SIDE_CHANNELS else VALUES
            witness = self.witness(trial) | {"channel": channel}
            judge.accuse(
                trial.ruling, diagnosis.cause, diagnosis.message, diagnosis.remedy + hint, witness
            )
            self._tell_in_full(trial)

    def _diagnosis(self, trial: Trial, probes: Probes | None) -> Diagnosis:
        recipe = _recipe(trial.contender)
        reseeds = partial(seeds_itself, self.session, recipe.tables(self.setting.domain)[1])
        return Case(
            trial,
            self.setting.claim,
            self._names(trial.contender),
            not self._witnesses.moves_a_real_number(recipe),
            probes,
            self.session.pilot.noisy,
            reseeds,
        ).diagnosis()

    def doubt(self, trials: Iterable[Trial]) -> None:
        """Refuse to clear an output that told the tables apart every time, in too few runs."""
        for trial in trials:
            if what := self._always_telling(trial):
                self.session.judge.cannot_clear(
                    f"In every run, {what}. Correct noise can do that for a while, so only more "
                    "runs would settle it (--runs)."
                )
                self._tell_in_full(trial)
                return

    def _always_telling(self, trial: Trial) -> str | None:
        names, seen = self._names(trial.contender), trial.ruling.measurement
        assert seen is not None
        perfect = seen.tpr == 1 and seen.fpr == 0
        if trial.ruling.refuted or self.setting.claim.curve.tpr(0.0) >= 1:
            return None
        exact = [noise.feature for noise in names.noises if noise.is_exact and noise.moved]
        read = trial.event.binning.view.features
        # Noise may have shown since: in the search's runs that were not kept, or in the fresh ones.
        if not perfect:
            kept_all = trial.sides[0].runs >= trial.contender.runs > 1
            exact = [f for f in exact if kept_all and f not in (*read, *self.session.pilot.noisy)]
        if exact:
            return f"{names.listed(exact)} told the tables apart, with no noise at all"
        return f"{names.view(trial.event.binning.view)} told the tables apart" if perfect else None

    def _tell_in_full(self, trial: Trial) -> None:
        names = self._names(trial.contender)
        tables = _recipe(trial.contender).describe(self.setting.domain)
        lines = [f"The witness is {tables}. Then {trial.event.describe(unmasked, in_full=True)}."]
        if noise := self._most_exposed(trial):
            lines.append(
                f"It moves {noise.feature.place(unmasked)} by {abs(noise.shift):,.4g}, and the "
                f"noise there has a scale of {noise.scale:,.3g} (deviation {noise.deviation:,.3g})."
            )
        lines += [f"{shown} stands for {true}." for true, shown in names.withheld.items()]
        print_private(" ".join(lines))

    def witness(self, trial: Trial) -> dict[str, Any]:
        """The pair as a recipe, and the event in words."""
        seen, recipe = trial.ruling.measurement, _recipe(trial.contender)
        assert seen is not None
        rates = (_percent(seen.tpr), _percent(seen.fpr))[:: -1 if trial.event.likelier else 1]
        tables = self._witnesses.describe(recipe)
        return {
            "summary": f"{tables}. Then {seen.attack}: {rates[0]} against {rates[1]}",
            "pair": self._witnesses.to_dict(recipe),
            "table_sizes": self._witnesses.table_sizes(recipe),
            **self._estimates(trial),
        }

    def _most_exposed(self, trial: Trial) -> Noise | None:
        return next(
            (noise for noise in self._names(trial.contender).noises[:1] if noise.moved), None
        )

    def _estimates(self, trial: Trial) -> dict[str, Any]:
        """How far the pair moves the most exposed number, in units of that number's noise."""
        if (noise := self._most_exposed(trial)) is None:
            return {}
        hidden = noise.is_exact or self._witnesses.moves_a_real_number(_recipe(trial.contender))
        return {
            "measured_on": self._names(trial.contender).place(noise.feature),
            "sensitivity": None if hidden else float(f"{min(noise.loss, LARGEST_RATIO):.2g}"),
            "noise_scale": 0.0 if noise.is_exact else 1.0,
            "noise_deviation": 0.0 if noise.is_exact else round(noise.deviation / noise.scale, 1),
        }

    def notes(self, trial: Trial) -> Iterator[str]:
        """What the search came closest with, for a claim that stood."""
        yield f"The most telling pair was {self._witnesses.describe(_recipe(trial.contender))}."
        figures = self._estimates(trial)
        if figures.get("sensitivity"):
            yield (
                f"It moves {figures['measured_on']} by {times(figures['sensitivity'])} the scale "
                "of the noise there."
            )

    def unread(self) -> Iterator[str]:
        """The parts of these outputs that the attack passed over."""
        yield from (words for part, words in _UNREAD.items() if part in self.session.unread)
        drifting = self.session.pilot.drifting
        if numbers := sorted((f for f in drifting if f.kind is Kind.NUMBER), key=repr):
            yield f"What rises at each call, like a clock or a counter: {self._listed(numbers)}."

    def doubt_clocks(self, pairs: Sequence[Pair]) -> None:
        """The search drops what rises at each call, so refuse to clear it if the data moves it."""
        if moved := moved_by_the_data(self.session, pairs):
            self.session.judge.cannot_clear(
                f"From call to call, {self._listed(moved)} rises by a step that tells neighbours "
                "apart. Such calls are not independent trials. Make each call start afresh."
            )

    def _listed(self, features: list[Feature]) -> str:
        """Names for outputs on the user's own data."""
        own = Sample(0, {feature: np.empty(0) for feature in features})
        return Names(self._vocabulary, (own, own), [], True, False, False).listed(features)

    def plots(self, trial: Trial) -> Iterator[Plot]:
        """What the attack looks at, on both tables."""
        view = trial.event.binning.view
        if trial.event.binning.kind is not Kind.LABEL:
            names = "first table", "second table"
            values = {name: view(side) for name, side in zip(names, trial.sides, strict=True)}
            caption = f"The tables: {self._witnesses.describe(_recipe(trial.contender))}."
            what = self._names(trial.contender).view(view)
            yield rank_plot("Outputs on both neighbours", what, values, caption)


def _recipe(contender: Contender) -> Recipe:
    assert isinstance(contender.pair, Recipe)
    return contender.pair


def _percent(rate: float) -> str:
    return f"{100 * rate:.0f}%" if rate >= 0.095 else f"{100 * rate:.2g}%"
