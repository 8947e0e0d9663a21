"""Listens to Opacus's accountants and optimizers."""

import copy
import dis
import inspect
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from types import CodeType, FrameType
from typing import Any

from dpaudit.audit.training.watch.hooks import script_frames, users_frame, users_line
from dpaudit.audit.training.watch.log import (
    AccountedStep,
    CalibratedTarget,
    EpsilonReading,
    OptimizerSetting,
    RunLog,
)

Position = list[tuple[int, int]]
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
# A script may read ε at every step, and holds on to the last few at most.
_READINGS_KEPT = 64


class Accountants:
    """Logs each step that is recorded, each ε that is read, and each ε that is calibrated for."""

    def __init__(self, log: RunLog, settle: Callable[[], object]) -> None:
        self._log, self._settle = log, settle
        self.entries: list[AccountedStep] = []
        self.listening = True
        self._last_step: Position = []
        self._unplaced: list[tuple[EpsilonReading, Position]] = []
        self._returned: deque[tuple[object, EpsilonReading]] = deque(maxlen=_READINGS_KEPT)
        self._first_printed: dict[tuple[int, int], int] = {}

    def attach(self) -> None:
        from opacus import accountants
        from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

        self._after(DPTensorFastGradientClipping, "__init__", self._made_loss)
        base = accountants.IAccountant
        kinds = [base]
        for kind in kinds:
            kinds += kind.__subclasses__()
            self._listen_to(kind)
        base.__init_subclass__ = classmethod(self._listen_to)

    def _listen_to(self, kind: type) -> None:
        listeners: dict[str, Callable[..., None]] = {
            "__init__": self._created,
            "step": self._stepped,
            "get_epsilon": self._read,
        }
        for name, listener in listeners.items():
            if inspect.isfunction(vars(kind).get(name)):
                self._after(kind, name, listener)

    def note_step(self) -> None:
        """A reading is in the loop unless the code runs straight on from step to it to step."""
        self._last_step = _position()
        for reading, position in self._unplaced:
            reading.in_loop |= not _precedes(position, self._last_step)
        self._unplaced.clear()

    def note_printing(self) -> None:
        """The statement that prints may read an ε itself, or name a variable that holds one."""
        if not self._returned or (frame := users_frame()) is None:
            return
        steps = len(self._log.steps)
        if self._first_printed.setdefault((id(frame.f_code), frame.f_lasti), steps) != steps:
            return  # A progress message.
        names, offsets = _statement(frame.f_code, frame.f_lasti)
        variables = frame.f_globals | dict(frame.f_locals)
        named = {id(variables[name]) for name in names if name in variables}
        places = {(id(frame.f_code), offset) for offset in offsets}
        printed = [reading for epsilon, reading in self._returned if id(epsilon) in named]
        printed += [one for one, position in self._unplaced if not places.isdisjoint(position)]
        for reading in printed:
            reading.printed_after = steps

    def _after(self, kind: type, name: str, listener: Callable[..., None]) -> None:
        method = getattr(kind, name)
        signature = inspect.signature(method)

        @wraps(method)
        def wrapped(accountant: Any, *arguments: Any, **keywords: Any) -> Any:
            # An accountant may call its parent class, or another accountant.
            listening, self.listening = self.listening, False
            try:
                result = method(accountant, *arguments, **keywords)
            finally:
                self.listening = listening
            if listening:
                given = signature.bind(accountant, *arguments, **keywords)
                given.apply_defaults()
                # The script's own accountant need not name its arguments as Opacus's do.
                with suppress(LookupError, AttributeError, TypeError):
                    listener(accountant, keywords | given.arguments, result)
            return result

        setattr(kind, name, wrapped)

    def _made_loss(self, loss: Any, given: dict[str, Any], result: None) -> None:
        is_column = loss.loss_per_sample.ndim > 1
        self._log.column_loss = (self._log.column_loss or users_line()) if is_column else None

    def _created(self, accountant: Any, given: dict[str, Any], result: None) -> None:
        if _calibration() is None:
            self._log.accountants.append((len(self._log.steps), accountant))

    def _stepped(self, accountant: Any, given: dict[str, Any], result: None) -> None:
        self.entries.append(
            AccountedStep(accountant, float(given["noise_multiplier"]), float(given["sample_rate"]))
        )

    def _read(self, accountant: Any, given: dict[str, Any], epsilon: float) -> None:
        self._settle()
        steps, delta = len(self._log.steps), float(given["delta"])
        if (frame := _calibration()) is not None:
            target = float(frame.f_locals["target_epsilon"])
            if epsilon <= target:
                sigma, _, length = accountant.history[0]
                self._log.targets.append(CalibratedTarget(steps, target, delta, sigma, length))
            return
        reading = EpsilonReading(
            steps, accountant, list(accountant.history), delta, float(epsilon), users_line()
        )
        position = _position()
        reading.in_loop = bool(self._last_step) and not _precedes(self._last_step, position)
        self._log.readings.append(reading)
        self._returned.append((epsilon, reading))
        self._unplaced.append((reading, position))


def epsilon_of(accountant: Any, history: list[Any], delta: float) -> float | None:
    """What the accountant reports for this history, or None if it fails."""
    if not history:
        return 0.0
    twin = copy.copy(accountant)
    twin.history = list(history)
    try:
        return float(twin.get_epsilon(delta))
    except Exception:
        return None


def setting_of(inner: object) -> OptimizerSetting | None:
    """That of the Opacus optimizer which is now calling `inner`, if one is."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(12):
        if frame is None:
            break
        outer = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if is_private_optimizer(outer) and outer.original_optimizer is inner:  # type: ignore[union-attr]
            return _setting(outer)
        frame = frame.f_back
    return None


def is_private_optimizer(optimizer: object) -> bool:
    opacus = sys.modules.get("opacus.optimizers")
    return opacus is not None and isinstance(optimizer, opacus.DPOptimizer)


def _setting(optimizer: Any) -> OptimizerSetting:
    divisor = optimizer.expected_batch_size if optimizer.loss_reduction == "mean" else 1
    return OptimizerSetting(
        float(optimizer.noise_multiplier), float(optimizer.max_grad_norm), divisor or 1
    )


def _calibration() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        inside = frame.f_globals.get("__name__") == "opacus.accountants.utils"
        if inside and frame.f_code.co_name == "get_noise_multiplier":
            return frame
        frame = frame.f_back
    return None


@cache
def _statement(code: CodeType, call: int) -> tuple[set[Any], range]:
    """The names that a call and its arguments load, and the offsets of their instructions."""
    first, last, *_ = list(code.co_positions())[call // 2]
    lines = range(first or 0, (last or 0) + 1)
    own = [one for one in dis.get_instructions(code) if one.positions and one.positions[0] in lines]
    names = {one.argval for one in own if one.opname.startswith(_LOADS)}
    return names, range(min((one.offset for one in own), default=call), call + 1)


def _position() -> Position:
    return [(id(frame.f_code), frame.f_lasti) for frame in script_frames()]


def _precedes(first: Position, second: Position) -> bool:
    """Whether `second` lies further on in the code, where the two stacks part."""
    for (code, offset), (other_code, other_offset) in zip(first, second, strict=False):
        if code != other_code or offset != other_offset:
            return code == other_code and offset < other_offset
    return False
