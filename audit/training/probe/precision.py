"""How coarsely a step computes, since rounding alone moves a clip norm a little."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch


def rounding_of(types: Iterable[torch.dtype]) -> float:
    """The share by which arithmetic in the coarsest of these types may move a clip norm."""
    gaps = (torch.finfo(one).eps for one in types if one.is_floating_point)
    # A norm, a factor and a product are each rounded, and the canary that gains most is chosen.
    return 5 * max(gaps, default=0.0)


@contextmanager
def noting_autocast(types: set[torch.dtype]) -> Iterator[None]:
    """Adds to `types` those that autocast computes in, now or meanwhile."""
    enter = torch.autocast.__enter__

    def note() -> None:
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                types.add(torch.get_autocast_dtype(device))

    def entering(autocast: Any) -> Any:
        entered = enter(autocast)  # type: ignore[no-untyped-call]
        note()
        return entered

    note()
    with mock.patch.object(torch.autocast, "__enter__", entering):
        yield
