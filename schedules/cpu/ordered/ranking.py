"""Rankings: a radix sort of each row in scratch, from the lowest digit up, which is stable."""

from typing import Self

from tvmops.core import dtypes
from tvmops.core.dims.size import below, minimum, typical
from tvmops.ir.expr import INDEX, Expr, Tensor
from tvmops.ir.kernel import Kernel
from tvmops.ir.rankings import Ranking
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, cast, const
from tvmops.schedules.cpu.nest import finish, point_at
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.template import (
    Knobs,
    Machine,
    Phase,
    Space,
    Template,
    default_tasks,
    task_counts,
    total_tasks,
)


class RadixRanking(Template):
    """The knob `bits` is the width of a digit. Wider ones take fewer passes, and more buckets."""

    name = "ranking"
    takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert isinstance(self.stage.shortcut, Ranking)
        self.ranking, self.length = self.stage.shortcut, self.stage.shortcut.axis.extent
        self.key_bits = 8 * dtypes.itemsize(self.ranking.key.dtype)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if isinstance(kernel.stages[-1].shortcut, Ranking) else None

    def space(self) -> Space:
        return {"bits": (6, 8, 11), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        bits = 11 if typical(self.length) >= 1 << 13 and self.key_bits >= 32 else 8
        return {"bits": bits, "tasks": default_tasks(self.machine, self.stage.work)}

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage, axis, length = self.stage, self.ranking.axis, self.length
        assert stage.reduced is not None
        rows = stage.out.size // length
        b = Builder(self.machine, minimum(rows, total_tasks(self.machine, knobs, stage.work)))
        # Each pass moves the row from one half of these to the other.
        keys = b.scratch(2 * length, f"uint{max(32, self.key_bits)}")
        origins = b.scratch(2 * length, "int32" if below(length, 1 << 30) else "int64")
        # Counting from the least value makes a signed key unsigned, in the same order.
        least = dtypes.extremes(self.ranking.key.dtype)[0]
        key = cast(self.ranking.key, keys.dtype) - const(least, keys.dtype)
        with b.share(rows) as row:
            point = point_at(row, [a for a in stage.axes if a is not axis])
            with b.loop(length) as n:
                b.store(keys, n, substitute(key, point | {axis: n}))
                b.store(origins, n, cast(n, origins.dtype))
            start = self.sort(b, keys, origins, knobs["bits"])
            with b.loop(length) as rank:
                origin = _index(b, origins[start + rank], length)
                finish(b, stage, point | {axis: origin}, cast(rank, stage.reduced.dtype))
        return [b.finish(stage.out)]

    def sort(self, b: Builder, keys: Tensor, origins: Tensor, bits: int) -> Expr:
        """Sorts both by `keys`, and gives the start of the half in which they end up."""
        length, buckets, dtype = self.length, 1 << bits, origins.dtype
        counts, half = b.scratch(buckets, dtype), b.local(1, dtype)
        b.store(half, 0, const(0, dtype))
        with b.loop(-(-self.key_bits // bits)) as digit:
            start = _index(b, half[0], length + 1)

            def bucket_of(n: Expr | int) -> Expr:
                shifted = call("shr", keys[start + n], cast(digit * bits, keys.dtype))
                return _index(b, shifted & (buckets - 1), buckets)

            with b.loop(buckets) as bucket:
                b.store(counts, bucket, const(0, dtype))
            with b.loop(length) as n:
                bucket = bucket_of(n)
                b.store(counts, bucket, counts[bucket] + 1)
            # A digit that all keys share, as small integers do, would move nothing.
            with b.when(counts[bucket_of(0)] < length):
                b.store(half, 0, cast(length - start, dtype))
                _counts_to_starts(b, counts, half[0])
                with b.loop(length) as n:
                    bucket = bucket_of(n)
                    place = _index(b, counts[bucket], 2 * length)
                    b.store(counts, bucket, cast(place + 1, dtype))
                    b.store(keys, place, keys[start + n])
                    b.store(origins, place, origins[start + n])
        return _index(b, half[0], length + 1)


def _index(b: Builder, value: Expr, extent: int) -> Expr:
    """What `value` is now, as an index that later stores leave alone."""
    return b.narrow(cast(value, INDEX), extent)


def _counts_to_starts(b: Builder, counts: Tensor, first: Expr) -> None:
    running, count = b.local(1, counts.dtype), b.local(1, counts.dtype)
    b.store(running, 0, first)
    with b.loop(counts.size) as bucket:
        b.store(count, 0, counts[bucket])
        b.store(counts, bucket, running[0])
        b.store(running, 0, running[0] + count[0])
