"""Narrow weights are read as they are stored, and give float64's product on every target."""

import random

import ml_dtypes
import numpy as np
import pytest
from comparing import assert_close, normal
from forcing import forced, sampled
from hosts import EMULATED, TARGETS
from levels import seeds
from narrow_weights import Weights, assert_product, held_bytes
from planning import plan
from tvm import te
from wide_vectors import like_avx512

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.compiler.scheduling import default_schedule
from tvmops.core.targets import resolve_target
from tvmops.graph.graph import constant
from tvmops.harness import check_graph
from tvmops.schedules.template import Machine


def drawn(chance, rng):
    bits, block = chance.choice([2, 4, 4, 8]), chance.choice([16, 32, 64, 20])
    n, k = chance.randint(33, 90), 16 * chance.randint(3, 9)
    scales = chance.choice(["float32", "float16"])
    return Weights(rng, n, k, bits, block, chance.random() < 0.5, scales), k


@tvmops.op
def in_bytes(x, steps, weights):
    k, block = te.reduce_axis((0, x.shape[1])), x.shape[1] // steps.shape[1]
    return te.compute(
        (x.shape[0], weights.shape[0]),
        lambda i, j: te.sum(
            x[i, k].astype("float32") * steps[i, k // block] * weights[j, k], axis=k
        ),
    )


def extreme_activations(rng, m, k):
    x = rng.integers(-256, 256, (m, k)).clip(-128, 127).astype("int8")
    x[0], x[2::3] = -128, 127
    return x, rng.uniform(0.5, 1, (m, k // 16)).astype("float32")


@pytest.mark.parametrize("seed", seeds(3, 6, 36))
def test_sampled_shapes_and_knobs_in_floats(seed, tmp_path):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    weights, k = drawn(chance, rng)
    x = normal(rng, [1, 5, 23][seed % 3], k)
    machine = Machine(resolve_target(TARGETS[seed // 2 % len(TARGETS)]), chance.randint(1, 3))
    graph = tvmops.trace(weights.times, x)
    run = forced(graph, machine, "narrow_product", lambda t: sampled(t, chance), tmp_path / "k.so")
    assert_product(run(x), x, weights.values)


@pytest.mark.parametrize("seed", seeds(3, 6, 36))
def test_sampled_shapes_and_knobs_in_bytes(seed, tmp_path):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    weights, k = drawn(chance, rng)
    x, steps = extreme_activations(rng, [1, 6, 23][seed % 3], k)
    machine = Machine(resolve_target(TARGETS[seed // 2 % len(TARGETS)]), chance.randint(1, 3))
    graph = tvmops.trace(lambda x, steps: in_bytes(x, steps, weights.traced()), x, steps)
    run = forced(graph, machine, "narrow_product", lambda t: sampled(t, chance), tmp_path / "k.so")
    assert_product(run(x, steps), x * steps.astype("float64").repeat(16, 1), weights.values)


@pytest.mark.parametrize("seed", seeds(2, 4, 24))
def test_the_schedules_for_avx512_with_and_without_vnni(seed, tmp_path, monkeypatch):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    weights, k = drawn(chance, rng)
    x, steps = extreme_activations(rng, [7, 1, 23][seed % 3], k)
    machine = Machine(like_avx512(monkeypatch, vnni=seed % 2), 2)
    graph = tvmops.trace(lambda x, steps: in_bytes(x, steps, weights.traced()), x, steps)
    run = forced(graph, machine, "narrow_product", lambda t: sampled(t, chance), tmp_path / "k.so")
    assert_product(run(x, steps), x * steps.astype("float64").repeat(16, 1), weights.values)


def test_one_packed_copy_serves_any_number_of_rows(rng):
    weights = Weights(rng, 160, 96)
    graph = tvmops.trace(weights.times, Spec((Dim("rows"), 96)))
    assert held_bytes(graph) == weights.nbytes
    program = tvmops.compile(graph, threads=2)
    for rows in (1, 0, 2, 5, 8, 9, 70):
        assert_product(program(x := normal(rng, rows, 96)), x, weights.values)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "int8"])
def test_halves_and_bytes_with_a_scale_for_each_channel_are_not_widened(dtype, rng):
    stored, scales, x = (
        (normal(rng, 70, 48) * 30).astype(dtype),
        normal(rng, 48),
        normal(rng, 3, 70),
    )
    graph = tvmops.trace(lambda x: x @ (constant(stored).astype("float32") * scales), x)
    assert held_bytes(graph) <= stored.nbytes * 72 / 70 + scales.nbytes
    assert_product(tvmops.compile(graph)(x), x, (stored.astype("float64") * scales).T)


@pytest.mark.parametrize("narrow", [True, False])
def test_a_table_that_is_also_multiplied_by_is_held_once(narrow, rng):
    weights, tokens = Weights(rng, 2400, 64), np.array([0, 2399, 17, -2])
    floats = weights.values.astype("float32")

    def tied(tokens):
        table = weights.traced() if narrow else constant(floats)
        rows = ops.take(table, tokens, axis=0)
        return rows, ops.linear(ops.relu(rows), table)

    graph = tvmops.trace(tied, tokens)
    assert held_bytes(graph) <= 1.02 * (weights.nbytes if narrow else floats.nbytes)
    rows, logits = tvmops.compile(graph)(tokens)
    np.testing.assert_array_equal(rows, floats[tokens])
    assert_product(logits, rows.clip(0), weights.values)


def test_a_tied_table_may_be_read_at_constant_rows_and_inside_its_own_product(rng, tmp_path):
    table, tokens, prefix = normal(rng, 160, 160), np.array([5, 159, 0]), np.array([1, 2, 3])

    def tied(tokens):
        weights = constant(table)
        rows = ops.take(weights, tokens, axis=0) * ops.tanh(
            ops.take(weights, constant(prefix), axis=0)
        )
        return ops.linear(rows, weights) + ops.take(weights, tokens, axis=0)

    graph, chance = tvmops.trace(tied, tokens), random.Random(0)
    machine = Machine(resolve_target("llvm"), 1)
    run = forced(graph, machine, "contraction", lambda t: sampled(t, chance), tmp_path / "k.so")
    wide = table.astype("float64")
    assert_close(run(tokens), wide[tokens] * np.tanh(wide[prefix]) @ wide.T + wide[tokens])


@pytest.mark.parametrize("rows", [1, Dim("rows")], ids=["fixed", "open"])
def test_one_row_of_floats_reads_large_weights_in_streams(rows, rng):
    weights = normal(rng, 523, 1037)
    program = tvmops.compile(tvmops.trace(lambda x: x @ weights, Spec((rows, 523))), threads=2)
    for count in (1, 0, 2)[: 1 if type(rows) is int else 3]:
        assert_product(program(x := normal(rng, count, 523)), x, weights.T)


@pytest.mark.full
@pytest.mark.parametrize("target", [EMULATED, "cuda-sim"])
def test_other_machines_are_right_at_the_extreme_codes_and_widen_nothing(target, rng):
    nibbles, whole = Weights(rng, 48, 64), Weights(rng, 48, 64, bits=8, zeros=True)
    x, steps = extreme_activations(rng, 9, 64)

    def products(x, steps, floats):
        exact = [in_bytes(x, steps, each.traced()) for each in (nibbles, whole)]
        return *exact, nibbles.times(floats), nibbles.times(floats[:1])

    inputs = [x, steps, normal(rng, 9, 64)]
    graph = tvmops.trace(products, *inputs)
    if (report := check_graph(graph, target, inputs=inputs)).skipped:
        pytest.skip(report.skipped[0].detail)
    assert held_bytes(tvmops.trace(nibbles.times, inputs[2]), target) == nibbles.nbytes


@pytest.mark.parametrize("rows", [32, Dim("m", max=16)])
def test_many_rows_keep_the_knobs_that_stored_records_have(rows, rng):
    w = rng.standard_normal((32, 32)).astype("float16")
    graph = tvmops.trace(
        lambda x: ops.linear(x, ops.cast(constant(w), dtype="float32")), Spec((rows, 32))
    )
    machine = Machine(resolve_target("llvm"), 2)
    template = default_schedule(plan(graph).calls[-1].kernel, machine).template
    stored = {"tile", "panels", "block_rows", "block_depth", "order", "pack", "unroll", "prefetch"}
    stored |= {"rows", "vectors", "tasks"} if isinstance(rows, Dim) else set()
    assert (template.name, template.version, set(template.space())) == ("narrow_product", 1, stored)
    assert template.accepts(template.default())
    x = rng.standard_normal((13 if isinstance(rows, Dim) else rows, 32), "float32")
    assert_close(tvmops.compile(graph, threads=2)(x), x.astype("float64") @ w.astype("float64").T)
