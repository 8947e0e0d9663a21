"""Listens to Opacus's accountants and optimizers."""

import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import FrameType
from typing import Any

from dpaudit.audit.training.observe.inventory import script_frames
from dpaudit.audit.training.observe.log import Entry, Log, Reading, Setting, Target

Position = list[tuple[int, int]]


class Accountants:
    """Logs each step that is recorded, each ε that is read, and each ε that is calibrated for."""

    def __init__(self, log: Log, settle: Callable[[], object]) -> None:
        self._log, self._settle = log, settle
        self.entries: list[Entry] = []
        self.listening = True
        self._last_step: Position = []
        self._unplaced: list[tuple[Reading, Position]] = []

    def attach(self) -> None:
        from opacus import accountants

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

    def _created(self, accountant: Any, given: dict[str, Any], result: None) -> None:
        if _calibration() is None:
            self._log.accountants.append((len(self._log.steps), accountant))

    def _stepped(self, accountant: Any, given: dict[str, Any], result: None) -> None:
        self.entries.append(
            Entry(accountant, float(given["noise_multiplier"]), float(given["sample_rate"]))
        )

    def _read(self, accountant: Any, given: dict[str, Any], epsilon: float) -> None:
        self._settle()
        steps, delta = len(self._log.steps), float(given["delta"])
        if (frame := _calibration()) is not None:
            target = float(frame.f_locals["target_epsilon"])
            if epsilon <= target:
                self._log.targets.append(Target(steps, target, delta, accountant.history[0][0]))
            return
        reading = Reading(steps, accountant, list(accountant.history), delta, float(epsilon))
        position = _position()
        reading.in_loop = bool(self._last_step) and not _precedes(self._last_step, position)
        self._log.readings.append(reading)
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


def setting_of(inner: object) -> Setting | None:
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


def _setting(optimizer: Any) -> Setting:
    divisor = optimizer.expected_batch_size if optimizer.loss_reduction == "mean" else 1
    return Setting(float(optimizer.noise_multiplier), float(optimizer.max_grad_norm), divisor or 1)


def _calibration() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        inside = frame.f_globals.get("__name__") == "opacus.accountants.utils"
        if inside and frame.f_code.co_name == "get_noise_multiplier":
            return frame
        frame = frame.f_back
    return None


def _position() -> Position:
    return [(id(frame.f_code), frame.f_lasti) for frame in script_frames()]


def _precedes(first: Position, second: Position) -> bool:
    """Whether `second` lies further on in the code, where the two stacks part."""
    for (code, offset), (other_code, other_offset) in zip(first, second, strict=False):
        if code != other_code or offset != other_offset:
            return code == other_code and offset < other_offset
    return False
