"""`jit`: a function that traces and compiles itself when it is called."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tvmops.compiler.calling.open_axes import Axis, most_open
from tvmops.compiler.calling.program_cache import ProgramCache
from tvmops.compiler.pipeline import compile
from tvmops.core.errors import BadType
from tvmops.core.spec import Shape, Spec
from tvmops.graph.captures import Captures, is_plain
from tvmops.graph.graph import Graph, Value
from tvmops.graph.resizing import sizes_given
from tvmops.graph.tracing import example_spec, record_settled
from tvmops.graph.trees import leaves, map_arrays, shaped_like
from tvmops.records.log import Logs
from tvmops.runtime.arrays import is_array
from tvmops.runtime.cuda.arrays import is_on_gpu, target_for
from tvmops.runtime.open_program import takes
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
    dynamic: bool = False,
) -> Callable[..., Any]:
    """Make `function` run as one native program. Use it bare or with the options of `compile`.

    Arrays, also inside tuples, lists and dicts, are the program's inputs. Any other argument is
    compiled in, so each new value of it compiles anew, as does a change in what the function
    captures. Inside a trace, the function is just called.
    With no `target` it runs where its arrays are: on this CPU, or on the GPU.

    Args:
        dynamic: leave the arrays' sizes open, so that one program serves all. The first call's are
            taken as typical. An axis whose size Python needs is still compiled in, with a warning
            when it changes.
    """
    options: dict[str, Any] = {"threads": threads, "logs": logs, "winograd": winograd}
    if not isinstance(dynamic, bool):
        raise BadType(f"dynamic must be True or False, not {dynamic!r}")
    if function is None:
        return functools.partial(jit, target=target, dynamic=dynamic, **options)
    if not callable(function):
        raise BadType(f"jit needs a function, not {type(function).__name__}")
    programs = ProgramCache()
    watched: dict[tuple[int, ...], Captures] = {}

    patterns: list[frozenset[Axis]] = []
    warned: set[frozenset[Axis]] = set()

    def build(graph: Graph, result: Any, arrays: list[Any]) -> tuple[Program, Callable[..., Any]]:
        program = compile(graph, target or target_for(arrays), **options)
        if isinstance(result, Value):
            return program, program
        outline = map_arrays(result, lambda _: ..., everything=True)  # its values hold the graph

        def run(*arrays: Any) -> Any:
            outputs = program(*arrays)
            return shaped_like(outline, outputs if isinstance(outputs, tuple) else (outputs,))

        return program, run

    def call_open(key: Any, arrays: list[Any], trace: Callable[..., tuple[Graph, Any]]) -> Any:
        """Each pattern of fixed axes has a program for each of their sizes."""
        shapes = [example_spec(array, "an argument").shape for array in arrays]

        def with_sizes(fixed: frozenset[Axis]) -> Any:
            return key, frozenset((n, axis, shapes[n][axis]) for n, axis in fixed)

        for fixed in patterns:
            if all(n < len(shapes) and axis < len(shapes[n]) for n, axis in fixed):
                entry = programs.find(with_sizes(fixed))
                if entry is not None and takes(entry.program, shapes):
                    return entry.call(*arrays)
        traced, fixed, reason = most_open(shapes, trace)
        if fixed not in patterns:
            patterns.append(fixed)
        elif reason and fixed not in warned:
            warned.add(fixed)
            warnings.warn(f"jit compiles again for each new size, because {reason}", stacklevel=3)
        return programs.add(with_sizes(fixed), *build(*traced, arrays)).call(*arrays)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        objects: list[Any] = []
        described = _describe((args, kwargs) if kwargs else args, arrays, objects, dynamic)
        if Value in map(type, arrays):
            return function(*args, **kwargs)
        if (captures := watched.get(identities := tuple(map(id, objects)))) is None:
            if len(watched) >= _MOST_WATCHED:
                watched.clear()
            captures = watched[identities] = Captures(function, *objects)
        key = described, captures.snapshot()
        if not dynamic and (entry := programs.find(key)) is not None:
            return entry.call(*arrays)

        def trace(shapes: Sequence[Shape] | None = None) -> tuple[Graph, Any]:
            traced = _traced(function, args, kwargs, shapes)
            captures.after_tracing(key[1])
            return traced

        if dynamic:
            return call_open(key, arrays, trace)
        return programs.add(key, *build(*trace(), arrays)).call(*arrays)

    return call


def _traced(
    function: Callable[..., Any], args: Any, kwargs: Any, shapes: Sequence[Shape] | None
) -> tuple[Graph, Any]:
    """Its graph, and what it returned. `shapes` stand in for those of its arrays."""
    arguments: dict[str, Value] = {}
    given: list[Spec] = []
    returned: list[Any] = []

    def stand_in(array: Any) -> Value:
        given.append(spec := example_spec(array, "an argument"))
        value = Value(spec if shapes is None else Spec(shapes[len(arguments)], spec.dtype))
        return arguments.setdefault(f"input{len(arguments)}", value)

    def flat_results() -> list[Any]:
        returned.append(function(*traced_args, **traced_kwargs))
        return leaves(returned[0])

    traced_args, traced_kwargs = map_arrays((args, kwargs), stand_in)
    graph = record_settled(arguments, flat_results)
    if shapes is not None:
        sizes_given(graph, given)
    return graph, returned[0]


def _describe(tree: Any, arrays: list[Any], objects: list[Any], dynamic: bool) -> Any:
    """What tells one specialisation from another. Arrays and other objects are collected."""
    if isinstance(tree, tuple | list):
        return type(tree), *[_describe(item, arrays, objects, dynamic) for item in tree]
    if isinstance(tree, dict):
        return dict, *[(key, _describe(v, arrays, objects, dynamic)) for key, v in tree.items()]
    if is_array(tree) or isinstance(tree, Value):
        arrays.append(tree)
        if hasattr(tree, "shape") and hasattr(tree, "dtype"):
            return len(tree.shape) if dynamic else tuple(tree.shape), tree.dtype, is_on_gpu(tree)
        spec = example_spec(tree, "an argument")
        return (len(spec.shape), spec.dtype) if dynamic else spec
    if is_plain(tree):
        return repr(tree)  # which tells 1 from 1.0, and 0.0 from -0.0
    options = getattr(tree, "__dataclass_params__", None)
    fields = tuple(getattr(tree, "__dict__", {}).items())
    if options and options.frozen and options.eq and fields and is_plain(fields):
        objects.append(type(tree))  # so that a new, equal one needs no walk
        return repr(fields)
    objects.append(tree)
    return None
