"""Probing without a fork: the script is run a second time, as far as the step to be probed."""

import os
import pickle
import signal
import subprocess
from dataclasses import replace
from typing import Any

from dpaudit.audit.training.launch import start
from dpaudit.audit.training.observe.loaders import Pass, forgo_workers
from dpaudit.audit.training.observe.watcher import Watcher
from dpaudit.audit.training.probe.distributed import forgo_rendezvous
from dpaudit.audit.training.probe.drivers import Restoring, answer
from dpaudit.audit.training.probe.orders import Failure, Order, Outcome, read_answer
from dpaudit.audit.training.probe.sandbox import forbid_outward_calls
from dpaudit.audit.training.probe.stage import Stage
from dpaudit.audit.training.request import Request

_ATTEMPTS = 4


def rehearse(request: Request, order: Order) -> Outcome | Failure:
    """A crash costs a further run without that kind of canary, and a short loop one with less."""
    for _ in range(_ATTEMPTS):
        request.order_file.write_bytes(pickle.dumps(order))
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        start(request, "rehearse", -1, **quiet).wait()
        result = read_answer(request.answer_file, order.step)
        if isinstance(result, Outcome):
            break
        if result.canary is not None:
            order = replace(order, avoid=order.avoid | {result.canary})
        elif order.plan.effort.climbs:
            order = replace(order, plan=replace(order.plan, effort=order.plan.effort.brief()))
        else:
            break
    return result


class Rehearsal:
    """In the second run: made as soon as the script has imported torch."""

    def __init__(self, request: Request) -> None:
        self._order: Order = pickle.loads(request.order_file.read_bytes())
        self._file, self._process = request.answer_file, os.getpid()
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
            answer(self._file, Failure(self._order.step, f"a second run {how} before this step"))

    def _opening(self, current: Pass, batch: Any) -> Any:
        if self._watcher.openings <= self._order.opening:
            return batch
        if hasattr(signal, "alarm"):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        forbid_outward_calls()
        return Restoring(Stage(self._watcher, current, batch, self._order), self._file).start()
