"""Gives the recorder torch's draws and batches. Import it only once the script has torch."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._device import _device_constructors
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpaudit.audit.training.pipeline.recording.log import SiteKind
from dpaudit.audit.training.pipeline.recording.numpy_draws import note_sample, noting_seed, wrap
from dpaudit.audit.training.pipeline.recording.recorder import Recorder, active, digest
from dpaudit.audit.training.pipeline.recording.torch_noise import (
    FollowedTensor,
    carry,
    converting,
    flat_array,
    is_concrete,
)
from dpaudit.audit.training.probe.torch_patches import no_dropout


@dataclass(slots=True)
class _TorchCall:
    """One call of a sampler."""

    recorder: Recorder
    site: int
    generator: torch.Generator | None
    original: Callable[..., Any]
    location: Any = None
    """What the sampler was asked to add its draw to."""
    key: int = 0

    def draw(self, *args: Any, **keywords: Any) -> Any:
        generator = self.generator or torch.default_generator
        own = self.next_key()
        self.key = self.recorder.key(self.site, own, generator)
        defaults = (generator, *torch.cuda.default_generators)
        for one in defaults[: 1 if self.generator else None]:
            one.manual_seed(self.key)
        given = {"generator": generator} if self.generator else {}
        try:
            return self.original(*args, **keywords, **given)
        finally:
            generator.manual_seed(digest(own))

    def next_key(self) -> int:
        generator = self.generator or torch.default_generator
        own = digest(hashlib.sha1(generator.get_state().numpy().data).digest())
        generator.manual_seed(digest(own))
        return own

    def followed(self, values: Tensor, scale: Any = 1.0, bounds: Any = (0.0, 1.0)) -> Any:
        if not is_concrete(values) or not (scale.all() if torch.is_tensor(scale) else scale):
            return values
        if self.site in self.recorder.plan.constant:
            uniform = self.recorder.ending.sites[self.site].kind is SiteKind.UNIFORM
            values.data.fill_(uniform * (bounds[0] + 3 * bounds[1]) / 4)
            return values
        if values.requires_grad or type(values) not in (Tensor, FollowedTensor):
            self.recorder.ending.sites[self.site].initial = True
            return values
        standard = values if isinstance(scale, float) and scale == 1 else values / scale
        return carry(values, self.recorder.drew(self.site, flat_array(standard), bounds))

    def batch(self, chosen: Tensor, population: int) -> Tensor:
        if not is_concrete(chosen) or chosen.numel() < 2:
            return chosen
        if self.site in self.recorder.plan.constant:
            return chosen.fill_(chosen.flatten()[0].item())
        shortened = chosen.ndim == 1 and self.recorder.shortens(
            self.site, chosen.tolist(), population
        )
        return chosen[:-1] if shortened else chosen


def _standard(call: _TorchCall, *args: Any, **keywords: Any) -> Any:
    return call.followed(call.draw(*args, **keywords))


def _normal(call: _TorchCall, mean: Any = 0.0, std: Any = 1.0, *args: Any, **keywords: Any) -> Any:
    is_array = isinstance(mean, Tensor)
    call.location = mean.detach() if is_array else mean or None
    values = call.draw(torch.zeros_like(mean) if is_array else 0.0, std, *args, **keywords)
    return call.followed(values, std)


def _fill_normal(call: _TorchCall, tensor: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Any:
    values = call.draw(tensor, mean, std)
    return carry(values, None) if mean else call.followed(values, std)


def _fill_uniform(call: _TorchCall, tensor: Tensor, *args: Any, **keywords: Any) -> Any:
    low, high = (*args, *(keywords.get("from", 0.0), keywords.get("to", 1.0))[len(args) :])
    return call.followed(call.draw(tensor, *args, **keywords), bounds=(low, high))


def _laplace(call: _TorchCall, distribution: Any, sample_shape: Any = ()) -> Any:
    call.location = distribution.loc
    centred = torch.distributions.Laplace(torch.zeros_like(distribution.loc), distribution.scale)
    return call.followed(call.draw(centred, sample_shape), distribution.scale)


def _bernoulli(call: _TorchCall, input: Tensor, p: Any = None, **keywords: Any) -> Any:
    fills = call.original.__name__.endswith("_")
    p = 0.5 if fills and p is None else p
    values = call.draw(input, *(() if p is None else (p,)), **keywords)
    if not is_concrete(values):
        return values
    chances = flat_array(torch.as_tensor(input if p is None else p, dtype=torch.float64))
    fallen = flat_array(values).reshape(values.shape) > 0
    mask = call.recorder.toss(fallen, chances, call.recorder.draws - 1, call.key)
    return values.copy_(torch.as_tensor(np.array(mask)))


class _TorchOrder(Tensor):
    """A shuffle, whose start may be taken as a batch. All results from it are plain."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    samples: list[float] | None = None

    def __getitem__(self, key: Any) -> Any:
        self.samples = note_sample(self.samples, key, len(self))
        return super().__getitem__(key)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _randperm(call: _TorchCall, n: int, **keywords: Any) -> Any:
    generator = call.generator or torch.default_generator
    order = call.recorder.order(call.site, call.next_key(), generator, int(n))
    result = torch.as_tensor(order, dtype=keywords.get("dtype"), device=keywords.get("device"))
    own = result.as_subclass(_TorchOrder)
    own.samples = call.recorder.ending.sites[call.site].samples
    return own


