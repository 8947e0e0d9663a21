"""Tells whether a step met numbers that are not finite, even if it then hid them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode

from dpaudit.audit.training.nesting import tensors_in


class Overflows(TorchFunctionMode):
    """Notes where operations meet infinities or NaN. Masks hold some, so compare two runs."""

    def __init__(self) -> None:
        self.places: set[tuple[int, str]] = set()
        self._operations = 0

    @contextmanager
    def noting(self) -> Iterator[None]:
        with self, np.errstate(all="call", under="ignore", call=self._note):
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._operations += 1
        for tensor in tensors_in(args):
            # Inside vmap, a tensor has no single value.
            with suppress(RuntimeError):
                if not tensor.detach().isfinite().all():
                    self._note("NaN" if tensor.isnan().any() else "infinity")
        return func(*args, **(kwargs or {}))

    def _note(self, error: str, flag: int = 0) -> None:
        self.places.add((self._operations, error))
