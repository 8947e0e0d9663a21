"""Runs one study: `python -m experiments NAME [--quick] [--seed N] [--out DIR]`."""

import sys

from experiments.command import main

sys.exit(main(sys.argv[1:]))
