"""The CUDA simulator, driven through the driver API as host code drives it."""

import ctypes
import math
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmops
from tvmops.core.errors import Unavailable
from tvmops.runtime.simulator import compile_kernels, driver_path

KERNELS = Path(__file__).parent / "kernels"
REAL_HEADERS = Path(tvmops.__file__).parent / "schedules/cuda/kernels"
SOURCES = ["correct.cu", "faulty.cu", "product.cu"]


class Refused(Exception):
    pass


class Device:
    def __init__(self, include):
        self.library = ctypes.CDLL(str(driver_path()), ctypes.RTLD_LOCAL)
        self.context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.images = {
            name: compile_kernels((KERNELS / name).read_text(), include) for name in SOURCES
        }

    def call(self, name, *arguments):
        if status := getattr(self.library, name)(*arguments):
            text = c_char_p()
            self.library.cuGetErrorString(status, byref(text))
            raise Refused(text.value.decode())

    def make(self, name, *arguments):
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle

    @contextmanager
    def current(self):
        self.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", None)

    @contextmanager
    def function(self, source, name):
        with self.current():
            module = self.make("cuModuleLoadData", self.images[source])
            try:
                yield self.make("cuModuleGetFunction", module, name.encode())
            finally:
                self.call("cuModuleUnload", module)

    def launch(self, function, blocks, threads, shared, arrays, *, bound=True):
        """Runs on arrays that lie side by side in one allocation, and reads them back."""
        ends = np.cumsum([-(-array.nbytes // 256) * 256 for array in arrays]).tolist()
        arena = self.make("cuMemAlloc_v2", c_size_t(ends[-1]))
        starts = (c_void_p * len(arrays))(*(arena.value + at for at in [0, *ends[:-1]]))
        copies = [
            (c_void_p(start), c_void_p(array.ctypes.data), c_size_t(array.nbytes))
            for start, array in zip(starts, arrays)
        ]
        try:
            for there, here, size in copies:
                self.call("cuMemcpyHtoDAsync_v2", there, here, size, None)
            if bound:
                sizes = (c_int64 * len(arrays))(*(array.nbytes for array in arrays))
                self.library.tvmops_sim_bound(starts, sizes, len(arrays))
            parameters = (c_void_p * 1)(ctypes.addressof(starts))
            shape = (blocks, 1, 1, threads, 1, 1, shared)
            self.call("cuLaunchKernel", function, *shape, None, parameters, None)
            for there, here, size in copies:
                self.call("cuMemcpyDtoHAsync_v2", here, there, size, None)
        finally:
            self.call("cuMemFree_v2", arena)

    def run(self, name, blocks, threads, *arrays, shared=256, source="correct.cu", bound=True):
        with self.function(source, name) as function:
            self.launch(function, blocks, threads, shared, arrays, bound=bound)


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    include = tmp_path_factory.mktemp("include")
    shutil.copy(REAL_HEADERS / "primitives.cuh", include)
    shutil.copy(KERNELS / "skeleton.cuh", include)
    return Device(include)


def multiply(device, a, b, flaw=0):
    (m, k), n = a.shape, b.shape[1]
    c, sizes = np.zeros((m, n), "float32"), np.array([m, n, k, flaw], "int32")
    blocks, name = -(-m // 32) * (n // 32), f"product_{a.dtype}"
    device.run(name, blocks, 128, a, b, c, sizes, shared=10240, source="product.cu")
    return c


@settings(max_examples=12)
@given(
    st.sampled_from([np.float16, ml_dtypes.bfloat16]),
    st.integers(1, 70),
    st.sampled_from([32, 64]),
    st.sampled_from([32, 96, 128]),
)
def test_tensor_cores_multiply_as_numpy_does(device, dtype, m, n, k):
    rng = np.random.default_rng(m)
    a, b = rng.integers(-9, 10, (m, k)) / 4, rng.integers(-9, 10, (k, n)) / 2
    np.testing.assert_array_equal(multiply(device, a.astype(dtype), b.astype(dtype)), a @ b)


@pytest.mark.parametrize(
    ("flaw", "report"),
    [(1, "not awaited"), (2, "not awaited"), (3, "race"), (4, "race: write after the read")],
)
def test_a_pipeline_needs_each_await_and_barrier(device, flaw, report):
    with pytest.raises(Refused, match=f"{report}.* of shared memory"):
        multiply(device, np.ones((32, 96), "float16"), np.ones((96, 32), "float16"), flaw)


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_a_block_sums_with_shuffles_and_a_barrier(device, rng, threads):
    x, y = rng.integers(-99, 99, (3, threads)).astype("float64"), np.zeros(3)
    device.run("sum_rows", 3, threads, x, y)
    np.testing.assert_array_equal(y, x.sum(1))


def test_lanes_exchange_as_the_cuda_guide_says(device, rng):
    x, y = rng.integers(1, 2**62, 64), np.zeros((64, 12), "int64")
    device.run("lanes", 1, 64, x, y)
    for thread, found in enumerate(y.tolist()):
        warp, lane = x[thread // 32 * 32 :][:32].tolist(), thread % 32
        low = warp[lane] % 2**32
        assert found == [
            warp[lane // 8 * 8 + 3],
            warp[lane - 3 if lane % 16 >= 3 else lane],
            c_int(warp[lane + 5 if lane % 8 < 3 else lane]).value,
            warp[lane ^ 9],
            sum(1 << i for i in range(32) if warp[i] & 4),
            sum(1 << i for i in range(32) if warp[i] % 4 == low % 4),
            1,
            0,
            warp[2 - lane % 2],
            low.bit_count() * 100 + (low & -low).bit_length(),
            low * 0x9E3779B9 >> 32,
            warp[lane] * 0x9E3779B97F4A7C15 >> 64,
        ]


def test_syncwarp_orders_the_lanes_that_it_names(device):
    x, y = np.arange(128, dtype="float32"), np.zeros(128, "float32")
    device.run("swap_in_half_warps", 2, 64, x, y)
    np.testing.assert_array_equal(y, np.arange(128) ^ 16)


def test_a_barrier_between_branches_is_one_barrier(device):
    x, y = np.arange(7, dtype="float32"), np.zeros(7, "float32")
    device.run("branch_around_barrier", 1, 64, x, y)
    np.testing.assert_array_equal(y, x[::-1])


def test_atomics_do_not_race(device, rng):
    x, y = rng.integers(-999, 999, 150, "int32"), np.zeros(3, "int32")
    device.run("count", 3, 50, x, y)
    assert y.tolist() == [x.sum(), x.min(), x.max()]


def test_every_half_converts_and_every_tie_rounds_to_even(device):
    halves, wide = np.arange(2**16).astype("uint16").view("float16"), np.zeros(2**16, "float32")
    device.run("widen_all", 256, 256, halves, wide)
    np.testing.assert_array_equal(wide, halves.astype("float32"))
    # Each half, the points around the tie above it, and a tie of bfloat16.
    steps = np.array([[0], [0xFFF], [0x1000], [0x1001], [0x8000]], "uint32")
    x = (wide.view("uint32") + steps).view("float32").ravel()
    x = np.concatenate([x, np.arange(4096, dtype="float32") * 2**-26])
    y = np.zeros((2, x.size), "uint16")
    device.run("narrow", x.size // 256, 256, x, y)
    with np.errstate(all="ignore"):
        for found, dtype in zip(y, [np.float16, ml_dtypes.bfloat16]):
            np.testing.assert_array_equal(
                found.view(dtype).astype("float32"), x.astype(dtype).astype("float32")
            )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_math_library(device, dtype):
    xs, y = np.array([0.125, 0.5, 0.875], dtype), np.zeros((3, 41), dtype)
    device.run(f"math_{dtype}", 1, 3, xs, y)
    first = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh"
    for x, found in zip(xs.tolist(), y):
        expected = [getattr(math, name)(x) for name in [*first.split(), "tanh", "asinh"]]
        expected += [math.acosh(x + 1), math.atanh(x), 0, 1, 0, round(x), round(x), int(x + 0.5)]
        expected += [x, x**-0.5, math.erf(x), math.erfc(x), math.lgamma(x), math.gamma(x), x**x]
        expected += [math.atan2(x, 2), math.hypot(x, 2), 2 % x, x * x + x]
        expected += [min(x, 0.5), max(x, 0.5), -x]
        np.testing.assert_allclose(found, expected, rtol=32 * np.finfo(dtype).eps)


FAULTS = {
    "shared_read_after_write": "race: read after the write .* of shared memory",
    "shared_write_after_read": "race: write after the read .* offset 252 of shared",
    "shared_writes": "race: write after the write of thread 0 .* thread 1, block 0",
    "part_of_a_word": "race: read after the write .* offset 6 of shared",
    "shuffle_as_fence": "race: read after the write",
    "other_half_warp": "race",
    "blocks_write": "race: write after the write of thread 0 of block 0 .* buffer 1.* block 1",
    "block_overwrites_input": "race: write after the read of thread .* of block 0 .* buffer 0",
    "read_beside_atomics": "race: read after the atomic update of thread .* of block 0",
    "past_input": "overrun: read of 4 bytes at offset 512 of global buffer 0.* thread 63, block 1",
    "before_output": "overrun: write of 4 bytes at offset -4 of global buffer 1",
    "past_shared": "overrun: write of 4 bytes at offset 256 of shared memory, which has 256",
    "past_local": "overrun: an index is outside its array.* thread 4,",
    "copy_past_input": "overrun: cp.async .* offset 512 of global buffer 0",
    "misaligned_load": "misaligned .* 16-byte alignment at offset 8 of global buffer 0",
    "misaligned_store": "misaligned .* 8-byte alignment at offset 4 of shared",
    "misaligned_copy": "misaligned .* 16-byte alignment at offset 8 of global buffer 0",
    "misaligned_matrix": "misaligned .* 16-byte alignment at offset 8 of shared",
    "matrix_from_global": "ldmatrix needs 16 bytes of shared memory at offset 0 of global",
    "uncommitted_copy": "race with a copy that thread 0 has not awaited",
    "two_barriers": "divergent barrier.* thread 32 waits at a different __syncthreads",
    "early_exit": "divergent barrier.* thread 40 has exited",
    "lonely_shuffle": "divergent warp operation: __shfl_down_sync names lane 20 .* has exited",
    "outside_mask": "divergent warp operation.* leaves out its own lane.* thread 16,",
    "two_matrix_loads": "divergent warp operation: ldmatrix names lane 16",
    "division": "division by zero",
    "vector_argument": "overrun: read .* of global buffer 0.* thread 32,",
    "vector_result": "overrun: write .* of global buffer 1.* thread 32,",
    "misaligned_argument": "misaligned .* 16-byte alignment at offset 4 of global buffer 0",
}


def run_faulty(device, name, **options):
    x, y = np.arange(128, dtype="float32"), np.zeros(128, "float32")
    device.run(name, 2, 64, x, y, source="faulty.cu", **options)
    return y


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_reported_and_the_driver_goes_on(device, name):
    with pytest.raises(Refused, match=FAULTS[name]) as caught:
        run_faulty(device, name)
    assert f"kernel {name}," in str(caught.value)
    np.testing.assert_array_equal(run_faulty(device, "copy"), np.arange(128))


def test_bounds_hold_for_one_launch(device):
    x, y = np.zeros(128, "float32"), np.zeros(128, "float32")
    with pytest.raises(Refused, match="overrun"):
        device.run("before_output", 2, 64, x, y, source="faulty.cu")
    device.run("before_output", 2, 64, x, y, source="faulty.cu", bound=False)
    assert x[-1] == 1
    with pytest.raises(Refused, match="offset 1024 of global allocation"):
        device.run("copy", 3, 64, np.zeros(192, "float32"), y[:64], source="faulty.cu", bound=False)


def test_shared_memory_is_poisoned_and_opts_in_past_48_kb(device):
    arrays = [np.array([50_000], "int32"), np.zeros(64, "int32")]
    with device.function("correct.cu", "fresh_shared") as function:
        with pytest.raises(Refused, match="cuFuncSetAttribute"):
            device.launch(function, 2, 32, (48 << 10) + 1, arrays)
        with pytest.raises(Refused, match="at most 232448 bytes"):
            device.call("cuFuncSetAttribute", function, 8, 228 << 10)
        device.call("cuFuncSetAttribute", function, 8, 227 << 10)
        device.launch(function, 2, 32, 227 << 10, arrays)
    assert (arrays[1] == -1).all()


@pytest.mark.parametrize(
    ("blocks", "threads", "report"), [(0, 64, "blocks, not 0"), (1, 65, "1 to 64 threads, not 65")]
)
def test_a_launch_past_its_limits_is_refused(device, blocks, threads, report):
    with pytest.raises(Refused, match=report):
        device.run("copy", blocks, threads, np.zeros(99), np.zeros(99), source="faulty.cu")


def test_memory_is_poisoned_and_copies_are_checked(device):
    host = ctypes.create_string_buffer(10)
    with device.current():
        start = device.make("cuMemAlloc_v2", c_size_t(10))
        assert start.value % 256 == 0
        device.call("cuMemsetD8Async", start, 7, c_size_t(2), None)
        device.call("cuMemcpyDtoDAsync_v2", c_void_p(start.value + 8), start, c_size_t(2), None)
        device.call("cuMemcpyDtoHAsync_v2", host, start, c_size_t(10), None)
        assert list(host.raw) == [7, 7, *[255] * 6, 7, 7]
        for name, *arguments in [
            ("cuMemcpyHtoDAsync_v2", start, host),
            ("cuMemcpyDtoHAsync_v2", host, start),
            ("cuMemcpyDtoDAsync_v2", start, start),
            ("cuMemsetD8Async", start, 0),
        ]:
            with pytest.raises(Refused, match=f"overrun: {name} of 11 bytes"):
                device.call(name, *arguments, c_size_t(11), None)
        device.call("cuMemFree_v2", start)
        with pytest.raises(Refused, match="no allocation starts"):
            device.call("cuMemFree_v2", start)
        with pytest.raises(Refused, match="out of memory"):
            device.make("cuMemAlloc_v2", c_size_t(2**60))
    with pytest.raises(Refused, match="needs a current context"):
        device.make("cuMemAlloc_v2", c_size_t(10))


def test_the_device_says_that_it_is_a_simulation_and_is_never_timed(device):
    name, major = ctypes.create_string_buffer(99), c_int()
    device.call("cuDeviceGetName", name, 99, 0)
    device.call("cuDeviceGetAttribute", byref(major), 75, 0)
    assert b"simulation" in name.value
    assert major.value == 9
    with device.current():
        event = device.make("cuEventCreate", 0)
        device.call("cuEventRecord", event, None)
        device.call("cuStreamWaitEvent", None, event, 0)
        device.call("cuEventSynchronize", event)
        with pytest.raises(Refused, match="never timed"):
            device.call("cuEventElapsedTime", byref(c_float()), event, event)
        device.call("cuEventDestroy_v2", event)


def test_host_threads_get_their_own_results_and_reports(device):
    def work(name):
        with pytest.raises(Refused, match=f"kernel {name},"):
            run_faulty(device, name)
        return multiply(device, np.ones((32, 32), "float16"), np.ones((32, 32), "float16"))

    with ThreadPoolExecutor(4) as pool:
        assert all((c == 32).all() for c in pool.map(work, FAULTS))


def test_modules_that_are_loaded_together_keep_their_own_kernels(device):
    with device.function("faulty.cu", "copy"):
        test_atomics_do_not_race(device, np.random.default_rng(1))
        with pytest.raises(Refused, match="no kernel named copy"):
            device.run("copy", 1, 1, np.zeros(1))
        with pytest.raises(Refused, match="no image of the simulator"):
            device.make("cuModuleLoadData", b".version 8.0")


def test_what_cannot_be_built_is_explained(monkeypatch):
    source = (KERNELS / "product.cu").read_text()
    with pytest.raises(tvmops.Error, match="has no kernel"):
        compile_kernels("", KERNELS)
    with pytest.raises(Unavailable, match="no_such_function"):
        compile_kernels(source.replace("commit_copies", "no_such_function"), KERNELS)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Unavailable, match=r"'no-such-compiler' was not found.*install g\+\+"):
        compile_kernels(source, KERNELS)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("source", SOURCES)
def test_the_kernels_here_are_real_cuda(source, tmp_path):
    command = ["nvcc", "-cubin", "-arch=sm_90", "-std=c++17", "-I", REAL_HEADERS, KERNELS / source]
    subprocess.run([*command, "-o", tmp_path / "kernels.cubin"], check=True)
