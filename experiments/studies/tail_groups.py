"""What DP-SGD and noisy histograms cost small groups, against the average, as ε and n vary."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import nn

from dpaudit import BatchedDpsgd, InputError, theory
from dpaudit.teaching import Query, ReleaseService
from experiments import estimates
from experiments.run import Row, Run
from experiments.studies.training_time import time_epochs
from experiments.user_table import Codes, Floats, categories

DELTA, SAMPLE_RATE = 1e-5, 0.05
# Without it, plain SGD is erratic at its best learning rate, and so a poor baseline.
MOMENTUM = 0.9
SHARES = (0.8, 0.15, 0.04, 0.01)
EVERYONE = "(everyone)"
_FEATURES, _HIDDEN, _TESTED = 8, 32, 40_000
_MOST_GROUPS, _FEWEST_TESTED = 6, 5
# No gradient comes near this norm, so nothing is clipped.
_NO_CLIPPING = 1e6


@dataclass(frozen=True)
class People:
    """Features, labels, and each person's place in `names`."""

    x: Floats
    y: Codes
    groups: Codes
    names: tuple[str, ...]

    def take(self, rows: Codes | slice) -> Self:
        return replace(self, x=self.x[rows], y=self.y[rows], groups=self.groups[rows])

    def shares(self) -> Floats:
        return np.asarray(np.bincount(self.groups, minlength=len(self.names)) / len(self.groups))


@dataclass(frozen=True)
class Effort:
    epsilons: tuple[float, ...]
    sizes: tuple[int, ...]
    models: int
    steps: int
    learning_rates: tuple[float, ...]
    histograms: int


FULL = Effort(
    epsilons=(0.25, 0.5, 1.0, 2.0, 4.0, 8.0),
    sizes=(2000, 8000, 32_000),
    models=10,
    steps=600,
    learning_rates=(0.004, 0.01, 0.025, 0.06, 0.15, 0.4, 1.0),
    histograms=4000,
)
QUICK = Effort((0.5, 8.0), (1000, 4000), 4, 150, (0.025, 0.15), 200)


