"""Has products and lookups unpack narrow weights themselves, so that no wide copy is ever stored.

w = float(q) * s; y = x @ w    becomes    y[i, j] = sum(x[i, k] * (float(q[k, j]) * s[j]))
"""

import functools

from tvmops.compiler.planning.views import at_load, size_of
from tvmops.core import dtypes
from tvmops.ir.expr import Expr, Tensor, postorder
from tvmops.ir.functions import FUNCTIONS
from tvmops.ir.products import factors, slides
from tvmops.ir.rewrite import find, reduction_in, substitute
from tvmops.ir.scalar import Reduction

_FEWEST_WEIGHTS = 1 << 10
"""Fewer take too little memory to be worth unpacking in each run."""
_MOST_TO_A_CODE = 16
"""As many as a word holds of two bits each. More weights than that are a broadcast."""
_LARGEST_UNPACKING = 96


def keep_narrow(bodies: dict[Tensor, Expr]) -> dict[Tensor, Expr]:
    @functools.cache
    def unpacking(tensor: Tensor) -> Expr | None:
        """Its element in terms of smaller constants, if it has such."""
        body = bodies.get(tensor)
        if body is None or not tensor.invariant or reduction_in(body) is not None:
            return None
        body = unpacked(body, find(body, "load"))
        sources = {load.value for load in find(body, "load")}
        slow = any(part.op in FUNCTIONS and FUNCTIONS[part.op].slow for part in postorder([body]))
        smaller = sum(source.nbytes for source in sources) < tensor.nbytes
        in_few_bits = any(_holds_codes(source, tensor) for source in sources)
        cheap = not slow and size_of(body) <= _LARGEST_UNPACKING
        return body if cheap and (smaller or _is_field(tensor, in_few_bits)) else None

    def unpacked(body: Expr, loads: list[Expr]) -> Expr:
        found = {load: unpacking(load.value) for load in loads}
        return substitute(body, {e: at_load(w, e) for e, w in found.items() if w is not None})

    def is_narrow(tensor: Tensor) -> bool:
        body = unpacking(tensor) if tensor.invariant and tensor.size >= _FEWEST_WEIGHTS else None
        return body is not None and any(_holds_codes(e.value, tensor) for e in find(body, "load"))

    for tensor in bodies:  # sources first, so that a long chain costs no stack
        unpacking(tensor)
    return {
        tensor: body
        if tensor.invariant
        else unpacked(body, [load for load in _weights_read(body) if is_narrow(load.value)])
        for tensor, body in bodies.items()
    }


def _holds_codes(source: Tensor, weights: Tensor) -> bool:
    narrow = source.dtype in (*dtypes.INTEGERS, *dtypes.HALVES)
    return narrow and source.size * _MOST_TO_A_CODE >= weights.size


def _is_field(tensor: Tensor, in_few_bits: bool) -> bool:
    """Whether it is a step on the way from packed integers to codes, such as a shift."""
    return in_few_bits and tensor.dtype in dtypes.INTEGERS


def _weights_read(body: Expr) -> list[Expr]:
    """Its loads that are lookups, or factors of a matrix product in floats."""
    found = [e for e in find(body, "load") if any(find(index, "load") for index in e.args)]
    reduced = reduction_in(body)
    if reduced is not None and reduced.dtype == "float32":
        reduction = Reduction.of(reduced)
        pair = factors(reduction) or ()
        if not any(slides(side, reduction.axes) for side in pair):
            found += [load for side in pair for load in find(side, "load")]
    return found
