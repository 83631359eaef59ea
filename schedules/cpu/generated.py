"""MetaSchedule's generated space, which the tuner searches for kernels that no template fits.

    y[i, j] = x[i, j * j % n]    is tiled, vectorised and unrolled by TVM's own rules

The knobs are a sketch's number and the decisions taken in it. The sketches are generated anew each
time, so a record holds numbers only, and never instructions to replay.
"""

import contextlib
import functools
import random
import sys
import types
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from tvmops.ir.kernel import Kernel
from tvmops.schedules.emit.memory import as_pointer, declare, int64
from tvmops.schedules.emit.to_te import survives_tvm, to_prim_func, tree_size
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_INTRINSICS = "tvm.s_tir.tensor_intrin"
_MOST_UNROLLED_NODES = 16000


class Generated(Template):
    name = "metaschedule"
    depends_on_tvm = True

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        reduction = kernel.stages[-1].reduction
        # Its rules reorder reductions, which a user's own combiner may not allow.
        ordered = reduction is not None and reduction.kind == "custom"
        return cls(kernel, machine) if not ordered and survives_tvm(kernel, machine.cpu) else None

    @functools.cached_property
    def _context(self) -> Any:
        from tvm.s_tir import meta_schedule as ms

        # TVM unrolls by counting statements, however long, and would compile for minutes.
        size = tree_size(self.kernel, self.machine.cpu)
        steps = [n for n in (0, 16, 64, 512) if n * size <= _MOST_UNROLLED_NODES]
        unrolling = ms.schedule_rule.ParallelizeVectorizeUnroll
        rules = [
            unrolling(16, 64, steps, True) if isinstance(rule, unrolling) else rule
            for rule in ms.ScheduleRule.create("llvm")
        ]
        generator = ms.space_generator.PostOrderApply(
            sch_rules=rules,
            postprocs=ms.Postproc.create("llvm"),
            mutator_probs={},
        )
        options = {**self.machine.cpu.to_tvm().export(), "num-cores": self.machine.threads}
        module = tvm.IRModule({"main": to_prim_func(self.kernel, self.machine.cpu)})
        # A context imports every tensor intrinsic, which takes a minute. These rules use none.
        with _stubbed(_INTRINSICS):
            return ms.TuneContext(
                module,
                target=tvm.target.Target(options),
                space_generator=generator,
                rand_state=1,
                num_threads=1,
            )

    @functools.cached_property
    def _sketches(self) -> list[Any]:
        return [sketch.trace.simplified(True) for sketch in self._context.generate_design_space()]

    def _replay(self, sketch: int, decisions: list[Any], seed: int = 1) -> Any:
        """Decisions that are None, or missing at the end, are drawn at random."""
        schedule, given = s_tir.Schedule(self._context.mod, seed=seed), iter(decisions)

        def decide(instruction: Any, *_: Any) -> Any:
            return next(given, None) if instruction.kind.name.startswith("Sample") else None

        self._sketches[sketch].apply_to_schedule(schedule, True, decide)
        return schedule

    def _finished(self, knobs: Knobs) -> Any:
        schedule = self._replay(knobs["sketch"], knobs["decisions"])
        schedule.enter_postproc()
        if not all(step.apply(schedule) for step in self._context.space_generator.postprocs):
            raise ValueError("MetaSchedule rejects these decisions")
        return schedule

    def _draw(self, sketch: int, kept: list[Any], rng: random.Random) -> Knobs:
        try:
            trace = self._replay(sketch, kept, rng.randrange(1, 1 << 30)).trace
        except (RuntimeError, ValueError):
            return {}
        taken = [trace.get_decision(i) for i in trace.insts if i.kind.name.startswith("Sample")]
        return {"sketch": sketch, "decisions": [np.array(d, "int64").tolist() for d in taken]}

    def space(self) -> Space:
        return {"sketch": range(len(self._sketches))}

    def default(self) -> Knobs:
        return self._draw(0, [], random.Random(0))

    def sample(self, rng: random.Random) -> Knobs:
        return self._draw(rng.randrange(len(self._sketches)), [], rng)

    def mutate(self, knobs: Knobs, rng: random.Random) -> Knobs:
        dropped = rng.randrange(max(1, len(knobs["decisions"])))
        kept = [None if n == dropped else d for n, d in enumerate(knobs["decisions"])]
        return self._draw(knobs["sketch"], kept, rng)

    def accepts(self, knobs: Knobs) -> bool:
        try:
            exact = self._draw(knobs["sketch"], knobs["decisions"], random.Random(0)) == knobs
            return exact and self._finished(knobs) is not None
        except (LookupError, RuntimeError, TypeError, ValueError):
            return False

    def features(self, knobs: Knobs) -> list[float]:
        from tvm.s_tir import meta_schedule as ms

        candidate = ms.MeasureCandidate(self._finished(knobs), [])
        (stores,) = ms.feature_extractor.PerStoreFeature().extract_from(self._context, [candidate])
        return [knobs["sketch"], *stores.numpy().max(axis=0, initial=0)]

    def phases(self, knobs: Knobs) -> list[Phase]:
        function = self._finished(knobs).mod["main"].without_attr("global_symbol")
        # Callers' arrays are aligned to their elements only.
        buffers = {
            p: tirx.decl_buffer(
                p.shape, p.dtype, p.name, data_alignment=p.dtype.bits // 8, layout=p.ty.layout
            )
            for p in function.params
        }
        function = tvm_ffi.structural_map(function, (ir.Var, lambda v: buffers.get(v, v)))
        target = self._context.target.with_host(self._context.target)
        lower, finalize, _ = tirx.get_tir_pipeline("s_tir")
        # These two want TVM's calling convention, and would find nothing to do.
        skipped = ["tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize"]
        with tvm.transform.PassContext(disabled_pass=skipped):
            module = lower(tirx.transform.BindTarget(target)(tvm.IRModule({"main": function})))
        module["main"] = _with_our_convention(module["main"]).with_attr("target", target)
        buffers_in_order = (*self.kernel.inputs, self.kernel.output)
        return [Phase(finalize()(module)["main"], buffers_in_order, self.kernel.output, 1, 0)]


@contextlib.contextmanager
def _stubbed(module: str) -> Iterator[None]:
    stub = types.ModuleType(module)
    sys.modules.setdefault(module, stub)
    try:
        yield
    finally:
        if sys.modules[module] is stub:
            del sys.modules[module]


def _with_our_convention(function: Any) -> Any:
    """Its own parallel loops and temporaries reach the runtime through tvm_hooks.c."""
    parameters = [ir.Var(name, "int64") for name in ("args", "scratch", "task")]
    table = declare("table", len(function.params), "int64")
    statements = [tirx.DeclBuffer(table, data=as_pointer(parameters[0], "int64"))]
    for n, parameter in enumerate(function.params):
        address = as_pointer(tirx.BufferLoad(table, [int64(n)]), str(parameter.dtype))
        statements.append(tirx.DeclBuffer(parameter, data=address))
    body = tirx.SeqStmt([*statements, *tirx.stmt_list(function.body), tirx.Return(tirx.const(0))])
    for key, value in (("device_id", 0), ("device_type", 1)):
        body = tirx.AttrStmt(0, key, tirx.const(value), body)
    return tirx.PrimFunc(parameters, body, ir.PrimType("int32"))
