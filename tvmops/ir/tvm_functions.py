"""A PrimFunc that a user brings, as plain data: which buffers it writes, and what it may call."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from tvmops.core import dtypes
from tvmops.core.cache import digest
from tvmops.core.errors import BadType, BadValue, Unsupported
from tvmops.core.spec import Spec, show_shape
from tvmops.ir.functions import FUNCTIONS

_RUNTIME = ("packed", "tvm_stack_", "tvm_throw", "TVMBackend", "call_ffi", "tvm_struct_")
_EXTERNS = ("tirx.call_extern", "tirx.call_pure_extern")
_MATH = {f.cuda.name for f in FUNCTIONS.values() if f.cuda.kind == "library"} - {"count_ones"}
_MATH |= {"exp10", "fmax", "fmin", "ldexp", "lgamma", "remainder", "rint", "round", "tgamma"}
_BARRIERS = ("tirx.tvm_storage_sync", "tirx.tvm_thread_allreduce", "tirx.tvm_warp_")


@dataclass(frozen=True)
class TvmFunction:
    """All its parameters are buffers of fixed shapes.

    Attributes:
        source: the PrimFunc, in TVM's JSON.
        inputs: for each parameter, the node's input that it holds at first. None stands for zeros.
        results: the parameters that it writes.
        trace: in JSON, a schedule of it. Then it was made of an operator's TE.
    """

    key: str
    source: str = field(compare=False, repr=False)
    inputs: tuple[int | None, ...]
    results: tuple[int, ...]
    trace: str | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def of(
        function: Any,
        inputs: Sequence[int | None],
        results: Sequence[int],
        trace: str | None = None,
    ) -> "TvmFunction":
        function = function.with_attr("global_symbol", "main")
        key = digest(tvm_ffi.structural_hash(function, True), [*inputs], [*results], trace)[:24]
        return TvmFunction(key, ir.save_json(function), tuple(inputs), tuple(results), trace)

    def loaded(self) -> Any:
        return ir.load_json(self.source)


def nodes_in(root: Any, *kinds: type) -> list[Any]:
    """Operands first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kinds, found.append))
    return found


def calls_in(function: Any) -> list[str]:
    """The intrinsics that it calls."""
    return [call.op.name for call in nodes_in(function.body, ir.Call) if isinstance(call.op, ir.Op)]


def is_buffer(parameter: Any) -> bool:
    return isinstance(parameter.ty, tirx.BufferType)


def spec_of_buffer(buffer: Any) -> Spec:
    shape = [tvm.sym.Analyzer().simplify(size) for size in buffer.shape]
    if not all(isinstance(size, tirx.IntImm) for size in shape):
        raise BadValue(
            f"no argument gives the size of buffer {buffer.name!r}, {list(buffer.shape)}"
        )
    return Spec([int(size) for size in shape], dtypes.canonical(buffer.dtype))


def without_blocks(function: Any) -> Any:
    """As plain loops."""
    passes = s_tir.transform
    steps = (
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.LowerMatchBuffer(),
        passes.LowerOpaqueBlock(),
    )
    return tvm.transform.Sequential(steps)(tvm.IRModule({"main": function}))["main"]


def accesses(function: Any) -> tuple[set[int], set[int]]:
    """The parameters that it writes, and those that it reads before it has written them."""
    function = without_blocks(function)
    owners = {parameter: n for n, parameter in enumerate(function.params)}
    written, early = set[int](), set[int]()
    for part in nodes_in(function.body, tirx.DeclBuffer, tirx.BufferStore, ir.TensorLoad):
        if isinstance(part, tirx.DeclBuffer):
            viewed = [var for var in nodes_in(part, ir.Var) if var in owners]
            if viewed:
                owners[part.buffer] = owners[viewed[0]]
        elif isinstance(part, tirx.BufferStore) and part.buffer in owners:
            written.add(owners[part.buffer])
        elif isinstance(part, ir.TensorLoad) and part.source in owners:
            early.update({owners[part.source]} - written)
    return written, early


def require_standalone(function: Any) -> None:
    """A program and an export hold no part of TVM, and no library but C's own."""
    for call in reversed(nodes_in(function.body, ir.Call)):
        if not isinstance(call.op, ir.Op):
            raise Unsupported(f"it calls the function {call.op.name_hint!r}; inline that")
        named = [arg.value for arg in call.args[:1] if isinstance(arg, ir.StringImm)]
        name = next(iter(named), call.op.name)
        if any(word in call.op.name for word in _RUNTIME):
            raise Unsupported(
                f"it calls {name!r} in TVM's runtime, which no program holds; write it in TIR"
            )
        if call.op.name in _EXTERNS and _MATH.isdisjoint([name, name.removesuffix("f")]):
            raise Unsupported(f"it calls the external function {name!r}, which is not of math.h")
        if call.op.name == "tirx.tvm_access_ptr":
            raise Unsupported("it takes a buffer's access_ptr; load and store its elements instead")
    if nodes_in(function.body, tirx.AssertStmt):
        raise Unsupported("its assert would call TVM's runtime, which no program holds; remove it")


