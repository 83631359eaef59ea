"""Estimates, in cycles, that choose between direct convolution and the Winograd variants.

All the constants that can be fitted to a machine are here.
"""

import math

from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.kernel import Stage
from tvmops.schedules.cpu.products.blocking import step_cycles
from tvmops.schedules.cpu.winograd.tiling import LINE, Filtering, WinogradTiling
from tvmops.schedules.cpu.winograd.weight_gradient import TAPS, Correlation, GradientPlan
from tvmops.schedules.template import Machine

STREAM_BYTES = 4.0
"""What one core reads in a cycle from beyond its own cache."""
UNHIDDEN = 0.25
"""The share of the shorter of streaming and multiplying that the longer does not hide."""
DIRECT_FMA = 0.6
"""One vector multiply-add of a direct convolution."""
INLINE_OPERATION, NARROW_OPERATION = 0.85, 1.0
"""One vector operation of the loop that transforms weights in registers: with AVX-512, which
broadcasts from memory for free, and without."""
PLANE_IN, PLANE_OUT, PLANE_WEIGHTS = 4.5, 4.0, 3.0
"""Transforming a tile, its products or a filter, for each vector of each plane."""
TURN = 6.0
"""Changing one vector between NCHW and channels-last."""
ACCUMULATOR, LOOP = 1.5, 12.0
"""Starting and storing one accumulator of a register tile, and entering and leaving its loop."""
LINE_CYCLES = 1.0
"""What the products wait, on average, for a line from the second-level cache."""
FIRST_LEVEL_BYTES = 24 << 10
"""The weights of a plane up to this size stay in the first-level cache for all its tiles."""
CACHE_SHARE = 0.85
"""How much of the second-level cache can be filled before the contents are evicted."""
MARGIN = 0.9
"""Winograd must be this much of direct convolution, or less, to be worth its rounding."""
AVX2_SHARE = 0.75
"""Of its estimate, what a method that transforms constant weights as it runs takes with AVX2."""
MOST_HELD_BYTES, MANY_TILES = (1 << 20, 4 << 20), 128
"""Constant weights that would transform to more are kept as they are: with few tiles, and many."""


def overlapped(multiplying: float, streamed_bytes: float) -> float:
    shorter, longer = sorted((multiplying, streamed_bytes / STREAM_BYTES))
    return longer + UNHIDDEN * shorter


def packing_cycles(filtering: Filtering, machine: Machine) -> float:
    """Of a pass that packs the weights. Large ones are read from memory, and written to it."""
    groups, _, n, k = filtering.product.sizes
    share = 0 if filtering.invariant else 4 * groups * n * k / machine.threads
    moved = 2 * share * (share > machine.cpu.l2_bytes / 2)
    return share / machine.cpu.vector_bytes * TURN + moved / STREAM_BYTES


def direct_cycles(filtering: Filtering, stage: Stage, machine: Machine) -> float:
    product, lanes = filtering.product, machine.lanes("float32")
    groups, m, n, k = product.sizes
    m *= filtering.scale
    padding = m * k / filtering.taps**2 / lanes * TURN / 2
    multiplying = m * k * math.ceil(n / lanes) * DIRECT_FMA
    if product.column is not stage.axes[-1]:
        # Either the result is transposed, or the vectors run along its rows.
        row = max(1, typical(stage.shape[-1]))
        along_rows = m / row * math.ceil(row / lanes) * k * n * DIRECT_FMA
        multiplying = min(multiplying + m * n / lanes * TURN, along_rows)
    each = groups * (overlapped(multiplying, 4 * k * n) + padding) / machine.threads
    return each + packing_cycles(filtering, machine)


