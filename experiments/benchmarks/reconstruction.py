"""Accuracy, time and memory of reconstruction, and the noise that averaging leaves.

Run as `python -m experiments.benchmarks.reconstruction [--quick] [--data FILE --secret C]`.
"""

import argparse
import time
import timeit
import tracemalloc
from collections.abc import Callable

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from dpaudit import Claim, audit_averaging, audit_reconstruction
from dpaudit.attacks.queries.averaging import Floats, Rows
from dpaudit.attacks.queries.reconstruction.designs import Hadamard
from dpaudit.audit.data.tables import read_table
from dpaudit.reconstruction import Release, accuracy, reconstruct


def overspending(values: Floats) -> Callable[[Rows], float]:
    return lambda rows: float(values[rows].sum() + np.random.laplace())


def whole_audit(table: pd.DataFrame, secret: str, target: str) -> None:
    started = time.perf_counter()
    report = audit_reconstruction(overspending, table, Claim(epsilon=1), secret=secret, seed=0)
    print(
        f"audit of {len(table):,} rows: {report.details['accuracy']:.2%} right against a baseline "
        f"of {report.details['baseline']:.1%}, in {time.perf_counter() - started:.1f} s ({target})"
    )


def engine(rows: int) -> tuple[timeit.Timer, int, int]:
    """A timer of all three stages, the entries of the queries, and the peak bytes of arrays."""
    rng = np.random.default_rng(0)
    truth, members = rng.integers(2, size=rows), Hadamard(rows, 4, 10**9, 128, 0, 0).members()
    answers = members @ truth + rng.laplace(size=members.shape[0])
    release, prior = Release.of_sums(members, [0, 1], answers, np.sqrt(2)), np.full((rows, 2), 0.5)
    tracemalloc.start()
    right = accuracy(reconstruct(release, prior), truth).mean()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"engine on {rows:,} rows: {members.nnz:,} entries, {right:.2%} right, "
        f"{peak / 1e6:.0f} MB of arrays"
    )
    timer = timeit.Timer(lambda: reconstruct(release, prior), timer=time.process_time)
    return timer, members.nnz, peak


def growth(small: int, large: int) -> None:
    """The sizes take five turns of equal length, so that a busy moment slows both alike."""
    (quick, few, little), (slow, many, much) = engine(small), engine(large)
    calls = large // small
    with threadpool_limits(1):  # Idle threads spin, which would add a fixed time to both sizes.
        turns = np.array([(quick.timeit(calls) / calls, slow.timeit(1)) for _ in range(5)])
    (short, long), ratio = np.median(turns, axis=0), np.median(turns[:, 1] / turns[:, 0])
    print(
        f"growth: time {ratio:.1f}x ({short:.2f} s to {long:.2f} s) and memory "
        f"{much / little:.1f}x (target: no more than the queries' {many / few:.1f}x)"
    )


def averaging() -> None:
    report = audit_averaging(overspending, [0, 1] * 50, Claim(epsilon=1), runs=20_000, seed=0)
    error = report.details["error"]
    left = {
        name: error[name][error["answers"].index(50)] / np.sqrt(2) for name in ("mean", "median")
    }
    print(
        f"noise left by 50 answers: mean {left['mean']:.1%} (target 14.1%), "
        f"median {left['median']:.1%} (target about 11%)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--data", help="A table. The default is simulated, with 24%% ones.")
    parser.add_argument("--secret", default="income")
    options = parser.parse_args()
    if options.data:
        table = read_table(options.data).frame
    else:
        table = pd.DataFrame({options.secret: np.random.default_rng(0).random(10_000) < 0.24})
    small, large = (125, 500) if options.quick else (1000, 10_000)
    whole_audit(table[:small], options.secret, "target at 1,000 rows: 99% in 60 s")
    if not options.quick:
        whole_audit(table[:large], options.secret, "no target")
    growth(small, large)
    averaging()


if __name__ == "__main__":
    main()
