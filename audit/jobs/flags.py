"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dpaudit.audit.claim import Claim
from dpaudit.audit.errors import InputError

_CLAIM, _AUDIT = "Claim", "Audit"

Epsilon = Annotated[float | None, Option("--epsilon", help="Claimed ε.", rich_help_panel=_CLAIM)]
Delta = Annotated[
    float | None, Option("--delta", help="Claimed δ. The default is 0.", rich_help_panel=_CLAIM)
]
Gdp = Annotated[
    float | None, Option("--gdp", metavar="MU", help="Gaussian DP.", rich_help_panel=_CLAIM)
]
Zcdp = Annotated[
    float | None,
    Option("--zcdp", metavar="RHO", help="Zero-concentrated DP.", rich_help_panel=_CLAIM),
]
Rdp = Annotated[
    tuple[float, float] | None,
    Option("--rdp", metavar="ORDER EPSILON", help="Rényi DP.", rich_help_panel=_CLAIM),
]
Laplace = Annotated[
    float | None,
    Option(
        "--laplace",
        metavar="EPSILON",
        help="The Laplace mechanism's own curve.",
        rich_help_panel=_CLAIM,
    ),
]
NoiseMultiplier = Annotated[
    float | None,
    Option("--noise-multiplier", help="DP-SGD noise over clip norm.", rich_help_panel=_CLAIM),
]
SampleRate = Annotated[
    float | None,
    Option("--sample-rate", help="DP-SGD Poisson sample rate.", rich_help_panel=_CLAIM),
]
Steps = Annotated[int | None, Option("--steps", help="DP-SGD steps.", rich_help_panel=_CLAIM)]

Confidence = Annotated[
    float,
    Option(
        "--confidence",
        help="Correct code is accused at most 1 - this share of the time.",
        rich_help_panel=_AUDIT,
    ),
]
Seed = Annotated[
    int | None, Option("--seed", help="Makes the audit repeatable.", rich_help_panel=_AUDIT)
]
Workers = Annotated[
    int | None,
    Option("--workers", metavar="N", min=1, help="Processes to use.", rich_help_panel=_AUDIT),
]
Scheduler = Annotated[
    str | None,
    Option(
        "--scheduler",
        metavar="ADDRESS",
        help="Repeat runs on this Dask cluster, which receives your code and data.",
        rich_help_panel=_AUDIT,
    ),
]

Arguments = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=VALUE", help="A further argument of the target. May repeat."),
]
Data = Annotated[Path, Option("--data", metavar="FILE", help="The table to start from.")]


def claim_from_flags(
    *,
    epsilon: float | None = None,
    delta: float | None = None,
    gdp: float | None = None,
    zcdp: float | None = None,
    rdp: tuple[float, float] | None = None,
    laplace: float | None = None,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    neighbours: str = "add-remove",
    unit: str | None = None,
) -> Claim | None:
    """The claim that the flags make, or None where they name no guarantee."""
    phase = (noise_multiplier, sample_rate, steps)
    if 0 < phase.count(None) < len(phase):
        raise InputError("DP-SGD needs all of --noise-multiplier, --sample-rate and --steps.")
    dpsgd = None if steps is None else phase
    if all(value is None for value in (epsilon, gdp, zcdp, rdp, laplace, dpsgd)):
        return None
    return Claim(epsilon, delta or 0.0, neighbours, unit, gdp, zcdp, rdp, laplace, dpsgd)
