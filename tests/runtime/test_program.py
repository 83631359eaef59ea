import gc
import multiprocessing
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest
from comparing import assert_close, normal
from numpy.testing import assert_array_equal

import tvmops
from tvmops import Spec, ops

SHAPE = (67, 67)


def compiled(function, *specs, threads=1):
    return tvmops.compile(tvmops.trace(function, *specs), threads=threads)


@pytest.fixture(scope="module")
def mirror():
    """An element of the result depends on a far one of `x`, so writing in place would show."""
    return compiled(lambda x, y: ops.flip(x) - y, Spec(SHAPE), Spec(SHAPE))


def shifted(array, offset):
    block = np.zeros(array.nbytes + 128, "uint8")
    view = np.ndarray(array.shape, array.dtype, block, -block.ctypes.data % 64 + offset)
    view[...] = array
    return view


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def field(array):
    """Its strides are not whole elements."""
    table = np.zeros(array.shape, [("flag", "uint8"), ("value", array.dtype)])
    table["value"] = array
    return table["value"]


class Foreign:
    """Speaks DLPack and nothing else."""

    def __init__(self, array, device=1):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (device, 0)


WRITABLE = {
    "off by an element": lambda a: shifted(a, 4),
    "off by a byte": lambda a: shifted(a, 1),
    "strided": lambda a: np.repeat(a, 2, 1)[:, ::2],
    "reversed": lambda a: a[::-1, ::-1],
    "column-major": np.asfortranarray,
    "field": field,
}
UNWRITABLE = {
    "read-only": read_only,
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
}


@pytest.mark.parametrize("kind", WRITABLE | UNWRITABLE)
def test_any_layout_is_read(mirror, kind, rng):
    x, y = ((WRITABLE | UNWRITABLE)[kind](normal(rng, *SHAPE)) for _ in range(2))
    assert_array_equal(mirror(x, y), np.flip(x) - y)


@pytest.mark.parametrize("req", ["write", "add"])
@pytest.mark.parametrize("kind", WRITABLE)
def test_any_layout_is_written(mirror, kind, req, rng):
    x, y, out = normal(rng, *SHAPE), normal(rng, *SHAPE), WRITABLE[kind](normal(rng, *SHAPE))
    expected = np.flip(x) - y + (out if req == "add" else 0)
    assert mirror(x, y, out=out, req=req) is out
    assert_array_equal(out, expected)


@pytest.mark.parametrize("kind", UNWRITABLE)
def test_an_out_that_cannot_be_written_is_refused(mirror, kind, rng):
    x = normal(rng, *SHAPE)
    with pytest.raises(ValueError, match="out is"):
        mirror(x, x, out=UNWRITABLE[kind](x.copy()))


@pytest.mark.parametrize("offset", [1, 4, 20])
def test_products_and_row_kernels_take_any_alignment(offset, rng):
    a, b = (shifted(rng.integers(-3, 4, (64, 64)).astype("float32"), offset) for _ in range(2))
    program = compiled(lambda a, b: (a @ b, a.sum(1), b.T), a, b)
    out = tuple(shifted(np.zeros(s.shape, s.dtype), offset) for s in program.outputs.values())
    for actual, expected in zip(program(a, b, out=out), (a @ b, a.sum(1), b.T), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("view", [np.asarray, read_only, lambda a: shifted(a, 1), Foreign])
def test_contiguous_arrays_are_not_copied(view):
    x, out = view(np.ones(1 << 20, "float32")), np.zeros(1 << 20, "float32")
    program = compiled(lambda x: x + 1, out)
    tracemalloc.start()
    try:
        program(x, out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < out.nbytes / 8
    assert (out == 2).all()


@pytest.mark.parametrize("shift", [0, 1, 100])
@pytest.mark.parametrize("req", ["write", "add"])
def test_out_may_overlap_an_input(mirror, shift, req, rng):
    block, y = normal(rng, 67 * 67 + 100), normal(rng, *SHAPE)
    x, out = (block[n : n + y.size].reshape(SHAPE) for n in (0, shift))
    expected = np.flip(x) - y + (out if req == "add" else 0)
    assert_array_equal(mirror(x, y, out=out, req=req), expected)


def test_two_outputs_may_not_overlap():
    x = np.ones(4, "float32")
    with pytest.raises(ValueError, match="overlap"):
        compiled(lambda x: (x + 1, x * 2), x)(x, out=(x, x))


def test_an_input_that_is_returned_comes_back_as_a_copy():
    x = np.arange(4, dtype="float32")
    first, second = compiled(lambda x: (x, x), x)(x)
    first += 1
    assert x.tolist() == second.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3), (), (1, 1)])
def test_empty_and_rank_0_arrays(shape):
    x = np.full(shape, 3, "float32")
    program = compiled(lambda x: (x * 2, x.sum()), x)
    for given in (x, x[()], read_only(x)):
        doubled, total = program(given, out=(np.empty_like(x), None))
        assert_array_equal(doubled, np.asarray(x * 2), strict=True)
        assert total == x.sum() == program(given)[1]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "float16", "bool", "int8", "uint64"])
@pytest.mark.parametrize("kind", ["off by a byte", "strided", "read-only"])
def test_other_dtypes_cross_in_any_layout(dtype, kind, rng):
    x = (WRITABLE | UNWRITABLE)[kind](rng.integers(0, 3, (5, 9)).astype(dtype))
    assert_array_equal(compiled(lambda x: x.T, x)(x), x.T, strict=True)


