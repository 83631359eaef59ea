"""Each operator's samples with open axes: built once, and run at many sizes between guard pages.

The oracle is the float64 evaluation of the operator, traced again with fixed sizes. An open build
must refuse just the sizes that the fixed one refuses, and report the same bad indices.
"""

import math
import zlib

import numpy as np
import pytest
from hosts import EMULATED
from levels import one_in
from open_builds import (
    AWKWARD,
    SIMULATED,
    assert_as_static,
    assert_open_matches_static,
    open_program,
    run_fenced,
)

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.core.dtypes import FLOATS
from tvmops.core.errors import BadIndex, BadSize, BadValue
from tvmops.graph.evaluation import evaluate_graph
from tvmops.graph.open_samples import open_sample
from tvmops.graph.registry import built_in
from tvmops.graph.resizing import accepts
from tvmops.harness.cases import SampleGraphs
from tvmops.harness.inputs.positions import reads_in_range
from tvmops.harness.inputs.samples import dtypes_for

OPERATORS = [op for _, op in sorted(built_in().items())]
QUICK = ("argmax", "take", "var")
MOST_POINTS = 6000
"""The product of a case's `Dim`s."""


def size_choices(dims, rng, draws):
    """The sample's own sizes, 0 and 1 for each `Dim` in turn, and random ones."""
    usual = {dim.name: dim.typical for dim in dims}
    yield usual
    yield from (usual | {name: n} for name in usual for n in (0, 1))
    for _ in range(draws):
        values = {name: int(rng.choice(AWKWARD[1:])) for name in usual}
        while math.prod(values.values()) > MOST_POINTS:
            name = rng.choice(list(values))
            values[name] = (values[name] + 1) // 2
        yield values


def compare(program, static, arrays):
    try:
        with np.errstate(all="ignore"):
            expected = evaluate_graph(static, arrays)
    except BadIndex:
        with pytest.raises(BadIndex):
            run_fenced(program, arrays)
        return
    assert_as_static(program, static, arrays, expected)


def sweep(op, backward=False, draws=5, **options):
    """Returns how many runs it compared."""
    rng, dtype, runs = np.random.default_rng(zlib.crc32(op.name.encode())), dtypes_for(op)[0], 0
    derived = gradient_of if backward else lambda graph: graph
    for sample in op.samples:
        opened = open_sample(op, sample, dtype)
        if opened is None or (graph := derived(opened.graph)) is None:
            continue
        program = open_program(graph, **options)
        for values in size_choices(opened.dims, rng, draws):
            print(opened.sample, values)  # shown if the test fails
            given = opened.at(values).arrays(dtype, rng)
            arrays = [array for array in given if array is not None]
            try:
                static = tvmops.trace(op, *given, **sample.attrs)
            except BadValue:
                assert not accepts(opened.graph, values)
                if not backward:
                    with pytest.raises(BadSize):
                        run_fenced(program, arrays)
                continue
            assert accepts(opened.graph, values)
            if backward and not reads_in_range(static, arrays):
                continue  # a fixed gradient that is empty checks nothing
            static = derived(static)
            upstream = list(static.inputs.values())[len(arrays) :]
            arrays += [rng.standard_normal(spec.shape).astype(spec.dtype) for spec in upstream]
            compare(program, static, arrays)
            runs += 1
    return runs


def gradient_of(graph):
    wrt = [name for name, spec in graph.inputs.items() if spec.dtype in FLOATS]
    has_floats = any(spec.dtype in FLOATS for spec in graph.outputs.values())
    return tvmops.vjp(graph, wrt) if wrt and has_floats else None


def opens(op):
    """Not those whose samples have no shape to open: the last test has them."""
    return op.name not in (
        *("arange", "eye", "full", "ones", "zeros", "random_normal", "random_uniform"),
        *("broadcast_to", "csr_to_dense"),
    )


OPENING = list(filter(opens, OPERATORS))


@pytest.mark.parametrize(
    "op",
    [pytest.param(built_in()[name], id=name) for name in QUICK]
    + one_in(6, [op for op in OPENING if op.name not in QUICK]),
)
def test_one_build_matches_fixed_sizes(op):
    assert sweep(op)


def has_gradient(op):
    return SampleGraphs(op, op.samples[0], dtypes_for(op)[0]).has_gradient


@pytest.mark.parametrize("op", one_in(12, OPENING, 1))
def test_one_build_of_the_gradient_matches_fixed_sizes(op):
    assert not has_gradient(op) or sweep(op, backward=True, draws=3)


@pytest.mark.parametrize("target", [EMULATED, SIMULATED])
@pytest.mark.parametrize("op", one_in(40, OPENING, 2))
def test_other_targets_match_in_both_directions(op, target):
    assert sweep(op, draws=2, target=target)
    assert not has_gradient(op) or sweep(op, backward=True, draws=1, target=target)


def test_operators_that_take_their_shape_as_an_attribute():
    def filled(x):
        n, m = x.shape
        ones = ops.ones((n, m)) + ops.zeros((m,)) + ops.full((n, 1), m, dtype="float32")
        return ones + ops.eye(n, m), ops.arange(1, n * m, 3), ops.broadcast_to(x, shape=(m, n, m))

    assert_open_matches_static(filled, Spec((Dim("n"), Dim("m"))))


def test_random_operators_draw_what_they_do_at_fixed_sizes():
    def drawn(x, seed):
        return [op(seed, shape=x.shape) for op in (ops.random_uniform, ops.random_normal)]

    assert_open_matches_static(drawn, Spec((Dim("n"), Dim("m"))), Spec((), "int64"), sizes=4)
