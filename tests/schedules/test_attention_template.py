"""Attention is one kernel however it is spelt, and right under all knobs and for any values."""

import random
import re

import numpy as np
import pytest
from building import templates, with_sampled_knobs
from comparing import assert_close, normal, widened
from hosts import TARGETS
from hypothesis import given, settings
from hypothesis import strategies as st
from levels import seeds
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.linking.assembly import assemble
from tvmops.compiler.objects import cached_object
from tvmops.compiler.scheduling import default_schedule
from tvmops.core.targets import resolve_target
from tvmops.schedules.emit.codegen import generate
from tvmops.schedules.template import Machine

attend = ops.scaled_dot_product_attention


def exported(lib, q, k, v, mask):
    """From [batch, position, head, feature], and back, with a mask for each key."""
    q, k, v = (lib.swapaxes(x, axis1=1, axis2=2) for x in (q, k, v))
    scores = q @ lib.swapaxes(k, axis1=2, axis2=3) / 5.5 + mask
    powers = lib.exp(scores - lib.max(scores, axis=-1, keepdims=True))
    return lib.swapaxes(powers / lib.sum(powers, axis=-1, keepdims=True) @ v, axis1=1, axis2=2)


def normalised_last(lib, q, keys_last, v):
    scores = q @ keys_last * 0.25
    powers = lib.exp(scores - lib.max(scores, axis=-1, keepdims=True))
    return powers @ v / lib.sum(powers, axis=-1, keepdims=True)


def capped(lib, q, k, v):
    """No softmax: the passes between the products may be any."""
    powers = lib.exp(lib.tanh(q @ lib.swapaxes(k, axis1=-1, axis2=-2) / 8) * 3)
    return powers / (lib.sum(powers, axis=-1, keepdims=True) + 1) @ v + 1


def built_in(**attrs):
    return lambda lib, *arrays: (attend if lib is ops else attend.reference)(*arrays, **attrs)


def heads(m, n, d, e):
    return [(3, m, d), (3, n, d), (3, n, e)]


# Each spelling, with its inputs' shapes from the queries, keys, features and channels.
SPELLINGS = {
    "plain": (built_in(), heads),
    "causal": (built_in(is_causal=True), heads),
    "biased": (built_in(is_causal=True), lambda m, n, d, e: [*heads(m, n, d, e), (m, n)]),
    "grouped": (
        built_in(is_causal=True, enable_gqa=True),
        lambda m, n, d, e: [(4, m, d), (2, n, d), (2, n, e)],
    ),
    "exported": (
        exported,
        lambda m, n, d, e: [(2, m, 3, d), (2, n, 3, d), (2, n, 3, e), (2, 1, 1, n)],
    ),
    "normalised_last": (normalised_last, lambda m, n, d, e: [(m, d), (d, n), (n, e)]),
    "capped": (capped, heads),
}


def traced(name, *sizes, dtype="float32"):
    function, shapes = SPELLINGS[name]
    specs = [Spec(shape, dtype) for shape in shapes(*sizes)]
    return tvmops.trace(lambda *values: function(ops, *values), *specs)


def expected(name, arrays):
    with np.errstate(all="ignore"):
        return SPELLINGS[name][0](np, *map(widened, arrays))


def only_schedule(graph, target="llvm"):
    (call,) = plan(graph).calls
    return default_schedule(call.kernel, Machine(resolve_target(target), 1))


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_one_kernel(name):
    assert templates(traced(name, 50, 70, 24, 40)) == ["attention"]


