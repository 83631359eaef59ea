"""A direct version beside Winograd's, for open images that turn out small.

With few tiles, the time goes into transforming the weights, and most of each tile lies outside the
image. Both versions read the same packed weights, and a run gives tasks to only one of them.
"""

import dataclasses
from collections.abc import Callable

from tvmops.core.dims.size import least
from tvmops.ir.kernel import Kernel
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.winograd.tiling import Filtering, WinogradTiling
from tvmops.schedules.template import Machine, Phase, exceeds

_FEWEST_POSITIONS = 16
"""A second version doubles the time to compile, so it must win on more than one tile's worth."""


def shares_weights(plan: WinogradTiling, larger: Filtering) -> bool:
    """Whether its size is open, and it keeps constant weights as a direct version can read them."""
    return larger.scale > 1 and not plan.ahead and larger.invariant


def direct_lead(
    plan: WinogradTiling,
    larger: Filtering,
    winograd: Callable[[Filtering], float],
    direct: Callable[[Filtering], float],
) -> int | None:
    """A size that is positive where the direct version is quicker. None if it is not worth having.

    Each estimate is taken as a straight line, through the typical size and a larger one.
    """
    usual = plan.filtering
    if not shares_weights(plan, larger):
        return None
    (fixed, slope), (direct_fixed, direct_slope) = (
        (cycles(usual) - rise, rise)
        for cycles in (winograd, direct)
        for rise in [(cycles(larger) - cycles(usual)) / (larger.scale - 1)]
    )
    positions, a_position = usual.product.extents[1], direct_slope / usual.product.sizes[1]
    start = round((fixed - direct_fixed) / a_position)
    a_batch = round(slope / plan.tiles * plan.rows / a_position)
    if start + a_batch <= max(_FEWEST_POSITIONS, least(positions)):
        return None
    return start + a_batch * plan.counts.batches - positions


def with_direct_version(
    kernel: Kernel,
    machine: Machine,
    filtering: Filtering,
    phases: list[Phase],
    width: int,
    lead: int,
) -> list[Phase]:
    """`phases` end with Winograd's loops, after packing the weights in panels of this `width`."""
    windows = filtering.down, filtering.across
    image = substitute(filtering.product.lhs, {w.position: w.output + w.tap for w in windows})
    template = Contraction(kernel, machine, dataclasses.replace(filtering.product, lhs=image))
    (*packing, loops), is_small = phases, exceeds(lead, 0)
    own = template.phases_reading(width)
    return [
        *packing,
        *(p.only_if(is_small) for p in own if not p.writes.invariant),
        loops.only_if(1 - is_small),
    ]
