"""Each template for GPUs serves open sizes: run on the simulator, and compiled by nvcc."""

import pytest

pytest.importorskip("torch")

import re
import shutil

import numpy as np
from cases.user_operators import segment_sum
from levels import FULL, RELEASE
from open_builds import assert_open_matches_static, open_program, templates_of

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.compiler.backends import cuda
from tvmops.compiler.build import plan_for
from tvmops.compiler.scheduling import default_schedule
from tvmops.core.cuda_toolchain import OPTIONS, with_nvcc
from tvmops.core.targets import resolve_target
from tvmops.graph.op import Op
from tvmops.harness.probes import _smoothed
from tvmops.schedules.cuda.catalogue import ALTERNATIVES, TEMPLATES
from tvmops.schedules.cuda.work import SKELETONS, cuda_source
from tvmops.schedules.template import Machine

n, m, k, batch = Dim("n"), Dim("m"), Dim("k"), Dim("batch", typical=2, max=3)
tokens, height, width = Dim("tokens", max=200), *(Dim(s, typical=14, max=20) for s in "hw")
IMAGE = (batch, 8, height, width)


def weights(*shape, dtype="float32"):
    return (np.random.default_rng(0).standard_normal(shape) / 8).astype(dtype)


def halves(*shapes):
    return [Spec(shape, "float16") for shape in shapes]


def scattered(x, updates):
    return ops.index_add(x, ops.argmax(updates, axis=1), updates, axis=0)


def two_layers(x):
    first = ops.conv2d(x, weights(16, 8, 3, 3, dtype=x.dtype), padding=1)
    return ops.conv2d(ops.relu(first), weights(8, 16, 3, 3, dtype=x.dtype), stride=2, padding=1)


def causal(query, key, value):
    return ops.scaled_dot_product_attention(query, key, value, is_causal=True)


def segments(x, scores):
    starts = ops.minimum(ops.cumsum(ops.argmax(scores, axis=1), axis=0), x.shape[0])
    return segment_sum(x, starts)


CASES = {
    "elementwise": ("elementwise", lambda x, y: ops.tanh(x) + y, (n, m), (m,)),
    "vectors": ("elementwise", lambda x, y: x * y, (n, 24), (24,)),
    "reversed": ("elementwise", lambda x: x[1:, ::-2], (n, m)),
    "cache": ("elementwise", lambda x, y: ops.concat(x, y, axis=1), (batch, n, 8), (batch, m, 8)),
    "joined_slices": ("elementwise", lambda x, y: ops.concat(x[1:], y[:-1]), (n,), (m,)),
    "transposed": ("transposition", lambda x: ops.swapaxes(x, 1, 2) + 1, (batch, n, m)),
    "row_sums": ("reduction", lambda x: x.sum((0, 2)), (batch, k, m)),
    "column_sums": ("reduction", lambda x: x.sum(0), (n, 36)),
    "parts": ("reduction", lambda x: x.sum(), (Dim("long", typical=50000), 4)),
    "softmax": ("rows", ops.softmax, (n, tokens)),
    "layer_norm": ("rows", ops.layer_norm, (batch, n, 72)),
    "unbounded_softmax": ("passes", ops.softmax, (n, m)),
    "dense": ("contraction", lambda x: ops.gelu(x @ weights(64, 100)), (batch, n, 64)),
    "product": ("contraction", ops.matmul, (n, k), (k, m)),
    "weight_gradient": ("contraction", lambda x, y: x.T @ y, *[(Dim("k", typical=999), 40)] * 2),
    "half_dense": ("tensor_cores", ops.matmul, *halves((tokens, 72), (72, 40))),
    "half_product": ("tensor_cores", ops.matmul, *halves((batch, n, k), (batch, k, m))),
    "attention": ("attention", causal, *[(batch, 2, tokens, 16)] * 3),
    "half_attention": ("tensor_core_attention", causal, *halves(*[(batch, tokens, 12)] * 3)),
    "cached_attention": (
        "tensor_core_attention",
        ops.scaled_dot_product_attention,
        *halves((batch, 2, tokens, 16), *[(batch, 2, m, 16)] * 2),
    ),
    "sort": ("sorting", ops.sort, (batch, Dim("n", typical=100))),
    "places": ("integer_scatter", ops.argsort, (Dim("n", typical=100, max=3000),)),
    "convolutions": ("contraction", two_layers, IMAGE),
    "half_convolutions": ("tensor_cores", two_layers, *halves(IMAGE)),
    "pool": ("pooling", lambda x: ops.max_pool2d(x, 3, 2, 1), IMAGE),
    "running_sums": ("scan", lambda x: ops.cumsum(x, 0) + ops.cumsum(x[:, ::-1], 1), (n, m)),
    "scatter": ("scatter", scattered, (Dim("n", min=5), 5), (m, 5)),
    "segments": ("ragged", segments, (Dim("n", min=1), 12), (Dim("m", min=2), 5)),
    "ordered": ("fallback", Op(_smoothed, "smoothed"), (n, m)),
}
QUICK = ("cache", "product", "softmax")


