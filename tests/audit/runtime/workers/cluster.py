"""A real Dask scheduler and workers on loopback, started in a folder of their own."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


@contextmanager
def dask_cluster(folder):
    """The scheduler's address, and the two workers' processes."""
    from distributed import Client

    def start(program, *flags):
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", "--host", "127.0.0.1"]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", *flags]
        processes.append(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))

    processes, note = [], folder / "scheduler.json"
    try:
        start("scheduler", "--port", "0", "--scheduler-file", str(note))
        wait_until(lambda: note.exists() and note.read_text().rstrip().endswith("}"))
        address = json.loads(note.read_text())["address"]
        for _ in range(2):
            start("worker", address, "--nthreads", "1", "--no-nanny")
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
