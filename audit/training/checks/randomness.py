"""Weighs noise that repeats or correlates: across steps, across tensors or across runs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from dpaudit.attacks.batches.sampler import Rows
from dpaudit.attacks.gradients.noise import SURE_SCORE, Echo
from dpaudit.attacks.gradients.step import Array, cosine, dot, norm, sign_score
from dpaudit.audit.core.evidence import PValue
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.findings import Findings, listing
from dpaudit.audit.training.probe.outcome import LostProbe, ProbedStep, StepDraws
from dpaudit.audit.training.watch.hooks import Line

_ECHO_SHARE, _SURE = 0.002, 1e-6
# Noise that is correlated on purpose takes earlier noise back, or at most smooths it.
_REPEATED = 0.8
_FRESH_NOISE = "Draw new noise for every coordinate at every step, and seed at most once."
_CERTAIN = 1e-9
"""Two runs that agree with no more than this chance are taken to agree always."""
SECRET_SEED = "If the seed will be kept secret, say so with --secret-seed (secret_seed=True)."
# With fewer coordinates, updates that take only a few values, as signs do, may agree by chance.
_MANY = 64
# Other weights change the rounding of one and the same noise, in bfloat16 by up to this share.
_ROUNDING = 0.1
_REMEDY = (
    "Draw noise and batches from a generator that the system seeds: call torch.seed() once the "
    f"data and the weights are set up, or give them a generator of their own. {SECRET_SEED}"
)


def is_dependent(probes: Iterable[ProbedStep]) -> bool:
    """Whether noise links the steps in a way that may be meant, so that this is not DP-SGD."""
    return any(_link(outcome) for outcome in probes)


def _link(outcome: ProbedStep) -> str | None:
    number, dependence = outcome.step + 1, outcome.probe.dependence
    if dependence is not None and dependence.lag is not None:
        steps = "step" if dependence.lag == 1 else "steps"
        return f"From step {number:,} on, a step's noise is back {dependence.lag} {steps} later"
    echo = _trusted_echo(outcome)
    if echo is not None and echo.p_value < _SURE and echo.correlation < _REPEATED:
        return f"The noise of step {number:,} is correlated with that of step {echo.step + 1:,}"
    return None


def weigh_dependence(findings: Findings, probes: Sequence[ProbedStep]) -> None:
    """Every bound on ε here takes the steps' noise to be independent."""
    if link := next(filter(None, map(_link, probes)), None):
        findings.untested.append("The size of the noise, clipping, and the ε that the steps spend.")
        findings.doubt_steps(
            f"{link}, which momentum or other work on the noisy gradient does not explain. That "
            "is meant in DP-FTRL, and a fault in DP-SGD. The audit could not work out ε for this "
            "noise. If the claim is DP-SGD's, add new noise alone at every step."
        )
    elif len(probes) > 1 and not any(outcome.probe.dependence for outcome in probes):
        if any(outcome.probe.effect for outcome in probes) and not findings.causes:
            findings.give_up(
                "Whether the steps' noise is independent, because the loop did not run several "
                "probing batches in a row."
            )
    elif longest := max((d.steps for o in probes if (d := o.probe.dependence)), default=0):
        findings.untested.append(f"Noise that comes back more than {longest - 1:,} steps later.")


def weigh_randomness(findings: Findings, probes: Sequence[ProbedStep]) -> None:
    dependent = is_dependent(probes)
    found = _same_noise_twice(probes) or (None if dependent else _shared_noise(findings, probes))
    p_value = 0.0
    if found is None:
        p_value, found = _echo(probes)
    ruling = findings.weigh(PValue(p_value, False), _ECHO_SHARE, "repeated noise")
    if ruling.refuted and found is not None:
        message, steps = found
        witness = {
            "summary": f"The noise of step {listing(list(map(str, steps)))}.",
            "step": steps[-1],
        } | ({"earlier_step": steps[0]} if len(steps) > 1 else {})
        line = next(probed.line for probed in probes if probed.number == steps[-1])
        findings.accuse(ruling, Cause.RANDOMNESS, message, _FRESH_NOISE, witness, line)


