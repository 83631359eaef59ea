"""Reads TE tensors into our expressions, giving them the meaning of the numerical contract.

Half types are widened to float32 inside an operator, `te.max` and `te.min` propagate NaN and start
from an infinity, and `!=` is true for a NaN. What is not in the table of `functions`, or among the
few forms that `_Reader.convert` lists, is refused by name.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import at_most, divides, greatest, is_open, maximum, minimum, typical
from tvmops.core.errors import BadType, Unsupported
from tvmops.core.spec import as_shape
from tvmops.ir import index as ix
from tvmops.ir import scalar
from tvmops.ir.bounds import Check, range_check
from tvmops.ir.evaluate import evaluate_over
from tvmops.ir.expr import INDEX, Expr, Tensor, topological
from tvmops.ir.functions import COMPOSED, FUNCTIONS, Composed
from tvmops.ir.philox import philox
from tvmops.ir.rankings import lift_sort
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import call, cast, cast_tensor, const
from tvmops.ir.te_ranges import Covering, covering, probe
from tvmops.ir.te_sizes import size_of_variable

_LINEAR = {"Add": "add", "Sub": "sub", "Mul": "mul"}
_DIVISIONS = ("Div", "Mod", "FloorDiv", "FloorMod")
_ON_BITS = ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LShift", "RShift")


@functools.cache
def _meanings(name: str) -> list[Composed]:
    """Of a TVM node or intrinsic. They differ in the dtypes that they take."""
    plain = [
        Composed(function.operands, function.dtypes, functools.partial(call, op))
        for op, function in FUNCTIONS.items()
        if name in function.te
    ]
    return [COMPOSED[name]] if name in COMPOSED else plain


def _meaning(name: str, operands: int, dtype: str) -> Composed:
    shown = name.removeprefix("extern.").replace("prim.", "tirx.")
    if not _meanings(name):
        kind = "external function" if name.startswith("extern.") else "intrinsic"
        raise Unsupported(f"the {kind} {shown!r} is not supported")
    fitting = [meaning for meaning in _meanings(name) if dtype in meaning.dtypes]
    if not fitting:
        needs = "floats" if "float32" in _meanings(name)[0].dtypes else "integers"
        raise Unsupported(f"{shown} needs {needs}, not {dtype}; cast with astype")
    if operands != fitting[0].operands:
        raise BadType(f"{shown} takes {fitting[0].operands} operands, not {operands}")
    return fitting[0]


def read_te(
    outputs: Sequence[Any], leaf_for: Callable[[Any], Tensor], owner: str
) -> tuple[list[Tensor], list[Check]]:
    """The tensors for TE `outputs`, and the checks of their reductions' bounds.

    `leaf_for` gives what stands for a tensor that `te.compute` did not make.
    """
    network = _Network(leaf_for, owner)
    tensors = [cast_tensor(network.tensor(out), dtypes.canonical(out.dtype)) for out in outputs]
    return tensors, network.checks


class _Network:
    def __init__(self, leaf_for: Callable[[Any], Tensor], owner: str) -> None:
        self.leaf_for, self.owner, self.checks = leaf_for, owner, list[Check]()
        self._stages: dict[Any, list[Tensor]] = {}

    def tensor(self, tensor: Any) -> Tensor:
        def sources(operation: Any) -> list[Any]:
            return [t.op for t in operation.input_tensors if self._is_unread(t.op)]

        if not isinstance(tensor.op, te.ComputeOp):
            return self.leaf_for(tensor)
        for operation in topological([tensor.op], sources) if self._is_unread(tensor.op) else ():
            if self._is_unread(operation):
                count = operation.num_outputs
                self._stages[operation] = [_Reader(self).stage(operation, n) for n in range(count)]
        return self._stages[tensor.op][int(tensor.value_index)]

    def _is_unread(self, operation: Any) -> bool:
        return isinstance(operation, te.ComputeOp) and operation not in self._stages


def _widen(value: Expr) -> Expr:
    return cast(value, dtypes.arithmetic(value.dtype))


def _scalable(index: Expr, factor: Expr) -> Expr:
    """`index`, saturated so that a constant `factor` cannot make it overflow back into range."""
    if not ix.is_fixed(factor):
        return index
    scale = abs(greatest(factor.value) if find(index, "load") else typical(factor.value))
    if _magnitude(index) * scale < 1 << 62:
        return index
    limit = (1 << 61) // maximum(abs(factor.value), 1) + 1
    return call("max", call("min", index, limit), -limit)


def _magnitude(index: Expr) -> int:
    return max(-typical(index.lo), typical(index.hi))


def extent_in_te(extent: Any, what: str = "a size") -> int:
    """The number or the open size that a TE expression spells."""
    if isinstance(extent, int | tirx.IntImm):
        return int(extent)
    try:
        found = _Reader(None).read(extent)
    except Unsupported:
        found = scalar.FALSE
    if found.dtype in dtypes.INTEGERS or (found.dtype == INDEX and not found.dims):
        found = _simplified(cast(found, INDEX))
    if found.dtype != INDEX or not ix.is_fixed(found):
        raise Unsupported(f"{what} is not a constant, nor arithmetic on the sizes of the inputs")
    size: int = found.value
    return size


def _simplified(index: Expr) -> Expr:
    """Its number, if it is arithmetic on numbers alone, such as the ceiling of a float."""
    if index.op == "const" or index.axes or index.dims or find(index, "load"):
        return index

    def rounded(part: Expr, _: object, value: Any) -> Any:
        return value.astype(dtypes.NUMPY[part.dtype]) if part.dtype in dtypes.FLOATS else value

    return ix.index(int(evaluate_over(index, (), {}, (), rounded)))


def sizes_from_te(given: Any) -> Any:
    """With numbers and open sizes for what spells them in TE, also inside tuples and lists."""
    if isinstance(given, tvm_ffi.Array) or type(given) in (tuple, list):
        return (list if type(given) is list else tuple)(map(sizes_from_te, given))
    if isinstance(given, tvm.ir.Expr) and not isinstance(given, te.Tensor):
        with contextlib.suppress(Unsupported):
            return extent_in_te(given)
    return given


def _fixed(value: Any, what: str) -> int:
    if not isinstance(value, tirx.IntImm):
        raise Unsupported(f"{what} is not a constant; sizes must be known when compiling")
    return int(value)


class _Reader:
    """Reads one stage. Integers that depend on axes alone, and fit their type, become indices."""

    def __init__(self, network: _Network | None) -> None:
        self.network, self.name = network, ""
        self.known: dict[Any, Expr] = {}
        self.size = self.steps = 0
        """How many elements the stage has, and how many times its body is evaluated."""

    def stage(self, operation: Any, n: int) -> Tensor:
        what = f"a size of tensor {operation.name!r}"
        shape = as_shape(extent_in_te(axis.dom.extent, what) for axis in operation.axis)
        for extent in shape:
            assume(0, "<=", extent)
        self.size = self.steps = math.prod(shape)
        self.name = operation.name
        self.known.update(zip((axis.var for axis in operation.axis), ix.output_axes(shape)))
        body = operation.body[n]
        value = self.reduction(body) if isinstance(body, tirx.Reduce) else self.data(body)
        return Tensor.computed(shape, lift_sort(value))

    def reduction(self, expr: Any) -> Expr:
        axes, extents, within = self.reduce_axes(expr)
        sources = [self.data(source) for source in expr.source]
        reducer, which = expr.combiner, int(expr.value_index)
        for side, variables in (("lhs", reducer.lhs), ("rhs", reducer.rhs)):
            for n, variable in enumerate(variables):
                self.known[variable] = scalar.operand(side, n, sources[n].dtype)
        combiners = [self.data(result) for result in reducer.result]
        starts = [cast(self.data(e), s.dtype) for e, s in zip(reducer.identity_element, sources)]
        initial = [self.data(value) for value in expr.init]
        own = {scalar.operand(side, which, sources[which].dtype): side for side in ("lhs", "rhs")}
        if own.keys() >= set(find(combiners[which], "operand")):
            # One of several values that does not look at the others is a reduction of its own.
            first = {old: scalar.operand(side, 0, old.dtype) for old, side in own.items()}
            combiners = [substitute(combiners[which], first)]
            sources, starts, initial = (
                [*part[which : which + 1]] for part in (sources, starts, initial)
            )
            which = 0
        kind = _kind(combiners, starts, dtypes.canonical(expr.ty.dtype))
        if kind != "custom":
            starts = [scalar.identity(kind, sources[0].dtype)]
        condition = within & self.data(expr.condition)
        if 0 in extents:
            return (initial or starts)[which]
        if kind == "custom":
            parts = tuple(sources), tuple(initial or starts), tuple(combiners)
            return _only_where(condition, scalar.Reduction(kind, axes, *parts, which)).build()
        folded = scalar.reduce(kind, scalar.select(condition, sources[0], starts[0]), axes)
        return call(kind, initial[0], folded) if initial else folded

    def reduce_axes(self, expr: Any) -> tuple[tuple[Expr, ...], list[int], Expr]:
        """Its axes, their extents, and where they are within bounds that are not fixed."""
        axes, extents, within = [], [], scalar.TRUE
        for n, given in enumerate(expr.axis):
            first, stop = self.bounds(given.dom)
            length = _simplified(stop - first)
            if ix.is_fixed(length):
                found = Covering(first, maximum(length.value, 0))
            else:
                found = covering(first, stop, probe(n), self.probed(expr, n))
            axes.append(ix.axis(f"r{n}", found.extent))
            extents.append(found.extent)
            self.steps *= found.extent
            step = self.known[given.var] = axes[-1] + found.start
            if self.network and (overruns := within & found.overruns) is not scalar.FALSE:
                check = range_check(overruns, found.outside, self.network.owner, self.name)
                self.network.checks += [check] * bool(self.size)
            within &= scalar.TRUE if ix.is_fixed(length) else (step >= first) & (step < stop)
        return tuple(axes), extents, within

    def bounds(self, domain: Any) -> tuple[Expr, Expr]:
        """TVM keeps the end less the start. Apart, neither wraps nor hides the other."""
        first, extent = self.bound(domain.min), domain.extent
        if isinstance(extent, tirx.Sub) and self.bound(extent.b) is first:
            return first, self.bound(extent.a)
        return first, first + self.bound(extent)

    def bound(self, expr: Any) -> Expr:
        kind = type(expr).__name__
        if kind in ("Min", "Max"):
            return call(kind.lower(), self.bound(expr.a), self.bound(expr.b))
        if kind == "Cast" and dtypes.canonical(expr.ty.dtype) == "int64":
            whole = dtypes.canonical(expr.value.ty.dtype) in dtypes.INTEGERS
            return self.bound(expr.value) if whole else self.index(expr)
        return self.index(expr)

    def probed(self, expr: Any, first: int) -> list[Expr]:
        """The reduction's terms, with probes for its axes from the `first` on."""
        reader = _Reader(self.network)
        reader.known = self.known | {a.var: probe(n) for n, a in enumerate(expr.axis) if n >= first}
        return [reader.data(source) for source in expr.source]

    def data(self, expr: Any) -> Expr:
        return cast(self.read(expr), dtypes.arithmetic(dtypes.canonical(expr.ty.dtype)))

    def index(self, expr: Any) -> Expr:
        """A subscript. An offset added to an index from data stays apart, so loads vectorise."""
        if type(expr).__name__ in _LINEAR:
            a, b = self.index(expr.a), self.index(expr.b)
            if not (find(a, "load") and find(b, "load")):
                if isinstance(expr, tirx.Mul):
                    a, b = _scalable(a, b), _scalable(b, a)
                return call(_LINEAR[type(expr).__name__], a, b)
        return cast(self.read(expr), INDEX)

    def read(self, expr: Any) -> Expr:
        if expr not in self.known:
            value = self.convert(expr)
            if value.dtype == INDEX:
                dtype = dtypes.canonical(expr.ty.dtype)
                value = value if scalar.fits(value, dtype) else cast(value, dtype)
            self.known[expr] = value
        return self.known[expr]

    def alike(self, *exprs: Any) -> list[Expr]:
        values = [self.read(expr) for expr in exprs]
        if all(value.dtype == INDEX for value in values):
            return values
        dtype = dtypes.arithmetic(dtypes.canonical(exprs[0].ty.dtype))
        return [cast(value, dtype) for value in values]

    def convert(self, expr: Any) -> Expr:
        kind, dtype = type(expr).__name__, dtypes.canonical(expr.ty.dtype)
        match kind:
            case "IntImm":
                small = dtype in dtypes.INTEGERS and abs(expr.value) < scalar.DATA_INDEX_LIMIT
                return const(expr.value, INDEX if small else dtype)
            case "FloatImm":
                return const(expr.value, dtypes.arithmetic(dtype))
            case "Not" | "BitwiseNot":
                return self.function(kind, [expr.a])
            case _ if _meanings(kind):
                return self.binary(kind, expr.a, expr.b)
            case "Select":
                return self.select(expr.condition, expr.true_value, expr.false_value)
            case "Cast":
                value = self.read(expr.value)
                if value.dtype == INDEX and dtype in dtypes.INTEGERS:
                    return value
                if value.dims and not value.axes and not find(value, "load"):
                    # A fixed size would be a literal, which is not rounded to 16 bits either.
                    return cast(value, dtypes.arithmetic(dtype))
                return _widen(cast(value, dtype))
            case "Let":
                value = self.read(expr.value)
                if self.known.setdefault(expr.var, value) is not value:
                    raise Unsupported(f"tirx.Let binds variable {expr.var.name!r} twice")
                return self.read(expr.body)
            case "Call" if isinstance(expr.op, tvm.ir.Op):
                return self.intrinsic(expr.op.name, list(expr.args), dtype)
            case "Var" if (size := size_of_variable(expr)) is not None:
                return ix.index(size)
            case "Var":
                raise Unsupported(f"variable {expr.name!r} is not an axis of its te.compute")
        raise Unsupported(f"TE expressions of kind {kind} are not supported")

    def select(self, condition: Any, if_true: Any, if_false: Any) -> Expr:
        test, (a, b) = self.data(condition), self.alike(if_true, if_false)
        return scalar.select(cast(test, "bool"), a, b)

    def binary(self, kind: str, left: Any, right: Any) -> Expr:
        dtype = dtypes.canonical(left.ty.dtype)
        meaning, (a, b) = _meaning(kind, 2, dtype).meaning, self.alike(left, right)
        shifts = a.dtype == INDEX and kind == "RShift" and b.op == "const" and 0 <= b.value < 31
        if shifts and at_most(0, a.lo) and scalar.fits(a, dtype):
            return ix.floordiv(a, 1 << b.value)  # so that a template sees the blocks
        if a.dtype == INDEX and kind in _ON_BITS:
            a, b = cast(a, dtype), cast(b, dtype)
        if kind in _DIVISIONS and b.op == "size" and not divides(b.value, self.steps):
            assume(minimum(self.steps, 1), "<=", abs(b.value))
        value = meaning(a, b)
        exact = value.dtype != INDEX or (ix.is_fixed(value) and is_open(value.value))
        if not exact and _magnitude(value) >= scalar.DATA_INDEX_LIMIT:
            # Indices neither wrap nor divide exactly out here, as in a hash of the position.
            return meaning(cast(a, dtype), cast(b, dtype))
        return value

    def function(self, name: str, args: list[Any]) -> Expr:
        """Its first operand gives the others their type."""
        dtype = dtypes.canonical(args[0].ty.dtype) if args else "float32"
        meaning = _meaning(name, len(args), dtype).meaning
        if name == "tirx.nextafter" and dtype in dtypes.HALVES:
            raise Unsupported(f"te.nextafter is not supported on {dtype}, which is widened")
        return meaning(*(cast(self.data(arg), dtypes.arithmetic(dtype)) for arg in args))

    def load(self, tensor: Any, subscripts: list[Any]) -> Expr:
        for n, subscript in enumerate(subscripts):
            if (dtype := dtypes.canonical(subscript.ty.dtype)) in dtypes.FLOATS:
                raise BadType(
                    f"subscript {n} of tensor {tensor.name!r} is a float ({dtype}), and must be an "
                    "integer; divide with //, or convert it with .astype('int32')"
                )
        if self.network is None:
            raise Unsupported("an element of a tensor is no size")
        return _widen(scalar.load(self.network.tensor(tensor), list(map(self.index, subscripts))))

    def intrinsic(self, name: str, args: list[Any], dtype: str) -> Expr:
        if name == "tirx.call_pure_extern":
            name, args = f"extern.{args[0].value}", args[1:]
        match name:
            case "te.tensor_load":
                return self.load(args[0], args[1:])
            case "prim.if_then_else":
                return self.select(*args)
            case "prim.likely":
                return self.read(args[0])
            case "tirx.reinterpret":
                source = dtypes.canonical(args[0].ty.dtype)
                if dtypes.itemsize(source) != dtypes.itemsize(dtype) or "bool" in (source, dtype):
                    raise Unsupported(f"tirx.reinterpret cannot read {source} as {dtype}")
                return _widen(scalar.reinterpret(cast(self.read(args[0]), source), dtype))
            case "extern.philox":  # four counter words, two key words, and which result
                words = [cast(self.data(arg), "uint32") for arg in args[:6]]
                return philox(words[:4], words[4:])[_fixed(args[6], "philox's word")]
        return cast(self.function(name, args), dtypes.arithmetic(dtype))


