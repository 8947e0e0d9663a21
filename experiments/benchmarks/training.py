"""What the training audit costs beyond the script itself, and how often it accuses correct code."""

import argparse
import json
import os
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
EXAMPLES, ZOO = ROOT / "examples" / "training", ROOT / "tests" / "audit" / "training" / "zoo"
DIGITS, DELTA, DISTILBERT_MEGABYTES = "opacus_digits.py", 1e-5, 268
CORRECT = (
    ("with_opacus.py", "hooks"),
    ("by_hand.py", "adam"),
    ("with_opacus.py", "ghost"),
    ("by_hand.py", "no_optimizer"),
    ("with_opacus.py", "memory_manager"),
    ("functional.py", "rebound_weights"),
    ("with_opacus.py", "autocast"),
    ("assorted.py", "resumed"),
)


@dataclass(frozen=True)
class Cost:
    seconds: float
    processor_seconds: float
    megabytes: float
    output: str


def descendants(process: int) -> list[int]:
    found = [process]
    for parent in found:
        for task in Path(f"/proc/{parent}/task").glob("*/children"):
            found += map(int, task.read_text().split())
    return found


def megabytes_in_use(process: int) -> float:
    """Proportional set size, which counts once the pages that forks share. Linux only."""
    texts = (Path(f"/proc/{one}/smaps_rollup").read_text() for one in descendants(process))
    return sum(int(text.split("Pss:")[1].split()[0]) for text in texts if text) / 1024


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cost_of(arguments: Sequence[object], *, weigh_memory: bool) -> Cost:
    started, used, peak, over = time.perf_counter(), processor_seconds(), [0.0], threading.Event()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )

    def weigh() -> None:
        while weigh_memory and not over.wait(0.2):
            with suppress(OSError):
                peak.append(megabytes_in_use(process.pid))

    threading.Thread(target=weigh, daemon=True).start()
    output, _ = process.communicate()
    over.set()
    return Cost(time.perf_counter() - started, processor_seconds() - used, max(peak), output)


def audit_of(script: str, seed: int = 0, *, weigh_memory: bool = False) -> tuple[Cost, str]:
    command = ["-m", "dpaudit", "training", EXAMPLES / script, "--json", "--seed", seed]
    cost = cost_of(command, weigh_memory=weigh_memory)
    return cost, json.loads(cost.output)["verdict"] if cost.output else "failed"


def small_model(repeats: int) -> None:
    """The script and its audit take turns, so that a busy moment slows both alike."""
    pairs = [
        (cost_of([EXAMPLES / DIGITS], weigh_memory=False), *audit_of(DIGITS, seed))
        for seed in range(repeats)
    ]
    alone, audit, verdict = sorted(pairs, key=lambda p: p[1].seconds - p[0].seconds)[repeats // 2]
    print(
        f"small model: {verdict}; the audit adds {audit.seconds - alone.seconds:.1f} s "
        f"({audit.processor_seconds - alone.processor_seconds:.1f} s of CPU) to the script's "
        f"{alone.seconds:.1f} s, on {os.cpu_count()} cores, median of {repeats} "
        "(target: at most 15 s)"
    )


def false_alarms(seeds: int) -> None:
    """Each seed is a new run of a correct script, whose noise is just what its claim needs."""
    from dpaudit import Claim, audit_training, theory
    from experiments.benchmarks._forked_child import ForkedChild

    by_hand = Claim(theory.dpsgd(1.2, 0.1, 40).epsilon(DELTA), DELTA)
    verdicts: Counter[str] = Counter()
    with mock.patch("dpaudit.audit.training.process.start", ForkedChild):
        for seed, (script, variant) in zip(range(seeds), cycle(CORRECT), strict=False):
            os.environ["ZOO_SEED"] = str(seed)
            claim = by_hand if script == "by_hand.py" else None
            report = audit_training(
                ZOO / script, claim, arguments=[variant], delta=DELTA, seed=seed, secret_seed=True
            )
            verdicts[str(report.verdict)] += 1
    print(
        f"false alarms: {verdicts['violated']} in {seeds} audits of "
        f"{min(seeds, len(CORRECT))} correct scripts, and {verdicts['inconclusive']} inconclusive "
        "(target: at most 5%)"
    )


def distilbert() -> None:
    alone = cost_of([EXAMPLES / "distilbert.py"], weigh_memory=True)
    cost, verdict = audit_of("distilbert.py", weigh_memory=True)
    print(
        f"DistilBERT: {verdict} in {cost.seconds:.0f} s ({cost.processor_seconds:.0f} s of CPU), "
        f"the script alone {alone.seconds:.0f} s (target: at most 300 s)"
    )
    extra = (cost.megabytes - alone.megabytes) / DISTILBERT_MEGABYTES
    print(
        f"DistilBERT: peak {cost.megabytes:,.0f} MB, the script alone {alone.megabytes:,.0f} "
        f"MB, so {extra:.1f} more copies of the model (target: a few)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few seeds, and no DistilBERT")
    parser.add_argument("--seeds", type=int, default=40, help="audits of correct scripts")
    options = parser.parse_args()
    small_model(1 if options.quick else 3)
    if not options.quick:
        distilbert()
    false_alarms(min(options.seeds, 4) if options.quick else options.seeds)


if __name__ == "__main__":
    main()
