"""Flags that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError

_CLAIM, _AUDIT, CHANNELS = "Claim", "Audit", "Side channels"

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

GUARANTEE = {
    "epsilon": Epsilon,
    "delta": Delta,
    "gdp": Gdp,
    "zcdp": Zcdp,
    "rdp": Rdp,
    "laplace": Laplace,
    "noise_multiplier": NoiseMultiplier,
    "sample_rate": SampleRate,
    "steps": Steps,
}
_DPSGD = ("noise_multiplier", "sample_rate", "steps")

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
SecretSeed = Annotated[
    bool,
    Option(
        "--secret-seed",
        help="The target's fixed seed will be kept secret, so judge the algorithm.",
        rich_help_panel=_AUDIT,
    ),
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
TimeLimit = Annotated[
    float | None,
    Option(
        "--time-limit",
        metavar="SECONDS",
        help="Stop by then, and report what the evidence so far supports.",
        rich_help_panel=_AUDIT,
    ),
]
BlackBox = Annotated[
    bool,
    Option("--black-box", help="Use the outputs alone, and trace nothing.", rich_help_panel=_AUDIT),
]
Attacks = Annotated[
    list[str] | None,
    Option(
        "--attack",
        metavar="FILE.py:NAME",
        help="Your own score(output) -> float, to try beside the built-in attacks. May repeat.",
        rich_help_panel=_AUDIT,
    ),
]

Arguments = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=VALUE", help="A further argument of the target. May repeat."),
]
Data = Annotated[Path, Option("--data", metavar="FILE", help="The table to start from.")]
Neighbours = Annotated[
    str, Option(metavar="add-remove|replace|one-answer|all-answers", help="What the claim hides.")
]
Unit = Annotated[
    str | None, Option(metavar="COLUMN", help="Protect all rows of one person together.")
]
Bounds = Annotated[
    tuple[float, float] | None,
    Option(metavar="LO HI", help="The claim covers only numbers in this range."),
]
Neighbour = Annotated[
    Path | None, Option(metavar="FILE", help="Audit only the data against this table.")
]
Runs = Annotated[int | None, Option(metavar="N", help="Draw at most this many outputs in all.")]
FloatingPoint = Annotated[
    bool, Option("--floating-point", help="Attack low bits.", rich_help_panel=CHANNELS)
]
MissingValues = Annotated[
    bool, Option("--missing-values", help="Try NaN, ∞ and null.", rich_help_panel=CHANNELS)
]


def claim_from_flags(
    given: Mapping[str, Any], neighbours: str = "add-remove", unit: str | None = None
) -> Claim | None:
    """The claim that the flags of `GUARANTEE` make, or None where they name no guarantee."""
    values = {name: value for name, value in given.items() if value is not None}
    delta = values.pop("delta", 0.0)
    if phase := tuple(values.pop(name) for name in _DPSGD if name in values):
        if len(phase) < len(_DPSGD):
            raise InputError("DP-SGD needs all of --noise-multiplier, --sample-rate and --steps.")
        values["dpsgd"] = phase
    return Claim(delta=delta, neighbours=neighbours, unit=unit, **values) if values else None
