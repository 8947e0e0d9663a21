"""Puts trials into words, witnesses and pictures."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from dpaudit.attacks.features import Kind, Unread, listed
from dpaudit.audit.figures import Plot, histogram_plot
from dpaudit.audit.mechanism import symptoms
from dpaudit.audit.mechanism.diagnosis import SIZE_HINT, Case, Diagnosis, figure
from dpaudit.audit.mechanism.domain import Domain
from dpaudit.audit.mechanism.masking import RowMask, shift_mask
from dpaudit.audit.mechanism.neighbours import Neighbours
from dpaudit.audit.mechanism.plan import SIDE_CHANNELS, VALUES
from dpaudit.audit.mechanism.probes import Probes, seeds_itself
from dpaudit.audit.mechanism.recipes import Recipe
from dpaudit.audit.mechanism.search import Trial
from dpaudit.audit.mechanism.session import Session
from dpaudit.audit.report import Cause

_UNREAD = {
    Unread.ORDER: "The order of keys, which the outputs of one batch may share. It leaks if the "
    "data sets it (return a list of pairs to attack it).",
    Unread.LATE_ITEMS: "Single items far into a long array or list.",
    Unread.PRIVATE: "The output's private attributes and bookkeeping.",
}


@dataclass(frozen=True)
class Narrator:
    """Explains the trials of one audit."""

    session: Session
    domain: Domain
    neighbours: Neighbours | None
    mask: RowMask

    def accuse(self, trials: list[tuple[Trial, Diagnosis | None]]) -> None:
        """One finding for each fault. A refuting trial without a diagnosis gets one here."""
        judge, said = self.session.judge, set()
        for trial, known in trials:
            probes = Probes(self.session, self.neighbours, trial) if self.neighbours else None
            diagnosis = known or self._diagnosis(trial, probes)
            if diagnosis in said:
                continue
            said.add(diagnosis)
            plain = known is None and diagnosis.cause is not Cause.RANDOMNESS
            hint = f" {SIZE_HINT}" * bool(plain and probes and probes.rests_on_size())
            channel = diagnosis.cause.value if diagnosis.cause in SIDE_CHANNELS else VALUES
            witness = self.witness(trial) | {"channel": channel}
            judge.accuse(
                trial.ruling, diagnosis.cause, diagnosis.message, diagnosis.remedy + hint, witness
            )

    def _diagnosis(self, trial: Trial, probes: Probes | None) -> Diagnosis:
        claim = self.session.judge.claim
        assert claim is not None
        table = _recipe(trial).tables(self.domain)[1]
        reseeds = partial(seeds_itself, self.session, table)
        masks = self.mask, shift_mask(self.mask, _recipe(trial))
        return Case(trial, claim, *masks, probes, self.session.pilot.noisy, reseeds).diagnosis()

    def witness(self, trial: Trial) -> dict[str, Any]:
        """The pair as a recipe, and the event in words."""
        seen, recipe = trial.ruling.measurement, _recipe(trial)
        assert seen is not None
        rates = (_percent(seen.tpr), _percent(seen.fpr))[:: -1 if trial.event.likelier else 1]
        tables = recipe.describe(self.domain)
        return {
            "summary": f"{tables}. Then {seen.attack}: {rates[0]} against {rates[1]}",
            "pair": recipe.to_dict(),
            "table_sizes": [len(table) for table in recipe.tables(self.domain)],
            **self.estimates(trial),
        }

    def estimates(self, trial: Trial) -> dict[str, Any]:
        """How far the pair moves the most exposed number, and how much noise that number has."""
        found = symptoms.noises(trial.sides, trial.contender.distinguisher.shifts)
        if not found or not found[0].moved:
            return {}
        noise, shift = found[0], abs(found[0].shift)
        hidden = shift_mask(self.mask, _recipe(trial))(shift)
        return {
            "measured_on": noise.feature.place(self.mask),
            "sensitivity": None if hidden else float(f"{shift:.4g}"),
            "noise_scale": float(f"{noise.scale:.4g}"),
            "noise_deviation": float(f"{noise.deviation:.4g}"),
        }

    def notes(self, trial: Trial) -> Iterator[str]:
        """What the search came closest with, for a claim that stood."""
        yield f"The most telling pair was {_recipe(trial).describe(self.domain)}."
        figures = self.estimates(trial)
        if figures.get("sensitivity"):
            yield (
                f"It moves {figures['measured_on']} by {figure(figures['sensitivity'])}, and the "
                f"noise there has a scale of about {figure(figures['noise_scale'])}."
            )

    def unread(self) -> Iterator[str]:
        """The parts of these outputs that the attack passed over."""
        yield from (words for part, words in _UNREAD.items() if part in self.session.unread)
        numbers = [f for f in self.session.pilot.drifting if f.kind is Kind.NUMBER]
        if numbers:
            names = listed(sorted(numbers, key=repr), self.mask)
            yield f"What rises at each call, like a clock or a counter: {names}."

    def plots(self, trial: Trial) -> Iterator[Plot]:
        """What the attack looks at, on both tables."""
        view = trial.event.ruler.view
        if trial.event.ruler.kind is not Kind.LABEL:
            names = "first table", "second table"
            values = {name: view(side) for name, side in zip(names, trial.sides, strict=True)}
            caption = f"The tables: {_recipe(trial).describe(self.domain)}."
            yield histogram_plot(
                "Outputs on both neighbours", view.describe(self.mask), values, caption
            )


def _recipe(trial: Trial) -> Recipe:
    assert isinstance(trial.pair, Recipe)
    return trial.pair


def _percent(rate: float) -> str:
    return f"{100 * rate:.0f}%" if rate >= 0.095 else f"{100 * rate:.2g}%"
