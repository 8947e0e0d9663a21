"""`audit_training`: the audit of an unedited training script."""

import math
import os
import pickle
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from dpaudit.audit.core.claim import Claim, checked_delta
from dpaudit.audit.core.errors import AuditError, InputError, TargetError
from dpaudit.audit.core.progress import Progress, silent
from dpaudit.audit.core.report import Report, Verdict
from dpaudit.audit.core.settings import checked_confidence, checked_seed
from dpaudit.audit.runtime.clock import Stopped, current_clock, timed
from dpaudit.audit.runtime.processes import how_it_ended
from dpaudit.audit.training import process
from dpaudit.audit.training.process import NEEDS_REPLAY, TORCHRUN, ScriptRun

_POLL_SECONDS, _SECONDS_TO_END = 0.05, 1.0
# The audit is stopped so long before its deadline, or else a tenth of its time, to write a report.
_SECONDS_TO_REPORT = 3.0
# A script that cannot be interrupted, as in compiled code, is then waited for this long.
_SECONDS_TO_OBEY = 20.0


@timed("training")
def audit_training(
    script: str | os.PathLike[str] | None,
    claim: Claim | None = None,
    *,
    module: str | None = None,
    arguments: Iterable[str] = (),
    processes: int | None = None,
    data: str | os.PathLike[str] | None = None,
    outputs: Iterable[str] = (),
    public: Iterable[str | os.PathLike[str]] = (),
    secret_size: bool = False,
    unit: str | None = None,
    delta: float | None = None,
    max_steps: int | None = None,
    fork: bool = True,
    confidence: float = 0.95,
    seed: int | None = None,
    secret_seed: bool = False,
    time_limit: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Run a training script as it is, and name whatever makes its ε untrue.

    Args:
        script: A Python file or a notebook. What it prints goes to standard error.
        claim: An (ε, δ) claim. Without one, the claim is what the script's Opacus accountant
            reports at `delta`.
        module: What `python -m` would run, in place of `script`.
        arguments: The script's own command line.
        processes: Start the script so many times, as `torchrun --nproc-per-node` does.
        data: The private file or folder that it reads. The script is then replayed on other
            records, which tests all that it does with them.
        outputs: The files, folders or patterns that are released, and `-` for standard output.
            By default, all files are.
        public: Files that it starts from, and that no private record went into.
        secret_size: The claim also hides how many records there are.
        unit: The column that names a person or a client, unless the claim has one.
        delta: The default is the δ of `claim`, or else the one that the script gives Opacus.
        max_steps: Stop the script after this many steps.
        fork: Probe forks of the real run where that is safe. Otherwise the script is run again
            as far as each probed step.
        confidence: A correct script is accused at most 1 − `confidence` of the time.
        seed: Chooses the canaries and the trials' noise. The script's own randomness is untouched.
        secret_seed: The script's fixed seed will be kept secret, so judge the algorithm alone.
        time_limit: Seconds after which to report what the steps and probes so far support. The
            script is stopped early enough to be probed, and is then never cleared.
        workers: Accepted as by every audit. Probes run one at a time, to bound their memory.
        scheduler: Likewise. Probes are copies of one process, so they stay on this machine.
        progress: Called with a stage, the work done and its total.
    """
    if isinstance(arguments, str):
        raise InputError(f"Give the arguments as a list, such as {arguments.split()!r}.")
    script, module, arguments = with_torchrun(script, module, arguments, processes)
    file = checked_script(script, module)
    delta = checked_options(claim, delta, max_steps)
    unit = getattr(claim, "unit", None) or unit
    for name, given in {"outputs": outputs, "public": public}.items():
        if isinstance(given, str | os.PathLike):
            raise InputError(f"Give {name} as a list, such as {[str(given)]!r}.")
    outputs, known = tuple(map(str, outputs)), tuple(Path(one).expanduser() for one in public)
    private = checked_data(data, unit, outputs, secret_size)
    confidence, seed = checked_confidence(confidence), checked_seed(seed)
    left = current_clock().seconds_left
    with tempfile.TemporaryDirectory(prefix="dpaudit-", ignore_cleanup_errors=True) as scratch:
        request = ScriptRun(
            script=file,
            arguments=tuple(map(str, arguments)),
            epsilon=claim.epsilon if claim else None,
            delta=delta,
            confidence=confidence,
            seed=seed,
            secret_seed=secret_seed,
            max_steps=max_steps,
            fork=fork,
            folder=Path.cwd(),
            environment=dict(os.environ),
            scratch=Path(scratch).resolve(),
            deadline=time.monotonic() + left - min(_SECONDS_TO_REPORT, left / 10),
            module=module,
            data=private,
            unit=unit,
            outputs=outputs,
            public=known,
            secret_size=secret_size,
        )
        audit = _replay_first if private or module == TORCHRUN else _probe_first
        report = audit(request, progress)
    report = replace(report, details={k: v for k, v in report.details.items() if k != NEEDS_REPLAY})
    if scheduler is not None or (workers or 1) > 1:
        note = "Probes are copies of the script's process, so they ran one by one on this machine."
        report = replace(report, notes=(*report.notes, note))
    return report


def _replay_first(request: ScriptRun, progress: Progress) -> Report:
    """The script runs alone last, so that no replay finds the files that it leaves."""
    report = _report_of(request, "replay", progress)
    with suppress(Stopped):
        # The probes see steps whose noise was not followed, and weights that are never saved.
        unseen = not (report.details.get("steps") and report.details.get("outputs"))
        if report.verdict is Verdict.INCONCLUSIVE and unseen and request.module != TORCHRUN:
            probed = _report_of(replace(request, data=None), "watch", progress)
            return probed if probed.verdict is Verdict.VIOLATED and not request.unit else report
        if request.max_steps is None:
            _run_in_child(request, "alone", progress)
    return report


def _probe_first(request: ScriptRun, progress: Progress) -> Report:
    """Replays know no loop. Without the private file they see the noisy steps, and nothing else."""
    report = _report_of(request, "watch", progress)
    if report.verdict is not Verdict.INCONCLUSIVE or NEEDS_REPLAY not in report.details:
        return report
    with suppress(Stopped):
        if (updates := report.details[NEEDS_REPLAY]) is None:
            return _report_of(request, "replay", progress)
        with suppress(InputError):  # The probes' report says more than that a claim is missing.
            replayed = _report_of(request, "replay", progress)
            cleared = replayed.verdict is Verdict.NOT_REFUTED
            if replayed.findings or (cleared and replayed.details["steps"] >= updates):
                return replace(replayed, warnings=(*report.warnings, *replayed.warnings))
    return report


def with_torchrun(
    script: str | os.PathLike[str] | None,
    module: str | None,
    arguments: Iterable[str],
    processes: int | None,
) -> tuple[str | os.PathLike[str] | None, str | None, Iterable[str]]:
    """Each way to ask for ranks, as the script, module and arguments of one."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("Start dpaudit once, not under torchrun, and give it --processes N.")
    is_torchrun = module == TORCHRUN or (
        str(script) == "torchrun" and not Path("torchrun").exists()
    )
    if processes is None:
        return (None, TORCHRUN, arguments) if is_torchrun else (script, module, arguments)
    if not isinstance(processes, Integral) or processes < 1:
        raise InputError(f"processes must be a whole number of at least 1, but is {processes!r}.")
    if is_torchrun or checked_script(script, module).suffix == ".ipynb":
        raise InputError("--processes takes a Python script or a module, in the place of torchrun.")
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"
    return None, TORCHRUN, (*options, *(("-m", module) if module else (str(script),)), *arguments)


def checked_script(script: str | os.PathLike[str] | None, module: str | None = None) -> Path:
    if script is None or module is not None or Path(script).suffix == ".ipynb":
        from dpaudit.audit.runtime.script.program import Program

        return Program.of(None if script is None else Path(script), module).file
    if not (file := Path(script)).is_file():
        raise InputError(f"There is no file {str(file)!r}. Give the path of the training script.")
    return file


def checked_data(
    data: str | os.PathLike[str] | None, unit: str | None, outputs: Iterable[str], secret_size: bool
) -> Path | None:
    if data is None:
        flags = {"--unit": unit, "--output": outputs, "--secret-size": secret_size}
        for flag, given in flags.items():
            if given:
                raise InputError(f"{flag} needs --data, the private file that the script reads.")
        return None
    if not (path := Path(data).expanduser()).exists():
        raise InputError(f"There is no file {path}. Give the private file that the script reads.")
    if Path.cwd().resolve().is_relative_to(path.resolve()):
        raise InputError(
            f"{path} holds the working folder too. Give the folder of the records alone."
        )
    return path


def checked_options(
    claim: Claim | None, delta: float | None, max_steps: int | None
) -> float | None:
    """Returns δ, or None to take the script's own."""
    if max_steps is not None and (not isinstance(max_steps, Integral) or max_steps < 1):
        raise InputError(f"max_steps must be a whole number of at least 1, but is {max_steps!r}.")
    if claim is not None:
        usual = isinstance(claim, Claim) and claim.neighbours == "add-remove"
        if not usual or claim.epsilon is None:
            raise InputError(
                f"A training script is audited against (ε, δ) for adding or removing one record, "
                f"but the claim is {claim}. Give Claim(epsilon=..., delta=...)."
            )
        if claim.delta and delta not in (None, claim.delta):
            raise InputError(
                f"The claim has δ = {claim.delta:g}, and delta is {delta!r}. Give one."
            )
        delta = claim.delta or delta
    if delta is not None and checked_delta(delta) == 0:
        raise InputError("Gaussian noise meets no claim at δ = 0. Give a δ such as 1e-5.")
    return delta


def _report_of(request: ScriptRun, role: str, progress: Progress) -> Report:
    report, cut_short = _run_in_child(request, role, progress)
    current_clock().cut_short |= cut_short
    return Report.from_dict(report)


def _run_in_child(request: ScriptRun, role: str, progress: Progress) -> Any:
    """The child leads a process group, which ends when the lifeline closes, even on SIGKILL."""
    current_clock().check()
    request = replace(request, scratch=request.scratch / role)
    request.scratch.mkdir()
    (request.scratch / "request").write_bytes(pickle.dumps(request))
    lifeline, held = os.pipe()
    own_group = {"start_new_session": True, "pass_fds": [lifeline]} if os.name == "posix" else {}
    with os.fdopen(lifeline), os.fdopen(held, "w") as line:
        child = process.start(request, role, lifeline if own_group else -1, stdout=2, **own_group)
        try:
            _follow(child, request, progress)
        finally:
            _end(child, line.close)
    return _result(request, child.returncode)


def _follow(child: subprocess.Popen[bytes], request: ScriptRun, progress: Progress) -> None:
    clock, given_up = current_clock(), math.inf
    while (now := time.monotonic()) < given_up:
        if given_up == math.inf and (clock.interrupted or now > request.deadline):
            request.stop_file.touch()
            clock.cut_short, given_up = True, now + _SECONDS_TO_OBEY
            if os.name == "posix":
                child.send_signal(signal.SIGINT)
        if clock.cut_short and request.result_file.exists():
            given_up = min(given_up, now + _SECONDS_TO_END)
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
                child.wait(_SECONDS_TO_END)
            close_lifeline()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_END)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _result(request: ScriptRun, status: int) -> Any:
    if not request.result_file.exists():
        if request.stop_file.exists():
            raise Stopped
        with suppress(OSError):
            status = int(request.status_file.read_text())
        raise TargetError(
            f"The process of {request.script.name} {how_it_ended(status)}. There is no verdict."
        )
    result = pickle.loads(request.result_file.read_bytes())
    if isinstance(result, AuditError):
        raise result
    return result
