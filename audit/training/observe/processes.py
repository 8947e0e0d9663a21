"""Notices training that is spread over several processes, of which the audit watches one."""

import os
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessContext
from torch.optim import optimizer as optimizers


class Processes:
    """Those of `torch.distributed`, and forks of the script that take steps of their own."""

    def __init__(self, scratch: Path) -> None:
        self._mark, self._own = scratch / "trains-in-a-fork", os.getpid()
        self._most = 1

    def attach(self) -> None:
        optimizers.register_optimizer_step_pre_hook(self._stepping)
        real: Any = ProcessContext.__init__

        @wraps(real)
        def started(context: Any, processes: Any, *arguments: Any, **keywords: Any) -> None:
            self._most = max(self._most, 1 + len(processes))
            real(context, processes, *arguments, **keywords)

        setattr(ProcessContext, "__init__", started)  # noqa: B010

    def count(self) -> int:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._most = max(self._most, torch.distributed.get_world_size())
        return max(self._most, 1 + self._mark.exists())

    def _stepping(self, *arguments: Any) -> None:
        if os.getpid() == self._own:
            self.count()
        else:
            self._mark.touch()
