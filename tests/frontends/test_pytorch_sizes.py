"""A custom operator at many sizes, and what it saves for its backward pass."""

import pytest

pytest.importorskip("torch")

import copy
import functools

import torch
from custom_operators import dense_swish
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te

import tvmops
from tvmops import ops
from tvmops.frontends.pytorch import kernels

assert_close, F = torch.testing.assert_close, torch.nn.functional
pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """Those that are compiled during the test."""
    torch.manual_seed(0)
    torch.compiler.reset()
    made, build = [], kernels.compile
    monkeypatch.setattr(kernels, "compile", lambda *a, **k: made.append(build(*a, **k)) or made[-1])
    return made


def layer(**options):
    """A new operator, which has seen no size."""
    return tvmops.to_torch(lambda x, w, b: dense_swish(x, w, b), **options)


def twin(x, w, b):
    with torch.autocast("cpu", enabled=False):
        return F.silu(x.to(w.dtype) @ w + b)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def with_gradients(function, inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y.square().sum(), inputs)


class Net(torch.nn.Module):
    def __init__(self, custom):
        super().__init__()
        self.first, self.custom, self.last = (
            torch.nn.Linear(40, 48),
            custom,
            torch.nn.Linear(48, 40),
        )
        self.w, self.b = (
            torch.nn.Parameter(torch.randn(48, 48) / 7),
            torch.nn.Parameter(torch.zeros(48)),
        )

    def forward(self, x):
        return self.last(self.custom(self.first(x), self.w, self.b))


def test_a_model_trains_over_20_batch_sizes_with_two_compiles(programs):
    from torch._dynamo.testing import CompileCounterWithBackend

    ours, counter = Net(layer()), CompileCounterWithBackend("inductor")
    theirs = copy.deepcopy(ours)
    theirs.custom = twin
    models = torch.compile(ours, fullgraph=True, backend=counter), theirs
    optimizers, losses = [torch.optim.SGD(model.parameters(), 5) for model in models], []
    for count in range(13, 73, 3):
        x = torch.randn(count, 40)
        for model, optimizer in zip(models, optimizers):
            with torch.autocast("cpu", torch.bfloat16):
                losses.append(F.mse_loss(model(x).float(), x))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    assert (counter.frame_count, len(programs)) == (2, 4)  # each has a forward and a backward pass
    assert_close(losses[::2], losses[1::2], rtol=0.05, atol=1e-3)
    assert losses[-2] < losses[0] / 2
    torch.library.opcheck(ours.custom, (torch.randn(5, 48, requires_grad=True), ours.w, ours.b))


@pytest.mark.parametrize(("dynamic", "count"), [(None, 4), (True, 2), (False, 8)])
def test_an_axis_opens_at_its_second_size(programs, dynamic, count):
    custom = layer(dynamic=dynamic)
    for rows in (3, 5, 1, 3, 0):
        inputs = leaves((rows, 4), (4, 2), (2,))
        assert_close(with_gradients(custom, inputs), with_gradients(twin, inputs))
    assert len(programs) == count
    if dynamic is None:
        assert programs[-1].inputs["w"].shape == (4, 2)


def test_a_backward_pass_fits_its_own_forward_pass():
    custom, batches = layer(), [leaves((n, k), (k, 2), (2,)) for n, k in ((1, 4), (5, 4), (2, 3))]
    totals = [sum(f(*inputs).square().sum() for inputs in batches) for f in (custom, twin)]
    flat = [leaf for inputs in batches for leaf in inputs]
    assert_close(*(torch.autograd.grad(total, flat) for total in totals))


