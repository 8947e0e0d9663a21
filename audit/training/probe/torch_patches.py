"""What trials change in torch: seeds control its noise, dropout is off, and precision is noted."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dpaudit.audit.training.arrays import tensors_in

_GAUSSIANS = [(torch, "randn"), (torch, "randn_like"), (torch, "normal"), (torch.Tensor, "normal_")]
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


@contextmanager
def stirred_noise(seed: Callable[[], int | None]) -> Iterator[None]:
    """Equal generator states still give equal noise, but only within the trial of one `seed`."""

    def stirring(draw: Callable[..., Any]) -> Callable[..., Any]:
        def stirred(*arguments: Any, **keywords: Any) -> Any:
            if (salt := seed()) is not None:
                given = keywords.get("generator")
                defaults = torch.default_generator, *torch.cuda.default_generators
                for generator in defaults if given is None else [given]:
                    state = generator.get_state().numpy().data
                    generator.manual_seed(zlib.crc32(state, salt % 2**32))
            return draw(*arguments, **keywords)

        return stirred

    with ExitStack() as stack:
        for owner, name in _GAUSSIANS:
            stack.enter_context(mock.patch.object(owner, name, stirring(getattr(owner, name))))
        yield


@contextmanager
def no_dropout(models: Sequence[torch.nn.Module] = ()) -> Iterator[None]:
    """Clipping must hold for every mask, so trials use the one that drops nothing.

    Otherwise one more record would shift the other records' masks, and the noise.
    """
    attention = functional.scaled_dot_product_attention

    def attend(*arguments: Any, **keywords: Any) -> Any:
        keywords.pop("dropout_p", None)
        return attention(
            *arguments[:4], *([0.0] if arguments[4:] else []), *arguments[5:], **keywords
        )

    with ExitStack() as stack:
        for name in _DROPOUTS:
            stack.enter_context(mock.patch.object(functional, name, _unchanged))
        stack.enter_context(mock.patch.object(functional, "scaled_dot_product_attention", attend))
        for module in (module for model in models for module in model.modules()):
            if isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention):
                stack.enter_context(mock.patch.object(module, "dropout", 0.0))
        yield


def _unchanged(input: Any, *arguments: Any, **keywords: Any) -> Any:
    return input


@contextmanager
def noting_autocast(note: Callable[[torch.dtype], None]) -> Iterator[None]:
    """Passes on the types that autocast computes in, now or meanwhile."""
    enter = torch.autocast.__enter__

    def look() -> None:
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                note(torch.get_autocast_dtype(device))

    def entering(autocast: Any) -> Any:
        entered = enter(autocast)  # type: ignore[no-untyped-call]
        look()
        return entered

    look()
    with mock.patch.object(torch.autocast, "__enter__", entering):
        yield


class NotFinite(TorchFunctionMode):
    """Notes the number of each operation that is given infinities or NaN."""

    def __init__(self, places: set[tuple[int, str]]) -> None:
        self._places, self._operations = places, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._operations += 1
        for tensor in tensors_in(args):
            # Inside vmap, a tensor has no single value.
            with suppress(RuntimeError):
                if not tensor.detach().isfinite().all():
                    self._places.add((self._operations, "NaN" if tensor.isnan().any() else "inf"))
        return func(*args, **(kwargs or {}))
