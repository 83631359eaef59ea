"""Writes a stage back as TE, for TVM's own schedules."""

from typing import Any

from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.targets import Cpu
from tvmops.ir.expr import Expr, Tensor, node, postorder
from tvmops.ir.kernel import Kernel
from tvmops.ir.rewrite import is_sum_of_products, substitute
from tvmops.ir.scalar import operand
from tvmops.schedules.emit.legalize import legalize
from tvmops.schedules.emit.memory import STORAGE, int64
from tvmops.schedules.emit.translate import Translator, from_bytes, to_bytes

_LARGEST_TREE = 4000


def survives_tvm(kernel: Kernel, target: Cpu) -> bool:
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


def tree_size(kernel: Kernel, target: Cpu) -> int:
    """How many nodes the kernel's expression has when none is shared."""
    sizes: dict[Expr, int] = {}
    for part in postorder([legalize(kernel.stages[-1].body, target, for_tvm=True)]):
        sizes[part] = 1 + sum(sizes[arg] for arg in part.args)
    return max(sizes.values())


def to_prim_func(kernel: Kernel, target: Cpu) -> Any:
    """A function of the kernel's inputs, then its output."""
    stage, reduction = kernel.stages[-1], kernel.stages[-1].reduction
    shape = [int64(extent) for extent in stage.shape]
    inputs = {
        t: te.placeholder([int64(t.size)], STORAGE.get(t.dtype, t.dtype), t.name)
        for t in kernel.inputs
    }

    def convert(expr: Expr, known: dict[Expr, Any]) -> Any:
        return _Scalars(inputs, known).value(legalize(expr, target, for_tvm=True))

    def totals(*indices: Any) -> Any:
        assert reduction is not None
        inner = [te.reduce_axis((int64(0), int64(axis.extent))) for axis in reduction.axes]
        known = dict(zip([*stage.axes, *reduction.axes], [*indices, *(a.var for a in inner)]))
        terms = [legalize(source, target, for_tvm=True) for source in reduction.sources]
        if is_sum_of_products(reduction, terms[0]):
            terms = [node("raw_mul", terms[0].dtype, terms[0].args)]  # which LLVM may contract
        sources = [_Scalars(inputs, known).value(term) for term in terms]
        sides = [[tirx.Var(side, source.ty) for source in sources] for side in ("lhs", "rhs")]
        for side, variables in zip(("lhs", "rhs"), sides):
            known |= {
                operand(side, n, s.dtype): variables[n] for n, s in enumerate(reduction.sources)
            }
        steps, starts = (
            [convert(e, known) for e in part]
            for part in (reduction.combiners, reduction.identities)
        )
        reducer, always = tirx.CommReducer(*sides, steps, starts), tirx.const(True)
        return [tirx.Reduce(reducer, sources, inner, always, n) for n in range(len(sources))]

    def element(*indices: Any) -> Any:
        known, body = dict(zip(stage.axes, indices)), stage.body
        if reduction is not None and stage.reduced is not None:
            total = operand("total", 0, stage.reduced.dtype)
            known[total], body = (
                sums[reduction.which](*indices),
                substitute(body, {stage.reduced: total}),
            )
        value = convert(body, known)
        return to_bytes(value) if body.dtype == "bool" else value

    made = te.compute(shape, totals, name="total") if reduction else ()
    sums = made if isinstance(made, tuple) else (made,)
    plain = stage.body is stage.reduced and len(sums) == 1 and stage.out.dtype != "bool"
    output = sums[0] if plain else te.compute(shape, element, name="result")
    return te.create_prim_func([*inputs.values(), output])


class _Scalars(Translator):
    def __init__(self, inputs: dict[Tensor, Any], known: dict[Expr, Any]) -> None:
        self.inputs = inputs
        self.done = {expr: value for expr, value in known.items() if expr.op != "const"}

    def value(self, expr: Expr) -> Any:
        if expr not in self.done:
            self.done[expr] = self.convert(expr, 1)
        return self.done[expr]

    def bind(self, value: Any) -> Any:
        return value

    def convert(self, expr: Expr, lanes: int) -> Any:
        if expr.op == "load":
            loaded = self.inputs[expr.value](self.value(expr.args[0]))
            return from_bytes(loaded) if expr.dtype == "bool" else loaded
        if expr.op == "isnan":
            return tirx.isnan(self.value(expr.args[0]))
        if expr.op in ("quotient", "residue"):
            divide = tirx.FloorDiv if expr.op == "quotient" else tirx.FloorMod
            return divide(self.value(expr.args[0]), int64(expr.value))
        return super().convert(expr, lanes)
