"""Runs every benchmark, one after another: `python -m experiments.benchmarks [--quick] [NAME…]`."""

import argparse
import pkgutil
import subprocess
import sys

from experiments import benchmarks


def main() -> int:
    """Each benchmark gets a process of its own, so that none inherits another's memory."""
    modules = pkgutil.iter_modules(benchmarks.__path__)
    known = [module.name for module in modules if not module.name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Any of: {', '.join(known)}.")
    parser.add_argument("--quick", action="store_true", help="Smaller sizes.")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(known)}.")
    codes = []
    for name in options.names or known:
        print(f"\n{name}", flush=True)
        command = [sys.executable, "-m", f"{benchmarks.__name__}.{name}"]
        codes.append(
            subprocess.run([*command, *["--quick"] * options.quick], check=False).returncode
        )
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
