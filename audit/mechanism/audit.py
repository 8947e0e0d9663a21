"""The audit of a function that releases noisy statistics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.engine.drawing import Subject
from dpaudit.audit.engine.game import Channel, Games
from dpaudit.audit.engine.sampler import open_sampler
from dpaudit.audit.engine.sampling import attack_games
from dpaudit.audit.engine.user_attacks import Score
from dpaudit.audit.mechanism.domain import Bounds
from dpaudit.audit.mechanism.findings import RISK_FIGURES, Reporter
from dpaudit.audit.mechanism.plan import Setting
from dpaudit.audit.mechanism.seeds import try_seeds
from dpaudit.audit.mechanism.tracing import Tracing
from dpaudit.audit.runtime.clock import timed
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import bind


@timed("mechanism")
@with_fixed_seeds_judged(try_seeds)
def audit_mechanism(
    target: Callable[..., Any],
    data: Any,
    claim: Claim,
    *,
    bounds: Bounds | None = None,
    neighbour: Any = None,
    arguments: Mapping[str, Any] | None = None,
    runs: int | None = None,
    floating_point: bool = False,
    missing_values: bool = False,
    timing: bool = False,
    attacks: Sequence[Score] = (),
    black_box: bool = False,
    time_limit: float | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
    secret_seed: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Search for neighbours and an attack that beat `claim`, and confirm them on fresh runs.

    Args:
        target: `target(data)` returns anything. With a parameter `rng` it gets a NumPy
            generator, and with `size` it returns that many outputs along the first axis.
        data: An array, list, Series or DataFrame. It is only a starting point.
        claim: The guarantee, its neighbours and its privacy unit.
        bounds: `(low, high)` for every numeric column, or a mapping from columns to such pairs.
            Without them a record may hold any finite value.
        neighbour: A second table. Only this pair is then audited.
        arguments: Further keyword arguments of `target`.
        runs: Caps the outputs drawn. By default their number follows from the claim and from the
            work in one call, and the audit ends as soon as it has refuted the claim.
        floating_point: Also attack the low bits of the output.
        missing_values: Also try records with NaN, infinite and null values.
        timing: Also attack the running time.
        attacks: Functions `score(output) -> float`, which compete with the built-in attacks.
        black_box: Use the outputs alone, and trace nothing.
        time_limit: Seconds after which the audit reports what its evidence so far supports.
        confidence: Correct code is called violated at most 1 - `confidence` of the time.
        seed: Without one, one is drawn and recorded in the report.
        secret_seed: The seeds that `target` fixes will be kept secret, so judge its algorithm.
        workers: Processes on this machine. By default, one for each core.
        scheduler: The address of a Dask scheduler, whose workers then run the target.
        progress: Called with the stage, the work done and the total.
    """
    judge = Judge(claim, confidence=confidence, seed=seed)
    setting = Setting.checked(data, claim, bounds, neighbour)
    if exceeded := ", ".join(map(repr, setting.exceeded)):
        print_private(f"Your table passes the bounds in {exceeded}. Those values are tested too.")
    asked = zip(Channel, (True, floating_point, missing_values, timing), strict=True)
    channels = [channel for channel, wanted in asked if wanted]
    return audit_games(
        Subject.of(bind(target, arguments), setting.domain, attacks=attacks),
        setting,
        [setting.games(channel) for channel in channels],
        judge,
        untested=list(setting.untested(channels)),
        black_box=black_box,
        runs=runs,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    )


def audit_games(
    subject: Subject,
    setting: Setting,
    searches: Sequence[Games],
    judge: Judge,
    *,
    untested: Sequence[str],
    black_box: bool,
    runs: int | None,
    workers: int | None,
    scheduler: str | None,
    progress: Progress,
) -> Report:
    """Attack these games, explain what is found, and write the report."""
    with open_sampler(
        subject,
        judge,
        own_data=setting.data,
        typical=setting.short_table,
        runs=runs,
        searches=len(searches),
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    ) as sampler:
        reporter = Reporter(sampler, setting)
        reporter.doubt_clocks(searches[0].core)
        tracing = Tracing(sampler, setting, searches, black_box=black_box)
        budget = tracing.trace()
        found = []
        if budget:
            found = attack_games(sampler, searches, reporter.attack, budget, tracing.suffices)
        tracing.follow_up(found)
        tracing.accuse(found)
        reporter.accuse([one for one in found if one.ruling.refuted])
        if not tracing.clears:
            reporter.doubt(found)
    traced = tracing.conclude()
    shown = max(found, key=lambda one: one.ruling.refuted, default=None)
    report = judge.report(
        "mechanism",
        runs=sampler.budget.spent,
        untested=[*untested, *sorted(sampler.untested), *tracing.untested, *reporter.unread()],
        notes=[
            *sampler.runner.notes,
            *traced.notes,
            *(reporter.notes(shown) if shown else ()),
            RISK_FIGURES,
        ],
        details={**traced.details, **({"strongest": reporter.witness(shown)} if shown else {})},
        grids=traced.grids,
        plots=[*(reporter.plots(shown) if shown else ()), *traced.plots],
        provenance=record(
            target=subject.target,
            bounds=setting.bounds,
            runs=runs,
            black_box=black_box,
            channels=[games.channel.value for games in searches],
        ),
    )
    return tracing.located(report)
