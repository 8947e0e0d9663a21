"""`dpaudit risk`: a guarantee in plain words and tables."""

import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dpaudit.audit.accounting.rounding import percent_down, percent_up, rounded_up
from dpaudit.audit.cli import options, output
from dpaudit.audit.cli.jobs import flags
from dpaudit.audit.cli.options import with_guarantee
from dpaudit.audit.cli.output import table
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.render.text import percent

if TYPE_CHECKING:
    from rich.console import RenderableType

    from dpaudit.audit.accounting.risk import Risk

_ASK, _DATA = "Questions", "Your data"
SAMPLING = (
    "Poisson sampling (each step takes each record independently), and adding or removing one "
    "{unit}. The figures do not hold for shuffled batches."
)


@with_guarantee()
def risk(
    fpr: Annotated[
        float | None, Option(help="The largest TPR at this FPR.", rich_help_panel=_ASK)
    ] = None,
    at_delta: Annotated[float | None, Option(help="ε at this δ.", rich_help_panel=_ASK)] = None,
    prior: Annotated[
        float | None,
        Option(help="The least error, and the posterior, from this prior.", rich_help_panel=_ASK),
    ] = None,
    baseline: Annotated[
        float | None,
        Option(
            help="The success of reconstruction, given this chance without the release.",
            rich_help_panel=_ASK,
        ),
    ] = None,
    group: Annotated[
        int, Option(metavar="K", help="For K records or relatives at once.", rich_help_panel=_ASK)
    ] = 1,
    releases: Annotated[
        int, Option(metavar="N", help="For N such releases together.", rich_help_panel=_ASK)
    ] = 1,
    records: Annotated[
        int | None, Option(help="The number of records, to check δ.", rich_help_panel=_DATA)
    ] = None,
    unit: Annotated[
        str, Option(metavar="record|person", help="What is protected.", rich_help_panel=_DATA)
    ] = "record",
    records_per_person: Annotated[
        int | None, Option(help="The most records that one person has.", rich_help_panel=_DATA)
    ] = None,
    as_json: options.Json = False,
    **guarantee: Any,
) -> None:
    """Explain what a guarantee allows an attacker."""
    from dpaudit.audit.accounting.risk import assess_risk

    claim = flags.claim_from_flags(guarantee)
    if claim is None:
        raise InputError(
            "Give a guarantee: --epsilon (with --delta), --gdp, --laplace, --zcdp, --rdp, or "
            "--noise-multiplier with --sample-rate and --steps."
        )
    result = assess_risk(
        claim,
        fpr=fpr,
        at_delta=at_delta,
        prior=prior,
        baseline=baseline,
        records=records,
        unit=unit,
        records_per_person=records_per_person,
        group=group,
        releases=releases,
    )
    if as_json:
        output.print_json(result.to_dict())
    else:
        output.show(_explanation(result))


def _explanation(risk: "Risk") -> "RenderableType":
    from rich.console import Group

    from dpaudit.audit.render.terminal import labelled

    parts: list[RenderableType] = [
        labelled([("Guarantee", _subject(risk)), ("Assumes", _assumptions(risk))]),
        "",
        labelled(_sentences(risk)),
        table(
            ["Non-members wrongly flagged (FPR)", "Members caught, at most (TPR)"],
            [(percent(fpr), percent_up(tpr)) for fpr, tpr in risk.tpr_table],
        ),
        table(
            ["Success without the release", "Reconstruction, inference or singling out, at most"],
            [(percent(blind), percent_up(success)) for blind, success in risk.success_table],
        ),
    ]
    if risk.epsilon_table:
        parts.append(table(["δ", "ε"], [(f"{d:g}", rounded_up(e)) for d, e in risk.epsilon_table]))
    if bounds := risk.composition:
        total = f"ε of {risk.releases:,} releases for one {risk.unit}, at δ = {bounds.delta:g}"
        methods = {"basic": bounds.basic, "advanced": bounds.advanced, "exact": bounds.exact}
        parts.append(
            table(["Composition", total], [(m, rounded_up(e)) for m, e in methods.items()])
        )
    if risk.warnings:
        parts += ["", labelled(("Warning", warning.message) for warning in risk.warnings)]
    return Group(*parts)


def _subject(risk: "Risk") -> str:
    subject = f"{risk.claim.guarantee.removeprefix('the ')}, for one {risk.unit}."
    scope = [f"{risk.releases:,} such releases together"] if risk.releases > 1 else []
    scope += [f"a group of {risk.group:,} at once"] if risk.group > 1 else []
    cover = f"cover {' and '.join(scope)}, and " if scope else ""
    return f"{subject} The figures {cover}bound an attacker who knows all the other records."


def _assumptions(risk: "Risk") -> str:
    sampling = "" if risk.claim.dpsgd is None else f"{SAMPLING.format(unit=risk.unit)} "
    return (
        f"{sampling}The guarantee is taken as true: no code was tested. Each figure is for one "
        "chosen target, so an attacker who tries many has many chances."
    )


def _sentences(risk: "Risk") -> list[tuple[str, str]]:
    rows = [
        (
            "Advantage",
            "An attack on membership guesses whether someone is in the data. The share of members "
            "that it catches (TPR) exceeds the share of non-members that it wrongly flags (FPR) "
            f"by at most {percent_up(risk.advantage)}. From even odds, a guess is right at most "
            f"{percent_up((1 + risk.advantage) / 2)} of the time.",
        )
    ]
    if risk.prior is not None and risk.bayes_risk is not None:
        blind = percent(min(risk.prior, 1 - risk.prior))
        rows.append(
            (
                "Bayes risk",
                f"From a prior of {percent(risk.prior)}, the best guess is wrong at least "
                f"{percent_down(risk.bayes_risk)} of the time, against {blind} without the "
                "release.",
            )
        )
    return [*rows, ("Posterior", _belief(risk))]


def _belief(risk: "Risk") -> str:
    posterior = risk.posterior
    start = f"A belief of {percent(posterior.prior)} that someone is in the data"
    if any(delta == 0 and math.isfinite(epsilon) for delta, epsilon in risk.epsilon_table):
        return (
            f"{start} can rise to at most {percent_up(posterior.any_output)}, whatever the output "
            "turns out to be. Such a bound holds only where δ = 0."
        )
    text = (
        f"{start} can become certainty, since a rare output may be conclusive. A bound for every "
        "output holds only where δ = 0. "
    )
    if risk.claim.epsilon is not None and risk.group == risk.releases == 1:
        odds = (1 - posterior.prior) * math.exp(-min(risk.claim.epsilon, 700))
        pure = posterior.prior / (posterior.prior + odds)
        text += f"With δ = 0 it would be {percent_up(pure)}. "
    return (
        f"{text}If an attack flags at least {percent(posterior.fpr)} of non-members, at most "
        f"{percent_up(posterior.precision)} of those it flags are members. One that flags fewer "
        "may be surer."
    )
