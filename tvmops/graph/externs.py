"""The definition of a node that runs a user's own TIR: that of a `te.extern`, or of `from_tvm`."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tvmops.core.dims.size import is_open
from tvmops.core.errors import BadValue
from tvmops.core.spec import Spec
from tvmops.graph.definition import Definition
from tvmops.ir import index as ix
from tvmops.ir.expr import Tensor, node
from tvmops.ir.from_te import extent_in_te
from tvmops.ir.scalar import reduce
from tvmops.ir.tvm_functions import (
    TvmFunction,
    accesses,
    nodes_in,
    require_standalone,
    spec_of_buffer,
    specialized,
)

FUNCTION, STARTS = "tvmops.function", "tvmops.starts"
"""Attributes of an extern that is a whole PrimFunc: that, and each parameter's input, or -1."""


def extern_definition(operation: Any, specs: Sequence[Spec], origin: Any) -> Definition:
    """The operation's outputs come first, and then a copy of any input that it writes."""
    results = [operation.output(n) for n in range(operation.num_outputs)]
    require_fixed([*operation.inputs, *results])
    if FUNCTION in operation.attrs:
        function = operation.attrs[FUNCTION]
        inputs = [None if n < 0 else n for n in map(int, operation.attrs[STARTS])]
        written = sorted(accesses(function)[0])
    else:
        buffers = [*operation.input_placeholders, *operation.output_placeholders]
        function = tirx.PrimFunc(buffers, operation.body).with_attr(
            {"tirx.noalias": True, "s_tir": True}
        )
        require_standalone(function)
        function = specialized(function, dict(enumerate(specs)), {})
        inputs = [*range(len(specs)), *[None] * len(results)]
        written = [
            *range(len(specs), len(buffers)),
            *sorted(n for n in accesses(function)[0] if n < len(specs)),
        ]
    leaves = tuple(Tensor.leaf(f"buffer {n}", s.shape, s.dtype) for n, s in enumerate(specs))
    plain = TvmFunction.of(function, inputs, written)
    outputs = tuple(_result(function, plain, n, leaves) for n in written)
    return Definition(leaves, outputs, (), True, function=plain, origin=origin)


def require_fixed(tensors: Sequence[Any]) -> None:
    if any(is_open(extent_in_te(size)) for tensor in tensors for size in tensor.shape):
        raise BadValue("a PrimFunc or a te.extern takes no open sizes; fix them, or write it in TE")


def _result(function: Any, plain: TvmFunction, parameter: int, leaves: Sequence[Tensor]) -> Tensor:
    """Nothing evaluates this. It tells checks that the result may round, as a long sum does."""
    spec = spec_of_buffer(function.params[parameter])
    counts = [loop.extent for loop in nodes_in(function.body, tirx.For)]
    longest = max((int(n) for n in counts if isinstance(n, tirx.IntImm)), default=0)
    loads = tuple(leaf[(0,) * len(leaf.shape)] for leaf in leaves)
    term = node("opaque", spec.dtype, loads, (plain.key, parameter))
    return Tensor.computed(spec.shape, reduce("add", term, ix.reduce_axes([max(longest, 2)])))
