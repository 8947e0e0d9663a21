"""Weighs a second run of the script, for noise or batches that are the same in every run."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dpaudit.attacks.batches.sampler import Rows
from dpaudit.attacks.gradients.noise import SURE_SCORE
from dpaudit.attacks.gradients.step import Array, cosine, dot, norm, sign_score
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.observe.log import Step
from dpaudit.audit.training.probe.orders import Failure, Outcome
from dpaudit.audit.training.verdict.charges import Charge, Docket
from dpaudit.audit.training.verdict.randomness import alike

CERTAIN = 1e-9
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


@dataclass(frozen=True)
class Rerun:
    """One step of the real run, and the same step in a fresh interpreter."""

    first: Outcome
    second: Outcome | Failure
    rate: float | None
    """The sample rate, where the batches may be seeded."""

    @property
    def same_noise(self) -> bool | None:
        """None where the two have much in common, but not plainly all."""
        first, second = self.first, self.second
        if isinstance(second, Failure):
            return None
        if first.probe.stored_noise is not None:
            return alike(first.probe.stored_noise, second.probe.stored_noise, 1e-4)
        one, other = first.randomness, second.randomness
        if one is None or other is None or one.own.shape != other.own.shape:
            return None
        if not first.probe.noised or not (draw := one.own - one.seeded[0]).any():
            return False
        # Either the runs also start from the same weights, or their gradients must cancel.
        gaps = one.own - other.own, draw - (other.own - other.seeded[0])
        gap = min(map(norm, gaps)) / norm(draw)
        exact = first.probe.effect is not None and first.probe.effect.exact
        if gap <= min(_ROUNDING, CERTAIN ** (1 / _dimensions(draw))):
            return True if exact or np.count_nonzero(draw) >= _MANY else None
        apart = other.own - other.seeded[1]
        related = sign_score(draw, apart) > SURE_SCORE and cosine(draw, apart) > 0.2
        return None if related or gap < _ROUNDING**3 else False

    @property
    def chance_of_batches(self) -> float | None:
        """That fresh samples would have agreed as long as these did. None if they differ."""
        if self.rate is None or isinstance(self.second, Failure):
            return None
        rows = 0
        for one, other in zip(self.first.batches[::-1], self.second.batches[::-1], strict=False):
            if not np.array_equal(one, other):
                return self.rate**rows if self.rate**rows <= CERTAIN else None
            rows += len(one)
        return self.rate**rows


def first_batches(steps: Iterable[Step], pending: Sequence[Rows]) -> tuple[Rows, ...]:
    """The first batch with records of each step, and of the one that is about to be taken."""
    found = (next(filter(len, own), None) for own in [*(s.batches for s in steps), pending])
    return tuple(batch for batch in found if batch is not None)


def weigh_seeds(docket: Docket, reruns: Sequence[Rerun], *, amplified: bool) -> None:
    """`amplified` says whether the claim needs the batches to be secret."""
    if Cause.RANDOMNESS in docket.causes:
        return
    doubts = []
    for rerun in reruns:
        number = rerun.first.step + 1
        chance = rerun.chance_of_batches if amplified else None
        noise = rerun.same_noise if rerun.first.noise_may_be_seeded else False
        batches = chance is not None and chance <= CERTAIN
        if noise or batches:
            _accuse(docket, number, noise=bool(noise), batches=batches)
            return
        if isinstance(rerun.second, Failure):
            if noise is None or (amplified and rerun.rate is not None):
                doubts.append(f"it failed at step {number:,}, because {rerun.second.reason}")
        elif noise is None or chance is not None:
            doubts.append(f"step {number:,} was much the same in both, though not provably")
    if doubts:
        docket.cannot_clear(
            "The noise or the batches may follow from a seed in the code. A second run of the "
            f"script did not settle that: {doubts[0]}. Draw them from torch's default generator, "
            f"and leave it unseeded. {SECRET_SEED}"
        )


def accuse_of_fixed_seed(docket: Docket, message: str, summary: str, step: int) -> None:
    ruling = docket.weigh_bound(True, 0, "a fixed seed")
    witness = {"summary": summary, "step": step}
    docket.charge(ruling, Charge(Cause.RANDOMNESS, message, _REMEDY, witness, last=True))


def _accuse(docket: Docket, number: int, *, noise: bool, batches: bool) -> None:
    what = " and ".join(["the same noise"] * noise + ["the same batch"] * batches)
    harm = "subtract the noise" if noise else "tell the batches, so sampling amplifies nothing"
    message = (
        f"The script has a fixed seed: a fresh run of it drew {what} at step {number:,}. Whoever "
        f"has the code can {harm}."
    )
    accuse_of_fixed_seed(docket, message, f"Step {number:,} in two runs of the script.", number)


def _dimensions(draw: Array) -> float:
    """How many coordinates of one size it is worth. For a Gaussian, a third of those it has."""
    squares = np.square(draw / norm(draw))
    return max(1.0, math.floor(1 / dot(squares, squares)))
