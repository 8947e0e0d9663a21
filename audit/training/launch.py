"""Starts the process that runs the script, and makes sure that nothing of it outlives the audit."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import dpaudit
from dpaudit.audit.core.errors import AuditError, TargetError
from dpaudit.audit.core.progress import Progress
from dpaudit.audit.core.report import Report
from dpaudit.audit.runtime.processes import how_it_ended
from dpaudit.audit.training.request import Request

_POLL_SECONDS, _GRACE_SECONDS = 0.05, 1.0
_ENTRY = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from dpaudit.audit.training.child import main; main(*sys.argv[2:])"
)


def start(
    request: Request, role: str, lifeline: int = -1, **options: Any
) -> subprocess.Popen[bytes]:
    """A fresh interpreter for `child.main`, which finds the request in its scratch folder."""
    home = str(Path(dpaudit.__file__).parent.parent)
    command = [sys.executable, "-P", "-c", _ENTRY, home, str(request.scratch), role, str(lifeline)]
    return subprocess.Popen(command, cwd=request.folder, env=request.environment, **options)


def run_in_child(request: Request, progress: Progress) -> Report:
    """The child leads a process group, which ends when the lifeline closes, even on SIGKILL."""
    (request.scratch / "request").write_bytes(pickle.dumps(request))
    lifeline, held = os.pipe()
    own_group = {"start_new_session": True, "pass_fds": [lifeline]} if os.name == "posix" else {}
    with os.fdopen(lifeline), os.fdopen(held, "w") as line:
        child = start(request, "watch", lifeline if own_group else -1, stdout=2, **own_group)
        try:
            _follow(child, request, progress)
        finally:
            _end(child, line.close)
    return _result(request, child.returncode)


def _follow(child: subprocess.Popen[bytes], request: Request, progress: Progress) -> None:
    while True:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)
            return
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            progress(*pickle.loads(request.progress_file.read_bytes()))


def _end(child: subprocess.Popen[bytes], close_lifeline: Callable[[], None]) -> None:
    if os.name != "posix":
        child.kill()
        child.wait()
        return
    try:
        if child.poll() is None:
            # The script gets the moment to tidy up that Ctrl-C would have given it.
            child.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
            close_lifeline()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _result(request: Request, status: int) -> Report:
    if not request.result_file.exists():
        with suppress(OSError):
            status = int(request.status_file.read_text())
        raise TargetError(
            f"The process of {request.script.name} {how_it_ended(status)}. There is no verdict."
        )
    result = pickle.loads(request.result_file.read_bytes())
    if isinstance(result, AuditError):
        raise result
    return Report.from_dict(result)
