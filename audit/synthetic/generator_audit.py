"""The audit of a generator: targeted membership inference, with one fit to a trial."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec

import pandas as pd

from dpaudit.attacks.synthetic.summary import Of, Statistic
from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.evidence import Evidence
from dpaudit.audit.core.judge import Judge, Premise, Ruling
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Report, Verdict
from dpaudit.audit.core.section import Section
from dpaudit.audit.engine.budget import check_runs
from dpaudit.audit.engine.candidate import Confirmation
from dpaudit.audit.engine.drawing import Subject
from dpaudit.audit.engine.goal import goal_for
from dpaudit.audit.engine.sampler import Sampler, open_sampler
from dpaudit.audit.engine.sampling import attack_games
from dpaudit.audit.runtime.seeding import preserved_random_state
from dpaudit.audit.runtime.seeds.trial import SeedTrial
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import bind
from dpaudit.audit.synthetic.diagnosis import diagnose
from dpaudit.audit.synthetic.domain import Declaration, read_domain
from dpaudit.audit.synthetic.frames import checked_column, checked_holdout, checked_table, listing
from dpaudit.audit.synthetic.leaks import Leak
from dpaudit.audit.synthetic.neighbours import Fit, TargetPair
from dpaudit.audit.synthetic.probing import Prober, Proof
from dpaudit.audit.synthetic.readings import Readings, read, statistics_in
from dpaudit.audit.synthetic.seeds import try_seeds
from dpaudit.audit.synthetic.sensitivity import FEWEST_FITS, sensitivity
from dpaudit.audit.synthetic.signs import seems_beyond
from dpaudit.audit.synthetic.stock import Stock
from dpaudit.audit.synthetic.targets import Targets
from dpaudit.audit.synthetic.trial_fits import TrialFits

P = ParamSpec("P")

_TRIES = 4
# Twice as many take over a minute of everyday pandas, and tighten the bound on ε only a little.
_USUAL_FITS = 10_000
_DIAGNOSING_FITS, _OWN_TABLE_FITS = 400, 60
_CONTENTS = (
    "This report names the most exposed rows by number, and has risk figures that were measured on "
    "your rows. It holds no value of any row."
)
_PLACE = re.compile(r"output\[<(.*?)>\]", re.DOTALL)


def _try_seeds(target: Callable[..., Any], given: Mapping[str, Any]) -> SeedTrial:
    names = "data", "claim", "domain", "label", "missing_values", "runs"
    return try_seeds(target, checked_input(*(given[name] for name in names))[0], given)


def _with_full_witnesses(audit: Callable[P, Report]) -> Callable[P, Report]:
    """A fixed seed is found with no pair of tables, but its witness has the same keys."""
    of_seed: dict[str, Any] = {
        "leak": Leak.FIXED_SEED.value,
        "columns": [],
        "pair": None,
        "table_sizes": None,
    }

    @wraps(audit)
    def completed(*args: P.args, **keywords: P.kwargs) -> Report:
        report = audit(*args, **keywords)
        findings = (replace(one, witness={**of_seed, **one.witness}) for one in report.findings)
        return replace(report, findings=tuple(findings))

    return completed


@_with_full_witnesses
@with_fixed_seeds_judged(_try_seeds)
def audit_synthetic(
    target: Callable[..., Any],
    data: pd.DataFrame,
    claim: Claim,
    *,
    domain: Declaration = None,
    holdout: pd.DataFrame | None = None,
    label: Hashable | None = None,
    arguments: Mapping[str, Any] | None = None,
    missing_values: bool = False,
    runs: int | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    secret_seed: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Test the claim of a synthetic-data generator, and measure the utility of its output.

    Args:
        target: `target(table) -> table`, fitted afresh at each call. If it has a parameter
            `rng`, it gets a NumPy generator.
        data: The real rows. They are a starting point: any two neighbours count.
        claim: The guarantee, for add-remove or replace neighbours.
        domain: The values that the claim covers: for each column a list, or `(low, high)`. With
            "observed", just those in `data`. Other columns may hold any finite value.
        holdout: Real rows outside `data`, for utility. By default one fit leaves some out.
        label: The column that models predict to measure utility.
        arguments: Further keyword arguments of `target`.
        missing_values: Try them even in columns that have none.
        runs: Caps the fits. Without it, they follow from the claim and from the work of one.
        confidence, seed, secret_seed, workers, scheduler, progress: As for `audit_mechanism`.
    """
    fit = Fit(bind(target, arguments))
    table, stock = checked_input(data, claim, domain, label, missing_values, runs)
    holdout = None if holdout is None else checked_holdout(holdout, table.columns)
    judge = _Judge(claim, confidence=confidence, seed=seed)
    trials = TrialFits(fit, table, judge.seed)
    progress("fitting your table", 0, None)
    with preserved_random_state():
        usefulness = trials.utility(trials.on_own_table(), holdout, label)
        fewest = trials.fewest_rows(_TRIES if runs is None or runs > 100 else 1)
    targets = Targets(stock, claim.neighbours == "replace", fewest)
    small = TargetPair("", stock.row(0), None, real_rows=fewest).tables(stock)[0]
    with open_sampler(
        Subject.of(fit, stock, reads_key_order=False),  # The keys are the summary's own.
        judge,
        own_data=replace(small, table=trials.small_table(fewest), tries=_TRIES),
        runs=runs,
        most=_USUAL_FITS,
        searches=2,  # The probes, and the search proper.
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    ) as session:
        session.budget.spend(trials.count, "fitting your table")
        prober = Prober(session, claim, targets)
        section = _attack(prober) + usefulness
    report = judge.report(
        "synthetic",
        runs=session.budget.spent,
        untested=_untested(stock, fewest, missing_values),
        notes=(_CONTENTS, *section.notes, *session.runner.notes),
        warnings=section.warnings,
        details=section.details,
        grids=section.grids,
        plots=section.plots,
        provenance=record(
            target=fit.generate, label=label, missing_values=missing_values, runs=runs
        ),
    )
    return replace(report, notes=(*_advice(report), *report.notes))


