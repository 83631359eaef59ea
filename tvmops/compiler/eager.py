"""Runs an operator on arrays, as a graph of one node."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops.compiler.pipeline import compile
from tvmops.graph.graph import Value
from tvmops.graph.op import Op, attribute_key
from tvmops.graph.signature import Attrs
from tvmops.graph.tracing import trace
from tvmops.runtime.arrays import Array, as_numpy, spec_of, wrapper_for
from tvmops.runtime.cuda.arrays import gpu_spec, is_on_gpu, target_for
from tvmops.runtime.program import Program, scalar_array, unchecked

_programs: dict[Any, Program] = {}


def run_eagerly(
    op: Op, tensors: list[Any], attrs: Attrs, out: Any, req: Any, key: Any, positional: int
) -> Any:
    """`key` is how the operator knows a repeat of this call, with its `positional` arguments."""
    stand_ins = [Value(gpu_spec(tensor)) if is_on_gpu(tensor) else tensor for tensor in tensors]
    typed = op.typed_numbers(stand_ins)
    specs = tuple(None if array is None else spec_of(array) for array in typed)
    target = target_for(tensors)
    identity = op, specs, attribute_key(attrs), target
    if (program := _programs.get(identity)) is None:
        graph = trace(lambda *inputs: op.apply(inputs, attrs), *specs)
        program = _programs[identity] = compile(graph, target)
    definition = op.define(specs, attrs)
    # An operator's tuple stays one, even with a single entry.
    in_tuple = definition.returns_tuple and len(program.outputs) == 1
    arrays = [array for array in typed if array is not None]
    given = [tensor for tensor in tensors if tensor is not None]
    if target == "cuda":
        if key is not None and req == "write" and not in_tuple and all(map(is_on_gpu, given)):
            count = len(given)
            op.warm_calls[key] = lambda args, out: program(*args[:count], out=out)
        inputs = (own if is_on_gpu(own) else array for own, array in zip(given, arrays))
        result = program(*inputs, out=out, req=req)
        return (result,) if in_tuple else result
    swapped = any(type(tensor) is np.ndarray and not tensor.dtype.isnative for tensor in given)
    if key is not None and req == "write" and not in_tuple and not swapped:
        plain = len(given) == positional and all(type(tensor) is np.ndarray for tensor in given)
        op.warm_calls[key] = unchecked(program) if plain else _converting(program, given, arrays)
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
    wrap, call, count = wrapper_for(given), unchecked(program), len(given)
    conversions: list[tuple[int, Callable[[Any, str], Array], str]] = [
        (n, scalar_array, array.dtype.name)
        if type(tensor) in (bool, int, float)
        else (n, as_numpy, "an input")
        for n, (tensor, array) in enumerate(zip(given, arrays))
        if type(tensor) is not np.ndarray
    ]

    def run(args: tuple[Any, ...], out: Any) -> Any:
        inputs = [*args[:count]]
        for n, convert, how in conversions:
            inputs[n] = convert(inputs[n], how)
        result = call(inputs, out)
        return result if wrap is None or out is not None else _wrapped(result, wrap)

    return run


def _wrapped(result: Any, wrap: Callable[[Array], Any] | None) -> Any:
    if wrap is None or result is None:
        return result
    return tuple(_wrapped(each, wrap) for each in result) if type(result) is tuple else wrap(result)
