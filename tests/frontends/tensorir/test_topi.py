"""The installed TOPI's operators through `@tvmops.op`, against stock TVM's build of the same TE."""

import pytest

pytest.importorskip("torch")

import inspect
import re

import numpy as np
import torch
import tvm
from levels import FULL
from topi_cases import CASES, NCHW, ROIS, f, function_of, ints
from tvm import te, topi

import tvmops
from tvmops.graph.trees import leaves, map_arrays
from tvmops.ir.tvm_functions import in_sequence

CALLS_THE_RUNTIME = (
    "sort",
    "argsort",
    "topk",
    "vision.non_max_suppression",
    "vision.all_class_non_max_suppression",
)
READS_OUT_OF_RANGE = ("slice_scatter", "nn.pool_grad")
"""With steps, and for a maximum. Stock TVM reads there too, and drops what it finds."""
BROKEN_IN_TOPI = (
    "sparse_reshape",
    "nn.conv2d_winograd_weight_transform",
    "nn.conv3d_winograd_weight_transform",
    "nn.conv2d_winograd_nhwc_without_weight_transform",
    "nn.depthwise_conv2d_NCHWc",
    "nn.dense_pack",
)
ENDS_THE_PROCESS = topi.nn.batch_to_space_nd
"""While it makes its TE, with or without tvmops."""
NO_OPERATORS = re.compile(
    r"get_|make_idx|within_index|binary_search|ceil_log2|simplify|equal_const|_layout$|_preprocess|declaration_|_common|_matrices|can_convert|collect_|run_all"
)


def as_function(name, arguments):
    """Of its tensors alone, and those."""
    arrays = [leaf for leaf in leaves(arguments) if isinstance(leaf, np.ndarray)]

    def call(*tensors):
        each = iter(tensors)
        with tvm.target.Target("llvm"):
            result = function_of(name)(*map_arrays(arguments, lambda _: next(each)))
        return [result] if isinstance(result, te.Tensor) else result

    return call, arrays


def by_stock_tvm(call, arrays):
    inputs = [te.placeholder(array.shape, array.dtype.name) for array in arrays]
    outputs = [
        t if isinstance(t.op, te.ComputeOp | te.ExternOp) else topi.identity(t)
        for t in call(*inputs)
    ]
    main = tvm.compile(
        in_sequence(te.create_prim_func([*inputs, *outputs]), list(tvm.tirx.ForKind)), "llvm"
    ).jit()["main"]
    shapes = [[int(tvm.sym.Analyzer().simplify(n)) for n in t.shape] for t in outputs]
    results = [
        tvm.runtime.tensor(np.zeros(shape, str(t.dtype))) for shape, t in zip(shapes, outputs)
    ]
    main(*map(tvm.runtime.tensor, arrays), *results)
    return [result.numpy() for result in results]


def level(n):
    return () if n % 16 == 0 else FULL


@pytest.mark.parametrize(
    "case", [pytest.param(c, id=c[0], marks=level(n)) for n, c in enumerate(CASES)]
)
def test_it_gives_what_stock_tvm_does(case):
    name, *arguments = case
    call, arrays = as_function(name, arguments)
    if name in BROKEN_IN_TOPI:
        with pytest.raises((AssertionError, NameError, RuntimeError, ValueError)):
            call(*(te.placeholder(array.shape, array.dtype.name) for array in arrays))
        return
    try:
        results = tvmops.op(call)(*arrays)
    except tvmops.Error as error:
        allowed = READS_OUT_OF_RANGE if isinstance(error, IndexError) else CALLS_THE_RUNTIME
        assert name in allowed and re.search("out of range|TVM's runtime", str(error))
        return
    for actual, theirs in zip(results, by_stock_tvm(call, arrays), strict=True):
        assert (actual.shape, actual.dtype) == (theirs.shape, theirs.dtype)
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, theirs, 1e-5, 2e-5 * np.nanmax(np.abs(theirs)))
        else:
            assert np.array_equal(actual, theirs)


def test_every_operator_has_a_case():
    covered = {function_of(case[0]) for case in CASES} | {topi.nn.lstm, ENDS_THE_PROCESS}
    found = {
        name
        for module in (topi, topi.nn, topi.image, topi.vision)
        for name, function in vars(module).items()
        if inspect.isfunction(function) and function.__module__.startswith("tvm.topi")
        if function not in covered and not NO_OPERATORS.search(name)
    }
    assert not found


@pytest.mark.full
def test_the_lstm_which_stock_tvm_cannot_build_is_pytorchs():
    arrays = f(5, 2, 3), f(16, 3), f(16, 4), f(16), f(16)
    x, *weights = leaves_ = [torch.tensor(a, requires_grad=True) for a in arrays]
    start = [torch.zeros(1, 2, 4)] * 2
    y = torch.lstm(x, start, weights, True, 1, 0.0, False, False, False)[0]
    graph = tvmops.trace(tvmops.op(lambda *tensors: topi.nn.lstm(*tensors)[0]), *arrays)
    np.testing.assert_allclose(tvmops.compile(graph)(*arrays), y.detach(), atol=1e-5)
    found = tvmops.compile(tvmops.vjp(graph))(*arrays, y.detach().numpy())
    for actual, exact in zip(found, torch.autograd.grad(y, leaves_, y), strict=True):
        np.testing.assert_allclose(actual, exact, atol=1e-4)


def test_the_signed_bitserial_convolution_which_stock_tvm_gets_wrong_is_pytorchs():
    x, w = ints(0, 4, 1, 32, 4, 4, dtype="uint32"), ints(0, 2, 2, 32, 3, 3, dtype="uint32")
    y = tvmops.op(lambda x, w: topi.nn.bitserial_conv2d_nchw(x, w, 1, 1, 2, 1))(x, w)
    assert np.array_equal(
        y, torch.conv2d(torch.tensor(x * 1.0), torch.tensor(w * 2.0 - 1), padding=1)
    )


@pytest.mark.full
def test_the_gradient_of_roi_align_is_its_transpose():
    op = tvmops.op(lambda x, rois: topi.vision.roi_align(x, rois, 2, 1.0))
    y = op(NCHW, ROIS)
    back = tvmops.compile(tvmops.vjp(tvmops.trace(op, NCHW, ROIS), "x"))(NCHW, ROIS, y)
    np.testing.assert_allclose((back * NCHW).sum(), (y * y).sum(), rtol=1e-4)
