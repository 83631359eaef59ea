"""Small graphs on ragged shapes that reach every template for a GPU, and small networks."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops import ops
from tvmops.autodiff.vjp import vjp
from tvmops.core import dtypes
from tvmops.core.spec import Shape, Spec
from tvmops.graph.control_flow import cond, scan, while_loop
from tvmops.graph.graph import Graph
from tvmops.graph.op import Op
from tvmops.graph.samples import random_array
from tvmops.graph.tracing import trace
from tvmops.harness.cases import Case, rules_for
from tvmops.harness.oracle.reference import evaluated


def _probe(
    function: Callable[..., Any], *shapes: Shape | Spec, dtype: str = "float32", **attrs: Any
) -> Callable[[], Graph]:
    specs = [shape if isinstance(shape, Spec) else Spec(shape, dtype) for shape in shapes]
    return functools.partial(trace, function, *specs, **attrs)


def _weights(shape: Shape, dtype: str = "float32") -> Any:
    values = np.random.default_rng(shape).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    return values.astype(dtypes.NUMPY[dtype])


def _backward(forward: Callable[[], Graph]) -> Callable[[], Graph]:
    return lambda: vjp(forward())


def _two_layers(x: Any) -> Any:
    """The second convolution reads channels-last data, and packed weights."""
    x = ops.relu(ops.conv2d(x, _weights((16, 3, 3, 3), x.dtype), padding=1))
    return ops.conv2d(x, _weights((24, 16, 3, 3), x.dtype), stride=2, padding=1)


def _smoothed(x: te.Tensor) -> te.Tensor:
    """A reduction whose order matters."""
    decay = te.comm_reducer(lambda a, b: a * 0.5 + b, lambda dtype: tirx.const(0, dtype))
    step = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape[:1], lambda row: decay(x[row, step], axis=step))


def _segment_sums(x: te.Tensor, starts: te.Tensor) -> te.Tensor:
    def element(segment: Any, column: Any) -> Any:
        row = te.reduce_axis((starts[segment], starts[segment + 1]))
        return te.sum(x[row, column], axis=row)

    return te.compute((starts.shape[0] - 1, x.shape[1]), element)


def _normalised(x: te.Tensor) -> te.Tensor:
    step = te.reduce_axis((0, x.shape[1]))
    sums = te.compute(x.shape[:1], lambda i: te.sum(te.exp(x[i, step]), axis=step), name="sums")
    return te.compute(x.shape, lambda i, j: x[i, j] / sums[i], name="shares")


def _bind_rows(sch: Any) -> None:
    """Two kernels, with a reduction across threads, a temporary and vectors."""
    row, step = sch.get_loops("sums")
    sch.bind(row, "blockIdx.x")
    sch.bind(sch.split(step, [None, 64])[1], "threadIdx.x")
    row, column = sch.get_loops("shares")
    threads, lanes = sch.split(column, [None, 4])
    sch.bind(row, "blockIdx.y")
    sch.bind(threads, "threadIdx.y")
    sch.vectorize(lanes)


def _attention(
    dtype: str, queries: int, keys: int, features: int, **attrs: Any
) -> Callable[[], Graph]:
    shapes = (1, 2, queries, features), (1, 1, keys, features), (1, 1, keys, features)
    return _probe(ops.scaled_dot_product_attention, *shapes, dtype=dtype, enable_gqa=True, **attrs)


def _rounded_attention(query: Any, key: Any, value: Any, bias: Any) -> Any:
    """Its keys come transposed, and every step is rounded to the inputs' type."""
    return ops.softmax(query @ key * 0.25 + bias) @ value


_SEGMENTS = _probe(Op(_segment_sums, "segment_sums"), (9, 40), Spec((70,), "int64"))
_SCHEDULED = Op(_normalised, "normalised")
_SCHEDULED.schedules = {"cuda": _bind_rows}

