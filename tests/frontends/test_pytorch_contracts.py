"""What PyTorch expects of an operator: its versions, storages, derivatives and names."""

import copy
import subprocess
import sys
import types

import pytest
from custom_operators import swish
from tvm import te

import tvmops
from tvmops import Spec, ops

pytestmark = pytest.mark.full


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


WRITES = {
    "out": lambda x: ops.add(x, 10.0, out=x),
    "warm": lambda x: [ops.add(y, 10.0, out=y) for y in (x.clone(), x)],
    "added": lambda x: ops.exp(x.clone(), out=x, req="add"),
    "view": lambda x: ops.exp(x[:1].clone(), out=x[1:]),
    "program": lambda x: tvmops.compile(tvmops.trace(ops.exp, Spec((2,))))(x.clone(), out=x),
    "state": lambda x: ops.batch_norm(x.new_ones(3, 2), x, x.new_ones(2), training=True),
    "blocked": lambda x: ops.exp(x.new_ones(2), out=tvmops.BlockedArray.wrap(x, "C2c", (2,))),
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_knows_of_every_write(torch, write):
    w, x = torch.ones(2, requires_grad=True), torch.full((2,), 2.0)
    y = (w * x).sum()
    WRITES[write](x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("door", [lambda op: op, tvmops.jit, tvmops.to_torch])
def test_inputs_and_results_stay_resizable(torch, door, dtype):
    call = door(ops.exp)
    for _ in range(2):
        x = torch.zeros(3, dtype=getattr(torch, dtype))
        y = call(x)
        assert x.resize_(9)[:3].tolist() == [0] * 3 and y.resize_(9)[:3].tolist() == [1] * 3


def test_a_tensor_without_memory_is_refused(torch):
    x = torch.ones(3)
    ops.exp(x)
    for call in (lambda: torch.vmap(ops.exp)(x.expand(2, 3)), lambda: ops.exp(x.to_sparse())):
        with pytest.raises(tvmops.Error, match="no dense memory"):
            call()


def test_memory_that_is_wrapped_cannot_move(torch):
    x = torch.zeros(2)
    wrapped = tvmops.BlockedArray.wrap(x, "C2c", (2,))
    with pytest.raises(RuntimeError, match="not resizable"):
        x.resize_(900)
    assert wrapped.numpy().tolist() == [0, 0]


@pytest.mark.parametrize("read", [lambda w: w, lambda w: w.T])
@pytest.mark.parametrize("needs", [False, True])
def test_a_captured_parameter_never_loses_its_gradient_in_silence(torch, read, needs):
    w, x = torch.nn.Parameter(torch.eye(2)), torch.ones(1, 2, requires_grad=needs)
    custom = tvmops.to_torch(lambda x: x @ read(w))
    with torch.no_grad():
        assert custom(x).tolist() == [[1, 1]]
        w *= 2
        assert custom(x).tolist() == [[2, 2]]
        w.data += 1
        assert custom(x).tolist() == [[4, 4]]
    for call in (custom, torch.compile(custom, backend="aot_eager")):
        with pytest.raises((tvmops.Error, RuntimeError), match="make it an argument"):
            call(x)


def test_a_module_that_is_captured_is_followed(torch):
    layer = torch.nn.Sequential(torch.nn.Linear(40, 40))
    custom = tvmops.to_torch(lambda x: x @ layer[0].weight.detach().T)
    x = torch.randn(2, 40)
    for _ in range(2):
        torch.testing.assert_close(custom(x), x @ layer[0].weight.T)
        with torch.no_grad():
            layer[0].weight[3, 5] += 1


def test_a_module_trains_with_an_operator_that_reads_one_of_its_attributes(torch):
    traces = []

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.lazy = 0.5, torch.nn.LazyLinear(2)
            self.linear, self.norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
            self.act = tvmops.to_torch(lambda x: traces.append(1) or ops.tanh(x * self.scale))

        def forward(self, x):
            return self.norm(self.act(self.linear(x)))

    net, counts = Net(), []
    optimizer = torch.optim.SGD(net.linear.parameters(), 0.1)
    for _ in range(3):
        net(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()
        counts.append(len(traces))
    assert counts[0] == counts[2]


def test_a_module_that_is_called_is_followed_through_its_forward(torch):
    class Scaled(torch.nn.Module):
        scale = 2

        def forward(self, x):
            return x * self.scale

    module = Scaled()
    call = tvmops.jit(lambda x: module(x))
    assert call(torch.ones(())) == 2
    module.scale = 3
    assert call(torch.ones(())) == 3


def test_a_flat_function_has_a_gradient_of_zeros(torch):
    x = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(tvmops.to_torch(ops.floor)(x).sum(), x)[0].tolist() == [0, 0]


def test_forward_mode(torch):
    one = torch.ones(())
    torch.testing.assert_close(
        torch.func.jvp(tvmops.to_torch(ops.exp), (one,), (one,))[1], one.exp()
    )
    x, w = (torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(tvmops.to_torch(ops.matmul), (x, w), check_forward_ad=True)
    custom = tvmops.to_torch(swish)
    assert torch.autograd.gradgradcheck(custom, x, check_fwd_over_rev=True)
    slopes = (torch.func.jacfwd(f)(x.detach()) for f in (custom, torch.nn.functional.silu))
    torch.testing.assert_close(*slopes)
    top = tvmops.to_torch(ops.topk)
    pushed = (
        torch.func.jvp(f, (x,), (w,)) for f in (lambda x: top(x, k=2)[0], lambda x: x.topk(2)[0])
    )
    torch.testing.assert_close(*pushed)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_under_torch_compile(torch, backend):
    square, x = tvmops.to_torch(lambda x: x * x), torch.tensor([1.0, 2.0, 3.0])

    def pushed(x):
        return torch.func.jvp(lambda x: square(x) + x, (x,), (torch.ones(3),))[1]

    assert torch.compile(pushed, backend=backend)(x).tolist() == [3, 5, 7]


def test_a_deep_copy_of_a_module_reads_its_own_attributes(torch):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.custom = 2, tvmops.to_torch(self.kernel)

        def kernel(self, x):
            return x * self.scale

    first = Scaled()
    second = copy.deepcopy(first)
    second.scale = 5
    assert [each.custom(torch.ones(())) for each in (first, second)] == [2, 5]


def test_a_step_of_a_fused_optimizer_is_noticed(torch):
    table, row = torch.nn.Embedding(1000, 8), torch.tensor([3])
    lookup = tvmops.to_torch(lambda row: ops.take(table.weight, row, axis=0))
    optimizer = torch.optim.Adam(table.parameters(), 0.1, fused=True)
    for _ in range(3):
        with torch.no_grad():
            torch.testing.assert_close(lookup(row), table(row))
        table(row).sum().backward()
        optimizer.step()


def test_an_eager_call_refuses_a_tangent(torch):
    ad, x = torch.autograd.forward_ad, torch.ones(3)
    ops.exp(x)
    with ad.dual_level(), pytest.raises(tvmops.Error, match="tangent"):
        ops.exp(ad.make_dual(x, x))


def test_a_result_that_nothing_reads_adds_nothing_to_a_gradient(torch):
    x = torch.zeros(2, requires_grad=True)
    tvmops.to_torch(lambda x: (x * 3, ops.sqrt(x)), outputs=2)(x)[0].sum().backward()
    assert x.grad.tolist() == [3, 3]
    both = tvmops.to_torch(lambda a, b: (a * 3, b + 1), outputs=2)
    assert torch.autograd.grad(both(x, x.sqrt())[0].sum(), x)[0].tolist() == [3, 3]


def test_later_changes_are_noticed(torch):
    config = types.SimpleNamespace(scale=2)
    op = tvmops.op(lambda x: te.compute(x.shape, lambda i: x[i] * config.scale))
    custom, x = tvmops.to_torch(op), torch.ones(1, requires_grad=True)

    def slope():
        return torch.autograd.grad(custom(x), x)[0].item()

    assert slope() == 2
    early, config.scale = custom(x), 3
    assert slope() == custom(x).item() == 3
    with pytest.raises(tvmops.Error, match="changed since the forward pass"):
        early.backward()
    op.gradient(lambda grad, out, x: grad * 7)
    assert slope() == 7


def test_functions_that_start_alike_may_part(torch):
    configs = [types.SimpleNamespace(scale=2) for _ in range(2)]
    first, second = map(lambda c: tvmops.to_torch(lambda x: x * c.scale), configs)
    configs[1].scale = 3
    assert [first(torch.ones(())), copy.deepcopy(second)(torch.ones(()))] == [2, 3]


def run(script, folder, *arguments):
    prelude = f"import os; os.environ['TORCHINDUCTOR_CACHE_DIR'] = {str(folder)!r}\n"
    command = [sys.executable, "-c", prelude + script, *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


ACROSS_PROCESSES = """
import sys, torch, tvmops
dtype, order = sys.argv[1], eval(sys.argv[2])

def make(scale):
    def f(x):
        return x * scale
    return tvmops.to_torch(f)

made = {scale: make(scale) for scale in order}

class Model(torch.nn.Module):
    def forward(self, x):
        return made[2](x)

x = torch.tensor([1.5])
if dtype == "float32":
    torch.export.save(torch.export.export(Model(), (x,)), "model.pt2")
print(torch.export.load("model.pt2").module()(x).item())
edited = tvmops.to_torch(eval(f"lambda x: x.astype({dtype!r})"))
late = tvmops.to_torch(lambda x: x.astype(known_later))
print(torch.compile(lambda x: edited(x).double())(x).item())
known_later = dtype
print(torch.compile(lambda x: late(x).double())(x).item())
"""


def test_a_name_means_one_computation_in_every_process(torch, tmp_path):
    assert run(ACROSS_PROCESSES, tmp_path, "float32", "2, 3").split() == ["3.0", "1.5", "1.5"]
    assert run(ACROSS_PROCESSES, tmp_path, "int32", "3, 2").split() == ["3.0", "1.0", "1.0"]
