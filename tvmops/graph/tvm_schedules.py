"""Runs the schedules of `@op.schedule`, and keeps each as a trace of TVM's instructions."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, te

from tvmops.core.errors import BadValue, last_line
from tvmops.graph.definition import Definition
from tvmops.ir.expr import producers
from tvmops.ir.tvm_functions import TvmFunction, require_standalone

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
    function = te.create_prim_func([*given, *results])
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
