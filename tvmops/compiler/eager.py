"""Runs an operator on arrays, as a graph of one node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.compiler.pipeline import compile
from tvmops.core.errors import BadValue
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph, Value
from tvmops.graph.op import Op, Specs, attribute_key
from tvmops.graph.signature import Attrs
from tvmops.graph.tracing import named_results
from tvmops.runtime.arrays import Array, spec_of, wrapper_for
from tvmops.runtime.program import Program, destinations, scalar_array

REQUESTS = ("write", "add", "null")
_programs: dict[Any, Program] = {}


def run_eagerly(op: Op, tensors: list[Any], attrs: Attrs, out: Any, req: Any, key: Any) -> Any:
    """`key` is what the operator may know a repeat of this call by."""
    typed = op.typed_numbers(tensors)
    specs = tuple(None if array is None else spec_of(array) for array in typed)
    arrays = [array for array in typed if array is not None]
    definition = op.define(specs, attrs)
    requests = _requests(op, req, len(definition.outputs), out)
    # One output in a tuple stays in a tuple.
    shaped: Callable[[Any], Any] = lambda result: result  # noqa: E731
    if definition.returns_tuple and len(definition.outputs) == 1:
        shaped = lambda result: (result,)  # noqa: E731

    if set(requests) != {"write"}:
        given = tuple(out) if isinstance(out, tuple | list) else (out,)
        outputs = [Spec(tensor.shape, tensor.dtype) for tensor in definition.outputs]
        if set(requests) != {"null"}:
            kept = [n for n, request in enumerate(requests) if request != "null"]
            if len(given) != len(outputs):
                raise BadValue(f"out has {len(given)} arrays, but there are {len(outputs)} outputs")
            targets = destinations([given[n] for n in kept], [outputs[n] for n in kept])
            olds = [t for t, n in zip(targets, kept) if requests[n] == "add"]
            _program(op, specs, attrs, requests).accumulate(arrays, olds, targets)
        return out

    program = _program(op, specs, attrs, requests)
    if key is not None and req == "write":
        op.warm_calls[key] = _warm(program, tensors, arrays, shaped)
    result = program(*arrays, out=out)
    if out is None and (wrap := wrapper_for(tensors)):
        result = tuple(map(wrap, result)) if isinstance(result, tuple) else wrap(result)
    return shaped(result)


def _warm(
    program: Program, tensors: list[Any], arrays: list[Array], shaped: Callable[[Any], Any]
) -> Callable[..., Any]:
    """A call on NumPy arrays and numbers whose shapes and types are known to fit."""
    given = [tensor for tensor in tensors if tensor is not None]
    types = [array.dtype.name for array in arrays]
    numbers = any(type(tensor) is not np.ndarray for tensor in given)
    swapped = any(type(t) is np.ndarray and not t.dtype.isnative for t in given)

    def run(args: Sequence[Any], out: Any) -> Any:
        if numbers:
            args = [a if type(a) is np.ndarray else scalar_array(a, t) for a, t in zip(args, types)]
        if out is None and not swapped:
            return shaped(program.run_unchecked(args))
        return shaped(program(*args, out=out))

    return run


def _requests(op: Op, req: Any, count: int, out: Any) -> tuple[str, ...]:
    given = req if isinstance(req, tuple | list) else [req] * count
    requests = tuple(str(request).strip().lower() for request in given)
    if len(requests) != count or not set(requests) <= set(REQUESTS):
        raise BadValue(f"{op.name}: req must be one of {REQUESTS}, or one for each output: {req!r}")
    if out is None and set(requests) not in ({"write"}, {"null"}):
        raise BadValue(f"{op.name}: req={req!r} needs out=, to say where")
    return requests


def _program(op: Op, specs: Specs, attrs: Attrs, requests: tuple[str, ...]) -> Program:
    key = op, specs, attribute_key(attrs), requests
    if key not in _programs:
        values = [None if spec is None else Value(spec) for spec in specs]
        arguments = {f"in{n}": value for n, value in enumerate(values) if value is not None}
        results = {}
        for (name, value), request in zip(named_results(op.apply(values, attrs)).items(), requests):
            if request == "add":
                arguments[f"old_{name}"] = Value(value.spec)
                results[name] = ops.add(arguments[f"old_{name}"], value)
            elif request == "write":
                results[name] = value
        _programs[key] = compile(Graph(arguments, results))
    return _programs[key]
