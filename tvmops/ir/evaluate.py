"""Evaluates expressions with NumPy, as the oracle for compiled code. It shares no code with it.

Floats are carried in float64 throughout, and rounded only where an expression casts to a half type
or takes their bits.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder, producers, topological
from tvmops.ir.functions import FUNCTIONS
from tvmops.ir.rankings import as_count
from tvmops.ir.scalar import DATA_INDEX_LIMIT, Reduction, all_of, conjuncts

Array = np.ndarray[Any, Any]
Disturbance = Callable[[Expr, Sequence[Array], Array], Array]
"""Replaces an expression's value, given that and its operands. A reduction has none."""
_GRID_LIMIT = 1 << 22


def evaluate(
    outputs: Sequence[Tensor], leaves: Mapping[Tensor, Array], disturb: Disturbance | None = None
) -> list[Array]:
    """The value of each tensor, from those of the leaves."""
    arrays = dict(leaves)
    for tensor in producers(outputs):
        if tensor.body is not None:
            arrays[tensor] = evaluate_over(tensor.body, tensor.axes, arrays, tensor.shape, disturb)
    return [arrays[tensor] for tensor in outputs]


def evaluate_over(
    body: Expr,
    axes: Sequence[Expr],
    arrays: Mapping[Tensor, Array],
    shape: Sequence[int],
    disturb: Disturbance | None = None,
) -> Array:
    """`body` at every point of `axes`, whose extents are `shape`."""
    body, result = as_count(body), np.empty(shape, _carrier(body.dtype))
    variables = [e for e in postorder([body]) if e.op == "axis" and e not in axes]
    variables = [*axes, *variables]
    ranges = [np.arange(extent) for extent in [*shape, *(v.extent for v in variables[len(axes) :])]]
    for block in _blocks(body, variables, ranges, len(axes)) if result.size else ():
        grid = dict(zip(variables, np.ix_(*block)))
        with np.errstate(all="ignore"):
            given = {v: g for v, g in grid.items() if v.op == "axis"}
            value = _value(body, given, arrays, grid, disturb)
        where = np.ix_(*block[: len(axes)])
        result[where] = value.reshape(value.shape[: len(axes)])
    return result


