"""A custom operator under `torch.func` and autocast, and in copies and files."""

import copy
import gc
import io
import itertools
import pickle
import weakref

import numpy as np
import pytest
from custom_operators import dense_swish, swish

import tvmops
from tvmops import ops

torch = pytest.importorskip("torch")
func, assert_close = torch.func, torch.testing.assert_close
pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def layer_twin(x, w, b):
    return torch.nn.functional.silu(x @ w + b)


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


TRANSFORMS = {
    "grad": lambda f: func.grad(lambda x: f(x).square().sum()),
    "jvp": lambda f: lambda x: sum(func.jvp(f, (x,), (x.cos(),))),
    "vmap": lambda f: lambda x: func.vmap(f, 1, 2)(torch.stack([x, x * 2, -x], 1)).mean(2),
}
COMPOSITIONS = [
    *(names for n in (1, 2) for names in itertools.product(TRANSFORMS, repeat=n)),
    *(
        pytest.param(names, marks=pytest.mark.release)
        for names in itertools.product(TRANSFORMS, repeat=3)
    ),
]


@pytest.mark.parametrize("names", COMPOSITIONS, ids="-".join)
def test_compositions_of_transforms(names):
    x, w, b = doubles((2, 3), (3, 3), (3,))

    def result(layer):
        own = [each.clone().requires_grad_() for each in (x, w)]

        def f(x):
            return layer(x, own[1], b)

        for name in names:
            f = TRANSFORMS[name](f)
        y = f(own[0])
        return y, torch.autograd.grad(y.sum(), own)

    assert_close(result(tvmops.to_torch(dense_swish)), result(layer_twin))


@pytest.mark.parametrize("transform", ["jacrev", "jacfwd", "hessian"])
def test_jacobians(transform):
    x, w, b = doubles((2, 3), (3, 4), (4,))
    ours, theirs = (
        getattr(func, transform)(f, 1) for f in (tvmops.to_torch(dense_swish), layer_twin)
    )
    assert_close(ours(x, w, b), theirs(x, w, b))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")]
)
def test_gradients_for_each_sample(wrap):
    def each(layer):
        return func.vmap(func.grad(lambda w, x: layer(x[None], w, b).sum()), (None, 0))

    w, b = doubles((3, 4), (4,))
    ours = wrap(each(tvmops.to_torch(dense_swish)))
    for count in (5, 2, 9):
        (x,) = doubles((count, 3))
        assert_close(ours(w, x), each(layer_twin)(w, x))


def test_vmap_over_lists_optional_tensors_integers_and_several_results():
    x, y, w = doubles((4, 2, 3), (5, 3), (2, 1, 2))
    concat, top, conv = map(tvmops.to_torch, (ops.concat, ops.topk, ops.conv1d))
    assert_close(func.vmap(lambda x: concat(y, x))(x), func.vmap(lambda x: torch.cat([y, x]))(x))
    assert_close(func.vmap(lambda x: top(x, k=2), 1)(x), list(x.movedim(1, 0).topk(2)))
    ours, theirs = (
        func.vmap(lambda b, f=f: f(x[:, :1], w, b, padding=1)) for f in (conv, torch.conv1d)
    )
    assert_close(ours(y[:, :2]), theirs(y[:, :2]))
    take, rows = tvmops.to_torch(ops.take), torch.tensor([[4, 0], [1, 1]])
    assert_close(func.vmap(lambda rows: take(y, rows, axis=0))(rows), y[rows])
    with pytest.raises(IndexError):
        func.vmap(lambda rows: take(y, rows, axis=0))(rows + 1)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_captured_tensor_is_a_constant_and_a_transformed_one_is_refused(name):
    x, w = doubles((2, 3), (3, 3))
    transform, ours = TRANSFORMS[name], tvmops.to_torch(lambda x: ops.tanh(x @ w.T))
    assert_close(transform(ours)(x), transform(lambda x: (x @ w.T).tanh())(x))
    with pytest.raises(tvmops.Error, match="argument"):
        transform(lambda w: tvmops.to_torch(lambda x: x @ w)(x))(w)


