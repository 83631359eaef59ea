"""Runs an operator on arrays, as a graph of one node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmops.compiler.pipeline import compile
from tvmops.graph.op import Op, attribute_key
from tvmops.graph.signature import Attrs
from tvmops.graph.tracing import trace
from tvmops.runtime.arrays import spec_of, wrapper_for
from tvmops.runtime.program import Program, scalar_array

_programs: dict[Any, Program] = {}


def run_eagerly(op: Op, tensors: list[Any], attrs: Attrs, out: Any, req: Any, key: Any) -> Any:
    """`key` is what the operator may know a repeat of this call by."""
    typed = op.typed_numbers(tensors)
    specs = tuple(None if array is None else spec_of(array) for array in typed)
    identity = op, specs, attribute_key(attrs)
    if identity not in _programs:
        _programs[identity] = compile(trace(lambda *inputs: op.apply(inputs, attrs), *specs))
    program, definition = _programs[identity], op.define(specs, attrs)
    # An operator's tuple stays one, even with a single entry.
    in_tuple = definition.returns_tuple and len(program.outputs) == 1
    arrays = [array for array in typed if array is not None]
    if key is not None and req == "write" and not in_tuple:
        types = [a.dtype.name for a in arrays]
        plain = all(tensor is None or type(tensor) is np.ndarray for tensor in tensors)
        op.warm_calls[key] = program if plain else _with_numbers(program, types)
    result = program(*arrays, out=out, req=req)
    if out is None and result is not None and (wrap := wrapper_for(tensors)):
        result = tuple(map(wrap, result)) if isinstance(result, tuple) else wrap(result)
    return (result,) if in_tuple else result


def _with_numbers(program: Program, types: Sequence[str]) -> Callable[..., Any]:
    def run(*args: Any, out: Any) -> Any:
        arrays = [a if type(a) is np.ndarray else scalar_array(a, t) for a, t in zip(args, types)]
        return program(*arrays, out=out)

    return run