def measure(run: Run) -> Iterator[Row]:
    """The column `part` is `training` or `histogram`. Training times go to timings.csv."""
    torch.set_num_threads(1)
    effort = QUICK if run.quick else FULL
    pool, tested = _people(run, 4 * effort.sizes[-1])
    if (most := len(pool.y) * 4 // 5) < effort.sizes[-1]:
        sizes = tuple(size * most // effort.sizes[-1] for size in effort.sizes)
        effort = replace(effort, sizes=sizes)
    run.parameters |= asdict(effort)
    run.parameters |= {
        "delta": DELTA,
        "sample_rate": SAMPLE_RATE,
        "momentum": MOMENTUM,
        "tested": len(tested.y),
    }
    for size in effort.sizes:
        with run.timed(f"training on {size:,} rows"):
            yield from training_costs(pool, tested, size, effort, run.rng("training", size))
        for epsilon in effort.epsilons:
            rng = run.rng("histogram", size, epsilon)
            yield from histogram_errors(pool, size, epsilon, effort.histograms, rng)
    time_epochs(run)


def simulate(count: int, rng: np.random.Generator) -> People:
    """Each group's label follows a linear rule that is half common to all, and half its own.

    The rules are equally hard, so the groups differ only in size.
    """
    common, *own = np.linalg.qr(rng.normal(size=(_FEATURES, _FEATURES)))[0][: len(SHARES) + 1]
    groups = rng.choice(len(SHARES), count, p=SHARES)
    x = rng.normal(size=(count, _FEATURES))
    y = (x * (common + np.array(own))[groups]).sum(axis=1) > 0
    features = np.column_stack([x, 3 * np.eye(len(SHARES))[groups]])
    return People(features, y.astype(np.intp), groups, tuple("ABCD"))


def _people(run: Run, count: int) -> tuple[People, People]:
    """Those from whom training sets are drawn, and those on whom models are tested."""
    rng, table = run.rng("people"), run.table
    if table is None:
        people, tested = simulate(count + _TESTED, rng), _TESTED
    else:
        column = categories(table.frame[table.group], _MOST_GROUPS)
        names = column.value_counts().index
        groups = pd.Categorical(column, names).codes.astype(np.intp)
        people = People(table.features(), table.classes(table.label), groups, tuple(names))
        people, tested = people.take(rng.permutation(len(groups))), len(groups) // 4
        if np.sum(np.bincount(people.groups[:tested]) >= _FEWEST_TESTED) < 2:
            raise InputError(
                f"{table.group!r} needs at least two groups of about {4 * _FEWEST_TESTED} rows."
            )
    return people.take(slice(tested, tested + count)), people.take(slice(tested))


def training_costs(
    pool: People, tested: People, size: int, effort: Effort, rng: np.random.Generator
) -> Iterator[Row]:
    """Each model's accuracy, against that of plain SGD on the same sample of `size` people."""
    members = np.array([rng.permutation(len(pool.y)) < size for _ in range(effort.models)])
    classes = int(max(pool.y.max(), tested.y.max())) + 1
    validation = pool.take(np.flatnonzero(~members[0])[:_TESTED])

    def build() -> nn.Module:
        hidden = nn.Linear(pool.x.shape[1], _HIDDEN)
        return nn.Sequential(hidden, nn.ReLU(), nn.Linear(_HIDDEN, classes))

    def tuned(noise_multiplier: float, clip_norm: float) -> BatchedDpsgd:
        """At the learning rate that is best for the average person, as is the custom."""
        recipes = (
            BatchedDpsgd(
                build,
                noise_multiplier,
                clip_norm,
                SAMPLE_RATE,
                effort.steps,
                rate,
                momentum=MOMENTUM,
            )
            for rate in effort.learning_rates
        )
        return max(recipes, key=lambda one: _right(one, pool, members[:1], validation).mean())

    torch.manual_seed(int(rng.integers(2**31)))
    plain = _right(tuned(0.0, _NO_CLIPPING), pool, members, tested)
    for epsilon in effort.epsilons:
        found = theory.calibrate_dpsgd(SAMPLE_RATE, effort.steps, epsilon=epsilon, delta=DELTA)
        recipe = tuned(found.noise_multiplier, 1.0)
        private = _right(recipe, pool, members, tested)
        for name, share, chosen in _groups(tested, pool.shares()):
            yield {
                "part": "training",
                "n": size,
                "epsilon": epsilon,
                "group": name,
                "share": share,
                "learning_rate": recipe.learning_rate,
                "accuracy_without_privacy": plain[:, chosen].mean(),
                "accuracy": private[:, chosen].mean(),
                **estimates.mean("accuracy_lost", (plain - private)[:, chosen].mean(axis=1)),
            }


def _right(
    recipe: BatchedDpsgd, pool: People, members: NDArray[np.bool_], tested: People
) -> Floats:
    """1 where a model is right of a person, for one model on each row of `members`."""
    x = torch.tensor(tested.x, dtype=torch.float32)
    guesses = [model(x).argmax(1) for model in recipe.train_many(pool.x, pool.y, members)]
    return np.asarray(torch.stack(guesses).numpy() == tested.y, dtype=np.float64)


def _groups(tested: People, shares: Floats) -> Iterator[tuple[str, float, Codes]]:
    """Everyone, and then each group that has enough people to test."""
    yield EVERYONE, 1.0, np.arange(len(tested.y))
    for code, name in enumerate(tested.names):
        if len(chosen := np.flatnonzero(tested.groups == code)) >= _FEWEST_TESTED:
            yield name, shares[code], chosen


def histogram_errors(
    pool: People, size: int, epsilon: float, releases: int, rng: np.random.Generator
) -> Iterator[Row]:
    """The error of each group's noisy count, as a share of it. `EVERYONE` averages over people."""
    shares = pool.shares()
    counts = np.maximum(np.rint(shares * size), 1).astype(np.intp)
    values = np.repeat(np.arange(len(counts)), counts)
    service = ReleaseService(values, np.arange(len(counts)), query_epsilon=epsilon, rng=rng)
    answers = service.answer([Query("histogram", np.arange(len(values)))] * releases)
    errors = np.abs(np.array(answers) - counts) / counts
    named = [(EVERYONE, 1.0, errors @ counts / len(values))]
    for name, share, own in (*named, *zip(pool.names, shares, errors.T, strict=True)):
        yield {
            "part": "histogram",
            "n": size,
            "epsilon": epsilon,
            "group": name,
            "share": share,
            **estimates.mean("relative_error", own),
        }