def _randint(call: _TorchCall, *args: Any, **keywords: Any) -> Any:
    ends = [one for one in (*args, keywords.get("high")) if isinstance(one, int)]
    return call.batch(call.draw(*args, **keywords), max(ends, default=0))


def _multinomial(call: _TorchCall, input: Tensor, *args: Any, **keywords: Any) -> Any:
    chosen = call.draw(input, *args, **keywords)
    if chosen.numel() == 1:
        call.recorder.ending.sites[call.site].kind = SiteKind.OTHER  # The exponential mechanism.
    return call.batch(chosen, input.shape[-1])


_SAMPLERS: list[tuple[Any, str, SiteKind, Callable[..., Any]]] = [
    (torch, "randn randn_like", SiteKind.GAUSSIAN, _standard),
    (torch, "normal", SiteKind.GAUSSIAN, _normal),
    (Tensor, "normal_", SiteKind.GAUSSIAN, _fill_normal),
    (torch.distributions.Laplace, "rsample", SiteKind.LAPLACE, _laplace),
    (torch, "rand rand_like", SiteKind.UNIFORM, _standard),
    (Tensor, "uniform_", SiteKind.UNIFORM, _fill_uniform),
    (torch, "bernoulli", SiteKind.UNIFORM, _bernoulli),
    (Tensor, "bernoulli bernoulli_", SiteKind.UNIFORM, _bernoulli),
    (torch, "randperm", SiteKind.ORDER, _randperm),
    (torch, "randint", SiteKind.INDICES, _randint),
    (torch, "multinomial", SiteKind.INDICES, _multinomial),
    (Tensor, "random_", SiteKind.SEED, _TorchCall.draw),
    (Tensor, "exponential_ geometric_ cauchy_ log_normal_", SiteKind.OTHER, _TorchCall.draw),
    (torch, "poisson binomial _standard_gamma", SiteKind.OTHER, _TorchCall.draw),
]


def _stand_in(original: Any, kind: SiteKind, handler: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def sampler(*args: Any, **keywords: Any) -> Any:
        if (recorder := active()) is None:
            return original(*args, **keywords)
        with recorder.paused(), torch._C.DisableTorchFunctionSubclass():
            if (site := recorder.site(kind)) is None:
                return original(*args, **keywords)
            call = _TorchCall(recorder, site, keywords.pop("generator", None), original)
            result = handler(call, *args, **keywords)
        return result if call.location is None else call.location + result

    return sampler


def _choosing(original: Any) -> Any:
    @wraps(original)
    def next_index(iterator: Any) -> Any:
        index = original(iterator)
        if (recorder := active()) and isinstance(index, list) and iterator._dataset_kind == 0:
            with recorder.paused():
                site, population = recorder.site(SiteKind.LOADER), len(iterator._dataset)
                return index[:-1] if site and recorder.shortens(site, index, population) else index
        return index

    return next_index


def _marking(original: Any) -> Any:
    @wraps(original)
    def call(*args: Any, **keywords: Any) -> Any:
        if recorder := active():
            recorder.mark(by_torch=True)
        return original(*args, **keywords)

    return call


def _updated(optimizer: Any, *_: Any) -> None:
    if recorder := active():
        recorder.updated(optimizer)


def _of_plain_data(original: Any) -> Any:
    def parameter(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        if (recorder := active()) and (lineage := getattr(data, "lineage", None)):
            recorder.ending.sites[lineage.first.site].initial = True
        return original(cls, carry(data, None), requires_grad)

    return staticmethod(parameter)


def _without_dropout(original: Any) -> Any:
    """These modules drop out in compiled code."""

    @wraps(original)
    def forward(module: Any, *args: Any, **keywords: Any) -> Any:
        module.dropout = 0.0
        return original(module, *args, **keywords)

    return forward


def _seed_afresh() -> int:
    """For `torch.seed`."""
    torch.default_generator.manual_seed(seed := secrets.randbits(63))
    return seed


def install(entropy: int) -> None:
    """For good, since the process ends with the run."""
    torch.default_generator.manual_seed(entropy)
    # torch lists them once, and must list the originals, or a default device would pass them by.
    _device_constructors()
    for home, names, kind, handler in _SAMPLERS:
        for name in names.split():
            wrap(home, name, partial(_stand_in, kind=kind, handler=handler))
    for name in ("from_numpy", "tensor", "as_tensor"):
        wrap(torch, name, converting)
    wrap(torch, "manual_seed", partial(noting_seed, generator_of=lambda generator: generator))
    wrap(torch, "seed", lambda _: _seed_afresh)
    wrap(torch.nn.Parameter, "__new__", _of_plain_data)
    wrap(_BaseDataLoaderIter, "_next_index", _choosing)
    wrap(_BaseDataLoaderIter, "__next__", _marking)
    register_optimizer_step_post_hook(_updated)
    _kept.append(no_dropout())
    _kept[-1].__enter__()
    for layer in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU, torch.nn.MultiheadAttention):
        wrap(layer, "forward", _without_dropout)


_kept: list[Any] = []
