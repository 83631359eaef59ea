"""Runs an operator on arrays, as a graph of one node."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops.compiler.pipeline import compile
from tvmops.graph.op import Op, attribute_key
from tvmops.graph.signature import Attrs
from tvmops.graph.tracing import trace
from tvmops.runtime.arrays import Array, as_numpy, spec_of, wrapper_for
from tvmops.runtime.program import Program, scalar_array

_programs: dict[Any, Program] = {}


def run_eagerly(
    op: Op, tensors: list[Any], attrs: Attrs, out: Any, req: Any, key: Any, positional: int
) -> Any:
    """`key` is how the operator knows a repeat of this call, with its `positional` arguments."""
    typed = op.typed_numbers(tensors)
    specs = tuple(None if array is None else spec_of(array) for array in typed)
    identity = op, specs, attribute_key(attrs)
    if (program := _programs.get(identity)) is None:
        graph = trace(lambda *inputs: op.apply(inputs, attrs), *specs)
        program = _programs[identity] = compile(graph)
    definition = op.define(specs, attrs)
    # An operator's tuple stays one, even with a single entry.
    in_tuple = definition.returns_tuple and len(program.outputs) == 1
    arrays = [array for array in typed if array is not None]
    if key is not None and req == "write" and not in_tuple:
        given = [tensor for tensor in tensors if tensor is not None]
        plain = len(given) == positional and all(type(tensor) is np.ndarray for tensor in given)
        op.warm_calls[key] = program if plain else _converting(program, given, arrays)
    result = _wrapped(
        program(*arrays, out=out, req=req), wrapper_for(tensors) if out is None else None
    )
    return (result,) if in_tuple else result


def forget_programs() -> None:
    """So that the next calls pick up new tuning records."""
    for op, *_ in list(_programs):
        op.warm_calls.clear()
    _programs.clear()


def _converting(program: Program, given: list[Any], arrays: list[Array]) -> Callable[..., Any]:
    """A call with numbers or PyTorch tensors, or with attributes after the tensors."""
    wrap = wrapper_for(given)
    converters = [
        functools.partial(scalar_array, dtype=array.dtype.name)
        if type(tensor) in (bool, int, float)
        else functools.partial(as_numpy, what="an input")
        for tensor, array in zip(given, arrays)
    ]

    def run(*args: Any, out: Any) -> Any:
        inputs = [
            a if type(a) is np.ndarray else convert(a) for a, convert in zip(args, converters)
        ]
        return _wrapped(program(*inputs, out=out), wrap if out is None else None)

    return run


def _wrapped(result: Any, wrap: Callable[[Array], Any] | None) -> Any:
    if wrap is None or result is None:
        return result
    return tuple(_wrapped(each, wrap) for each in result) if type(result) is tuple else wrap(result)
