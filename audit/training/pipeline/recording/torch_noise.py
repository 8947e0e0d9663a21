"""torch's noise, as tensors that tell the recorder what is done with them."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpaudit.audit.training.pipeline.recording.following import Lineage, Operation
from dpaudit.audit.training.pipeline.recording.log import SiteKind
from dpaudit.audit.training.pipeline.recording.numpy_noise import followed, lineage_of
from dpaudit.audit.training.pipeline.recording.recorder import Recorder, active

_NAMES = {
    Operation.ADD: "add radd iadd sub rsub isub subtract",
    Operation.SCALE: "mul rmul imul multiply div truediv itruediv idiv divide true_divide",
    Operation.REARRANGE: "neg view view_as reshape reshape_as flatten unflatten ravel squeeze "
    "unsqueeze contiguous clone detach data to type type_as float double half bfloat16 cpu cuda "
    "getitem setitem copy split chunk unbind narrow select stack cat concat concatenate roll flip "
    "sum mean cumsum diff t T transpose permute expand expand_as deepcopy numpy array item",
    Operation.PRODUCT: "matmul rmatmul mm mv einsum tensordot linalg_solve linalg_solve_triangular",
    Operation.COMPARE: "lt le gt ge less greater",
}
_OPERATIONS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__")
_LISTS = ("_foreach_add", "_foreach_sub", "_foreach_mul", "_foreach_div")


def carry(tensor: Any, lineage: Lineage | None) -> Any:
    """The same tensor, now with that lineage. Its class changes, so aliases see it too."""
    if type(tensor) is FollowedTensor:
        tensor.__class__ = Tensor  # type: ignore[assignment]
        vars(tensor).pop("lineage", None)
    if lineage and type(tensor) is Tensor and tensor.is_floating_point() and is_concrete(tensor):
        tensor.__class__ = FollowedTensor
        vars(tensor)["lineage"] = lineage
    return tensor


def is_concrete(tensor: Tensor) -> bool:
    """Whether it has values, which it has not inside `vmap`."""
    return not tensor.is_meta and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def flat_array(tensor: Tensor) -> Any:
    """Flat, in the form that the recorder takes."""
    wide = tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()
    return wide.numpy(force=True).reshape(-1)


class FollowedTensor(Tensor):
    """Noise, or uniform draws that may become coins."""

    lineage: Lineage | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        kwargs = dict(kwargs or {})
        if name.startswith(_LISTS) and not name.startswith("_foreach_addc"):
            return _one_by_one(name.removeprefix("_foreach_"), args, kwargs)
        if name == "__deepcopy__":
            return args[0].detach().clone()
        if name in ("__reduce_ex__", "requires_grad_", "__repr__"):
            carry(args[0], None)
        with torch._C.DisableTorchFunctionSubclass():
            if (recorder := active()) is None:
                return func(*args, **kwargs)
            with recorder.paused():
                args = (*args, kwargs.pop("other")) if "other" in kwargs else args
                return _applied(recorder, name, partial(func, **kwargs), args)


def _one_by_one(name: str, args: Any, keywords: Any) -> Any:
    others = args[1] if isinstance(args[1], list | tuple) else [args[1]] * len(args[0])
    return [getattr(a, name)(b, **keywords) for a, b in zip(args[0], others, strict=True)]


def _applied(recorder: Recorder, name: str, call: Any, args: Any) -> Any:
    given = [one for each in args for one in (each if isinstance(each, list | tuple) else [each])]
    lineages = list(filter(None, map(lineage_of, given)))
    operation = _OPERATIONS.get(name.strip("_"), Operation.OTHER)
    in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    at = int(bool(args) and lineage_of(args[0]) is None)
    if (
        len(args) == 2
        and operation in (Operation.ADD, Operation.COMPARE)
        and len(lineages) == 1
        and lineage_of(args[at])
        and _fit(args[at], args[1 - at])
    ):
        if operation is Operation.ADD and lineages[0].is_noise:
            return _added(recorder, call, list(args), at, in_place, "sub" in name)
        if operation is Operation.COMPARE and lineages[0].first.kind is SiteKind.UNIFORM:
            return _tossed(recorder, call(*args), args, at, low=("l" in name) != at)
    result = call(*args)
    results = [args[0]] if in_place else result if isinstance(result, list | tuple) else [result]
    tensors = [one for one in results if isinstance(one, Tensor)]
    if not lineages or not (tensors or name in ("numpy", "__array__", "item")):
        return result
    if (operation is Operation.SCALE and at and "div" in name) or name.endswith("_like"):
        return result
    others = [one.numel() for one in given if isinstance(one, Tensor) and not lineage_of(one)]
    size = tensors[0].numel() if tensors else args[0].numel()
    lineage = recorder.follow(operation, lineages, others, size)
    for tensor in tensors:
        carry(tensor, lineage)
        if in_place and lineage and (whole := tensor._base) is not None:
            both = [lineage, *filter(None, [lineage_of(whole)])]
            carry(whole, recorder.follow(Operation.REARRANGE, both, (), whole.numel()))
    return result if tensors else followed(result, lineage)


def _fit(noise: Tensor, other: Any) -> bool:
    """Whether each value of the result would get a draw of its own."""
    if not isinstance(other, Tensor):
        return isinstance(other, int | float)
    return is_concrete(other) and math.prod(_shape_of_sum(noise, other)) == noise.numel()


def _shape_of_sum(one: Tensor, other: Tensor) -> tuple[int, ...]:
    return one.shape if one.shape == other.shape else np.broadcast_shapes(one.shape, other.shape)


def _added(
    recorder: Recorder, call: Any, args: list[Any], at: int, in_place: bool, subtracts: bool
) -> Any:
    noise, other, lineage = args[at], args[1 - at], args[at].lineage
    value = other if isinstance(other, Tensor) else noise.new_tensor(other)
    value = value if value.shape == noise.shape else value.expand(_shape_of_sum(noise, value))
    values = flat_array(noise)
    if (alpha := call.keywords.get("alpha", 1)) not in (0, 1):
        values = values * float(alpha if at else 1 / alpha)
    held, after = recorder.add(lineage, -values if subtracts else values, flat_array(value))
    if recorder.muted:
        args[at] = noise.zero_() if in_place and not at else torch.zeros_like(noise)
    if held is not None:
        held = torch.from_numpy(held).reshape(value.shape).to(value.device, noise.dtype)
        if in_place and at:
            other.data.copy_(held)
        elif value.requires_grad:
            args[1 - at] = held + (value - value.detach())
        else:
            args[1 - at] = held.to(value.dtype) if value.is_floating_point() else held
    return carry(call(*args), after)


def _tossed(recorder: Recorder, fallen: Tensor, args: Any, at: int, *, low: bool) -> Tensor:
    values, other = args[at], args[1 - at]
    limit = flat_array(other) if isinstance(other, Tensor) else other
    levels = flat_array(values).reshape(values.shape)
    mask = recorder.toss_below(values.lineage, levels, limit, fallen.cpu().numpy(), low)
    return torch.as_tensor(mask).to(fallen.device)


def converting(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that makes a tensor of another library's array."""

    @wraps(original)
    def convert(*args: Any, **keywords: Any) -> Any:
        result = original(*args, **keywords)
        lineage = lineage_of(args[0]) if args else None
        return carry(result, lineage) if lineage and not result.requires_grad else result

    return convert
