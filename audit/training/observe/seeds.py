"""Notes when randomness comes from torch's default generator, still as the system seeded it.

That is the usual case, and the only one that is known without a second run of the script.
"""

from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpaudit.audit.training.observe.loaders import Pass

_MARK = "_dpaudit_coins_from_system"


class Seeds:
    """Made as soon as torch is imported, before the script can have seeded it."""

    def __init__(self) -> None:
        self._from_system = torch.initial_seed()

    @property
    def untouched(self) -> bool:
        """Whether the default generator still has its first seed."""
        return torch.initial_seed() == self._from_system

    def attach(self) -> None:
        draw = _BaseDataLoaderIter._next_index

        def noting(iterator: Any) -> Any:
            before = torch.get_rng_state()
            index = draw(iterator)  # type: ignore[no-untyped-call]
            if not self.untouched or not torch.equal(before, torch.get_rng_state()):
                setattr(iterator, _MARK, self.untouched)
            return index

        setattr(_BaseDataLoaderIter, "_next_index", noting)  # noqa: B010

    @staticmethod
    def coins_from_system(current: Pass) -> bool:
        return getattr(current.iterator(), _MARK, False)
