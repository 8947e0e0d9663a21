"""Keeps times and temporary names, which differ from run to run anyway, out of the outputs.

The script's own code gets a clock on which every run takes equally long. Times of day, and the
random names that it was handed, are then taken out of what it wrote.
"""

import builtins
import datetime
import itertools
import re
import secrets
import sys
import tempfile
import time
import timeit
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from types import ModuleType
from typing import Any, ClassVar

from dpaudit.audit.core.sources import is_users
from dpaudit.audit.runtime.patching import replaced

# Exact in binary and in microseconds, and not 0 when rounded to two decimals.
_TICK = 1 / 64
# A line that reads the clock this often may be waiting for it, so it gets the true time.
_POLLING = 10_000
_REPLACED = ("time", "timeit", "datetime", "uuid", "secrets")
_EPOCH = re.compile(r"(?<![\d.])(\d{10})(?:\d{3}){0,3}(?:\.\d+)?(?!\d)")
# Without colons, only a date or an underscore before it tells a time from a number.
_TIME_OF_DAY = re.compile(
    r"(?:(?<![\d.:])(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d{3,9})?)?"
    r"|(?<![\d.])20\d\d[-_.]?\d\d[-_.]?\d\d[-_T ]?"
    r"(\d\d)[-_.h]?(\d\d)(?:[-_.m]?(\d\d)(?:[._]?\d{6})?)?"
    r"|(?<=_)(\d\d)[-_]?(\d\d)[-_]?(\d\d))(?!\d)"
)
_HEX = re.compile(r"(?<![0-9a-f])[0-9a-f]{6}(?:-?[0-9a-f])*")
_ADDRESS = re.compile(r"(?<= at )0x[0-9a-f]+")


class Incidental:
    """The clock and the random names of one run."""

    _last_start: ClassVar[int] = 0

    def __init__(self, start: int = 0) -> None:
        self._began = time.time()
        # A second of its own, as a fresh interpreter would have, in case it seeds the noise.
        Incidental._last_start = max(int(self._began), Incidental._last_start + 1)
        self._start = start or Incidental._last_start
        self._reads: Counter[tuple[Any, int]] = Counter()
        self._waited = 0.0
        self._names: dict[str, str] = {}

    @contextmanager
    def applied(self, temporary: str) -> Iterator[None]:
        """Temporary files go to that folder meanwhile, and are numbered."""
        original = builtins.__import__

        def imported(name: str, namespace: Any = None, *args: Any, **keywords: Any) -> Any:
            module = original(name, namespace, *args, **keywords)
            importer = name in _REPLACED and namespace and namespace.get("__name__")
            if importer and is_users(sys.modules.get(importer)):
                return self._stand_ins.get(module, module)
            return module

        with (
            replaced(builtins, "__import__", imported),
            replaced(tempfile, "tempdir", temporary),
            replaced(tempfile, "_name_sequence", map("{:08x}".format, itertools.count())),
        ):
            yield

    def enter_process(self, name: str, number: int) -> None:
        """The script's children start one after another, and must not reuse its names."""
        self._waited += number * _TICK
        vars(tempfile)["_name_sequence"] = (f"{one:04x}{name}" for one in itertools.count())

    def removed_from(self, text: str) -> str:
        """With 0 in the place of each, so that a number stays a number."""
        seconds = self._seconds
        text = _TIME_OF_DAY.sub(self._without_time, text)
        text = _EPOCH.sub(lambda found: "0" if int(found[1]) in seconds else found[0], text)
        return _ADDRESS.sub("0", _HEX.sub(self._without_name, text) if self._names else text)

    def _without_name(self, found: re.Match[str]) -> str:
        digits = found[0].replace("-", "")
        return "0" if self._names.get(digits[:6], "").startswith(digits) else found[0]

    @cached_property
    def _seconds(self) -> set[int]:
        """Those of the run, on the true clock and on the script's."""
        length = int(max(time.time() - self._began, self._elapsed)) + 2
        starts = [int(self._began), *[self._start] * bool(self._reads)]
        return {start + later for start in starts for later in range(length)}

    def _without_time(self, found: re.Match[str]) -> str:
        hour, *rest = (int(part) for part in found.groups() if part)
        moments = [zone(at) for at in self._seconds for zone in (time.localtime, time.gmtime)]
        is_now = any([hour % 12, *rest] == [at[3] % 12, *at[4 : 4 + len(rest)]] for at in moments)
        # Hours and minutes alone are as likely to name a row, unless the script read the clock.
        return "0" if is_now and (len(rest) > 1 or self._reads) else found[0]

    @property
    def _elapsed(self) -> float:
        return len(self._reads) * _TICK + self._waited

    def _now(self, depth: int = 1) -> float:
        """It advances once for each line that reads it, so it does not count the records."""
        frame = sys._getframe(depth)
        self._reads[line := (frame.f_code, frame.f_lineno)] += 1
        if self._reads[line] > _POLLING:
            self._waited = max(self._waited, time.time() - self._began)
        return self._start + self._elapsed

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        self._waited += seconds

    def _noted(self, make: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        name = make(*args, **keywords)
        digits = str(name).replace("-", "")
        self._names[digits[:6]] = digits
        return name

    @cached_property
    def _stand_ins(self) -> dict[ModuleType, ModuleType]:
        def since_start() -> float:
            return self._now(2) - self._start

        clocks: dict[str, Any] = {"time": self._now, "sleep": self._sleep}
        clocks["time_ns"] = lambda: int(self._now(2) / _TICK) * int(_TICK * 1e9)
        for name in ("perf_counter", "monotonic", "process_time"):
            clocks[name] = since_start
            clocks[f"{name}_ns"] = lambda: int((self._now(2) - self._start) * 1e9)
        changes = {
            time: clocks,
            timeit: {"default_timer": since_start},
            datetime: {"datetime": _datetime_at(partial(self._now, 2))},
            uuid: {name: partial(self._noted, vars(uuid)[name]) for name in ("uuid1", "uuid4")},
            secrets: {"token_hex": partial(self._noted, secrets.token_hex)},
        }
        copies = {module: ModuleType(module.__name__) for module in changes}
        for module, copy in copies.items():
            vars(copy).update(vars(module), **changes[module])
        return copies


def _datetime_at(clock: Callable[[], float]) -> type:
    """A class that passes for `datetime`, and makes true ones."""
    true = datetime.datetime

    class Kind(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, true)

    return Kind(
        "datetime",
        (true,),
        {
            "__new__": lambda _, *args, **keywords: true(*args, **keywords),
            "now": staticmethod(lambda tz=None: true.fromtimestamp(clock(), tz)),
            "today": staticmethod(lambda: true.fromtimestamp(clock())),
            "utcnow": staticmethod(
                lambda: true.fromtimestamp(clock(), datetime.UTC).replace(tzinfo=None)
            ),
        },
    )
