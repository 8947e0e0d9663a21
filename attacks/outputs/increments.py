"""A view for running totals, whose increments have independent noise though they do not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dpaudit.attacks.outputs.features import Feature, Floats, Kind, Mask, Sample, Sides, listed
from dpaudit.attacks.outputs.view_fitting import fit_views
from dpaudit.attacks.outputs.views import Likelihood, View


@dataclass(frozen=True, eq=False)
class Increments:
    """Another view, of each number less the one before it."""

    features: tuple[Feature, ...]
    view: View

    def __call__(self, sample: Sample) -> Floats:
        return self.view(_differenced(sample, self.features))

    def describe(self, mask: Mask) -> str:
        return f"a score of the increments of {listed(self.features, mask)}"


def increment_views(sides: Sides, features: Sequence[Feature]) -> Iterator[View]:
    """Likelihoods of the increments, if they vary less than the numbers do."""
    numbers = tuple(feature for feature in features if feature.kind is Kind.NUMBER)
    if len(numbers) < 3:
        return
    last, before = (sides[0].column(feature) for feature in numbers[:-3:-1])
    if (last - before).std() < 0.9 * last.std():
        steps = _differenced(sides[0], numbers), _differenced(sides[1], numbers)
        views = fit_views(steps, numbers, {})
        yield from (Increments(numbers, view) for view in views if isinstance(view, Likelihood))


def _differenced(sample: Sample, features: Sequence[Feature]) -> Sample:
    columns = {b: sample.column(b) - sample.column(a) for a, b in pairwise(features)}
    return Sample(sample.runs, {features[0]: sample.column(features[0]), **columns})
