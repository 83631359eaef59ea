"""What TVM generates the CUDA for: a user's own code, and dlight's and MetaSchedule's schedules.

The last two are candidates for the tuner, for kernels that gather or that have a custom reducer.
"""

import contextlib
import functools
from typing import Any, Self

import tvm_ffi
from tvm import s_tir, tirx

from tvmops.ir import index as ix
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.products import matrix_factors
from tvmops.ir.tvm_functions import binds_threads, in_sequence, nodes_in, without_blocks
from tvmops.schedules.cuda.elementwise import CudaElementwise
from tvmops.schedules.cuda.tvm_lowering import as_phases, target_of
from tvmops.schedules.emit.to_te import survives_tvm, to_prim_func
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template
from tvmops.schedules.traces import Searched, UsersCode

_REORDERING_RULES = ("Reduction", "GeneralReduction", "Transpose")
_THREADS = 128


class CudaTvmSchedule(UsersCode):
    """A PrimFunc that binds no threads gets dlight's schedule, or else its loops as they are."""

    def filling(self, stage: Stage) -> Phase:
        return CudaElementwise.phase_for(stage, self.machine)

    def lowered(self, function: Any) -> list[Phase]:
        if self.call.function.trace is None and not binds_threads(function):
            rules = (*_REORDERING_RULES, "Fallback") if _is_all_blocks(function) else ()
            found = (_by_dlight(function, rule, self.machine) for rule in rules)
            function = next((each for each in found if each is not None), None) or _bound(function)
        elif not binds_threads(function):
            raise ValueError("its schedule binds no loop to blockIdx or threadIdx")
        return as_phases(function, self.call.buffers, self.kernel.output, self.machine, True)


def _by_dlight(function: Any, rule: str, machine: Machine) -> Any:
    """None if the rule does not take it. Some say so by raising."""
    from tvm.s_tir import dlight

    with contextlib.suppress(Exception), target_of(machine) as target:
        schedule = getattr(dlight.gpu, rule)().apply(function, target, False)
        return schedule.mod["main"] if binds_threads(schedule.mod["main"]) else None
    return None


def _is_all_blocks(function: Any) -> bool:
    """Whether it is as TE makes them: nests of loops, each around a block that stores one value."""
    root = (
        function.body.block.body
        if isinstance(function.body, s_tir.SBlockRealize)
        else function.body
    )
    for nest in tirx.stmt_list(root):
        while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.SERIAL:
            nest = nest.body
        if not isinstance(nest, s_tir.SBlockRealize) or nodes_in(nest, tirx.For, tirx.While):
            return False
        if not nest.block.iter_vars or any(v.iter_type not in (0, 2) for v in nest.block.iter_vars):
            return False
    return True


def _bound(function: Any) -> Any:
    """Outermost parallel loops get a thread for each step. Anything else runs in one thread."""
    function = without_blocks(function)
    statements = tirx.stmt_list(function.body)
    held = [a for a in nodes_in(function.body, tirx.AllocBuffer) if a.buffer.scope() == "global"]
    if not held and all(
        isinstance(s, tirx.For) and s.kind == tirx.ForKind.PARALLEL for s in statements
    ):
        nests = [_in_threads(s.loop_var, s.min, s.extent, _serial(s.body)) for s in statements]
    else:
        # A thread has little memory of its own, so large temporaries are made outside it.
        inner = tvm_ffi.structural_map(
            function.body, (tirx.AllocBuffer, lambda a: tirx.Evaluate(0) if a in held else a)
        )
        nests = [*held, _in_threads(tirx.Var("only", "int32"), 0, 1, _serial(inner))]
    return function.with_body(nests[0] if len(nests) == 1 else tirx.SeqStmt(nests))


def _serial(body: Any) -> Any:
    return in_sequence(tirx.PrimFunc([], body), list(tirx.ForKind)).body


def _in_threads(variable: Any, start: Any, count: Any, body: Any) -> Any:
    dtype, threads = str(variable.ty.dtype), min(_THREADS, max(int(count), 1))
    block, thread = tirx.Var("block", dtype), tirx.Var("thread", dtype)
    step = block * threads + thread
    body = tirx.IfThenElse(
        step < count, tirx.SeqStmt([tirx.Bind(variable, step + start), *tirx.stmt_list(body)]), None
    )
    for own, tag, extent in (
        (thread, "threadIdx.x", threads),
        (block, "blockIdx.x", max(-(-int(count) // threads), 1)),
    ):
        size = tirx.const(extent, dtype)
        body = tirx.AttrStmt(
            tirx.IterVar((tirx.const(0, dtype), size), own, 1, tag), "thread_extent", size, body
        )
    return body


def _only_a_fallback_fits(kernel: Kernel) -> bool:
    stage = kernel.stages[-1]
    if (
        kernel.dims
        or kernel.tvm
        or len(kernel.stages) > 1
        or stage.shortcut
        or matrix_factors(stage.reduction)
    ):
        return False
    gathers = any(ix.stride_along(load.args[0], stage.axes[-1]) is None for load in stage.loads)
    return (gathers or _is_ordered(stage)) and survives_tvm(kernel, None)


def _is_ordered(stage: Stage) -> bool:
    """A user's own combiner may not allow its terms to be reordered."""
    return stage.reduction is not None and stage.reduction.kind == "custom"


def _phases(function: Any, template: Template) -> list[Phase]:
    kernel = template.kernel
    return as_phases(function, (*kernel.inputs, kernel.output), kernel.output, template.machine)


class Dlight(Template):
    """The knob is the rule."""

    name = "dlight"
    depends_on_tvm = True

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        template = cls(kernel, machine) if _only_a_fallback_fits(kernel) else None
        return template if template and template._scheduled else None

    @functools.cached_property
    def _scheduled(self) -> dict[str, Any]:
        rules = ("Fallback", *(() if _is_ordered(self.stage) else _REORDERING_RULES))
        function = to_prim_func(self.kernel, None)
        found = {rule: _by_dlight(function, rule, self.machine) for rule in rules}
        return {rule: each for rule, each in found.items() if each is not None}

    def space(self) -> Space:
        return {"rule": list(self._scheduled)}

    def default(self) -> Knobs:
        return {"rule": next(iter(self._scheduled))}

    def phases(self, knobs: Knobs) -> list[Phase]:
        return _phases(self._scheduled[knobs["rule"]], self)


class CudaGenerated(Searched):
    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if _only_a_fallback_fits(kernel) else None

    def _setting(self, ms: Any) -> tuple[Any, Any, list[Any]]:
        made = ms.schedule_rule
        across = [] if _is_ordered(self.stage) else [made.CrossThreadReduction([32, 64, 128, 256])]
        rules = [
            *across,
            made.ParallelizeVectorizeUnroll(-1, -1, [0, 16, 64], True),
            made.AutoBind(),
        ]
        return to_prim_func(self.kernel, None), target_of(self.machine), rules

    def phases(self, knobs: Knobs) -> list[Phase]:
        return _phases(self._finished(knobs).mod["main"], self)
