"""Calls on arrays that are on the GPU already, with a stand-in for CuPy in simulated memory."""

import ctypes
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops
from tvmops.core.cuda_driver import DeviceMemory
from tvmops.runtime.cuda.function import simulated_driver

SQUARE = Spec((8, 8))


class DeviceArray(np.ndarray):
    device = SimpleNamespace(id=0)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def __dlpack_device__(self):
        return 2, 0


@pytest.fixture
def cupy(monkeypatch):
    """A kernel that is given any other memory than this faults."""
    blocks = []

    def empty(shape, dtype):
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        blocks.append(DeviceMemory(simulated_driver(), nbytes))
        return DeviceArray(shape, dtype, (ctypes.c_char * nbytes).from_address(blocks[-1].address))

    def asarray(array):
        copy = empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=0))
    module = SimpleNamespace(
        ndarray=DeviceArray, empty=empty, asarray=asarray, cuda=cuda, blocks=blocks
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


def compiled(function, *specs, **attrs):
    program = tvmops.compile(tvmops.trace(function, *specs, **attrs), "cuda-sim")
    program.target = "cuda:sm_90"
    return program


@pytest.fixture
def pair(rng):
    return rng.integers(-9, 9, (2, 8, 8)).astype("float32")


def test_plain_arrays_are_used_where_they_lie(cupy, pair):
    program, (a, b) = compiled(ops.matmul, SQUARE, SQUARE), map(cupy.asarray, pair)
    out = cupy.empty((8, 8), "float32")
    assert program(a, b, out=out) is out and len(cupy.blocks) == 3
    for result in (out, program(a, b), program(a, pair[1])):
        assert type(result) is DeviceArray and np.array_equal(result, pair[0] @ pair[1])


def test_strided_misaligned_and_overlapping_arrays_go_through_a_copy(cupy, pair):
    program, (a, b) = compiled(ops.matmul, SQUARE, SQUARE), map(cupy.asarray, pair)
    shifted = cupy.asarray(np.append(np.float32(0), pair[1]))[1:].reshape(8, 8)
    assert np.array_equal(program(a.T, shifted), pair[0].T @ pair[1])
    for out in (shifted, cupy.empty((8, 8), "float32").T, a):
        program(a, b, out=out)
        assert np.array_equal(out, pair[0] @ pair[1])


def test_requests_and_numbers(cupy, pair):
    program = compiled(lambda x, scale: (x * scale, -x, x + 1), SQUARE, Spec(()))
    x, total = map(cupy.asarray, pair)
    results = program(x, 2.0, out=[total, None, None], req=("add", "null", "write"))
    assert results[0] is total and np.array_equal(total, pair[1] + 2 * pair[0])
    assert results[1] is None and np.array_equal(results[2], pair[0] + 1)


def test_state_is_updated_in_place(cupy, pair):
    x, mean, variance = map(cupy.asarray, (pair[0], np.zeros(8, "f"), np.ones(8, "f")))
    compiled(ops.batch_norm, x, mean, variance, training=True, momentum=0.5)(x, mean, variance)
    np.testing.assert_allclose(mean, pair[0].mean(0) / 2, atol=1e-6)


def test_bad_arrays_are_named(cupy, pair):
    program, x = compiled(lambda x: (-x, x + 1), SQUARE), cupy.asarray(pair[0])
    spare = cupy.empty((8, 8), "float32")
    flat = np.lib.stride_tricks.as_strided(spare, strides=(0, 4), subok=True)
    for kind, message, arrays, out in [
        (TypeError, "must be float32, not float64", cupy.asarray(np.ones((8, 8))), None),
        (ValueError, "must have shape 8x8, not 3x8", x[:3], None),
        (TypeError, "must be a CuPy array on the GPU", x, [pair[1], None]),
        (ValueError, "to be written overlap", x, [spare, spare]),
        (ValueError, "broadcast view", x, [flat, None]),
    ]:
        with pytest.raises(kind, match=message):
            program(arrays, out=out)
    x.device = SimpleNamespace(id=1)
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        program(x)
    with pytest.raises(ValueError, match="compile for the target 'cuda'"):
        tvmops.compile(tvmops.trace(ops.negative, SQUARE))(
            SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (2, 0))
        )
