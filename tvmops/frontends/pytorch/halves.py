"""The two calls of a training step, of which the first saves values for the second.

Compiled code has fixed what they pass between them. Should the function's graph later be another,
because of what it captures or of a size, the first passes empty tensors and the second recomputes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmops.compiler.calling.open_axes import sizes_by_name
from tvmops.frontends.pytorch.calls import CustomCall, Half
from tvmops.frontends.pytorch.symbolic import size_at

Method = Callable[[Sequence[Any], str], list[Any]]


def without_saving(
    method: Method, call: CustomCall, half: Half, tensors: Sequence[Any]
) -> list[Any]:
    """What the half gives, from what `method` gives for calls that are whole."""
    whole, count = call._replace(half=None), len(half.shapes)
    if half.is_backward:
        given = [*tensors[:count], *tensors[count + len(half.saved) :]]
        return method(given, whole.then("vjp", half.wanted, half.seeded).text())
    results = method(tensors, whole.text())
    sizes = sizes_by_name([tensor.shape for tensor in tensors])
    return results + [
        results[0].new_empty([size_at(size, sizes) for size in shape], dtype=getattr(torch, dtype))
        for shape, dtype in half.saved
    ]