def specialized(function: Any, given: Mapping[int, Spec], numbers: Mapping[int, Any]) -> Any:
    """For arrays of these specs, and these numbers, by the positions of its parameters."""
    params, sizes = list(function.params), dict[Any, int]()
    for n, spec in given.items():
        if dtypes.canonical(params[n].dtype) != spec.dtype:
            raise BadType(f"{params[n].name!r} must be {params[n].dtype}, not {spec.dtype}")
        for size, extent in zip(params[n].shape, spec.shape):
            sizes.update({size: extent} if isinstance(size, ir.Var) and size not in sizes else {})
    sizes |= {params[n]: value for n, value in numbers.items()}
    for parameter in filter(is_buffer, params):
        steps = [math.prod(parameter.shape[n + 1 :]) for n in range(len(parameter.strides))]
        sizes |= {v: 0 for v in [parameter.elem_offset] if isinstance(v, ir.Var)}
        sizes |= {v: step for v, step in zip(parameter.strides, steps) if isinstance(v, ir.Var)}

    def fixed(var: Any) -> Any:
        if var not in sizes:
            return var
        if isinstance(sizes[var], int | float):
            return tirx.const(sizes[var], str(var.ty.dtype))
        return tvm_ffi.structural_map(sizes[var], (ir.Var, fixed)).astype(var.ty.dtype)

    buffers = tirx.PrimFunc([*filter(is_buffer, params)], function.body, attrs=function.attrs)
    result = _substituted(buffers, sizes, fixed)
    for n, buffer in zip((n for n, p in enumerate(params) if is_buffer(p)), result.params):
        spec = spec_of_buffer(buffer)
        if n in given and spec != given[n]:
            shapes = f"{show_shape(spec.shape)}, not {show_shape(given[n].shape)}"
            raise BadValue(f"{buffer.name!r} must have shape {shapes}")
        _require_row_major(buffer, spec)
    return result


def _substituted(function: Any, variables: Collection[Any], fixed: Any) -> Any:
    """TVM rebuilds buffers only for the variables among a function's parameters."""
    wider = tirx.PrimFunc([*function.params, *variables], function.body, attrs=function.attrs)
    return wider.specialize({var: fixed(var) for var in variables}) if variables else function


def _require_row_major(buffer: Any, spec: Spec) -> None:
    analyzer = tvm.sym.Analyzer()
    steps = [math.prod(spec.shape[n + 1 :]) for n in range(len(buffer.strides))]
    pairs = [(buffer.elem_offset, 0), *zip(buffer.strides, steps)]
    if not all(analyzer.can_prove(own == usual) for own, usual in pairs):
        raise Unsupported(f"buffer {buffer.name!r} has strides or an offset; declare it compact")


def binds_threads(function: Any) -> bool:
    loops = (loop.kind == tirx.ForKind.THREAD_BINDING for loop in nodes_in(function.body, tirx.For))
    return any(loops) or any(
        s.attr_key == "thread_extent" for s in nodes_in(function.body, tirx.AttrStmt)
    )


def in_sequence(function: Any, kinds: Collection[Any] = (tirx.ForKind.THREAD_BINDING,)) -> Any:
    """With plain loops for those of these `kinds`, and for the threads of a GPU."""
    if barrier := next((name for name in calls_in(function) if name.startswith(_BARRIERS)), None):
        raise Unsupported(f"it synchronises threads with {barrier}, so it runs on a GPU alone")

    def plain(loop: Any) -> Any:
        if loop.kind not in kinds:
            return loop
        return tirx.For(
            loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body, step=loop.step
        )

    def looped(statement: Any) -> Any:
        if statement.attr_key != "thread_extent":
            return statement
        var = statement.node.var
        return tirx.For(
            var,
            tirx.const(0, str(var.ty.dtype)),
            statement.value,
            tirx.ForKind.SERIAL,
            statement.body,
        )

    return function.with_body(
        tvm_ffi.structural_map(function.body, [(tirx.For, plain), (tirx.AttrStmt, looped)])
    )
