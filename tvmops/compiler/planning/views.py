"""Each tensor's body, read through views and literals, before it is decided what to store.

    t = transpose(x); y = t ** 3    becomes    y[i, j] = x[j, i] * x[j, i] * x[j, i]

A view only moves elements, so reading through it repeats no arithmetic, however many use it.
"""

import operator
from collections import Counter
from collections.abc import Sequence

from tvmops.core import dtypes
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder, producers, topological
from tvmops.ir.products import factors, is_invariant
from tvmops.ir.rankings import lift_sort
from tvmops.ir.rewrite import find, rewrite, substitute
from tvmops.ir.scalar import Reduction, const, select
from tvmops.ir.scatters import with_gathers

_LARGEST_VIEW = 48
_ON_LITERALS = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul,
    "eq": operator.eq, "lt": operator.lt, "le": operator.le,
}  # fmt: skip


def without_views(outputs: Sequence[Tensor]) -> dict[Tensor, Expr]:
    """The body of each computed tensor behind `outputs`."""
    return _through_rectifiers(_read_through_views(outputs))


def size_of(body: Expr) -> int:
    return sum(1 for _ in postorder([body]))


def at_load(body: Expr, load: Expr) -> Expr:
    """What `load` gives, if its tensor has this body."""
    return substitute(body, dict(zip(load.value.axes, load.args)))


def _read_through_views(outputs: Sequence[Tensor]) -> dict[Tensor, Expr]:
    """Views are reshapes, slices, transposes, padding and literals."""
    bodies: dict[Tensor, Expr] = {}
    views: set[Tensor] = set()

    def through(part: Expr) -> Expr:
        if part.op == "load" and not part.value.size:
            return const(0, part.dtype)  # never used: it is guarded, or fails a check
        if part.op == "load" and part.value in views:
            return at_load(bodies[part.value], part)
        return _with_literals(part)

    tensors = producers(outputs)
    uses = Counter([*outputs, *(source for tensor in tensors for source in tensor.sources)])
    unshared: set[Tensor] = set()  # products of two inputs and views of them, each used once
    for tensor in tensors:
        if tensor.body is None or not tensor.size:
            continue
        body = bodies[tensor] = lift_sort(with_gathers(rewrite(tensor.body, through)))
        passed_on = body.op == "load" and unshared.issuperset(tensor.sources)
        # The product itself will store in this order, as attention does to join its heads.
        stored = passed_on and _permutes(tensor, body, bodies[body.value])
        # And a mask is applied once, where the scores are made, not by each pass over them.
        stored |= any(uses[s] == 1 and _masks(tensor, body, s) for s in tensor.sources)
        if _is_view(body) and not stored:
            views.add(tensor)
        if uses[tensor] == 1 and (passed_on or _multiplies_inputs(body)):
            unshared.add(tensor)
    return bodies


def _with_literals(part: Expr) -> Expr:
    """Operators are defined on tensors, so only here does it show that an operand is a number."""
    if part.op == "pow" and part.args[1] is const(3, part.dtype):
        return part.args[0] * part.args[0] * part.args[0]  # as in GELU's tanh form
    if part.op not in _ON_LITERALS or part.args[0].dtype not in ("float32", "float64"):
        return part
    (left, right), function = part.args, _ON_LITERALS[part.op]
    if left.op == right.op == "const":  # the slope of x ** 2 is 2 * x ** (2 - 1)
        return const(function(left.value, right.value), part.dtype)
    choices = left.args[1:] if left.op == "select" and part.dtype == "bool" else ()
    if choices and all(each.op == "const" for each in (*choices, right)):  # tril(ones) == 0
        return select(
            left.args[0], *(const(function(c.value, right.value), "bool") for c in choices)
        )
    return part


def _masks(tensor: Tensor, body: Expr, source: Tensor) -> bool:
    """Whether it leaves each element of `source` in its place, or puts a number there."""
    alike = source.shape == tensor.shape and source.body is not None
    return alike and body.op == "select" and source[tensor.axes] in body.args[1:]


def _multiplies_inputs(body: Expr) -> bool:
    """Whether it is a batch of matrix products without weights."""
    pair = factors(Reduction.of(body)) if body.op == "reduce" else None
    if pair is None or any(map(is_invariant, pair)):
        return False
    return all(a.axes - b.axes for a, b in (pair, pair[::-1])) and any(
        axis in pair[0].axes and axis in pair[1].axes for axis in body.axes
    )


def _permutes(tensor: Tensor, load: Expr, source: Expr) -> bool:
    """Whether it is all of a product in another order, with a last axis that suits vectors."""
    axes, indices = ([i for i in each if i.op != "const"] for each in (tensor.axes, load.args))
    if tensor.size != load.value.size or Counter(axes) != Counter(indices) or axes == indices:
        return False
    last = load.value.axes[load.args.index(axes[-1])]
    ends = [factor.args[-1] for factor in find(source, "load") if last in factor.axes]
    return axes[-1] is indices[-1] or (len(ends) == 1 and ix.stride_along(ends[0], last) == 1)


def _through_rectifiers(bodies: dict[Tensor, Expr]) -> dict[Tensor, Expr]:
    """Tests `x <= 0` on relu(x) where that exists: its gradient then needs no x to be stored."""
    rectified = {}
    for tensor, body in bodies.items():
        source = body.args[2].value if body.op == "select" and body.args[2].op == "load" else None
        if source in bodies and source.shape == tensor.shape:
            x = source[tensor.axes]
            if body is select(x <= 0, 0, x):
                rectified[source] = tensor

    def rule(part: Expr) -> Expr:
        x = part.args[0] if part.op == "le" else part
        if x.op == "load" and x.value in rectified and part is (x <= 0):
            return rectified[x.value][x.args] <= 0
        return part

    own = set(rectified.values())
    return {t: rewrite(body, rule) if own and t not in own else body for t, body in bodies.items()}


def _bytes_in(body: Expr) -> Expr | None:
    """The bytes that it widens to int32, and then perhaps clamps or makes floats of."""
    body = body.args[0] if body.op == "cast" and body.dtype == "float32" else body
    while body.op in ("min", "max") and body.args[1].op == "const":
        body = body.args[0]
    widens = body.op == "cast" and body.dtype == "int32" and body.args[0].dtype in ("int8", "uint8")
    return body.args[0] if widens else None


def _is_view(body: Expr) -> bool:
    """Whether it only moves the elements of one tensor, or makes them from the indices."""
    if body.op == "cast" and body.dtype == "float32" and body.args[0].dtype in dtypes.HALVES:
        body = body.args[0]  # an operator moves halves widened, and then narrows them again
    elif (codes := _bytes_in(body)) is not None:
        body = codes  # a product is quickest where it can see that they are bytes
    steps = list(topological([body], lambda e: () if e.op == "load" else e.args))
    loads = [step for step in steps if step.op == "load"]
    if len(loads) > 1 or size_of(body) > _LARGEST_VIEW:
        return False
    moves = ("load", "const", "select", "lt", "eq", "and", "or", "not")
    on_data = [s for s in steps if s.dtype != INDEX and any(a in loads for a in s.args)]
    return all(
        s.op in moves or s.dtype == INDEX or (s.op == "cast" and not loads) for s in steps
    ) and all(step.op == "select" and step.args[0] not in loads for step in on_data)