PROBES: dict[str, Callable[[], Graph]] = {
    "elementwise": _probe(lambda x, bias: ops.gelu(x + bias), (67, 72), (72,)),
    "elementwise, ragged": _probe(lambda x, y: x * y, (33, 77), (33, 1), dtype="float16"),
    "transposition": _probe(lambda x, y: ops.swapaxes(x, 1, 2) + y, (3, 70, 45), (70,)),
    "softmax": _probe(ops.softmax, (37, 100)),
    "layer norm": _probe(ops.layer_norm, (5, 1544), (1544,), (1544,), dtype="bfloat16"),
    "layer norm, backward": _backward(_probe(ops.layer_norm, (19, 77), (77,), (77,))),
    "long softmax": _probe(ops.softmax, (2, 20001)),
    "row sum": _probe(ops.sum, (7, 5004), axis=1),
    "column maximum": _probe(ops.max, (1500, 36), axis=0),
    "vector times matrix": _probe(ops.matmul, (1, 500), (500, 68)),
    "matrix times vector": _probe(ops.matmul, (69, 520), (520,), dtype="float16"),
    "product": _probe(lambda a, b, c: ops.relu(a @ b + c), (140, 200), (200, 132), (132,)),
    "product, ragged": _probe(lambda a, b: a.T @ b.T, (131, 47), (69, 131)),
    "product, batched": _probe(ops.matmul, (3, 20, 36), (36, 22), dtype="float64"),
    "product of integers": _probe(ops.matmul, (35, 17), (17, 20), dtype="int32"),
    "tensor cores": _probe(ops.matmul, (140, 200), (200, 136), dtype="float16"),
    "tensor cores, turned": _probe(lambda a, b: a.T @ b.T, (136, 40), (52, 136), dtype="bfloat16"),
    "tensor cores, ragged": _probe(ops.matmul, (2, 33, 45), (2, 45, 19), dtype="float16"),
    "convolutions": _probe(_two_layers, (2, 3, 11, 13)),
    "convolutions on tensor cores": _probe(_two_layers, (2, 3, 11, 13), dtype="float16"),
    "convolution, backward": _backward(
        _probe(ops.conv2d, (2, 12, 9, 10), (16, 6, 3, 3), stride=2, padding=1, groups=2)
    ),
    "attention": _attention("float32", 150, 140, 20, is_causal=True),
    "attention, backward": _backward(_attention("float32", 70, 66, 12, is_causal=True)),
    "attention in float16": _attention("float16", 200, 210, 40, is_causal=True),
    "attention in float16, backward": _backward(_attention("float16", 70, 130, 16)),
    "attention in bfloat16, ragged": _attention("bfloat16", 37, 70, 18),
    "attention, rounded": _probe(
        _rounded_attention, (3, 50, 72), (3, 72, 136), (3, 136, 24), (136,), dtype="bfloat16"
    ),
    "depthwise": _probe(ops.conv2d, (2, 6, 12, 16), (6, 1, 3, 3), padding=1, groups=6),
    "max pool": _probe(ops.max_pool2d, (2, 5, 17, 16), kernel_size=3, stride=2, padding=1),
    "scatter of rows": _probe(ops.index_add, (50, 40), Spec((90,), "int64"), (90, 40), axis=0),
    "scatter of elements": _probe(
        ops.scatter_add, (9, 20), Spec((70, 20), "int64"), (70, 20), axis=0
    ),
    "ordered scatter": _probe(ops.scatter, (9, 20), Spec((90, 20), "int64"), (90, 20), axis=0),
    "ordered reduction": _probe(Op(_smoothed, "smoothed"), (70, 90)),
    "segments": _SEGMENTS,
    "segments, backward": _backward(_SEGMENTS),
    "a schedule of TVM's": _probe(_SCHEDULED, (5, 200)),
    "sort": _probe(ops.argsort, (2, 2300), dtype="float16"),
    "sort of columns": _probe(ops.sort, (300, 3), axis=0, dtype="float64"),
    "top ten": _probe(ops.topk, (2, 3000), k=10),
    "scan": _probe(ops.cumsum, (3, 700), axis=1),
    "scan, backward": _backward(_probe(ops.cumsum, (50, 37), axis=0)),
}


def _cnn(x: Any, first: Any, second: Any, dense: Any) -> Any:
    x = ops.max_pool2d(ops.relu(ops.conv2d(x, first, padding=1)), kernel_size=2)
    x = ops.relu(ops.conv2d(x, second, padding=1) + x)
    return ops.log_softmax(ops.linear(ops.mean(x, axis=(2, 3)), dense))


def _transformer(x: Any, attend: Any, up: Any, down: Any, gain: Any) -> Any:
    batch, length, width = x.shape
    mixed = ops.reshape(ops.layer_norm(x, gain) @ attend, (batch, length, 3, 2, width // 2))
    query, key, value = (ops.swapaxes(mixed[:, :, n], 1, 2) for n in range(3))
    heads = ops.scaled_dot_product_attention(query, key, value, is_causal=True)
    x = x + ops.reshape(ops.swapaxes(heads, 1, 2), x.shape)
    return x + ops.gelu(ops.layer_norm(x, gain) @ up) @ down


def _sharp_attention(query: Any, key: Any, value: Any) -> Any:
    """Its gradient is right only if `mma` and `wgmma` give a score the very same bits."""
    return ops.scaled_dot_product_attention(query, key, value, scale=2.0**16)


def _recurrence(x: Any, weights: Any) -> Any:
    """A scan, then a loop with a branch in it. The rows of `x` are not whole vectors."""

    def step(state: Any, row: Any) -> Any:
        state = ops.tanh(state @ weights + row)
        return state, state

    def grow(count: Any, value: Any) -> Any:
        return count + 1, cond(count < 2, lambda v: v * 1.5, ops.sin, value)

    states = scan(step, x[0], x)[1]
    return while_loop(lambda count, _: count < 4, grow, (np.int32(0), states), max_steps=6)[1]


def networks() -> dict[str, Callable[[], Graph]]:
    forward = {
        "a CNN": _probe(_cnn, (2, 3, 12, 12), (8, 3, 3, 3), (8, 8, 3, 3), (10, 8)),
        "a transformer": _probe(_transformer, (2, 9, 16), (16, 48), (16, 24), (24, 16), (16,)),
        "sharp attention": _probe(
            _sharp_attention, *[(2, 70, 64)] * 2, (2, 70, 20), dtype="float16"
        ),
        "loops and branches": _probe(_recurrence, (5, 3, 6), (6, 6)),
    }
    return forward | {f"{name}, backward": _backward(make) for name, make in forward.items()}


def random_case(graph: Graph) -> Case:
    """Integers are 0 to 8, which every probe takes for positions."""
    rng = np.random.default_rng(0)
    inputs = [
        random_array(spec, rng)
        if spec.dtype in dtypes.FLOATS
        else rng.integers(9, size=spec.shape).astype(spec.dtype)
        for spec in graph.inputs.values()
    ]
    return Case("random values", inputs, evaluated(graph, inputs), rules_for(graph, inputs))
