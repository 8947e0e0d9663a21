"""How long work tells its progress, without knowing who listens."""

from typing import Protocol


class Progress(Protocol):
    """Called often. `total` is None while the amount of work is unknown."""

    def __call__(self, stage: str, done: float, total: float | None, /) -> None: ...


def silent(stage: str, done: float, total: float | None, /) -> None:
    """The Python API's default: tell nobody."""
