"""The processes that run the script: how they start, talk and end.

Nothing here imports NumPy or torch, which the script must be the first to set up.
"""

import ctypes
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

_ENTRY = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from dpaudit.audit.training.child import main; main(*sys.argv[2:])"
)
_SET_CHILD_SUBREAPER = 36  # From linux/prctl.h.
TORCHRUN = "torch.distributed.run"
NEEDS_REPLAY = "needs replay"
"""A key of the probes' details, which no finished report has: a replay may settle their doubts.

Its value is the number of updates that it must find noise for, or None if none could be watched.
"""


@dataclass(frozen=True)
class ScriptRun:
    """One audit. The caller and the real run talk through files in `scratch`."""

    script: Path
    arguments: tuple[str, ...]
    epsilon: float | None
    delta: float | None
    confidence: float
    seed: int
    secret_seed: bool
    max_steps: int | None
    fork: bool
    folder: Path
    """Where the script starts, whatever it later makes its working folder."""
    environment: dict[str, str]
    scratch: Path
    deadline: float
    """The monotonic time at which the caller will stop the audit."""
    module: str | None = None
    """What `python -m` would run. `script` is then its file."""
    data: Path | None = None
    unit: str | None = None
    outputs: tuple[str, ...] = ()
    public: tuple[Path, ...] = ()
    secret_size: bool = False
    started: int = field(default_factory=time.time_ns)
    """Files that were changed before this are not the script's own work."""

    def tell(self, task: str, done: float, total: float | None) -> None:
        """Show the caller how far the audit is."""
        with suppress(OSError):
            self.progress_file.write_bytes(pickle.dumps((task, done, total)))

    @property
    def progress_file(self) -> Path:
        return self.scratch / "progress"

    @property
    def result_file(self) -> Path:
        return self.scratch / "result"

    @property
    def status_file(self) -> Path:
        return self.scratch / "status"

    @property
    def stop_file(self) -> Path:
        """Made at the deadline, or on Ctrl-C."""
        return self.scratch / "stop"


class Link:
    """Pickles to and from another process of the audit."""

    def __init__(self, reading: IO[bytes], writing: IO[bytes]) -> None:
        self._reading, self._writing = reading, writing

    @classmethod
    def over(cls, reading: int, writing: int) -> "Link":
        return cls(os.fdopen(reading, "rb"), os.fdopen(writing, "wb"))

    def send(self, message: object) -> None:
        """If the other process has ended, `receive` will say so."""
        with suppress(OSError):
            pickle.dump(message, self._writing, pickle.HIGHEST_PROTOCOL)
            self._writing.flush()

    def receive(self) -> Any:
        """None if the other process has ended."""
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return pickle.load(self._reading)
        return None

    def close(self) -> None:
        for stream in (self._reading, self._writing):
            with suppress(OSError):
                stream.close()


def start(
    request: ScriptRun, role: str, lifeline: int = -1, **options: Any
) -> subprocess.Popen[bytes]:
    """A fresh interpreter for `child.main`, which finds the request in its scratch folder."""
    home = str(Path(sys.modules["dpaudit"].__path__[0]).parent)
    command = [sys.executable, "-P", "-c", _ENTRY, home, str(request.scratch), role, str(lifeline)]
    # Runs that are compared must go through their sets in one order.
    environment = ({"PYTHONHASHSEED": "0"} if role == "disturb" else {}) | request.environment
    return subprocess.Popen(command, cwd=request.folder, env=environment, **options)


@contextmanager
def further_run(request: ScriptRun, role: str, seconds: float | None = None) -> Iterator[Link]:
    """Runs the script once more, unseen. That run is ended with the block, or after `seconds`."""
    pipe = subprocess.PIPE
    process = start(request, role, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    assert process.stdout is not None and process.stdin is not None
    link, timer = Link(process.stdout, process.stdin), threading.Timer(seconds or 0, process.kill)
    if seconds is not None:
        timer.start()
    try:
        yield link
    finally:
        timer.cancel()
        process.kill()
        link.close()
        process.wait()


def link_to_real_run() -> Link:
    """In a further run: takes over the standard streams before the script can use them."""
    link = Link.over(os.dup(0), os.dup(1))
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    return link


def adopt_orphans() -> None:
    """They become this process's children, even those that have left its process group."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def fork_for_script(request: ScriptRun, lifeline: int) -> None:
    """Returns in a fork. This process waits until that ends, or the audit closes the lifeline."""
    adopt_orphans()
    if (script := os.fork()) == 0:
        os.close(lifeline)
        return
    abandoned = threading.Event()

    def stop_if_abandoned() -> None:
        os.read(lifeline, 1)
        abandoned.set()
        os.kill(script, signal.SIGKILL)

    try:
        signal.signal(signal.SIGINT, lambda *_: os.kill(script, signal.SIGINT))
        threading.Thread(target=stop_if_abandoned, daemon=True).start()
        while (ended := os.wait())[0] != script:
            pass
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while children := list(_children()):
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        if abandoned.is_set():
            shutil.rmtree(request.scratch.parent, ignore_errors=True)
        else:
            request.status_file.write_text(str(os.waitstatus_to_exitcode(ended[1])))
    finally:
        os.killpg(0, signal.SIGKILL)


def _children() -> Iterator[int]:
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(status.parent.name)