def checked_input(
    table: Any,
    claim: Claim,
    domain: Declaration,
    label: Hashable | None,
    missing_values: bool,
    runs: int | None,
) -> tuple[pd.DataFrame, Stock]:
    """The table and its values, once all that needs no fit has been checked."""
    if not isinstance(claim, Claim):
        raise InputError(f"The claim is {claim!r}. Give a Claim, such as Claim(epsilon=1).")
    if claim.neighbours not in ("add-remove", "replace"):
        raise InputError(
            f"A generator takes records, not {claim.neighbours}. Use add-remove or replace."
        )
    if claim.unit is not None:
        raise InputError(
            "This audit changes one record. For a whole person, use `dpaudit mechanism --unit`."
        )
    check_runs(runs)
    table = checked_table(table, "real")
    if label is not None:
        checked_column(label, table, "label")
    return table, Stock.of(table, read_domain(domain, table), missing_values)


class _Judge(Judge):
    """Words an attack by its statistic, where the search would name a key of the summary."""

    def weigh(
        self, evidence: Evidence, *, share: float, attack: str, premise: Premise | None = None
    ) -> Ruling:
        attack = _PLACE.sub(r"\1", attack).replace("length of output", "number of statistics")
        return super().weigh(evidence, share=share, attack=attack, premise=premise)