def _same_noise_twice(probes: Sequence[ProbedStep]) -> tuple[str, list[int]] | None:
    for first, second in combinations(probes, 2):
        stored = _alike(first.probe.stored_noise, second.probe.stored_noise, 1e-4)
        if stored or _alike(first.own_noise, second.own_noise, 1e-8):
            message = (
                f"Steps {first.number:,} and {second.number:,} add the very same noise, so the "
                "difference of their updates has none."
            )
            return message, [first.number, second.number]
    return None


def _alike(one: Array | None, other: Array | None, gap: float) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    varied = len(set(abs(one).round(12).tolist())) >= 5
    return varied and cosine(one, other) > 1 - gap


def _shared_noise(findings: Findings, probes: Sequence[ProbedStep]) -> tuple[str, list[int]] | None:
    found = [(probed, one) for probed in probes if (one := probed.probe.sharing)]
    if not found:
        return None
    probed, sharing = max(found, key=lambda one: one[1].proved)
    verb = "has" if len(sharing.names) > 1 else "repeats, with"
    what = (
        f"At step {probed.number:,}, the noise on {listing(list(sharing.names))} {verb} "
        f"correlation {sharing.correlation:.2f} where the claim needs 0."
    )
    if not sharing.proved:
        findings.doubts.append(f"{what} That seems to break the claim. {_FRESH_NOISE}")
        return None
    return f"{what} Subtracting one part of the update from another removes it.", [probed.number]


def _trusted_echo(outcome: ProbedStep) -> Echo | None:
    echo, probe = outcome.echo, outcome.probe
    plain = probe.white and probe.effect is not None and probe.effect.exact
    return echo if echo is not None and plain and abs(echo.correlation) > 0.15 else None


def _echo(probes: Sequence[ProbedStep]) -> tuple[float, tuple[str, list[int]] | None]:
    """Opacus accounts for independent noise. Elsewhere only noise that repeats is surely wrong."""
    echoes = [
        (echo.p_value, probed.number, echo)
        for probed in probes
        if (echo := _trusted_echo(probed)) is not None
        and (probed.setting is not None or echo.correlation >= _REPEATED)
    ]
    if not echoes:
        return 1.0, None
    p_value, number, echo = min(echoes, key=lambda one: one[:2])
    message = (
        f"The noise of step {number:,} has correlation {echo.correlation:.2f} with the update of "
        f"step {echo.step + 1:,}, where the claim needs 0."
    )
    return min(1.0, p_value * len(probes)), (message, [echo.step + 1, number])


def weigh_seeds(
    findings: Findings,
    probes: Sequence[ProbedStep],
    run_again: Callable[[ProbedStep], ProbedStep | LostProbe],
    rate: float | None,
    seed_lines: Mapping[int, Line | None],
) -> None:
    """`rate` is the sample rate, where the claim needs the batches to be secret."""
    doubts = []
    for first, draws in _leads(probes, rate):
        number, second = first.number, run_again(first)
        if isinstance(second, LostProbe):
            doubts.append(f"it failed at step {number:,}, because {second.reason}")
            break
        assert second.draws is not None
        noise = _same_noise(first, draws, second, second.draws) if _seeded_noise(first) else False
        chance = None
        if rate and draws.coin_seed != draws.system_seed:
            chance = _chance_of_batches(draws.batches, second.draws.batches, rate)
        batches = chance is not None and chance <= _CERTAIN
        if noise or batches:
            what = " and ".join(["the same noise"] * bool(noise) + ["the same batch"] * batches)
            harm = (
                "subtract the noise" if noise else "tell the batches, so sampling amplifies nothing"
            )
            message = (
                f"The script has a fixed seed: a fresh run of it drew {what} at step {number:,}. "
                f"Whoever has the code can {harm}."
            )
            witness = {"summary": f"Step {number:,} in two runs of the script.", "step": number}
            seed = draws.noise_seed if noise else draws.coin_seed
            line = None if seed is None else seed_lines.get(seed)
            accuse_of_fixed_seed(findings, message, witness, line or first.line)
            return
        if noise is None or chance is not None:
            doubts.append(f"step {number:,} was much the same in both, though not provably")
    if doubts:
        findings.doubts.append(
            "The noise or the batches may follow from a seed in the code. A second run of the "
            f"script did not settle that: {doubts[0]}. Draw them from torch's default generator, "
            f"and leave it unseeded. {SECRET_SEED}"
        )