def test_sizes_that_broadcast_or_that_python_reads():
    def ours(x, y):
        return (x + y) * (2 if x.shape[1] == 3 else x.shape[1] ** 0.5)

    custom, sizes = tvmops.to_torch(ours), st.integers(1, 4)

    @settings(max_examples=25)
    @given(sizes, sizes, st.sampled_from(["x", "y", "neither"]))
    def check(rows, columns, single):
        inputs = leaves(*((1 if single == name else rows, columns) for name in "xy"))
        assert_close(with_gradients(custom, inputs), with_gradients(ours, inputs))

    check()
    with pytest.raises(tvmops.Error, match="broadcast"):
        custom(*leaves((2, 3), (4, 3)))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_user_s_schedule_keeps_its_sizes_fixed(programs):
    doubled = tvmops.op(lambda x: te.compute(x.shape, lambda i: x[i] * 2, name="y"))
    doubled.schedule("llvm")(lambda sch: None)
    for count in (2, 3):
        assert tvmops.to_torch(doubled)(torch.ones(count)).tolist() == [2] * count
    assert programs[1].inputs["x"].shape == (3,)
    assert programs[0].kernels[0].template == programs[1].kernels[0].template


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_sizes_open(tmp_path, strict):
    conv, w = tvmops.to_torch(ops.conv1d), torch.randn(4, 2, 3)

    class Model(torch.nn.Module):
        def forward(self, x):
            return conv(x, w, stride=2).flatten(1)

    shapes = {"x": {0: torch.export.Dim("batch"), 2: torch.export.Dim.DYNAMIC}}
    done = torch.export.export(
        Model(), (torch.randn(3, 2, 9),), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(done, tmp_path / "model.pt2")
    for module in (
        torch.export.load(tmp_path / "model.pt2").module(),
        done.run_decompositions().module(),
    ):
        for x in (torch.randn(1, 2, 20), torch.randn(7, 2, 5)):
            assert_close(module(x), torch.conv1d(x, w, stride=2).flatten(1))


def test_compiled_code_is_guarded_by_what_the_graph_assumes():
    def head(x):
        return x[:4] * 2 if x.shape[1] > 2 else x.sum(1)

    custom = tvmops.to_torch(head)
    compiled = torch.compile(
        lambda x: custom(x) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for shape in ((9, 3), (2, 3), (6, 2), (3, 5)):
        inputs = leaves(shape)
        assert_close(
            with_gradients(compiled, inputs), with_gradients(lambda x: head(x) + 1, inputs)
        )


def test_a_size_that_the_data_decides_reaches_the_operator():
    custom, (x, w, b) = layer(), leaves((9, 4), (4, 2), (2,))
    compiled = torch.compile(
        lambda x: custom(x[x[:, 0] > 0], w, b), fullgraph=True, backend="aot_eager"
    )
    assert_close(compiled(x), twin(x[x[:, 0] > 0], w, b))


def saved_by(function, inputs):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        function(*inputs)
    return shapes[len(inputs) :]


def test_the_backward_pass_does_not_repeat_a_product(programs):
    inputs = leaves((32, 48), (48, 64), (64,))
    custom = layer()
    assert saved_by(custom, inputs) == [(32, 64)]
    y = custom(*inputs)
    y += 1  # what was saved is not the result itself
    assert_close(
        torch.autograd.grad(y.sum(), inputs), torch.autograd.grad(twin(*inputs).sum(), inputs)
    )
    assert (
        sum(k.calls for k in programs[-1].kernels if k.template in ("contraction", "dot_products"))
        == 2
    )
    assert torch.autograd.gradgradcheck(custom, leaves((2, 3), (3, 2), (2,)))


def test_what_is_cheap_or_huge_is_not_saved():
    assert saved_by(tvmops.to_torch(lambda x: ops.relu(x * x + 1) * x), leaves((9,))) == []
    attention = tvmops.to_torch(ops.scaled_dot_product_attention)
    assert saved_by(attention, leaves(*[(1, 2, 16, 8)] * 3))
    assert not saved_by(attention, leaves(*[(1, 2, 1024, 8)] * 3))


def test_it_trains_inside_a_checkpoint():
    from torch.utils.checkpoint import checkpoint

    custom = layer()
    for rows in (2, 3):
        inputs = leaves((rows, 4), (4, 2), (2,))
        again = with_gradients(lambda *x: checkpoint(custom, *x, use_reentrant=False), inputs)
        assert_close(again, with_gradients(twin, inputs))


def test_it_follows_pytorch_s_threads(programs):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        layer()(*leaves((2, 3), (3, 2), (2,)))
    finally:
        torch.set_num_threads(before)
    assert programs[0].threads == 1


def swallowing(x):
    try:
        return x * float(x.shape[0])
    except Exception:
        return x


def swallowing_in_te(x):
    try:
        scale = float(int(x.shape[0]))
    except TypeError:
        scale = 1.0
    return scaled(x, scale)


def scaled(x, scale):
    return te.compute(x.shape, lambda i: x[i] * scale)


SCALES = {2: 2.0, 3: 3.0, 7: 7.0}
PEEKING = {
    "caught": swallowing,
    "caught in TE": tvmops.op(swallowing_in_te),
    "value": tvmops.op(lambda x: scaled(x, float(getattr(x.shape[0], "value", 1)))),
    "text in TE": tvmops.op(
        lambda x: scaled(x, float(t if (t := f"{x.shape[0]}").isdigit() else 1))
    ),
    "text": lambda x: x * {str(n): s for n, s in SCALES.items()}.get(f"{x.shape[0]}", 1.0),
    "table": tvmops.op(lambda x: te.compute(x.shape, lambda i: x[i] * SCALES.get(x.shape[0], 1.0))),
}


@pytest.mark.parametrize("name", PEEKING)
def test_a_size_that_python_peeks_at_stays_fixed(name):
    custom = tvmops.to_torch(PEEKING[name])
    assert [custom(torch.ones(n))[0].item() for n in SCALES] == [*SCALES.values()]


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 257), (torch.float16, 2049)])
def test_an_open_size_is_not_rounded_to_16_bits(dtype, count):
    @tvmops.op
    def mean(x):
        k = te.reduce_axis((0, x.shape[0]))
        total = te.compute((1,), lambda i: te.sum(x[k], axis=k))
        return te.compute((1,), lambda i: total[i] / x.shape[0])

    assert tvmops.to_torch(mean, dynamic=True)(torch.full((count,), 0.75, dtype=dtype)) == 0.75


