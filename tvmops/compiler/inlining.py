"""Decides which tensors are stored. Every other one is computed where it is used."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder, producers, topological
from tvmops.ir.rewrite import find, reduction_in, rewrite, substitute
from tvmops.ir.scalar import const
from tvmops.ir.scatters import with_gathers
from tvmops.ir.shortcuts import needs_whole_axes, terms_visited

_LARGEST_VIEW = 48
_LARGEST_BODY = 256


@dataclass
class Stored:
    """A tensor that gets a kernel, or a stage of one. `parts` were computed into `body`."""

    body: Expr
    parts: list[Tensor]


def inline(outputs: Sequence[Tensor]) -> dict[Tensor, Stored]:
    """The tensors to store, sources first. Their bodies load only leaves and each other."""
    bodies = _without_views(outputs)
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
        return part

    for tensor in producers(outputs):
        if tensor.body is not None and tensor.size:
            bodies[tensor] = with_gathers(rewrite(tensor.body, through))
            if _is_view(bodies[tensor]):
                views.add(tensor)
    return bodies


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
