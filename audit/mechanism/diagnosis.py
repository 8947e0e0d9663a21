"""Names the likely cause of a violation, from how the outputs differ."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpaudit.attacks.outputs.features import Feature, Key, Kind
from dpaudit.attacks.outputs.views import Remainder
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.report import Cause
from dpaudit.audit.engine.candidate import Confirmation
from dpaudit.audit.engine.drawing import RAISES
from dpaudit.audit.engine.game import Channel, Game
from dpaudit.audit.mechanism import symptoms
from dpaudit.audit.mechanism.masking import Names
from dpaudit.audit.mechanism.probes import Probes
from dpaudit.audit.mechanism.recipes import Edit
from dpaudit.audit.mechanism.symptoms import MeasuredNoise

SIZE_HINT = (
    "This witness rests on the size of the table alone. If that is public, --neighbours replace "
    "may be what you mean."
)
LARGEST_RATIO = 20
"""Of a shift to its noise. Error rates show no more, and beyond them it would measure the data."""
# Noise that is just enough seldom measures as more strained than this.
_LEAST_STRAIN = 1.04
_FEWEST_STEPS = 5


@dataclass(frozen=True)
class Diagnosis:
    """What is probably wrong, and what to change."""

    cause: Cause
    message: str
    remedy: str


OF_CHANNEL = {
    Channel.FLOATING_POINT: Diagnosis(
        Cause.FLOATING_POINT,
        "The low bits of the output tell the two tables apart: noise added in floating point "
        "reaches different sets of numbers from different true values.",
        "Use a sampler that is safe in floating point, such as OpenDP's or the snapping mechanism.",
    ),
    Channel.MISSING_VALUES: Diagnosis(
        Cause.MISSING_VALUES,
        "With missing or infinite values in the table, one record shows in the output.",
        "Drop such values, or fill them with a public constant. NaN survives a clip.",
    ),
    Channel.TIMING: Diagnosis(
        Cause.TIMING,
        "The running time, with the output, tells the two tables apart.",
        "Hide the time from whoever receives the output, or pad each call to a fixed duration.",
    ),
}
LONE_KEY = Diagnosis(
    Cause.DOMAIN,
    "A key or a value that one record alone has shows more often than δ allows, and never shows "
    "without that record.",
    "Raise the threshold on noisy counts until a count of 1 passes it with a chance of at most δ, "
    "for all of a person's keys together. Or take the keys from a public list.",
)
_UNEXPLAINED = Diagnosis(
    Cause.UNEXPLAINED,
    "An attack tells the two tables apart better than the claim allows.",
    "Follow the witness through the code, and check each step that depends on the data.",
)
_FROM_PUBLIC_BOUNDS = (
    "Set the noise from public bounds alone. Do not branch on, divide by or clamp to a true count."
)
_ONE_SIDED = {
    Kind.LENGTH: "The length of {} differs between the tables",
    Kind.LABEL: "One table gives {} a value that the other never does",
}
_SHAPES = {
    "one-sided": "The noise in {} goes one way only, so some outputs rule out one of the tables.",
    "bounded": "The noise in {} is bounded, so outputs near its edge rule out one of the tables.",
    "Gaussian": "The noise in {} looks Gaussian, and its tails are too thin for this ε and δ.",
}


@dataclass(frozen=True)
class Case:
    """A refutation, and the means to look into it. Each test gives a diagnosis or None."""

    found: Confirmation
    claim: Claim
    names: Names
    tells_shift: bool
    """False where the pair moves the output by one of the user's numbers."""
    probes: Probes | None
    """None for a vector of answers, which has no records to vary."""
    noisy: frozenset[Feature]
    """The features that vary from call to call on the user's own data."""

    @property
    def noises(self) -> list[MeasuredNoise]:
        return self.names.noises

    def diagnosis(self) -> Diagnosis:
        """The first cause that the evidence shows, the most specific first."""
        for test in (
            self._fails,
            self._repeats,
            self._shows_domain,
            self._exact_part,
            self._unbounded,
            self._cancels,
            self._scale_from_data,
            self._exact_at_times,
            self._order_from_data,
            self._adds_up,
            self._too_little_noise,
            self._too_faithful,
        ):
            if (diagnosis := test()) is not None:
                return diagnosis
        return _UNEXPLAINED

    def _name(self, feature: Feature) -> str:
        return self.names.place(feature) if feature.path else "the output"

    def _fails(self) -> Diagnosis | None:
        outcomes = [side.failure for side in self.found.sides]
        side = int(outcomes[1][1] > outcomes[0][1])
        words = outcomes[side][0]
        on_label = self.found.event.binning.kind is Kind.LABEL or self.found.event.is_absence
        rare = on_label and words.startswith(RAISES)
        if not (self.found.candidate.fails_on_one_side or rare):
            return None
        if _adds_a_gap(self.found.game, side):
            return Diagnosis(
                Cause.MISSING_VALUES,
                f"One record with a missing or infinite value makes the target give {words}. Your "
                "table has such values, so the claim covers them.",
                "Drop such values, or fill them with a public constant. NaN survives a clip.",
            )
        return Diagnosis(
            Cause.DOMAIN,
            f"The target gave {words} on one table and not on its neighbour. Whether it answers is "
            "an output too.",
            "Return an ordinary noisy answer for every table, even an empty one or one with an "
            "unexpected value. Decide whether to answer from a noisy count, never a true one.",
        )

    def _repeats(self) -> Diagnosis | None:
        if self.noisy or not symptoms.is_constant(self.found.sides):
            return None
        values = [side.present(n.feature)[0] for n in self.noises for side in self.found.sides]
        # A statistic of round records is round itself, unless it has noise in it.
        looks_noisy = any(symptoms.is_irregular(float(value)) for value in values)
        if looks_noisy:
            return Diagnosis(
                Cause.RANDOMNESS,
                "Every call on the same table gives the same output. If there is noise, it is the "
                "same each time, so comparing two outputs removes it.",
                "Draw fresh noise at each call: remove any fixed seed, and any seed or cached "
                "noise that is derived from the data.",
            )
        return self._shows_domain() or Diagnosis(
            Cause.NOISE,
            "Every call on the same table gives the same output: it has no noise, or a fixed seed.",
            "Add fresh noise to everything that depends on the data.",
        )

    def _shows_domain(self) -> Diagnosis | None:
        suspects = self.found.event.binning.view.features
        feature = symptoms.one_sided_feature(self.found.sides, suspects)
        # The places in a list of answers are public, whichever of them are filled.
        if feature is None or (self.probes is None and Key not in map(type, feature.path)):
            return None
        if symptoms.is_reordered(self.found.sides, feature):
            return _ordered_by_data(f"the list that holds {self._name(feature)}")
        what = _ONE_SIDED.get(feature.kind, "Only one of the tables ever has {}")
        return Diagnosis(
            Cause.DOMAIN,
            f"{what.format(self._name(feature))}: which keys, labels or bins appear is read from "
            "the data, and no noise hides that.",
            "Take them from a public list, and release all of them, even the empty ones. "
            "Otherwise keep only those whose noisy count passes a threshold set from δ.",
        )

    def _exact_part(self) -> Diagnosis | None:
        exact = next((noise for noise in self.noises if noise.is_exact and noise.moved), None)
        if exact is None or exact.feature in self.noisy:
            return None
        fitted = any(isinstance(step, str) and step.endswith("_") for step in exact.feature.path)
        return Diagnosis(
            Cause.UNPROTECTED_STATE if fitted else Cause.NOISE,
            f"There is no noise at all in {self._name(exact.feature)}, which depends on the data.",
            "Remove it from the release, or add noise to it and count its cost.",
        )

    def _unbounded(self) -> Diagnosis | None:
        if self.probes is None:
            return None
        if self.probes.grows_with_rows():
            return Diagnosis(
                Cause.SENSITIVITY,
                "The more rows one person has, the further they move the output, without limit.",
                "Keep at most a fixed number of rows per person, and scale the noise to that.",
            )
        if (growth := self.probes.growth()) is None:
            return None
        name = "value" if growth.column == "value" else repr(growth.column)
        if growth.widens:
            return Diagnosis(
                Cause.SENSITIVITY,
                f"The noise grows with one record's {name}, so a bound is read from the data. "
                "The size of the noise then gives that record away.",
                "Fix the bounds in advance, without looking at the data, and clip to them.",
            )
        if len(growth.directions) == 2:
            return Diagnosis(
                Cause.SENSITIVITY,
                f"One record's {name} moves the output without limit, so no noise is enough.",
                "Clip it to public bounds, and scale the noise to their range.",
            )
        large, small = ("large", "negative")[:: growth.directions[0]]
        return Diagnosis(
            Cause.CLIPPING,
            f"A very {large} {name} moves the output without limit, though a very {small} one "
            "does not: it is clipped on one side only.",
            "Clip on both sides. If such values cannot occur, say so with --bounds.",
        )

    def _cancels(self) -> Diagnosis | None:
        features = symptoms.cancelling_features(self.found.sides, self.noises)
        if not features:
            return None
        return Diagnosis(
            Cause.RANDOMNESS,
            f"The noise in {self.names.listed(features)} is shared, so combining them cancels it.",
            "Draw independent noise for each value.",
        )

    def _scale_from_data(self) -> Diagnosis | None:
        for noise in self.noises:
            if min(noise.scales) == 0 and (noise.moved or noise.rescaled):
                return Diagnosis(
                    Cause.SENSITIVITY,
                    f"On one of these tables {self._name(noise.feature)} has no noise, though it "
                    "has on others. Its scale, its range or a branch is set from the data.",
                    _FROM_PUBLIC_BOUNDS,
                )
        for first in self.noises[:1]:
            if first.is_continuous and symptoms.is_clamped(self.found.sides, first.feature):
                return Diagnosis(
                    Cause.SENSITIVITY,
                    f"On one table {self._name(first.feature)} stops at a limit that it passes on "
                    "the neighbour, so it is clamped to a range that depends on the data.",
                    _FROM_PUBLIC_BOUNDS,
                )
        rescaled = [noise for noise in self.noises if noise.rescaled]
        if not rescaled or not (noise := rescaled[0]).is_continuous:
            return None
        return Diagnosis(
            Cause.SENSITIVITY,
            f"The noise in {self._name(noise.feature)} is wider on one table than on its "
            "neighbour, so it depends on the data.",
            _FROM_PUBLIC_BOUNDS,
        )

    def _is_additive(self, noise: MeasuredNoise) -> bool:
        """Whether it may be a true value plus noise, perhaps rounded, and not one of a few."""
        rounded = noise.distinct >= _FEWEST_STEPS and not noise.rescaled
        return noise.is_continuous or (rounded and self.probes is not None)

    def _exact_at_times(self) -> Diagnosis | None:
        event = self.found.event
        if isinstance(event.binning.view, Remainder):
            return Diagnosis(
                Cause.NOISE,
                f"The noise in {self._name(event.binning.view.feature)} comes in fixed steps, "
                "and the true value's remainder shows through.",
                "Round the true value to the same steps before adding the noise.",
            )
        noise = next((n for n in self.noises if n.feature in event.binning.view.features), None)
        seen = self.found.seen
        if event.atom is None or noise is None or not noise.is_continuous:
            return None
        if seen.fpr > 0 and seen.tpr < 1:
            return None
        return Diagnosis(
            Cause.NOISE,
            f"At times {self._name(noise.feature)} takes one exact value, which only one of the "
            "tables can give. Some calls skip the noise, or the noise cannot reach every value.",
            "Add noise on every path through the code, fallbacks included.",
        )

    @cached_property
    def _tolerated(self) -> float:
        """The most strain that chance may give to noise which is just enough."""
        return _LEAST_STRAIN * (1 + 4 / math.sqrt(self.found.sides[0].runs))

    def _order_from_data(self) -> Diagnosis | None:
        feature, seen = self.found.event.binning.view.features[0], self.found.seen
        if not feature.is_key_order:
            return None
        # Keys that are sorted by values with too little noise show that fault, and not this one.
        one_sided = seen.fpr < seen.tpr / 100 or 1 - seen.tpr < (1 - seen.fpr) / 100
        strains = [n.strain(self.claim) for n in self.noises if n.moved and not n.is_exact]
        if not one_sided or max(strains, default=0.0) > self._tolerated:
            return None
        return _ordered_by_data(self._name(feature))

    def _adds_up(self) -> Diagnosis | None:
        moved = [noise for noise in self.noises if noise.moved and not noise.is_exact]
        if len(moved) < 2 or self.found.event.binning.kind is Kind.NUMBER:
            return None
        strains = [noise.strain(self.claim) for noise in moved]
        power = 2 if moved[0].shape == "Gaussian" else 1
        if max(strains) > self._tolerated or sum(s**power for s in strains) < _LEAST_STRAIN:
            return None
        names = self.names.listed([noise.feature for noise in moved])
        if self.claim.neighbours == "replace" and symptoms.is_transfer(moved):
            return Diagnosis(
                Cause.SENSITIVITY,
                f"Replacing a record takes it out of one cell and into another, moving {names}. "
                "The noise covers only one of the two.",
                "Double the sensitivity, or claim add-remove neighbours.",
            )
        cost = f", together ε = {sum(n.loss for n in moved):.2g}" * (
            power == 1 and self.tells_shift
        )
        return Diagnosis(
            Cause.COMPOSITION,
            f"The same change moves {names}. Each alone is within the claim, but their costs add "
            f"up{cost}.",
            "Divide the budget among them, or scale the noise to their joint sensitivity.",
        )

    def _too_little_noise(self) -> Diagnosis | None:
        noise = next((noise for noise in self.noises if noise.moved), None)
        if noise is None or not self._is_additive(noise):
            return None
        name, strain = self._name(noise.feature), noise.strain(self.claim)
        pure = self.claim.epsilon is not None and self.claim.delta == 0
        if noise.shape and (noise.shape != "Gaussian" or pure):
            return Diagnosis(
                Cause.NOISE,
                _SHAPES[noise.shape].format(name),
                "Use Laplace noise, or claim the δ that this noise needs.",
            )
        if strain < 1:
            return None
        return Diagnosis(
            Cause.NOISE,
            f"There is too little noise in {name}. For how far one change moves it, the claim "
            f"needs {self._more_noise(strain)}.",
            "Work out the sensitivity again, for these neighbours, and scale the noise to it.",
        )

    def _more_noise(self, strain: float) -> str:
        if self.tells_shift:
            return f"{times(strain)} as much" if strain >= _LEAST_STRAIN + 0.01 else "a little more"
        # The bound on ε is in the report anyway.
        least = (self.found.ruling.epsilon_lower or 0.0) / (self.claim.epsilon or math.inf)
        return f"at least {math.floor(10 * least) / 10:g} times as much" if least > 1.1 else "more"

    def _too_faithful(self) -> Diagnosis | None:
        """A choice among a few values, as in randomized response or a noisy argmax."""
        feature, *others = self.found.event.binning.view.features
        if others or feature.kind not in (Kind.NUMBER, Kind.FLAG, Kind.LABEL):
            return None
        values = [side.column(feature) for side in self.found.sides]
        if not all(np.isfinite(side).all() and 1 < len(np.unique(side)) <= 40 for side in values):
            return None
        return Diagnosis(
            Cause.NOISE,
            f"There is too little randomness in {self._name(feature)}: one change moves the odds "
            "of its values further than the claim allows.",
            "Work out the sensitivity again, for these neighbours, and set the noise or the "
            "probabilities from it.",
        )


def _adds_a_gap(pair: Game, side: int) -> bool:
    records = (pair.first, pair.second)[side] if isinstance(pair, Edit) else ()
    values = (value for record in records for value in record.values.values())
    return any(v is None or (isinstance(v, float) and not math.isfinite(v)) for v in values)


def times(ratio: float) -> str:
    """A measured ratio in words."""
    if ratio >= LARGEST_RATIO:
        return f"over {LARGEST_RATIO} times"
    return f"about {float(f'{ratio:.2g}'):g} times"


def _ordered_by_data(what: str) -> Diagnosis:
    return Diagnosis(
        Cause.DOMAIN,
        f"The order of {what} is read from the data, as when keys come in order of their true "
        "counts or of their first rows.",
        "Sort the keys by name or by their noisy values, or list them in a public order.",
    )
