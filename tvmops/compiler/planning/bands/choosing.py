"""Decides which chains run in bands, along which axis, and how wide a band is.

The estimates are in cycles of one core with 8 lanes. Only their ratios count.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tvmops.compiler.planning.bands.chains import Chain, Network, Reach, chain_from, may_join
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder, topological
from tvmops.ir.functions import SLOW, SLOW_STEPS
from tvmops.ir.products import matrix_factors
from tvmops.ir.rewrite import find, reduction_in
from tvmops.ir.scalar import Reduction

_GROWTH = 4
"""A tensor more than so many times as large as each of its sources is one of all pairs."""
_HELD_SHARE = 10
"""What is not cut in bands may be one part in so many."""
_FEWEST_BANDS, _LANES = 16, 16
_WORTH_TIME_BYTES, _MOST_SLOWDOWN = 64 << 20, 1.4
"""To save so much memory, all pairs may be computed twice, and take that much longer."""
_LEAST_GAIN = 0.9
_BYTE = {256 << 10: 0.03, 1 << 20: 0.06, 4 << 20: 0.1, math.inf: 0.2}
"""Cycles to move one, by the size of what it belongs to."""
_REPACKED_BYTE, _CALL, _ROW = 0.15, 300, 12


@dataclass(frozen=True)
class Banding:
    """Bands of `width` along a chain. Each member's `halos` reach beyond a band's own positions."""

    chain: Chain
    network: Network
    halos: dict[Tensor, Reach]
    width: int

    @functools.cached_property
    def count(self) -> int:
        extents = [t.shape[n] for t, n in self.chain.members.items()]
        return -(
            -max([*extents, *(axis.extent for axis in self.chain.folds.values())]) // self.width
        )

    def window(self, member: Tensor) -> int:
        low, high = self.halos[member]
        return min(self.width + high - low, member.shape[self.chain.members[member]])

    @functools.cached_property
    def cycles(self) -> float:
        chain, bodies, total = self.chain, self.network.bodies, 0.0
        rate = _rate(chain.root.nbytes * self.window(chain.root) // chain.length)
        for tensor in (t for work in passes_of(chain, bodies) for t in work):
            folds, body = tensor in chain.folds, bodies[tensor]
            axis = chain.folds[tensor] if folds else tensor.axes[chain.members[tensor]]
            own = self.width if folds else self.window(tensor)
            share = self.count * own / axis.extent
            total += share * (_arithmetic(tensor, body) + rate * _traffic(chain, tensor, body))
            again = sum(e.value.nbytes for e in find(body, "load") if axis not in e.axes)
            total += self.count * (_CALL + _REPACKED_BYTE * (again + 2 * folds * tensor.nbytes))
            if not folds and chain.is_wide(tensor):
                run = own * math.prod(tensor.shape[chain.members[tensor] + 1 :])
                total += share * tensor.size / run * _ROW * (1 + bool(run % _LANES))
        return total + sum(t.nbytes * _rate(t.nbytes) for t in chain.gathered)


def best_banding(root: Tensor, network: Network, held: Collection[Tensor]) -> Banding | None:
    if not may_join(root, network):
        return None
    pairs = all(not s.dims and _GROWTH * s.size < root.size for s in network.sources(root))
    chains = [
        chain_from(root, n, network) for n, size in enumerate(root.shape) if size >= _FEWEST_BANDS
    ]
    chains = [
        chain for chain in chains if root not in chain.gathered and _is_closed(chain, network)
    ]
    chains = [c for c in chains if _held_throughout(c, network) * _HELD_SHARE <= root.nbytes]
    chains = [
        c for c in chains if any(t in held and c.is_wide(t) for t in c.members.keys() - c.gathered)
    ]
    halos = [_halos(chain, network) for chain in chains]
    if not pairs and not any(low < high for each in halos for low, high in each.values()):
        return None
    found = [
        Banding(chain, network, own, width)
        for chain, own in zip(chains, halos)
        for width in _widths(chain.length)
    ]
    found = [
        b for b in found if all(2 * b.window(t) <= t.shape[n] for t, n in b.chain.members.items())
    ]
    best = min(found, key=lambda each: each.cycles / _unbanded(each.chain, network), default=None)
    limit = _MOST_SLOWDOWN if pairs and root.nbytes >= _WORTH_TIME_BYTES else _LEAST_GAIN
    return best if best and best.cycles < limit * _unbanded(best.chain, network) else None


def demands(chain: Chain) -> dict[int, list[Tensor]]:
    """By level: the members that are gathered or picked from, and the folds."""
    found = defaultdict(list)
    for tensor in (*chain.gathered, *chain.folds):
        found[chain.levels[tensor]].append(tensor)
    for load, level in chain.pick_levels.items():
        found[level].append(load.value)
    return found


def banded_reads(chain: Chain, tensor: Tensor, body: Expr) -> list[Expr]:
    terms = chain.online.get(tensor)
    parts = [body] if terms is None else [t.each for t in terms if t.maximum is not None]
    return [load for part in parts for load in chain.reads(part)]


def passes_of(chain: Chain, bodies: Mapping[Tensor, Expr]) -> list[list[Tensor]]:
    """For each level, all that it computes."""

    def members(tensor: Tensor) -> list[Tensor]:
        return [load.value for load in banded_reads(chain, tensor, bodies[tensor])]

    return [list(topological(wanted, members)) for wanted in demands(chain).values()]


def _is_closed(chain: Chain, network: Network) -> bool:
    """Whether each member reads the others in step, which one that joined as a source may not."""
    return all(
        chain.reach(e, axis)
        for t, axis in chain.axes.items()
        for e in banded_reads(chain, t, network.bodies[t])
    )


def _held_throughout(chain: Chain, network: Network) -> int:
    """The bytes that each thread needs whole, for its totals and for an operand that it packs."""
    loads = ((e, axis) for t, axis in chain.axes.items() for e in find(network.bodies[t], "load"))
    packed = max((e.value.nbytes for e, axis in loads if axis not in e.axes), default=0)
    return packed + 2 * sum(fold.nbytes for fold in chain.folds)


def _halos(chain: Chain, network: Network) -> dict[Tensor, Reach]:
    halos = dict.fromkeys([*chain.members, *chain.folds], (0, 0))
    for tensor in (t for t in reversed(network.order) if t in halos):
        axis = chain.folds[tensor] if tensor in chain.folds else tensor.axes[chain.members[tensor]]
        for load in banded_reads(chain, tensor, network.bodies[tensor]):
            low, high = (a + b for a, b in zip(halos[tensor], chain.reach(load, axis) or ()))
            halos[load.value] = min(halos[load.value][0], low), max(halos[load.value][1], high)
    return halos


def _widths(length: int) -> list[int]:
    """Divisors, which leave no ragged band, and round numbers."""
    most = length // _FEWEST_BANDS
    round_ = {factor << n for factor in (2, 3) for n in range(most.bit_length())}
    even = {n for n in range(1, min(most, 4096) + 1) if length % n == 0}
    return [*sorted(even), *sorted(n for n in round_ - even if n <= most)]


def _unbanded(chain: Chain, network: Network) -> float:
    bodies, rate = network.bodies, _rate(chain.root.nbytes)
    tensors = (*chain.members, *chain.folds)
    return sum(_arithmetic(t, bodies[t]) + rate * _traffic(chain, t, bodies[t]) for t in tensors)


def _rate(nbytes: int) -> float:
    return next(cycles for most, cycles in _BYTE.items() if nbytes < most)


def _traffic(chain: Chain, tensor: Tensor, body: Expr) -> int:
    touched = {tensor, *(load.value for load in chain.reads(body))}
    return sum(each.nbytes for each in touched if chain.is_wide(each))


@functools.lru_cache(maxsize=256)
def _arithmetic(tensor: Tensor, body: Expr) -> float:
    reduced = reduction_in(body)
    if reduced is not None and matrix_factors(Reduction.of(reduced)):
        return tensor.size * Reduction.of(reduced).length / 12
    steps = (part for part in postorder([body]) if part.dtype != INDEX and part.args)
    return (
        sum(ix.extent_of(part.axes) * (SLOW_STEPS if part.op in SLOW else 1) for part in steps) / 16
    )
