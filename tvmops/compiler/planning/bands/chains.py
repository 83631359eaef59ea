"""Finds the tensors that can be computed along with a band of a large one.

A *member* has an axis along which each of its elements needs only nearby ones of other members, as
in a stencil, or in any step that keeps rows apart. A *fold* reduces along that axis, and a *pick*
reads a few elements. Those are whole only after the last band, so what reads them has a later
*level*, at which the members are computed again.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tvmops.compiler.planning.bands.online import Term, online_terms
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, topological
from tvmops.ir.products import matrix_factors, slides
from tvmops.ir.rewrite import find, reduction_in
from tvmops.ir.scalar import Reduction
from tvmops.ir.shortcuts import shortcut_for

Reach = tuple[int, int]
"""The least and the greatest distance from a position to one that is read for it."""

_SHARE = 16
"""A halo, or what is picked, may be one part in so many."""


@dataclass(frozen=True)
class Network:
    """`sources` also looks through scopes. `whole` are the tensors that must stay as they are."""

    bodies: Mapping[Tensor, Expr]
    order: Sequence[Tensor]
    needed: Collection[Tensor]
    whole: Collection[Tensor]
    sources: Callable[[Tensor], Sequence[Tensor]]


@dataclass
class Chain:
    """
    Attributes:
        members: the position of each one's banded axis.
        folds: each one's banded axis of its reduction. Those `online` wait for no maximum.
        picks: for other tensors, their loads of members.
        gathered: the members that are also needed whole.
        pick_levels: of the picks' loads, which also wait for what their subscripts read.
    """

    root: Tensor
    members: dict[Tensor, int] = field(default_factory=dict)
    folds: dict[Tensor, Expr] = field(default_factory=dict)
    online: dict[Tensor, list[Term]] = field(default_factory=dict)
    picks: dict[Tensor, list[Expr]] = field(default_factory=dict)
    gathered: list[Tensor] = field(default_factory=list)
    levels: dict[Tensor, int] = field(default_factory=dict)
    pick_levels: dict[Expr, int] = field(default_factory=dict)

    @property
    def axes(self) -> dict[Tensor, Expr]:
        """The banded axis of each member and each fold."""
        return {t: t.axes[n] for t, n in self.members.items()} | self.folds

    @property
    def length(self) -> int:
        return self.root.shape[self.members[self.root]]

    def is_wide(self, tensor: Tensor) -> bool:
        return not tensor.dims and 2 * tensor.size >= self.root.size

    def reads(self, expr: Expr) -> list[Expr]:
        return [load for load in find(expr, "load") if load.value in self.members]

    def reach(self, load: Expr, axis: Expr, along: int | None = None) -> Reach | None:
        along = self.members[load.value] if along is None else along
        alike = axis.op == "axis" and self.length < 2 * axis.extent < 4 * self.length
        found = _reach(load.args[along], axis) if alike else None
        return found if found and max(map(abs, found)) * _SHARE <= self.length else None


def chain_from(root: Tensor, along: int, network: Network) -> Chain:
    """A wide tensor that a member reads in step with itself joins too."""
    seeds = {root: along}
    while True:
        chain = _spread(root, seeds, network)
        axes = chain.axes
        more = {
            load.value: n
            for tensor, axis in axes.items()
            for load in find(network.bodies[tensor], "load")
            if load.value not in {*axes, *seeds} and chain.is_wide(load.value)
            if may_join(load.value, network)
            for n in range(len(load.args))
            if chain.reach(load, axis, n)
        }
        if not more:
            break
        seeds |= more
    _prune(chain, network)
    _set_levels(chain, network)
    return chain


def may_join(tensor: Tensor, network: Network) -> bool:
    """A convolution, a scatter and the like have templates that need their tensors whole."""
    if tensor not in network.bodies or tensor in network.whole or tensor.dims or tensor.invariant:
        return False
    reduced = reduction_in(network.bodies[tensor])
    if reduced is None:
        return True
    pair, depth = matrix_factors(Reduction.of(reduced)), Reduction.of(reduced).axes
    return not shortcut_for(reduced) and not any(slides(side, depth) for side in pair or ())


def _spread(root: Tensor, seeds: Mapping[Tensor, int], network: Network) -> Chain:
    chain = Chain(root, dict(seeds))
    for tensor in network.order:
        if tensor not in network.bodies or not (loads := chain.reads(network.bodies[tensor])):
            continue
        reduced = reduction_in(network.bodies[tensor])
        inner = (
            () if reduced is None or reduced.value[0] == "custom" else Reduction.of(reduced).axes
        )
        allowed = [tensor.axes[seeds[tensor]]] if tensor in seeds else [*tensor.axes, *inner]
        fitting = (a for a in allowed if all(chain.reach(load, a) for load in loads))
        axis = next(fitting, None) if may_join(tensor, network) else None
        if axis is not None and axis in tensor.axes:
            chain.members[tensor] = tensor.axes.index(axis)
        elif axis is not None:
            chain.folds[tensor] = axis
        elif (
            tensor not in seeds
            and not tensor.dims
            and all(ix.extent_of(e.axes) * _SHARE <= e.value.size for e in loads)
            and not any(_reads_wide(chain, index) for e in loads for index in e.args)
        ):
            chain.picks[tensor] = loads
    return chain


def _reads_wide(chain: Chain, index: Expr) -> bool:
    return any(chain.is_wide(load.value) for load in chain.reads(index))


def _prune(chain: Chain, network: Network) -> None:
    """Small members stay only next to wide ones, or on the way to them."""
    wide = {tensor for tensor in chain.members if chain.is_wide(tensor)}
    sinks = [t for t in (*chain.members, *chain.folds) if not wide.isdisjoint(network.sources(t))]
    kept = set(
        topological(
            [*wide, *sinks], lambda t: [s for s in network.sources(t) if s in chain.members]
        )
    )
    chain.members = {t: chain.members[t] for t in network.order if t in kept and t in chain.members}
    chain.folds = {t: axis for t, axis in chain.folds.items() if t in kept}
    picked = {t: [e for e in loads if e.value in wide] for t, loads in chain.picks.items()}
    chain.picks = {tensor: loads for tensor, loads in picked.items() if loads}
    outside = set(network.needed)
    for tensor in network.order:
        if tensor not in chain.members and tensor not in chain.folds:
            outside |= set(network.sources(tensor)) - (wide if tensor in chain.picks else set())
    chain.gathered = [tensor for tensor in chain.members if tensor in outside]


def _set_levels(chain: Chain, network: Network) -> None:
    levels, ready = chain.levels, dict[Tensor, int]()
    expandable = {t: network.bodies[t] for t in chain.members if chain.is_wide(t)}
    maxima = {t: (network.bodies[t], axis) for t, axis in chain.folds.items()}
    for tensor in network.order:
        sources = network.sources(tensor)
        if tensor not in chain.members and tensor not in chain.folds:
            ready[tensor] = max((ready[source] for source in sources), default=0)
            for load in chain.picks.get(tensor, ()):
                waits = [ready[e.value] for index in load.args for e in find(index, "load")]
                chain.pick_levels[load] = max([levels[load.value], *waits])
                ready[tensor] = max(ready[tensor], chain.pick_levels[load] + 1)
            continue
        levels[tensor] = max(
            (levels[s] if s in chain.members else ready[s] for s in sources), default=0
        )
        ready[tensor] = levels[tensor] + 1
        if tensor in chain.folds:
            terms = online_terms(
                network.bodies[tensor], chain.folds[tensor], expandable, maxima, chain.members
            )
            if terms:
                chain.online[tensor] = terms
                levels[tensor] = max(
                    levels[t.maximum.value] for t in terms if t.maximum is not None
                )
                outer = [e.value for t in terms for e in find(t.plain, "load")]
                outer += [source for source in sources if source not in chain.members]
                ready[tensor] = max(levels[tensor] + 1, *(ready[source] for source in outer), 0)


def _reach(index: Expr, axis: Expr) -> Reach | None:
    """The bounds of index - axis, through clamps."""
    if index is axis:
        return 0, 0
    if axis not in index.axes:
        return index.lo - axis.hi, index.hi
    if index.op == "linear":
        moving = [(a, c) for a, c in ix.linear_terms(index)[0].items() if axis in a.axes]
        inner = _reach(moving[0][0], axis) if [c for _, c in moving] == [1] else None
        rest = index - moving[0][0]
        return inner and (inner[0] + rest.lo, inner[1] + rest.hi)
    if index.op == "inside":
        return _reach(
            ix.extremum("max", ix.extremum("min", index.args[0], ix.index(index.hi)), ix.index(0)),
            axis,
        )
    if index.op not in ("min", "max", "select"):
        return None
    a, b = (_reach(side, axis) for side in index.args[-2:])
    low, high = {"min": (min, min), "max": (max, max), "select": (min, max)}[index.op]
    return a and b and (low(a[0], b[0]), high(a[1], b[1]))
