"""`jit`: a function that traces and compiles itself for each new set of shapes."""

import functools
from collections.abc import Callable
from typing import Any

from tvmops.compiler.calling.program_cache import ProgramCache
from tvmops.compiler.pipeline import compile
from tvmops.core.errors import BadType
from tvmops.graph.captures import Captures, is_plain
from tvmops.graph.graph import Value
from tvmops.graph.tracing import example_spec, record
from tvmops.graph.trees import leaves, map_arrays, shaped_like
from tvmops.records.log import Logs
from tvmops.runtime.arrays import is_array
from tvmops.runtime.cuda.arrays import is_on_gpu, target_for
from tvmops.runtime.program import Program

_MOST_WATCHED = 64
"""Sets of object arguments whose walks a function keeps."""


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    target: object = None,
    threads: int | None = None,
    logs: Logs = None,
    winograd: bool = True,
) -> Callable[..., Any]:
    """Make `function` run as one native program. Use it bare or with the options of `compile`.

    Arrays, also inside tuples, lists and dicts, are the program's inputs. Any other argument is
    compiled in, so each new value of it compiles anew, as does a change in what the function
    captures. Inside a trace, the function is just called.
    With no `target` it runs where its arrays are: on this CPU, or on the GPU.
    """
    if function is None:
        return functools.partial(jit, target=target, threads=threads, logs=logs, winograd=winograd)
    if not callable(function):
        raise BadType(f"jit needs a function, not {type(function).__name__}")
    programs = ProgramCache()
    watched: dict[tuple[int, ...], Captures] = {}

    def build(
        args: Any, kwargs: Any, target: object, traced: Callable[[], None]
    ) -> tuple[Program, Callable[..., Any]]:
        arguments: dict[str, Value] = {}

        def stand_in(array: Any) -> Value:
            value = Value(example_spec(array, "an argument"))
            return arguments.setdefault(f"input{len(arguments)}", value)

        traced_args, traced_kwargs = map_arrays((args, kwargs), stand_in)
        returned: list[Any] = []

        def flat_results() -> list[Any]:
            returned.append(function(*traced_args, **traced_kwargs))
            return leaves(returned[0])

        graph = record(arguments, flat_results)
        traced()
        program = compile(graph, target, threads=threads, logs=logs, winograd=winograd)
        (result,) = returned
        if isinstance(result, Value):
            return program, program
        outline = map_arrays(result, lambda _: ..., everything=True)  # its values hold the graph

        def run(*arrays: Any) -> Any:
            outputs = program(*arrays)
            return shaped_like(outline, outputs if isinstance(outputs, tuple) else (outputs,))

        return program, run

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        objects: list[Any] = []
        described = _describe((args, kwargs) if kwargs else args, arrays, objects)
        if Value in map(type, arrays):
            return function(*args, **kwargs)
        if (captures := watched.get(identities := tuple(map(id, objects)))) is None:
            if len(watched) >= _MOST_WATCHED:
                watched.clear()
            captures = watched[identities] = Captures(function, *objects)
        key = described, captures.snapshot()
        if (entry := programs.find(key)) is None:
            traced = functools.partial(captures.after_tracing, key[1])
            entry = programs.add(key, *build(args, kwargs, target or target_for(arrays), traced))
        return entry.call(*arrays)

    return call


def _describe(tree: Any, arrays: list[Any], objects: list[Any]) -> Any:
    """What tells one specialisation from another. Arrays and other objects are collected."""
    if isinstance(tree, tuple | list):
        return type(tree), *[_describe(item, arrays, objects) for item in tree]
    if isinstance(tree, dict):
        return dict, *[(name, _describe(item, arrays, objects)) for name, item in tree.items()]
    if is_array(tree) or isinstance(tree, Value):
        arrays.append(tree)
        if hasattr(tree, "shape") and hasattr(tree, "dtype"):
            return tuple(tree.shape), tree.dtype, is_on_gpu(tree)
        return example_spec(tree, "an argument")
    if is_plain(tree):
        return repr(tree)  # which tells 1 from 1.0, and 0.0 from -0.0
    options = getattr(tree, "__dataclass_params__", None)
    fields = tuple(getattr(tree, "__dict__", {}).items())
    if options and options.frozen and options.eq and fields and is_plain(fields):
        objects.append(type(tree))  # so that a new, equal one needs no walk
        return repr(fields)
    objects.append(tree)
    return None
