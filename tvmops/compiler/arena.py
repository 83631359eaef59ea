"""Places a function's temporary buffers in one block, reusing memory as soon as it is dead."""

import bisect
from collections.abc import Collection, Sequence

from tvmops.ir.expr import Tensor
from tvmops.runtime.arrays import ALIGNMENT


def plan_arena(
    steps: Sequence[Collection[Tensor]], external: Collection[Tensor]
) -> tuple[dict[Tensor, int], int]:
    """The offset of each buffer that the steps touch, other than `external`, and the total size."""
    last_use = {tensor: n for n, buffers in enumerate(steps) for tensor in buffers}
    offsets: dict[Tensor, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    total = 0
    for n, buffers in enumerate(steps):
        live = [block for block in live if block[2] >= n]
        for tensor in buffers:
            if tensor not in offsets and tensor not in external:
                size = -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
                offsets[tensor] = start = _best_fit(live, size)
                bisect.insort(live, (start, start + size, last_use[tensor]))
                total = max(total, start + size)
    return offsets, total


def _best_fit(live: list[tuple[int, int, int]], size: int) -> int:
    ends = [0, *(block[1] for block in live)]
    gaps = [(block[0] - end, end) for end, block in zip(ends, live) if block[0] - end >= size]
    return min(gaps)[1] if gaps else ends[-1]
