"""Compares a graph's result with its float64 reference, by the rule of `core/tolerance.py`.

Each operator on the way to the result brings its share. A half-precision value that one operator
hands to the next adds its own epsilon. Shares add up as independent errors do, in squares.

On inputs of uneven size each element has a bound of its own instead: see `allowances`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tvmops.core import dtypes
from tvmops.core.tolerance import REORDERED_SHARE, Tolerance, largest, overflowed, share_of
from tvmops.graph.graph import Graph, Node, Value
from tvmops.harness.oracle.structure import expressions, reduction_length
from tvmops.runtime.arrays import Array
from tvmops.schedules.template import WINOGRAD

Strictness = Literal["close", "signed", "equal", "bits"]
"""Beyond being close, a "signed" zero has the right sign. "equal" allows no error but that."""

_REORDERED_SLACK = 64
"""Winograd's algorithm mixes each input of a window with every weight, and with its neighbours."""
float_limits: Callable[[Any], Any] = ml_dtypes.finfo


def own_share(node: Node) -> float:
    floats = {v.dtype for v in (*node.operands, *node.outputs) if v.dtype in dtypes.FLOATS}
    length = reduction_length(expressions((node,)))
    return max((share_of(dtype, length) for dtype in floats), default=0.0)


def shares(graph: Graph) -> dict[Value, float]:
    """Of each value that a node makes."""
    found: dict[Value, float] = {}
    for node in graph.nodes:
        before = [
            math.hypot(found[v], dtypes.epsilon(v.dtype) if v.dtype in dtypes.HALVES else 0)
            for v in node.operands
            if v in found
        ]
        found |= dict.fromkeys(node.outputs, math.hypot(own_share(node), max(before, default=0)))
    return found


def reorders(kernels: Iterable[Any]) -> bool:
    """Whether a program does other arithmetic than was written, and so is never exact."""
    return any(kernel.template == WINOGRAD for kernel in kernels)


@dataclass(frozen=True)
class Rule:
    """`terms` gives the size of the terms behind the result. It is asked only if that matters.

    If there is `allowed`, it gives each element's bound instead, from the expected values and the
    errors. An error may be `slack` times that.
    """

    share: float = 0.0
    strictness: Strictness = "close"
    terms: Callable[[], float | Array] = lambda: 0.0
    allowed: Callable[[Array, Array], Array] | None = None
    slack: float = 1.0

    def for_program(self, reordered: bool) -> "Rule":
        if not reordered:
            return self
        share, slack = max(self.share, REORDERED_SHARE), max(self.slack, _REORDERED_SLACK)
        return replace(self, share=share, strictness="close", slack=slack)

    def between_programs(self, reordered: bool) -> "Rule":
        """Twice the share, for an expected result that has rounding errors of its own."""
        rule = self.for_program(reordered)
        return replace(rule, share=2 * rule.share, strictness="close", slack=2 * rule.slack)


def mismatch(actual: Array, expected: Array, rule: Rule) -> str | None:
    """How `actual` breaks the rule, if it does."""
    floats = actual.dtype.name in dtypes.FLOATS
    if actual.shape != expected.shape:
        return f"its shape is {actual.shape}, not {expected.shape}"
    if floats != (expected.dtype.name in dtypes.FLOATS) or not (
        floats or actual.dtype == expected.dtype
    ):
        return f"its dtype is {actual.dtype}, not {expected.dtype}"
    if rule.allowed:
        with np.errstate(all="ignore"):
            errors = _errors(actual, expected) / rule.slack
            wrong = np.asarray(errors > rule.allowed(widened(expected), errors))
        return _describe(wrong, actual, expected, "more than its own terms allow")
    if not floats or rule.strictness == "bits":
        rounded = expected.astype(actual.dtype)
        return _describe(bits(actual) != bits(rounded), actual, rounded, "must be the same bits")
    got, wanted = widened(actual), overflowed(expected, actual.dtype)
    if rule.strictness == "equal":
        wrong = Tolerance().exceeded(got, widened(wanted.astype(actual.dtype)))
        return _describe(wrong, actual, wanted, "must be equal")
    if rule.strictness == "signed":
        flipped = (got == 0) & (wanted == 0) & (np.signbit(got) != np.signbit(wanted))
        if flipped.any():
            return _describe(flipped, actual, wanted, "a zero must keep its sign")
    scale = largest(wanted)
    wrong = Tolerance.of(actual.dtype.name, rule.share, scale).exceeded(got, wanted)
    if wrong.any() and np.isfinite([got[wrong], wanted[wrong]]).all():
        scales = np.maximum(scale, rule.terms())
        wrong = Tolerance.of(actual.dtype.name, rule.share, scales).exceeded(got, wanted)
        scale = float(np.broadcast_to(scales, wrong.shape).flat[wrong.argmax()])
    return _describe(wrong, actual, wanted, f"{rule.share * scale:.3g} is allowed")


