"""Prints how often each program gets each verdict: `python -m experiments.zoo [WORD…]`."""

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path

from dpaudit.audit.runtime.workers.worker import ONE_THREAD
from experiments.zoo import Case
from experiments.zoo.table import HEADER, Outcome, Row, summary

_ROOT = Path(__file__).parents[2]


@cache
def _cases(module: str) -> list[Case]:
    cases: list[Case] = list(importlib.import_module(module).CASES)
    # Results are kept by name, so one would stand for the other.
    if twice := [name for name, count in Counter(one.name for one in cases).items() if count > 1]:
        raise ValueError(f"{module} has several programs named {twice[0]}.")
    return cases


def _modules() -> Iterator[str]:
    for file in sorted(_ROOT.glob("tests/audit/*/*cases.py")):
        if not file.name.startswith("test_"):
            yield ".".join(file.relative_to(_ROOT).with_suffix("").parts)


def _rows(module: str, words: list[str]) -> dict[int, Row]:
    """Those that hold one of the words, by their place."""
    audit = module.split(".")[2]
    return {
        place: Row(audit, one.name, one.broken, one.may_stay_open, ())
        for place, one in enumerate(_cases(module))
        if any(word in f"{audit} {one.name}" for word in words or [""])
    }


def _outcome(module: str, place: int, seed: int) -> Outcome:
    case = _cases(module)[place]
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


def _measured(
    module: str, rows: dict[int, Row], options: argparse.Namespace, saved: Path
) -> Iterator[Row]:
    """In new processes, so that no list of programs meets the libraries of another."""
    lines = map(json.loads, saved.read_text().splitlines())
    done = {(name, seed): Outcome(*rest) for own, name, seed, *rest in lines if own == module}
    seeds, context = range(1, options.seeds + 1), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.workers, context, _keep_standard_output_clear) as pool:
        # Seed by seed, so that a run that is stopped has tried every program.
        futures = {
            (row.name, seed): pool.submit(_outcome, module, place, seed)
            for seed in seeds
            for place, row in rows.items()
            if (row.name, seed) not in done
        }
        for key, future in futures.items():
            done[key] = future.result()
            with saved.open("a") as stream:
                print(json.dumps([module, *key, *astuple(done[key])]), file=stream)
    for row in rows.values():
        yield replace(row, outcomes=[done[row.name, seed] for seed in seeds])


def main() -> int:
    """Exits 1 if a correct program is accused, or a broken one is caught too rarely."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="Only rows that hold one of them.")
    parser.add_argument("--seeds", type=int, default=10, help="How many, counted from 1.")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="Keep results, and go on from it."
    )
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as cache_folder:
        os.environ.update(ONE_THREAD, DPAUDIT_CACHE=cache_folder)
        (saved := options.save or Path(cache_folder, "results")).touch()
        print(HEADER)
        for module in _modules():
            for row in _measured(module, _rows(module, options.words), options, saved):
                print(row, flush=True)
                rows.append(row)
    print(f"\n{summary(rows)}")
    return int(not all(row.meets_target for row in rows))
