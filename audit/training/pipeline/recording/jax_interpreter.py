"""Evaluates a jaxpr so that the recorder sees its draws and what becomes of them.

Draws, additions of noise, coins and the loops round them run on the host, in the script's order.
All else is put off until one of those needs it, and is then compiled in as few parts as can be.
No compiled part calls back or holds a record, so later runs find it in the cache.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from dpaudit.audit.training.pipeline.recording import jax_draws, jax_noise
from dpaudit.audit.training.pipeline.recording.following import Lineage, Operation
from dpaudit.audit.training.pipeline.recording.jax_noise import Equation, Operand
from dpaudit.audit.training.pipeline.recording.recorder import Recorder

Handler = Callable[[Equation], list[Operand]]
_CALLS = ("jit", "closed_call", "call", "custom_jvp_call", "custom_vjp_call", "remat2")
_CALLBACKS = ("pure_callback", "io_callback")


def evaluate_call(
    recorder: Recorder, jaxpr: Any, operands: Sequence[Operand], callers: tuple[JaxprEqn, ...] = ()
) -> list[Operand]:
    """`jaxpr` may be closed. `callers` are the equations that led to it."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    if drawn := jax_draws.sampled(recorder, jaxpr, operands, callers):
        return [drawn]
    evaluation = _Evaluation(recorder, _program_of(jaxpr), callers)
    return evaluation.results([*map(Operand.of, constants), *operands])


def draws_in(jaxpr: Jaxpr) -> bool:
    return bool(_program_of(jaxpr).drawing)


def is_running_a_part() -> bool:
    """Whether this thread's call of a compiled function is the interpreter's own."""
    return getattr(_thread, "own", False)


@contextmanager
def _own_call() -> Iterator[None]:
    before, _thread.own = is_running_a_part(), True
    try:
        yield
    finally:
        _thread.own = before


@dataclass(frozen=True)
class _Part:
    """Equations that are compiled together."""

    places: frozenset[int]
    inputs: list[Var]
    outputs: list[Var]
    function: Callable[..., Any]


