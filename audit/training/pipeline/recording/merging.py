"""Makes one recording of those that a run's processes left.

The process that holds the noisy sums leads. Among ranks that is the first, which is handed every
total. The others add their draws, their coins, and what they read and printed.
"""

import pickle
from collections import defaultdict
from pathlib import Path

import numpy as np

from dpaudit.audit.training.pipeline.recording.log import (
    Ending,
    Recording,
    Rows,
    SiteKind,
    Toss,
    among,
    by_site,
    folder_of,
)
from dpaudit.audit.training.pipeline.recording.plan import RunPlan
from dpaudit.audit.training.pipeline.recording.saved import fingerprint


def merge_recordings(folder: Path, plan: RunPlan) -> None:
    """The first process's own recording moves to a folder beside its children's."""
    if not (children := sorted(folder_of(folder, "").parent.glob("-*"))):
        return
    (own := folder_of(folder, "")).mkdir()
    for name in ("draws", "sums", "values", "samples", "ending"):
        (folder / name).rename(own / name)
    parts = [Recording(one) for one in (own, *children) if (one / "ending").exists()]
    for part in parts[1:]:
        for number, site in part.ending.sites.items():
            known = parts[0].ending.sites.setdefault(number, site)
            known.initial |= site.initial
    sites = parts[0].ending.sites
    initial = [number for number, site in sites.items() if site.initial]
    sums = {part: _noisy_sums(part, initial) for part in parts}
    lead = max(parts, key=lambda one: (one.ending.ranks.leads, len(sums[one]) > 0))
    others, ending = [part for part in parts if part is not lead], lead.ending
    ending.sites = sites
    for other in others:
        _add_ending(ending, other.ending)
        # A rank that adds the lead's noise to the same total only repeats it.
        if not (other.ending.ranks.count > 1 and sums[other] <= sums[lead]):
            ending.ranks.strays |= {site for site, _ in sums[other]}
    _add_tosses(ending, [one.ending for one in others if one.ending.ranks.count > 1], plan)
    ending.failure = None if ending.stopped else parts[0].ending.failure
    if ending.failure:
        ending.failure = "".join(one.ending.failure or "" for one in others) + ending.failure
    for file in set(lead.folder.iterdir()) - {lead.folder / "draws", lead.folder / "ending"}:
        (folder / file.name).symlink_to(file)
    np.concatenate([lead.draws, *map(_other_draws, others)]).tofile(folder / "draws")
    (folder / "ending").write_bytes(pickle.dumps(ending))


def _noisy_sums(part: Recording, initial: list[int]) -> set[tuple[int, int]]:
    """The site of each, with the key of its noise."""
    sums = part.sums[~part.sums["passes"] & (part.sums["last"] < len(part.draws))]
    draws = part.draws[sums["last"]]
    kept = ~among(draws["site"], initial)
    return set(zip(sums["site"][kept].tolist(), draws["key"][kept].tolist(), strict=True))


def _add_ending(ending: Ending, other: Ending) -> None:
    ending.outputs |= other.outputs
    ending.written += other.written
    ending.read |= other.read
    ending.modules = list(dict.fromkeys([*ending.modules, *other.modules]))
    ending.opened_data |= other.opened_data
    ending.stopped |= other.stopped
    ending.bare_updates += other.bare_updates * (other.ranks.count == 1)
    ending.ranks.spawns |= other.ranks.spawns
    ending.ranks.strays |= other.ranks.strays
    for line, text in other.printed.items():
        ending.printed[line] = fingerprint((ending.printed.get(line), text))


def _add_tosses(ending: Ending, ranks: list[Ending], plan: RunPlan) -> None:
    """Finds where ranks choose their batches apart. Their coins are then parts of one toss."""
    own = _by_site(ending.tosses)
    for rank in ranks:
        for site, tosses in _by_site(rank.tosses).items():
            pairs = list(zip(own[site], tosses, strict=False))
            if ending.sites[site].kind is not SiteKind.COINS:
                ending.ranks.apart |= set() if ending.ranks.alike else {site}
                continue
            if any(one.mark != other.mark for one, other in pairs):
                ending.ranks.apart.add(site)
            for one, other in pairs if plan.ranks and site in plan.ranks.apart else ():
                one.size, one.chance = one.size + other.size, max(one.chance, other.chance)
                ending.ranks.marks.setdefault(site, []).append(other.mark)


def _by_site(tosses: list[Toss]) -> dict[int, list[Toss]]:
    found = defaultdict(list)
    for toss in tosses:
        found[toss.site].append(toss)
    return found


def _other_draws(part: Recording) -> Rows:
    """A loader's worker knows no steps, so each of its draws may be in another."""
    draws = part.draws.copy()
    draws["sums"] = draws["population"] = 0
    for site, rows in by_site(draws).items() if part.ending.ranks.count == 1 else ():
        if not part.ending.sites[site].initial:
            draws["sums"][rows] = np.arange(len(rows))
    return draws
