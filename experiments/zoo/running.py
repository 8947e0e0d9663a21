"""Prints how often each program gets each verdict: `python -m experiments.zoo [WORD…]`."""

import argparse
import importlib
import multiprocessing
import os
import resource
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

from dpaudit.audit.execution.worker import ONE_THREAD
from experiments.zoo import Case
from experiments.zoo.table import HEADER, Outcome, Row, summary

_ROOT = Path(__file__).parents[2]


@cache
def _cases(module: str) -> list[Case]:
    return list(importlib.import_module(module).CASES)


def _modules() -> Iterator[str]:
    for file in sorted(_ROOT.glob("tests/audit/*/*cases.py")):
        if not file.name.startswith("test_"):
            yield ".".join(file.relative_to(_ROOT).with_suffix("").parts)


def _names(module: str) -> list[str]:
    return [case.name for case in _cases(module)]


def _row(module: str, place: int, seeds: range) -> Row:
    case = _cases(module)[place]
    outcomes = [_outcome(case, seed) for seed in seeds]
    return Row(module.split(".")[2], case.name, case.broken, case.waits_for_tracing, outcomes)


def _outcome(case: Case, seed: int) -> Outcome:
    started = _processor_seconds()
    try:
        report = case.audit(seed)
    except Exception:
        traceback.print_exc()
        return Outcome("failed", 0, _processor_seconds() - started)
    return Outcome(str(report.verdict), report.runs, _processor_seconds() - started)


def _processor_seconds() -> float:
    """Of this process and its finished children, so that a busy machine changes little."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _keep_standard_output_clear() -> None:
    os.dup2(2, 1)


def _rows(module: str, words: list[str], seeds: range, workers: int) -> Iterator[Row]:
    """In new processes, so that no list of programs meets the libraries of another."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _keep_standard_output_clear) as pool:
        names = pool.submit(_names, module).result()
        chosen = [
            place
            for place, name in enumerate(names)
            if not words or any(word in f"{module.split('.')[2]} {name}" for word in words)
        ]
        for future in [pool.submit(_row, module, place, seeds) for place in chosen]:
            yield future.result()


def main() -> int:
    """Exits 1 if a correct program is accused, or a broken one is caught too rarely."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="Only rows that hold one of them.")
    parser.add_argument("--seeds", type=int, default=10, help="How many, counted from 1.")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as cache_folder:
        os.environ.update(ONE_THREAD, DPAUDIT_CACHE=cache_folder)
        print(HEADER)
        for module in _modules():
            for row in _rows(module, options.words, range(1, options.seeds + 1), options.workers):
                print(row, flush=True)
                rows.append(row)
    print(f"\n{summary(rows)}")
    return int(not all(row.meets_target for row in rows))
