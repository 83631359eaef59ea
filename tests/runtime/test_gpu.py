"""What only a real GPU can show. The simulator covers the kernels everywhere else."""

import threading

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.build import plan_for
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import default_schedule
from tvmops.runtime.cuda.program import device_seconds
from tvmops.tune import trial, tune


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


@pytest.fixture
def add(gpu):
    return tvmops.compile(tvmops.trace(ops.add, Spec((64, 64)), Spec((64, 64))), "cuda")


@pytest.fixture
def pair(torch):
    torch.manual_seed(0)
    return torch.randn(64, 64, device="cuda"), torch.randn(64, 64, device="cuda")


def test_numpy_arrays_are_copied_there_and_back(add, rng):
    a, b = rng.standard_normal((2, 64, 64), "float32")
    assert np.array_equal(add(a, b.T), a + b.T)
    assert 0 < min(device_seconds(add, [a, b], 2)) < 1


def test_tensors_stay_on_the_gpu(add, pair, torch):
    a, b = pair
    out = torch.empty_like(a)
    assert add(a, b, out=out) is out
    assert torch.equal(out, a + b) and torch.equal(add(a, b.cpu().numpy()), a + b)
    assert torch.equal(add(a, b, out=out, req="add"), 2 * (a + b))


def test_strided_misaligned_negated_and_overlapping_tensors(add, pair, torch):
    a, b = pair
    shifted = torch.randn(64 * 64 + 1, device="cuda")[1:].view(64, 64)
    assert torch.equal(add(a.T, shifted), a.T + shifted)
    assert torch.equal(add(a, torch._neg_view(b)), a - b)
    assert torch.equal(add(a, b, out=shifted.T), a + b)
    expected = a + a.T
    assert torch.equal(add(a, a.T, out=a), expected)


def test_bad_tensors_are_named(add, pair, torch):
    a, b = pair
    with pytest.raises(TypeError, match="must be float32, not float16"):
        add(a, b.half())
    with pytest.raises(ValueError, match="must have shape 64x64, not 3x64"):
        add(a, b[:3])
    with pytest.raises(ValueError, match="requires a gradient"):
        add(a, b.clone().requires_grad_())
    with pytest.raises(ValueError, match="broadcast view"):
        add(a, b, out=b[0].expand(64, 64))
    with pytest.raises(TypeError, match="PyTorch array on the GPU"):
        add(a, b, out=np.empty((64, 64), "float32"))


def test_work_is_ordered_on_each_callers_stream(pair, torch):
    """The inputs are written late, and the arena holds the product between two kernels."""
    program = tvmops.compile(tvmops.trace(lambda a, b: ops.softmax(a @ b), *pair), "cuda")
    results = {}

    def work(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = torch.zeros_like(pair[0])
            program(a, pair[1])
            torch.cuda._sleep(50_000_000)
            a.copy_(pair[0] * scale)
            results[scale] = [program(a, pair[1]) for _ in range(50)][-1].cpu()

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(scale,)) for scale in (0.25, 0.5, 1.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 3
    for scale, result in results.items():
        expected = (pair[0].double() * scale @ pair[1].double()).softmax(-1)
        assert (result - expected.cpu()).abs().max() < 1e-5


def test_a_call_is_captured_after_a_warm_up(pair, torch):
    a, b = pair
    program = tvmops.compile(tvmops.trace(lambda a, b: ops.softmax(a @ b), a, b), "cuda")
    program(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = program(a, b)
    a.mul_(0.5)
    graph.replay()
    assert (result - (a.double() @ b.double()).softmax(-1)).abs().max() < 1e-5


def test_cupy_arrays_stay_on_the_gpu(add):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        a = cupy.arange(64 * 64, dtype="float32").reshape(64, 64)
        for result in (add(a, a.T), ops.add(a, a.T)):
            assert isinstance(result, cupy.ndarray) and (result == a + a.T).all()


def test_eager_calls_jit_and_autograd_follow_their_tensors(pair, torch):
    a, b = pair
    twice = tvmops.jit(lambda x, y: x + y + y)
    for _ in range(2):
        assert torch.equal(ops.add(a, b), a + b) and torch.equal(ops.add(a, 2.0), a + 2)
        assert torch.equal(twice(a, b), a + b + b)
    x = a.clone().requires_grad_()
    tvmops.to_torch(ops.tanh)(x).sum().backward()
    assert (x.grad - (1 - a.tanh() ** 2)).abs().max() < 1e-6


def test_an_index_out_of_range_is_reported_and_the_gpu_stays_usable(pair, torch):
    with pytest.raises(IndexError, match="index 64 is out of range"):
        ops.embedding(torch.tensor([3, 64], device="cuda"), pair[0])
    assert torch.equal(
        ops.embedding(torch.tensor([3, 63], device="cuda"), pair[0]), pair[0][[3, 63]]
    )


def test_a_trial_is_checked_and_timed_on_the_gpu(gpu, tmp_path):
    graph = tvmops.trace(ops.matmul, Spec((64, 64)), Spec((64, 64)))
    machine = machine_for(graph, "cuda", None)
    (call,) = plan_for(graph, machine).calls
    built = trial.build_trial(default_schedule(call.kernel, machine), 1, tmp_path / "trial.so")
    (timed,) = trial.measure([built], 3)
    assert timed.error < 1e-5 and len(timed.seconds) == 3


def test_tuning_stores_a_record_that_compiling_finds(gpu, tmp_path):
    graph = tvmops.trace(ops.matmul, Spec((64, 64)), Spec((64, 64)))
    assert not tune(graph, target="cuda", trials=8, logs=tmp_path).failures
    assert tvmops.compile(graph, "cuda", logs=tmp_path).kernels[0].tuned
