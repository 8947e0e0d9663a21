"""Studies and benchmarks, run from a checkout."""
