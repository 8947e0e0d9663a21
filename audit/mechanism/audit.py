"""The audit of a function that releases noisy statistics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dpaudit.audit.core.claim import Claim
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.provenance import record
from dpaudit.audit.core.report import Report
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.engine.drawing import RUNNING_TIME, Lens, Subject
from dpaudit.audit.engine.pair_search import Trial, search_in_looks
from dpaudit.audit.engine.session import open_session
from dpaudit.audit.mechanism.diagnosis import Diagnosis
from dpaudit.audit.mechanism.domain import Bounds
from dpaudit.audit.mechanism.findings import RISK_FIGURES, Narrator
from dpaudit.audit.mechanism.plan import LONE_KEY, VALUES, Setting, Track
from dpaudit.audit.mechanism.seeds import try_seeds
from dpaudit.audit.runtime.seeds.verdict import with_fixed_seeds_judged
from dpaudit.audit.runtime.targets import bind

_CLEARLY_MORE = 0.5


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
            work in one call, and the audit ends sooner once a violation is clear.
        floating_point: Also attack the low bits of the output.
        missing_values: Also try records with NaN, infinite and null values.
        timing: Also attack the running time.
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
    asked = {"floating-point": floating_point, "missing-values": missing_values, "timing": timing}
    channels = [VALUES, *(channel for channel, wanted in asked.items() if wanted)]
    return run_tracks(
        bind(target, arguments),
        setting,
        [setting.track(channel) for channel in channels],
        judge,
        untested=list(setting.untested(channels)),
        runs=runs,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    )


def run_tracks(
    target: Callable[..., Any],
    setting: Setting,
    tracks: Sequence[Track],
    judge: Judge,
    *,
    untested: Sequence[str],
    runs: int | None,
    workers: int | None,
    scheduler: str | None,
    progress: Progress,
) -> Report:
    """Give each track an equal part of the runs and of the significance budget."""
    with open_session(
        Subject.of(target, setting.domain),
        judge,
        own_data=setting.data,
        typical=setting.short_table,
        runs=runs,
        searches=len(tracks),
        workers=workers,
        scheduler=scheduler,
        progress=progress,
    ) as session:
        narrator = Narrator(session, setting)
        narrator.doubt_clocks(tracks[0].candidates.core)
        searched = search_in_looks(
            session, [(t.candidates, t.lens) for t in tracks], narrator.attack
        )
        trials = [(trial, tracks[number]) for trial, number in searched]
        narrator.accuse(list(_apart_from_ordinary(trials)))
        narrator.doubt(trial for trial, _ in trials)
    shown = max((trial for trial, _ in trials), key=lambda t: t.ruling.refuted, default=None)
    stood = shown is not None and not shown.ruling.refuted
    if not all(any(own is track for _, own in trials) for track in tracks):
        judge.cannot_clear(
            "The runs were spent before every search had its turn. Give more --runs."
        )
    return judge.report(
        "mechanism",
        runs=session.spent,
        untested=[*untested, *sorted(session.untested), *narrator.unread()],
        notes=[
            *(narrator.notes(shown) if shown and stood else ()),
            *session.notes,
            *session.pool.notes,
            RISK_FIGURES,
        ],
        details={"strongest": narrator.witness(shown)} if shown else {},
        plots=narrator.plots(shown) if shown else (),
        provenance=record(
            target=target,
            bounds=setting.bounds,
            runs=runs,
            channels=[track.channel for track in tracks],
        ),
    )


def _apart_from_ordinary(
    trials: list[tuple[Trial, Track]],
) -> Iterator[tuple[Trial, Diagnosis | None]]:
    """A side channel sees the output too, so it is named only if it adds to an ordinary leak."""
    refuted = [(trial, track) for trial, track in trials if trial.ruling.refuted]
    ordinary = [trial.ruling.epsilon_lower or 0.0 for trial, t in refuted if t.channel == VALUES]
    for trial, track in refuted:
        adds = not ordinary or (trial.ruling.epsilon_lower or 0.0) > ordinary[0] + _CLEARLY_MORE
        if track.lens is Lens.TIME and RUNNING_TIME not in trial.event.binning.view.features:
            if not ordinary:
                yield trial, None
        elif track.channel == VALUES or adds or trial.contender.fails_on_one_side:
            yield trial, LONE_KEY if trial.on_lone_key else track.diagnosis
