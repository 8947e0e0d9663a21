"""A target in another language: a long-lived process that speaks JSON Lines."""

import json
import os
import re
import selectors
import shlex
import signal
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np

from dpaudit.audit.core.errors import InputError, TargetError
from dpaudit.audit.runtime.clock import Stopped
from dpaudit.audit.runtime.processes import end_with_this_process

_BLOCK = 2**20
_LONGEST_REPLY = 2**30
_SHOWN = 600
_SECONDS_TO_EXIT = 1.0
_PROTOCOL = 'Each request needs one line in reply: {"outputs": [...]} or {"error": "..."}.'
_EMPTY_HINT = (
    " That request held an empty table, which the audit tries too. Answer it like any other, or "
    'with {"error": "..."}.'
)
# A string is matched first, so that the words inside one are left alone.
_NON_FINITE = re.compile(r'"(?:[^"\\]|\\.)*"|NaN|Infinity')


class CommandError(Exception):
    """The process answered with an error, which is an output like any other."""


class CommandTarget:
    """Asks a process for `size` outputs at a time. Each copy starts a process of its own.

    Args:
        command: The program and its arguments. A string is split as a shell would, but no shell
            runs it.
        timeout: The seconds that one reply may take.
    """

    def __init__(self, command: str | Sequence[str], timeout: float = 60.0) -> None:
        try:
            self.command = shlex.split(command) if isinstance(command, str) else list(command)
        except ValueError as error:
            raise InputError(f"The command {command!r} cannot be split: {error}.") from None
        if not self.command:
            raise InputError('The command is empty. Give one such as "Rscript mean.R".')
        if not timeout > 0:
            raise InputError(f"The command's timeout must be above 0 seconds, but is {timeout!r}.")
        self.timeout = timeout
        self._folder = Path.cwd()
        self._process: _Process | None = None

    def __call__(self, data: Any, *, size: int, rng: np.random.Generator, **arguments: Any) -> Any:
        request = {
            "size": size,
            "seed": int(rng.integers(2**31 - 1)),
            "arguments": arguments,
            "data": _plain_data(data),
        }
        if self._process is None:
            self._process = _Process(self.command, self._folder)
        try:
            return _outputs(self._process.ask(_line(request), self.timeout), size)
        except _ProtocolError as problem:
            last_words = self._process.last_words()
            self.close()
            hint = _EMPTY_HINT * (len(data) == 0)
            raise TargetError(f"`{shlex.join(self.command)}` {problem}{hint}{last_words}") from None
        except (Stopped, KeyboardInterrupt):
            self.close()  # Its reply would otherwise be taken for the next request's.
            raise

    def close(self) -> None:
        """End the process. A later call starts another."""
        process, self._process = self._process, None
        if process is not None:
            process.end()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_process": None}


class _ProtocolError(Exception):
    """What the process did wrong, as the rest of a sentence."""


class _Process:
    def __init__(self, command: list[str], folder: Path) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        try:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                bufsize=0,
                cwd=folder if folder.is_dir() else None,
                process_group=0,
            )
        except OSError as error:
            self._errors.close()
            raise TargetError(
                f"{command[0]!r} cannot be started: {error.strerror}. Install it, or give its path."
            ) from None
        assert self._child.stdin is not None and self._child.stdout is not None
        self._input, self._output = self._child.stdin.fileno(), self._child.stdout.fileno()
        os.set_blocking(self._input, False)
        call_off = end_with_this_process(self._child.pid, group=True)
        self.end = weakref.finalize(self, _end, self._child, self._errors, call_off)
        self._unread = bytearray()

    def ask(self, request: bytes, timeout: float) -> bytes:
        """Send one line and wait for one, without ever blocking beyond the timeout."""
        deadline, unsent = time.monotonic() + timeout, memoryview(request)
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            selector.register(self._input, selectors.EVENT_WRITE)
            complete = b"\n" in self._unread
            while not complete:
                if (left := deadline - time.monotonic()) <= 0:
                    raise _ProtocolError(
                        f"gave no reply in {timeout:g} s. End each reply with a newline and flush "
                        "it, or raise --command-timeout."
                    )
                ready = {key.fd for key, _ in selector.select(min(left, 3600))}
                if self._output in ready:
                    complete = self._receive()
                elif self._input in ready and not (unsent := self._send(unsent)):
                    selector.unregister(self._input)
        reply, _, self._unread = self._unread.partition(b"\n")
        self._unread = self._unread.lstrip()
        if unsent:
            raise _ProtocolError(f"printed {_excerpt(reply)} without being asked. {_PROTOCOL}")
        return bytes(reply)

    def last_words(self) -> str:
        """The end of what it wrote to standard error."""
        self._errors.seek(max(0, os.fstat(self._errors.fileno()).st_size - _SHOWN))
        text = self._errors.read().decode(errors="replace").strip()
        return f"\nIts standard error ended with:\n{text}" if text else ""

    def _send(self, unsent: memoryview) -> memoryview:
        try:
            return unsent[os.write(self._input, unsent[:_BLOCK]) :]
        except BrokenPipeError:
            self._gone()

    def _receive(self) -> bool:
        if not (block := os.read(self._output, _BLOCK)):
            self._gone()
        block = block if self._unread else block.lstrip()
        self._unread += block
        if len(self._unread) > _LONGEST_REPLY:
            raise _ProtocolError(f"printed a line of over {_LONGEST_REPLY:,} bytes. {_PROTOCOL}")
        return b"\n" in block

    def _gone(self) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_SECONDS_TO_EXIT)
        code = self._child.returncode
        how = "closed its pipes" if code is None else f"ended with exit code {code}"
        raise _ProtocolError(f"{how} before it replied. It must answer until its input ends.")


def _end(child: "subprocess.Popen[bytes]", errors: IO[bytes], call_off: Callable[[], None]) -> None:
    for stream in (child.stdin, child.stdout):
        if stream is not None:
            stream.close()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_EXIT)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    call_off()
    child.wait()
    errors.close()


def _plain_data(data: Any) -> Any:
    if hasattr(data, "columns"):
        return {str(name): _plain_data(column) for name, column in data.items()}
    if hasattr(data, "isna"):
        return data.astype(object).where(data.notna(), None).tolist()
    return np.asarray(data).tolist()


def _line(request: dict[str, Any]) -> bytes:
    """Strict JSON, in which NaN is null and infinity a number too large for a double."""
    text = json.dumps(request, separators=(",", ":"), default=str)
    spelled = {"NaN": "null", "Infinity": "1e999"}
    return _NON_FINITE.sub(lambda match: spelled.get(match[0], match[0]), text).encode() + b"\n"


def _outputs(line: bytes, size: int) -> Any:
    try:
        reply = json.loads(line)
    except (ValueError, RecursionError):
        reply = None
    if isinstance(reply, dict) and reply.get("error") is not None:
        raise CommandError(str(reply["error"]))
    if not isinstance(reply, dict) or not isinstance(outputs := reply.get("outputs"), list):
        raise _ProtocolError(
            f"printed {_excerpt(line)}, which is no reply. {_PROTOCOL} "
            "Anything else belongs on standard error."
        )
    if len(outputs) != size:
        raise _ProtocolError(f'gave {len(outputs):,} outputs, but "size" asked for {size:,}.')
    # JSON has one kind of number, so 3 and 3.0 must not look like different outputs.
    if set(map(type, outputs)) <= {int, float}:
        with suppress(OverflowError):
            return np.array(outputs, dtype=np.float64)
    return outputs


def _excerpt(line: bytes | bytearray) -> str:
    return repr(line[:120].decode(errors="replace").strip())
