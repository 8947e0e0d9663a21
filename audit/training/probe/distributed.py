"""Lets copies of a script run that has set up `torch.distributed` for one process."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import distributed

# Freeing one would wait for threads that a fork has left behind.
_REPLACED: list[Any] = []


def forgo_backends() -> None:
    """In a fork: gloo's threads are gone, and with one process there is nothing to exchange."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    fake = _c10d().FakeProcessGroup
    kind = distributed.ProcessGroup.BackendType.CUSTOM
    for group in distributed.distributed_c10d._world.pg_map:
        for device in group._device_types:
            _REPLACED.append(group._get_backend(device))
            create = getattr(fake, "_create_internal", fake)
            group._register_backend(device, kind, create(0, 1))
        group._set_default_backend(kind)


def forgo_reduction(models: Iterable[torch.nn.Module]) -> None:
    """DistributedDataParallel needs a result from each exchange, which the stand-in lacks."""
    for module in (module for model in models for module in model.modules()):
        if _REPLACED and isinstance(module, torch.nn.parallel.DistributedDataParallel):
            with suppress(RuntimeError):  # The script has a hook of its own.
                _c10d()._register_comm_hook(module.reducer, None, _unreduced)


def _c10d() -> Any:
    """The compiled part of `torch.distributed`, which some builds lack."""
    return vars(torch._C)["_distributed_c10d"]


def _unreduced(state: object, bucket: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def forgo_rendezvous() -> None:
    """In a second run: the real run's port or file may be taken, and no peer needs them."""
    if not distributed.is_available():
        return
    start = distributed.init_process_group

    def alone(*arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(start).bind(*arguments, **keywords).arguments
        given |= {"init_method": None, "store": _c10d().HashStore(), "rank": 0, "world_size": 1}
        start(**given)

    setattr(torch.distributed, "init_process_group", alone)  # noqa: B010
