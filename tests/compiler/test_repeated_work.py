"""Users' operators repeat no work and reach their templates: the plans, and the values."""

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from cases import user_operators as written
from cases.unseen_operators import pitch_differences
from levels import FULL
from planning import plan
from tvm import te

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.graph.graph import Graph
from tvmops.ir.rewrite import find

TWINS = {case.op.name: case.twin for case in written.CASES}


def with_gradients(graph):
    backward = tvmops.vjp(graph)
    return Graph(backward.arguments, graph.results | backward.results)


def agrees_with_pytorch(op, twin, arrays, rng):
    """Gives the templates."""
    graph = tvmops.trace(op, *arrays)
    seed = rng.standard_normal(graph.outputs["output"].shape, "float32")
    tensors = [
        torch.tensor(a).double().requires_grad_() if a.dtype.kind == "f" else torch.tensor(a)
        for a in arrays
    ]
    y = twin(*tensors)
    expected = (
        y.detach(),
        *torch.autograd.grad(
            y, [t for t in tensors if t.requires_grad], torch.tensor(seed).double()
        ),
    )
    program = tvmops.compile(with_gradients(graph), threads=2)
    for actual, exact in zip(program(*arrays, seed), expected, strict=True):
        np.testing.assert_allclose(actual, exact, atol=1e-4 * float(exact.abs().max()))
    return [kernel.template for kernel in program.kernels]


@pytest.mark.parametrize(
    ("name", "inputs", "template", "count"),
    [
        ("cost_volume", [(9, 12, 21)] * 2, "shifted_product", 3),
        ("expert_product", [(5, 9, 17), (3, 17, 20), written.below(3, 5)], "contraction", 3),
        pytest.param(
            "dynamic_filter", [(9, 6, 13), (5, 5, 6, 13)], "shifted_product", 3, marks=FULL
        ),
        pytest.param(
            "mesh_convolution",
            [(30, 17), (3, 17, 20), written.below(30, 41, 3)],
            "contraction",
            3,
            marks=FULL,
        ),
        pytest.param(
            "harmonics", [written.uniform(50, 99, 3), (3, 33)], "broadcast_reduction", 1, marks=FULL
        ),
        ("box_overlaps", [written._boxes(37), written._boxes(45)], "elementwise", 1),
        ("kernel_sum", [(37, 3), (45, 3), (45,)], "column_reduction", 1),
    ],
)
def test_it_reaches_its_template_and_gives_what_pytorch_does(name, inputs, template, count, rng):
    arrays = [x(rng) if callable(x) else rng.standard_normal(x, "float32") for x in inputs]
    assert (
        agrees_with_pytorch(getattr(written, name), TWINS[name], arrays, rng).count(template)
        >= count
    )


def calls_of(graph, name):
    """How many elements of a run, and of compiling, take that function."""
    counts = [0, 0]
    for call in plan(graph).calls:
        for stage in call.kernel.stages:
            counts[call.output.invariant] += len(find(stage.body, name)) * (
                stage.terms or stage.out.size
            )
    return counts


def test_a_rotary_table_is_filled_once_and_changes_no_bit(rng):
    x = rng.standard_normal((8, 64, 32), "float32")
    assert calls_of(tvmops.trace(written.rotary, x), "cos") == [0, 64 * 32]
    assert np.array_equal(written.rotary(x)[5:6], written.rotary(x[5:6]))


def test_a_table_of_open_size_is_filled_in_each_run(rng):
    graph = tvmops.trace(written.rotary, Spec((8, Dim("tokens", typical=64), 32)))
    x = rng.standard_normal((8, 5, 32), "float32")
    assert len(plan(graph).calls) == 3
    assert np.array_equal(tvmops.compile(graph)(x), written.rotary(x))


def test_two_gradients_share_their_cosine():
    graph = tvmops.vjp(tvmops.trace(written.snake, Spec((8, 512)), Spec((8,))))
    assert calls_of(graph, "cos") == [8 * 512, 0]


