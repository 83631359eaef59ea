"""Every entry of the table means what stock TVM and NumPy say, and nothing else is read."""

import numpy as np
import pytest
import scipy.special
import tvm
from differencing import assert_gradient_matches_differences
from tvm import te, tirx, topi

import tvmops
from tvmops import Spec
from tvmops.graph.evaluation import evaluate_graph
from tvmops.ir.functions import COMPOSED, FUNCTIONS

SIZE = 19


def truncated(a, b):
    return a / b if a.dtype.kind == "f" else np.trunc(a / b).astype(a.dtype)


# Written apart from the table, by TVM's names.
NUMPY = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": truncated, "Mod": np.fmod,
    "FloorDiv": np.floor_divide, "FloorMod": np.mod, "Min": np.minimum, "Max": np.maximum,
    "LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal, "EQ": np.equal,
    "NE": np.not_equal, "And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor,
    "BitwiseNot": np.invert, "LShift": np.left_shift, "RShift": np.right_shift,
    "popcount": np.bitwise_count, "integer_pow": np.power, "fma": lambda a, b, c: a * b + c,
    "sigmoid": scipy.special.expit, "gelu": lambda x: x * scipy.special.ndtr(x),
    "erf": scipy.special.erf, "erfc": scipy.special.erfc, "nearbyint": np.rint,
    "rsqrt": lambda x: x**-0.5, "exp10": scipy.special.exp10, "ldexp": lambda x, n: x * 2**n,
    "clz": lambda x: np.where(x < 0, 0, 32 - np.frexp(x)[1]),
    "q_multiply_shift": lambda x, y, q, s: np.floor(x * y * 2.0 ** (s - q) + 0.5),
    "q_multiply_shift_per_axis": lambda x, y, s, r, q, *_: (x * y * 2.0 ** (s - r - q) + 0.5) // 1,
}  # fmt: skip
ENTRIES = [(name, f) for f in FUNCTIONS.values() for name in f.te] + list(COMPOSED.items())
POSITIVE = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "acosh")
NOT_IN_STOCK_TVM = (
    "extern.integer_pow",
    "extern.gelu",
    "tirx.fma",
    "tirx.fmod",
    "tirx.q_multiply_shift",
    "tirx.q_multiply_shift_per_axis",
)
"""Its LLVM back end has no code for these, or only for constant factors."""


def spelled(name, *values):
    home, _, last = name.rpartition(".")
    dtype = "bool" if last == "isnan" else values[0].ty.dtype
    if last == "ldexp":
        values = values[0], values[1].astype("int32")
    if home == "extern":
        return tirx.call_pure_extern(dtype, last, *values)
    return tirx.call_intrin(dtype, name, *values) if home else getattr(tirx, name)(*values)


def operands(name, count, dtype, rng):
    last = name.rpartition(".")[2]
    if dtype == "bool":
        return list(rng.random((count, SIZE)) < 0.5)
    if dtype == "int32":
        positive = last in ("popcount", "LShift", "RShift", "integer_pow") or "shift" in last
        sizes = rng.integers(1, 8, (count, SIZE))
        return list((sizes * (1 if positive else rng.choice([-1, 1], sizes.shape))).astype(dtype))
    values = rng.uniform(1.1, 3.9, (count, SIZE))
    if last not in POSITIVE:
        values *= rng.choice([-1, 1], values.shape) / (
            4 if last in ("asin", "acos", "atanh") else 1
        )
    if last == "ldexp":
        values[1] = values[1].round()
    return list(values.astype(dtype))


def dtypes_of(name, entry):
    if name == "tirx.isnan":
        return ["float32", "float64"]
    if name in ("And", "Or", "Not"):
        return ["bool"]
    return [dtype for dtype in ("float32", "float64", "int32") if dtype in entry.dtypes]


def cases(dtype, rng):
    chosen = [(name, entry) for name, entry in ENTRIES if dtype in dtypes_of(name, entry)]
    return [(name, operands(name, entry.operands, dtype, rng)) for name, entry in chosen]


def side_by_side(chosen):
    """One function for all the entries, and its arguments."""

    def function(*tensors):
        rest = iter(tensors)
        return [
            te.compute((SIZE,), applied(name, [next(rest) for _ in arrays]))
            for name, arrays in chosen
        ]

    def applied(name, tensors):
        return lambda i: spelled(name, *(x(i) for x in tensors))

    return function, [array for _, arrays in chosen for array in arrays]


