"""Recognises weights that are stored in few bits, however their unpacking is spelled.

    (float(w[n, k // 2] >> k % 2 * 4 & 15) - 8) * s[n, k // 32]

has a *code* of 4 bits, `w[n, k // 2] >> k % 2 * 4 & 15`, and one *parameter*, `s[n, k // 32]`,
which holds for a *block* of 32 terms. A float16 or a bfloat16 is a code of 16 bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.core.dims.size import is_open
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder, topological
from tvmops.ir.products import is_invariant
from tvmops.ir.ranges import range_of
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import const

_WIDTHS = (2, 4, 8)


@dataclass(frozen=True)
class NarrowWeights:
    """`value` is worked out from `code` and the `parameters`. `code - least` fits in `bits`."""

    value: Expr
    code: Expr
    bits: int
    least: int
    parameters: tuple[Expr, ...]
    block: int
    """0 if no parameter varies along the reduction."""


def as_narrow(value: Expr, column: Expr, depth: Expr) -> NarrowWeights | None:
    found = code_of(value)
    if found is None or not is_invariant(value) or not {column, depth} <= found[0].axes:
        return None
    code, bits, least = found
    coded = _holding(value, code)
    others = dict.fromkeys(a for p in coded if p is not code for a in p.args if a not in coded)
    parameters = [_before_widening(other) for other in others if column in other.axes]
    if any(parameter.dtype == INDEX for parameter in parameters):
        return None
    return NarrowWeights(value, code, bits, least, (*parameters,), block_of([*others], depth))


def code_of(value: Expr) -> tuple[Expr, int, int] | None:
    """The narrowest part through which float32 weights read their main buffer, its bits, and the
    least of its values."""
    loads = find(value, "load")
    if value.dtype != "float32" or not loads or value.dims:
        return None
    main: Tensor = max(
        loads, key=lambda load: (load.value.size, load.dtype in dtypes.INTEGERS)
    ).value
    best = None
    for part in postorder([value]):
        if {load.value for load in find(part, "load")} != {main}:
            continue
        if part.dtype in dtypes.INTEGERS:
            span = range_of(part)
            bits, least = next((n for n in _WIDTHS if n >= span.bits), 0), span.lo
        else:
            bits, least = 16 * (part.dtype in dtypes.HALVES), 0
        rest = topological([value], lambda e, part=part: () if e is part else e.args)  # type: ignore[misc]
        alone = not any(e.op == "load" and e.value is main and e is not part for e in rest)
        if bits and alone and (best is None or bits <= best[1]):
            best = part, bits, least
    return best


def block_of(parts: Sequence[Expr], depth: Expr) -> int:
    """For how many terms in a row none of them changes; 0 if they never do."""
    varying = [part for part in parts if depth in part.axes]
    sizes = {q.value for part in varying for q in find(part, "quotient") if depth in q.axes}
    for size in sorted((size for size in sizes if not is_open(size)), reverse=True):
        within = ix.axis("within", size)
        split = {depth: ix.axis("block", -(-depth.extent // size)) * size + within}
        if all(within not in substitute(part, split).axes for part in varying):
            return int(size)
    return int(bool(varying))


@dataclass(frozen=True)
class Scaled:
    """(integer + offset) times the `scales`. `offset` is a float32 that holds an integer."""

    integer: Expr
    offset: Expr
    scales: tuple[Expr, ...]


def scaled_codes(weights: NarrowWeights) -> Scaled | None:
    """Its integer is the code less its least value."""
    code, coded = weights.code, _holding(weights.value, weights.code)
    factors = _factors(weights.value)
    own = [factor for factor in factors if factor in coded]
    if weights.bits > max(_WIDTHS) or len(own) != 1:
        return None
    part = own[0]
    while part is not code:
        if part.dtype != "float32" and (part.dtype not in dtypes.INTEGERS or not _is_small(part)):
            return None
        if part.op in ("add", "sub") and part.args[1] not in coded:
            if not _is_small(part.args[1]):
                return None
        elif part.op != "cast":
            return None
        part = part.args[0]
    offset = substitute(own[0], {code: const(weights.least, code.dtype)})
    return Scaled(code, offset, tuple(factor for factor in factors if factor not in coded))


def scaled_bytes(data: Expr, depth: Expr) -> Scaled | None:
    """Activations that are signed bytes, with scales for whole blocks."""
    factors = _factors(data)
    own = [factor for factor in factors if block_of([factor], depth) == 1]
    if len(own) != 1 or own[0].op != "cast" or own[0].args[0].dtype not in dtypes.INTEGERS:
        return None
    integer = _before_widening(own[0])
    if not range_of(own[0].args[0]).fits("int8"):
        return None
    return Scaled(integer, const(0, "float32"), tuple(f for f in factors if f is not own[0]))


def _factors(expr: Expr) -> list[Expr]:
    return [f for arg in expr.args for f in _factors(arg)] if expr.op == "mul" else [expr]


def _is_small(expr: Expr) -> bool:
    """Whether it is an integer of about a byte's size, in any type, and has not wrapped."""
    if expr.op == "const":
        return bool(abs(expr.value) <= 256 and expr.value == int(expr.value))
    if expr.dtype in dtypes.FLOATS:
        return expr.op == "cast" and _is_small(expr.args[0])
    if expr.dtype not in dtypes.INTEGERS:
        return False
    span = range_of(expr)
    return (span.exact or expr.op == "load") and max(-span.lo, span.hi) <= 512


def _holding(value: Expr, code: Expr) -> dict[Expr, None]:
    """The parts of `value` that are worked out from `code`, in order."""
    found = {code: None}
    for part in postorder([value]):
        if any(arg in found for arg in part.args):
            found[part] = None
    return found


def _before_widening(expr: Expr) -> Expr:
    while expr.op == "cast" and (source := expr.args[0]).dtype not in (INDEX, "bool"):
        both = {source.dtype, expr.dtype}
        wraps = both <= {*dtypes.INTEGERS} and not range_of(expr).exact
        if wraps or dtypes.itemsize(source.dtype) > dtypes.itemsize(expr.dtype):
            break
        expr = source
    return expr
