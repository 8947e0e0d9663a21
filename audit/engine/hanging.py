"""Says on standard error which table the target hangs on."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar, Self

_POLLS = 4
_LONGER = 4


class Watchdog:
    """Watches the calls of one task, in whichever process runs it.

    Args:
        outline: Puts the table of a side into words.
    """

    patience: ClassVar[float] = 10.0
    """Seconds. It grows when a call that was reported returns, so a slow target is told of once."""

    def __init__(self, outline: Callable[[int], str]) -> None:
        self._outline = outline
        self._call: tuple[int, int | None] = 0, None
        self._stream = sys.stderr  # The target's own is silenced later.
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def calling(self, side: int) -> None:
        """A call on the table of this side starts."""
        self._call = self._call[0] + 1, side

    def _watch(self) -> None:
        seen, polls = self._call, 0
        while True:
            done = self._done.wait(Watchdog.patience / _POLLS)
            if done or self._call != seen:
                if polls >= _POLLS:
                    Watchdog.patience *= _LONGER
                if done:
                    return
                seen, polls = self._call, 0
            elif seen[1] is not None and (polls := polls + 1) == _POLLS:
                with suppress(OSError, ValueError):
                    print(
                        f"dpaudit: a call of the target has run for over {Watchdog.patience:g} s "
                        f"on {self._outline(seen[1])}. If it hangs, press Ctrl-C, and make it "
                        "return on such a table: whether it answers is an output too.",
                        file=self._stream,
                        flush=True,
                    )