class _Program:
    """What is worked out once for a jaxpr."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.equations, self.outputs = jaxpr.eqns, jaxpr.outvars
        self.inputs = [*jaxpr.constvars, *jaxpr.invars]
        self.reads = [[one for one in eqn.invars if isinstance(one, Var)] for eqn in jaxpr.eqns]
        self.drawing = {place for place, eqn in enumerate(jaxpr.eqns) if _draws(eqn)}
        self.parts: dict[Any, _Part] = {}
        self._about = jaxpr.debug_info.with_unknown_names()
        self._compiled: dict[tuple[int, ...], _Part] = {}

    def part(self, places: tuple[int, ...]) -> _Part:
        if places not in self._compiled:
            own, equations = frozenset(places), [self.equations[place] for place in places]
            made = dict.fromkeys(one for eqn in equations for one in eqn.outvars)
            read = dict.fromkeys(one for place in places for one in self.reads[place])
            needed = {one for at, reads in enumerate(self.reads) if at not in own for one in reads}
            needed.update(one for one in self.outputs if isinstance(one, Var))
            inputs = [one for one in read if one not in made]
            outputs = [one for one in made if one in needed]
            jaxpr = Jaxpr((), inputs, outputs, equations, debug_info=self._about)
            function = jax.jit(partial(jax.core.eval_jaxpr, jaxpr, ()))
            self._compiled[places] = _Part(own, inputs, outputs, function)
        return self._compiled[places]


def _program_of(jaxpr: Jaxpr) -> _Program:
    if jaxpr not in _programs:
        _programs[jaxpr] = _Program(jaxpr)
    return _programs[jaxpr]


def _draws(eqn: JaxprEqn) -> bool:
    """A callback may draw from NumPy."""
    direct = eqn.primitive.name in (*jax_draws.PRIMITIVES, *_CALLBACKS)
    return direct or any(map(draws_in, jaxprs_in_params(eqn.params)))


@dataclass
class _Evaluation:
    """One call of a jaxpr."""

    recorder: Recorder
    program: _Program
    callers: tuple[JaxprEqn, ...]
    values: dict[Var, Any] = field(default_factory=dict)
    lineages: dict[Var, Lineage] = field(default_factory=dict)
    done: set[int] = field(default_factory=set)

    def results(self, operands: Sequence[Operand]) -> list[Operand]:
        program = self.program
        self._write(program.inputs, operands)
        for place, reads in enumerate(program.reads):
            if place in program.drawing or not self.lineages.keys().isdisjoint(reads):
                self._visit(place)
        self._catch_up(len(program.equations))
        return self._read(program.outputs)

    def _visit(self, place: int) -> None:
        eqn, draws = self.program.equations[place], place in self.program.drawing
        equation = Equation(self.recorder, eqn, place, self._read(eqn.invars), self.callers)
        if not (draws or equation.lineages):
            return
        is_ready = all(one in self.values for one in self.program.reads[place])
        handler = _handler(equation, draws)
        if handler is None and is_ready and place not in self.done:
            handler = jax_noise.shortcut(equation)
        if handler is None:
            if lineage := jax_noise.follow(equation):
                self.lineages.update(dict.fromkeys(eqn.outvars, lineage))
            return
        if not is_ready:
            self._catch_up(place)
            equation = replace(equation, operands=self._read(eqn.invars))
        self._write(eqn.outvars, handler(equation))
        self.done.add(place)

    def _catch_up(self, place: int) -> None:
        """Computes all that comes before `place`, and all after it that need not wait."""
        program = self.program
        followed = frozenset(one for one, lineage in self.lineages.items() if lineage.live)
        if (state := (place, frozenset(self.done), followed)) not in program.parts:
            program.parts[state] = program.part(tuple(self._computable(place, set(followed))))
        if (part := program.parts[state]).places:
            with _own_call():
                results = part.function(*(self.values[one] for one in part.inputs))
            self.values.update(zip(part.outputs, results, strict=True))
            self.done |= part.places

    def _computable(self, place: int, followed: set[Var]) -> Iterator[int]:
        program, missing = self.program, set[Var]()
        for at, (eqn, reads) in enumerate(zip(program.equations, program.reads, strict=True)):
            waits = False
            if at >= place:
                waits = at in program.drawing or bool(eqn.effects) or not missing.isdisjoint(reads)
                if not followed.isdisjoint(reads):
                    operation = jax_noise.operation_of(eqn)
                    waits |= operation in (Operation.ADD, Operation.COMPARE) or _is_entered(eqn)
                    followed.update(() if operation is Operation.OTHER else eqn.outvars)
            if at in self.done:
                continue
            if waits:
                missing.update(eqn.outvars)
            else:
                yield at

    def _read(self, atoms: Sequence[Any]) -> list[Operand]:
        """A value that was put off is None."""
        operands = []
        for atom in atoms:
            if isinstance(atom, Literal):
                operands.append(Operand(atom.val))
            else:
                lineage = self.lineages.get(atom)
                live = lineage if lineage and lineage.live else None
                operands.append(Operand(self.values.get(atom), live))
        return operands

    def _write(self, variables: Sequence[Var], operands: Sequence[Operand]) -> None:
        for variable, (value, lineage) in zip(variables, operands, strict=True):
            self.values[variable] = value
            if lineage:
                self.lineages[variable] = lineage


def _is_entered(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CALLS or eqn.primitive.name in _CONTROL


def _handler(equation: Equation, draws: bool) -> Handler | None:
    """None for an equation that may be put off."""
    name = equation.eqn.primitive.name
    if name in _CONTROL:
        return _CONTROL[name]
    if name in _CALLS:
        return _call
    if name in _CALLBACKS:
        return _callback
    return _unseen if draws else jax_noise.meeting(equation)


def _enter(equation: Equation, jaxpr: Any, operands: Sequence[Operand]) -> list[Operand]:
    return evaluate_call(equation.recorder, jaxpr, operands, equation.path)


def _call(equation: Equation) -> list[Operand]:
    params = equation.eqn.params
    return _enter(equation, params.get("jaxpr") or params["call_jaxpr"], equation.operands)


def _cond(equation: Equation) -> list[Operand]:
    index, *operands = equation.operands
    return _enter(equation, equation.eqn.params["branches"][int(index.value)], operands)


def _while(equation: Equation) -> list[Operand]:
    params, operands = equation.eqn.params, equation.operands
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = operands[second:]
    while True:
        (test,) = _enter(equation, params["cond_jaxpr"], [*operands[:first], *carry])
        if not (goes_on := np.asarray(test.value)).any():
            return carry
        new = _enter(equation, params["body_jaxpr"], [*operands[first:second], *carry])
        carry = new if goes_on.all() else list(map(partial(_where, goes_on), new, carry))


def _where(goes_on: Any, new: Operand, old: Operand) -> Operand:
    """Under `vmap`, some of the loops end before others."""
    mask = goes_on.reshape(goes_on.shape + (1,) * (np.ndim(new.value) - goes_on.ndim))
    return Operand(jax.numpy.where(mask, new.value, old.value), new.lineage)


def _scan(equation: Equation) -> list[Operand]:
    params, operands = equation.eqn.params, equation.operands
    first, carried = params["num_consts"], params["num_carry"]
    carry, results = operands[first : first + carried], []
    direction = -1 if params["reverse"] else 1
    for index in range(params["length"])[::direction]:
        rows = [jax_noise.row_of(equation, one, index) for one in operands[first + carried :]]
        outputs = _enter(equation, params["jaxpr"], [*operands[:first], *carry, *rows])
        carry = outputs[:carried]
        results.append(outputs[carried:])
    return carry + [
        jax_noise.stacked(equation, [own[at] for own in results[::direction]], one.aval)
        for at, one in enumerate(equation.eqn.outvars[carried:])
    ]


def _callback(equation: Equation) -> list[Operand]:
    results = equation.eqn.params["callback"](*(one.as_array() for one in equation.operands))
    return [
        Operand(np.asarray(result, one.aval.dtype), Operand.of(result).lineage)
        for result, one in zip(results, equation.eqn.outvars, strict=True)
    ]


def _unseen(equation: Equation) -> list[Operand]:
    """Raw bits, or draws inside what is not entered, such as `shard_map`."""
    eqn, values = equation.eqn, jax_draws.with_other_keys(equation)
    with _own_call():
        results = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return list(map(Operand, results if eqn.primitive.multiple_results else [results]))


_CONTROL: dict[str, Handler] = {"cond": _cond, "while": _while, "scan": _scan}
_programs: WeakKeyDictionary[Jaxpr, _Program] = WeakKeyDictionary()
_thread = threading.local()
