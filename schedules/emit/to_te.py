"""Writes a stage back as TE, for TVM's own schedules."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.targets import Cpu
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, node, postorder
from tvmops.ir.kernel import Kernel
from tvmops.ir.rewrite import find, is_sum_of_products, reduction_in, substitute, tabulated
from tvmops.ir.scalar import Reduction, operand
from tvmops.schedules.emit.legalize import legalize
from tvmops.schedules.emit.memory import STORAGE, int64
from tvmops.schedules.emit.portable import PortableScalars, Scalars, from_bits
from tvmops.schedules.emit.translate import to_bytes

_LARGEST_TREE, _LARGEST_SHARED = 4000, 200


def survives_tvm(kernel: Kernel, target: Cpu | None) -> bool:
    """Whether TVM can take the kernel without changing what it does to a NaN or an infinity.

    Its simplifier folds `x - x`, `x * 0`, `x == x` and `not x < y`, and walks expressions as trees.
    """
    for part in postorder([legalize(kernel.stages[-1].body, target, for_tvm=True)]):
        floats = [arg for arg in part.args if arg.dtype in dtypes.FLOATS]
        if part.op in ("sub", "div", "eq", "lt", "le") and len(floats) == 2 > len(set(floats)):
            return False
        if part.op in ("mul", "div") and any(a.op == "const" and not a.value for a in floats):
            return False
        if part.op == "not" and any(
            e.op in ("lt", "le") and e.args[0].dtype in dtypes.FLOATS for e in postorder(part.args)
        ):
            return False
    return len(kernel.stages) == 1 and tree_size(kernel, target) <= _LARGEST_TREE


def tree_size(kernel: Kernel, target: Cpu | None) -> int:
    """How many nodes the kernel's expression has when none is shared."""
    sizes: dict[Expr, int] = {}
    for part in postorder([legalize(kernel.stages[-1].body, target, for_tvm=True)]):
        sizes[part] = 1 + sum(sizes[arg] for arg in part.args)
    return max(sizes.values())


def to_prim_func(kernel: Kernel, target: Cpu | None) -> Any:
    """A function of the kernel's inputs, then its output. Without a CPU it is for any target."""
    stage, scalars = kernel.stages[-1], Scalars if target else PortableScalars
    inputs = {
        t: te.placeholder([int64(t.size)], STORAGE.get(t.dtype, t.dtype), t.name)
        for t in kernel.inputs
    }
    stored = STORAGE.get(stage.out.dtype, stage.out.dtype)
    output = as_te(stage.shape, stage.body, inputs, scalars, target, "result", stored)
    return te.create_prim_func([*inputs.values(), output])


def as_te(
    shape: tuple[int, ...],
    body: Expr,
    inputs: Mapping[Tensor, Any],
    scalars: Callable[..., Scalars],
    target: Cpu | None,
    name: str,
    dtype: str,
) -> Any:
    """A TE tensor of that `dtype`. A reduction with an epilogue has a stage of its own."""
    axes, inputs, reduced = ix.output_axes(shape), dict(inputs), reduction_in(body)
    size = scalars(inputs, {}).size

    def legal(expr: Expr) -> Expr:
        """TVM walks an expression as a tree, so a large part that is shared gets a stage too."""
        expr, sizes = legalize(expr, target, for_tvm=True), dict[Expr, int]()
        uses = Counter(arg for part in postorder([expr]) for arg in part.args)
        done: dict[Expr, Expr] = {}
        for part in postorder([expr]):
            new = node(
                part.op,
                part.dtype,
                tuple(done[arg] for arg in part.args),
                part.value,
                part.lo,
                part.hi,
            )
            sizes[part] = 1 + sum(sizes[arg] for arg in part.args)
            shared = uses[part] > 1 and sizes[part] > _LARGEST_SHARED and part.dtype != INDEX
            if (
                shared
                and target is None
                and not find(new, "operand")
                and part.dtype not in dtypes.HALVES
            ):
                new = tabulated(new, sorted(new.axes, key=ix.by_name))
                table, sizes[part] = new.value, 1
                inputs[table] = compute(
                    table.shape,
                    lambda known, table=table: scalars(inputs, known).value(table.body),
                    "shared",
                )
            done[part] = new
        return done[expr]

    def compute(shape: tuple[int, ...], element: Callable[..., Any], name: str) -> Any:
        own = ix.output_axes(shape)
        return te.compute(
            list(map(size, shape)), lambda *at: element(dict(zip(own, at))), name=name
        )

    def totals(known: dict[Expr, Any]) -> Any:
        inner = [te.reduce_axis((int64(0), size(axis.extent))) for axis in reduction.axes]
        known |= zip(reduction.axes, (a.var for a in inner))
        terms = [legal(source) for source in reduction.sources]
        if is_sum_of_products(reduction, terms[0]):
            terms = [node("raw_mul", terms[0].dtype, terms[0].args)]  # which LLVM may contract
        sources = [scalars(inputs, known).value(term) for term in terms]
        sides = [[tirx.Var(side, source.ty) for source in sources] for side in ("lhs", "rhs")]
        for side, variables in zip(("lhs", "rhs"), sides):
            known |= {
                operand(side, n, s.dtype): variables[n] for n, s in enumerate(reduction.sources)
            }
        steps, starts = (
            [scalars(inputs, known).value(legal(e)) for e in part]
            for part in (reduction.combiners, reduction.identities)
        )
        reducer, always = tirx.CommReducer(*sides, steps, starts), tirx.const(True)
        return [tirx.Reduce(reducer, sources, inner, always, n) for n in range(len(sources))]

    def element(known: dict[Expr, Any]) -> Any:
        whole = legal(body)
        value = scalars(inputs, known).value(whole)
        if dtype in dtypes.HALVES:
            return from_bits(dtype, value)
        return to_bytes(value) if body.dtype == "bool" != dtype else value

    if reduced is not None:
        reduction = Reduction.of(reduced)
        plain = body is reduced and len(reduction.sources) == 1 and dtype == body.dtype
        made = compute(shape, totals, name if plain and target is None else "total")
        if plain:
            return made[0] if isinstance(made, tuple) else made
        sums = Tensor.leaf("total", shape, reduced.dtype)
        inputs[sums] = made[reduction.which] if isinstance(made, tuple) else made
        body = substitute(body, {reduced: sums[axes]})
    return compute(shape, element, name)
