"""Fusing elementwise operators changes no bit."""

import numpy as np
import pytest
from hosts import TARGETS
from onnx_models import Model
from tvm import te

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.build import plan_for
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import choose_schedules
from tvmops.core.cuda_toolchain import compile_cubin
from tvmops.records.log import Lookup
from tvmops.schedules.cuda.work import SKELETONS, cuda_source

SIZE = 203
UNARY = [
    ops.negative, ops.square, ops.abs, ops.sqrt, ops.rsqrt, ops.reciprocal, ops.exp, ops.expm1,
    ops.log, ops.log1p, ops.tanh, ops.sigmoid, ops.erf, ops.gelu, ops.silu, ops.relu, ops.softplus,
    ops.leaky_relu, ops.sin, ops.floor,
]  # fmt: skip
ARITHMETIC = [ops.add, ops.subtract, ops.multiply, ops.multiply]
BINARY = [*ARITHMETIC * 4, ops.divide, ops.divide, ops.maximum, ops.power, ops.hypot]
NUMBERS = [2, 3, 0.5, -1, 0.1, 1, 0, 10, 1.7]


def random_function(rng, steps):
    """Each step reads the one before, so all fuse. It also returns some of them."""
    plan = []
    for n in range(steps):
        if rng.random() < 0.25:
            plan.append((UNARY[rng.integers(len(UNARY))], [n + 2]))
            continue
        number = [NUMBERS[rng.integers(len(NUMBERS))]]
        pair = [n + 2, number if rng.random() < 0.3 else int(rng.integers(3))]
        plan.append((BINARY[rng.integers(len(BINARY))], pair[:: rng.choice([1, -1])]))

    def function(*values):
        values = list(values)
        for op, reads in plan:
            values.append(op(*(values[n] if isinstance(n, int) else n[0] for n in reads)))
        return values[-1]

    return function


def assert_same_bits(fused, apart):
    assert fused.dtype == apart.dtype
    bits = f"uint{8 * fused.itemsize}"
    fused, apart = (np.where(np.isnan(x), np.nan, x).view(bits) for x in (fused, apart))
    np.testing.assert_array_equal(fused, apart)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.full)])
def test_random_elementwise_graphs_give_the_bits_of_one_operator_at_a_time(seed, dtype):
    rng = np.random.default_rng(seed)
    functions = [random_function(rng, rng.integers(2, 8)) for _ in range(40)]
    arrays = rng.standard_normal((3, SIZE)).astype(dtype)
    arrays[:, :4] = rng.choice([0, -0.0, np.inf, np.finfo(dtype).tiny, 1e30], (3, 4))
    for function in functions:
        assert_same_bits(tvmops.jit(function)(*arrays), function(*arrays))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("exponent", [1, 2, 3, 0.5, -1, 1.7])
def test_a_power_does_not_depend_on_whether_a_number_is_a_literal(rng, dtype, exponent):
    x = np.append(rng.uniform(0, 9, 20_000), [0, -0.0, -np.inf, np.inf, -2]).astype(dtype)
    for function in (lambda x: ops.power(x, exponent), lambda x: ops.power(2 * exponent, x)):
        assert_same_bits(tvmops.jit(function)(x), function(x))
    with np.errstate(all="ignore"):
        expected = np.float_power(x, np.full_like(x, exponent))
    np.testing.assert_allclose(ops.power(x, exponent), expected, rtol=2 * np.finfo(dtype).eps)


def difference_of_squares(a, b):
    return ops.sqrt(a * a - b * b)


@pytest.mark.parametrize("target", TARGETS)
def test_equal_products_cancel(rng, target):
    a = rng.standard_normal(SIZE, "float32")
    assert not tvmops.jit(difference_of_squares, target=target)(a, a.copy()).any()


def test_equal_products_cancel_in_an_operator_and_after_a_product(rng):
    a, w = rng.standard_normal((2, 16, 16), "float32")
    own = tvmops.op(lambda a, b: te.compute(a.shape, lambda *i: a(*i) * a(*i) - b(*i) * b(*i)))
    assert not own(a, a.copy()).any()
    scaled = ops.multiply(ops.matmul(a, w), a)
    assert not tvmops.jit(lambda a, w, s: (a @ w) * a - s)(a, w, scaled).any()


def test_equal_products_cancel_in_an_onnx_model(rng):
    m, x = Model(), rng.standard_normal(SIZE, "float32")
    a, b = m.input(x), m.input(x.copy())
    assert not m.run(m.Sqrt(m.Sub(m.Mul(a, a), m.Mul(b, b))))[0].any()


def ptx(function, *specs):
    graph = tvmops.trace(function, *specs)
    machine = machine_for(graph, "cuda:sm_80", None)
    kernels = [call.kernel for call in plan_for(graph, machine).calls]
    schedules = choose_schedules(kernels, machine, Lookup(None, machine.target.tuned_as))
    phases = [phase for s in schedules.values() for phase in s.template.phases(s.knobs)]
    return compile_cubin(cuda_source(phases), SKELETONS, "sm_80", "ptx").decode()


def test_on_cuda_only_sums_of_products_are_contracted():
    """In PTX, an instruction that names its rounding is never contracted."""
    square = Spec((64, 64))
    apart = ptx(difference_of_squares, square, square)
    assert "mul.rn.f32" in apart and "fma" not in apart and "mul.f32" not in apart
    for product in (ops.matmul, lambda a, b: (a * b).sum(axis=1)):
        assert "fma.rn.f32" in ptx(product, square, square)
