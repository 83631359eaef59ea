"""PyTorch tensors in eager calls, and operators inside PyTorch."""

import pytest
from custom_operators import swish

import tvmops
from tvmops import ops

pytestmark = pytest.mark.full


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def leaf(torch, *shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64"])
def test_tensors_in_give_tensors_out(torch, dtype):
    x = (torch.randn(5, 7) * 9).to(getattr(torch, dtype))
    assert torch.equal(ops.add(x.T, 2), x.T + 2)
    out = torch.zeros_like(x)
    assert ops.negative(x, out=out) is out
    assert torch.equal(out, -x)


def test_a_negated_view_is_read_as_negated(torch):
    x = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert ops.copy(x).tolist() == [-2, 4]


def test_a_tensor_that_needs_a_gradient_is_refused(torch):
    with pytest.raises(ValueError, match="to_torch"):
        ops.relu(leaf(torch, 3))


def test_gradients_to_second_order(torch):
    custom = tvmops.to_torch(swish)
    x = leaf(torch, 3, 5)
    torch.testing.assert_close(custom(x, beta=2.0), x * torch.sigmoid(2 * x))
    assert torch.autograd.gradcheck(lambda x: custom(x, beta=2.0), x)
    assert torch.autograd.gradgradcheck(custom, x)
    torch.library.opcheck(custom, (x,), {"beta": 0.5})


def test_optional_tensors_and_compound_attributes(torch):
    conv = tvmops.to_torch(ops.conv2d)
    x, w, b = leaf(torch, 1, 2, 6, 5), leaf(torch, 3, 2, 3, 3), leaf(torch, 3)
    for inputs in ((x, w), (x, w, b)):
        ours, theirs = (f(*inputs, stride=(2, 1), padding=1) for f in (conv, torch.conv2d))
        torch.testing.assert_close(ours, theirs)
        grads = (torch.autograd.grad(y.square().sum(), inputs) for y in (ours, theirs))
        torch.testing.assert_close(*grads)
    torch.library.opcheck(conv, (x, w))


def test_many_inputs_and_many_outputs(torch):
    a, b = leaf(torch, 2, 3), leaf(torch, 4, 3)
    assert torch.autograd.gradcheck(tvmops.to_torch(ops.concat), (a, b))
    values, positions = tvmops.to_torch(ops.topk)(b, k=2)
    torch.testing.assert_close((values, positions), tuple(b.topk(2)))
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), b) for v in (values, b.topk(2)[0])))


def test_a_plain_function_with_several_results(torch):
    def both(x, index):
        return ops.take(x, index).sum(), x * x

    x, index = leaf(torch, 4), torch.tensor([3, 3, 0])
    with pytest.raises(tvmops.Error, match="outputs=2"):
        tvmops.to_torch(both)(x, index)
    tvmops.to_torch(both, outputs=2)(x, index)[0].backward()
    assert x.grad.tolist() == [1, 0, 0, 2]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_torch_compile(torch, backend):
    activation, pool = tvmops.to_torch(swish), tvmops.to_torch(ops.avg_pool2d)

    def ours(x):
        return pool(activation(x * 2, beta=1.5), kernel_size=2).sum()

    def theirs(x):
        return torch.nn.functional.avg_pool2d(x * 2 * torch.sigmoid(3 * x), 2).sum()

    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for size in (4, 6):
        x = leaf(torch, 1, 2, size, size)
        torch.testing.assert_close(compiled(x), theirs(x))
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, theirs)))


def test_running_statistics_follow_pytorch(torch):
    x = torch.randn(4, 3, 5)
    ours, theirs = ([torch.zeros(3), torch.ones(3)] for _ in range(2))
    for _ in range(2):
        ops.batch_norm(x, *ours, training=True, momentum=0.3)
        torch.nn.functional.batch_norm(x, *theirs, training=True, momentum=0.3)
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(tvmops.Error, match="updates running_mean"):
        tvmops.to_torch(ops.batch_norm)(x, *ours, training=True)


def test_attributes_may_be_infinite_or_nan(torch):
    pad, x = tvmops.to_torch(ops.pad), leaf(torch, 2)
    fills = float("-inf"), float("nan")
    padded = pad(x, pad_width=1, constant_values=fills)
    expected = torch.tensor([fills[0], *x.tolist(), fills[1]], dtype=x.dtype)
    torch.testing.assert_close(padded, expected, equal_nan=True)
    assert torch.autograd.grad(padded.sum(), x)[0].tolist() == [1, 1]
    assert tvmops.to_torch(ops.hardtanh)(x, min_val=fills[0], max_val=9.0).tolist() == x.tolist()
