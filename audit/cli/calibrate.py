"""`dpaudit calibrate`: the least DP-SGD noise that meets a goal for risk."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from dpaudit.audit.accounting.rounding import percent_up, rounded_down, rounded_up
from dpaudit.audit.cli import options, output
from dpaudit.audit.cli.risk import SAMPLING
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.render.text import percent

if TYPE_CHECKING:
    from dpaudit.theory import NoiseCalibration
    from dpaudit.theory.saving import EpsilonRoute

_GOAL = "Goal (give one)"
_DELTA = 1e-5


def calibrate(
    sample_rate: Annotated[float, Option(help="The chance that a step takes a given record.")],
    steps: Annotated[int, Option(help="The number of steps of the whole run.")],
    advantage: Annotated[
        float | None, Option(help="The largest TPR − FPR.", rich_help_panel=_GOAL)
    ] = None,
    fpr: Annotated[
        float | None, Option(help="The FPR at which --tpr holds.", rich_help_panel=_GOAL)
    ] = None,
    tpr: Annotated[
        float | None, Option(help="The largest TPR at --fpr.", rich_help_panel=_GOAL)
    ] = None,
    epsilon: Annotated[
        float | None, Option(help="The largest ε at --delta.", rich_help_panel=_GOAL)
    ] = None,
    delta: Annotated[
        float | None,
        Option(
            help="δ for --epsilon. With another goal, the δ to compare at (1e-5).",
            rich_help_panel=_GOAL,
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find the least DP-SGD noise that meets a goal for risk."""
    from dpaudit.audit.accounting.risk import certainty_warning
    from dpaudit.audit.render.terminal import labelled
    from dpaudit.theory import calibrate_dpsgd, epsilon_route

    found = calibrate_dpsgd(
        sample_rate,
        steps,
        advantage=advantage,
        fpr=fpr,
        tpr=tpr,
        epsilon=epsilon,
        delta=None if epsilon is None else delta,
    )
    delta = _DELTA if delta is None else delta
    route = epsilon_route(found, delta)
    claim = Claim(dpsgd=(found.noise_multiplier, sample_rate, steps))
    warnings = [warning] if (warning := certainty_warning(claim, found.curve)) else []
    if not as_json:
        rows = [("Warning", warning.message) for warning in warnings]
        output.show(labelled([*_sentences(found, route, delta), *rows]))
        return
    at_fpr = {} if fpr is None else {"fpr": fpr, "tpr": found.achieved}
    output.print_json(
        {
            "format": 1,
            "noise_multiplier": found.noise_multiplier,
            "sample_rate": sample_rate,
            "steps": steps,
            "goal": str(found.goal),
            "achieved": found.achieved,
            "advantage": found.curve.advantage(),
            **at_fpr,
            "epsilon": found.curve.epsilon(delta),
            "delta": delta,
            "epsilon_route": route,
            "warnings": [warning._asdict() for warning in warnings],
        }
    )


def _sentences(
    found: "NoiseCalibration", route: "EpsilonRoute | None", delta: float
) -> list[tuple[str, str]]:
    curve, fpr = found.curve, 0.01 if found.goal.fpr is None else found.goal.fpr
    noise = f"A noise multiplier of {rounded_up(found.noise_multiplier, 5)} gives {found.goal}."
    if found.noise_multiplier == 0:
        noise += " A record is seldom sampled, but one that is has no protection at all."
    rows = [
        ("Noise", noise),
        (
            "Achieves",
            f"Advantage {percent_up(curve.advantage())}, TPR {percent_up(curve.tpr(fpr))} at FPR "
            f"{percent(fpr)}, and ε = {rounded_up(curve.epsilon(delta))} at δ = {delta:g}.",
        ),
    ]
    if route is not None:
        rows.append(
            (
                "Saves",
                f"{route.saving:.0%} of the noise. To promise the same through ε takes ε = "
                f"{rounded_down(route.epsilon)} at δ = {delta:g}, and a noise multiplier of "
                f"{rounded_up(route.noise_multiplier, 5)}.",
            )
        )
    elif found.goal.delta is None:
        rows.append(
            ("Saves", f"No ε at δ = {delta:g} compares with this goal. Try another --delta.")
        )
    return [*rows, ("Assumes", SAMPLING.format(unit="record"))]
