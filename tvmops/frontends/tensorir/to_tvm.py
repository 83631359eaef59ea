"""`to_tvm`: a graph as one PrimFunc, with a block for each tensor that we would store."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, te, tirx

from tvmops.compiler.planning.inlining import inline
from tvmops.compiler.planning.tvm_kernels import with_schedules_for
from tvmops.core.errors import Unsupported
from tvmops.core.exiting import inside_tvm
from tvmops.graph.graph import Graph, Node, require_graph
from tvmops.graph.lowering import Opaque, lower
from tvmops.graph.resizing import decided_dims, input_dims
from tvmops.graph.run_keys import key_of
from tvmops.graph.scopes import ScopeNode
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, topological
from tvmops.ir.kernel import Label, with_loads
from tvmops.ir.rewrite import find
from tvmops.ir.scalar import const, select
from tvmops.runtime.arrays import Array
from tvmops.schedules.emit.memory import int64
from tvmops.schedules.emit.portable import PortableScalars, from_bits, size_in_tir
from tvmops.schedules.emit.to_te import as_te

_MOST_LITERALS = 64
"""A larger constant is kept as text, from which a block decodes it."""


@inside_tvm()
def to_tvm(graph: Graph) -> Any:
    """An IRModule whose `main(*inputs, *outputs)` stock TVM builds, and whose blocks it schedules.

    The new values of any state follow the outputs. Open sizes are variables, and constants are in
    the module. It has TVM's semantics: a subscript out of range is clamped, and raises nothing.
    """
    require_graph(graph)
    for node in graph.nodes:
        if isinstance(node, ScopeNode):
            raise Unsupported(f"to_tvm takes no loops or branches, and {node.form.name} is one")
    for dim in decided_dims(graph):
        raise Unsupported(
            f"to_tvm: the data decides the size {dim.name!r}, which no buffer can have"
        )
    if key_of(graph):
        raise Unsupported(
            "to_tvm: the graph draws new random numbers in each run, which TVM does not count"
        )
    graph = with_schedules_for("", graph)
    network = lower(graph.arguments.values(), graph.ends)
    variables = {dim.name: te.var(dim.name, "int64") for dim in input_dims(graph)}
    writer = _Writer(variables)
    for tensor, name in zip(network.inputs, graph.inputs):
        writer.made[tensor] = te.placeholder(writer.shape(tensor), tensor.dtype, name)
    makers = {tensor: scope for scope in network.scopes for tensor in scope.outputs}
    needed = [*network.outputs, *(tensor for scope in network.scopes for tensor in scope.passed)]
    stored = inline([tensor for tensor in needed if tensor.size])
    names = dict(zip(network.outputs, [*graph.outputs, *(f"new_{name}" for name in graph.updates)]))

    def sources(tensor: Tensor) -> Sequence[Tensor]:
        if tensor in stored:
            return [load.value for load in find(stored[tensor].body, "load")]
        return makers[tensor].passed if tensor in makers else ()

    for tensor in topological(network.outputs, sources):
        if tensor in network.constants:
            writer.constant(tensor, network.constants[tensor])
        elif tensor in makers and tensor not in writer.made:
            writer.function(makers[tensor])
        elif tensor not in writer.made:
            body = stored[tensor].body if tensor in stored else const(0, tensor.dtype)
            label = names.get(tensor) or network.labels.get(tensor, [Label("block")])[0].operator
            writer.made[tensor] = writer.computed(tensor, body, label)
    buffers = [writer.made[tensor] for tensor in network.inputs]
    for tensor, name in zip(network.outputs, [*graph.outputs, *graph.updates]):
        own = (
            tensor in stored
            and writer.made[tensor].op.num_outputs == 1
            and not any(writer.made[tensor].same_as(b) for b in buffers)
        )
        buffers.append(
            writer.made[tensor] if own else writer.computed(tensor, tensor[tensor.axes], name)
        )
    return tvm.IRModule({"main": te.create_prim_func(buffers)})


class _Writer:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables, self.made = variables, dict[Tensor, Any]()

    def shape(self, tensor: Tensor) -> list[Any]:
        return [size_in_tir(size, self.variables) for size in tensor.shape]

    def computed(self, tensor: Tensor, body: Expr, name: str) -> Any:
        def clamped(load: Expr) -> Expr:
            source: Tensor = load.value
            return source[tuple(map(ix.inside, load.args, source.shape))]

        scalars = functools.partial(PortableScalars, variables=self.variables)
        return as_te(
            tensor.shape, with_loads(body, clamped), self.made, scalars, None, name, tensor.dtype
        )

    def constant(self, tensor: Tensor, array: Array) -> None:
        if array.size > _MOST_LITERALS:
            self.made[tensor] = _decoded(array, tensor.name)
            return
        position, body = ix.flatten(tensor.axes, tensor.shape), const(0, tensor.dtype)
        for n, value in enumerate(array.ravel().tolist()):
            body = select(position.equals(n), const(value, tensor.dtype), body)
        self.made[tensor] = self.computed(tensor, body, tensor.name)

    def function(self, scope: Opaque) -> None:
        """A user's PrimFunc, after the loops that give its results their first values."""
        assert isinstance(scope.form, Node) and scope.form.definition.function
        own = scope.form.definition.function
        function = own.loaded()

        def body(inputs: Any, outputs: Any) -> Any:
            written = dict(zip(own.results, outputs))
            starts = [None if n is None else inputs[n] for n in own.inputs]
            new = {p: written.get(n, starts[n]) for n, p in enumerate(function.params)}
            moved = tvm_ffi.structural_map(function.body, (ir.Var, lambda v: new.get(v, v)))
            return tirx.SeqStmt(
                [*(_filled(b, starts[n]) for n, b in written.items()), *tirx.stmt_list(moved)]
            )

        given = [self.made[tensor] for tensor in scope.passed]
        outputs = [tirx.decl_buffer(self.shape(t), t.dtype, layout=None) for t in scope.outputs]
        made = te.extern(
            [tuple(output.shape) for output in outputs],
            given,
            body,
            scope.form.op.name,
            in_buffers=[tirx.decl_buffer(t.shape, t.dtype, layout=None) for t in given],
            out_buffers=outputs,
        )
        self.made.update(zip(scope.outputs, made if isinstance(made, list) else [made]))


