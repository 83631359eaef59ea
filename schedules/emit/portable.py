"""Scalar expressions in TVM's own nodes and intrinsics, which any of its targets can build."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from tvm import tirx

from tvmops.core import dtypes
from tvmops.core.dims.size import Dim, is_open, maximum
from tvmops.ir.expr import INDEX, Expr, Tensor
from tvmops.ir.functions import FUNCTIONS
from tvmops.schedules.emit.memory import int64
from tvmops.schedules.emit.translate import Translator, from_bytes

_EXACT_IN_TVM = (
    "exp",
    "log",
    "sin",
    "cos",
    "sqrt",
    "fabs",
    "floor",
    "ceil",
    "trunc",
    "nearbyint",
    "pow",
    "erf",
    "popcount",
)
"""TVM writes some others, such as tanh, by formulas that lose small values. Those call C's."""
_OF_SIZES = {"floordiv": tirx.FloorDiv, "min": tirx.Min, "max": tirx.Max}


class Scalars(Translator):
    """One lane, with nothing shared. `inputs` are TE tensors, and `known` has the axes."""

    def __init__(self, inputs: Mapping[Tensor, Any], known: Mapping[Expr, Any]) -> None:
        self.inputs = inputs
        self.done = {expr: value for expr, value in known.items() if expr.op != "const"}

    def value(self, expr: Expr) -> Any:
        if expr not in self.done:
            self.done[expr] = self.convert(expr, 1)
        return self.done[expr]

    def bind(self, value: Any) -> Any:
        return value

    def convert(self, expr: Expr, lanes: int) -> Any:
        if expr.op == "load":
            loaded = self.inputs[expr.value](*map(self.value, expr.args))
            if str(loaded.ty.dtype) in dtypes.HALVES:
                return _bits_of(loaded)
            return from_bytes(loaded) if expr.dtype == "bool" != str(loaded.ty.dtype) else loaded
        if expr.op == "isnan":
            return tirx.isnan(self.value(expr.args[0]))
        if expr.op in ("quotient", "residue"):
            divide = tirx.FloorDiv if expr.op == "quotient" else tirx.FloorMod
            return divide(self.value(expr.args[0]), self.size(maximum(expr.value, 1)))
        return super().convert(expr, lanes)


class PortableScalars(Scalars):
    """Without LLVM's intrinsics. `variables` stand for `Dim`s, by their names."""

    def __init__(
        self,
        inputs: Mapping[Tensor, Any],
        known: Mapping[Expr, Any],
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(inputs, known)
        self.dims = variables or {}

    def size(self, size: int) -> Any:
        return size_in_tir(size, self.dims)

    def convert(self, expr: Expr, lanes: int) -> Any:
        name = expr.op.removeprefix("raw_")
        if (
            name == "cast"
            and expr.dtype == "uint32"
            and expr.args[0].dtype in (INDEX, "int64", "uint64")
        ):
            return _wrapped(self.value(expr.args[0]).astype("int64"))
        if name not in FUNCTIONS or name == "isnan" or expr.dtype == "bool":
            return super().convert(expr, lanes)
        args, code = [self.value(arg) for arg in expr.args], FUNCTIONS[name].llvm
        if code.kind == "operator":
            return getattr(tirx, code.name)(*args)
        if name == "fma":
            return tirx.Add(tirx.Mul(*args[:2]), args[2])
        if name in _EXACT_IN_TVM:
            return tirx.call_intrin(expr.dtype, FUNCTIONS[name].te[0], *args)
        symbol = FUNCTIONS[name].cuda.name + "f" * (expr.dtype == "float32")
        return tirx.call_pure_extern(expr.dtype, symbol, *args)


def _wrapped(wide: Any) -> Any:
    """As a uint32. TVM fails where a number's bounds do not fit its type, and has none for bits."""
    return tirx.bitwise_and(wide, int64(0xFFFFFFFF)).astype("uint32")


def _bits_of(half: Any) -> Any:
    """TVM computes with a bfloat16 as a float32, and cannot reinterpret one."""
    if str(half.ty.dtype) == "float16":
        return tirx.reinterpret("uint16", half)
    return (tirx.reinterpret("uint32", half.astype("float32")) >> 16).astype("uint16")


def from_bits(dtype: str, bits: Any) -> Any:
    if dtype != "bfloat16":
        return tirx.reinterpret(dtype, bits)
    return tirx.reinterpret("float32", bits.astype("uint32") << 16).astype(dtype)


def size_in_tir(size: Any, variables: Mapping[str, Any]) -> Any:
    if not is_open(size):
        return int64(size)
    if isinstance(size, Dim):
        return variables[size.name]
    if size.op != "sum":
        return functools.reduce(
            _OF_SIZES[size.op], (size_in_tir(arg, variables) for arg in size.args)
        )
    terms = [
        math.prod((size_in_tir(atom, variables) for atom in atoms), start=int64(c))
        for atoms, c in size.terms.items()
    ]
    return sum(terms[1:], terms[0])
