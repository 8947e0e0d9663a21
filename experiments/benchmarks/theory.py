"""Curves and calibration beside riskcal, in one process, and the cost of extreme parameters.

Run `python -m experiments.benchmarks.theory`. riskcal's calibration to a TPR takes many minutes,
so it is stopped once it has taken 300 times as long as ours, and `--quick` leaves it out. Times are
CPU seconds.
"""

import argparse
import signal
import time
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from riskcal import analysis
from riskcal.calibration import dpsgd as peer

from dpaudit import theory

SIGMA, RATE, STEPS = 0.5, 0.002, 10_000
DELTA = 1e-12
PATIENCE = 300

EXTREMES: dict[str, Callable[[], theory.Curve]] = {
    "ε = 1000": partial(theory.approximate_dp, 1000, DELTA),
    "σ = 0.01, q = 0.01, 10⁶ steps": partial(theory.dpsgd, 0.01, 0.01, 10**6),
    "σ = 0.01, q = 1, 10⁶ steps": partial(theory.dpsgd, 0.01, 1, 10**6),
    "σ = 0.6, q = 1e-5, 10⁶ steps": partial(theory.dpsgd, 0.6, 1e-5, 10**6),
    "10⁶ Laplace answers of ε = 0.01": partial(theory.compose, [(theory.laplace(0.01), 10**6)]),
}


def timed(task: Callable[[], float], repeats: int) -> tuple[float, float]:
    """The task's answer, and the median of its times."""
    seconds = []
    for _ in range(repeats):
        started = time.process_time()
        answer = float(task())
        seconds.append(time.process_time() - started)
    return answer, sorted(seconds)[repeats // 2]


def compare(
    name: str, ours: Callable[[], float], theirs: Callable[[], float], repeats: int, target: str
) -> None:
    """Print both answers and times. Only riskcal's repeats vary, since its tasks are slow."""
    (answer, seconds), (peer_answer, peer_seconds) = timed(ours, 5), timed(theirs, repeats)
    print(
        f"{name}: {peer_seconds / seconds:,.0f}× (target: {target}). dpaudit {answer:.5g} in "
        f"{seconds:.3f} s, riskcal {peer_answer:.5g} in {peer_seconds:.2f} s",
        flush=True,
    )


def beside_riskcal(quick: bool) -> None:
    """The tasks, after a first call to each library has paid for its imports."""
    theory.dpsgd(5, RATE, 10)
    peer.get_beta_for_dpsgd(5, RATE, 10, 0.01)
    compare(
        "DP-SGD curve, TPR at FPR 0.01",
        lambda: theory.dpsgd(SIGMA, RATE, STEPS).tpr(0.01),
        lambda: 1 - peer.get_beta_for_dpsgd(SIGMA, RATE, STEPS, 0.01),
        3,
        "15×",
    )
    compare(
        "Advantage from zCDP",
        lambda: theory.zcdp(0.5).advantage(),
        lambda: analysis.get_advantage_from_zcdp(0.5),
        1,
        "none",
    )
    compare(
        "Calibration to advantage 0.1",
        lambda: theory.calibrate_dpsgd(RATE, STEPS, advantage=0.1).noise_multiplier,
        lambda: peer.find_noise_multiplier_for_advantage(0.1, RATE, STEPS),
        1,
        "100×",
    )
    if not quick:
        calibration_to_a_tpr()


def calibration_to_a_tpr() -> None:
    """The same comparison, with a limit on how long riskcal may take."""

    def stop(*_: object) -> None:
        raise KeyboardInterrupt  # No library catches this one.

    name = "Calibration to TPR 0.05 at FPR 0.01"
    ours = partial(theory.calibrate_dpsgd, RATE, STEPS, fpr=0.01, tpr=0.05)
    answer, seconds = timed(lambda: ours().noise_multiplier, 5)
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, PATIENCE * seconds)
    started, outcome = time.process_time(), "unfinished"
    with suppress(KeyboardInterrupt):
        outcome = f"{peer.find_noise_multiplier_for_err_rates(0.01, 0.95, RATE, STEPS):.5g}"
    signal.setitimer(signal.ITIMER_PROF, 0)
    peer_seconds = time.process_time() - started
    print(
        f"{name}: at least {peer_seconds / seconds:,.0f}× (target: 100×). dpaudit {answer:.5g} in "
        f"{seconds:.3f} s, riskcal {outcome} after {peer_seconds:.2f} s",
        flush=True,
    )


def extreme(name: str, make: Callable[[], theory.Curve]) -> None:
    """Print ε at a tiny δ, with the time and the memory that it took."""
    tracemalloc.start()
    epsilon, seconds = timed(lambda: make().epsilon(DELTA), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{name}: ε = {epsilon:.6g} at δ = {DELTA:g}, in {seconds:.2f} s and {peak / 1e6:,.0f} MB "
        "of arrays (target: finite, under 2,000 MB)"
    )


def main() -> None:
    """Print each figure beside its target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    beside_riskcal(parser.parse_args().quick)
    for name, make in EXTREMES.items():
        extreme(name, make)


if __name__ == "__main__":
    main()
