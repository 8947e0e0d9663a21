"""The audit of a generator: targeted membership inference, with one fit to a trial."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec

import numpy as np
import pandas as pd

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Report, Verdict
from dpaudit.audit.core.strict_json import to_plain
from dpaudit.audit.engine.budget import check_runs
from dpaudit.audit.engine.drawing import Subject, hushed
from dpaudit.audit.engine.pilot import TRIES
from dpaudit.audit.engine.sampler import open_sampler
from dpaudit.audit.engine.user_attacks import Score
from dpaudit.audit.runtime.clock import timed
from dpaudit.audit.runtime.seeds.restarts import Rows
from dpaudit.audit.runtime.seeds.trial import Caller, SeedTrial
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import Target, bind
from dpaudit.audit.synthetic.domain import Declaration, Values, values_of
from dpaudit.audit.synthetic.frames import checked_column, checked_holdout, checked_table, listing
from dpaudit.audit.synthetic.games import SMALL, GameMaker, GameTable
from dpaudit.audit.synthetic.leaks import Leak
from dpaudit.audit.synthetic.sampling import SamplingAudit
from dpaudit.audit.synthetic.synthesizer import OwnFits, Synthesizer
from dpaudit.audit.synthetic.texts import attack_texts
from dpaudit.audit.synthetic.tracing import GeneratorTrace, trace

P = ParamSpec("P")

# More take minutes of everyday pandas, and tighten the bound on ε only a little.
_USUAL_FITS = 3000
# Under such a cap, a generator that fails on a small table gets no second try.
_FEW_FITS = 100
# A seed shows on any table, and fits on a small one are quick.
_ROWS_FOR_SEEDS = 1000
_CONTENTS = (
    "This report names the most exposed rows by number, and has risk figures that were measured on "
    "your rows. It holds no value of any row."
)
_ADVICE: dict[Verdict | None, str] = {
    Verdict.INCONCLUSIVE: "Give more fits with --runs, or audit the same generator at a smaller ε.",
    Verdict.NOT_REFUTED: (
        "Sampling rows hides part of what a model has learnt, so a bound well below the claim is "
        "usual, and a small excess may not show. --runs gives the attack more fits."
    ),
}


def _try_seeds(target: Target, given: Mapping[str, Any]) -> SeedTrial:
    names = "data", "claim", "domain", "label", "missing_values", "runs"
    table = checked_input(*(given[name] for name in names))[0]
    table = table.iloc[:: -(-len(table) // _ROWS_FOR_SEEDS)]

    def output(target: Target, rows: Rows, rng: np.random.Generator) -> Any:
        with hushed():
            return Synthesizer(target).fit(table.iloc[rows].reset_index(drop=True), rng)

    return SeedTrial(target, Caller(given["claim"], len(table), output), given["seed"])


def _completed(audit: Callable[P, Report]) -> Callable[P, Report]:
    """Advises on the final verdict, and gives a fixed seed's witness the keys of any other."""
    of_seed = {"leak": Leak.FIXED_SEED.value, "columns": (), "pair": None, "table_sizes": None}

    @wraps(audit)
    def completed(*args: P.args, **keywords: P.kwargs) -> Report:
        report = audit(*args, **keywords)
        findings = (replace(f, witness=to_plain({**of_seed, **f.witness})) for f in report.findings)
        notes = filter(None, (_ADVICE.get(report.verdict), *report.notes))
        return replace(report, findings=tuple(findings), notes=tuple(notes))

    return completed


@timed("synthetic")
@_completed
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
    attacks: Sequence[Score] = (),
    black_box: bool = False,
    runs: int | None = None,
    time_limit: float | None = None,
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
        attacks: Each is `score(synthetic_table) -> float`, and competes with the built-in ones.
        black_box: Use the synthetic tables alone, and do not trace the noise.
        runs: Caps the fits. Without it, they follow from the claim and from the work of one.
        time_limit, confidence, seed, secret_seed, workers, scheduler, progress: As for
            `audit_mechanism`.
    """
    synthesizer = Synthesizer(bind(target, arguments), keeps_table=bool(attacks))
    table, values = checked_input(data, claim, domain, label, missing_values, runs)
    holdout = None if holdout is None else checked_holdout(holdout, table.columns)
    # The keys are the summary's own, so their order says nothing.
    subject = Subject.of(synthesizer, values, attacks=attacks, reads_key_order=False)
    judge = Judge(claim, confidence=confidence, seed=seed)
    own = OwnFits(synthesizer, table, judge.seed)
    progress("fitting your table", 0, None)
    synthetic = own.on_all_rows()
    tries = TRIES if runs is None or runs > _FEW_FITS else 1
    games = GameMaker(values, claim.neighbours == "replace", own.fewest_rows(tries))
    summary = games.odd_one().tables(values)[0].summary
    with open_sampler(
        subject,
        judge,
        own_data=GameTable(own.some_rows(games.fewest), summary, TRIES),
        runs=runs,
        most=_USUAL_FITS,
        searches=2,  # The leads, and the search proper.
        brief=True,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    ) as sampler:
        earlier = own.count
        sampler.budget.spend(earlier, "fitting your table")
        budget = sampler.budget.part(most=sampler.budget.left - 1)  # That one is for utility.
        refuted = attack_texts(sampler, budget, table, synthetic, games.fewest)
        faults, section, suffices = (
            GeneratorTrace() if black_box or refuted else trace(synthesizer, games, budget)
        )
        if not refuted and (budget.capped or not suffices):
            section += SamplingAudit(sampler, budget, games).run(faults)
    section += own.utility(synthetic, holdout, label)
    return judge.report(
        "synthetic",
        runs=sampler.budget.spent + own.count - earlier,
        untested=(*_untested(games, missing_values), *sorted(sampler.untested)),
        notes=(_CONTENTS, *section.notes, *sampler.runner.notes),
        warnings=section.warnings,
        details={"most_exposed": [{"row": row} for row in games.exposed], **section.details},
        grids=section.grids,
        plots=section.plots,
        provenance=record(
            target=synthesizer.generate, label=label, missing_values=missing_values, runs=runs
        ),
    )


def checked_input(
    table: Any,
    claim: Claim,
    domain: Declaration,
    label: Hashable | None,
    missing_values: bool,
    runs: int | None,
) -> tuple[pd.DataFrame, Values]:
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
    return table, values_of(table, domain, missing_values)


def _untested(games: GameMaker, missing_values: bool) -> Iterator[str]:
    yield "The fitted model, if you release it too. Only the synthetic rows were attacked."
    yield "What was read from the data before the call: a schema, a setting, a column's dtype."
    if games.fewest <= SMALL:
        yield "The empty table."
    else:
        yield f"Tables of under {games.fewest:,} rows, where it fails."
    if declared := [one.column.name for one in games.values.by_column if one.declared]:
        yield f"Values outside the declared domain of {listing(declared)}."
    if not missing_values:
        yield "Missing values in any column that has none in your table (add --missing-values)."
    yield "The order and the index of the synthetic rows; floating-point and timing attacks."
