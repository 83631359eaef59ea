"""Attention for a few queries, as in a step of decoding. Keys and values are read where they lie.

One phase makes the scores, split over heads and over the keys. The next weighs them and mixes the
values, split over heads and over the channels. The queries of a group of heads share each read.
"""

import math

from tvmops.core.dims.size import fixed_factor, greatest, maximum, minimum, typical
from tvmops.ir import index as ix
from tvmops.ir.attention import AttentionForm
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, buffer, dominant_load
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, const
from tvmops.schedules.cpu.nest import vector_loop, vectors
from tvmops.schedules.cpu.products.prefetch import line_length
from tvmops.schedules.cpu.registers import hold, sums_of_lanes
from tvmops.schedules.cpu.rowwise.attention_rows import AttentionRows, padded
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import Knobs, Machine, Phase

FEW_QUERIES = 8
"""More repay packing the keys and the values."""
_CHUNK = 32
"""So many keys or values stay in the first-level cache while each query takes its turn."""


class FewQueries(AttentionRows):
    def __init__(self, kernel: Kernel, form: AttentionForm, machine: Machine, knobs: Knobs) -> None:
        super().__init__(
            kernel, form, machine, knobs, min(FEW_QUERIES, greatest(form.query.extent))
        )
        self.count = minimum(form.query.extent, self.size)
        self.products = buffer(
            "bare_scores", form.head.extent * self.count * self.pitch, self.dtype
        )
        self.chunks = -(-form.key.extent // _CHUNK)
        # Each key counts once: a short cache takes longer to share between cores than to read.
        self.work = form.head.extent * form.key.extent * form.feature.extent

    def phases(self) -> list[Phase]:
        return [self._scoring(), self._mixing()]

    def _builder(self, items: int) -> Builder:
        tasks = minimum(self.machine.tasks(self.work, 2), maximum(items, 1))
        self.b = Builder(self.machine, tasks)
        return self.b

    def _scoring(self) -> Phase:
        form, lanes = self.form, self.lanes
        b = self._builder(items := form.head.extent * self.chunks)
        queries = b.scratch(self.size * form.feature.extent, self.dtype)
        with b.share(items) as item:
            head, chunk = b.narrow(item // self.chunks, form.head.extent), item % self.chunks
            chunk = b.narrow(chunk, self.chunks)
            is_new = chunk.equals(0) | item.equals(b.task * items // b.tasks)
            with b.when(is_new), b.loop(self.count) as row:
                where = {form.head: head, form.query: b.narrow(row, form.query.extent)}
                for left, slot in vector_loop(b, form.feature.extent, lanes):
                    value = substitute(form.queries, where | {form.feature: left + slot})
                    b.store(queries, row * form.feature.extent + left + slot, value)
            keys = substitute(form.keys, {form.head: head})
            reach = call("min", form.key.extent - chunk * _CHUNK, _CHUNK)
            with b.loop((reach + lanes - 1) // lanes) as n:
                first = chunk * _CHUNK + n * lanes
                self._prefetch(keys, form.feature, first + lanes, lanes)
                with b.loop(self.count) as row:
                    query = queries[row * form.feature.extent + form.feature]
                    place = (head * self.count + row) * self.pitch + first + lane(lanes)
                    b.store(self.products, place, self._scores(query, keys, first))
        return b.finish(self.products)

    def _prefetch(self, side: Expr, along: Expr, first: Expr, count: int) -> None:
        load = dominant_load(side)
        if load is None or ix.stride_along(load.args[0], along) != 1:
            return
        with self.b.loop(count) as n:
            key = self.b.narrow(
                call("min", first + n, self.form.key.extent - 1), self.form.key.extent
            )
            for start in range(0, along.extent, line_length(load.value)):
                where = {self.form.key: key, along: ix.index(start)}
                self.b.prefetch(load.value, substitute(load.args[0], where))

    def _scores(self, query: Expr, keys: Expr, first: Expr) -> Expr:
        """Of a vector of keys. Those past the last give junk."""
        b, form, slot, zero = self.b, self.form, lane(self.lanes), const(0, self.dtype)
        load, length = dominant_load(keys), form.key.extent
        if load is not None and ix.stride_along(load.args[0], form.key) == 1:
            total = hold(b, zero, slot)
            with b.loop(form.feature.extent) as feature:
                where = {form.feature: feature, form.key: ix.inside(first + slot, length)}
                terms = (substitute(side, where) for side in (query, keys))
                b.store(total.value, slot, call("fma", *terms, total))
            return total
        places = [b.narrow(call("min", first + n, length - 1), length) for n in range(self.lanes)]
        totals = [hold(b, zero, slot) for _ in places]
        for left, part in vector_loop(b, form.feature.extent, self.lanes):
            own = hold(b, substitute(query, {form.feature: left + part}), part)
            for place, total in zip(places, totals):
                theirs = substitute(keys, {form.feature: left + part, form.key: place})
                b.store(total.value, part, call("fma", own, theirs, total.value[part]))
        return sums_of_lanes(totals, self.lanes)[0]

    def _mixing(self) -> Phase:
        form, lanes, threads = self.form, self.lanes, self.machine.threads
        rows = max(n for n in (1, 2, 3, 4) if fixed_factor(form.query.extent) % n == 0)
        fitting = (self.machine.cpu.registers - 1) // rows - 1
        width = min(8, 1 << fitting.bit_length() - 1) * lanes
        # Each part weighs the scores again, so there are parts only to even out the threads.
        heads, channels = max(1, typical(form.head.extent)), form.channel.extent
        parts = threads // math.gcd(heads, threads) if heads < 4 * threads else 1
        span = padded(-(-channels // parts), 2 * lanes)
        parts = -(-channels // span)
        b = self._builder(items := form.head.extent * parts)
        self.hold_scores()
        self.hold_sums(padded(channels, lanes))
        with b.share(items) as item:
            head = b.narrow(item // parts, form.head.extent)
            top, count = ix.index(0), ix.index(self.count)
            with b.loop(count) as row, b.loop(-(-form.key.extent // lanes)) as n:
                place = row * self.pitch + n * lanes + lane(lanes)
                b.store(self.scores, place, self.products[head * self.count * self.pitch + place])
            held = self.weigh(head, top, count, None)
            for left, columns in b.tile(item % parts, channels, span):
                self._mix(head, left, columns, (rows, width))
                self.store(head, top, count, held, vectors(left, columns, self.stored_lanes))
        return b.finish(self.kernel.output)

    def _mix(self, head: Expr, left: Expr, columns: int, tile: tuple[int, int]) -> None:
        b, form, (rows, width), zero = self.b, self.form, tile, const(0, self.dtype)
        values = substitute(form.values, {form.head: head})
        with b.loop(self.count) as nth:
            for slot in vectors(left, columns, self.lanes):
                b.store(self.sums, nth * self.channels + slot, zero)
        with b.loop(self.chunks) as chunk, b.loop(self.count // rows) as number:
            reach = call("min", form.key.extent - chunk * _CHUNK, _CHUNK)
            for start in range(0, columns, width):
                slots = vectors(0, min(width, columns - start), self.lanes)
                with b.microkernel():
                    totals = [b.local(width, self.dtype) for _ in range(rows)]
                    for total in totals:
                        for slot in slots:
                            b.store(total, slot, zero)
                    with b.loop(reach, rolled=True) as step:
                        key = b.narrow(chunk * _CHUNK + step, form.key.extent)
                        for slot in slots:
                            where = {form.key: key, form.channel: left + start + slot}
                            value = substitute(values, where)
                            for row, total in enumerate(totals):
                                weight = self.scores[(number * rows + row) * self.pitch + key]
                                b.store(total, slot, call("fma", weight, value, total[slot]))
                    for row, total in enumerate(totals):
                        for slot in slots:
                            place = (number * rows + row) * self.channels + left + start + slot
                            b.store(self.sums, place, self.sums[place] + total[slot])
