"""The process in which the script runs as `__main__`, to be watched or to be run again."""

import gc
import os
import pickle
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from dpaudit.audit.core.errors import AuditError, TargetError
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.training.descendants import fork_for_script
from dpaudit.audit.training.imports import after_import, cancel_actions
from dpaudit.audit.training.probe.sandbox import Diversion
from dpaudit.audit.training.request import Request

if TYPE_CHECKING:
    from dpaudit.audit.training.disturbance import DisturbedRun
    from dpaudit.audit.training.probe.rehearsal import Rehearsal
    from dpaudit.audit.training.session import Session


def main(scratch: str, role: str, lifeline: str) -> None:
    """`role` is "watch", "rehearse" or "disturb"."""
    request: Request = pickle.loads(Path(scratch, "request").read_bytes())
    if int(lifeline) >= 0:
        fork_for_script(request, int(lifeline))
    if role == "watch":
        _watch(request)
    else:
        _run_again(request, role)


def _watch(request: Request) -> None:
    sessions: list[Session] = []

    def begin() -> None:
        from dpaudit.audit.training.session import Session

        sessions.append(Session(request))

    process = os.getpid()
    after_import("torch", begin)
    error = _execute_script(request)
    cancel_actions()
    if sessions and sessions[0].watcher.takeover is not None:
        sessions[0].watcher.takeover.script_ended(error)
    # Only what the collector can see is finalised at exit, such as a file that was left open.
    gc.unfreeze()
    if os.getpid() != process or isinstance(error, KeyboardInterrupt):
        return
    result: object
    try:
        if error is not None and not (sessions and sessions[0].watcher.log.stopped_early):
            raise _crash(request, error)
        from dpaudit.audit.training.examination import examine

        result = examine(request, sessions[0] if sessions else None).to_dict()
    except AuditError as failure:
        result = failure
    except KeyboardInterrupt:
        return
    except Exception:
        print_private(traceback.format_exc())
        result = AuditError("The audit itself failed. Its traceback is on standard error.")
    for session in sessions:
        session.dismiss()
    request.result_file.write_bytes(pickle.dumps(result))


def _run_again(request: Request, role: str) -> None:
    """With its writes diverted. A rehearsal becomes a probe at the step that is ordered."""
    diversion = Diversion(request.scratch)
    diversion.install()
    runs: list[Rehearsal | DisturbedRun] = []

    def begin() -> None:
        from dpaudit.audit.training.disturbance import DisturbedRun
        from dpaudit.audit.training.probe.rehearsal import Rehearsal

        diversion.install_for_torch()
        runs.append(Rehearsal(request) if role == "rehearse" else DisturbedRun(request))

    after_import("safetensors", diversion.install_for_reading_safetensors)
    after_import("safetensors.torch", diversion.install_for_safetensors)
    after_import("torch", begin)
    error = _execute_script(request)
    for run in runs:
        run.script_ended(error)
    os._exit(0)


def _execute_script(request: Request) -> BaseException | None:
    """As `python script.py` would. Returns what stopped it, unless that was a clean exit."""
    file = request.script.absolute()
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(file)
    sys.argv = [str(request.script), *request.arguments]
    sys.path.insert(0, str(file.resolve().parent))
    try:
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except SystemExit as stop:
        return stop if stop.code else None
    except BaseException as error:
        return error
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
    return None


def _crash(request: Request, error: BaseException) -> TargetError:
    if isinstance(error, SystemExit):
        how = f"status {error.code}" if isinstance(error.code, int) else "a message"
        if not isinstance(error.code, int):
            print_private(str(error.code))
        return TargetError(
            f"{request.script.name} exited with {how}. The script's own arguments go after --."
        )
    report = traceback.TracebackException.from_exception(error)
    own = str(Path(__file__).parent)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(own)]
    print_private("".join(report.format()).rstrip())
    return TargetError(
        f"{request.script.name} raised {type(error).__name__}. Its traceback is on standard error."
    )
