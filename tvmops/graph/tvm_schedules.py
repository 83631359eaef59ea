"""Runs the schedules of `@op.schedule`, and keeps each as a trace of TVM's instructions."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, te, tirx

from tvmops.core.errors import BadValue, last_line
from tvmops.graph.definition import Definition
from tvmops.ir.expr import producers
from tvmops.ir.tvm_functions import TvmFunction, nodes_in, require_standalone

KINDS = ("llvm", "cuda")


def with_schedules(
    definition: Definition,
    schedules: Mapping[str, Callable[[Any], Any]],
    placeholders: Sequence[Any],
    results: Sequence[Any],
) -> Definition:
    """A schedule that fails leaves its error, for a build for that kind of target to raise."""
    given = [tensor for tensor in placeholders if tensor is not None]
    if not all(tensor.size for tensor in (*definition.outputs, *filter(None, definition.inputs))):
        return definition
    if definition.inner is not None:
        raise BadValue("a scan or an extern takes no schedule; only te.compute does")
    found = []
    for kind, schedule in schedules.items():
        made: TvmFunction | str | None
        try:
            is_open = any(t.dims for t in producers(definition.outputs))
            made = None if is_open else _traced(schedule, given, results)
        except Exception as error:
            made = f"its schedule for {kind} failed: {last_line(error)}"
        found.append((kind, made))
    return dataclasses.replace(definition, schedules=tuple(found))


def _traced(
    schedule: Callable[[Any], Any], given: Sequence[Any], results: Sequence[Any]
) -> TvmFunction:
    buffers = list(given)
    for tensor in results:
        taken = any(
            tensor.op.same_as(b.op) and tensor.value_index == b.value_index for b in buffers
        )
        buffers.append(_copy(tensor, f"copy{len(buffers)}") if taken else tensor)
    function = _with_a_first_step(te.create_prim_func(buffers))
    sch = s_tir.Schedule(function, seed=1)
    returned = schedule(sch)
    if isinstance(returned, s_tir.Schedule) and not returned.same_as(sch):
        raise BadValue("it must change the Schedule that it is given, and not return another")
    require_standalone(scheduled := sch.mod["main"])
    for old, new in zip(function.params, scheduled.params, strict=True):
        if not old.same_as(new):
            raise BadValue(
                f"it changes the layout of {old.name!r}, which is the caller's"
                "; transform a cache_read of it"
            )
    inputs = [*range(len(given)), *[None] * len(results)]
    written = range(len(given), len(inputs))
    return TvmFunction.of(
        function, inputs, written, ir.save_json(tvm_ffi.convert(sch.trace.as_json()))
    )


def _copy(tensor: Any, name: str) -> Any:
    return te.compute(tensor.shape, lambda *index: tensor(*index), name)


def _with_a_first_step(function: Any) -> Any:
    """TVM writes a reduction's identity in its first step, so an empty range gets an idle one."""
    lengthened: set[Any] = set()

    def guarded(call: Any) -> Any:
        block, axes, body = call.block, [], call.block.body
        for axis, value in zip(block.iter_vars, call.iter_values):
            start, count = axis.dom.min, axis.dom.extent
            starts = block.init is not None and axis.iter_type == tirx.IterVar.CommReduce
            if starts and not tvm.sym.Analyzer().can_prove(count > 0):
                lengthened.update(nodes_in(value, ir.Var))
                body = tirx.IfThenElse(count > 0, body, None)
                steps = ir.Range.from_min_extent(start, tirx.max(count, 1))
                axis = tirx.IterVar(steps, axis.var, axis.iter_type)
            axes.append(axis)
        parts = block.reads, block.writes, block.name_hint, body, block.init, block.alloc_buffers
        block = s_tir.SBlock(axes, *parts, block.match_buffers, block.annotations)
        return s_tir.SBlockRealize(call.iter_values, call.predicate, block)

    def longer(loop: Any) -> Any:
        if loop.loop_var not in lengthened:
            return loop
        return tirx.For(loop.loop_var, loop.min, tirx.max(loop.extent, 1), loop.kind, loop.body)

    rules = [(s_tir.SBlockRealize, guarded), (tirx.For, longer)]
    return function.with_body(tvm_ffi.structural_map(function.body, rules))
