"""Keeps what one run of an audit has computed, so that the later ones need not."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any


class SharedResults:
    """Make it before the script starts, whose copy of its folder would hide the file."""

    def __init__(self, file: Path) -> None:
        self._stream, self._known = file.open("a+b", 0), dict[Any, Any]()
        with file.open("rb") as earlier, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._known.update(pickle.load(earlier))

    def get(self, key: Any) -> Any:
        return self._known.get(key)

    def put(self, key: Any, value: Any) -> None:
        self._stream.write(pickle.dumps({key: value}))
