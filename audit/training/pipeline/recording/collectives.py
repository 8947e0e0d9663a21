"""Follows noise through `all_reduce`, where one rank's sum meets another's noise.

Each rank's tensor is taken apart into values and noise. Both are added up over the ranks, and the
first rank records them as one noisy sum. Import this only once the script has torch.
"""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, wraps
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import get_worker_info

from dpaudit.audit.training.pipeline.recording.following import Lineage, points_of
from dpaudit.audit.training.pipeline.recording.log import ScriptSite, SiteKind
from dpaudit.audit.training.pipeline.recording.noise_shares import NoiseShare
from dpaudit.audit.training.pipeline.recording.numpy_draws import wrap
from dpaudit.audit.training.pipeline.recording.numpy_noise import lineage_of
from dpaudit.audit.training.pipeline.recording.recorder import Recorder, active, digest
from dpaudit.audit.training.pipeline.recording.torch_noise import carry, flat_array

# Rounding in single precision is far less, and any other change to a tensor far more.
_MISFIT = 1e-5
# Noise must come out alike to the last bit in every run, so its factor is put on this grid.
_GRID = 1e-4
# Any factor fits fewer values than this, so they must have one that a larger tensor had.
_FEWEST_VALUES = 3
# Enough to see where the ranks join their sums, and whether their coins differ.
_STEPS_SURVEYED = 3
_GATHERING = "all_gather all_gather_into_tensor gather recv reduce_scatter reduce_scatter_tensor"


@dataclass(eq=False)
class _Addition:
    """One of this rank's, in the step at hand."""

    site: int
    lineage: Lineage
    noise: Any
    value: Any


class _Stretch(NamedTuple):
    """Of a rank's tensor, which holds noise."""

    start: int
    end: int
    site: int
    share: NoiseShare
    about: dict[int, ScriptSite]


