"""The backward pass of attention, by blocks of queries whose weights are computed anew.

A task takes a head, or every few blocks of one. It finishes the queries' gradient block by block,
and adds each block's share to sums for the keys and the values, which a second phase finishes.
"""

import functools
import math
import operator
from typing import Self

from tvmops.ir import index as ix
from tvmops.ir.attention_gradient import AttentionGradientForm, KeySum, as_attention_gradient
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, Stage, buffer
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, const
from tvmops.schedules.cpu.nest import vector_loop, vectors
from tvmops.schedules.cpu.rowwise.attention import Attention
from tvmops.schedules.cpu.rowwise.attention_rows import padded
from tvmops.schedules.cpu.rowwise.row_passes import HeldRow
from tvmops.schedules.cpu.rowwise.tiled_attention import (
    TILE_ROWS,
    TiledAttention,
    TiledScores,
    tile_rows,
)
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import Knobs, Machine, Phase, Space, total_tasks

_HEADS_A_THREAD = 4
"""With so many, it matters little that some threads get one more."""


class AttentionGradient(Attention):
    """It has the knobs of `Attention`, and `parts`: among how many tasks a head is shared."""

    name = "attention_gradient"
    takes_open_sizes = False

    def __init__(self, kernel: Kernel, machine: Machine, whole: AttentionGradientForm) -> None:
        super().__init__(kernel, machine, whole.backward)
        self.whole = whole

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        form = as_attention_gradient(kernel.stages)
        return cls(kernel, machine, form) if form else None

    def space(self) -> Space:
        threads = self.machine.threads
        return super().space() | {"parts": [n for n in range(1, threads + 1) if threads % n == 0]}

    def default(self) -> Knobs:
        knobs, heads, threads = super().default(), self.form.head.extent, self.machine.threads
        shared = knobs["tasks"] and heads < _HEADS_A_THREAD * threads
        return knobs | {"parts": threads // math.gcd(heads, threads) if shared else 1}

    def phases(self, knobs: Knobs) -> list[Phase]:
        loops = _GradientLoops(self.kernel, self.whole, self.machine, knobs)
        finishing = (loops.finishing(n) for n in range(len(self.whole.sums)))
        return [loops.phase(), *(p for s in finishing for p in copy_phases(s, self.machine))]


class _GradientLoops:
    """`totals` are [sum, head, part, key, channel], with whole register tiles each way."""

    def __init__(
        self, kernel: Kernel, form: AttentionGradientForm, machine: Machine, knobs: Knobs
    ) -> None:
        self.sums, self.form, self.size = form.sums, form.backward, knobs["queries"]
        self.blocks = -(-self.form.query.extent // self.size)
        self.parts = min(knobs["parts"], self.blocks)
        self.items = self.form.head.extent * self.parts
        self.b = b = Builder(machine, min(total_tasks(machine, knobs), self.items))
        later = Kernel((), (*form.forward_stages, *form.backward_stages[-1:]))
        self.forward = TiledScores(later, form.forward, machine, knobs, b)
        self.forward.read_later = {e.value for s in form.backward_stages for e in s.loads}
        own = Kernel((), tuple(form.backward_stages))
        self.backward = TiledAttention(own, form.backward, machine, knobs, b)
        self.backward.skips, self.backward.squares = self.forward.skips, self.forward.squares
        self.lanes, self.dtype = self.backward.lanes, self.backward.dtype
        self.width = self.backward.value_width
        self.keys = padded(self.form.key.extent, TILE_ROWS)
        self.channels = padded(max(each.channel.extent for each in self.sums), self.width)
        self.values = [b.scratch(self.size * self.channels, self.dtype) for _ in self.sums]
        size = len(self.sums) * self.items * self.keys * self.channels
        self.totals = buffer("totals", size, self.dtype)

    def phase(self) -> Phase:
        b, forward, backward = self.b, self.forward, self.backward
        with b.share(self.items) as item:
            head, part = b.narrow(item // self.parts, self.form.head.extent), item % self.parts
            b.store(forward.squares, lane(self.lanes), const(0, self.dtype))
            forward.pack_keys(head)
            backward.pack_keys(head)
            backward.pack_values(head)
            for n in range(len(self.sums)):
                with b.loop(self.keys * self.channels // self.lanes) as step:
                    place = self._start(n, item) + step * self.lanes + lane(self.lanes)
                    b.store(self.totals, place, const(0, self.dtype))
            # Every few blocks, as a causal mask makes the later ones longer.
            with b.loop((self.blocks - part + self.parts - 1) // self.parts) as nth:
                self._block(item, head, b.narrow(nth * self.parts + part, self.blocks) * self.size)
        return b.finish(self.totals)

    def finishing(self, n: int) -> Stage:
        stage, (head, key, channel) = self.sums[n].stage, self.sums[n].place
        assert stage.reduced is not None
        starts = (self._start(n, head * self.parts + part) for part in range(self.parts))
        shares = (self.totals[start + key * self.channels + channel] for start in starts)
        total = functools.reduce(operator.add, shares)
        return Stage(stage.out, stage.shape, substitute(stage.body, {stage.reduced: total}))

    def _start(self, n: int, item: Expr) -> Expr:
        return ix.index((item + n * self.items) * (self.keys * self.channels))

    def _block(self, item: Expr, head: Expr, top: Expr) -> None:
        forward, backward = self.forward, self.backward
        count = call("min", self.form.query.extent - top, self.size)
        for side in (forward, backward):
            side.pack_queries(head, top, count)
        for n, each in enumerate(self.sums):
            self._pack_values(n, each, head, top, count)
        reach, held = forward.reach(top + count - 1), dict[Tensor, HeldRow]()
        for side in (forward, backward):
            side.score(top, count, reach)
            held = side.weigh(head, top, count, reach if forward.skips else None, held)
        backward.mix(top, count, reach, held[self.form.weights])
        slots = vectors(0, self.form.channel.extent, backward.stored_lanes)
        backward.store(head, top, count, held, slots)
        for n, each in enumerate(self.sums):
            self._add_to_keys(n, self._start(n, item), held[each.weights], count, reach)

    def _pack_values(self, n: int, each: KeySum, head: Expr, top: Expr, count: Expr) -> None:
        """As [panel, query, channel]. The lanes past the last channel are 0."""
        b, form, width, target = self.b, self.form, self.width, self.values[n]
        with b.loop(count) as step:
            where = {form.head: head, form.query: b.narrow(top + step, form.query.extent)}
            for left, slot in vector_loop(b, each.channel.extent, self.lanes):
                start = (left // width * self.size + step) * width + left % width
                if lane(self.lanes) is not slot:
                    b.store(target, start + lane(self.lanes), const(0, self.dtype))
                value = substitute(each.values, where | {each.channel: left + slot})
                self.backward.pack(target, start, slot, value)

    def _add_to_keys(self, n: int, start: Expr, weights: HeldRow, count: Expr, reach: Expr) -> None:
        """A register tile has keys for its rows, and the block's queries for its depth."""
        b, width, channels = self.b, self.width, self.sums[n].channel.extent
        rows = tile_rows(b.machine, width // self.lanes)
        with b.loop(count) as step:  # the last tile overhangs
            for past in range(rows - 1):
                b.store(weights.buffer, step * weights.pitch + reach + past, const(0, self.dtype))
        with b.loop((reach + rows - 1) // rows) as tile, b.loop(-(-channels // width)) as panel:

            def weight(row: int, step: Expr) -> Expr:
                return weights.buffer[step * weights.pitch + tile * rows + row]

            packed = self.values[n], panel * self.size * width, width
            for left, columns in b.tile(panel, channels, width):
                totals = self.backward.multiply((rows, columns), count, weight, packed, None)
                for row, total in enumerate(totals):
                    for slot in vectors(0, total.size, self.lanes):
                        place = start + (tile * rows + row) * self.channels + left + slot
                        b.store(self.totals, place, self.totals[place] + total[slot])