def _blocks(body: Expr, variables: list[Expr], ranges: list[Array], outputs: int) -> Any:
    """Parts of the output that are small enough to evaluate whole."""
    products = {r.sources[0] for r in _reductions(body) if _is_product(r)}
    spans = {e.axes for e in postorder([body]) if e not in products}
    cuts = [1] * len(ranges)

    def size(span: frozenset[Expr]) -> int:
        return math.prod(-(-len(r) // c) for v, r, c in zip(variables, ranges, cuts) if v in span)

    while size(largest := max(spans, key=size)) > _GRID_LIMIT:
        free = [n for n in range(outputs) if variables[n] in largest and cuts[n] < len(ranges[n])]
        if not free:
            break
        cuts[free[0]] = min(2 * cuts[free[0]], len(ranges[free[0]]))
    return itertools.product(*map(np.array_split, ranges, cuts))


def _reductions(body: Expr) -> list[Reduction]:
    return [Reduction.of(e) for e in postorder([body]) if e.op == "reduce"]


def _is_product(reduction: Reduction) -> bool:
    source = reduction.sources[0]
    covered = set(reduction.axes) <= source.axes
    return reduction.kind == "add" and source.op == "mul" and covered


def _carrier(dtype: str) -> str:
    return "float64" if dtype in dtypes.FLOATS else "int64" if dtype == INDEX else dtype


def _value(
    expr: Expr,
    given: Mapping[Expr, Array],
    arrays: Mapping[Tensor, Array],
    grid: dict[Expr, Array],
    disturb: Disturbance | None,
) -> Array:
    done = dict(given)
    for part in topological([expr], lambda e: () if e.op == "reduce" else e.args):
        if part in done:
            continue
        if part.op == "reduce":
            args, value = [], _reduce(Reduction.of(part), given, arrays, grid, disturb)
        else:
            value = _apply(part, args := [done[arg] for arg in part.args], arrays)
        value = np.asarray(value).astype(_carrier(part.dtype), copy=False)
        done[part] = disturb(part, args, value) if disturb else value
    return done[expr]


def _apply(expr: Expr, args: list[Array], arrays: Mapping[Tensor, Array]) -> Any:
    match expr.op:
        case "const":
            return np.array(expr.value, _carrier(expr.dtype))
        case "linear":
            return sum(arg * c for arg, c in zip(args, expr.value[0])) + expr.value[1]
        case "quotient":
            return args[0] // expr.value
        case "residue":
            return args[0] % expr.value
        case "inside":
            return np.clip(args[0], 0, expr.value - 1)
        case "load":
            array = arrays[expr.value].reshape(expr.value.shape)
            where = tuple(np.clip(i, 0, n - 1) for i, n in zip(args, array.shape))
            return array[where] if array.size else 0
        case "cast":
            return _cast(args[0], expr.dtype)
        case "reinterpret":
            return args[0].astype(dtypes.NUMPY[expr.args[0].dtype]).view(dtypes.NUMPY[expr.dtype])
        case "select":
            return np.where(*args)
    return FUNCTIONS[expr.op].evaluate(*args)


def _cast(value: Array, dtype: str) -> Any:
    if dtype in dtypes.HALVES:
        return value.astype(dtypes.NUMPY[dtype])
    if dtype == INDEX:
        return np.clip(np.nan_to_num(value.astype("float64")), -DATA_INDEX_LIMIT, DATA_INDEX_LIMIT)
    if dtype in dtypes.INTEGERS and value.dtype.kind == "f":
        lo, hi = (np.array(bound, dtype) for bound in dtypes.extremes(dtype))
        whole = np.where(np.isnan(value), 0, value).astype(dtype)
        return np.where(value >= hi, hi, np.where(value <= lo, lo, whole))
    return value


def _reduce(
    reduction: Reduction,
    given: Mapping[Expr, Array],
    arrays: Mapping[Tensor, Array],
    grid: dict[Expr, Array],
    disturb: Disturbance | None,
) -> Any:
    rank = max((g.ndim for g in grid.values()), default=0)
    places = tuple(int(np.argmax(grid[axis].shape)) for axis in reduction.axes)

    def at(expr: Expr, extra: Mapping[Expr, Array] = {}) -> Array:
        value = _value(expr, {**given, **extra}, arrays, grid, disturb)
        return value.reshape(value.shape or (1,) * rank)

    if _is_product(reduction):
        a, b = (at(factor) for factor in reduction.sources[0].args)
        shape = [1 if n in places else max(p) for n, p in enumerate(zip(a.shape, b.shape))]
        labels = [[n for n, size in enumerate(s) if size > 1] for s in (a.shape, b.shape, shape)]
        a, b = a.squeeze(), b.squeeze()
        return np.einsum(a, labels[0], b, labels[1], labels[2], optimize=True).reshape(shape)
    if reduction.kind != "custom":
        steps = {axis: grid[axis] for axis in reduction.axes}
        if (tests := _coarse_tests(reduction)) is not None:
            counts = at(tests)
            steps = {a: _live(steps[a], counts, n) for a, n in zip(reduction.axes, places)}
        source = np.broadcast_arrays(at(reduction.sources[0], steps), *steps.values())[0]
        fold: Any = FUNCTIONS[reduction.kind].evaluate
        return fold.reduce(source, axis=places, keepdims=True, dtype=source.dtype)
    operands = [e for e in postorder(reduction.combiners) if e.op == "operand"]
    state = [at(start) for start in reduction.identities]
    for point in itertools.product(*(range(axis.extent) for axis in reduction.axes)):
        here = {axis: np.array(n) for axis, n in zip(reduction.axes, point)}
        sides = {"lhs": state, "rhs": [at(source, here) for source in reduction.sources]}
        bound = {e: sides[e.value[0]][e.value[1]] for e in operands}
        state = [at(combiner, bound) for combiner in reduction.combiners]
    return state[reduction.which]


def _coarse_tests(reduction: Reduction) -> Expr | None:
    """Conditions without which a term is the identity, and which span fewer axes than it does."""
    term = reduction.sources[0]
    if term.op != "select" or term.args[2] is not reduction.identities[0] or _reductions(term):
        return None
    tests = all_of(test for test in conjuncts(term.args[0]) if test.axes < term.axes)
    return tests if tests.axes < term.axes else None


def _live(steps: Array, counts: Array, place: int) -> Array:
    """The steps at which any term counts, and one of the others."""
    live = np.atleast_1d(counts.any(tuple(n for n in range(counts.ndim) if n != place)))
    if live.size != steps.size or not live.size:
        return steps
    live[live.argmin()] = True
    return np.compress(live, steps, place)