class Collectives:
    """Those of one process."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._additions: list[_Addition] = []
        self._factors = {1.0}
        self._marks = self._gathered_at = -1
        self._largest = 0

    def defers(self, site: int, lineage: Lineage, noise: Any, value: Any) -> bool:
        """Whether this addition is no sum of its own. A loader's worker only adds to inputs."""
        recorder, ranks = self._recorder, self._recorder.ending.ranks
        if get_worker_info() is not None:
            return True
        if ranks.count == 1:
            return False
        self._drop_earlier_steps()
        self._additions.append(_Addition(site, lineage, noise.copy(), value.copy()))
        if self._gathered_at != recorder.marks and value.any():
            ranks.local.add(site)
        return site in self._joined

    def note_gathering(self) -> None:
        self._gathered_at = self._recorder.marks

    def add_up(self, tensor: Tensor, all_reduce: Callable[[Tensor], object]) -> None:
        """Over all ranks, in place."""
        recorder, ranks = self._recorder, self._recorder.ending.ranks
        self.note_gathering()
        parts, stretches, lineages = self._taken_apart(tensor)
        told: list[Any] = [None] * ranks.count
        distributed.all_gather_object(told, (recorder.steps, points_of(parts[0]), stretches))
        steps, points, theirs = zip(*told, strict=True)
        sites = {one.site for own in theirs for one in own}
        ranks.joined |= sites
        self._compare(points, tensor.numel())
        if recorder.plan.ranks is None and max(steps) > _STEPS_SURVEYED:
            recorder.stop()
        if not sites or not sites <= self._joined:
            all_reduce(tensor)
            ranks.exchanged = digest(ranks.exchanged, points_of(flat_array(tensor)).tobytes())
            return
        all_reduce(both := torch.from_numpy(parts).to(tensor.device))
        value, noise = both.cpu().numpy()
        goes_on = ranks.rank > 0 or self._record(theirs, lineages, noise, value)
        result = torch.from_numpy(np.append(value + noise, value.dtype.type(goes_on)))
        distributed.broadcast(result := result.to(tensor.device), 0)
        if not result[-1]:
            recorder.stop()
        tensor.data.copy_(result[:-1].reshape(tensor.shape))

    @property
    def _joined(self) -> frozenset[int]:
        plan = self._recorder.plan.ranks
        return plan.joined if plan else frozenset()

    def _drop_earlier_steps(self) -> None:
        if self._marks != self._recorder.marks:
            left = {one.site for one in self._additions}
            self._recorder.ending.ranks.strays |= left & self._joined
            self._marks, self._additions = self._recorder.marks, []

    def _compare(self, points: tuple[Any, ...], size: int) -> None:
        """Ranks with the same gradient have trained on the same records."""
        ranks, limit = self._recorder.ending.ranks, 10 * _MISFIT * np.linalg.norm(points[0])
        if size >= max(self._largest, _FEWEST_VALUES) and limit > 0:
            alike = all(np.linalg.norm(one - points[0]) <= limit for one in points)
            ranks.alike = bool(alike and (ranks.alike or size > self._largest))
            self._largest = size

    def _taken_apart(self, tensor: Tensor) -> tuple[Any, list[_Stretch], dict[int, Lineage]]:
        """Its values above its noise. It may be several noisy tensors, laid end to end."""
        self._drop_earlier_steps()
        values, sites = flat_array(tensor), self._recorder.ending.sites
        if (lineage := lineage_of(tensor)) and lineage.is_noise:
            site = self._recorder.site(SiteKind.SUM) or 0
            self._additions.append(_Addition(site, lineage, values.copy(), 0 * values))
        carry(tensor, None)
        parts, stretches, lineages, start = np.stack([values, 0 * values]), [], {}, 0
        while found := next(self._matches(values[start:]), None):
            own, factor, sign = found
            self._additions.remove(own)
            end = start + len(own.value)
            parts[0, start:end] = factor * own.value
            parts[1, start:end] = sign * _on_grid(factor) * own.noise
            share = NoiseShare.of(own.lineage, parts[1, start:end])
            about = {site: sites[site] for site in (own.site, share.site)}
            stretches.append(_Stretch(start, end, own.site, share, about))
            lineages[start], start = own.lineage, end
        return parts, stretches, lineages

    def _matches(self, values: Any) -> Iterator[tuple[_Addition, float, int]]:
        """Additions of which `values` starts with a multiple, with that and their noise's sign."""
        for own in (one for one in self._additions if len(one.value) <= len(values)):
            seen = points_of(values[: len(own.value)])
            for sign in (1, -1):
                noisy = points_of(own.value) + sign * points_of(own.noise)
                if not (factor := float(seen @ noisy / (noisy @ noisy or 1))):
                    continue
                fits = np.linalg.norm(seen - factor * noisy) <= _MISFIT * np.linalg.norm(seen)
                if fits and (len(seen) >= _FEWEST_VALUES or _on_grid(factor) in self._factors):
                    self._factors.add(_on_grid(factor))
                    yield own, factor, sign

    def _record(self, theirs: Any, lineages: dict[int, Lineage], noise: Any, value: Any) -> bool:
        """Puts the held values into `value`. Returns whether the run goes on."""
        recorder, places = self._recorder, {}  # type: ignore[var-annotated]
        for rank, stretches in enumerate(theirs):
            for one in stretches:
                recorder.ending.sites |= one.about if rank else {}
                share = recorder.adopt(one.share) if rank else one.share
                places.setdefault((one.start, one.end), []).append((one.site, share, rank))
        reached = 0
        try:
            for (start, end), own in sorted(places.items()):
                (sites, shares, ranks), part = zip(*own, strict=True), slice(start, end)
                recorder.ending.ranks.strays |= set(sites) if start < reached else set()
                if ranks == (0,):
                    held = recorder.add_at(sites[0], lineages[start], noise[part], value[part])[0]
                else:
                    held = recorder.add_total(sites[0], shares, noise[part], value[part])
                value[part], reached = value[part] if held is None else held, end
        except SystemExit:
            return False
        return True


