"""Products of bytes are exact for each mix of signs, on each vector width, under any knobs."""

import random

import numpy as np
import pytest
from forcing import forced, sampled
from hosts import EMULATED, TARGETS
from levels import seeds
from planning import plan
from wide_vectors import like_avx512

import tvmops
from tvmops import Sample, ops
from tvmops.compiler.rewrites.centred_products import centred_convolution, centred_matmul
from tvmops.core.targets import resolve_target
from tvmops.graph.graph import constant
from tvmops.harness import check_op
from tvmops.ops.convolution import numpy_convolve
from tvmops.schedules.cpu.catalogue import template_for
from tvmops.schedules.template import Machine

SIGNS = [("uint8", "int8"), ("int8", "uint8"), ("int8", "int8"), ("uint8", "uint8")]


def extreme_bytes(rng, dtype, shape):
    """Half are at the ends of the range, where a sum of two products overflows 16 bits."""
    limits = np.iinfo(dtype)
    wide = rng.integers(limits.min - 128, limits.max + 128, shape)
    return wide.clip(limits.min, limits.max).astype(dtype)


@pytest.mark.parametrize("seed", seeds(4, 12, 24))
def test_sampled_shapes_and_knobs_are_exact(seed, tmp_path):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    m, n, k = chance.randint(2, 40), chance.randint(2, 90), chance.randint(2, 75)
    k *= chance.choice([1, 4])  # whole words may be read where they lie
    batch, turned = chance.choice([(), (2,)]), chance.random() < 0.5
    a = extreme_bytes(rng, SIGNS[seed % 4][0], (*batch, m, k))
    b = extreme_bytes(rng, SIGNS[seed % 4][1], (n, k) if turned else (k, n))

    def product(a, b):
        return (a.astype("int32") @ (b.T if turned else b).astype("int32") + 7).astype("float64")

    given = (a, b)[: chance.randint(1, 2)]
    graph = tvmops.trace(lambda a, *rest: product(a, *rest or [constant(b)]), *given)
    machine = Machine(resolve_target(TARGETS[seed % len(TARGETS)]), chance.randint(1, 3))
    run = forced(
        graph, machine, "byte_product", lambda t: sampled(t, chance), tmp_path / "kernel.so"
    )
    np.testing.assert_array_equal(run(*given), product(a, b))


@pytest.mark.parametrize("seed", seeds(1, 4, 12))
def test_sampled_convolutions_are_exact(seed):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    channels, groups = chance.choice([3, 16, 21, 40]), chance.randint(1, 2)
    window = {"stride": chance.randint(1, 2), "dilation": chance.randint(1, 2), "groups": groups}
    window["padding"], (left, right) = chance.randint(0, 2), SIGNS[seed % 4]
    x = extreme_bytes(rng, left, (2, 9, 8, channels * groups))
    weight = extreme_bytes(rng, right, (19 * groups, channels, 3, chance.randint(1, 3)))
    zero = extreme_bytes(rng, left, (1,))

    def layer(x, zero):
        planes = x.transpose(0, 3, 1, 2)
        return centred_convolution(planes, zero, constant(weight), None, **window)

    program = tvmops.compile(tvmops.trace(layer, x, zero), TARGETS[seed % len(TARGETS)])
    assert {"byte_product", "crossed_product"} & {kernel.template for kernel in program.kernels}
    centred = x.transpose(0, 3, 1, 2).astype("int64") - zero
    np.testing.assert_array_equal(program(x, zero), numpy_convolve(centred, weight, **window))


