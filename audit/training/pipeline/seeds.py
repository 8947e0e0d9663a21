"""Finds noise and coins that come again: within one run, or in every run."""

from collections import Counter

import numpy as np

from dpaudit.audit.core.evidence import PValue
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.findings import Findings
from dpaudit.audit.training.checks.randomness import SECRET_SEED
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.outside import accuse
from dpaudit.audit.training.pipeline.recording.recorder import digest

_FRESH = "Seed it once, from the system, and never set it back. In JAX, split a new key each time."


def accuse_repeated_noise(run: NoisyRun, sums: tuple[int, int], findings: Findings) -> None:
    recording, steps = run.base.recording, run.steps
    first, second = (int(steps.sums[steps.starts].searchsorted(one, "right")) for one in sums)
    which = f"Steps {first:,} and {second:,}" if first != second else "Two noisy values"
    site = recording.ending.sites[int(recording.draws["site"][recording.sums["last"][sums[1]]])]
    message = f"{which} share their noise, so that a sum or difference of noisy values has none."
    remedy = f"Draw each value's noise afresh from one generator. {_FRESH}"
    witness = {"summary": "The draws of one run.", "step": second, "earlier_step": first}
    accuse(findings, Cause.RANDOMNESS, message, remedy, site.seeded_at or site.line, **witness)


def accuse_repeated_coins(run: NoisyRun, findings: Findings) -> None:
    """Call it only where the claim needs amplification."""
    tosses = [toss for toss in run.steps.batches if toss and toss.chance < 1]
    marks = Counter(toss.mark for toss in tosses)
    for number in run.steps.coin_sites:
        marks.update(run.base.recording.ending.ranks.marks.get(number, ()) if tosses else ())
    if run.steps.coin_sites and (again := marks.total() - len(marks)):
        other = "another rank's, or an earlier one" if run.base.plan.ranks else "an earlier one"
        message = f"{again:,} of {marks.total():,} batches come from the same coins as {other}."
        toss = next((toss for toss in tosses if marks[toss.mark] > 1), tosses[0])
        site = run.base.recording.ending.sites[int(run.base.recording.draws["site"][toss.draw])]
        each = ", with another seed on each rank" * bool(run.base.plan.ranks)
        remedy = f"Draw each batch afresh from one generator{each}. {_FRESH}"
        line = site.seeded_at or site.line
        accuse(findings, Cause.RANDOMNESS, message, remedy, line, summary="The draws of one run.")


def accuse_coins_in_noise(run: NoisyRun, findings: Findings) -> None:
    """Likewise. The noise of the first weights then tells whether the first records were picked."""
    recording, tosses = run.base.recording, run.steps.batches if run.steps.coin_sites else ()
    coins = recording.draws[[toss.draw for toss in tosses if toss]]
    shared = coins[np.isin(coins["key"], recording.draws["key"][run.mixes.draws])]
    if (
        2 * len(shared) > len(coins)
        and (site := recording.ending.sites[int(shared["site"][0])]).keyed
    ):
        message = (
            "A step's batch and its noise come from one key, so the noise gives the batch away."
        )
        remedy = "Split the key, and draw the batch from one part and the noise from another."
        accuse(
            findings, Cause.RANDOMNESS, message, remedy, site.line, summary="The draws of one run."
        )


def weigh_fixed_seed(run: NoisyRun, findings: Findings, *, coins_count: bool) -> None:
    """The script is run as if in another interpreter, at another time."""
    recording, steps = run.base.recording, run.steps
    late = (
        steps.statistics.max(initial=-1) > steps.sums.min(initial=0)
        or len(steps.training_sites) > 4
    )
    length = len(steps) if run.is_short or late else 1
    other = run.base.varied(entropy=digest(run.base.plan.entropy), max_steps=run.max_steps(length))
    coins = [toss.draw for toss in steps.batches if toss and coins_count and steps.coin_sites]
    for what, draws in (("noise", run.mixes.draws), ("batches", np.array(coins, int))):
        again = draws[np.isin(recording.draws["key"][draws], other.recording.draws["key"])]
        if len(again):
            site = recording.ending.sites[int(recording.draws["site"][again[0]])]
            findings.accuse(
                findings.weigh(PValue(0.0), 0, "a second run"),
                Cause.RANDOMNESS,
                f"Every run draws the same {what}, so whoever has the code can draw them too."
                if what == "batches"
                else "Every run draws the same noise, so whoever has the code can take it out.",
                f"Seed the generators of noise and batches from the system. {SECRET_SEED}",
                {"summary": "The draws of two runs, each as in a fresh interpreter."},
                site.seeded_at or site.line,
                last=True,
            )
            return
