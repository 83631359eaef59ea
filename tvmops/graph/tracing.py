"""Turns a Python function into a graph, by calling it on stand-ins for its arrays."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from tvmops.core.dims.conditions import collecting, collecting_from_nodes
from tvmops.core.dims.size import is_open, strict_equality
from tvmops.core.errors import BadType
from tvmops.core.spec import Spec
from tvmops.core.wording import listed
from tvmops.graph import state
from tvmops.graph.expansion import within
from tvmops.graph.graph import Graph, Value, constant
from tvmops.graph.op import Op
from tvmops.graph.open_sizes import size_as_value
from tvmops.graph.resizing import input_dims, settled
from tvmops.runtime.arrays import spec_of
from tvmops.runtime.cuda.arrays import gpu_spec, is_on_gpu
from tvmops.runtime.program import array_or_number


def trace(function: Callable[..., Any], /, *examples: Any, **attrs: Any) -> Graph:
    """The graph of `function`, which may be an operator, on inputs like `examples`.

    Each example is a `Spec` or an array, of which only the shape and dtype count. `attrs` are
    passed on as they are. The function returns one value, a tuple of them, or a dict that names
    them. Arrays that it reads from elsewhere are copied into the graph as constants.
    """
    names = argument_names(function, len(examples))
    values = [
        None if example is None else Value(example_spec(example, f"example {name!r}"))
        for name, example in zip(names, examples)
    ]
    arguments = {name: value for name, value in zip(names, values) if value is not None}
    return record_settled(arguments, lambda: function(*values, **attrs))


def record_settled(arguments: Mapping[str, Value], run: Callable[[], Any]) -> Graph:
    """As `record`, for a whole graph: with what `run` assumes of its open sizes."""
    with (
        collecting("the traced function") as assumed,
        collecting_from_nodes() as needed,
        strict_equality(),
    ):
        graph = record(arguments, run)
    given = {dim.name for dim in input_dims(graph)}
    return settled(graph, [*assumed, *(c for c in needed if {d.name for d in c.dims} <= given)])


def record(arguments: Mapping[str, Value], run: Callable[[], Any]) -> Graph:
    """The graph of what `run` returns, and of the state that it updates on the way."""
    with state.recording() as latest, within(None):
        results = {name: state.current(value) for name, value in named_results(run()).items()}
    return Graph(
        arguments, results, {name: latest[v] for name, v in arguments.items() if v in latest}
    )


def example_spec(example: Any, what: str) -> Spec:
    if isinstance(example, Spec):
        return example
    if isinstance(example, tuple | list):
        raise BadType(f"{what} must be an array or a Spec, such as Spec({example!r})")
    return gpu_spec(example) if is_on_gpu(example) else spec_of(array_or_number(example, what))


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    if not callable(function):
        raise BadType(f"a function or an operator is needed, not {type(function).__name__}")
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    many = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None)
    if count > len(names) and not many:
        name = function.name if isinstance(function, Op) else getattr(function, "__name__", "it")
        raise BadType(f"{name} takes {len(names)} inputs ({listed(names)}), not {count}")
    return (names + [f"{many}{n}" for n in range(count)])[:count]


def named_results(result: Any) -> dict[str, Value]:
    if isinstance(result, tuple | list):
        result = {f"output{n}": value for n, value in enumerate(result)}
    elif not isinstance(result, Mapping):
        result = {"output": result}
    if not result:
        raise BadType("a traced function must return at least one value")
    return {
        str(name): value
        if isinstance(value, Value)
        else size_as_value(value)
        if is_open(value)
        else constant(array_or_number(value, "what a traced function returns"))
        for name, value in result.items()
    }
