"""The sizes at which a kernel is timed and checked. One without `Dim`s has only its own.

    rows of 128, typically    are timed at    128, 91 and 181

Odd sizes leave part of a tile over, so knobs that only suit the typical size do not win.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable

from tvmops.core.dims.size import Dim, at
from tvmops.ir import index as ix
from tvmops.ir.kernel import Kernel
from tvmops.schedules.template import LARGER

Sizes = dict[str, int]

_SPREAD = math.sqrt(2)
"""Of the product of its `Dim`s, either way."""
_LEAST_MADE_ODD = 8
_PRIMES = (7, 3, 17, 5)
_MOST_CHECKED_FLOPS = 1 << 32


@functools.lru_cache(maxsize=1024)
def timed_sizes(kernel: Kernel) -> list[Sizes]:
    """The typical ones first."""
    usual, step = kernel.typical_sizes, _SPREAD ** (1 / max(1, len(kernel.dims)))
    near = [
        {name: _odd(round(size * factor)) for name, size in usual.items()}
        for factor in (1 / step, step)
    ]
    return [usual, *_usable(kernel, near, [usual])]


@functools.lru_cache(maxsize=1024)
def checked_sizes(kernel: Kernel) -> list[Sizes]:
    """Those that are timed, and then small ones: unequal primes, ones, and each `Dim`'s least.

    A large one comes last, as a template may have another version for those.
    """
    dims, timed = _in_order(kernel), timed_sizes(kernel)
    primes = {dim.name: dim.min + n for dim, n in zip(dims, itertools.cycle(_PRIMES))}
    small = [primes, dict.fromkeys(primes, 1), *(primes | {dim.name: dim.min} for dim in dims)]
    step = LARGER ** (1 / max(1, len(dims)))
    large = [{dim.name: _odd(round(dim.typical * step)) for dim in dims}]
    affordable = kernel.twin.flops * LARGER <= _MOST_CHECKED_FLOPS
    return [*timed, *_usable(kernel, small + large * affordable, timed)]


def timed_mean(kernel: Kernel, amount: Callable[[Kernel], int]) -> int:
    """Of one timed call, as a kernel's time is."""
    return round(statistics.mean(amount(kernel.at(each)) for each in timed_sizes(kernel)))


def flops_of(kernel: Kernel) -> int:
    return kernel.flops


def _in_order(kernel: Kernel) -> list[Dim]:
    return sorted(kernel.dims, key=str)


def _odd(size: int) -> int:
    return size | 1 if size >= _LEAST_MADE_ODD else size


def _usable(kernel: Kernel, wanted: list[Sizes], known: list[Sizes]) -> list[Sizes]:
    found: list[Sizes] = []
    for each in wanted:
        sizes = {dim.name: sorted((dim.min, each[dim.name], dim.max))[1] for dim in kernel.dims}
        if sizes not in (*known, *found) and _is_defined(kernel, sizes):
            found.append(sizes)
    return found


def _is_defined(kernel: Kernel, sizes: Sizes) -> bool:
    """A graph may demand more of its `Dim`s than their bounds say, such as `n <= m`."""
    extents = [tensor.size for tensor in kernel.inputs]
    for stage in kernel.stages:
        extents += [*stage.shape, *(a.extent for a in (stage.reduction or stage).axes)]
    if min(at(tuple(extents), sizes)) < 0:
        return False
    loads = (load for stage in kernel.at(sizes).stages if stage.out.size for load in stage.loads)
    return all(ix.lies_within(load.args[0], load.value.size) for load in loads)