def assert_as_numpy(chosen, results, in_float64=1e-13):
    for (name, arrays), result in zip(chosen, results, strict=True):
        last = name.rpartition(".")[2]
        wide = [a.astype("float64") if a.dtype.kind == "f" else a for a in arrays]
        expected = (NUMPY.get(last) or getattr(np, last))(*wide)
        tolerance = 2e-6 if arrays[0].dtype == "float32" else in_float64
        np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "bool"])
@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda-sim", marks=pytest.mark.full), None])
def test_every_entry_computes_what_numpy_does(rng, target, dtype):
    chosen = cases(dtype, rng)
    function, arrays = side_by_side(chosen)
    graph = tvmops.trace(tvmops.op(function), *arrays)
    results = tvmops.compile(graph, target)(*arrays) if target else evaluate_graph(graph, arrays)
    assert_as_numpy(chosen, results)


@pytest.mark.parametrize("dtype", ["float64", "int32", "bool"])
def test_stock_tvm_gives_every_entry_that_meaning(rng, dtype):
    chosen = [case for case in cases(dtype, rng) if case[0] not in NOT_IN_STOCK_TVM]
    function, arrays = side_by_side(chosen)
    inputs = [te.placeholder((SIZE,), dtype, f"x{n}") for n in range(len(arrays))]
    outputs = function(*inputs)
    built = tvm.compile(te.create_prim_func([*inputs, *outputs]), "llvm")
    results = [tvm.runtime.empty((SIZE,), str(out.dtype)) for out in outputs]
    built(*map(tvm.runtime.tensor, arrays), *results)
    # Its exp10 knows log(10) to ten digits.
    assert_as_numpy(chosen, [result.numpy() for result in results], in_float64=1e-10)


def test_every_entry_has_its_derivative(rng):
    for name, arrays in cases("float64", rng):
        graph = tvmops.trace(tvmops.op(side_by_side([(name, arrays)])[0]), *arrays)
        if next(iter(graph.outputs.values())).dtype != "bool" and "ldexp" not in name:
            assert_gradient_matches_differences(graph, arrays, rng)


def test_every_other_intrinsic_of_tvm_is_refused_by_name():
    forms = {"te.tensor_load", "prim.if_then_else", "prim.likely", "tirx.reinterpret"}
    known = {name for name, _ in ENTRIES} | forms | {"tirx.call_pure_extern"}
    others = [name for name in tvm.ir.Op.list_op_names() if name not in known]
    assert len(others) > 100
    for name in (name for name in others if name.startswith(("tirx.", "prim."))):

        def function(x, *, name=name):
            return te.compute(
                x.shape, lambda i: tvm.ir.Call(tvm.ir.Op.get(name), [x(i)], ret_ty=x(i).ty)
            )

        with pytest.raises(tvmops.Error, match=f"{name.partition('.')[2]}' is not supported"):
            tvmops.trace(tvmops.op(function), Spec((3,)))


@pytest.mark.parametrize(
    ("dtype", "element", "message"),
    [
        ("float32", lambda v: tirx.FloorDiv(v, v), "FloorDiv needs integers"),
        ("float32", lambda v: tirx.FloorMod(v, v), "FloorMod needs integers"),
        ("float32", lambda v: spelled("tirx.popcount", v), "popcount needs integers"),
        ("int32", lambda v: spelled("tirx.rsqrt", v), "rsqrt needs floats"),
        ("int32", lambda v: spelled("tirx.fma", v, v, v), "fma needs floats"),
        ("float32", lambda v: spelled("extern.cbrt", v, v), "cbrt takes 1 operands, not 2"),
        ("float32", lambda v: spelled("extern.exp", v), "external function 'exp'"),
        ("float32", lambda v: tirx.Shuffle([v], [0]), "kind Shuffle"),
    ],
)
def test_operands_that_an_entry_does_not_take_are_refused(dtype, element, message):
    made = tvmops.op(lambda x: te.compute(x.shape, lambda i: element(x(i))))
    with pytest.raises(tvmops.Error, match=message):
        tvmops.trace(made, Spec((3,), dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_remainder_of_floats_has_the_sign_of_the_dividend(dtype):
    x = np.array([5.5, -5.5, 7, 1], dtype)
    result = tvmops.op(lambda x: topi.mod(x, tirx.const(2, dtype)))(x)
    assert result.tolist() == [1.5, -1.5, 1, 1]