def test_foreign_arrays_are_read_and_written_through_dlpack(mirror, rng):
    x, y, out = (normal(rng, *SHAPE) for _ in range(3))
    mirror(Foreign(x.T), Foreign(read_only(y)), out=Foreign(out))
    assert_array_equal(out, np.flip(x.T) - y)
    with pytest.raises(ValueError, match="'x' is not in the CPU's memory"):
        mirror(Foreign(x, device=2), y)


def test_a_process_may_block_the_import_of_torch(mirror, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    x = np.ones(SHAPE, "float32")
    assert not mirror(Foreign(x), x).any()


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_tensors_come_back_as_torch_tensors(dtype):
    torch = pytest.importorskip("torch")
    x = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).T
    program = compiled(lambda x: x + x, x)
    assert torch.equal(program(x), x + x)
    with pytest.raises(ValueError, match="requires a gradient"):
        program(x.requires_grad_())


def test_inputs_go_by_name(mirror, rng):
    x, y = normal(rng, *SHAPE), normal(rng, *SHAPE)
    assert_array_equal(mirror(y=y, x=x), np.flip(x) - y)
    assert_array_equal(mirror(x, y=y), np.flip(x) - y)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda f, a: f(a), TypeError, "missing input 'y'"),
        (lambda f, a: f(a, a, a), TypeError, "takes 2 inputs"),
        (lambda f, a: f(a, x=a), TypeError, "'x' was given twice"),
        (lambda f, a: f(a, yy=a), TypeError, "no input 'yy'; did you mean 'y'"),
        (lambda f, a: f(a, a[1:]), ValueError, "'y' must have shape 67x67, not 66x67"),
        (lambda f, a: f(a, a.astype("int32")), TypeError, "'y' must be float32, not int32"),
        (lambda f, a: f(a, a.tolist()), TypeError, "'y' must be an array"),
        (lambda f, a: f(a, np.ma.array(a)), TypeError, "masked"),
        (lambda f, a: f(a, a, out=a[1:]), ValueError, "out must have shape"),
        (lambda f, a: f(a, a, out=a.astype("float64")), TypeError, "out must be float32"),
        (lambda f, a: f(a, a, req="add"), ValueError, "needs out="),
        (lambda f, a: f(a, a, req="append"), ValueError, "req must be"),
    ],
)
def test_a_wrong_call_names_its_fault(mirror, call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(mirror, np.zeros(SHAPE, "float32"))
    assert isinstance(caught.value, tvmops.Error)


@pytest.mark.parametrize("token", [30600, 30522, -30523, 2**62, -(2**63), 2**63 - 1])
def test_a_token_past_the_table_raises_and_the_program_lives_on(token, rng):
    table = normal(rng, 30522, 4)
    program = compiled(lambda t, ids: ops.take(t, ids, axis=0), table, Spec(3, "int64"))
    with pytest.raises(IndexError, match=r"out of range.* 30522"):
        program(table, np.array([1, token, 2]))
    assert_array_equal(program(table, np.array([30521, 0, -1])), table[[30521, 0, -1]])


@pytest.fixture(scope="module")
def threaded():
    """It has intermediate results in its arena, and enough work to use the pool."""
    return compiled(lambda x: ops.relu(x @ x) @ x, Spec((128, 128)), threads=2)


def test_calls_from_several_threads_do_not_mix(threaded, rng):
    inputs = [normal(rng, 128, 128) for _ in range(8)]
    alone = [threaded(x) for x in inputs]
    wide = inputs[0].astype("float64")
    assert_close(alone[0], np.maximum(wide @ wide, 0) @ wide)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(threaded, inputs * 20)), alone * 20)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_same_bits(threaded, rng):
    x = normal(rng, 128, 128)
    expected = threaded(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_array_equal(threaded(x), expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_program_with_large_weights_keeps_only_its_packed_copy(rng):
    weights = rng.standard_normal((600, 600), "float32")
    x = rng.standard_normal((16, 600), "float32")
    graph = tvmops.trace(lambda x: (x @ weights, x + 1, -x), x)
    program, held = tvmops.compile(graph), weakref.ref(graph.nodes[0].inputs[1].array)
    del graph
    gc.collect()
    assert held() is None
    out = [np.ones_like(x) for _ in range(3)]
    program(x, out=out, req=("add", "null", "write"))
    np.testing.assert_allclose(out[0], x.astype("float64") @ weights + 1, atol=2e-4)
    assert (out[1] == 1).all() and np.array_equal(out[2], -x)


def test_code_is_unloaded_with_the_last_program_that_has_it():
    def mapped():
        return {region.path for region in psutil.Process().memory_maps()}

    x = np.ones((3, 1013), "float32")
    compiled(lambda x: -x, x)(x)
    before = mapped()
    first, second = (compiled(lambda x: x * 37 - 11, x) for _ in range(2))
    (library,) = mapped() - before
    del first
    gc.collect()
    assert (second(x) == 26).all()
    del second
    gc.collect()
    assert library not in mapped()


def test_adding_counts_once_where_a_kernel_stores_twice(rng):
    x = rng.integers(-9, 9, (2, 3, 9, 37)).astype("float32")
    pooled = ops.max_pool2d(x, kernel_size=3, stride=2, padding=1)
    total = np.ones_like(pooled)
    ops.max_pool2d(x, kernel_size=3, stride=2, padding=1, out=total, req="add")
    assert np.array_equal(total, pooled + 1)
