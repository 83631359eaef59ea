"""A time as a share of the roofline, where the roofline is a bound.

The roofline is the longer of two times: the arithmetic at the float32 FMA peak, and the bytes at
the bandwidth of memory. A 1024x1024 product cannot beat the first, so "91%" says how much is left
to gain. A sum of 4 MiB reads from the cache and beats the second, so "276%" says nothing.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.core.roofline import UNCACHED_BYTES, Peaks

_PEAK_ERROR = 1.05
"""The peaks are measured in a moment, and come out a few percent low on a busy machine."""

_SAVING = frozenset({"winograd", "attention", "attention_gradient", "append"})
"""These multiply less than the kernel spells, skip hidden keys, or leave a cache in place."""
_UNCOUNTED = frozenset({"ragged", "scatter", "scan", "ranking", "bands", "tvm", "passes"})
"""Their work depends on the data, on templates inside them, or on a user's own code."""
_INTEGER = frozenset({"byte_product", "crossed_product", "narrow_product"})
"""Their instructions multiply more terms than an FMA, even where the result is a float."""


@dataclass(frozen=True)
class Share:
    """`value` is the roofline's time over the time taken, or else `why_not` names the cause."""

    value: float | None = None
    why_not: str | None = None


def roofline_share(
    peaks: Peaks,
    seconds: float,
    flops: int,
    nbytes: int,
    templates: Collection[str],
    dtype: str = "float32",
) -> Share:
    """Of one call of a kernel, or of a program whose kernels have these `templates`."""
    computes = peaks.least_seconds(flops, 0) > peaks.least_seconds(0, nbytes)
    if (_SAVING | _UNCOUNTED).intersection(templates):
        return Share(why_not="algorithm")
    if computes and (_INTEGER.intersection(templates) or dtype not in dtypes.FLOATS):
        return Share(why_not="integers")
    if not computes and nbytes < UNCACHED_BYTES:
        return Share(why_not="cache")
    value = peaks.least_seconds(flops, nbytes) / seconds
    return Share(value) if value <= _PEAK_ERROR else Share(why_not="peak too low")


def result_dtype(workload: str) -> str:
    """Of a kernel that is described as `matmul+add float32[128x384] over 1536`."""
    found = re.findall(r" (\w+)\[", workload)
    return found[-1] if found else ""
