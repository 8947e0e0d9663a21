"""Attacks under the claimed curve, the ε that they show of each bug, and the gain in accuracy."""

import textwrap
from collections.abc import Iterator
from itertools import product

import pandas as pd
from matplotlib.figure import Figure

from experiments.figures import style

_SHOWN_BUGS = {"none": "correct", "half the noise": "half the noise"}
_ATTACKS = {
    "step-level": "step-level (composed)",
    "one-run": "one-run",
    "final-model": "final-model",
}
_HIGHEST_EPSILON = 60
# The μ whose ε at δ = 1e-5 is 7.21, which a published audit showed of a claim of 10.
_PUBLISHED_MU = 1.53


def draw(results: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    yield "audit-vs-theory", _curves(results[results.part == "roc"])
    yield "planted-bugs", _bugs(results[results.part == "audit"])
    yield "final-model", _final_model(results)
    yield "calibration", _calibration(results[results.part == "calibration"])


def _curves(rocs: pd.DataFrame) -> Figure:
    epsilons = rocs.epsilon.unique()
    figure, panels = style.panels(len(_SHOWN_BUGS), len(epsilons), 5.2, sharex=True, sharey=True)
    for axes, (bug, epsilon) in zip(panels, product(_SHOWN_BUGS, epsilons), strict=True):
        case = rocs[(rocs.bug == bug) & (rocs.epsilon == epsilon)]
        curve = case.drop_duplicates("fpr")
        axes.fill_between(curve.fpr, curve.allowed_tpr, 1, color="#eeeeee", zorder=0)
        for number, (attack, label) in enumerate(_ATTACKS.items()):
            rows = case[(case.attack == attack) & (case.tpr > 0)]
            axes.plot(rows.fpr, rows.tpr, label=label, markersize=3, **style.look(number))
        axes.plot(curve.fpr, curve.allowed_tpr, label="claimed curve", **style.BOUND)
        axes.plot(curve.fpr, curve.fpr, label="guessing", **style.REFERENCE)
        style.log_x(axes, [0.001, 0.01, 0.1, 1])
        style.log_y(axes)
        axes.set(title=f"ε = {epsilon:g}, {_SHOWN_BUGS[bug]}", ylim=(0.001, 1.1))
        axes.set(xlabel="false positive rate", ylabel="true positive rate")
        axes.label_outer()
    style.legend(figure, 5)
    return figure


def _bugs(audits: pd.DataFrame) -> Figure:
    bugs = audits.bug.unique()
    figure, panels = style.panels(1, len(bugs), 3.4, sharey=True)
    shown = audits.epsilon_lower.fillna(audits.epsilon_composed).clip(upper=_HIGHEST_EPSILON)
    audits, epsilons = audits.assign(shown=shown), audits.epsilon.unique()
    for axes, bug in zip(panels, bugs, strict=True):
        for number, (attack, label) in enumerate(_ATTACKS.items()):
            rows, look = audits[(audits.bug == bug) & (audits.attack == attack)], style.look(number)
            axes.plot(rows.epsilon, rows.shown, label=label, mfc="white", markersize=6, **look)
            caught = rows[rows.verdict == "violated"]
            axes.plot(caught.epsilon, caught.shown, linestyle="", markersize=6, **look)
        axes.plot(epsilons, epsilons, label="claimed ε", zorder=3, **style.BOUND)
        style.log_x(axes, epsilons)
        axes.set(title="correct" if bug == "none" else textwrap.fill(bug, 15), xlabel="claimed ε")
    panels[0].plot([], [], "o", color="black", label="filled: violated")
    panels[0].set_yscale("symlog", linthresh=1, linscale=0.5)
    ticks = {tick: f"{tick}" for tick in (0, 1, 2, 4, 8, 16)}
    ticks[_HIGHEST_EPSILON] = f"≥ {_HIGHEST_EPSILON}"
    panels[0].set_yticks(list(ticks), list(ticks.values()))
    panels[0].set_yticks([], minor=True)
    panels[0].set(ylabel="ε shown", ylim=(-0.1, 1.3 * _HIGHEST_EPSILON))
    style.legend(figure, 5)
    return figure


def _final_model(results: pd.DataFrame) -> Figure:
    figure, (half, mnist) = style.panels(1, 2, 3.4)
    rows = results[results.part == "half-noise"]
    half.plot(rows.epsilon, rows.epsilon, label="claim", **style.BOUND)
    half.plot(rows.epsilon, rows.epsilon_lower, label="lower bound", linestyle="", **style.look(0))
    style.log_x(half, rows.epsilon)
    names = [f"{one.epsilon:g}\n{one.runs:,.0f}\n{one.sample_rate:g}" for one in rows.itertuples()]
    half.set_xticks(rows.epsilon, names)
    half.set(title="Half the noise, at 99.9%", xlabel="claimed ε, runs and sample rate")
    half.set(ylabel="ε", ylim=(0, None))
    if len(rows := results[results.part == "mnist"]):
        mnist.axhline(rows.mu.iloc[0], **style.BOUND)
        mnist.axhline(_PUBLISHED_MU, label="published, for a CNN", **style.REFERENCE)
        mnist.plot(rows.runs, rows.mu_lower, **style.look(0))
        style.log_x(mnist, rows.runs)
    mnist.set(title="Correct full batches on MNIST, at 95%", xlabel="runs", ylabel="μ")
    mnist.set_ylim(0, 2.2)
    style.legend(figure, 3)
    return figure


def _calibration(calibrations: pd.DataFrame) -> Figure:
    figure, (noise, accuracy) = style.panels(1, 2, 3.4)
    for number, (route, rows) in enumerate(calibrations.groupby("calibrated_to")):
        label = "calibrated to ε" if route == "epsilon" else "calibrated to the same risk"
        noise.plot(rows.epsilon, rows.noise_multiplier, **style.look(number))
        style.estimate(accuracy, rows, "epsilon", "accuracy", label=label, **style.look(number))
    noise.set(ylabel="noise multiplier", ylim=(0, None))
    accuracy.set_ylabel("test accuracy, with 95% interval")
    goals = calibrations.drop_duplicates("epsilon")
    names = [f"{goal.epsilon:g}\n{goal.promised_tpr:.2%}" for goal in goals.itertuples()]
    for axes in (noise, accuracy):
        style.log_x(axes, goals.epsilon)
        axes.set_xticks(goals.epsilon, names)
        axes.set_xlabel("ε, and the TPR that it promises at 1% FPR")
    style.legend(figure, 2)
    return figure
