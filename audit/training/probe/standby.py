"""Forks of the real run that wait, frozen before a step, until it is known which to probe."""

import gc
import os
import pickle
import random
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from dpaudit.audit.training.observe.loaders import forgo_workers
from dpaudit.audit.training.probe.distributed import forgo_backends
from dpaudit.audit.training.probe.drivers import Forking, Restoring, answer
from dpaudit.audit.training.probe.orders import Failure, Order, Outcome, read_answer
from dpaudit.audit.training.probe.sandbox import Diversion, forbid_outward_calls, release_files
from dpaudit.audit.training.probe.stage import Stage

_RETRIES = 3


def can_fork() -> bool:
    """Autograd starts threads wherever there is an accelerator, and then refuses to be forked."""
    return sys.platform == "linux" and torch.accelerator.device_count() == 0


def _fork() -> int:
    """Python seeds `random` anew in a fork, where the copy must draw what the real run does."""
    state = random.getstate()
    if (process := os.fork()) == 0:
        random.setstate(state)
    return process


class Standby:
    """In the real run, a handle on one waiting copy. In the copy, `process` is 0."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        orders, self._orders = os.pipe()
        self.process = _fork()
        if self.process:
            os.close(orders)
        else:
            self._orders = orders

    def dismiss(self) -> None:
        with suppress(OSError):
            os.close(self._orders)
        with suppress(OSError):
            os.kill(self.process, signal.SIGKILL)
            os.waitpid(self.process, 0)

    def probe(self, order: Order) -> Outcome | Failure:
        with suppress(OSError):
            with os.fdopen(self._orders, "wb") as stream:
                pickle.dump(order, stream)
            os.waitpid(self.process, 0)
        return read_answer(self._file(order), order.step)

    def serve(self, stage_for: Callable[[Order], Stage]) -> Any:
        """In the copy: wait for an order. Returns only in a process that runs trials."""
        try:
            order = self._await_order()
        except BaseException:
            os._exit(0)
        try:
            return self._carry_out(order, stage_for)
        except Exception as error:
            reason = f"the copy could not be set up ({type(error).__name__})"
            answer(self._file(order), Failure(order.step, reason))

    def _await_order(self) -> Order:
        gc.disable()  # Until the stage is set.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        release_files(keep=[self._orders])
        with os.fdopen(self._orders, "rb") as stream:
            order: Order = pickle.load(stream)
        return order

    def _carry_out(self, order: Order, stage_for: Callable[[Order], Stage]) -> Any:
        file = self._file(order)
        self._isolate()
        for _ in range(0 if order.fork_each_trial else _RETRIES):
            if (process := _fork()) == 0:
                return Restoring(stage_for(order), file).start()
            os.waitpid(process, 0)
            if isinstance(result := read_answer(file, order.step), Outcome):
                answer(file, result)
            if result.canary is None:
                break
            order = replace(order, avoid=order.avoid | {result.canary})
        plan = replace(order.plan, effort=order.plan.effort.forked())
        return Forking(stage_for(replace(order, plan=plan, avoid=frozenset())), file).start()

    def _isolate(self) -> None:
        # Thread pools do not survive a fork, and waiting for one would hang.
        torch.set_num_threads(1)
        threadpool_limits(1)
        forgo_workers()
        forgo_backends()
        warnings.simplefilter("ignore")
        diversion = Diversion(self._scratch)
        diversion.install()
        diversion.install_for_torch()
        if "safetensors.torch" in sys.modules:
            diversion.install_for_safetensors()
        forbid_outward_calls()

    def _file(self, order: Order) -> Path:
        return self._scratch / f"answer-{order.step}"