def _only_where(condition: Expr, reduction: scalar.Reduction) -> scalar.Reduction:
    """A custom reducer's start need not be neutral, so an excluded term must not be combined.

    The condition rides along as one more value, for the combiners to see.
    """
    if condition is scalar.TRUE:
        return reduction
    wanted = scalar.operand("rhs", len(reduction.sources), "bool")
    sources = [scalar.select(condition, source, 0) for source in reduction.sources]
    combiners = [
        scalar.select(wanted, combiner, scalar.operand("lhs", n, combiner.dtype))
        for n, combiner in enumerate(reduction.combiners)
    ]
    return reduction._replace(
        sources=(*sources, condition),
        identities=(*reduction.identities, scalar.FALSE),
        combiners=(*combiners, wanted),
    )


def _kind(combiners: list[Expr], starts: list[Expr], declared: str) -> str:
    """Which standard reduction this is, if any."""
    combiner, start = combiners[0], starts[0]
    kind = (
        {"and": "min", "or": "max"}.get(combiner.op, "") if start.dtype == "bool" else combiner.op
    )
    plain = len({arg for arg in combiner.args if arg.op == "operand"}) == 2
    if len(combiners) > 1 or not plain or kind not in ("add", "mul", "min", "max"):
        return "custom"
    expected = [scalar.identity(kind, start.dtype)]
    if kind in ("min", "max") and declared in dtypes.FLOATS:
        finite = tirx.max_value(declared) if kind == "min" else tirx.min_value(declared)
        expected.append(const(finite.value, start.dtype))
    return kind if start in expected else "custom"
