"""What a report says besides its findings: how much was seen, and how closely."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from dpaudit.attacks.gradients.effect import Effect
from dpaudit.audit.render.figures import Grid, Plot, Series, histogram_plot
from dpaudit.audit.training.verdict.charges import TOLERANCE
from dpaudit.audit.training.verdict.diagnosis import Probed, is_public, published
from dpaudit.audit.training.verdict.steps import trusted_effect

ALWAYS_UNTESTED = (
    "Records unlike the canaries that were tried, and leaks through overflow, NaN or rounding.",
    "The quality of the random number generator.",
)
PREMISES_ONLY = (
    "This audit tests the premises from which ε is computed. It does not attack the finished "
    "model, so it gives no lower bound on ε."
)
_MOST_ROWS = 6


def rows(probes: Sequence[Probed]) -> list[dict[str, Any]]:
    """One for each probe. The noise multiplier is the noise over one record's largest effect."""
    return [
        {
            "step": probed.number,
            "noise_multiplier": effect and 1 / effect.mu,
            "noise_multiplier_upper": effect and 1 / effect.mu_lower,
            "needed_noise_multiplier": 1 / probed.allowed,
            "canary": effect and str(effect.canary),
            "clip_norm_reached": effect and effect.saturated,
            "trials": probed.outcome.trials,
        }
        for probed, exact in _effects(probes)
        for effect in [exact and published(probed, exact)]
    ]


def _effects(probes: Sequence[Probed]) -> list[tuple[Probed, Effect | None]]:
    outcomes = [probed.outcome for probed in probes]
    return [(probed, trusted_effect(probed.outcome, outcomes)) for probed in probes]


def reach(probes: Sequence[Probed]) -> Iterator[str]:
    """How small a fault would have been found."""
    measured = [row for row in rows(probes) if row["noise_multiplier"]]
    if not measured:
        return
    best = max(
        measured, key=lambda row: row["needed_noise_multiplier"] / row["noise_multiplier_upper"]
    )
    tolerance = TOLERANCE + max(probed.outcome.rounding for probed in probes)
    slack = 1 - best["needed_noise_multiplier"] / (tolerance * best["noise_multiplier_upper"])
    yield (
        f"At step {best['step']:,}, the noise multiplier measured {best['noise_multiplier']:.3g}, "
        f"and may be up to {best['noise_multiplier_upper']:.3g}, where the claim needs "
        f"{best['needed_noise_multiplier']:.3g}. With {math.ceil(100 * max(slack, 0.01))}% less "
        "noise than it has, that step would have been refuted."
    )
    if not any(row["clip_norm_reached"] for row in measured):
        yield (
            "Canaries did not level off at one clip norm, so other records may move a step further."
        )


def detectable_share(probes: Sequence[Probed]) -> float | None:
    """The share of the noise that the claim needs, below which a step would have been refuted."""
    shares = [effect.mu_lower / effect.mu for _, effect in _effects(probes) if effect]
    if not shares:
        return None
    tolerance = TOLERANCE + max(probed.outcome.rounding for probed in probes)
    return max(shares) / tolerance


def grid(probes: Sequence[Probed]) -> Iterator[Grid]:
    measured = [row for row in rows(probes) if row["noise_multiplier"]]
    if not measured:
        return
    worst = max(measured, key=lambda row: row["needed_noise_multiplier"] / row["noise_multiplier"])
    stride = math.ceil(len(measured) / (_MOST_ROWS - 2))
    shown = [r for r in measured if r in measured[::stride] or r is worst or r is measured[-1]]
    keys = ("noise_multiplier", "noise_multiplier_upper", "needed_noise_multiplier")
    yield Grid(
        "Noise multiplier at probed steps",
        ["step", "measured", "at most", "needed"],
        [[f"{row['step']:,}", *(f"{row[key]:.3g}" for key in keys)] for row in shown],
        "The noise's standard deviation, over the furthest that one record moved the step.",
    )


def plots(probes: Sequence[Probed]) -> Iterator[Plot]:
    public = [one for one, effect in _effects(probes) if effect and is_public(one, effect)]
    games = [(one.number, game) for one in public if (game := one.outcome.probe.game)]
    for number, game in games[-1:]:
        present = "with the canary" + (f" ({game.copies} copies)" if game.copies > 1 else "")
        yield histogram_plot(
            f"Step {number:,} on both neighbours",
            "update along the canary's gradient, in standard deviations of the noise",
            {"without the canary": game.non_members, present: game.members},
        )
    measured = [row for row in rows(probes) if row["noise_multiplier"]]
    if len(measured) > 1:
        steps = [row["step"] for row in measured]
        series = [
            Series("measured", steps, [row["noise_multiplier"] for row in measured], "points"),
            Series(
                "needed", steps, [row["needed_noise_multiplier"] for row in measured], "reference"
            ),
        ]
        yield Plot("Noise multiplier over the run", "step", "noise multiplier", series)