@settings(max_examples=15)
@given(st.sampled_from(list(SPELLINGS)), st.tuples(*[st.integers(8, 300)] * 4))
def test_any_sizes_are_one_kernel(name, sizes):
    assert templates(traced(name, *sizes)) == ["attention"]


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_spelling_stores_its_scores_on_a_gpu(name, rng):
    graph = traced(name, 70, 90, 24, 40)
    program = tvmops.compile(graph, "cuda-sim")
    assert {kernel.template for kernel in program.kernels} == {"attention"}
    arrays = [normal(rng, *spec.shape) for spec in graph.inputs.values()]
    assert_close(program(*arrays), expected(name, arrays))


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("seed", seeds(1, 3, 9))
def test_sampled_knobs_are_right_on_ragged_shapes(name, seed, tmp_path):
    chance, turn = random.Random(f"{name} {seed}"), seed + list(SPELLINGS).index(name)
    sizes = [
        chance.randint(low, chance.choice([high // 4, high]))
        for low, high in [(4, 130), (8, 300), (2, 50), (2, 90)]
    ]
    graph, rng = traced(name, *sizes), np.random.default_rng(seed)
    target, threads = TARGETS[turn % len(TARGETS)], chance.randint(1, 3)
    run = with_sampled_knobs(graph, target, threads, chance, tmp_path / "kernel.so")
    arrays = [normal(rng, *spec.shape) for spec in graph.inputs.values()]
    assert_close(*run(*arrays), expected(name, arrays))


@pytest.mark.parametrize("name", ["causal", "exported"])
def test_values_that_are_not_finite_spread_as_in_numpy(name, rng):
    """Also from a key that the causal mask hides, where tiles are otherwise skipped."""
    graph = traced(name, 150, 150, 8, 5)
    program = tvmops.compile(graph, threads=1)
    for which in range(len(graph.inputs)):
        for value in (np.nan, np.inf, -np.inf):
            arrays = [normal(rng, *spec.shape) for spec in graph.inputs.values()]
            arrays[which].flat[[9, -9]] = value
            assert_close(program(*arrays), expected(name, arrays))


def test_a_hidden_score_that_overflows_is_not_skipped(rng):
    q, k, v = normal(rng, 3, 3, 150, 8)
    q[0, 2], k[0, -1] = 1e25, 1e25
    assert np.isnan(attend(q, k, v, is_causal=True)[0, 2]).all()


def test_a_query_that_sees_no_key_gives_zeros(rng):
    (q, k, v), mask = normal(rng, 3, 2, 40, 8), rng.random((40, 40)) < 0.5
    mask[[0, 17]] = False
    assert templates(tvmops.trace(attend, q, k, v, mask)) == ["attention"]
    result = attend(q, k, v, mask)
    assert not result[:, [0, 17]].any()
    assert_close(result, attend.reference(*map(widened, (q, k, v, mask))))


def test_tiles_are_skipped_only_where_the_score_is_surely_minus_infinity():
    assert only_schedule(traced("causal", 90, 90, 8, 8)).template.form.visible is not None
    assert only_schedule(traced("grouped", 90, 90, 8, 8)).template.form.visible is not None
    assert only_schedule(traced("biased", 90, 90, 8, 8)).template.form.visible is None


@pytest.mark.parametrize(("offset", "fill"), [(40, -np.inf), (-30, -np.inf), (-30, -9.0)])
def test_a_causal_mask_by_hand_with_any_offset(offset, fill, rng):
    """Below the diagonal, the first queries see nothing. A finite fill hides nothing exactly."""

    def function(lib, q, k, v):
        scores = q @ k.T * 0.5
        scores = lib.where(lib.tril(lib.ones_like(scores), k=offset) == 0, fill, scores)
        return (ops.softmax if lib is ops else ops.softmax.reference)(scores) @ v

    q, k, v = normal(rng, 3, 200, 6)
    graph = tvmops.trace(lambda *values: function(ops, *values), q, k, v)
    assert (only_schedule(graph).template.form.visible is None) == np.isfinite(fill)
    with np.errstate(invalid="ignore"):
        wanted = function(np, *map(widened, (q, k, v)))
    assert_close(tvmops.compile(graph, threads=2)(q, k, v), wanted)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_other_types_are_fused(dtype, rng):
    graph = traced("causal", 30, 70, 8, 9, dtype=dtype)
    arrays = [normal(rng, *spec.shape).astype(dtype) for spec in graph.inputs.values()]
    assert templates(graph)[-1] == "attention"
    assert_close(tvmops.compile(graph, threads=1)(*arrays), expected("causal", arrays))


def test_memory_grows_linearly_with_length():
    def memory(length):
        graph = traced("causal", length, length, 16, 16)
        schedule = only_schedule(graph)
        main = assemble(plan(graph), {schedule.template.kernel: cached_object(schedule)}).main
        return main.arena_bytes + main.scratch_bytes

    assert memory(16384) <= 4 * memory(4096) < 4096 * 4096


@pytest.mark.parametrize("cpu", ["haswell", "skylake-avx512", "neoverse-n1"])
def test_the_products_spill_no_vector(cpu):
    schedule = only_schedule(traced("plain", 96, 128, 64, 64), f"llvm:{cpu}")
    (phase,) = schedule.template.phases(schedule.knobs)
    code = generate({"phase": phase.function}, schedule.template.machine.target).inspect_source(
        "asm"
    )
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", code, re.M | re.S)
    products = [
        body
        for _, body in loops
        if len(re.findall("vfmadd|fmla", body)) >= 8 and not re.search("vpsll|shl", body)
    ]
    assert len(products) >= 2
    for line in (line for body in products for line in body.splitlines()):
        assert not (re.search(r"\(%rsp\)|\[sp", line) and re.search(r"%[xyz]mm|\b[qv]\d", line))
