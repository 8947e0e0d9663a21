"""What the training audit costs beyond the script itself, and how often it accuses correct code."""

import argparse
import json
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples" / "training"
DISTILBERT_MEGABYTES = 268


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
        while weigh_memory and not over.wait(1):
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


def small_model(seeds: int) -> None:
    alone = cost_of([EXAMPLES / "opacus_digits.py"], weigh_memory=False)
    audits = [audit_of("opacus_digits.py", seed) for seed in range(seeds)]
    median = sorted((cost for cost, _ in audits), key=lambda cost: cost.seconds)[seeds // 2]
    print(
        f"small model: the audit adds {median.seconds - alone.seconds:.1f} s "
        f"({median.processor_seconds - alone.processor_seconds:.1f} s of CPU) to the script's "
        f"{alone.seconds:.1f} s, on {os.cpu_count()} cores (target: at most 15 s)"
    )
    cleared = sum(verdict == "not_refuted" for _, verdict in audits)
    print(f"correct script: not refuted on {cleared} of {seeds} seeds (target: at least 95%)")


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
    parser.add_argument("--quick", action="store_true", help="one seed, and no DistilBERT")
    parser.add_argument("--seeds", type=int, default=5, help="audits of the small script")
    options = parser.parse_args()
    small_model(1 if options.quick else options.seeds)
    if not options.quick:
        distilbert()


if __name__ == "__main__":
    main()
