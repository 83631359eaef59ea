"""Prints expressions as the statements of a CUDA function, each value once.

Loads and stores of neighbouring elements become one access of up to 16 bytes.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tvmops.core import dtypes
from tvmops.core.dims.size import Size, divides, greatest, is_open, least, maximum
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, node, topological
from tvmops.ir.functions import FUNCTIONS
from tvmops.ir.rewrite import find
from tvmops.ir.scalar import TRUE
from tvmops.schedules.emit.legalize import legalize

VECTOR_BYTES = 16
_WRAPPING = ("add", "sub", "mul", "raw_shl")


def type_name(dtype: str) -> str:
    """As `scalars.cuh` spells it."""
    return "flag" if dtype == "bool" else dtype


def variable(name: str, dtype: str) -> Expr:
    """A value that the C++ around the expressions holds under this name."""
    return node("operand", dtype, (), ("variable", name))


def widest_run(dtype: str) -> int:
    return VECTOR_BYTES // dtypes.itemsize(dtype)


def starts_a_vector(tensor: Tensor, offset: Expr, lanes: int) -> bool:
    """Whether an access of `lanes` elements there is aligned, and within the buffer.

    A buffer starts at a multiple of 16 bytes, or of its own size if it is one step of a loop.
    """
    terms, constant = ix.linear_terms(offset)
    multiples = tensor.size, constant, *terms.values()
    return lanes <= widest_run(tensor.dtype) and all(divides(lanes, n) for n in multiples)


def inside_buffer(tensor: Tensor, offset: Expr) -> Expr:
    """Whether it may be read. An index that is clamped to an empty range is not valid."""
    strays = any(least(clamp.value) <= 0 for clamp in find(offset, "inside"))
    return node("within", "bool", (offset, ix.index(tensor.size))) if strays else TRUE


class Parameters:
    """Open sizes in C++. Their `atoms` are a kernel's parameters, which the host works out."""

    def __init__(self) -> None:
        self.atoms: dict[Size, str] = {}

    def __call__(self, size: int, kind: str = "int64") -> str:
        if not isinstance(size, Size):
            return str(size)
        names = {a: self.atoms.setdefault(a, f"size{len(self.atoms)}") for a in size.atoms}
        terms = (
            " * ".join([*(names[atom] for atom in monomial), *[str(c)] * (c != 1 or not monomial)])
            for monomial, c in size.terms.items()
        )
        return f"{kind}({' + '.join(terms)})"


