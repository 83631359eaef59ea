"""Writes a chain as kernels, one for each level, whose stages have the band as their first axis.

    p = x @ w; y = sum(exp(p), 1)    becomes    p[b, i, j] = sum(x[64 * b + i, k] * w[k, j]); ...

Every window lies within its tensor, so the last one reaches back into the band before. A fold masks
those positions, and a gather leaves them out.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from tvmops.compiler.planning.bands.chains import Network
from tvmops.compiler.planning.bands.choosing import Banding, best_banding
from tvmops.compiler.planning.bands.online import Term
from tvmops.compiler.planning.inlining import Stored
from tvmops.compiler.planning.layouts import row_major_offset
from tvmops.core.dims.size import typical
from tvmops.graph.lowering import Opaque
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, topological
from tvmops.ir.kernel import BAND, Kernel, Label, Stage, buffer, with_loads
from tvmops.ir.products import matrix_factors
from tvmops.ir.rewrite import find, reduction_in, substitute
from tvmops.ir.scalar import TRUE, Reduction, call, reduce, select
from tvmops.ir.scatters import with_gathers

LARGE_BYTES = 4 << 20
"""A smaller intermediate stays in the caches as it is."""
_KEPT_SHARE = 32
"""A fold's results for each band are kept apart if they are one part in so many of the chain."""


def in_bands(
    stored: Mapping[Tensor, Stored],
    scopes: Sequence[Opaque],
    needed: Sequence[Tensor],
    held: Collection[Tensor],
    whole: Collection[Tensor],
    labels: Mapping[Tensor, Sequence[Label]],
) -> tuple[dict[Tensor, Stored], list[Opaque]]:
    """With a kernel among the `scopes` for each level of each chain that is worth it.

    `held` are the intermediates that would be stored otherwise.
    """
    roots = [tensor for tensor in stored if not tensor.dims and tensor.nbytes >= LARGE_BYTES]
    if all(root not in held for root in roots):
        return dict(stored), list(scopes)
    stored, scopes = _without_epilogues(stored), list(scopes)
    for root in roots:
        if root in stored and (
            banding := best_banding(root, _network(stored, scopes, needed, whole), held)
        ):
            chain = banding.chain
            parts = [part for t in (*chain.members, *chain.folds) for part in stored[t].parts]
            own = [label for part in parts for label in labels.get(part, ())]
            scopes += _Cutter(banding, stored).kernels(own)
    network = _network(stored, scopes, needed, whole)
    order = {tensor: n for n, tensor in enumerate(network.order)}
    assert all(order[s] < n for t, n in order.items() for s in network.sources(t)), "a circle"
    makers = {tensor: scope for scope in scopes for tensor in scope.outputs}
    return {t: stored[t] for t in order if t in stored}, list(
        dict.fromkeys(makers[t] for t in order if t in makers)
    )


def _without_epilogues(stored: Mapping[Tensor, Stored]) -> dict[Tensor, Stored]:
    """What follows a reduction of something large may have to wait for the last band."""
    found = {}
    for tensor, entry in stored.items():
        reduced, sources = reduction_in(entry.body), [e.value for e in find(entry.body, "load")]
        least = max(LARGE_BYTES, _KEPT_SHARE * typical(tensor.nbytes))
        if reduced is not None and any(typical(source.nbytes) >= least for source in sources):
            total = Tensor.computed(tensor.shape, reduced)
            rest = substitute(entry.body, {reduced: total[tensor.axes]})
            if len(find(rest, "load")) > 1:
                found[total], entry = Stored(reduced, entry.parts), Stored(rest, entry.parts)
        found[tensor] = entry
    return found


def _network(
    stored: Mapping[Tensor, Stored],
    scopes: Sequence[Opaque],
    needed: Sequence[Tensor],
    whole: Collection[Tensor],
) -> Network:
    known = {t: [load.value for load in find(entry.body, "load")] for t, entry in stored.items()}
    known |= {tensor: list(scope.inputs) for scope in scopes for tensor in scope.outputs}
    order = list(topological(needed, lambda tensor: known.get(tensor, ())))
    bodies = {tensor: entry.body for tensor, entry in stored.items()}
    return Network(bodies, order, needed, whole, lambda tensor: known.get(tensor, ()))


