"""Simplified index arithmetic agrees with Python's integers at every point."""

import itertools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tvmops.ir import index as ix
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call

EXTENTS = (4, 6, 5)
AXES = ix.output_axes(EXTENTS)
POINTS = list(itertools.product(*map(range, EXTENTS)))
PYTHON = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
}


def grow(trees):
    divisors = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24])
    digits = st.builds(
        lambda x, a, b: (
            "add",
            ("mul", ("floormod", ("floordiv", x, a), b), a),
            ("floormod", x, a),
        ),
        trees,
        divisors,
        divisors,
    )
    return st.one_of(
        st.tuples(st.sampled_from(["floordiv", "floormod"]), trees, divisors),
        st.tuples(st.just("add"), st.tuples(st.just("mul"), trees, st.integers(-12, 12)), trees),
        st.tuples(st.sampled_from(["add", "sub", "mul", "min", "max"]), trees, trees),
        digits,
    )


TREES = st.recursive(st.sampled_from("012") | st.integers(-13, 13), grow, max_leaves=8)


def built(tree, axes=AXES):
    if isinstance(tree, tuple):
        return call(tree[0], built(tree[1], axes), built(tree[2], axes))
    return axes[int(tree)] if isinstance(tree, str) else ix.index(tree)


def wanted(tree, point):
    if isinstance(tree, tuple):
        return PYTHON[tree[0]](wanted(tree[1], point), wanted(tree[2], point))
    return point[int(tree)] if isinstance(tree, str) else tree


def values(expr):
    """At every point, without the simplifier, checking the bounds of each node on the way."""
    args = [values(arg) for arg in expr.args]
    match expr.op:
        case "const":
            result = np.full(len(POINTS), expr.value)
        case "axis":
            result = np.array(POINTS)[:, AXES.index(expr)]
        case "linear":
            result = sum(a * c for a, c in zip(args, expr.value[0])) + expr.value[1]
        case "quotient" | "residue":
            assert args[0].min() >= 0, "generated code divides without a sign"
            result = divmod(args[0], expr.value)[expr.op == "residue"]
        case op:
            result = {"mul": np.multiply, "min": np.minimum, "max": np.maximum}[op](*args)
    assert expr.lo <= result.min() and result.max() <= expr.hi
    return result


@settings(max_examples=400)
@given(TREES)
def test_simplification_keeps_values_and_bounds(tree):
    assert values(built(tree)).tolist() == [wanted(tree, point) for point in POINTS]


@settings(max_examples=200)
@given(TREES, TREES)
def test_substitution_keeps_values(outer, inner):
    inner = ("floormod", inner, EXTENTS[1])
    result = substitute(built(outer), {AXES[1]: built(inner)})
    assert values(result).tolist() == [
        wanted(outer, (p[0], wanted(inner, p), p[2])) for p in POINTS
    ]


@given(TREES, TREES)
def test_a_comparison_is_decided_only_if_it_holds_everywhere(a, b):
    for op, python in (("lt", operator.lt), ("le", operator.le), ("eq", operator.eq)):
        test = call(op, built(a), built(b))
        if test.op == "const":
            actual = [test.value] * len(POINTS)
        else:
            actual = getattr(operator, test.op)(*map(values, test.args)).tolist()
        assert actual == [python(wanted(a, point), wanted(b, point)) for point in POINTS]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5))
def test_flattening_undoes_unflattening(shape):
    position = ix.axis("position", int(np.prod(shape)))
    assert ix.flatten(ix.unflatten(position, shape), shape) is position
    axes = ix.output_axes(shape)
    assert ix.unflatten(ix.flatten(axes, shape), shape) == axes