def _on_grid(factor: float) -> float:
    return math.copysign(math.exp(round(math.log(abs(factor)) / _GRID) * _GRID), factor)


def _reducing(original: Any, all_reduce: Any, *, to_one: bool) -> Any:
    """`reduce` leaves the other ranks' tensors undefined, so they get the total too."""

    @wraps(original)
    def reduce(tensor: Tensor, *args: Any, **keywords: Any) -> Any:
        given = dict(zip(("op", "group", "async_op"), args[to_one:], strict=False)) | keywords
        operation, recorder = given.get("op", distributed.ReduceOp.SUM), active()
        mean = operation == distributed.ReduceOp.AVG
        if (
            recorder is None
            or not 1 < recorder.ending.ranks.count == distributed.get_world_size(given.get("group"))
            or not (tensor.is_floating_point() and (mean or operation == distributed.ReduceOp.SUM))
        ):
            return original(tensor, *args, **keywords)
        with recorder.paused(), torch._C.DisableTorchFunctionSubclass():
            recorder.collectives.add_up(tensor, all_reduce)
            if mean:
                tensor.data /= recorder.ending.ranks.count
        return distributed.barrier(async_op=True) if given.get("async_op") else None

    return reduce


def _gathering(original: Any) -> Any:
    @wraps(original)
    def gather(*args: Any, **keywords: Any) -> Any:
        if recorder := active():
            recorder.collectives.note_gathering()
        return original(*args, **keywords)

    return gather


def _meeting(original: Any, folder: Path) -> Any:
    """In a file of this run, so that no port or file of an earlier run is in the way."""
    meetings = count()

    @wraps(original)
    def start(backend: Any = None, init_method: Any = None, *args: Any, **keywords: Any) -> Any:
        given = dict(zip(("timeout", "world_size", "rank", "store"), args, strict=False)) | keywords
        for name in ("world_size", "rank"):
            if given.get(name, -1) < 0 and name.upper() in os.environ:
                given[name] = int(os.environ[name.upper()])
        if given.get("store") is None and given.get("world_size", 0) > 1 and "rank" in given:
            file, init_method = folder / f"store-{next(meetings)}", None
            given["store"] = distributed.FileStore(str(file), given["world_size"])  # type: ignore[attr-defined]
        original(backend, init_method, **given)
        if recorder := active():
            recorder.enter_rank(distributed.get_rank(), distributed.get_world_size())

    return start


def _averaging_in_python(original: Any) -> Any:
    """DistributedDataParallel would add up its gradients in compiled code."""

    def average(group: Any, bucket: Any) -> Any:
        gradients, done = bucket.buffer(), torch.futures.Future()  # type: ignore[var-annotated]
        distributed.all_reduce(gradients, distributed.ReduceOp.AVG, group)
        done.set_result(gradients)
        return done

    average.__annotations__.clear()  # torch checks them.

    @wraps(original)
    def forward(module: Any, *args: Any, **keywords: Any) -> Any:
        if (
            not module._comm_hooks
            and 1 < module.process_group.size() == distributed.get_world_size()
        ):
            module.register_comm_hook(module.process_group, average)
        return original(module, *args, **keywords)

    return forward


def install(recorder: Recorder, folder: Path) -> None:
    """`folder` is the same for all processes of the run."""
    recorder.collectives = Collectives(recorder)
    if not distributed.is_available():
        return
    plain = partial(_reducing, all_reduce=distributed.all_reduce)
    wrap(distributed, "all_reduce", partial(plain, to_one=False))
    wrap(distributed, "reduce", partial(plain, to_one=True))
    for name in _GATHERING.split():
        wrap(distributed, name, _gathering)
    wrap(distributed, "init_process_group", partial(_meeting, folder=folder))
    wrap(DistributedDataParallel, "forward", _averaging_in_python)
