"""Gives a tensor of its own to a costly part that the gradients of several loads have in common.

    y = sin(a * x)    has    dx = g * cos(a * x) * a    and    da = sum(g * cos(a * x) * x)

Each gradient is collected by loops of its own, which would otherwise compute the cosine again.
"""

from collections import Counter
from collections.abc import Sequence

from tvmops.autodiff.expression import Flow
from tvmops.core import dtypes
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, postorder, topological
from tvmops.ir.functions import SLOW
from tvmops.ir.rewrite import substitute, tabulated
from tvmops.ir.scalar import select

_MOST_ELEMENTS = 1 << 22
"""Of such a tensor, if it is larger than the one whose gradient this is."""
_FEWEST_ELEMENTS = 1 << 10
"""With fewer, its kernel takes longer to start than it saves."""


def with_shared_parts(flows: Sequence[Flow], axes: Sequence[Expr], tensor: Tensor) -> list[Flow]:
    """`axes` are those of the loops in which the flows arrive."""
    size = ix.typical_extent(axes)
    if len(flows) < 2 or not _FEWEST_ELEMENTS <= size <= max(_MOST_ELEMENTS, typical(tensor.size)):
        return list(flows)
    users = Counter((f.guard, part) for f in flows for part in topological([f.value], _always))
    costly: set[Expr] = set()
    for part in postorder(flow.value for flow in flows):
        if part.op in SLOW or not costly.isdisjoint(part.args):
            costly.add(part)

    def shared(flow: Flow) -> Flow:
        def is_common(part: Expr) -> bool:
            return users[flow.guard, part] > 1 and part in costly and part.dtype in dtypes.FLOATS

        reached = topological([flow.value], lambda e: () if is_common(e) else _always(e))
        loads = {e: tabulated(select(flow.guard, e, 0), axes) for e in reached if is_common(e)}
        return Flow(flow.guard, substitute(flow.value, loads))

    return list(map(shared, flows))


def _always(part: Expr) -> tuple[Expr, ...]:
    """An unused side of a select may be a NaN, which a second derivative would meet."""
    return () if part.op in ("select", "load") else part.args
