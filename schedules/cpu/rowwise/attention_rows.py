"""What all loops of attention share: the passes over a block of scores, and the epilogue."""

import dataclasses
from collections.abc import Mapping, Sequence

from tvmops.core import dtypes
from tvmops.ir.attention import AttentionForm
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, buffer, with_loads
from tvmops.ir.rewrite import rewrite, substitute
from tvmops.ir.scalar import call
from tvmops.ir.softmax import cheapened
from tvmops.schedules.cpu.nest import lanes_for
from tvmops.schedules.cpu.rowwise.row_passes import HeldRow, RowBlock, in_block, write_passes
from tvmops.schedules.cpu.rowwise.rows import at_run_time, rows_in_cache
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.template import Knobs, Machine


def padded(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class AttentionRows:
    """A block has up to `size` queries. Their `scores` lie `pitch` apart, and `sums` `channels`."""

    b: Builder

    def __init__(
        self, kernel: Kernel, form: AttentionForm, machine: Machine, knobs: Knobs, size: int
    ) -> None:
        self.kernel, self.form, self.machine, self.knobs = kernel, form, machine, knobs
        self.dtype, self.size = form.keys.dtype, size
        self.lanes = machine.lanes(self.dtype)
        self.stored_lanes = lanes_for(machine, kernel.stages[-1])
        self.read_later = {load.value for load in kernel.stages[-1].loads}
        # An odd count of cache lines, so that the rows of a tile fall into different sets.
        line = 64 // dtypes.itemsize(self.dtype)
        self.pitch = padded(form.key.extent, 2 * line) + line

    def hold_scores(self) -> None:
        self.scores = self.b.scratch(self.size * self.pitch, self.dtype)

    def hold_sums(self, channels: int) -> None:
        self.channels = channels
        self.sums = self.b.scratch(self.size * channels, self.dtype)

    def weigh(
        self,
        head: Expr,
        top: Expr,
        count: Expr,
        reach: Expr | None,
        given: Mapping[Tensor, HeldRow] | None = None,
    ) -> dict[Tensor, HeldRow]:
        """The passes over the rows. The weights take the place of the bare products.

        Returns where later stages find the block's rows of these, and of those that were `given`.
        """
        b, form, (first, *passes, _) = self.b, self.form, self.kernel.stages
        assert first.reduced is not None
        products = buffer("products", first.out.size, self.dtype)
        body = substitute(first.body, {first.reduced: products[first.position]})
        scores = dataclasses.replace(first, body=rewrite(body, _as_product))
        exposed = {*self.kernel.results, *self.read_later}
        stages = cheapened([scores, *passes], exposed)
        widths = {stage.out: stage.out.size // first.shape[0] for stage in stages}
        row_bytes = sum(out.nbytes for out in widths) // first.shape[0]
        size = at_run_time(rows_in_cache(row_bytes), row_bytes)
        lasting = {out: HeldRow(self.scores, self.pitch) for out in (products, form.weights)}
        lasting |= {
            out: HeldRow(b.scratch(self.size * width, out.dtype), width)
            for out, width in widths.items()
            if out not in lasting and out in self.read_later
        }
        lasting = {**(given or {}), **lasting}
        brief = {
            out: HeldRow(
                b.scratch(size * padded(width, self.lanes), out.dtype), padded(width, self.lanes)
            )
            for out, width in widths.items()
            if out not in lasting
        }
        with b.loop((count + size - 1) // size) as part:

            def row(step: Expr) -> Expr:
                query = b.narrow(top + part * size + step, form.query.extent)
                return head * form.query.extent + query

            held = {out: h._replace(start=part * size * h.pitch) for out, h in lasting.items()}
            rows = call("min", count - part * size, size)
            block = RowBlock(rows, row, held | brief, reach, lasting.keys())
            write_passes(b, stages, self.kernel.results, block, self.knobs["key_vectors"])
        return lasting

    def store(
        self, head: Expr, top: Expr, count: Expr, held: dict[Tensor, HeldRow], slots: Sequence[Expr]
    ) -> None:
        """`slots` are vectors of channels."""
        b, form, last = self.b, self.form, self.kernel.stages[-1]
        assert last.reduced is not None
        rows = self.kernel.stages[0].shape[0]
        with b.loop(count) as step:

            def relocate(load: Expr) -> Expr:
                known = held.get(load.value)
                return load if known is None else in_block(load, known, rows, form.row, step)

            total = self.sums[step * self.channels + form.channel]
            body = with_loads(substitute(last.body, {**form.point, last.reduced: total}), relocate)
            position = substitute(last.position, form.point)
            where = {form.head: head, form.query: b.narrow(top + step, form.query.extent)}
            for slot in slots:
                here = where | {form.channel: slot}
                b.store(last.out, substitute(position, here), substitute(body, here))


def _as_product(part: Expr) -> Expr:
    """Dividing a score by a constant takes longer than most of the products that made it."""
    if part.op == "div" and part.dtype in ("float32", "float64") and part.args[1].op == "const":
        divisor = part.args[1].value
        return part.args[0] * (1 / divisor) if 2.0**-60 < abs(divisor) < 2.0**60 else part
    return part