def winograd_cycles(plan: WinogradTiling, stage: Stage) -> float:
    """Of the thread with the most to do."""
    cache, threads = CACHE_SHARE * plan.machine.cpu.l2_bytes, plan.machine.threads
    rounds, panels = math.ceil(plan.items / threads), math.ceil(plan.panels / plan.parts)
    batches = min(plan.block_batches, math.ceil(plan.batches / plan.blocks * rounds) / rounds)
    tiles, block_bytes = batches * plan.rows, plan.block_batches * plan.batch_bytes

    accumulators = plan.rows * plan.columns
    starting = ((1 if plan.ahead else 2) * accumulators * ACCUMULATOR + LOOP) / plan.block_depth
    if plan.inline:
        # Three columns of the filter are folded down, and then the row is spread over the planes.
        operations = accumulators + plan.points - 2 + plan.columns
        each = INLINE_OPERATION if plan.machine.cpu.vector_bytes == 64 else NARROW_OPERATION
        step, steps = max(operations * each, 5), plan.planes / plan.columns * plan.channels
    else:
        step, steps = step_cycles(plan.rows, plan.columns), plan.planes * plan.channels
    weights = plan.weight_bytes / plan.groups / plan.panels * panels
    read, staging = weights, 0.0
    if plan.weights == "staged":
        read = weights * plan.planes / plan.taps**2
        staging = read / (4 * plan.lanes) * PLANE_WEIGHTS
        block_bytes += 4 * plan.planes * plan.block_depth * plan.width
    if plan.packs_in_task:
        staging += weights / (4 * plan.lanes) * TURN
    resident = plan.groups == 1 and weights + block_bytes <= cache
    # The weights that pass through the cache evict a block that nearly fills it.
    evicted = max(0.0, block_bytes - 0.75 * cache) * panels
    streamed = weights / (rounds if resident else 1) + min(block_bytes * panels, 2 * evicted)
    kept = plan.inline or 4 * plan.block_depth * plan.width <= FIRST_LEVEL_BYTES
    lines = (read * (1 if kept else batches) + batches * plan.batch_bytes * panels) / (4 * LINE)
    computing = batches * panels * steps * (step + starting) + lines * LINE_CYCLES
    multiplying = staging + overlapped(computing, streamed)

    turn_in = plan.filtering.planar * TURN * plan.points * plan.size
    turn_out = (plan.filters is not stage.axes[-1]) * TURN * plan.size**2
    inputs = math.ceil(plan.channels / plan.lanes) * (plan.planes * PLANE_IN + turn_in)
    outputs = panels * plan.vectors * (plan.planes * PLANE_OUT + turn_out)
    total = rounds * (multiplying + tiles * (inputs + outputs))
    if not plan.packs_in_task:
        total += packing_cycles(plan.filtering, plan.machine)
    if plan.ahead and not plan.filtering.invariant:
        writing = plan.weight_bytes / STREAM_BYTES * (plan.weight_bytes > cache * threads)
        total += (plan.weight_bytes / 4 / plan.lanes * PLANE_WEIGHTS + writing) / threads
    return total


def direct_gradient_cycles(found: Correlation, machine: Machine) -> float:
    lanes, positions = machine.lanes("float32"), math.prod(found.grid(1))
    vectors = math.ceil(found.filters.extent / lanes)
    each = TAPS**2 * found.channel.extent * vectors * DIRECT_FMA
    copying = (found.channel.extent / lanes + vectors) * TURN
    return ix.extent_of(found.groups) * positions * (each + copying) / machine.threads


def gradient_cycles(plan: GradientPlan) -> float:
    """Of the thread with the most to do, with operands in NCHW."""
    planes, vectors = plan.points**2, plan.filters // plan.lanes
    rounds = math.ceil(math.prod(plan.grid) / plan.machine.threads)
    runs, tiles = math.ceil(plan.runs / plan.chunks), plan.tiles / plan.chunks
    register_tiles = math.ceil(plan.channels / plan.rows) * vectors / plan.vectors
    multiplying = planes * tiles * register_tiles * step_cycles(plan.rows, plan.vectors)
    adding = planes * runs * plan.channels * vectors * 3 * ACCUMULATOR
    each = planes * PLANE_IN + TURN * plan.points * plan.size
    inputs = tiles * (math.ceil(plan.channels / plan.lanes) + vectors) * each
    outputs = plan.channels * vectors * (planes * PLANE_OUT + TURN * TAPS**2)
    # The images pass through the cache too, once for each block.
    streamed = 4 * tiles * plan.size**2 * (plan.channels + plan.filters)
    excess = max(0.0, plan.scratch_bytes - CACHE_SHARE * plan.machine.cpu.l2_bytes)
    streamed += runs * min(plan.scratch_bytes, 3 * excess)
    return rounds * (multiplying + adding + inputs + outputs + streamed / STREAM_BYTES)
