"""The gradients of built-in operators at zeros, ties, bounds and infinities, against PyTorch."""

import contextlib

import numpy as np
import pytest
from tvm import te, tirx

import tvmops
from tvmops import ops
from tvmops.graph.registry import built_in
from tvmops.ops.reductions import greatest

torch = pytest.importorskip("torch")
from singular_points import FILLS, FINITE, assert_gradients_match_pytorch  # noqa: E402
from torch_twins import WITHOUT_TWIN, twins  # noqa: E402

F = torch.nn.functional
ONLY = {
    "topk": [],  # PyTorch leaves open which of equal elements it takes
    "mergemax": [],  # its twin halves the gradient at each tie, from left to right
    "clip": ["zeros", "constant"],  # below two equal limits, PyTorch gives neither any gradient
    "local_response_norm": FINITE,
}


def float_calls(op, samples):
    for sample in samples if "float64" in op.dtypes else ():
        arrays = sample.arrays("float64", np.random.default_rng(0))
        graph = tvmops.trace(op, *arrays, **sample.attrs)
        wrt = [n for n, s in graph.inputs.items() if s.dtype == "float64" and "running" not in n]
        if wrt and any(spec.dtype == "float64" for spec in graph.outputs.values()):
            yield graph, arrays, sample.attrs, wrt


CALLS = [
    pytest.param(name, part, id=f"{name}-{label}", marks=marks)
    for name, op in sorted(built_in().items())
    for label, part, marks in (
        ("first", slice(1), ()),
        ("others", slice(1, None), pytest.mark.full),
    )
    if name not in WITHOUT_TWIN and ONLY.get(name, FILLS) and any(float_calls(op, op.samples[part]))
]


@pytest.mark.parametrize(("name", "samples"), CALLS)
def test_gradients_at_singular_points_are_pytorchs(name, samples):
    op = built_in()[name]
    for graph, arrays, attrs, wrt in float_calls(op, op.samples[samples]):

        def twin(*tensors, arrays=arrays, attrs=attrs):
            each = iter(tensors)
            return twins()[name](*(a if a is None else next(each) for a in arrays), **attrs)

        given = [array for array in arrays if array is not None]
        with contextlib.suppress(NotImplementedError):
            assert_gradients_match_pytorch(graph, twin, given, wrt, ONLY.get(name, FILLS))


def test_padding_never_takes_the_gradient_of_a_pool():
    grad = tvmops.value_and_grad(
        lambda x: ops.max_pool1d(x, kernel_size=3, stride=2, padding=1).sum(), 0
    )
    assert grad(np.float32([[-np.inf, -np.inf, 1, 2]]))[1].tolist() == [[1, 0, 0, 1]]


def pool_of_padded(x):
    lowest, tap = tirx.const(-np.inf, "float64"), te.reduce_axis((0, 3))
    padded = te.compute(
        (3, 11), lambda c, i: te.if_then_else(te.all(i > 0, i < 10), x[c, i - 1], lowest)
    )
    return te.compute((3, 5), lambda c, i: greatest(padded[c, 2 * i + tap], axis=tap))


def adaptive_pool(x):
    lowest, tap = tirx.const(-np.inf, "float64"), te.reduce_axis((0, 3))

    def element(c, i):
        place = i * 9 // 5 + tap
        inside = te.all(place < (9 * i + 13) // 5, place < 9)
        return greatest(te.if_then_else(inside, x[c, place], lowest), axis=tap)

    return te.compute((3, 5), element)


@pytest.mark.parametrize(
    ("pool", "twin"),
    [
        (tvmops.Op(pool_of_padded, "pool_of_padded"), lambda x: F.max_pool1d(x, 3, 2, 1)),
        (tvmops.Op(adaptive_pool, "adaptive_pool"), lambda x: F.adaptive_max_pool1d(x, 5)),
        (lambda x: ops.max_pool1d(x, kernel_size=9), lambda x: F.max_pool1d(x, 9)),
        (lambda x: ops.max_pool1d(x, kernel_size=2, stride=7), lambda x: F.max_pool1d(x, 2, 7)),
    ],
    ids=["padded apart", "adaptive", "one window", "far apart"],
)
def test_the_first_of_a_windows_equals_takes_the_gradient(pool, twin):
    x = np.zeros((3, 9))
    assert_gradients_match_pytorch(tvmops.trace(pool, x), twin, [x], ["x"])
