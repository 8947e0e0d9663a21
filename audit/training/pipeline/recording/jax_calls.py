"""Sends JAX's compiled calls to the interpreter. Import it only once the script has JAX.

JAX runs even a single operation as a compiled call, so this one place sees eager code too.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import numpy as np
from jax._src import array, compilation_cache, core, pjit

from dpaudit.audit.training.pipeline.recording import jax_draws
from dpaudit.audit.training.pipeline.recording.jax_interpreter import (
    draws_in,
    evaluate_call,
    is_running_a_part,
)
from dpaudit.audit.training.pipeline.recording.jax_noise import FROM_NUMPY, Operand
from dpaudit.audit.training.pipeline.recording.numpy_draws import wrap
from dpaudit.audit.training.pipeline.recording.numpy_noise import lineage_of
from dpaudit.audit.training.pipeline.recording.recorder import active
from dpaudit.audit.training.pipeline.recording.shared_results import SharedResults


def install(compiled: SharedResults) -> None:
    """For good, since the process ends with the run. `compiled` is the cache of executables."""
    setattr(array.ArrayImpl, "lineage", None)  # noqa: B010
    wrap(pjit, "_pjit_call_impl_python", _interpreting)
    wrap(core.Primitive, "bind", _binding)
    for home, name in ((jax.numpy, "array"), (jax.numpy, "asarray"), (jax, "device_put")):
        wrap(home, name, _converting)
    wrap(jax.stages.Traced, "lower", _compiled_ahead)
    wrap(jax.random, "binomial", _counting_coins)
    setattr(compilation_cache, "_cache", compiled)  # noqa: B010
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


def _interpreting(original: Any) -> Any:
    """It returns no executable, or JAX would make the next such call without Python."""

    @wraps(original)
    def call(*args: Any, jaxpr: Any, **params: Any) -> Any:
        if is_running_a_part():
            return original(*args, jaxpr=jaxpr, **params)
        is_followed = any(map(lineage_of, (*args, *jaxpr.consts)))
        if (recorder := active()) is None or not (is_followed or draws_in(jaxpr.jaxpr)):
            return original(*args, jaxpr=jaxpr, **params)[0], None, None, []
        results = evaluate_call(recorder, jaxpr, list(map(Operand.of, args)))
        return [one.as_array() for one in results], None, None, []

    return call


def _binding(original: Any) -> Any:
    @wraps(original)
    def bind(primitive: Any, *args: Any, **params: Any) -> Any:
        if any(isinstance(one, FROM_NUMPY) for one in args):
            args = tuple(map(_converted, args))
        is_draw = primitive.name in jax_draws.PRIMITIVES and not is_running_a_part()
        if is_draw and not core.unsafe_am_i_under_a_jit():
            # Outside any compiled function, these would go straight to the generator.
            with jax.disable_jit(False):
                return jax.jit(partial(original, primitive, **params))(*args)
        return original(primitive, *args, **params)

    return bind


def _compiled_ahead(original: Any) -> Any:
    @wraps(original)
    def lower(traced: Any, **keywords: Any) -> Any:
        if (recorder := active()) and draws_in(traced.jaxpr.jaxpr):
            jax_draws.note_hidden_draws(recorder)
        return original(traced, **keywords)

    return lower


def _converted(value: Any) -> Any:
    if not isinstance(value, FROM_NUMPY):
        return value
    with core.eval_context():
        return Operand.of(value).as_array()


def _converting(original: Any) -> Any:
    """For a function that makes JAX's arrays of NumPy's."""

    @wraps(original)
    def convert(*args: Any, **keywords: Any) -> Any:
        if not args or not any(map(lineage_of, leaves := jax.tree.leaves(args[0]))):
            return original(*args, **keywords)
        given = jax.tree.map(_converted, args[0])
        result = original(given, *args[1:], **keywords)
        if original.__name__ == "device_put":
            for leaf, one in zip(leaves, jax.tree.leaves(result), strict=True):
                if not isinstance(one, core.Tracer):
                    Operand(one, lineage_of(leaf)).as_array()
        return result

    return convert


def _counting_coins(original: Callable[..., Any]) -> Callable[..., Any]:
    """A batch's size is then that of coins, which the recorder can deal and flip."""

    @wraps(original)
    def binomial(key: Any, n: Any, p: Any, shape: Any = None, dtype: Any = None) -> Any:
        if not isinstance(n, int | float | np.number) or np.ndim(p):
            return original(key, n, p, shape, dtype)
        if n == 1:
            return jax.random.bernoulli(key, p, shape).astype(dtype or float)
        if shape or n > jax_draws.MOST_RECORDS:
            return original(key, n, p, shape, dtype)
        return jax.random.bernoulli(key, p, (int(n),)).sum().astype(dtype or float)

    return binomial
