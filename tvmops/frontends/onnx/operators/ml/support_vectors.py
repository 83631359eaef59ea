"""Converters for support vector machines, which are laid out as in LIBSVM.

Each pair of classes i < j has a margin, which is a vote for i if it is positive. The pairs come in
the order (0, 1), (0, 2), ..., (1, 2), and so on. A machine without support vectors is linear.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core.errors import BadValue, Unsupported
from tvmops.core.limits import require_memory
from tvmops.core.wording import listed
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.ml.domain import (
    DOMAIN,
    as_items,
    both_classes,
    classes_of,
    labelled,
    transformed,
    warn_of_label,
)
from tvmops.frontends.onnx.operators.operands import as_type, filled, require_choice, table
from tvmops.graph.control_flow import scan, while_loop
from tvmops.runtime.arrays import Array

# LIBSVM's constants. Its probabilities are where its iteration stops, and not the exact solution.
_LEAST_CHANCE, _CLOSE_ENOUGH, _MOST_SWEEPS = 1e-7, 0.005, 100


def _numbers(name: str, listed: Any, *shape: int) -> Array:
    array = np.array(listed or (), "float32")
    if min(shape) < 0 or array.size != np.prod(shape):
        raise BadValue(f"{name} must hold {' x '.join(map(str, shape))} numbers, not {array.size}")
    return array.reshape(shape)


def _kernel(x: Any, listed: Any, count: int, kind: str, parameters: Any) -> Any:
    """How like each item is to each of the `count` support vectors."""
    require_choice("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    vectors = table(_numbers("support_vectors", listed, count, x.shape[1]))
    gamma, offset, degree = _numbers("kernel_params", parameters or (0, 0, 0), 3).tolist()
    if kind == "RBF":
        gaps = x[:, None] - vectors
        return ops.exp(-gamma * (gaps * gaps).sum(-1))
    products = ops.linear(x, vectors)
    if kind == "LINEAR":
        return products
    scaled = gamma * products + offset
    return scaled**degree if kind == "POLY" else ops.tanh(scaled)


def _weighted(x: Any, weights: Array) -> Any:
    """In float64, since the terms of a margin can be thousands of times its size."""
    return ops.linear(as_type(x, "float64"), table(weights, "float64"))


def _affine(x: Any, coefficients: Any, rows: int, rho: Any) -> Any:
    if not rho:
        raise BadValue("it has no rho")
    weights = _numbers("coefficients", coefficients, rows, x.shape[1])
    return as_type(_weighted(x, weights) + rho[0], "float32")


@converts("SVMRegressor", domain=DOMAIN)
def _svm_regressor(
    site: Site,
    *,
    coefficients: Any,
    rho: Any,
    kernel_params: Any = None,
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Any = None,
) -> Any:
    if post_transform != "NONE":
        raise Unsupported(
            f"post_transform {post_transform} is not supported, as ONNX Runtime ignores it here; "
            "apply it in a node of its own"
        )
    x = as_items(site[0])
    if n_supports:
        x = _kernel(x, support_vectors, n_supports, kernel_type, kernel_params)
    y = _affine(x, coefficients, 1, rho)
    return ops.where(y > 0, table(1), table(-1)) if one_class else y


@converts("SVMClassifier", domain=DOMAIN)
def _svm_classifier(
    site: Site,
    *,
    coefficients: Any,
    rho: Any,
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    kernel_params: Any = None,
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Any = None,
    prob_b: Any = None,
    support_vectors: Any = None,
    vectors_per_class: Any = (),
) -> Any:
    """The scores are the classes' probabilities if it has `prob_a`, and else the pairs' margins."""
    x, classes = as_items(site[0]), classes_of(classlabels_ints, classlabels_strings)
    count = len(classes)
    if not any(vectors_per_class):
        scores = _affine(x, coefficients, count, rho)
        best = scores.argmax(1)
        if count == 2 and not prob_a:
            warn_of_label(site, "SVMClassifier", "a high score for either class picks the second")
            top = scores.max(1)
            best = ops.where(top >= 0.5 if min(coefficients) >= 0 else top > 0, 1, best)
        return labelled(best, classes), transformed(scores, post_transform)
    if count < 2 or len(vectors_per_class) != count or min(vectors_per_class) < 0:
        raise BadValue(
            f"it needs two classes or more, and a count of vectors for each, but has {count} "
            f"classes and the counts [{listed(vectors_per_class)}]"
        )
    pairs, total = count * (count - 1) // 2, sum(vectors_per_class)
    offsets = table(_numbers("rho", rho, pairs), "float64")
    weights = _numbers("coefficients", coefficients, count - 1, total)
    likeness = _kernel(x, support_vectors, total, kernel_type, kernel_params)
    margins = as_type(_margins(likeness, weights, vectors_per_class) + offsets, "float32")
    wins = (margins > 0).astype("float32")
    labels = labelled(_by_classes(wins, count).sum(2).argmax(1), classes)
    if prob_a or prob_b:
        slopes, shifts = _numbers("prob_a", prob_a, pairs), _numbers("prob_b", prob_b, pairs)
        chances = ops.sigmoid(-(margins * table(slopes) + table(shifts)))
        chances = ops.minimum(ops.maximum(chances, _LEAST_CHANCE), 1 - _LEAST_CHANCE)
        return labels, transformed(_coupled(_by_classes(chances, count)), post_transform)
    if count > 2:
        return labels, transformed(margins, post_transform)
    return labels, both_classes(margins, post_transform != "NONE", post_transform)


def _margins(likeness: Any, weights: Array, counts: Sequence[int]) -> Any:
    """A class's vectors have a row of `weights` against each other class. A pair adds two sums."""
    if len(counts) == 2:
        return _weighted(likeness, weights)
    ends = itertools.pairwise([0, *itertools.accumulate(counts)])
    parts = [_weighted(likeness[:, a:b], weights[:, a:b]) for a, b in ends]
    sums, others = ops.concat(*parts, axis=1), len(counts) - 1
    i, j = np.triu_indices(len(counts), 1)
    of_i, of_j = (table(column, "int64") for column in (i * others + j - 1, j * others + i))
    return ops.take(sums, of_i, axis=1) + ops.take(sums, of_j, axis=1)


