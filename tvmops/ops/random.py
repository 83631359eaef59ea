"""Random numbers. Element n is a function of the seed and n alone, with the same bits everywhere.

Element n takes the Philox block whose counter is n and whose key is the seed. So calls with one
seed are correlated, even calls of different operators: give each its own.

A back end may fuse a product into a sum, and C libraries round differently. So the floats here come
from sums, quotients and roots, and from products only where they are exact or feed no sum.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dtypes import FLOATS, INTEGERS
from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Shape, Spec, as_shape
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import Sizes, common_float, dtype_of, require_dtype, shape_of, shown
from tvmops.ops.broadcasting import as_dtype, elementwise, like, widened

_SEEDS = ("int64", "int32", "uint8", "uint64")


def philox_word(counter: list[Any], key: list[Any], which: int) -> Any:
    """One of the four uint32 results for four counter words and two key words."""
    return tirx.call_pure_extern("uint32", "philox", *counter, *key, which)


def halves(integer: Any) -> list[Any]:
    """Its low and its high word."""
    whole = integer.astype("uint64")
    return [whole.astype("uint32"), (whole >> like(whole, 32)).astype("uint32")]


def _generate(seed: te.Tensor, shape: Shape, element: Callable[[list[Any]], Any]) -> te.Tensor:
    """`element` of the four random words of each position."""
    require_dtype("the seed", seed, INTEGERS, "an integer")
    if seed.ndim:
        raise BadValue(f"the seed must be a scalar, but has shape {shown(seed)}")

    def at(*indices: Any) -> Any:
        position = tirx.const(0, "int64")
        for index, extent in zip(indices, shape):
            position = position * extent + index
        key, zero = halves(seed()), tirx.const(0, "uint32")
        high = position // like(position, 1 << 32)
        counter = [position.astype("uint32"), high.astype("uint32"), zero, zero]
        return element([philox_word(counter, key, n) for n in range(4)])

    return te.compute(shape, at)


def _top_bits(words: list[Any], count: int) -> Any:
    """The first `count` bits of one word or two, as a signed integer that is not negative."""
    bits, width = words[0], 32
    if count >= 32:
        high, low = (word.astype("uint64") for word in words[:2])
        bits, width = high << like(high, 32) | low, 64
    return (bits >> like(bits, width - count)).astype(f"int{width}")


def _float_dtype(dtype: str) -> str:
    if dtypes.canonical(dtype) not in FLOATS:
        raise BadType(f"dtype must be one of {', '.join(FLOATS)}, not {dtype}")
    return dtypes.canonical(dtype)


def _rounded(number: float, dtype: str) -> float:
    with np.errstate(over="ignore"):
        return float(dtypes.NUMPY[dtype].type(number))


def _stretched(value: Any, scale: float, offset: float) -> Any:
    """value * scale + offset, as a quotient, which cannot be fused into the sum."""
    inverse = _rounded(1 / scale, dtype_of(value)) if scale else math.inf
    return tirx.Div(value, like(value, inverse)) + like(value, offset)


def _interval(low: float, high: float, dtype: str) -> tuple[float, float, float]:
    """The limits as `dtype` holds them, and the greatest value to return."""
    start, stop = _rounded(low, dtype), _rounded(high, dtype)
    if not (low <= high and math.isfinite(_rounded(stop - start, dtypes.arithmetic(dtype)))):
        raise BadValue(
            f"low={low} and high={high} must be in order, and span a finite {dtype} range"
        )
    ends = np.array([stop, start], dtypes.NUMPY[dtype])
    return start, stop, float(np.nextafter(ends[0], ends[1]))


def numpy_philox(seed: Any, shape: Sizes) -> list[Any]:
    """The four words of each element, held in uint64."""
    sizes, mask = as_shape(shape), 0xFFFFFFFF
    position = np.arange(math.prod(sizes), dtype="uint64").reshape(sizes)
    a, b, c, d = position & mask, position >> 32, position * 0, position * 0
    first, second = int(seed) & mask, int(seed) >> 32 & mask
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ first, q & mask, p >> 32 ^ d ^ second, p & mask
        first, second = first + 0x9E3779B9 & mask, second + 0xBB67AE85 & mask
    return [a, b, c, d]


def _uniform(
    seed: Any, shape: Sizes, low: float = 0, high: float = 1, dtype: str = "float32"
) -> Any:
    a, b, _, _ = numpy_philox(seed, shape)
    unit = ((a << 32 | b) >> 11) / 2**53 if dtype == "float64" else (a >> 8) / 2**24
    low, high, top = _interval(low, high, dtype)
    return np.minimum(low + unit * (high - low), top)


@op(
    reference=_uniform,
    samples=[
        Sample((), shape=(3, 37)),
        Sample((), shape=(19,), low=-2.0, high=5.0, dtype="float64"),
        Sample((), shape=(21,), low=1.0, high=3.0, dtype="bfloat16"),
        Sample((), shape=()),
    ],
    dtypes=_SEEDS,
    indices=["seed"],
)
def random_uniform(
    seed: te.Tensor, *, shape: Sizes, low: float = 0.0, high: float = 1.0, dtype: str = "float32"
) -> te.Tensor:
    """Numbers spread evenly from `low` up to, but never reaching, `high`.

    `seed` is an integer scalar. It is an input, so a new seed compiles nothing.
    """
    dtype = _float_dtype(dtype)
    wide = dtypes.arithmetic(dtype)
    low, high, top = _interval(low, high, dtype)
    digits = np.finfo(wide).nmant + 1

    def element(words: list[Any]) -> Any:
        unit = _top_bits(words, digits).astype(wide) * tirx.const(2.0**-digits, wide)
        return tirx.Min(_stretched(unit, high - low, low), like(unit, top)).astype(dtype)

    return _generate(seed, as_shape(shape), element)


def _continued_fraction(square: Any, weight: Callable[[int], int], depth: int) -> Any:
    """1 - w(1) s / (3 - w(2) s / (5 - ...)): x / tan(x) for w(n) = 1, x / atanh(x) for n**2."""
    total = like(square, 2 * depth + 1)
    for n in range(depth, 0, -1):
        total = like(square, 2 * n - 1) - square * like(square, weight(n)) / total
    return total


def _standard_normal(words: list[Any], dtype: str) -> Any:
    """Box and Muller's sqrt(-2 log(u)) sin(angle), with the angle from -pi/2 to pi/2."""
    width, digits = 8 * dtypes.itemsize(dtype), np.finfo(dtype).nmant
    whole, depth = f"int{width}", width // 8
    first, second = (_top_bits(pair, width - 1) for pair in (words[:2], words[2:]))
    one = like(first, 1)

    # u * 2**(width - 1) is mantissa * 2**exponent, with the mantissa within a factor sqrt(2) of 1.
    bits = tirx.reinterpret(whole, (first | one).astype(dtype))
    least = int(np.array(math.sqrt(0.5), dtype).view(whole))
    exponent = (bits - like(bits, least)) >> like(bits, digits)
    mantissa = tirx.reinterpret(dtype, bits - (exponent << like(bits, digits)))
    s = (mantissa - like(mantissa, 1)) / (mantissa + like(mantissa, 1))
    log2 = s / (_continued_fraction(s * s, lambda n: n * n, depth) * like(s, math.log(2) / 2))
    halvings = (like(bits, width - 1) - exponent).astype(dtype) - log2
    diameter = te.sqrt(halvings * like(s, 8 * math.log(2)))

    steps = (second | one) - like(second, 1 << (width - 2))  # odd, so never 0
    half_angle = steps.astype(dtype) * like(s, math.pi / 2**width)
    ratio = _continued_fraction(half_angle * half_angle, lambda n: 1, depth)
    return diameter / (half_angle / ratio + ratio / half_angle)  # sin(2x) = 2 / (tan(x) + cot(x))


