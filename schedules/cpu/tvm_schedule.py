"""Takes a scheduled PrimFunc through TVM's own passes, to a phase for a CPU."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.tvm_functions import binds_threads, in_sequence
from tvmops.schedules.cpu.elementwise import Elementwise
from tvmops.schedules.emit.memory import as_pointer, declare, int64
from tvmops.schedules.template import Machine, Phase
from tvmops.schedules.traces import UsersCode


class CpuTvmSchedule(UsersCode):
    def filling(self, stage: Stage) -> Phase:
        template = Elementwise(Kernel((), (stage,)), self.machine)
        return template.phases(template.default())[0]

    def lowered(self, function: Any) -> list[Phase]:
        function = in_sequence(function) if binds_threads(function) else function
        return [as_phase(function, self.call.buffers, self.kernel.output, self.machine)]


def target_of(machine: Machine) -> Any:
    return tvm.target.Target({**machine.cpu.to_tvm().export(), "num-cores": machine.threads})


def as_phase(function: Any, buffers: Sequence[Tensor], writes: Tensor, machine: Machine) -> Phase:
    """`buffers` stand for its parameters."""
    function = function.without_attr("global_symbol")
    # Callers' arrays are aligned to their elements only.
    aligned = {
        p: tirx.decl_buffer(
            p.shape, p.dtype, p.name, data_alignment=max(1, p.dtype.bits // 8), layout=p.ty.layout
        )
        for p in function.params
    }
    function = tvm_ffi.structural_map(function, (ir.Var, lambda v: aligned.get(v, v)))
    target = target_of(machine).with_host(target_of(machine))
    lower, finalize, _ = tirx.get_tir_pipeline("s_tir")
    # These two want TVM's calling convention, or any other without buffers as parameters.
    skipped = ["tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize"]
    with tvm.transform.PassContext(disabled_pass=skipped):
        module = lower(tirx.transform.BindTarget(target)(tvm.IRModule({"main": function})))
    module["main"] = _with_our_convention(module["main"]).with_attr("target", target)
    module = tirx.transform.BF16StorageLegalize()(module)
    return Phase(finalize()(module)["main"], tuple(buffers), writes, 1, 0)


def _with_our_convention(function: Any) -> Any:
    """Its own parallel loops and temporaries reach the runtime through tvm_hooks.c."""
    parameters = [ir.Var(name, "int64") for name in ("args", "scratch", "task")]
    table = declare("table", len(function.params), "int64")
    statements = [tirx.DeclBuffer(table, data=as_pointer(parameters[0], "int64"))]
    for n, parameter in enumerate(function.params):
        address = as_pointer(tirx.BufferLoad(table, [int64(n)]), str(parameter.dtype))
        statements.append(tirx.DeclBuffer(parameter, data=address))
    # TVM frees a temporary at the end of its scope, which must come before the return.
    scoped = tirx.IfThenElse(tirx.GE(parameters[2], int64(0)), function.body, None)
    body = tirx.SeqStmt([*statements, scoped, tirx.Return(tirx.const(0))])
    for key, value in (("device_id", 0), ("device_type", 1)):
        body = tirx.AttrStmt(0, key, tirx.const(value), body)
    return tirx.PrimFunc(parameters, body, ir.PrimType("int32"))
