"""The ε that a script gives for its own steps, where it has an Opacus accountant."""

import hashlib
import math
import pickle
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from dpaudit.audit.training.pipeline.recording.log import Account
from dpaudit.audit.training.pipeline.recording.recorder import Recorder
from dpaudit.audit.training.pipeline.recording.shared_results import SharedResults
from dpaudit.audit.training.watch.accountants import Accountants, epsilon_of
from dpaudit.audit.training.watch.hooks import after_import
from dpaudit.audit.training.watch.log import RunLog


class AccountListener:
    """Made before the script starts."""

    def __init__(self, recorder: Recorder, epsilons: SharedResults) -> None:
        self._log, self._recorder = RunLog(), recorder
        self._accountants = Accountants(self._log, lambda: None)
        after_import("opacus", partial(_compute_once, epsilons))
        after_import("opacus", self._accountants.attach)
        recorder.on_step = self._note_step
        self.note_printing = self._accountants.note_printing

    def _note_step(self) -> None:
        self._accountants.note_step()
        self._log.steps.append(None)  # type: ignore[arg-type]  # Only their number is read.

    def finish(self) -> None:
        log, ending = self._log, self._recorder.ending
        self._accountants.listening = False
        ending.column_loss = log.column_loss
        ending.target = (log.targets[-1].epsilon, log.targets[-1].length) if log.targets else None
        named = [*(one.delta for one in log.targets), *(one.delta for one in log.readings)]
        ending.delta = delta = self._recorder.plan.delta or next(reversed(named), None)
        stepped = {id(entry.accountant): entry.accountant for entry in self._accountants.entries}
        for accountant in stepped.values() if delta else ():
            if account := self._account(accountant, float(delta or 0)):
                ending.accounts.append(account)

    def _account(self, accountant: Any, delta: float) -> Account | None:
        """What the script last read, unless that was a progress message, or else its target."""
        history, readings = list(accountant.history), self._log.readings
        own = [one for one in readings if one.accountant is accountant and one.history]
        last = next(reversed(own or [one for one in readings if one.epsilon > 0]), None)
        stopped = self._recorder.ending.stopped
        final = last and (not last.in_loop or last.printed_after == len(self._log.steps))
        if last is not None and (last.history == history or (final and not stopped)):
            same = last.delta == delta
            epsilon = last.epsilon if same else epsilon_of(last.accountant, last.history, delta)
            return None if epsilon is None else Account(history, epsilon, last.line)
        if (epsilon := epsilon_of(accountant, history, delta)) is None or math.isinf(epsilon):
            return None
        sigma = history[0][0] if history else None
        targets = [t for t in self._log.targets if (t.noise_multiplier, t.delta) == (sigma, delta)]
        if targets and not own:
            epsilon = min(epsilon, targets[-1].epsilon)
        return Account(history, epsilon, None)


def _compute_once(epsilons: SharedResults) -> None:
    """Opacus takes seconds to calibrate its noise, and every run asks it the same questions."""
    from opacus.accountants import PRVAccountant, RDPAccountant

    def remembering(kind: type[Any]) -> None:
        original = kind.get_epsilon

        @wraps(original)
        def get_epsilon(accountant: Any, *args: Any, **keywords: Any) -> Any:
            key = None
            with suppress(Exception):
                question = kind.__name__, vars(accountant), args, keywords
                key = hashlib.sha256(pickle.dumps(question)).digest()
            if key is None or type(accountant) is not kind:  # A subclass may look at anything.
                return original(accountant, *args, **keywords)
            if (epsilon := epsilons.get(key)) is None:
                epsilons.put(key, epsilon := original(accountant, *args, **keywords))
            return epsilon

        kind.get_epsilon = get_epsilon

    remembering(PRVAccountant)
    remembering(RDPAccountant)
