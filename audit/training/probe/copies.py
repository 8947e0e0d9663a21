"""Copies of the script that stand before one step.

A copy is a fork of the real run, which waits until it is known what to probe. Where forking is not
safe, it is a second run of the script as far as that step.
"""

import ctypes
import gc
import os
import random
import signal
import socket
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from dpaudit.audit.runtime.clock import current_clock
from dpaudit.audit.training.probe.sandbox import (
    Diversion,
    forbid_outward_calls,
    forgo_backends,
    forgo_rendezvous,
    release_files,
)
from dpaudit.audit.training.probe.trial import CopyEndedError, CopyOrder, TrialServer
from dpaudit.audit.training.process import Link
from dpaudit.audit.training.watch.loaders import Pass, forgo_workers
from dpaudit.audit.training.watch.watcher import Watcher

_LARGE = 2**18


def can_fork() -> bool:
    """Autograd starts threads wherever there is an accelerator, and then refuses to be forked."""
    return sys.platform == "linux" and torch.accelerator.device_count() == 0


def _fork() -> int:
    """Python seeds `random` anew in a fork, where the copy must draw what the real run does."""
    state = random.getstate()
    if (process := os.fork()) == 0:
        random.setstate(state)
    return process


class WaitingFork:
    """In the real run, a handle on one fork. In the fork, `process` is 0."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._used = scratch, False
        ours, theirs = socket.socketpair()
        self.process = _fork()
        self._socket, other = (ours, theirs) if self.process else (theirs, ours)
        self._socket.settimeout(None)  # Whatever the script has made the default.
        other.close()

    @contextmanager
    def copy(self) -> Iterator[Link]:
        """A further fork of it, which may be spoiled. It ends with the block."""
        self._used = True
        (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
        with suppress(OSError):
            socket.send_fds(self._socket, [b"."], [theirs_in, theirs_out])
        os.close(theirs_in)
        os.close(theirs_out)
        with closing(Link.over(ours_in, ours_out)) as link:
            yield link

    def dismiss(self) -> None:
        with suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
        with suppress(OSError):
            if not self._used or not current_clock().seconds_left:
                os.kill(self.process, signal.SIGKILL)
            os.waitpid(self.process, 0)

    def serve(self, watcher: Watcher, current: Pass, batch: Any) -> Any:
        """In the fork. Returns only in a process that runs trials, with the first one's batch."""
        link = None
        try:
            link = self._wait_for_copy()
            return TrialServer(watcher, current, batch, link.receive(), link).start()
        except BaseException as error:
            if link is not None:
                reason = f"the copy could not be set up ({type(error).__name__})"
                link.send(CopyEndedError(reason, None))
            os._exit(0)

    def _wait_for_copy(self) -> Link:
        gc.disable()  # Until the trials begin.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        release_files(keep=[self._socket.fileno()])
        while pipes := socket.recv_fds(self._socket, 1, 2)[1]:
            if (process := _fork()) == 0:
                self._isolate()
                return Link.over(*pipes)
            for pipe in pipes:
                os.close(pipe)
            os.waitpid(process, 0)
        os._exit(0)

    def _isolate(self) -> None:
        # Thread pools do not survive a fork, and waiting for one would hang.
        torch.set_num_threads(1)
        threadpool_limits(1)
        forgo_workers()
        forgo_backends()
        warnings.simplefilter("ignore")
        Diversion(self._scratch).install()
        forbid_outward_calls()


class SecondRun:
    """In a further run of the script: made as soon as that has imported torch."""

    def __init__(self, link: Link) -> None:
        self._order: CopyOrder = link.receive()
        self._link, self._process = link, os.getpid()
        self._watcher = Watcher(self._opening, lambda: None)
        self._watcher.attach()
        forgo_rendezvous()
        # Workers make the sampler draw ahead, which moves all later draws from its generator.
        if not self._order.seeds_only:
            forgo_workers()

    def script_ended(self, error: BaseException | None) -> None:
        if self._watcher.takeover is not None:
            self._watcher.takeover.script_ended(error)
        how = "ended" if error is None else f"raised {type(error).__name__}"
        if os.getpid() == self._process:
            self._link.send(CopyEndedError(f"a second run {how} before this step", None))

    def _opening(self, current: Pass, batch: Any) -> Any:
        if self._watcher.openings <= self._order.opening:
            return batch
        if hasattr(signal, "alarm"):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        forbid_outward_calls()
        return TrialServer(self._watcher, current, batch, self._order, self._link).start()


def shed(parameters: Iterable[Any]) -> None:
    """Opacus keeps a gradient for each record until the next step, and refuses to use it again."""
    large = [parameter for parameter in parameters if parameter.numel() >= _LARGE]
    for parameter in large:
        spent = getattr(parameter, "grad_sample", None)
        if isinstance(spent, torch.Tensor) and hasattr(spent, "_processed"):
            parameter.grad_sample = spent.new_zeros(()).expand(spent.shape)
            parameter.grad_sample._processed = True
        del spent
    # Only glibc has this.
    with suppress(AttributeError, TypeError):
        if large:
            ctypes.CDLL(None).malloc_trim(0)