def specs_of(name):
    return [shape if isinstance(shape, Spec) else Spec(shape) for shape in CASES[name][2:]]


def sweep(name, **options):
    return assert_open_matches_static(
        CASES[name][1], *specs_of(name), sizes=8, roundings=256, target="cuda-sim", **options
    )


def test_the_cases_reach_every_template():
    assert {case[0] for case in CASES.values()} >= {t.name for t in (*TEMPLATES, *ALTERNATIVES)}


@pytest.mark.parametrize("name", [pytest.param(c, marks=[FULL] * (c not in QUICK)) for c in CASES])
def test_one_build_serves_every_size(name):
    assert CASES[name][0] in templates_of(sweep(name))


@RELEASE
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_any_knobs_serve_every_size(name, seed):
    sweep(name, schedule="sampled", seed=seed)


def test_a_grid_beyond_the_limit_takes_several_launches(monkeypatch, tmp_path):
    monkeypatch.setenv("TVMOPS_CACHE", str(tmp_path))
    monkeypatch.setattr(cuda, "_MOST_BLOCKS", 3)
    program = open_program(tvmops.trace(lambda x: x.T + 1, Spec((n, m))), "cuda-sim")
    x = weights(70, 130)
    np.testing.assert_array_equal(program(x), x.T + 1)


@FULL
@pytest.mark.parametrize("typical", [32, 1000])
def test_a_product_far_deeper_than_typical_does_not_drift(typical):
    depth = Dim("depth", typical=typical)
    program = open_program(tvmops.trace(ops.matmul, Spec((4, depth)), Spec((depth, 4))), "cuda-sim")
    for size in (16383, 16384, 200001):
        a, b = np.full((4, size), 0.1, "float32"), np.ones((size, 4), "float32")
        np.testing.assert_allclose(program(a, b), a.astype("float64") @ b, rtol=3e-4)


@FULL
def test_a_sum_far_longer_than_typical_does_not_drift():
    program = open_program(tvmops.trace(ops.sum, Spec((Dim("n", typical=2),))), "cuda-sim")
    x = np.full(1 << 18, 0.1, "float32")
    np.testing.assert_allclose(program(x), x.astype("float64").sum(), rtol=1e-6)


def sources(function, *specs):
    machine = Machine(resolve_target("cuda:sm_90"), 1)
    calls = plan_for(tvmops.trace(function, *specs), machine).calls
    schedules = [default_schedule(call.kernel, machine) for call in calls]
    return [cuda_source(each.template.phases(each.knobs)) for each in schedules]


def test_indices_take_32_bits_and_loads_take_vectors_only_where_that_is_proven():
    (bounded,), (free,) = (sources(ops.negative, Spec(shape)) for shape in ((tokens, 8), (n, m)))
    assert "Index = int32" in bounded and "load<4>" in bounded
    assert "Index = int64" in free and "load<" not in free and "int32" not in free


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize(
    "name", [pytest.param(c, marks=FULL if c in (*QUICK, "half_dense") else RELEASE) for c in CASES]
)
def test_defaults_fit_a_gpu_without_spills(name):
    options = ["-arch=sm_90", *OPTIONS, f"-I{SKELETONS}", "-Xptxas", "-v"]
    for source in sources(CASES[name][1], *specs_of(name)):
        report = with_nvcc(source, options)[1]
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