def _by_classes(chances: Any, count: int) -> Any:
    """From each pair's chance that its first class wins, the chance that i beats j at [:, i, j]."""
    require_memory(16 * count * count, "the table of pairs of classes")
    i, j = np.triu_indices(count, 1)
    columns = np.full((count, count), 2 * len(i))
    columns[i, j], columns[j, i] = np.arange(2 * len(i)).reshape(2, -1)
    listed = ops.concat(chances, 1 - chances, filled((len(chances), 1), "float32"), axis=1)
    return ops.take(listed, table(columns, "int64"), axis=1)


def _coupled(beats: Any) -> Any:
    """The classes' probabilities p that best explain the pairs' (Wu, Lin and Weng, 2004).

    Sweeps over the classes lower p Q p, until each item's Q p is nearly level.
    """
    items, count, _ = beats.shape
    loses, units = beats.transpose(0, 2, 1), table(np.eye(count))
    diagonal = (loses * loses).sum(2)
    q = units * diagonal[..., None] - beats * loses

    def times_q(p: Any) -> Any:
        return (q * p[:, None]).sum(2)

    def unsettled(p: Any) -> Any:
        qp = times_q(p)
        return abs(qp - (p * qp).sum(1, True)).max(1, True) >= _CLOSE_ENOUGH / count

    def adjust(state: Any, of_class: Any) -> tuple[Any, None]:
        (p, qp), (unit, row, own) = state, of_class
        step = ((p - unit) * qp).sum(1, True) / own[:, None]
        return ((p + step * unit) / (1 + step), (qp + step * row) / (1 + step)), None

    def sweep(n: Any, p: Any, going: Any) -> tuple[Any, Any, Any]:
        (new, _), _ = scan(adjust, (p, times_q(p)), (units, q.transpose(1, 0, 2), diagonal.T))
        p = ops.where(going, new, p)
        return n + 1, p, going & unsettled(p)

    def goes_on(n: Any, _: Any, going: Any) -> Any:
        return (n < _MOST_SWEEPS) & ops.any(going)

    even = filled((items, count), "float32", 1 / count)
    start = table(0, "int64"), even, unsettled(even)
    p = while_loop(goes_on, sweep, start, _MOST_SWEEPS)[1]
    return ops.where(ops.isnan(diagonal.sum(1, True)), np.nan, p)
