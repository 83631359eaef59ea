"""Decides which tensors are stored. Every other one is computed where it is used."""

import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder, producers, topological
from tvmops.ir.products import factors, is_static
from tvmops.ir.rewrite import find, reduction_in, rewrite, substitute
from tvmops.ir.scalar import Reduction, const, select
from tvmops.ir.scatters import with_gathers
from tvmops.ir.shortcuts import needs_whole_axes, terms_visited

_LARGEST_VIEW = 48
_LARGEST_BODY = 256
_ON_LITERALS = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul,
    "eq": operator.eq, "lt": operator.lt, "le": operator.le,
}  # fmt: skip


@dataclass
class Stored:
    """A tensor that gets a kernel, or a stage of one. `parts` were computed into `body`."""

    body: Expr
    parts: list[Tensor]


def inline(outputs: Sequence[Tensor]) -> dict[Tensor, Stored]:
    """The tensors to store, sources first. Their bodies load only leaves and each other."""
    bodies = _through_rectifiers(_without_views(outputs))
    order = list(topological(outputs, lambda t: _sources(bodies[t]) if t in bodies else ()))
    users: dict[Tensor, set[Tensor]] = defaultdict(set)
    stored: dict[Tensor, Stored] = {}
    required = set(outputs)
    for tensor in reversed(order):
        if tensor not in bodies:
            continue
        home = tensor
        if tensor not in required and len(users[tensor]) == 1:
            (user,) = users[tensor]
            if (merged := _merge(tensor, bodies[tensor], user, stored[user].body)) is not None:
                home, stored[user] = user, Stored(merged, [tensor, *stored[user].parts])
        if home is tensor:
            stored[tensor] = Stored(bodies[tensor], [tensor])
        for source in _sources(bodies[tensor]):
            users[source].add(home)
    live = topological(outputs, lambda t: _sources(stored[t].body) if t in stored else ())
    return {tensor: stored[tensor] for tensor in live if tensor in stored}


def _sources(body: Expr) -> list[Tensor]:
    return [load.value for load in find(body, "load")]


def _size(body: Expr) -> int:
    return sum(1 for _ in postorder([body]))


def _at(tensor: Tensor, body: Expr, load: Expr) -> Expr:
    return substitute(body, dict(zip(tensor.axes, load.args)))


def _without_views(outputs: Sequence[Tensor]) -> dict[Tensor, Expr]:
    """Each computed tensor's body, reading through reshapes, slices, padding and literals."""
    bodies: dict[Tensor, Expr] = {}
    views: set[Tensor] = set()

    def through(part: Expr) -> Expr:
        if part.op == "load" and not part.value.size:
            return const(0, part.dtype)  # never used: it is guarded, or fails a check
        if part.op == "load" and part.value in views:
            return _at(part.value, bodies[part.value], part)
        literals = all(a.op == "const" and a.dtype in ("float32", "float64") for a in part.args)
        if part.op in _ON_LITERALS and literals:
            # The slope of x ** 2 is 2 * x ** (2 - 1), which should not call libm.
            return const(_ON_LITERALS[part.op](*(arg.value for arg in part.args)), part.dtype)
        return part

    tensors = producers(outputs)
    uses = Counter([*outputs, *(source for tensor in tensors for source in tensor.sources)])
    unshared: set[Tensor] = set()  # products of two inputs and views of them, each used once
    for tensor in tensors:
        if tensor.body is None or not tensor.size:
            continue
        body = bodies[tensor] = with_gathers(rewrite(tensor.body, through))
        passed_on = body.op == "load" and unshared.issuperset(tensor.sources)
        # The product itself will store in this order, as attention does to join its heads.
        stored = passed_on and _permutes(tensor, body, bodies[body.value])
        if _is_view(body) and not stored:
            views.add(tensor)
        if uses[tensor] == 1 and (passed_on or _multiplies_inputs(body)):
            unshared.add(tensor)
    return bodies


def _multiplies_inputs(body: Expr) -> bool:
    """Whether it is a batch of matrix products without weights."""
    pair = factors(Reduction.of(body)) if body.op == "reduce" else None
    if pair is None or any(map(is_static, pair)):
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


def _is_view(body: Expr) -> bool:
    """Whether it only moves the elements of one tensor, or makes them from the indices."""
    steps = list(topological([body], lambda e: () if e.op == "load" else e.args))
    loads = [step for step in steps if step.op == "load"]
    if len(loads) > 1 or _size(body) > _LARGEST_VIEW:
        return False
    moves = ("load", "const", "select", "lt", "eq", "and", "or", "not")
    on_data = [s for s in steps if s.dtype != INDEX and any(a in loads for a in s.args)]
    return all(
        s.op in moves or s.dtype == INDEX or (s.op == "cast" and not loads) for s in steps
    ) and all(step.op == "select" and step.args[0] not in loads for step in on_data)


def _merge(tensor: Tensor, body: Expr, user: Tensor, user_body: Expr) -> Expr | None:
    """The user's body with `tensor` computed in it, unless that would repeat work."""
    loads = [load for load in find(user_body, "load") if load.value is tensor]
    if len(loads) != 1 or tensor.static != user.static:
        return None
    (load,), outer = loads, reduction_in(user_body)
    in_reduction = outer is not None and load in find(outer, "load")
    visits = terms_visited(outer, user.size) if outer is not None and in_reduction else user.size
    if visits > tensor.size or _size(body) + _size(user_body) > _LARGEST_BODY:
        return None
    if reduction_in(body) is not None:
        # As an epilogue, the user must keep the axes by which a template knows the reduction.
        plain = all(atom.op == "axis" for index in load.args for atom in ix.linear_terms(index)[0])
        in_range = all(i.lo >= 0 and i.hi < n for i, n in zip(load.args, tensor.shape))
        if outer is not None or not plain or not in_range or load.axes != _free_axes(user):
            return None
        if needs_whole_axes(reduction_in(body)) and not all(
            index.op != "linear" and index.extent == n for index, n in zip(load.args, tensor.shape)
        ):
            return None
    return substitute(user_body, {load: _at(tensor, body, load)})


def _free_axes(user: Tensor) -> frozenset[Expr]:
    return frozenset(axis for axis in user.axes if axis.op == "axis")
