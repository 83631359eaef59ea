"""Products by wgmma and the bulk copy engine, and the simulator's checks of those."""

import pytest

pytest.importorskip("torch")

import json
import re
import subprocess
import sys

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from levels import FULL, seeds
from simulated_templates import plant_fault, program_with

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.compiler.build import plan_for
from tvmops.compiler.scheduling import alternatives, default_schedule
from tvmops.core import dtypes
from tvmops.core.targets import Gpu, resolve_target
from tvmops.schedules.template import Machine

TEMPLATE = {"float32": "pieces", "float16": "warpgroups", "bfloat16": "warpgroups"}


def small_integers(rng, dtype, *shape):
    return rng.integers(-1, 2, shape).astype(dtypes.NUMPY[dtype])


def multiplied(a, b, **knobs):
    return program_with(tvmops.trace(ops.matmul, a, b), TEMPLATE[a.dtype.name], **knobs)(a, b)


@settings(max_examples=12)
@given(
    st.tuples(*[st.sampled_from([4, 7, 24, 64, 72, 130, 264, 400])] * 3),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from(list(TEMPLATE)),
    st.integers(0, 1000),
)
def test_products_of_small_integers_are_exact_with_any_knobs(sizes, turned, dtype, seed):
    (m, n, k), rng = sizes, np.random.default_rng(seed)
    a, b, c = (small_integers(rng, dtype, *shape) for shape in ((2, m, k), (2, k, n), (n,)))
    stored = [x.swapaxes(1, 2).copy() if turn else x for x, turn in zip((a, b), turned)]

    def layer(a, b, c):
        a, b = (ops.swapaxes(x, 1, 2) if turn else x for x, turn in zip((a, b), turned))
        return a @ b + c

    program = program_with(tvmops.trace(layer, *stored, c), TEMPLATE[dtype], seed)
    wide = [x.astype("float64") for x in (a, b, c)]
    assert np.array_equal(program(*stored, c), wide[0] @ wide[1] + wide[2])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("seed", seeds(1, 3, 12))
def test_convolutions_and_their_gradients_are_exact(dtype, seed):
    rng = np.random.default_rng(seed)
    groups, stride, dilation = rng.integers(1, 3, 3).tolist()
    attrs = {"groups": groups, "stride": stride, "dilation": dilation, "padding": seed % 3}
    x, w = (
        small_integers(rng, dtype, 2, 16 * groups, 9, 11),
        small_integers(rng, dtype, 32, 16, 3, 3),
    )
    theirs = [torch.tensor(array).double().requires_grad_() for array in (x, w)]
    y = torch.nn.functional.conv2d(*theirs, **attrs)
    y.backward(torch.tensor(grad := small_integers(rng, dtype, *y.shape)).double())
    graph = tvmops.trace(ops.conv2d, x, w, **attrs)
    assert np.array_equal(program_with(graph, TEMPLATE[dtype], seed)(x, w), y.detach())
    gradients = program_with(tvmops.vjp(graph), TEMPLATE[dtype], seed)(x, w, grad)
    assert all(np.array_equal(own, t.grad) for own, t in zip(gradients, theirs, strict=True))


@FULL
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("depth", [Dim("k"), 8 * Dim("k")])
def test_one_build_serves_every_size(dtype, depth, rng):
    graph = tvmops.trace(ops.linear, Spec((Dim("m"), depth), dtype), Spec((72, depth), dtype))
    program = program_with(graph, TEMPLATE[dtype])
    for m, k in ((1, 8), (0, 16), (5, 0), (700, 40), (129, 264)):
        a, b = small_integers(rng, dtype, m, k), small_integers(rng, dtype, 72, k)
        assert np.array_equal(program(a, b), a.astype("float64") @ b.T)


def test_pieces_hold_every_float32_exactly(rng):
    x = rng.integers(0, 1 << 32, (64, 64), "uint32").view("float32")
    x[~np.isfinite(x)], x[0, :3] = 1, (1e-45, -1.1e-38, np.finfo("float32").max)
    identity = np.eye(64, dtype="float32")
    assert np.array_equal(multiplied(x, identity), x) and np.array_equal(multiplied(identity, x), x)


