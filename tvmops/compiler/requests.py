"""A program's functions for calls that add to some outputs, or leave some out."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.size import Dim
from tvmops.core.spec import Spec, spec_at
from tvmops.graph.graph import Graph, Value
from tvmops.graph.tracing import trace
from tvmops.runtime.arrays import Array
from tvmops.runtime.program import Function

Requests = tuple[str, ...]
Build = Callable[[Graph], Function]


def recompiled(graph: Graph, build: Build, requests: Requests) -> Function:
    """Without the outputs that are "null", and with a last input for each that is added to."""
    arguments, results = dict(graph.arguments), {}
    for (name, value), request in zip(graph.results.items(), requests):
        if request == "add":
            old = arguments[f"\0{name}"] = Value(value.spec)
            results[name] = ops.add(old, value)
        elif request == "write":
            results[name] = value
    return build(Graph(arguments, results, graph.updates))


def in_two_steps(
    function: Function,
    inputs: int,
    outputs: Sequence[Spec],
    names: Sequence[str],
    build: Build,
    requests: Requests,
) -> Function:
    """Takes the same arrays, but runs `function` whole and then adds. So it needs no graph.

    `names` are those of the `Dim`s.
    """
    flat = Dim("elements")
    closed = functools.cache(lambda spec: build(trace(ops.add, spec, spec)))

    def adder(spec: Spec) -> Function:
        if not names:
            return closed(spec)
        return functools.partial(closed(Spec([flat], spec.dtype)), sizes=np.array([spec.size]))

    def run(*arrays: Array, **sizes: Array) -> None:
        values = dict(zip(names, sizes["sizes"].tolist())) if sizes else {}
        olds, targets = iter(arrays[inputs:]), iter(arrays[inputs + requests.count("add") :])
        results, sums = [], []
        for spec, request in zip((spec_at(spec, values) for spec in outputs), requests):
            own = request == "write"
            results.append(next(targets) if own else np.empty(spec.shape, dtypes.NUMPY[spec.dtype]))
            if request == "add":
                sums.append((adder(spec), next(olds), results[-1], next(targets)))
        function(*arrays[:inputs], *results, *targets, **sizes)
        for add, *operands in sums:
            add(*operands)

    return run