def test_a_written_gradient_holds_under_transforms():
    rounded = tvmops.op(lambda x: ops.round(x))
    rounded.gradient(surrogate=True)(lambda grad, out, x: grad * 3)
    custom, (x,) = tvmops.to_torch(rounded), doubles((4, 2))
    assert_close(func.grad(lambda x: func.vmap(custom)(x).sum())(x), torch.full_like(x, 3))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_autocast_widens_only_floats_that_the_function_refuses(narrow):
    x, w, b = (each.float().requires_grad_() for each in doubles((4, 3), (3, 5), (5,)))
    constant, low = w.detach().numpy(), x.to(narrow)
    scaled = tvmops.to_torch(lambda x, w: (x.astype("float32") @ w).astype(x.dtype))
    with torch.autocast("cpu", narrow):
        y = tvmops.to_torch(dense_swish)(low, w, b)
        assert tvmops.to_torch(swish)(low).dtype == scaled(low, w).dtype == narrow
        assert tvmops.to_torch(ops.matmul)(low, w).dtype == torch.float32
        assert tvmops.to_torch(swish)(x.double()).dtype == torch.float64
        fixed = tvmops.to_torch(lambda x: x @ constant)
        with pytest.raises(tvmops.Error):
            fixed(low[:, :2])
        product = fixed(low)
    assert_close(product, low.float() @ w)
    expected = layer_twin(x.to(narrow).float(), w, b)
    assert_close(*((z, torch.autograd.grad(z.sum(), (x, w, b))) for z in (y, expected)))


@tvmops.to_torch
def decorated(x):
    return x * 3


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.weight = 2, torch.nn.Parameter(torch.randn(3, 3))
        self.layer, self.third = tvmops.to_torch(dense_swish, dynamic=False), decorated
        self.own, self.top = tvmops.to_torch(self.kernel), tvmops.to_torch(ops.topk)

    def kernel(self, x):
        return x * self.scale

    def forward(self, x):
        return self.top(self.third(self.own(self.layer(x, self.weight, x[0]))), k=2)[0]


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    assert b"tvmops.frontends" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_module_is_copied_and_saved(duplicate):
    first, x = Holder(), torch.randn(4, 3)
    expected = first(x)
    second = duplicate(first)
    second.scale = 4
    assert_close((first(x), second(x)), (expected, 2 * expected))
    second(x).sum().backward()
    assert first.weight.grad is None and second.weight.grad.abs().sum() > 0


def test_a_function_without_a_name_is_not_pickled():
    with pytest.raises(tvmops.Error, match="top level of a module"):
        pickle.dumps(tvmops.to_torch(lambda x: x))


def test_vmap_gives_no_gradient_to_what_is_not_read():
    x, y = torch.ones(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    torch.vmap(tvmops.to_torch(lambda x, y: x * 2))(x, y.sqrt()).sum().backward()
    both = tvmops.to_torch(lambda x, y: (x * 2, y + 1), outputs=2)
    torch.vmap(both)(x, y.sqrt())[0].sum().backward()
    assert x.grad.tolist() == [4] * 3 and y.grad is None


def test_a_copy_is_freed_with_its_module():
    first, x = Holder(), torch.randn(4, 3)
    second = copy.deepcopy(first)
    total, gone = second(x).sum(), weakref.ref(second)
    del second
    gc.collect()
    total.backward()
    del total
    gc.collect()
    assert gone() is None


def test_attributes_may_come_from_numpy_and_pytorch():
    q = torch.randn(1, 2, 3, 4)
    attention, cast = map(tvmops.to_torch, (ops.scaled_dot_product_attention, ops.cast))
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, scale=0.5)
    assert_close(attention(q, q, q, scale=1 / np.sqrt(4)), expected)
    assert cast(q, dtype=torch.float64).dtype == torch.float64
    for attrs, message in [
        ({"scale": q}, "'scale' must be a number"),
        ({"scal": 1}, "mean 'scale'"),
    ]:
        with pytest.raises(tvmops.Error, match=message):
            attention(q, q, q, **attrs)