def test_a_warp_works_out_its_offsets_once_for_all_channels(rng):
    @tvmops.op
    def warp(x, flow):
        def element(c, j):
            at = te.min(te.max(j.astype("float32") + flow[j], 0.0), 2998.5)
            left = te.floor(at).astype("int32")
            return x[c, left] + (x[c, left + 1] - x[c, left]) * (at - te.floor(at))

        return te.compute(x.shape, element)

    def twin(x, flow):
        at = (torch.arange(3000) + flow).clamp(0, 2998.5)
        return x[:, at.long()] + (x[:, at.long() + 1] - x[:, at.long()]) * at.frac()

    flow = rng.integers(-40, 40, 3000).astype("float32") / 8 + 1 / 16
    assert "scatter" in agrees_with_pytorch(
        warp, twin, [rng.standard_normal((6, 3000), "float32"), flow], rng
    )


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda-sim", marks=FULL)])
def test_a_scattered_maximum_takes_any_number_for_the_other_terms(target):
    @tvmops.op
    def highest(x, at):
        e = te.reduce_axis((0, x.shape[0]))
        return te.compute((3,), lambda n: te.max(te.if_then_else(at[e] == n, x[e], -5.0), axis=e))

    x = np.float32([-7, -6, 1, -9])
    graph = tvmops.trace(highest, x, Spec((4,), "int32"))
    program = tvmops.compile(with_gradients(graph), target)
    assert not {"row_reduction", "column_reduction"} & {
        kernel.template for kernel in program.kernels
    }
    for given, at, y, dx in (
        (x, [0, 0, 1, 1], [-5, 1, -5], [0, 0, 1, 0]),
        (x - 9, [2] * 4, [-5, -5, -8], [0, 0, 1, 0]),
    ):
        found = program(given, np.int32(at), np.ones(3, "float32"))
        assert [each.tolist() for each in found] == [y, dx]


@pytest.mark.parametrize("largest", [True, False])
def test_topk_selects_as_a_stable_sort_would_at_any_length(largest, rng):
    graph = tvmops.trace(ops.topk, Spec((2, Dim("n", min=5, typical=2000))), k=5, largest=largest)
    sorts = [s for call in plan(graph).calls for s in call.kernel.twin.stages if s.reduction]
    assert max(stage.out.size for stage in sorts) < 2 * 2000 / 4
    program = tvmops.compile(graph)
    for length in (5, 17, 81, 2003):
        x = rng.choice(
            np.float32([-np.inf, -1, -0.0, 0, 2, np.inf, np.nan, *range(length // 9)]), (2, length)
        )
        x[1] = np.nan
        keys = np.nan_to_num(x.astype(float), nan=2e40, posinf=1e40, neginf=-1e40)
        assert np.array_equal(
            program(x)[1], np.argsort(-keys if largest else keys, kind="stable")[:, :5]
        )


def test_a_long_window_and_its_gradient_read_padded_copies(rng):
    x, seed = rng.standard_normal((3, 768), "float32"), rng.standard_normal((3, 256), "float32")
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y = (leaf[:, None, :512] - leaf.unfold(1, 512, 1)[:, :256]).square().sum(2)
    (exact,) = torch.autograd.grad(y, leaf, torch.tensor(seed).double())
    found = tvmops.compile(tvmops.vjp(tvmops.trace(pitch_differences, x)))(x, seed)
    np.testing.assert_allclose(found, exact, atol=1e-3)


@pytest.mark.parametrize("step", [1, -1])
def test_a_long_window_ignores_what_its_mask_hides(step, rng):
    @tvmops.op
    def nearest(x):
        k = te.reduce_axis((0, 100))

        def gap(c, i):
            at = i + step * (k - 50)
            return te.if_then_else(te.all(at >= 1, at < 130), te.abs(x[c, at] - k), 1e9)

        return te.compute(x.shape, lambda c, i: te.min(gap(c, i), axis=k))

    x = rng.uniform(0, 100, (2, 131)).astype("float32")
    x[:, [0, -1]] = np.nan
    at, k = np.arange(131)[:, None] + step * (np.arange(100) - 50), np.arange(100, dtype="float32")
    exact = np.where((at >= 1) & (at < 130), np.abs(x[:, at.clip(0, 130)] - k), 1e9).min(2)
    assert np.array_equal(nearest(x), exact)
