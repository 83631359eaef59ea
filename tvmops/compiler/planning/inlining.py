"""Decides which tensors are stored. Every other one is computed where it is used.

    p = x @ w; q = p + b; y = relu(q)    becomes    y[i, j] = max(sum(x[i, k] * w[k, j]) + b[j], 0)

A tensor is inlined if it has one user and no element would be computed twice. A body holds at most
one reduction, and what follows that is its epilogue.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.compiler.planning.narrow_weights import keep_narrow
from tvmops.compiler.planning.views import at_load, size_of, without_views
from tvmops.core.dims.size import at, at_most, dims_in, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, postorder, topological
from tvmops.ir.functions import SLOW
from tvmops.ir.products import matrix_factors
from tvmops.ir.rankings import lift_sort
from tvmops.ir.rewrite import find, rebuild, reduction_in
from tvmops.ir.scalar import Reduction
from tvmops.ir.shortcuts import needs_whole_axes, terms_visited

_LARGEST_BODY = 256


@dataclass
class Stored:
    """A tensor that gets a kernel, or a stage of one. `parts` were computed into `body`."""

    body: Expr
    parts: list[Tensor]


def inline(outputs: Sequence[Tensor], costly_epilogues: bool = True) -> dict[Tensor, Stored]:
    """The tensors to store, sources first. Their bodies load only leaves and each other."""
    bodies = keep_narrow(without_views(outputs))
    order = list(topological(outputs, lambda t: _sources(bodies[t]) if t in bodies else ()))
    users: dict[Tensor, set[_Draft]] = defaultdict(set)
    drafts: list[_Draft] = []
    required = set(outputs)
    for tensor in reversed(order):
        if tensor not in bodies:
            continue
        alone = tensor not in required and len(users[tensor]) == 1
        if not alone or not (home := next(iter(users[tensor]))).absorb(tensor, bodies[tensor]):
            home = _Draft(tensor, bodies[tensor], costly_epilogues)
            drafts.append(home)
        for source in _sources(bodies[tensor]):
            users[source].add(home)
    stored = {draft.tensor: Stored(draft.settled(), draft.parts[::-1]) for draft in drafts}
    live = topological(outputs, lambda t: _sources(stored[t].body) if t in stored else ())
    return {tensor: stored[tensor] for tensor in live if tensor in stored}


def _sources(body: Expr) -> list[Tensor]:
    return [load.value for load in find(body, "load")]


class _Draft:
    """A stored tensor's body while others are computed into it.

    Replacements wait until the end, so that a long chain does not rebuild the body at each link.
    """

    def __init__(self, tensor: Tensor, body: Expr, costly_epilogue: bool) -> None:
        self.tensor, self.parts, self.costly_epilogue = tensor, [tensor], costly_epilogue
        self._start(body)

    def _start(self, body: Expr) -> None:
        self.body, self.pending = body, dict[Expr, Expr]()
        self.nodes: set[Expr] = set()
        self.loads: dict[Tensor, set[Expr]] = defaultdict(set)
        self.reduced: Expr | None = None
        self._note(body)

    def _note(self, expr: Expr) -> None:
        for part in postorder([expr]):
            self.nodes.add(part)
            if part.op == "load":
                self.loads[part.value].add(part)
            elif part.op == "reduce":
                self.reduced = part

    def absorb(self, tensor: Tensor, body: Expr) -> bool:
        """Compute `tensor` in this body, unless that would repeat work."""
        if len(self.loads[tensor]) != 1 or tensor.invariant != self.tensor.invariant:
            return False
        (load,), outer, visits = self.loads[tensor], self.reduced, self.tensor.size
        in_reduction = outer is not None and load in find(outer, "load")
        if outer is not None and in_reduction:
            visits = terms_visited(outer, self.tensor.size)
        size = size_of(body) + len(self.nodes) - len(self.pending)
        if _repeats(visits, tensor.size) or size > _LARGEST_BODY:
            return False
        inner = reduction_in(body)
        if inner is not None and (outer is not None or not _is_epilogue(self.tensor, load, inner)):
            return False
        if inner is not None and not self.costly_epilogue and self._slows(inner):
            return False
        self.parts.append(tensor)
        self.pending[load] = at_load(body, load)
        self._note(self.pending[load])
        if in_reduction:  # its form decides how many terms it visits
            self._start(self.settled())
        return True

    def _slows(self, reduced: Expr) -> bool:
        """Whether it would be a costly epilogue of a product."""
        return bool(matrix_factors(Reduction.of(reduced))) and any(
            node.op in SLOW for node in self.nodes
        )

    def settled(self) -> Expr:
        pending, done = self.pending, dict[Expr, Expr]()
        for part in topological([self.body], lambda e: [pending[e]] if e in pending else e.args):
            if part in pending:
                done[part] = done[pending[part]]
            else:
                done[part] = rebuild(part, tuple(done[arg] for arg in part.args))
        return lift_sort(done[self.body])  # its comparisons may have been tensors of their own


def _repeats(visits: int, elements: int) -> bool:
    """At the typical sizes, or at twice those: a `Dim` that is typically 1 is not always so."""
    if at_most(visits, elements):
        return False
    larger = {dim.name: 2 * dim.typical + 1 for dim in dims_in((visits, elements))}
    return typical(visits) > typical(elements) or at(visits - elements, larger) > 0


def _is_epilogue(user: Tensor, load: Expr, reduced: Expr) -> bool:
    """Whether the user keeps the axes by which a template knows the reduction that it loads."""
    places = list(zip(load.args, load.value.shape))
    plain = all(atom.op == "axis" for index in load.args for atom in ix.linear_terms(index)[0])
    in_range = all(ix.lies_within(index, extent) for index, extent in places)
    if not plain or not in_range or load.axes != {a for a in user.axes if a.op == "axis"}:
        return False
    whole = all(index.op != "linear" and index.extent == extent for index, extent in places)
    return whole or not needs_whole_axes(reduced)
