"""The processes behind a runner: on this machine, or on a cluster."""