def test_sizes_stay_fixed_where_that_keeps_all_pairs_out_of_memory(programs):
    nearest = tvmops.to_torch(lambda x: ops.tanh(x @ x.T).min(1))
    for count in (50, 60, 5000):
        x = torch.randn(count, 4)
        assert_close(nearest(x)[:50], (x[:50] @ x.T).tanh().amin(1))
    assert len(programs) == 3 and "bands" in {k.template for k in programs[2].kernels}


def test_a_symbolic_size_in_an_attribute_is_fixed():
    reshape = tvmops.to_torch(ops.reshape)
    split = torch.compile(
        lambda x: reshape(x, shape=(x.shape[0], 2, 3)), fullgraph=True, backend="eager"
    )
    assert [split(torch.ones(n, 6)).shape for n in (4, 5)] == [(4, 2, 3), (5, 2, 3)]


def test_tensors_that_do_not_fit_never_reach_the_kernel():
    custom, (x, freed) = tvmops.to_torch(lambda x: ops.tanh(x) * 5), leaves((8,), (8,))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.half(), lambda x: x):
        narrowed = custom(x).sum()
    shrunk, x.data = custom(x).sum(), x.data[:2].clone()
    freed.untyped_storage().resize_(0)
    mixed = functools.partial(
        layer(), *leaves((2, 3), (3, 2)), torch.ones(2, device="meta").double()
    )
    for call in (narrowed.backward, shrunk.backward, lambda: custom(freed), mixed):
        with pytest.raises(tvmops.Error):
            call()
