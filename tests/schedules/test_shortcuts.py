"""The scatter, scan and ranking templates: what they match, and that every knob is right."""

import itertools

import numpy as np
import pytest
from comparing import assert_close, normal
from numpy.testing import assert_array_equal
from planning import plan
from tvm import te, tirx

import tvmops
from tvmops import Spec, ops
from tvmops.graph.lowering import lower
from tvmops.graph.op import Op
from tvmops.ir.evaluate import evaluate
from tvmops.ops.reductions import greatest, least
from tvmops.schedules.cpu.ordered.ranking import RadixRanking
from tvmops.schedules.cpu.ordered.scan import Scanning
from tvmops.schedules.cpu.ordered.scatter import Scattering

product = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))
KINDS = {
    "add": (te.sum, 0),
    "max": (greatest, -np.inf),
    "min": (least, np.inf),
    "mul": (product, 1),
}


def templates(program):
    return {kernel.template for kernel in program.kernels}


def compiled_and_checked(function, *arrays, threads=2):
    """The program, after a comparison with NumPy's walk over every pair of output and term."""
    graph = tvmops.trace(function, *arrays)
    network = lower(graph.arguments.values(), list(graph.results.values()))
    (expected,) = evaluate(network.outputs, dict(zip(network.inputs, arrays)) | network.constants)
    program = tvmops.compile(graph, threads=threads)
    assert_close(program(*arrays), expected)
    return program


def masked(shape, test, value=lambda v, r, i, j: v[r, j], kind="add"):
    """An operator that folds `value` over the rows r of v for which `test` holds."""
    reducer, identity = KINDS[kind]

    def function(v, at):
        r = te.reduce_axis((0, v.shape[0]))

        def element(i, j):
            term = value(v, r.var, i, j)
            nothing = tirx.const(identity, "float32")
            return reducer(te.if_then_else(test(at, r.var, i, j), term, nothing), axis=r)

        return te.compute(shape, element)

    return Op(function, "masked")


@pytest.fixture
def arrays(rng):
    """Some positions are out of range, on both sides."""
    return normal(rng, 13, 19), rng.integers(-2, 14, 13).astype("int32")


