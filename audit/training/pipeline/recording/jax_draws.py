"""Stands in for JAX's samplers, which a jaxpr holds as calls of named functions.

NumPy draws the values from the recorder's key, which saves compiling a generator for each shape.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from dpaudit.audit.training.pipeline.recording.following import Lineage, Operation, Source
from dpaudit.audit.training.pipeline.recording.jax_noise import Equation, Operand, recording
from dpaudit.audit.training.pipeline.recording.log import SiteKind
from dpaudit.audit.training.pipeline.recording.numpy_noise import flat
from dpaudit.audit.training.pipeline.recording.recorder import Recorder, digest

PRIMITIVES = ("random_bits", "random_gamma")
"""Every sampler comes down to one of these."""
MOST_RECORDS = 10**7
"""Numbers from a wider range are seeds, and pick no records."""


def sampled(
    recorder: Recorder, jaxpr: Jaxpr, operands: Sequence[Operand], callers: tuple[JaxprEqn, ...]
) -> Operand | None:
    """The result of `jaxpr`, or None unless it is a sampler that is known here."""
    about = jaxpr.debug_info
    if about.func_name not in _SAMPLERS or not str(about.func_filename).startswith(jax.__path__[0]):
        return None
    (kind, sampler), (keys, *others) = _SAMPLERS[about.func_name], (one.value for one in operands)
    result, arguments = jaxpr.outvars[0].aval, list(map(np.asarray, others))
    if kind is SiteKind.ORDER:
        is_simple = result.ndim == keys.ndim + 1
    else:
        is_simple = all(one.size == 1 for one in arguments)
    if not (is_simple and result.size and result.shape[: keys.ndim] == keys.shape):
        return None
    owns = _numbers(keys)
    with recording(recorder, callers):
        if (site := recorder.site(kind)) is None:
            return None
        recorder.ending.sites[site].keyed = True
        return sampler(recorder, site, owns, result, *arguments)


def with_other_keys(equation: Equation) -> list[Any]:
    """The operands of an equation whose draws are not followed."""
    values = [one.value for one in equation.operands]
    if equation.eqn.primitive.name not in PRIMITIVES:
        note_hidden_draws(equation.recorder, equation.path)
        return values
    own = digest(_numbers(values[0]))
    with recording(equation.recorder, equation.path) as recorder:
        if (site := recorder.site(SiteKind.OTHER)) is None:
            return values
        key = recorder.key(site, own)
    shape = jax.random.key_data(values[0]).shape
    data = np.random.SeedSequence(key).generate_state(int(np.prod(shape))).reshape(shape)
    return [jax.random.wrap_key_data(data, impl=jax.random.key_impl(values[0])), *values[1:]]


def note_hidden_draws(recorder: Recorder, path: tuple[JaxprEqn, ...] = ()) -> None:
    """Of compiled code that the interpreter cannot enter."""
    with recording(recorder, path):
        if (site := recorder.site(SiteKind.OTHER)) is not None:
            recorder.key(site, 0)
    if site in recorder.plan.redrawn:
        # A replay that fails leaves the verdict open, where one that is unchanged would accuse.
        raise NotImplementedError("These draws cannot be changed.")


def _numbers(keys: Any) -> list[int]:
    """One for each key. There are several under `vmap`."""
    data = np.asarray(jax.random.key_data(keys))
    return [digest(row) for row in data.reshape(-1, data.shape[-1]).tolist()]


def _generator(key: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(key))


def _noise(recorder: Recorder, site: int, owns: list[int], result: Any) -> Operand:
    """Each key is a draw of its own, since it may come again among others."""
    is_gaussian = recorder.ending.sites[site].kind is SiteKind.GAUSSIAN
    size, rows, lineages = result.size // len(owns), [], []
    for own in owns:
        generator = _generator(recorder.key(site, own))
        row = generator.standard_normal(size) if is_gaussian else generator.laplace(size=size)
        rows.append(row.astype(result.dtype))
        lineages.append(recorder.drew(site, flat(rows[-1])))
    values = np.reshape(rows, result.shape)
    if site in recorder.plan.constant:
        return Operand(np.zeros_like(values))
    return Operand(values, recorder.follow(Operation.REARRANGE, lineages, (), result.size))


def _uniform(
    recorder: Recorder, site: int, owns: list[int], result: Any, low: Any, high: Any
) -> Operand:
    start, end = float(low.item()), float(high.item())
    key = recorder.key(site, owns[0] if len(owns) == 1 else digest(owns))
    if site in recorder.plan.constant:
        return Operand(np.full(result.shape, (start + 3 * end) / 4, result.dtype))
    levels = _generator(key).random(result.shape, np.float32)
    values = np.asarray(start + (end - start) * levels, result.dtype)
    return Operand(values, recorder.drew(site, flat(values), (start, end)))


def _integers(
    recorder: Recorder, site: int, owns: list[int], result: Any, low: Any, high: Any
) -> Operand:
    """A batch has no record twice, and keeps its records where the file loses its last."""
    start, count = int(low.item()), max(int(high.item()) - int(low.item()), 1)
    size = result.shape[-1] if result.size > len(owns) else 1
    if 1 < size <= count // 2 and count <= MOST_RECORDS and site not in recorder.plan.constant:
        orders = (digest(owns, row) for row in range(result.size // size))
        values = np.array([recorder.order(site, own, None, count)[:size] for own in orders])
        recorder.ending.sites[site].samples += [size / count] * len(values)
    else:
        drawn = 1 if site in recorder.plan.constant else result.size
        values = _generator(recorder.key(site, digest(owns))).integers(count, size=drawn)
    return Operand(np.resize(start + values, result.shape).astype(result.dtype))


def _shuffle(recorder: Recorder, site: int, owns: list[int], result: Any, items: Any) -> Operand:
    count, by_coins = result.shape[-1], recorder.sampled is not None
    orders = np.reshape([recorder.order(site, own, None, count) for own in owns], result.shape)
    values = np.take_along_axis(np.broadcast_to(items, result.shape), orders, -1)
    if len(owns) > 1 or (by_coins and recorder.sampled is None):
        return Operand(values)
    # Followed as far as its first slice, which may be a batch.
    source = Source(recorder.draws - 1, site, SiteKind.ORDER, count, None, None)
    return Operand(values, Lineage(source, source))


_SAMPLERS: dict[str, tuple[SiteKind, Callable[..., Operand]]] = {
    "_normal": (SiteKind.GAUSSIAN, _noise),
    "_laplace": (SiteKind.LAPLACE, _noise),
    "_uniform": (SiteKind.UNIFORM, _uniform),
    "_randint": (SiteKind.INDICES, _integers),
    "_shuffle": (SiteKind.ORDER, _shuffle),
}
