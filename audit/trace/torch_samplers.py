"""Takes torch's draws from the tape. Import it only once the target has imported torch."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dpaudit.audit.trace import distributions as known
from dpaudit.audit.trace.distributions import Distribution
from dpaudit.audit.trace.tape import playing


class OwnedDraws(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees every operator that torch marks as random, whichever function calls it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first operator imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tape = kwargs or {}, playing()
        if tape is None or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        site = tape.site()
        with tape.paused():
            result = func(*args, **kwargs)
            if site is None:
                return result
            given = dict(zip((one.name for one in func._schema.arguments), args, strict=False))
            name = func.overloadpacket.__name__.removesuffix("_like").rstrip("_")
            if (described := _described(name, result, given | kwargs)) is None:
                tape.unseen.add((f"torch's {name}", site))
                return result
            if result.is_floating_point() and result.numel() and result.flatten()[0] % 1:
                tape.marks.append((site, (name, *result.flatten()[:3].tolist())))
            distribution, location, scale = described
            values = tape.draw(site, distribution, tuple(result.shape), location, scale).result
            if name == "randperm":
                values = np.argsort(values, kind="stable").astype(np.float64)
            return result.copy_(torch.from_numpy(values.reshape(result.shape).copy()))


def _described(name: str, result: Any, given: Any) -> tuple[Distribution, Any, Any] | None:
    """The distribution, its location and its scale."""
    if name in ("normal", "randn"):
        return known.GAUSSIAN, _array(given.get("mean", 0.0)), _array(given.get("std", 1.0))
    if name in ("uniform", "rand"):
        low, high = given.get("from", 0.0), given.get("to", 1.0)
        uniform = known.UNIFORM if result.dtype == torch.float64 else known.SINGLE_UNIFORM
        return uniform, low, high - low
    if name == "exponential":
        return known.EXPONENTIAL, 0.0, 1 / given.get("lambd", 1.0)
    if name == "randperm":
        return known.SHUFFLE, 0.0, 1.0
    if name == "multinomial" and given["self"].ndim == 1 and result.numel() == 1:
        return known.choice(_array(given["self"])), 0.0, 1.0
    return None


def _array(value: Any) -> Any:
    return value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value


def laplace_stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    """torch makes this noise from a uniform in single precision, which hides its tails."""

    @wraps(original)
    def rsample(self: Any, sample_shape: Any = ()) -> Any:
        tape = playing()
        if tape is None or (site := tape.site()) is None:
            return original(self, sample_shape)
        with tape.paused():
            like = original(self, sample_shape)
            tape.marks += [(site, ("laplace", *like.flatten()[:3].tolist()))] * bool(like.numel())
            shape = tuple(like.shape)
            draw = tape.draw(site, known.LAPLACE, shape, _array(self.loc), _array(self.scale))
            return torch.from_numpy(draw.result.reshape(shape).copy()).to(like)

    return rsample