SCATTERS = {
    "plain": lambda at, r, i, j: at[r] == i,
    "int64": lambda at, r, i, j: i.astype("int64") == at[r].astype("int64"),
    "all to one": lambda at, r, i, j: at[0] == i,
    "clamped": lambda at, r, i, j: tirx.EQ(te.min(te.max(r - 3, 0), 7), i),
    "halved": lambda at, r, i, j: tirx.EQ(r // 2, i),
    "strided": lambda at, r, i, j: at[r] == 2 * i + 1,
    "flipped": lambda at, r, i, j: at[r] == 9 - i,
    "flat": lambda at, r, i, j: at[r] * 17 == i * 19 + j,
    "diagonal": lambda at, r, i, j: at[r] == i + j,
    "guarded": lambda at, r, i, j: te.all(r > 1, at[r] == i, j < r + i),
    "two axes": lambda at, r, i, j: te.all(at[i] + r == j, at[r] == i),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_are_recognised(name, arrays):
    op = masked((12, 19), SCATTERS[name], lambda v, r, i, j: v[r, j] * v[i, 0])
    assert templates(compiled_and_checked(op, *arrays)) == {"scatter"}


def test_a_count_of_positions_is_a_scatter(arrays):
    def histogram(at):
        r = te.reduce_axis((0, 13))
        return te.compute((12,), lambda i: te.sum(te.if_then_else(at[r] == i, 1, 0), axis=r))

    assert templates(compiled_and_checked(Op(histogram, "histogram"), arrays[1])) == {"scatter"}


SCANS = {
    "inclusive": lambda at, r, i, j: r <= i,
    "exclusive": lambda at, r, i, j: r < i,
    "reverse": lambda at, r, i, j: r >= i,
    "reverse exclusive": lambda at, r, i, j: r > i,
    "ahead": lambda at, r, i, j: r < i + 5,
    "behind": lambda at, r, i, j: te.all(r < i - 3, at[r] > 2),
    "shrinking": lambda at, r, i, j: r + i < 9,
    "from the end": lambda at, r, i, j: r + i > 15,
}


@pytest.mark.parametrize("name", SCANS)
def test_scans_are_recognised(name, arrays):
    assert templates(compiled_and_checked(masked((15, 19), SCANS[name]), *arrays)) == {"scan"}


@pytest.mark.parametrize("kind", ["max", "min", "mul"])
@pytest.mark.parametrize(
    ("template", "test"), [("scatter", SCATTERS["plain"]), ("scan", SCANS["inclusive"])]
)
def test_every_kind_of_reduction_keeps_its_nans(kind, template, test, arrays):
    arrays[0][:4, 3] = np.nan
    op = masked((12, 19), test, kind=kind)
    assert templates(compiled_and_checked(op, *arrays)) == {template}


def test_a_term_that_varies_with_the_output_is_no_scan(arrays):
    op = masked((12, 19), SCANS["inclusive"], lambda v, r, i, j: v[r, j] * v[i, j])
    assert "scan" not in templates(compiled_and_checked(op, *arrays))


def test_a_term_that_data_picks_is_read_without_a_loop(arrays):
    op = masked((13, 19), lambda at, r, i, j: at[i] == r)
    compiled_and_checked(op, *arrays)
    (call,) = plan(tvmops.trace(op, *arrays)).calls
    assert call.kernel.stages[0].reduction is None


VIEWS = {
    "reshaped after": lambda f, x: f(x.reshape(-1)).reshape(8, 9) + x,
    "transposed before": lambda f, x: f(x.T.reshape(-1)),
    "flipped after": lambda f, x: f(x.reshape(-1))[::-1] + 1,
    "sliced after": lambda f, x: f(x.reshape(-1))[:70] + 1,
    "normalised": lambda f, x: (y := f(x.reshape(1, -1))) - y.max(axis=-1, keepdims=True),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("template", "function"),
    [
        ("scan", lambda x: ops.cumsum(x, axis=-1)),
        ("ranking", ops.argsort),
        ("scatter", lambda x: ops.scatter_add(x, x, x, axis=-1)),
    ],
)
def test_fusion_keeps_the_pattern(view, template, function, rng):
    x = rng.integers(0, 72, (8, 9))
    assert template in templates(compiled_and_checked(lambda x: VIEWS[view](function, x), x))


@pytest.mark.parametrize(
    ("template", "function"),
    [
        (Scattering, masked((12, 37), SCATTERS["plain"])),
        (Scattering, masked((3, 12), lambda at, r, i, j: at[r] == j, lambda v, r, i, j: v[r, i])),
        (Scanning, masked((13, 37), SCANS["reverse"])),
        (Scanning, lambda v, at: ops.cumsum(v, axis=1)),
        (RadixRanking, lambda v, at: ops.argsort(v.reshape(-1, 91))),
    ],
)
def test_every_knob_value_is_right(template, function, rng, monkeypatch):
    arrays = normal(rng, 13, 70), rng.integers(0, 12, 13).astype("int32")
    space, usual = {}, template.default
    monkeypatch.setattr(template, "default", lambda self: space.update(self.space()) or usual(self))
    assert template.name in templates(compiled_and_checked(function, *arrays))
    count = max(map(len, space.values()))
    for values in itertools.islice(zip(*map(itertools.cycle, space.values())), count):
        monkeypatch.setattr(template, "default", lambda _, values=values: dict(zip(space, values)))
        compiled_and_checked(function, *arrays)


def same_bits_on_one_and_two_threads(template, op, *arrays, **attrs):
    graph = tvmops.trace(op, *arrays, **attrs)
    programs = [tvmops.compile(graph, threads=threads) for threads in (1, 2)]
    assert all(template in templates(program) for program in programs)
    one, two = (program(*arrays) for program in programs)
    assert one.tobytes() == two.tobytes()
    return one


def test_a_large_table_takes_its_updates(rng):
    table, rows, updates = (
        normal(rng, 30_000, 40),
        rng.integers(0, 30_000, 9000),
        normal(rng, 9000, 40),
    )
    expected = table.astype("float64")
    np.add.at(expected, rows, updates)
    result = same_bits_on_one_and_two_threads(
        "scatter", ops.index_add, table, rows, updates, axis=0
    )
    assert_close(result, expected)


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((5000, 200), 0), ((5, 200_000), 1)])
def test_a_million_elements_are_summed_and_sorted(shape, axis, rng):
    x = normal(rng, *shape)
    sums = same_bits_on_one_and_two_threads("scan", ops.cumsum, x, axis=axis)
    assert_close(sums, np.cumsum(x, axis, "float64"))
    order = same_bits_on_one_and_two_threads("ranking", ops.argsort, x, axis=axis)
    assert_array_equal(order, np.argsort(x, axis, kind="stable"))


@pytest.mark.parametrize("op", [ops.scatter, ops.scatter_add, ops.cumsum, ops.sort], ids=repr)
def test_work_is_counted_as_linear(op):
    x, indices = Spec((10**6,), "float32"), Spec((10**6,), "int64")
    specs = (x, indices, x) if "scatter" in op.name else (x,)
    kernels = [call.kernel for call in plan(tvmops.trace(op, *specs, axis=0)).calls]
    assert 10**6 <= sum(kernel.flops for kernel in kernels) < 10**8
    assert sum(stage.work for kernel in kernels for stage in kernel.stages) < 10**8