def _filled(buffer: Any, source: Any) -> Any:
    """With a copy of `source`, or with zeros."""
    indices = [tirx.Var("i", str(size.ty.dtype)) for size in buffer.shape]
    value = tirx.const(0, str(buffer.dtype)) if source is None else tirx.BufferLoad(source, indices)
    body = tirx.BufferStore(buffer, value, indices)
    for index, size in reversed(list(zip(indices, buffer.shape))):
        body = tirx.For(index, tirx.const(0, str(size.ty.dtype)), size, tirx.ForKind.SERIAL, body)
    return body


def _decoded(array: Array, name: str) -> Any:
    """TIR's only constant data is text. Each letter here holds four bits, the lowest first."""
    content, count = np.ascontiguousarray(array).reshape(-1).view(np.uint8), 2 * array.itemsize
    letters = (np.stack([content & 15, content >> 4], 1) | ord("@")).tobytes().decode()
    text, bits = (
        tirx.decl_buffer([int64(len(letters))], "uint8", "text", data_alignment=1, layout=None),
        f"uint{8 * array.itemsize}",
    )

    def decode(_: Any, outputs: Any) -> Any:
        n = tirx.Var("n", "int64")
        digits = [
            (tirx.BufferLoad(text, [n * count + d]).astype(bits) & tirx.const(15, bits))
            << tirx.const(4 * d, bits)
            for d in range(count)
        ]
        whole = functools.reduce(tirx.bitwise_or, digits)
        value = whole.astype("bool") if array.dtype == bool else from_bits(array.dtype.name, whole)
        places = [n // math.prod(array.shape[d + 1 :]) % size for d, size in enumerate(array.shape)]
        loop = tirx.For(
            n,
            int64(0),
            int64(array.size),
            tirx.ForKind.SERIAL,
            tirx.BufferStore(outputs[0], value, places),
        )
        pointer = tirx.reinterpret(
            ir.PointerType(ir.PrimType("uint8"), "global"), ir.StringImm(letters)
        )
        return tirx.SeqStmt([tirx.DeclBuffer(text, data=pointer), loop])

    return te.extern([tuple(map(int64, array.shape))], [], decode, name, array.dtype.name)
