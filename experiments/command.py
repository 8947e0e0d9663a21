"""The command line of the studies. Bad input exits with 2."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from dpaudit import AuditError, InputError
from experiments.catalogue import STUDIES, Study

_TABLE_FLAGS = ("column", "label", "group", "secret", "bounds")


def main(arguments: Sequence[str]) -> int:
    """Run one study and return the exit code."""
    options = _parser().parse_args(arguments)
    study = STUDIES[options.name]
    folder = options.out or Path("build", "experiments", study.name)
    try:
        _check(study, options)
        # These load pandas and Matplotlib, which --help and a wrong flag need not wait for.
        from experiments.run import Run
        from experiments.runner import carry_out
        from experiments.user_table import UserTable

        table = options.data and UserTable.read(
            options.data,
            columns=options.column or (),
            label=options.label,
            group=options.group,
            secret=options.secret,
            bounds=options.bounds and tuple(options.bounds),
        )
        written = carry_out(study, Run(options.quick, options.seed, table), folder)
    except AuditError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(*written, sep="\n")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m experiments",
        description="Run one study, and write its results, figures, timings and manifest.",
        epilog="studies:\n" + "\n".join(f"  {s.name:20}{s.question}" for s in STUDIES.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("name", choices=STUDIES, metavar="NAME", help="One of the studies below.")
    add("--quick", action="store_true", help="Fewer trials, in under a minute.")
    add("--seed", type=int, default=0, metavar="N", help="The default is 0.")
    add("--out", type=Path, metavar="DIR", help="The default is build/experiments/NAME.")
    add = parser.add_argument_group("your own table").add_argument
    add("--data", type=Path, metavar="FILE", help="It replaces the study's own data.")
    add("--column", action="append", metavar="C", help="A column to use. It may repeat.")
    add("--label", metavar="C", help="The column that models predict.")
    add("--group", metavar="C", help="The column that sorts rows into groups.")
    add("--secret", metavar="C", help="The column that the attacker guesses.")
    add("--bounds", type=float, nargs=2, metavar=("LO", "HI"), help="The column's public range.")
    return parser


def _check(study: Study, options: argparse.Namespace) -> None:
    if options.seed < 0:
        raise InputError(f"The seed must be at least 0, but is {options.seed}.")
    given = [flag for flag in _TABLE_FLAGS if getattr(options, flag) is not None]
    if (options.data or given) and not study.flags:
        others = ", ".join(other.name for other in STUDIES.values() if other.flags)
        raise InputError(
            f"{study.name} attacks secrets that it plants itself, so it takes no table. "
            f"These studies do: {others}."
        )
    if foreign := [flag for flag in given if flag not in study.flags]:
        own = ", ".join(f"--{flag}" for flag in study.flags)
        raise InputError(f"{study.name} takes no --{foreign[0]}. With --data it takes: {own}.")
    if given and not options.data:
        raise InputError(f"--{given[0]} describes your own table. Give that with --data FILE.")
    if options.data and (missing := [flag for flag in study.needs if flag not in given]):
        raise InputError(f"With --data, {study.name} needs --{' and --'.join(missing)}.")
    if options.bounds and not -math.inf < options.bounds[0] < options.bounds[1] < math.inf:
        raise InputError(f"The bounds are {options.bounds}. Give two finite numbers, lower first.")
