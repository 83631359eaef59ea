"""Calls on arrays that are on the GPU already, with a stand-in for CuPy in simulated memory."""

import contextlib
import ctypes
import gc
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops
from tvmops.core.cuda_driver import DeviceMemory
from tvmops.runtime.cuda import launching
from tvmops.runtime.cuda.function import simulated_driver

SQUARE = Spec((8, 8))


class DeviceArray(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def __array_finalize__(self, source):
        self.__dict__["device"] = getattr(source, "device", None)

    def __dlpack_device__(self):
        return 2, self.device.id

    device = None


@pytest.fixture
def cupy(monkeypatch):
    """A kernel that is given any other memory than this faults. `current` holds its selections."""
    blocks, current = [], SimpleNamespace(device=0, ptr=0)

    def empty(shape, dtype):
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        blocks.append(DeviceMemory(simulated_driver("sm_90", current.device), nbytes))
        array = DeviceArray(shape, dtype, (ctypes.c_char * nbytes).from_address(blocks[-1].address))
        array.device = SimpleNamespace(id=current.device)
        return array

    def asarray(array):
        copy = empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    @contextlib.contextmanager
    def device(number):
        before, current.device = current.device, number
        yield
        current.device = before

    cuda = SimpleNamespace(get_current_stream=lambda: current, Device=device)
    module = SimpleNamespace(
        ndarray=DeviceArray, empty=empty, asarray=asarray, cuda=cuda, blocks=blocks, current=current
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
    with pytest.raises(ValueError, match="compile for the target 'cuda'"):
        tvmops.compile(tvmops.trace(ops.negative, SQUARE))(
            SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (2, 0))
        )


def layers(x):
    """Several launches, with constant weights and an arena between them."""
    for scale in (1, 2, 3):
        x = ops.softmax(x @ (scale * np.tri(8, dtype="float32")))
    return x


def assert_layers(actual, x):
    for scale in (1, 2, 3):
        x = np.exp(x @ (scale * np.tri(8)))
        x /= x.sum(1, keepdims=True)
    np.testing.assert_allclose(np.asarray(actual), x, rtol=1e-4)


def test_a_call_runs_on_the_device_of_its_arrays(cupy, pair):
    program, arrays = compiled(layers, SQUARE), []
    for number in (1, 0):
        with cupy.cuda.Device(number):
            arrays.append(cupy.asarray(pair[number]))
    for x in arrays * 2:
        result = program(x.T)
        assert result.device.id == x.device.id
        assert_layers(result, pair[x.device.id].T)
    with pytest.raises(ValueError, match="out is on GPU 0, but another array is on GPU 1"):
        program(arrays[0], out=arrays[1])


def test_a_call_that_comes_back_is_replayed_as_one_graph(cupy, pair):
    gc.collect()
    count, program = simulated_driver().library.tvmops_sim_replays, compiled(layers, SQUARE)
    x, out, other = map(cupy.asarray, (*pair, pair[0]))
    before = count()
    for turn in range(5):
        x[...] = pair[0] / (1 + turn)
        assert_layers(program(x, out=out), pair[0] / (1 + turn))
        assert count() == before + (turn >= 2)
    assert_layers(program(other, out=out), pair[0])
    del program
    gc.collect()
    assert count() == before


def test_each_thread_has_its_own_arena_on_the_per_thread_stream(cupy, pair, monkeypatch):
    program, x = compiled(layers, SQUARE), cupy.asarray(pair[0])
    program(x)
    arenas, meeting = [], threading.Barrier(3)
    monkeypatch.setattr(
        launching, "DeviceMemory", lambda *size: arenas.append(DeviceMemory(*size)) or arenas[-1]
    )

    def work(_):
        meeting.wait()
        return [program(x) for _ in range(2)][-1]

    for stream, expected in ((7, 1), (2, 4)):
        cupy.current.ptr = stream
        with ThreadPoolExecutor(3) as pool:
            for result in pool.map(work, range(3)):
                assert_layers(result, pair[0])
        assert len(arenas) == expected


@contextlib.contextmanager
def captured(cupy):
    """On a stream that no call has used. It gives a function that replays the graph."""
    driver, graph, replay = simulated_driver(), ctypes.c_void_p(), ctypes.c_void_p()

    def launch():
        with driver:
            driver.call("cuGraphInstantiateWithFlags", ctypes.byref(replay), graph, 0)
            driver.call("cuGraphLaunch", replay, None)
            driver.call("cuGraphExecDestroy", replay)

    cupy.current.ptr = 99
    with driver:
        driver.call("cuStreamBeginCapture_v2", ctypes.c_void_p(99), 0)
        try:
            yield launch
        finally:
            driver.call("cuStreamEndCapture", ctypes.c_void_p(99), ctypes.byref(graph))


def test_a_call_can_be_captured_after_a_warm_up(cupy, pair):
    program, (x, out) = compiled(layers, SQUARE), map(cupy.asarray, pair)
    program(x, out=out)
    with captured(cupy) as replay:
        for _ in range(4):
            program(x, out=out)
    x[...] = pair[1]
    replay()
    assert_layers(out, pair[1])


def test_a_call_that_needs_the_host_says_that_it_cannot_be_captured(cupy, pair):
    program = compiled(ops.embedding, Spec((8,), "int64"), SQUARE)
    ids, table, out = map(cupy.asarray, (np.arange(8), *pair))
    for cause in ("first", "check an index"):
        with captured(cupy), pytest.raises(tvmops.Error, match=f"cannot be captured.*{cause}"):
            program(ids, table, out=out)
        assert np.array_equal(program(ids, table, out=out), pair[0])
