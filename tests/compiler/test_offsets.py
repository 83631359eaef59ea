"""Many slices, or many inputs, need few kernels, and small ones."""

import numpy as np
import pytest
from building import templates
from comparing import assert_close, normal
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.planning.views import size_of
from tvmops.compiler.scheduling import default_schedule, tvm_version
from tvmops.core.targets import host
from tvmops.graph.graph import constant
from tvmops.records.log import store
from tvmops.records.record import Record
from tvmops.schedules.template import Machine

COUNT = 9
WEIGHTS = normal(np.random.default_rng(1), COUNT, 37, 37)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def kernels_of(graph):
    return {call.kernel for call in plan(graph).calls if not call.output.invariant}


def each_slice(function, *specs, count=COUNT):
    return tvmops.trace(lambda *xs: tuple(function(*xs, n) for n in range(count)), *specs)


def test_tanh_of_each_of_500_rows_is_one_kernel(rng):
    x = normal(rng, 500, 19)
    program = tvmops.compile(each_slice(lambda x, n: ops.tanh(x[n]), x, count=500))
    assert [kernel.calls for kernel in program.kernels] == [500]
    assert_close(np.stack(program(x)), np.tanh(x.astype("float64")))


SLICES = {
    "columns": lambda m, x, n: m.tanh(x[:, n]),
    "two_offsets": lambda m, x, n: x[n] * x[(n * 2 + 1) % 4 + COUNT],
    "reversed": lambda m, x, n: x[n, ::-1] + 1,
    "sums": lambda m, x, n: m.sum(x[n], axis=0),
    "rows": lambda m, x, n: (softmax if m is np else ops.softmax)(x[n]),
    "products": lambda m, x, n: x[n] @ m.transpose(x[n + 1]),
}


@pytest.mark.parametrize("name", SLICES)
def test_slices_of_any_kind_share_their_kernels(name, rng):
    x, function = normal(rng, 13, 11, 37), SLICES[name]
    program = tvmops.compile(each_slice(lambda x, n: function(ops, x, n), x))
    assert [kernel.calls for kernel in program.kernels] == [COUNT]
    for n, result in enumerate(program(x)):
        assert_close(result, function(np, x.astype("float64"), n))


def test_each_slice_of_a_constant_is_packed_for_itself(rng):
    x = normal(rng, COUNT, 5, 37)

    def model(x):
        weights = constant(WEIGHTS)
        return tuple(x[n] @ weights[n] for n in range(COUNT))

    program = tvmops.compile(tvmops.trace(model, x))
    assert len(program.kernels) == 1
    assert_close(np.stack(program(x)), x.astype("float64") @ WEIGHTS)


def test_slices_of_a_loop_s_row_and_of_its_invariant_share_a_kernel(rng):
    def model(rows, w):
        def step(carry, row):
            for n in range(COUNT):
                carry = ops.tanh(carry @ w[n] + row[n])
            return carry, carry

        return tvmops.scan(step, rows[0, 0] * 0, rows)[0]

    rows, w = normal(rng, 3, COUNT, 2, 37), WEIGHTS / 8
    expected = np.zeros((2, 37))
    for row in rows:
        for n in range(COUNT):
            expected = np.tanh(expected @ w[n] + row[n])
    program = tvmops.compile(tvmops.trace(model, rows, w))
    assert max(kernel.calls for kernel in program.kernels) == COUNT
    assert_close(program(rows, w), expected, 64)


def test_on_a_gpu_a_shared_kernel_s_buffers_stay_aligned(rng):
    x = normal(rng, 20, 6)
    graph = each_slice(lambda x, n: ops.tanh(x[n]), x, count=20)
    program = tvmops.compile(graph, "cuda-sim")
    assert len(program.kernels) == 2
    assert all(start % 4 == 0 for call in plan(graph, "cuda").calls for start in call.starts)
    assert_close(np.stack(program(x)), np.tanh(x.astype("float64")))


def test_the_record_of_one_slice_applies_to_the_shared_kernel(tmp_path, rng):
    x = normal(rng, COUNT, 300)
    (alone,) = kernels_of(tvmops.trace(lambda x: ops.tanh(x[3]), x))
    template = default_schedule(alone, Machine(host(), 1)).template
    about = {"workload": "tanh", "target": host().name, "threads": 1, "tvm": tvm_version()}
    knobs = template.default() | {"vectors": 4}
    schedule = {"template": template.name, "template_version": template.version, "knobs": knobs}
    store(Record(key=alone.key, microseconds=1, error=0, **about, **schedule), tmp_path)
    program = tvmops.compile(each_slice(lambda x, n: ops.tanh(x[n]), x), threads=1, logs=tmp_path)
    assert [(kernel.tuned, kernel.calls) for kernel in program.kernels] == [(True, COUNT)]
    assert_close(np.stack(program(x)), np.tanh(x.astype("float64")))


def test_a_concat_of_1000_inputs_has_few_and_small_kernels():
    kernels = kernels_of(tvmops.trace(ops.concat, *[Spec((4, 16))] * 1000))
    assert sum(size_of(stage.body) for kernel in kernels for stage in kernel.stages) < 1000


def test_many_inputs_of_mixed_types_and_sizes_are_joined_in_order(rng):
    xs = [rng.integers(0, 99, (2, n % 4), "int8" if n < 90 else "uint8") for n in range(180)]
    np.testing.assert_array_equal(ops.concat(*xs, axis=1), np.concatenate(xs, 1), strict=True)


def test_the_gradient_of_a_long_stack_is_one_kernel(rng):
    graph = tvmops.trace(lambda *xs: ops.stack(*xs, axis=1), *[Spec((3, 5))] * 150)
    program, seed = tvmops.compile(tvmops.vjp(graph)), normal(rng, 3, 150, 5)
    assert len(program.kernels) == 1
    np.testing.assert_array_equal(np.stack(program(*normal(rng, 150, 3, 5), seed), 1), seed)


@pytest.mark.parametrize("gate", [lambda v: v, ops.silu], ids=["plain", "silu"])
def test_one_row_of_a_gated_layer_is_multiplied_as_two_rows_are(gate, rng):
    a, b, c = normal(rng, 576, 1536), normal(rng, 576, 1536), normal(rng, 1536, 576)
    for rows in (1, 2):
        graph = tvmops.trace(lambda x: (gate(x @ a) * (x @ b)) @ c, Spec((rows, 576)))
        assert templates(graph) == ["contraction"] * 3