def _normal(
    seed: Any, shape: Sizes, mean: float = 0, std: float = 1, dtype: str = "float32"
) -> Any:
    a, b, c, d = numpy_philox(seed, shape)
    if dtype == "float64":
        u, v = (((high << 32 | low) >> 1 | 1) / 2.0**63 for high, low in ((a, b), (c, d)))
    else:
        u, v = (a >> 1 | 1).astype("float32").astype("float64") / 2**31, (c >> 1 | 1) / 2**31
    return mean + std * np.sqrt(-2 * np.log(u)) * np.sin(np.pi * (v - 0.5))


@op(
    reference=_normal,
    samples=[
        Sample((), shape=(3, 37)),
        Sample((), shape=(19,), mean=-2.0, std=0.3, dtype="float64"),
        Sample((), shape=(21,), mean=1.0, dtype="float16"),
    ],
    dtypes=_SEEDS,
    indices=["seed"],
)
def random_normal(
    seed: te.Tensor, *, shape: Sizes, mean: float = 0.0, std: float = 1.0, dtype: str = "float32"
) -> te.Tensor:
    """Normally distributed numbers. The tails reach 6.5 deviations, or 9.3 in float64.

    `seed` is an integer scalar. It is an input, so a new seed compiles nothing.
    """
    dtype = _float_dtype(dtype)
    if std < 0 or not all(math.isfinite(_rounded(number, dtype)) for number in (mean, std)):
        raise BadValue(f"mean={mean} and std={std} must be finite in {dtype}, and std at least 0")

    def element(words: list[Any]) -> Any:
        standard = _standard_normal(words, dtypes.arithmetic(dtype))
        return _stretched(standard, std, mean).astype(dtype)

    return _generate(seed, as_shape(shape), element)


def _dropout(x: Any, seed: Any = None, p: float = 0.5, training: bool = True) -> Any:
    if not training or p in (0, 1):
        return x * 0 if training and p else x
    return x * (numpy_philox(seed, x.shape)[0] / 2**32 >= p) / (1 - p)


@op(
    reference=_dropout,
    samples=[
        Sample((3, 37), Spec((), "int64")),
        Sample((2, 3, 19), Spec((), "int32"), p=0.1),
        Sample((5,), Spec((), "int64"), p=1.0),
        Sample((5,), training=False),
    ],
    dtypes=FLOATS,
    indices=["seed"],
)
def dropout(
    x: te.Tensor, seed: te.Tensor | None = None, *, p: float = 0.5, training: bool = True
) -> te.Tensor:
    """In training, each element times 0 with probability p, and otherwise times 1 / (1 - p).

    `seed` is an integer scalar. It is an input, so a new seed compiles nothing.
    """
    dtype = common_float(x)
    if not 0 <= p <= 1:
        raise BadValue(f"p must be from 0 to 1, not {p}")
    if not training or p == 0:
        return x
    if seed is None:
        raise BadValue("training needs a seed: call dropout(x, seed), or pass training=False")
    wide = dtypes.arithmetic(dtype)
    last_dropped = tirx.const(math.ceil(p * 2**32) - 1, "uint32")
    gain = tirx.const(1 / (1 - p) if p < 1 else 0, wide)
    factors = _generate(
        seed, shape_of(x), lambda words: tirx.Select(words[0] > last_dropped, gain, like(gain, 0))
    )
    return as_dtype(elementwise(tirx.Mul, widened(x), factors), dtype)
