"""Two workers against one, ten million scores, and the bound on ε beside JAX Privacy's.

Run `python -m experiments.benchmarks.scale`. Times are wall-clock seconds.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import Process
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

import dpaudit

# JAX Privacy 2.0.0's Clopper-Pearson bounds at δ = 1e-5 and 95%, for 10³ to 10⁶ scores a side.
JAX_PRIVACY = {1: (1.09, 1.97, 2.67, 3.14), 2: (2.95, 4.10, 5.10, 6.10)}


def slow_count(values: NDArray[np.float64]) -> float:
    """A correct count that keeps a core busy for some milliseconds."""
    sum(number * number for number in range(200_000))
    return len(values) + float(np.random.laplace())


def timed_audit(runs: int, workers: int) -> tuple[float, dpaudit.Report]:
    """Starting the workers is part of the time."""
    audit, claim = dpaudit.audit_mechanism, dpaudit.Claim(epsilon=1)
    started = time.perf_counter()
    report = audit(slow_count, np.arange(50.0), claim, runs=runs, seed=0, workers=workers)
    return time.perf_counter() - started, report


def bare_calls(calls: int) -> None:
    for _ in range(calls):
        slow_count(np.zeros(1))


def timed_bare_processes(calls: int, count: int) -> float:
    """The same work with no audit, which shows what the machine's second core can give."""
    processes = [Process(target=bare_calls, args=(calls // count,)) for _ in range(count)]
    started = time.perf_counter()
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return time.perf_counter() - started


def two_workers_against_one(runs: int, turns: int) -> None:
    """Several turns, since the speed of a shared machine drifts."""
    ratios = []
    for _ in range(turns):
        (one, alone), (two, together) = (timed_audit(runs, workers) for workers in (1, 2))
        bare = timed_bare_processes(runs // 6, 1) / timed_bare_processes(runs // 6, 2)
        ratios.append(one / two)
        print(
            f"{one:.1f} s on one worker and {two:.1f} s on two, {one / two:.2f}× (bare processes: "
            f"{bare:.2f}×); same bound: {alone.epsilon_lower == together.epsilon_lower}",
            flush=True,
        )
    print(f"Two workers against one: a median of {np.median(ratios):.2f}× (target: 1.7×)")


def many_scores(count: int) -> None:
    """The whole command, from a CSV file with every digit of each score."""
    rng = np.random.default_rng(0)
    member = rng.integers(0, 2, count)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "scores.csv")
        pyarrow.csv.write_csv(pa.table({"score": rng.normal(member), "member": member}), file)
        for design in ("independent", "one-run", "observational"):
            command = ["-m", "dpaudit", "scores", str(file), "--design", design, "--gdp", "1"]
            started = time.perf_counter()
            process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            print(
                f"{count:,} scores, {design}: {time.perf_counter() - started:.1f} s (target: 15), "
                f"{usage.ru_maxrss / 1e6:.2f} GB (target: 2), "
                f"exit {os.waitstatus_to_exitcode(status)}",
                flush=True,
            )


def bounds_on_gaussian_scores(sizes: int) -> None:
    """The median over 21 seeds."""
    for mu, peers in JAX_PRIVACY.items():
        for power, peer in enumerate(peers[:sizes], start=3):
            member = np.repeat([1, 0], 10**power)
            samples = (np.random.default_rng(seed).normal(mu * member) for seed in range(21))
            reports = (
                dpaudit.audit_scores(s, member, design="independent", delta=1e-5) for s in samples
            )
            bound = np.median([report.epsilon_lower or 0.0 for report in reports])
            print(
                f"μ = {mu}, {10**power:,} a side: ε ≥ {bound:.2f} (JAX Privacy: {peer:.2f})",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Smaller sizes.")
    quick = parser.parse_args().quick
    many_scores(10**6 if quick else 10**7)
    two_workers_against_one(*((500, 1) if quick else (3000, 3)))
    bounds_on_gaussian_scores(2 if quick else 4)


if __name__ == "__main__":
    main()