class _Cutter:
    """It takes the chain out of `stored`, and puts in what finishes the folds and the picks."""

    def __init__(self, banding: Banding, stored: dict[Tensor, Stored]) -> None:
        self.banding, self.chain, self.stored = banding, banding.chain, stored
        self.band = ix.axis("band", banding.count)
        self.bodies: dict[Tensor, Expr] = {}
        """Of the tensors that have the band as their first axis."""
        self.results: dict[int, dict[Tensor, Expr | None]] = defaultdict(dict)
        """By level. One that collects the bands has a body."""
        self.blocks: dict[Tensor, Tensor] = {}

    def kernels(self, labels: Sequence[Label]) -> list[Opaque]:
        chain, stored = self.chain, self.stored
        for member, along in chain.members.items():
            self.blocks[member] = self._block(member, along, stored.pop(member).body)
        for member in chain.gathered:
            self._gather(member)
        for fold, axis in chain.folds.items():
            body, parts = stored[fold].body, stored[fold].parts
            reduced = reduction_in(body)
            assert reduced is not None
            total = self._online(fold, axis) if fold in chain.online else self._fold(fold, reduced)
            stored[fold] = Stored(substitute(body, {reduced: total}), parts)
        for tensor, loads in chain.picks.items():
            picked = {load: self._pick(load) for load in loads}
            stored[tensor] = Stored(substitute(stored[tensor].body, picked), stored[tensor].parts)
        return [self._kernel(results, labels) for results in self.results.values()]

    def _start(self, band: Expr, low: int, extent: int, window: int) -> Expr:
        return call("max", call("min", band * self.banding.width + low, extent - window), 0)

    def _window_start(self, member: Tensor, band: Expr) -> Expr:
        extent, banding = member.shape[self.chain.members[member]], self.banding
        return self._start(band, banding.halos[member][0], extent, banding.window(member))

    def _in_band(self, load: Expr) -> Expr:
        if load.value not in self.blocks:
            return load
        along, places = self.chain.members[load.value], list(load.args)
        places[along] -= self._window_start(load.value, self.band)
        return self.blocks[load.value][(self.band, *places)]

    def _banded(self, axes: Sequence[Expr], body: Expr) -> Tensor:
        """`body` is over the band and `axes`."""
        shape = (self.band.extent, *(axis.extent for axis in axes))
        named = substitute(body, dict(zip((self.band, *axes), ix.output_axes(shape))))
        made = Tensor.leaf(
            f"{BAND} {Tensor.computed(shape, named).digest.hex()}", shape, body.dtype
        )
        self.bodies[made] = named
        return made

    def _block(self, member: Tensor, along: int, body: Expr) -> Tensor:
        axes, within = list(member.axes), ix.axis("within", self.banding.window(member))
        moved = substitute(body, {axes[along]: self._window_start(member, self.band) + within})
        axes[along] = within
        return self._banded(axes, with_loads(moved, self._in_band))

    def _gather(self, member: Tensor) -> None:
        """From a block that is as wide as a band, by which the template knows the width."""
        along, width, block = self.chain.members[member], self.banding.width, self.blocks[member]
        axes, extent, within = list(member.axes), member.shape[along], ix.axis("within", width)
        if self.banding.window(member) != width:
            axes[along] = self._start(self.band, 0, extent, width) + within
            load = self._in_band(member[tuple(axes)])
            axes[along] = within
            block = self._banded(axes, load)
        band = member.axes[along] // width
        axes[along] = member.axes[along] - self._start(band, 0, extent, width)
        self.results[self.chain.levels[member]][member] = block[(band, *axes)]

    def _partials(self, fold: Tensor, reduced: Expr) -> Tensor:
        """The reduction over each band's own positions."""
        reduction, axis, width = Reduction.of(reduced), self.chain.folds[fold], self.banding.width
        within = ix.axis(axis.value[0], width)
        position = self._start(self.band, 0, axis.extent, width) + within
        own = position >= self.band * width if self.band.extent * width != axis.extent else TRUE

        def term(expr: Expr) -> Expr:
            moved = with_loads(substitute(expr, {axis: position}), self._in_band)
            return select(own, moved, reduction.identities[0])

        pair = matrix_factors(reduction)
        source = term(pair[0]) * term(pair[1]) if pair else term(reduction.sources[0])
        axes = [within if each is axis else each for each in reduction.axes]
        return self._banded(fold.axes, reduce(reduction.kind, source, axes))

    def _fold(self, fold: Tensor, reduced: Expr) -> Expr:
        partials, kind = self._partials(fold, reduced), Reduction.of(reduced).kind
        (step,), results = ix.reduce_axes([self.band.extent]), self.results[self.chain.levels[fold]]
        total = reduce(kind, partials[(step, *fold.axes)], [step])
        if partials.size * _KEPT_SHARE <= self.chain.root.size:
            results[partials] = None
            return total
        made = Tensor.leaf(f"folded {partials.name}", fold.shape, total.dtype)
        results[made] = total
        return made[fold.axes]

    def _online(self, fold: Tensor, axis: Expr) -> Expr:
        def total(term: Term) -> Expr:
            if term.maximum is None:
                return self._stored(fold, with_gathers(reduce("add", term.each, [axis])))
            top: Tensor = term.maximum.value
            maxima = self._partials(top, self.banding.network.bodies[top])
            each = term.in_band(maxima[(self.band, *term.maximum.args)])
            partials = self._partials(fold, reduce("add", each, [axis]))
            self.results[self.chain.levels[top]] |= dict.fromkeys([maxima, partials])
            (step,) = ix.reduce_axes([self.band.extent])
            shares = term.rescaled(partials[(step, *fold.axes)], maxima[(step, *term.maximum.args)])
            return self._stored(fold, reduce("add", shares, [step]))

        first, *others = (term.factor * total(term) for term in self.chain.online[fold])
        return sum(others, first)

    def _stored(self, like: Tensor, body: Expr) -> Expr:
        made = Tensor.computed(like.shape, body)
        self.stored[made] = Stored(body, self.stored[like].parts)
        return made[like.axes]

    def _pick(self, load: Expr) -> Expr:
        """Each band reads what lies nearest, and the one that owns the position counts."""
        member, axes = load.value, sorted(load.axes, key=ix.by_name)
        along = self.chain.members[member]
        each = self._banded(axes, self._in_band(load))
        self.results[self.chain.pick_levels[load]][each] = None
        owner = ix.inside(load.args[along], member.shape[along]) // self.banding.width
        return each[(owner, *axes)]

    def _kernel(self, results: Mapping[Tensor, Expr | None], labels: Sequence[Label]) -> Opaque:
        bodies = self.bodies | {t: body for t, body in results.items() if body is not None}

        def sources(tensor: Tensor) -> list[Tensor]:
            return [load.value for load in find(bodies[tensor], "load")]

        order = list(topological(results, lambda t: [s for s in sources(t) if s in self.bodies]))
        passed = list(dict.fromkeys(s for t in order for s in sources(t) if s not in self.bodies))
        names = {t: f"p{n}" for n, t in enumerate(passed)}
        names |= {t: f"{BAND if t in self.bodies else 's'}{n}" for n, t in enumerate(order)}
        own = {t: buffer(name, t.size, t.dtype) for t, name in names.items()}
        stages = tuple(
            Stage(
                own[t],
                t.shape or (1,),
                with_loads(bodies[t], lambda e: own[e.value][row_major_offset(e)]),
            )
            for t in order
        )
        outputs = tuple(t for t in order if t in results)
        inputs = tuple(own[t] for t in (*passed, *outputs[:-1]))
        return Opaque(Kernel(inputs, stages).labelled(labels), None, tuple(passed), outputs)
