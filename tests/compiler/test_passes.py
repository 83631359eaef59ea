"""What the graph passes remove, fold and fuse, and that the results stay right."""

import functools
import itertools

import numpy as np
import pytest
from comparing import assert_close, normal, widened
from hypothesis import given
from hypothesis import strategies as st

import tvmops
from tvmops import Spec, ops
from tvmops.compiler import objects
from tvmops.compiler.backends.cpu import backend
from tvmops.compiler.build import build
from tvmops.compiler.linking.arena import plan_arena
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import default_schedule, for_each
from tvmops.graph.graph import constant
from tvmops.ir.kernel import buffer


def compiled(function, *arrays):
    return tvmops.compile(tvmops.trace(function, *arrays), threads=1)


def calls(program):
    return sum(kernel.calls for kernel in program.kernels)


def library(function, *arrays):
    graph = tvmops.trace(function, *arrays)
    return build(graph, machine_for(graph, "llvm", 1), for_each(default_schedule)).library


def test_work_on_constants_is_done_when_compiling(rng):
    x, w = normal(rng, 9), normal(rng, 9, 9)
    program = compiled(lambda v: v + ops.sum(constant(w) @ constant(w), axis=0), x)
    assert [kernel.template for kernel in program.kernels] == ["elementwise"]
    assert_close(program(x), x + (widened(w) @ w).sum(0))


def test_dead_and_duplicate_work_is_dropped(rng):
    x, w = normal(rng, 9, 9), normal(rng, 9, 9)

    def wasteful(v):
        ops.softmax(v @ v)
        return v @ w + v @ w.copy()

    program = compiled(wasteful, x)
    assert calls(program) == 1
    assert_close(program(x), 2 * widened(x) @ w)


@pytest.mark.parametrize(
    ("layer", "shapes", "folds"),
    [
        (ops.conv2d, [(2, 3, 7, 7), (5, 3, 3, 3), (5,)], True),
        (ops.conv2d, [(2, 3, 7, 7), (5, 3, 3, 3)], True),
        (ops.conv2d, [(3, 7, 7), (5, 3, 3, 3)], False),
        (ops.linear, [(4, 3), (5, 3), (5,)], True),
        (ops.linear, [(4, 5, 3), (5, 3), (5,)], False),
    ],
)
def test_batch_norm_folds_into_the_weights_of_its_channels(rng, layer, shapes, folds):
    x, *weights = (normal(rng, *shape) for shape in shapes)
    mean, gain, shift = normal(rng, 3, 5)
    variance = rng.uniform(0.5, 2, 5).astype("float32")
    program = compiled(lambda v: ops.batch_norm(layer(v, *weights), mean, variance, gain, shift), x)
    y = np.moveaxis(widened(layer(x, *weights)), 1, -1)
    expected = (y - mean) / np.sqrt(widened(variance) + 1e-5) * gain + shift
    assert_close(program(x), np.moveaxis(expected, -1, 1))
    assert any("batch_norm" in kernel.workload for kernel in program.kernels) != folds


def test_shared_weights_are_packed_once_and_not_kept(rng):
    x, w = normal(rng, 40, 70), normal(rng, 70, 70)
    built = library(lambda a, b: (a @ w, b @ w), x, x)
    assert built.constants == built.folded and len(built.folded) == 1


def test_bias_and_activation_join_the_product(rng):
    x, w, bias = normal(rng, 20, 30), normal(rng, 30, 40), normal(rng, 40)
    program = compiled(lambda v: ops.relu(v @ w + bias), x)
    assert [(kernel.template, kernel.calls) for kernel in program.kernels] == [("contraction", 1)]
    assert_close(program(x), np.maximum(widened(x) @ w + bias, 0))


def test_a_layer_norm_in_pieces_is_one_kernel(rng):
    def norm(lib, x):
        centred = x - lib.mean(x, axis=-1, keepdims=True)
        return centred / lib.sqrt(lib.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)

    x = normal(rng, 3, 7, 50)
    program = compiled(functools.partial(norm, ops), x)
    assert calls(program) == 1
    assert_close(program(x), norm(np, widened(x)))


def test_a_gelu_in_pieces_joins_the_product(rng):
    def gelu(lib, x):
        return 0.5 * x * (1 + lib.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))

    x, w = normal(rng, 20, 30), normal(rng, 30, 40)
    program = compiled(lambda v: gelu(ops, v @ w), x)
    assert calls(program) == 1
    assert_close(program(x), gelu(np, widened(x) @ w))


def test_reshapes_are_free(rng):
    x, w = normal(rng, 2, 3, 20), normal(rng, 10, 8)
    program = compiled(lambda v: (v.reshape(12, 10) @ w).reshape(4, 2, 12), x)
    assert calls(program) == 1
    assert_close(program(x), (widened(x).reshape(12, 10) @ w).reshape(4, 2, 12))


def test_a_chain_of_layers_reuses_two_buffers(rng):
    x, w = normal(rng, 32, 32), normal(rng, 32, 32)
    built = library(lambda v: functools.reduce(ops.matmul, [w] * 10, v), x)
    assert built.main.arena_bytes == 2 * x.nbytes


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(0, 11), st.integers(0, 11))))
def test_buffers_that_are_live_together_never_overlap(uses):
    spans = {buffer(f"b{n}", size, "float32"): sorted(ends) for n, (size, *ends) in enumerate(uses)}
    offsets, total = plan_arena([[b for b in spans if n in spans[b]] for n in range(12)])
    assert all(offsets[b] % 64 == 0 and offsets[b] + b.nbytes <= total for b in spans)
    for a, b in itertools.combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


def test_a_graph_of_2000_nodes_compiles(rng):
    def deep(x):
        return functools.reduce(lambda v, _: v * 3 + x, range(1000), x)

    x = rng.integers(-9, 9, 37, "int32")
    assert_close(compiled(deep, x)(x), deep(x))


def test_the_maximum_of_150_inputs_compiles(rng):
    xs = normal(rng, 150, 19)
    assert_close(compiled(lambda *vs: functools.reduce(ops.maximum, vs), *xs)(*xs), xs.max(0))


def test_a_value_used_twice_at_every_level_compiles(rng):
    def smoothed(x):
        return functools.reduce(lambda v, _: v[1:] + v[:-1], range(24), x)

    x = rng.integers(-9, 9, 40)
    assert_close(compiled(smoothed, x)(x), smoothed(x))


def test_a_chain_of_lookups_compiles(rng):
    def chased(lib, x):
        return functools.reduce(lambda v, _: lib.take(x, v), range(20), x)

    x = rng.permutation(5)
    assert_close(compiled(functools.partial(chased, ops), x)(x), chased(np, x))


def test_a_chain_of_reshapes_and_transposes_compiles(rng):
    def shuffled(x):
        return functools.reduce(lambda v, _: v.reshape(6, 35).T.reshape(10, 21).T, range(12), x)

    x = normal(rng, 210)
    assert_close(compiled(shuffled, x)(x), shuffled(x))


def test_a_second_compile_builds_nothing(monkeypatch):
    def fresh():
        return compiled(lambda v: ops.sum(v * 3, axis=0), Spec((5, 11), "float32"))

    fresh()
    monkeypatch.setattr(objects, "build_object", None)
    monkeypatch.setattr(backend, "link_library", None)
    assert_close(fresh()(np.ones((5, 11), "float32")), np.full(11, 15))
