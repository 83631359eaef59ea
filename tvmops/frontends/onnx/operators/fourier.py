"""Converters for DFT, STFT and MelWeightMatrix.

A transform is factored into products with small matrices, after Cooley and Tukey. A long prime
length becomes a convolution, after Bluestein. All of it is in float64, so that a quiet frequency
does not drown in the rounding of a loud one. Signals have the shape (rows, parts, length), where
the parts are the real and, if there is one, the imaginary.
"""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from tvm import te

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import greatest, least
from tvmops.core.errors import BadValue
from tvmops.core.limits import require_memory
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.operands import as_type, counting, private_op, require_shape
from tvmops.frontends.onnx.operators.padding import padded
from tvmops.graph.graph import constant
from tvmops.ops.arguments import one_axis, shape_of

_LONGEST_FACTOR = 32
_LONGEST_PRIME = 256
"""Up to this length, one matrix is less work than Bluestein's longer transforms."""


@converts("DFT")
def _dft(site: Site, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Any:
    x = site[0]
    along = one_axis(_integer(site, 2, "axis", -2) if site.opset >= 20 else axis, x.ndim)
    if along == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise BadValue(
            f"axis {along} of {x.spec} is no signal: the last axis must hold its 1 or 2 parts"
        )
    to_real, size = bool(inverse and onesided), x.shape[along]
    length = _integer(site, 1, "dft_length", 2 * (size - 1) if to_real else size)
    others = (*x.shape[:along], *x.shape[along + 1 : -1])
    _require_length(length, math.prod(others))
    signals = ops.moveaxis(as_type(x, "float64"), source=along, destination=-1)
    signals = signals.reshape(math.prod(others), x.shape[-1], size)
    needed = length // 2 + 1 if to_real else length
    signals = padded(signals, [(0, 0), (0, 0), (0, needed - size)])
    if to_real:
        # Each frequency also stands for its mirror image, which doubles its real part.
        alone = np.arange(needed) * 2 % length == 0
        signals = signals * np.where(alone, 1.0, 2.0)
        signals = padded(signals, [(0, 0), (0, 0), (0, length - needed)])
    y = _transform(signals, 1 if inverse else -1)
    y = y[:, :1] if to_real else y[..., : length // 2 + 1] if onesided else y
    y = (y / length if inverse else y).reshape(*others, *y.shape[1:])
    return as_type(ops.moveaxis(y, source=-1, destination=along), x.dtype)


@converts("STFT")
def _stft(site: Site, *, onesided: int = 1) -> Any:
    x, window = site[0][..., None] if site[0].ndim == 2 else site[0], site[2]
    if x.ndim != 3 or x.shape[2] not in (1, 2):
        raise BadValue(
            f"the signal must have a batch axis, samples, and 1 or 2 parts, not {x.spec}"
        )
    batch, size, parts = x.shape
    step = _integer(site, 1, "frame_step", 0)
    length = _integer(site, 3, "frame_length", size if window is None else window.size)
    require_shape("the window", window, (length,))
    if step < 1 or not assume(length, "<=", size):
        raise BadValue(f"frames of {length} with a step of {step} do not suit {size} samples")
    count = (size - length) // step + 1
    _require_length(length, batch * count)
    frames = _frames(x, count=count, length=length, step=min(step, greatest(size))).astype(
        "float64"
    )
    frames = frames if window is None else frames * window.astype("float64")
    y = _transform(frames.reshape(batch * count, parts, length), -1).reshape(
        batch, count, 2, length
    )
    y = y[..., : length // 2 + 1] if onesided else y
    return as_type(y.transpose(0, 1, 3, 2), x.dtype)


def _cut_frames(x: te.Tensor, *, count: int, length: int, step: int) -> te.Tensor:
    batch, _, parts = shape_of(x)
    return te.compute((batch, count, parts, length), lambda b, f, p, t: x(b, f * step + t, p))


_frames = private_op(_cut_frames)


def _integer(site: Site, position: int, what: str, default: int) -> int:
    given = site.integers(position, what)
    if given is not None and len(given) != 1:
        raise BadValue(f"{what} must be one number, not {given}")
    return default if given is None else given[0]


def _require_length(length: int, rows: int) -> None:
    if int(length) < 1:
        raise BadValue(f"the length of a transform must be at least 1, not {length}")
    require_memory(length * (least(rows) + 4) * 32, f"{rows} transforms of length {length:,}")


def _transform(x: Any, sign: int) -> Any:
    """The sums over t of x[t] * exp(sign * 2 pi i * t * k / length)."""
    rows, parts, length = x.shape
    divisors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0]
    if length <= (_LONGEST_FACTOR if divisors else _LONGEST_PRIME):
        real, imaginary = _roots(np.outer(*[np.arange(length)] * 2), length, sign)
        matrix = np.block([[real, imaginary], [-imaginary, real]])[: parts * length]
        return (x.reshape(rows, parts * length) @ matrix).reshape(rows, 2, length)
    if not divisors:
        return _by_convolution(x, sign)
    first = max(n for n in divisors if n <= max(_LONGEST_FACTOR, divisors[0]))
    rest = length // first
    columns = x.reshape(rows, parts, first, rest).transpose(0, 3, 1, 2)
    y = _transform(columns.reshape(rows * rest, parts, first), sign).reshape(rows, rest, 2, first)
    twiddles = _roots(np.outer(np.arange(rest), np.arange(first)), length, sign).swapaxes(0, 1)
    y = _times(y, constant(twiddles)).transpose(0, 3, 2, 1)
    y = _transform(y.reshape(rows * first, 2, rest), sign).reshape(rows, first, 2, rest)
    return y.transpose(0, 2, 3, 1).reshape(rows, 2, length)


def _by_convolution(x: Any, sign: int) -> Any:
    """2 t k is t**2 + k**2 - (k - t)**2."""
    length = x.shape[-1]
    longer = 1 << (2 * length - 2).bit_length()
    squares = np.arange(length) ** 2
    chirp, kernel = constant(_roots(squares, 2 * length, sign)), np.zeros((1, 2, longer))
    kernel[..., :length] = _roots(squares, 2 * length, -sign) / longer
    kernel[..., :-length:-1] = kernel[..., 1:length]
    spread = padded(_times(x, chirp), [(0, 0), (0, 0), (0, longer - length)])
    product = _times(_transform(spread, -1), _transform(constant(kernel), -1))
    return _times(_transform(product, 1)[..., :length], chirp)


def _roots(powers: Any, order: int, sign: int) -> Any:
    """The two parts of those powers of a root of unity. Those that are 0 are exactly so."""
    angles = powers % order * (sign * 2 * np.pi / order)
    parts = np.stack([np.cos(angles), np.sin(angles)])
    return np.where(powers % order * 4 % order == 0, np.round(parts), parts)


def _times(x: Any, factor: Any) -> Any:
    """The complex product. The parts of each are on the last axis but one."""
    if x.shape[-2] == 1:
        return x * factor
    turned = factor[..., 1:, :] * np.array([[-1.0], [1.0]])
    return x * factor[..., :1, :] + ops.flip(x, axis=-2) * turned


@converts("MelWeightMatrix")
def _mel_weight_matrix(site: Site, *, output_datatype: int = TensorProto.FLOAT) -> Any:
    bands, length = _integer(site, 0, "num_mel_bins", 0), _integer(site, 1, "dft_length", 0)
    if bands < 0 or length < 0:
        raise BadValue(f"it cannot make {bands} bands for a transform of length {length}")
    dtype = dtypes.canonical(helper.tensor_dtype_to_np_dtype(output_datatype))
    rate, *limits = (site[n].reshape(()).astype("float64") for n in (2, 3, 4))
    # Mels are a multiple of this logarithm, which cancels on the way back to hertz.
    low, high = (ops.log1p(hertz / 700) for hertz in limits)
    mels = counting(bands + 2, "float64") * ((high - low) / (bands + 2)) + low
    edges = ops.floor(ops.expm1(mels) * 700 * (length + 1) / rate)
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = counting(length // 2 + 1, "float64")[:, None]
    rising = (bins - left) / ops.maximum(centre - left, 1)
    falling = (right - bins) / ops.maximum(right - centre, 1)
    slopes = ops.relu(ops.where(bins < centre, rising, falling))
    return ops.where(bins == centre, 1, slopes).astype(dtype)