def accuse_of_fixed_seed(
    findings: Findings, message: str, witness: Mapping[str, Any], line: Line | None
) -> None:
    ruling = findings.weigh(PValue(0.0), 0, "a fixed seed")
    findings.accuse(ruling, Cause.RANDOMNESS, message, _REMEDY, witness, line, last=True)


def _seeded_noise(probed: ProbedStep) -> bool:
    """Whether it has noise that is not known to differ in a fresh run."""
    draws, noised = probed.draws, probed.probe.noised or probed.probe.stored_noise is not None
    return bool(
        noised and draws and draws.own is not None and draws.noise_seed != draws.system_seed
    )


def _leads(probes: Sequence[ProbedStep], rate: float | None) -> list[tuple[ProbedStep, StepDraws]]:
    """The first step that can settle each question, and the first after a change of seed."""
    seen = [(probed, probed.draws) for probed in probes if probed.draws]
    noise = [one for one in seen if _seeded_noise(one[0])]
    coins = [one for one in seen if rate and one[1].coin_seed != one[1].system_seed]
    telling = [one for one in coins if rate and rate ** sum(map(len, one[1].batches)) <= _CERTAIN]
    chosen = dict([*noise[:1], *(telling[:1] or coins[-1:])])
    seeds = {(draws.noise_seed, draws.coin_seed) for draws in chosen.values()}
    later = [
        one for one in (*noise, *telling) if (one[1].noise_seed, one[1].coin_seed) not in seeds
    ]
    return [*chosen.items(), *later[:1]]


def _same_noise(
    first: ProbedStep, one: StepDraws, second: ProbedStep, other: StepDraws
) -> bool | None:
    """None where the two have much in common, but not plainly all."""
    if first.probe.stored_noise is not None:
        return _alike(first.probe.stored_noise, second.probe.stored_noise, 1e-4)
    if one.own is None or other.own is None or one.own.shape != other.own.shape:
        return None
    if not (draw := one.own - one.seeded[0]).any():
        return False
    # Either the runs also start from the same weights, or their gradients must cancel.
    gaps = one.own - other.own, draw - (other.own - other.seeded[0])
    gap = min(map(norm, gaps)) / norm(draw)
    exact = first.probe.effect is not None and first.probe.effect.exact
    if gap <= min(_ROUNDING, _CERTAIN ** (1 / _dimensions(draw))):
        return True if exact or np.count_nonzero(draw) >= _MANY else None
    apart = other.own - other.seeded[1]
    related = sign_score(draw, apart) > SURE_SCORE and cosine(draw, apart) > 0.2
    return None if related or gap < _ROUNDING**3 else False


def _chance_of_batches(first: Sequence[Rows], second: Sequence[Rows], rate: float) -> float | None:
    """That fresh samples would have agreed as long as these did. None if they differ."""
    rows = 0
    for one, other in zip(first[::-1], second[::-1], strict=False):
        if not np.array_equal(one, other):
            return rate**rows if rate**rows <= _CERTAIN else None
        rows += len(one)
    return rate**rows


def _dimensions(draw: Array) -> float:
    """How many coordinates of one size it is worth. For a Gaussian, a third of those it has."""
    squares = np.square(draw / norm(draw))
    return max(1.0, math.floor(1 / dot(squares, squares)))
