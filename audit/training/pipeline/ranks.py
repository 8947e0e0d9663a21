"""What is particular to training in several processes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.core.report import Cause
from dpaudit.audit.runtime.script.program import Program
from dpaudit.audit.training.checks.findings import Findings
from dpaudit.audit.training.pipeline.noise import NoisyRun, Revised
from dpaudit.audit.training.pipeline.outside import accuse
from dpaudit.audit.training.pipeline.recording.log import SiteKind
from dpaudit.audit.training.pipeline.recording.plan import RankPlan
from dpaudit.audit.training.pipeline.replays import BaseRun
from dpaudit.audit.training.process import TORCHRUN, ScriptRun

UNJOINED = (
    "The script adds noise in several processes, or before its ranks join their sums, and the "
    "audit could not follow that noise into one total. Add up each noisy gradient with all_reduce "
    "over all ranks, in single precision, or train in one process."
)
_EVERY = range(2**62)


def without_torchrun(request: ScriptRun) -> tuple[ScriptRun, int]:
    """What each rank runs, and how many there are. 0 stands for a script that runs by itself."""
    if request.module != TORCHRUN:
        return request, 0
    from torch.distributed import run

    try:
        options = run.parse_args(list(request.arguments))  # type: ignore[no-untyped-call]
        count = run.determine_local_world_size(options.nproc_per_node)
    except (SystemExit, ValueError):
        raise InputError("torchrun refuses its arguments. They go after `--`.") from None
    if str(options.nnodes) not in ("1", "1:1") or options.no_python:
        raise InputError(
            "The ranks of a Python script are audited on one machine. Give torchrun "
            "--nnodes 1, with the same number of processes in all."
        )
    name, arguments = options.training_script, tuple(options.training_script_args)
    module = name if options.module else None
    file = Program.of(None if module else Path(name), module).file
    return replace(request, script=file, module=module, arguments=arguments), count


def survey(base: BaseRun) -> None:
    """Raises `Revised` until the plan says where ranks join their sums and choose batches."""
    seen, plan = base.recording.ending.ranks, base.plan
    known = plan.ranks or RankPlan(
        apart=frozenset(seen.apart), copies=seen.count if seen.alike else 1
    )
    if seen.count > 1 and (plan.ranks is None or not seen.joined <= known.joined):
        raise Revised(replace(plan, ranks=replace(known, joined=known.joined | seen.joined)))


def is_unjoined(base: BaseRun) -> bool:
    """Raises `Revised` where the noise that no rank passes on seems to be added to its inputs."""
    recording, plan = base.recording, base.plan
    ranks, sums = recording.ending.ranks, recording.sums[~base.recording.sums["passes"]]
    sites, counts = np.unique(sums["site"], return_counts=True)
    # A single statistic may well be worked out on one rank alone.
    local = (ranks.local - ranks.joined) & set(sites[counts > 2].tolist())
    if local and ranks.joined:
        raise Revised(replace(plan, ignored=plan.ignored | local))
    return bool(local or ranks.strays)


def weigh_missing_noise(run: NoisyRun, findings: Findings) -> None:
    """For ranks that were not seen to add any noise."""
    base, recording = run.base, run.base.recording
    own = recording.ending
    if not own.ranks.exchanged or findings.causes:
        return
    again = base.replay(redrawn=run.unexplained_sites)
    if again.failed or again.symptoms or again.own.ending.ranks.exchanged != own.ranks.exchanged:
        return
    batches = recording.sites(SiteKind.COINS) or recording.sites(SiteKind.LOADER, SiteKind.INDICES)
    other = base.replay(flipped=dict.fromkeys(batches, _EVERY))
    if not other.failed and other.own.ending.ranks.exchanged != own.ranks.exchanged:
        accuse(
            findings,
            Cause.NOISE,
            f"None of the {own.ranks.count} ranks adds noise. One record changes what they add up, "
            "and other draws do not.",
            "Add the whole noise on one rank, or on each a share with 1/√ranks of its deviation.",
            recording.line(min(batches)),
            summary="Two replays: one with other draws, and one with a record less in each batch.",
        )


def shared_fault(run: NoisyRun, copies: int, *, levelled: bool) -> tuple[Cause, str, str] | None:
    """Why a run of several ranks spends too much, if that lies in how they share the records."""
    plan, coins = run.base.plan.ranks, set(run.steps.coin_sites)
    if plan is None:
        return None
    if plan.copies > 1 or (copies > 1 and not (run.changes and run.changes.records.unit)):
        return (
            Cause.SAMPLING,
            "A record is sampled more than once for a step, as when the ranks' shards overlap.",
            "Give each record to one rank only, and once. Opacus's distributed DataLoader does so.",
        )
    if coins and not (coins & plan.apart or levelled):
        return (
            Cause.RANDOMNESS,
            "The ranks draw the same coins, so that one coin puts a record of each into the batch.",
            "Give each rank a seed of its own, from the system. If they split one batch between "
            "them, clip each record's gradient.",
        )
    return None