def _attack(prober: Prober) -> Section:
    """Probe for gross leaks, search for subtle ones if there are none, and measure sensitivity."""
    session, targets = prober.session, prober.targets
    prober.run()
    proofs = prober.proofs or list(_search(session, targets, prober.leads))
    refuting = [proof for proof in proofs if proof.ruling.refuted]
    gravest = {proof.diagnosis.leak: proof for proof in reversed(refuting)}
    for leak in filter(gravest.__contains__, Leak):
        _accuse(session.budget.judge, gravest[leak])
    pairs = {"worst case": (refuting or proofs)[0].readings} if proofs else {}
    fits = min(_OWN_TABLE_FITS, session.budget.part(0.1 if refuting else 0.5).left)
    if fits >= FEWEST_FITS and fits <= session.budget.left // 2:
        pairs["your own"] = read(session, targets.own(), fits, "measuring sensitivity")
    details = {"most_exposed": [{"row": row} for row in targets.exposed]}
    for doubt in () if refuting else (*prober.doubts, *_near_misses(prober.claim, proofs, session)):
        session.budget.judge.cannot_clear(doubt)
    found = Section(details, warnings=tuple(prober.doubts[:1]) if refuting else ())
    return found + sensitivity(pairs, session.budget.judge.level(1))


def _near_misses(claim: Claim, proofs: list[Proof], session: Sampler) -> Iterator[str]:
    for seen in filter(None, (proof.ruling.measurement for proof in proofs)):
        if seems_beyond(claim.curve, seen.tpr, seen.fpr, seen.members):
            yield (
                f"An attack seems to beat the claim, but its fits were too few to prove that: "
                f"{seen.attack}. Try --runs {4 * session.budget.spent}."
            )


def _search(session: Sampler, targets: Targets, leads: list[TargetPair]) -> Iterator[Proof]:
    def words(value: Any) -> str | None:
        if not isinstance(value, tuple):
            return None
        return Statistic(Of(value[0]), value[1]).describe(targets.stock.names)

    if session.budget.left < 10:
        return
    games = [targets.candidates(leads)]
    for trial in attack_games(session, games, lambda event, _: event.describe(words)):
        yield _proof(session, targets.stock, trial)


def _proof(session: Sampler, stock: Stock, trial: Confirmation) -> Proof:
    assert isinstance(trial.game, TargetPair) and session.budget.judge.claim is not None
    readings = Readings(trial.game, stock, trial.sides)
    fits = min(_DIAGNOSING_FITS - readings.fits, session.budget.left // 4)
    if trial.ruling.refuted and fits > 0:
        readings += read(session, trial.game, fits, "diagnosing")
    used = statistics_in(trial.event.binning.view.features)
    return Proof(
        trial.ruling, readings, diagnose(readings, goal_for(session.budget.judge.claim), used)
    )


def _accuse(judge: Judge, proof: Proof) -> None:
    stock = proof.readings.stock
    witness = proof.readings.pair.witness(stock) | {
        "leak": proof.diagnosis.leak,
        "columns": [str(stock.names[at]) for at in proof.diagnosis.columns],
    }
    judge.accuse(proof.ruling, *proof.diagnosis.explain(stock.names), witness)


def _untested(stock: Stock, fewest: int, missing_values: bool) -> Iterator[str]:
    yield "The fitted model, if you release it too. Only the synthetic rows were attacked."
    yield "What was read from the data before the call: a schema, a setting, a column's dtype."
    yield "The empty table." if fewest <= 8 else f"Tables of under {fewest:,} rows, where it fails."
    if declared := [shelf.column.name for shelf in stock.shelves if shelf.declared]:
        yield f"Values outside the declared domain of {listing(declared)}."
    if not missing_values:
        yield "Missing values in any column that has none in your table (add --missing-values)."
    yield "The order and the index of the synthetic rows; floating-point and timing attacks."


def _advice(report: Report) -> Iterator[str]:
    if report.verdict is Verdict.INCONCLUSIVE:
        yield "Give more fits with --runs, or audit the same generator at a smaller ε."
    if report.verdict is Verdict.NOT_REFUTED:
        yield (
            "Sampling rows hides part of what a model has learnt, so a bound well below the claim "
            "is usual, and a small excess may not show. --runs gives the attack more fits."
        )
