"""The process in which the script runs as `__main__`, to be watched or to be run again."""

import gc
import os
import pickle
import re
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from dpaudit.audit.core.errors import AuditError, TargetError
from dpaudit.audit.core.stderr import print_private
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.training.process import ScriptRun, fork_for_script, link_to_real_run
from dpaudit.audit.training.watch.files import note_files_read
from dpaudit.audit.training.watch.hooks import after_import, cancel_actions, count_loops

if TYPE_CHECKING:
    from dpaudit.audit.training.probe.copies import SecondRun
    from dpaudit.audit.training.probe.influence import DisturbedRun
    from dpaudit.audit.training.real_run import RealRun

_RANK = re.compile(r"\b(LOCAL_)?(RANK|WORLD_SIZE)\b")


def main(scratch: str, role: str, lifeline: str) -> None:
    """`role` is "replay", "alone", "watch", "probe" or "disturb"."""
    request: ScriptRun = pickle.loads(Path(scratch, "request").read_bytes())
    if int(lifeline) >= 0:
        fork_for_script(request, int(lifeline))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The caller may ignore it.
    if role == "replay":
        _answer(request, partial(_replay, request))
        gc.freeze()  # No script ran here, so the exit need not look for its garbage.
    elif role == "alone":
        _run_alone(request)
    elif role == "watch":
        _watch(request)
    else:
        _run_again(request, role)


def _replay(request: ScriptRun) -> object:
    gc.disable()  # Imports leave little garbage.
    from dpaudit.audit.training.pipeline.examine import examine_pipeline

    gc.freeze()
    gc.enable()
    return examine_pipeline(request)


def _run_alone(request: ScriptRun) -> None:
    """Untouched, so that it leaves what it would without the audit."""
    process, error = os.getpid(), _execute_script(request)
    if os.getpid() == process and not request.stop_file.exists():
        _answer(request, lambda: error and _crash(request, error))


def _answer(request: ScriptRun, work: Callable[[], object]) -> None:
    result: object
    try:
        result = work()
    except AuditError as failure:
        result = failure
    except Stopped:
        return
    except Exception:
        print_private(traceback.format_exc())
        result = AuditError("The audit itself failed. Its traceback is on standard error.")
    # Only what the collector can see is finalised at exit, such as a file that was left open.
    gc.unfreeze()
    unfinished = request.result_file.with_suffix(".part")
    unfinished.write_bytes(pickle.dumps(result))
    unfinished.replace(request.result_file)


def _watch(request: ScriptRun) -> None:
    runs: list[RealRun] = []

    def begin() -> None:
        from dpaudit.audit.training.real_run import RealRun

        runs.append(RealRun(request))

    count_loops()
    process = os.getpid()
    # Opacus may be what imports torch, and is then only half there when `begin` runs.
    after_import("opacus", lambda: None)
    after_import("torch", begin)
    note_files_read(read := dict[str, int]())
    error = _execute_script(request)
    read = dict(read)  # Without those that the audit goes on to read.
    cancel_actions()
    run = runs[0] if runs else None
    if run and run.watcher.takeover is not None:
        run.watcher.takeover.script_ended(error)
    if os.getpid() != process:
        gc.unfreeze()
        return
    gc.freeze()  # The attacks run here, and the collector would walk the script's whole heap.
    # From here on the stop file tells of an interruption, until the audit's own clock runs.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def examine() -> object:
        if run:
            run.finish(error)
        stopped = request.stop_file.exists() or (run and run.watcher.log.stopped_early)
        if error is not None and not stopped:
            raise _crash(request, error)
        return _examine(request, run, read)

    _answer(request, examine)


def _examine(request: ScriptRun, run: "RealRun | None", read: dict[str, int]) -> object:
    """Only a script that has imported torch has to wait for the checks' imports."""
    if run is None:
        from dpaudit.audit.training.checks.reporting import report_nothing_private
        from dpaudit.audit.training.watch.log import RunLog

        log = RunLog(stopped_by_clock=request.stop_file.exists(), files_read=read)
        return report_nothing_private(request, log, []).to_dict(), log.stopped_by_clock
    from dpaudit.audit.training.examine import examine

    run.watcher.log.files_read = read
    return examine(request, run)


def _run_again(request: ScriptRun, role: str) -> None:
    """With its writes diverted."""
    from dpaudit.audit.training.probe.sandbox import Diversion

    count_loops()
    link = link_to_real_run()
    Diversion(request.scratch).install()
    runs: list[SecondRun | DisturbedRun] = []

    def begin() -> None:
        from dpaudit.audit.training.probe.copies import SecondRun
        from dpaudit.audit.training.probe.influence import DisturbedRun

        runs.append(SecondRun(link) if role == "probe" else DisturbedRun(request, link))

    after_import("torch", begin)
    error = _execute_script(request)
    for run in runs:
        run.script_ended(error)
    os._exit(0)


def _execute_script(request: ScriptRun) -> BaseException | None:
    """As `python script.py` would. Returns what stopped it, unless that was a clean exit."""
    file = request.script.absolute()
    try:
        if request.module or file.suffix == ".ipynb":
            from dpaudit.audit.runtime.script.program import Program

            Program.of(None if request.module else file, request.module).run(request.arguments)
        else:
            module = sys.modules["__main__"] = ModuleType("__main__")
            module.__file__ = str(file)
            sys.argv = [str(request.script), *request.arguments]
            sys.path.insert(0, str(file.resolve().parent))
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


def _crash(request: ScriptRun, error: BaseException) -> TargetError:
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
    needs_ranks = isinstance(error, KeyError | ValueError) and _RANK.search(str(error))
    return TargetError(
        f"{request.script.name} raised {type(error).__name__}. Its traceback is on standard error."
        + " If it is meant for torchrun, give --processes N." * bool(needs_ranks)
    )
