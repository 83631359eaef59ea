"""Runs an operator on arrays, as a graph of one node."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops.compiler.calling.program_cache import CachedProgram, ProgramCache
from tvmops.compiler.pipeline import compile
from tvmops.core import dtypes
from tvmops.core.errors import BadValue
from tvmops.graph import numbers, state
from tvmops.graph.captures import Captures, is_plain
from tvmops.graph.graph import Value
from tvmops.graph.op import COLD, Op, attribute_key
from tvmops.graph.signature import Attrs
from tvmops.graph.snapshots import Snapshot
from tvmops.graph.sparse import with_open_entries
from tvmops.graph.tracing import trace
from tvmops.runtime.arrays import Array, is_array, spec_of
from tvmops.runtime.cuda.arrays import gpu_spec, is_on_gpu, target_for
from tvmops.runtime.program import Program, scalar_array, unchecked, unchecked_for_torch
from tvmops.runtime.torch_tensors import are_ordinary, is_tensor

Warm = Callable[[tuple[Any, ...], Any], Any]
"""Takes the arguments of a call like an earlier one, and its `out`."""

_programs = ProgramCache()


def run_eagerly(
    op: Op, tensors: list[Any], attrs: Attrs, out: Any, req: Any, key: Any, positional: int
) -> Any:
    """`key` is how the operator knows a repeat of this call, with its `positional` arguments."""
    data = op.data_among(tensors)
    untyped = numbers.is_untyped(data)
    if untyped and _needs_float64(data, out):
        tensors, key = op.in_float64(tensors), None
    stand_ins = [Value(gpu_spec(tensor)) if is_on_gpu(tensor) else tensor for tensor in tensors]
    typed = op.typed_numbers(stand_ins)
    beside = [dtypes.canonical(a.dtype) for a, t in zip(op.data_among(typed), data) if is_array(t)]
    if not all(numbers.fits(t, dtypes.of_scalar(t, beside)) for t in data if type(t) is int):
        key = None  # another number stands for it
    specs = tuple(None if array is None else spec_of(array) for array in typed)
    if (opened := with_open_entries(op, specs)) is not specs:
        specs, key = opened, None
    target, captures = target_for(tensors), _captures_of(op, attrs)
    snapshot = captures.snapshot() if captures else None
    identity = op, specs, attribute_key(attrs), target, snapshot
    if (entry := _programs.find(identity)) is None:
        entry = _compiled(identity, attrs, captures)
    given = [tensor for tensor in tensors if tensor is not None]
    arrays = [array for array in typed if array is not None]
    if key is not None and req == "write" and isinstance(program := entry.call, Program):
        warm = _warm(program, given, arrays, positional, target)
        if warm and untyped:
            warm = _unless_wider(warm)
        if warm:
            op.warm_calls[key] = _guarded(warm, entry, captures, snapshot)
            entry.on_eviction[key] = functools.partial(op.warm_calls.pop, key, None)
    inputs = (own if is_array(own) else array for own, array in zip(given, arrays))
    return entry.call(*inputs, out=out, req=req)


def forget_programs() -> None:
    """So that the next calls pick up new tuning records."""
    _programs.clear()


def _needs_float64(data: Any, out: Any) -> bool:
    """With no array to give Python's floats a type, and no sight of what uses the result."""
    if hasattr(out, "dtype"):
        return dtypes.canonical(out.dtype) == "float64"
    return any(map(numbers.beyond_float32, data))


def _captures_of(op: Op, attrs: Attrs) -> Captures | None:
    if op.is_built_in:
        return None
    if objects := [value for value in attrs.values() if not is_plain(value)]:
        return Captures(op, *objects)
    if not isinstance(op.captures, Captures):
        op.captures = Captures(op)
    return op.captures


def _compiled(identity: Any, attrs: Attrs, captures: Captures | None) -> CachedProgram:
    op, specs, _, target, snapshot = identity
    results = []

    def apply(*inputs: Any) -> Any:
        results.append(op.apply(inputs, attrs))
        return results[0]

    graph = trace(apply, *specs)
    if captures:
        captures.after_tracing(snapshot)
    program = compile(graph, target)
    if isinstance(results[0], tuple) and len(results[0]) == 1:  # it stays a tuple
        return _programs.add(identity, program, lambda *args, **named: (program(*args, **named),))
    return _programs.add(identity, program)


def _warm(
    program: Program, given: list[Any], arrays: list[Array], positional: int, target: str
) -> Warm | None:
    count = len(given)
    if target == "cuda":
        on_gpu = all(map(is_on_gpu, given))
        return (lambda args, out: program(*args[:count], out=out)) if on_gpu else None
    if any(type(tensor) is np.ndarray and not tensor.dtype.isnative for tensor in given):
        return None
    if count == positional and all(type(tensor) is np.ndarray for tensor in given):
        return unchecked(program)
    return _converting(program, given, arrays)


def _converting(program: Program, given: list[Any], arrays: list[Array]) -> Warm:
    """A call with numbers or PyTorch tensors, or with attributes after the tensors."""
    count, call = len(given), unchecked(program)
    numbered = [
        (n, arrays[n].dtype.name) for n, t in enumerate(given) if type(t) in numbers.NUMBERS
    ]
    with_tensors = any(map(is_tensor, given))
    # For an array that NumPy will not export, all would be viewed in a way that pins a storage.
    exports = np.ndarray not in map(type, given) and "bfloat16" not in dict(numbered).values()
    for_torch = unchecked_for_torch(program) if with_tensors and exports else None

    def run(args: tuple[Any, ...], out: Any) -> Any:
        inputs = [*args[:count]]
        try:
            for n, dtype in numbered:
                inputs[n] = scalar_array(inputs[n], dtype)
        except BadValue:  # the long way knows what may stand for the number
            return COLD
        if not with_tensors:
            return call(inputs, out)
        if for_torch and out is None and are_ordinary(inputs):
            results = for_torch(inputs)
            return results[0] if len(results) == 1 else tuple(results)
        return program(*inputs, out=out)

    return run


def _unless_wider(warm: Warm) -> Warm:
    """For a call whose Python floats have no array to give them a type."""

    def run(args: tuple[Any, ...], out: Any) -> Any:
        return COLD if state.is_recording() or _needs_float64(args, out) else warm(args, out)

    return run


def _guarded(
    warm: Warm, entry: CachedProgram, captures: Captures | None, known: Snapshot | None
) -> Warm:
    def run(args: tuple[Any, ...], out: Any) -> Any:
        if captures is not None and captures.snapshot() is not known:
            return COLD
        entry.touch()
        return warm(args, out)

    return run
