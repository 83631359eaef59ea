"""Whole models with seeded weights, written once for `tvmops.ops` and `torch.nn.functional`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvmops.bundle.runner.values import array_of
from tvmops.core.tolerance import Array

_WIDTH, _HEADS, _VOCABULARY = 384, 12, 30522


class Weights:
    """Draws a model's weights in the order of their use, and hands out the same in later passes."""

    def __init__(self, place: Callable[[Array], Any]) -> None:
        self.entries: list[dict[str, Any]] = []
        self._place, self._held, self._next = place, list[Any](), 0

    def rewound(self) -> "Weights":
        self._next = 0
        return self

    def __call__(self, *shape: int, span: tuple[float, float] = (-0.1, 0.1)) -> Any:
        if self._next == len(self._held):
            entry = {"size": math.prod(shape), "dtype": "float32", "range": span, "special": False}
            self.entries.append(entry | {"seed": 1000 + self._next})
            self._held.append(self._place(array_of(self.entries[-1], Path()).reshape(shape)))
        self._next += 1
        return self._held[self._next - 1]

    def filters(self, *shape: int) -> Any:
        """Of a size that keeps the variance of what they multiply."""
        bound = math.sqrt(3 / math.prod(shape[1:]))
        return self(*shape, span=(-bound, bound))

    def gains(self, size: int) -> Any:
        return self(size, span=(0.8, 1.2))


def resnet50(f: Any, w: Weights, x: Any) -> Any:
    def layer(x: Any, filters: int, size: int, stride: int = 1) -> Any:
        weight = w.filters(filters, x.shape[1], size, size)
        x = f.conv2d(x, weight, stride=stride, padding=size // 2)
        return f.batch_norm(x, w(filters), w.gains(filters), w.gains(filters), w(filters))

    x = f.max_pool2d(f.relu(layer(x, 64, 7, 2)), kernel_size=3, stride=2, padding=1)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for n in range(blocks):
            stride = 2 if width > 64 and not n else 1
            y = layer(f.relu(layer(f.relu(layer(x, width, 1)), width, 3, stride)), 4 * width, 1)
            x = f.relu(y + (x if n else layer(x, 4 * width, 1, stride)))
    x = f.avg_pool2d(x, kernel_size=x.shape[-1]).reshape(x.shape[:2])
    return f.linear(x, w.filters(1000, 2048), w(1000))


def minilm(f: Any, w: Weights, ids: Any) -> Any:
    """all-MiniLM-L6-v2, on sentences without padding."""
    batch, length = ids.shape
    swapaxes = getattr(f, "swapaxes", lambda x, *axes: x.swapaxes(*axes))

    def dense(x: Any, width: int = _WIDTH) -> Any:
        return f.linear(x, w.filters(width, x.shape[-1]), w(width))

    def normalised(x: Any) -> Any:
        affine = {"weight": w.gains(_WIDTH), "bias": w(_WIDTH)}
        return f.layer_norm(x, normalized_shape=(_WIDTH,), eps=1e-12, **affine)

    def heads(x: Any) -> Any:
        return swapaxes(dense(x).reshape((batch, length, _HEADS, _WIDTH // _HEADS)), 1, 2)

    x = normalised(f.embedding(ids, w(_VOCABULARY, _WIDTH)) + w(length, _WIDTH))
    for _ in range(6):
        mixed = f.scaled_dot_product_attention(heads(x), heads(x), heads(x))
        x = normalised(x + dense(swapaxes(mixed, 1, 2).reshape(x.shape)))
        x = normalised(x + dense(f.gelu(dense(x, 4 * _WIDTH))))
    return x


NETWORKS: dict[str, Callable[[Any, Weights, Any], Any]] = {"resnet50": resnet50, "minilm": minilm}
