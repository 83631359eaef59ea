"""Searching expressions, and rebuilding them with parts replaced."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tvmops.ir import index as ix
from tvmops.ir import scalar
from tvmops.ir.expr import Expr, Tensor, node, postorder, topological

_UNSIMPLIFIED = "load", "reduce", "reinterpret", "shuffle", "within", "dot", "word"


def find(expr: Expr, *ops: str) -> list[Expr]:
    return [part for part in postorder([expr]) if part.op in ops]


def rebuild(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """`expr` over other operands, simplified anew."""
    return expr if args == expr.args else construct(expr.op, expr.dtype, args, expr.value)


def construct(op: str, dtype: str, args: tuple[Expr, ...], value: Any) -> Expr:
    """An expression with operands, through the constructor that simplifies its kind."""
    match op:
        case "linear":
            return ix.combine(zip(args, value[0]), value[1])
        case "quotient":
            return ix.floordiv(args[0], value)
        case "residue":
            return ix.floormod(args[0], value)
        case "inside":
            return ix.inside(args[0], value)
        case "select":
            return scalar.select(*args)
        case "cast":
            return scalar.cast(args[0], dtype)
        case _ if op in _UNSIMPLIFIED or op.startswith("raw_"):
            return node(op, dtype, args, value)
    return scalar.call(op, *args)


def rewrite(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` once to every node, after its operands have been rewritten."""
    done: dict[Expr, Expr] = {}
    for part in postorder([expr]):
        done[part] = rule(rebuild(part, tuple(done[arg] for arg in part.args)))
    return done[expr]


def substitute(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace all the given nodes at once. Constants, such as axes of one value, stay."""
    done = {old: new for old, new in replacements.items() if old.op != "const"}
    for part in topological([expr], lambda e: () if e in done else e.args):
        if part not in done:
            done[part] = rebuild(part, tuple(done[arg] for arg in part.args))
    return done[expr]


def element(tensor: Tensor, indices: Sequence[Expr]) -> Expr:
    """What a computed tensor holds at `indices`."""
    assert tensor.body is not None
    return substitute(tensor.body, dict(zip(tensor.axes, indices, strict=True)))


def tabulated(expr: Expr, order: Sequence[Expr]) -> Expr:
    """A load of `expr` from a tensor of its own, which has its axes in that order."""
    axes = [axis for axis in order if axis in expr.axes]
    shape = tuple(axis.extent for axis in axes)
    names = dict(zip(axes, ix.output_axes(shape)))
    if (reduced := reduction_in(expr)) is not None:
        inner = scalar.Reduction.of(reduced).axes
        names |= zip(inner, ix.reduce_axes([axis.extent for axis in inner]))
    return Tensor.computed(shape, substitute(expr, names))[tuple(axes)]


def redirect(expr: Expr, tensors: Mapping[Tensor, Tensor]) -> Expr:
    """Make loads read other tensors of the same shapes."""

    def rule(part: Expr) -> Expr:
        if part.op == "load" and part.value in tensors:
            return scalar.load(tensors[part.value], part.args)
        return part

    return rewrite(expr, rule)


def rebase(outputs: Iterable[Tensor], leaves: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Each tensor behind `outputs`, as computed from other tensors in place of `leaves`."""
    done = dict(leaves)
    for tensor in topological(outputs, lambda t: () if t in leaves else t.sources):
        if tensor.body is None:
            done.setdefault(tensor, tensor)
        elif tensor not in leaves:
            done[tensor] = Tensor.computed(tensor.shape, redirect(tensor.body, done))
    return done


def reduction_in(body: Expr) -> Expr | None:
    """The reduce node of a body. There is at most one."""
    return next((part for part in postorder([body]) if part.op == "reduce"), None)


def guarded_loads(body: Expr) -> list[tuple[Expr, Expr]]:
    """Each load, with the condition under which its value is used."""
    order = list(postorder([body]))
    guards = {body: scalar.TRUE}
    for part in reversed(order):
        guard = guards[part]
        conditions = [guard] * len(part.args)
        if part.op == "select":
            conditions[1:] = guard & part.args[0], guard & ~part.args[0]
        elif part.op in ("and", "or") and part.dtype == "bool":
            conditions[1] = guard & (part.args[0] if part.op == "and" else ~part.args[0])
        for arg, condition in zip(part.args, conditions):
            guards[arg] = guards[arg] | condition if arg in guards else condition
    return [(part, guards[part]) for part in order if part.op == "load"]


def is_sum_of_products(reduction: scalar.Reduction, term: Expr) -> bool:
    return reduction.kind == "add" and term.op == "mul" and term.dtype.startswith("float")


def combined(
    reduction: scalar.Reduction, states: Sequence[Expr], terms: Sequence[Expr]
) -> list[Expr]:
    """A reduction's accumulators after these terms. A sum of products is contracted."""
    if is_sum_of_products(reduction, terms[0]):
        return [scalar.call("fma", *terms[0].args, states[0])]
    sides = {
        scalar.operand(side, n, value.dtype): value
        for side, values in (("lhs", states), ("rhs", terms))
        for n, value in enumerate(values)
    }
    return [substitute(combiner, sides) for combiner in reduction.combiners]