@pytest.mark.parametrize("low", [-1, 0])
def test_pieces_are_as_accurate_as_fused_multiply_adds(low, rng):
    a, b = (rng.uniform(low, 1, shape).astype("float32") for shape in ((64, 2048), (2048, 32)))
    graph, exact = tvmops.trace(ops.matmul, a, b), a.astype("float64") @ b
    pieces, plain = (
        np.linalg.norm(program_with(graph, name, parts=1)(a, b) - exact)
        for name in ("pieces", "contraction")
    )
    assert pieces < plain


@pytest.mark.parametrize("seed", seeds(1, 2, 6))
def test_pieces_keep_infinities_and_nans_to_their_own_rows_and_columns(seed):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((70, 200), "float32"), rng.standard_normal((200, 44), "float32")
    clean = multiplied(a, b, seed=seed)
    a[3, 5], a[9, 199], a[20, 7], b[150, 2], b[0, 43], b[4, 9] = (
        np.inf,
        np.nan,
        1e36,
        -np.inf,
        1e35,
        np.nan,
    )
    with np.errstate(all="ignore"):
        expected = (a.astype("float64") @ b).astype("float32")
    actual = multiplied(a, b, seed=seed)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)
    untouched = np.ix_(np.r_[21:70], np.r_[10:43])
    assert np.array_equal(actual[untouched], clean[untouched])


@pytest.mark.parametrize(
    ("file", "old", "new", "report"),
    [
        ("warpgroups", "ring.await_full();", "", "race|fence|NaN"),
        ("warpgroups", "await_products<1>();", "", "race"),
        ("warpgroups", "await_products<0>();", "", "race|NaN"),
        ("warpgroups", "begin_products();", "", "missing fence"),
        ("warpgroups", "publish_shared();", ";", "missing fence"),
        ("warpgroup_product", "ring.await_empty();", "", "race|too many"),
        ("warpgroup_product", "publish_shared();", "", "missing fence"),
        ("warpgroup_product", "arrive_after_copies(", "arrive(", "not awaited"),
        ("warpgroup_product", "+ Core::bulk_bytes(work, tile)", "+ 16", "deadlock|race"),
        ("warpgroup_product", "% WARP == 0) await_stores();", "% WARP == 0) {}", "missing await"),
    ],
)
@FULL
def test_a_planted_fault_is_reported(file, old, new, report, tmp_path, monkeypatch, rng):
    plant_fault(file, old, new, tmp_path, monkeypatch)
    a, b = small_integers(rng, "float16", 256, 260), small_integers(rng, "float16", 260, 64)
    try:
        result = multiplied(a, b, tile="128x64/64x64", stages=2, cluster=2, strips=1, parts=1)
        outcome = "NaN" if np.isnan(result).any() else "nothing"
    except tvmops.Error as error:
        outcome = str(error)
    assert re.search(report, outcome)


def test_only_the_standard_bundle_holds_instructions_that_no_card_has_run(command, tmp_path):
    graph = tvmops.trace(ops.matmul, *[Spec((2048, 2048), "float16")] * 2)
    machine = Machine(resolve_target("cuda:sm_90"), 1)
    (call,) = plan_for(graph, machine).calls
    offered = alternatives(default_schedule(call.kernel, machine).template)
    assert "warpgroups" not in [template.name for template in offered]
    only = "--only 'knobs tensor cores, turned'"
    assert command(f"bundle --standard {only} --target cuda-sim -o {tmp_path}/b")[0] == 0
    jobs = json.loads((tmp_path / "b/manifest.json").read_text())["jobs"]
    assert [job["kernel"]["template"] for job in jobs] == ["tensor_cores", "warpgroups"]
    assert subprocess.run([sys.executable, tmp_path / "b/run.py"], check=False).returncode == 0


def test_the_simulator_holds_a_block_to_its_architectures_shared_memory(monkeypatch, rng):
    a = small_integers(rng, "float16", 256, 256)
    graph, knobs = (
        tvmops.trace(ops.matmul, a, a),
        {"tile": "128x256/64x64", "depth": 64, "stages": 3},
    )
    monkeypatch.setattr(Gpu, "shared_bytes", 227 << 10)
    assert program_with(graph, "tensor_cores", target="cuda-sim:sm_80", **knobs)(a, a).any()
    with pytest.raises(tvmops.Error, match="at most 101376 bytes of shared memory, not 156672"):
        program_with(graph, "tensor_cores", target="cuda-sim:sm_86", **knobs)(a, a)