@pytest.mark.parametrize("seed", seeds(2, 4, 24))
def test_crossed_products_are_exact(seed, tmp_path):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    (left, right), channels = SIGNS[seed % 4], chance.randint(12, 45)
    x, zero = extreme_bytes(rng, left, (2, 7, 6, channels)), extreme_bytes(rng, left, (1,))
    size, order = [1, 3, 2, 5, 3][seed % 5], (0, 3, 1, 2)
    if seed % 5 in (1, 3):  # as in a stem, the filter's rows lie along the image's
        x, channels, order = x[..., :3].transpose(order).copy(), 3, (0, 1, 2, 3)
    weight = extreme_bytes(rng, right, (chance.randint(9, 50), channels, size, size))
    window = {
        "stride": chance.randint(1, 2),
        "padding": max(seed % 2, size - 3),
        "dilation": 1,
        "groups": 1,
    }

    def layer(x):
        sums = centred_convolution(
            x.transpose(order), constant(zero), constant(weight), None, **window
        )
        return sums.transpose(0, 2, 3, 1).astype("float64")

    graph, machine = (
        tvmops.trace(layer, x),
        Machine(resolve_target(TARGETS[seed % len(TARGETS)]), 2),
    )
    if machine.cpu.architecture != "x86_64":
        pytest.skip("it is for x86")
    run = forced(graph, machine, "crossed_product", lambda t: sampled(t, chance), tmp_path / "k.so")
    expected = numpy_convolve(x.transpose(order).astype("int64") - zero, weight, **window)
    np.testing.assert_array_equal(run(x), expected.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("signs", "ends", "instruction"),
    [
        (SIGNS[0], (-64, 64), "pmaddubsw"),
        (SIGNS[0], (-64, 65), "pmaddwd"),
        (SIGNS[2], (-64, 64), "pmaddubsw"),
        (SIGNS[3], (0, 128), "pmaddubsw"),
        (SIGNS[1], (0, 129), "pmaddwd"),
    ],
)
def test_only_weights_that_cannot_saturate_are_multiplied_as_bytes(signs, ends, instruction, rng):
    a, b = extreme_bytes(rng, signs[0], (5, 40)), rng.choice(np.array(ends, signs[1]), (40, 19))
    graph = tvmops.trace(lambda a: centred_matmul(a, None, constant(b), None), a)
    (call,) = plan(graph).calls
    assert (
        template_for(call.kernel, Machine(resolve_target("llvm:haswell"), 1)).instruction
        == instruction
    )
    np.testing.assert_array_equal(tvmops.compile(graph, TARGETS[-1])(a), a.astype("int64") @ b)


@pytest.mark.parametrize("seed", seeds(2, 4, 16))
def test_the_schedules_for_avx512_with_and_without_vnni(seed, tmp_path, monkeypatch):
    chance, rng, (left, right) = (
        random.Random(seed),
        np.random.default_rng(seed),
        SIGNS[seed // 2 % 4],
    )
    a, b = extreme_bytes(rng, left, (9, 52)), extreme_bytes(rng, right, (52, 37)) >> (seed % 3 > 0)
    graph = tvmops.trace(lambda a: centred_matmul(a, None, constant(b), None).astype("float64"), a)
    machine = Machine(like_avx512(monkeypatch, vnni=seed % 2), 2)
    run = forced(graph, machine, "byte_product", lambda t: sampled(t, chance), tmp_path / "k.so")
    np.testing.assert_array_equal(run(a), a.astype("int64") @ b)


def test_a_long_sum_wraps_as_int32_does():
    a, b = np.full((4, 70000), 255, "uint8"), np.full((70000, 3), -128, "int8")
    graph = tvmops.trace(lambda a, b: a.astype("int32") @ b.astype("int32"), a, b)
    expected = (a.astype("int64") @ b).astype("int32")
    for target in TARGETS:
        np.testing.assert_array_equal(tvmops.compile(graph, target)(a, b), expected)


@pytest.mark.full
@pytest.mark.parametrize("target", [EMULATED, "cuda-sim"])
def test_each_mix_of_signs_on_other_machines(target, rng):
    samples = [
        Sample(extreme_bytes(rng, left, (9, k)), extreme_bytes(rng, right, (k, 21)))
        for (left, right), k in zip(SIGNS, (37, 7, 36, 20))
    ]

    @tvmops.op(reference=lambda a, b: a.astype("int32") @ b.astype("int32"), samples=samples)
    def widened_matmul(a, b):
        return ops.matmul(ops.cast(a, dtype="int32"), ops.cast(b, dtype="int32"))

    if (report := check_op(widened_matmul, target, checks="forward")).skipped:
        pytest.skip(report.skipped[0].detail)
    if target == EMULATED:
        (call,) = plan(tvmops.trace(widened_matmul, *samples[0].inputs)).calls
        assert template_for(call.kernel, Machine(resolve_target(target), 1)).name == "byte_product"