def _errors(actual: Array, expected: Array) -> Array:
    """Beyond the last rounding. A result that is vast anyway may have overflowed on the way."""
    if actual.dtype.name not in dtypes.FLOATS:
        return np.where(actual == expected, 0, np.inf)
    got, wanted, limits = widened(actual), widened(expected), float_limits(actual.dtype)
    vast = float_limits(dtypes.NUMPY[dtypes.arithmetic(actual.dtype.name)]).max
    excused = ~np.isfinite(got) & ~(np.abs(wanted) < math.sqrt(vast))
    same = excused | (got == widened(expected.astype(actual.dtype)))
    if actual.dtype.name == "float16":
        got = np.clip(got, -(2.0**16), 2.0**16)  # the value that an infinity is rounded from
    rounding = float(limits.eps) * np.abs(wanted) + float(limits.smallest_subnormal)
    errors = np.abs(got - wanted) - rounding
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def distance(one: Array, other: Array) -> Array:
    """It is infinite between unequal integers, and between a NaN and anything else."""
    same = (one == other) | ((one != one) & (other != other))
    if one.dtype.name not in dtypes.FLOATS:
        return np.where(same, 0, np.inf)
    with np.errstate(all="ignore"):
        gap = np.abs(widened(one) - widened(other))
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def is_float(array: Array) -> bool:
    return array.dtype.name in dtypes.FLOATS


def widened(array: Any) -> Any:
    """Floats as float64. Anything else as it is."""
    if array is None or array.dtype.name not in dtypes.FLOATS:
        return array
    with np.errstate(invalid="ignore"):
        return array.astype("float64")


def bits(array: Array) -> Array:
    return array.view(f"u{array.dtype.itemsize}")


def _describe(wrong: Any, actual: Array, expected: Array, limit: str) -> str | None:
    if not wrong.any():
        return None
    with np.errstate(all="ignore"):
        errors = np.abs(actual.astype("float64") - expected.astype("float64"))
    ranked = np.where(wrong, np.where(np.isnan(errors), np.inf, errors), -1)
    worst = np.unravel_index(ranked.argmax(), wrong.shape)
    got, wanted, error = actual[worst].item(), expected[worst].item(), float(errors[worst])
    text = f"{wrong.sum()} of {wrong.size} elements are wrong; the worst, at "
    text += f"{[int(n) for n in worst]}, is {got!r} and not {wanted!r}"
    if got != got and wanted != wanted and actual.dtype == expected.dtype:
        text += f": bits {bits(actual)[worst]:#x} and not {bits(expected)[worst]:#x}"
    if actual.dtype.name in dtypes.FLOATS and math.isfinite(error):
        text += f": off by {error:.3g}, or {error / _ulp(wanted, actual.dtype):,.1f} ulps"
    return f"{text} ({limit})"


def _ulp(value: float, dtype: Any) -> float:
    limits = float_limits(dtype)
    exponent = math.frexp(max(abs(value), float(limits.smallest_normal)))[1]
    return math.ldexp(float(limits.eps), exponent - 1)
