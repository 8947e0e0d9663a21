"""The audit of a function that trains a language model."""

from collections.abc import Iterator, Mapping
from typing import Any

from dpaudit.audit.core import provenance
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.evidence import Design
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import Report
from dpaudit.audit.engine.budget import Budget, check_runs
from dpaudit.audit.model.language import findings
from dpaudit.audit.model.language.records import as_texts
from dpaudit.audit.model.language.training import TextTrainer, probe, seed_trial
from dpaudit.audit.model.language.verdict import TextTest
from dpaudit.audit.runtime.runner import open_runner
from dpaudit.audit.runtime.seeds.trial import SeedTrial
from dpaudit.audit.runtime.targets import Target


def audit_language_model(
    train: Target,
    data: Any,
    judge: Judge,
    runs: int | None,
    design: str | None,
    workers: int | None,
    scheduler: str | None,
    progress: Progress,
) -> Report:
    """`audit_model` for a function that takes texts."""
    trainer = TextTrainer(train, as_texts(data), judge.seed)
    cap = runs or (1 if design else None)
    budget = Budget(judge, cap or 0, capped=cap is not None, progress=progress)
    with open_runner(trainer, workers=workers, scheduler=scheduler, check=probe) as runner:
        test = TextTest(runner, trainer, budget)
        progress("Training on your texts", 0, None)
        shown = test.run()
    findings.accuse(shown, judge)
    section = findings.describe(shown, judge)
    needed = {"runs_needed": test.runs_needed} if test.runs_needed else {}
    return judge.report(
        "model",
        runs=budget.spent,
        auc=max((one.auc for one in shown), default=None),
        warnings=test.warnings,
        notes=(*section.notes, *runner.notes),
        untested=_untested(judge),
        details={**section.details, **needed, "shadows": None},
        grids=section.grids,
        plots=section.plots,
        provenance=provenance.record(target=train, runs=runs, design=design),
    )


def try_text_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial:
    """Refuses arguments of `audit_model` that mean nothing for texts, and tries the others."""
    check_runs(given["runs"], fewest=1)
    for name in ("label", "group", "bounds", "cache", "risk_table", "attacks"):
        if given[name] is not None and (name != "attacks" or given[name]):
            raise InputError(f"{name} does not apply to train(texts). Leave it out.")
    if given["design"] not in (None, Design.ONE_RUN) or (given["design"] and given["runs"]):
        raise InputError(
            "A language model is judged by many canaries in each run. Give --design one-run for a "
            "single run, or else --runs."
        )
    if (claim := given["claim"]) and claim.neighbours not in ("add-remove", "replace"):
        raise InputError(
            f"A model trains on texts, so {claim.neighbours} neighbours do not apply. "
            "Use add-remove or replace."
        )
    return seed_trial(target, as_texts(given["data"]), claim, given["seed"])


def _untested(judge: Judge) -> Iterator[str]:
    yield "Texts that the model keeps outside its weights, and what training prints or saves."
    if judge.claim is None:
        yield "Any claim. Give --epsilon to test one."
        return
    yield "Small faults, which a final model rarely shows. `dpaudit training` tests each step."
    yield "Texts that are longer than yours, floating-point attacks and timing."
    if judge.claim.unit is not None:
        yield "People with several texts: each canary was a person with one."