class Body:
    """`names` are the axes that the function takes. `buffers` collects those that it touches."""

    def __init__(self, names: Mapping[Expr, str], buffers: dict[Tensor, None], size: Parameters):
        self.lines: list[str] = []
        self._done = {axis: name for axis, name in names.items() if axis.op == "axis"}
        self._buffers, self._size = buffers, size

    def value(self, expr: Expr) -> str:
        return self.values([expr])[0]

    def values(self, exprs: Sequence[Expr]) -> list[str]:
        roots = [legalize(expr) for expr in exprs]
        order = topological(roots, lambda e: () if e in self._done else e.args)
        pending = [part for part in order if part not in self._done]
        runs = _runs([part for part in pending if part.op == "load"])
        for part in pending:
            if part in runs:
                self._load_run(*runs[part])
            self._define(part)
        return [self._done[root] for root in roots]

    def assign(self, places: Sequence[str], exprs: Sequence[Expr]) -> None:
        """All values are computed before any place changes."""
        names = [self._hold(_type(e), text) for e, text in zip(exprs, self.values(exprs))]
        self.lines += [f"{place} = {name};" for place, name in zip(places, names, strict=True)]

    def address(self, tensor: Tensor, offset: Expr) -> str:
        self._buffers[tensor] = None
        return f"{tensor.name} + {self.value(offset)}"

    def store(
        self, tensor: Tensor, offsets: Sequence[Expr], exprs: Sequence[Expr], guard: Expr = TRUE
    ) -> None:
        values, test = self.values(exprs), "" if guard is TRUE else f"if ({self.value(guard)}) "
        lanes = min(len(offsets), widest_run(tensor.dtype))
        while not all(
            starts_a_vector(tensor, offset, lanes) if n % lanes == 0 else offset is before + 1
            for n, (before, offset) in enumerate(zip([offsets[0], *offsets], offsets))
        ):
            lanes //= 2
        for n in range(0, len(offsets), lanes):
            address, run = self.address(tensor, offsets[n]), ", ".join(values[n : n + lanes])
            self.lines.append(f"{test}store({address}, {run});")

    def _load_run(self, tensor: Tensor, start: Expr, lanes: int) -> None:
        elements = [tensor[start + n] for n in range(lanes)]
        if not all(element in self._done for element in elements):
            text = f"load<{lanes}>({self.address(tensor, start)})"
            zeros = f"Vector<{type_name(tensor.dtype)}, {lanes}>{{}}"
            name = self._hold("auto", self._guarded(tensor, start, text, zeros))
            for n, element in enumerate(elements):
                self._done.setdefault(element, _loaded(tensor, f"{name}.at[{n}]"))

    def _guarded(self, tensor: Tensor, offset: Expr, read: str, otherwise: str) -> str:
        test = inside_buffer(tensor, offset)
        return read if test is TRUE else f"{self.value(test)} ? {read} : {otherwise}"

    def _define(self, expr: Expr) -> None:
        if expr not in self._done:
            text = self._text(expr, [self._done[arg] for arg in expr.args])
            self._done[expr] = self._hold(_type(expr), text) if expr.args else text

    def _hold(self, kind: str, text: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {kind} {name} = {text};")
        return name

    def _divisor(self, size: int) -> str:
        positive = maximum(size, 1)
        text = self._size(positive, f"u{_type(ix.index(positive))}")
        return text if is_open(positive) else f"{text}u"

    def _text(self, expr: Expr, args: list[str]) -> str:
        op, kind = expr.op, _type(expr)
        match op:
            case "const":
                return _literal(expr)
            case "size":
                return self._size(expr.value, kind)
            case "within":
                return f"uint64({args[0]}) < uint64({args[1]})"
            case "operand":
                return str(expr.value[1])
            case "load":
                self._buffers[expr.value] = None
                element = _loaded(expr.value, f"{expr.value.name}[{args[0]}]")
                return self._guarded(expr.value, expr.args[0], element, f"{kind}{{}}")
            case "linear":
                terms = [
                    f"{kind}({a}) * {self._size(c, kind)}" for a, c in zip(args, expr.value[0])
                ]
                return " + ".join([*terms, self._size(expr.value[1], kind)])
            case "quotient" | "residue":  # never of a negative number
                sign = "/" if op == "quotient" else "%"
                return f"u{_type(expr.args[0])}({args[0]}) {sign} {self._divisor(expr.value)}"
            case "inside":
                ends = expr.value, maximum(expr.value - 1, 0)
                extent, last = (self._size(end, _type(ix.index(end))) for end in ends)
                return f"{args[0]} < 0 ? 0 : {args[0]} < {extent} ? {args[0]} : {last}"
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "cast" | "raw_cast":
                source = f"widen({args[0]})" if expr.args[0].dtype == "float16" else args[0]
                return f"to_half({source})" if expr.dtype == "float16" else f"{kind}({source})"
            case "reinterpret":
                return f"bits_as<{kind}>({args[0]})"
        code = FUNCTIONS[op.removeprefix("raw_")].cuda
        if code.kind == "library":
            return f"{code.name}{'f' * (expr.dtype == 'float32')}({', '.join(args)})"
        assert code.kind == "operator", op
        match op:
            case "min" | "max":
                return f"{args[0]} {code.name} {args[1]} ? {args[0]} : {args[1]}"
            case "isnan":
                return f"{args[0]} {code.name} {args[0]}"
            case "not":
                return f"{'!' if expr.dtype == 'bool' else code.name}{args[0]}"
        if expr.dtype == INDEX:
            args = [f"{kind}({arg})" for arg in args]
        elif op in _WRAPPING and expr.dtype in dtypes.INTEGERS:
            # In C++ only unsigned arithmetic wraps.
            args = [f"uint{max(32, 8 * dtypes.itemsize(expr.dtype))}({arg})" for arg in args]
        return f"{args[0]} {code.name} {args[1]}"


def _type(expr: Expr) -> str:
    """Indices take 32 bits where no step of computing them can overflow that."""
    if expr.dtype != INDEX:
        return expr.dtype
    terms, constant = ix.linear_terms(expr)
    reach = sum(magnitude(c) * magnitude(atom.lo, atom.hi, 1) for atom, c in terms.items())
    return "int32" if reach + magnitude(constant) < 1 << 31 else "int64"


def magnitude(*sizes: int) -> int:
    """The farthest from 0 that any of them can be."""
    return max(max(-least(size), greatest(size)) for size in sizes)


def _loaded(tensor: Tensor, element: str) -> str:
    return f"bool({element})" if tensor.dtype == "bool" else element


def _literal(expr: Expr) -> str:
    dtype, value = expr.dtype, expr.value
    if dtype == "bool":
        return str(value).lower()
    if dtype in dtypes.FLOATS and (dtype in dtypes.HALVES or not math.isfinite(value)):
        unsigned = f"uint{8 * dtypes.itemsize(dtype)}"
        bits = int(np.array(value, dtypes.NUMPY[dtype]).view(unsigned))
        return f"bits_as<{dtype}>({unsigned}({bits:#x}ull))"
    if dtype in dtypes.FLOATS:
        return f"{dtype}({value!r})"
    return f"{_type(expr)}({value if abs(value) < 1 << 63 else f'{value % 2**64}ull'})"


def _runs(loads: Sequence[Expr]) -> dict[Expr, tuple[Tensor, Expr, int]]:
    """For each load that shares an aligned vector with enough others, that vector."""
    found: dict[Expr, tuple[Tensor, Expr, int]] = {}
    for lanes in (16, 8, 4, 2):
        sharing = defaultdict(list)
        for load in loads:
            offset = load.args[0]
            if is_open(lane := ix.linear_terms(offset)[1] % lanes):
                continue
            start = offset - lane
            if load not in found and starts_a_vector(load.value, start, lanes):
                sharing[load.value, start, lanes].append(load)
        for run, members in sharing.items():
            if len(members) >= max(2, lanes // 2):
                found |= dict.fromkeys(members, run)
    return found
