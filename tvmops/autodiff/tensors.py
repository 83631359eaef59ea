"""The gradients of a network of tensors, as more tensors."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tvmops.autodiff.closed_forms import closed_form
from tvmops.autodiff.expression import Flow, pull_back
from tvmops.autodiff.gathering import collect
from tvmops.autodiff.sharing import with_shared_parts
from tvmops.core import dtypes
from tvmops.core.errors import Unsupported
from tvmops.ir.expr import Expr, Tensor, producers
from tvmops.ir.index import flatten
from tvmops.ir.rewrite import element, find, reduction_in, substitute
from tvmops.ir.scalar import FALSE, TRUE, Reduction, call, cast, cast_tensor, const, reduce, select
from tvmops.ir.shortcuts import masked_extremum


def gradients(
    seeds: Sequence[tuple[Tensor, Tensor]], wrt: Sequence[Tensor], pooling: bool = False
) -> dict[Tensor, Tensor]:
    """For those of `wrt` that they reach, given pairs of an output and its gradient.

    Half types sum in float32. `pooling` takes every maximum for that of a sliding window.
    """
    order = producers(output for output, _ in seeds)
    active = set(wrt)
    for tensor in order:
        if not active.isdisjoint(tensor.sources):
            active.add(tensor)
    shares: dict[Tensor, list[Tensor]] = defaultdict(list)
    for output, seed in seeds:
        shares[output].append(cast_tensor(seed, dtypes.arithmetic(seed.dtype)))
    for tensor in reversed(order):
        if tensor.body is not None and tensor in active and shares[tensor] and tensor.size:
            for source, share in _through(tensor, _add(shares[tensor]), active, pooling):
                shares[source].append(share)
    return {leaf: cast_tensor(_add(shares[leaf]), leaf.dtype) for leaf in wrt if shares[leaf]}


def _add(shares: list[Tensor]) -> Tensor:
    if len(shares) == 1:
        return shares[0]
    a, b = _add(shares[: len(shares) // 2]), _add(shares[len(shares) // 2 :])
    return Tensor.computed(a.shape, a[a.axes] + b[a.axes])


def _through(
    tensor: Tensor, gradient: Tensor, active: Collection[Tensor], pooling: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """What each source of `tensor` receives of its gradient."""
    body, axes = tensor.body, tensor.axes
    assert body is not None
    if known := closed_form(tensor, gradient):
        yield known
        return
    seed, reduced = Flow(TRUE, gradient[axes]), reduction_in(body)
    if reduced is not None and reduced is not body:
        inner = Tensor.computed(tensor.shape, reduced)
        outer = Tensor.computed(tensor.shape, substitute(body, {reduced: inner[axes]}))
        for source, share in _through(outer, gradient, {*active, inner}, pooling):
            if source is inner:
                yield from _through(inner, share, active, pooling)
            else:
                yield source, share
        return
    stored: Mapping[Expr, Expr] = {body: tensor[axes]}
    if reduced is not None:
        reduction = Reduction.of(reduced)
        body, seed, stored = reduction.sources[0], _spread(tensor, reduction, gradient, pooling), {}
        axes += reduction.axes
    arriving = {e: flow for e, flow in pull_back(body, seed, active, stored) if e.value.size}
    for load, flow in zip(arriving, with_shared_parts(list(arriving.values()), axes, tensor)):
        yield load.value, collect(load, flow, axes)


def _spread(tensor: Tensor, reduction: Reduction, gradient: Tensor, pooling: bool) -> Flow:
    """What each term of a reduction receives."""
    term, axes, kind = reduction.sources[0], tensor.axes, reduction.kind
    one = const(1, term.dtype)

    def folded(kind: str, each: Expr) -> Expr:
        return Tensor.computed(tensor.shape, reduce(kind, each, reduction.axes))[axes]

    if kind == "add":
        return Flow(TRUE, gradient[axes])
    if kind in ("max", "min"):
        counts = _is_data(term, kind)
        if masked := masked_extremum(reduction.build()):
            counts, term, _ = masked  # so that the gradient too visits only these terms
        hit = (term.equals(tensor[axes]) | call("isnan", term)) & counts
        if pooling or _moves(term, reduction.axes):
            # Pooling gives all to the first of equals, as PyTorch's does.
            tap = cast(flatten(reduction.axes, [axis.extent for axis in reduction.axes]), "int32")
            first = folded("min", select(hit, tap, reduction.length))
            return Flow(tap.equals(first), gradient[axes])
        even_share = gradient[axes] / folded("add", select(hit, one, 0))
        return Flow(hit, Tensor.computed(tensor.shape, even_share)[axes])
    if kind == "mul":
        # The product of the other terms, without dividing by a zero or an infinity. The sum of the
        # zeros is 0, but its derivative is not, which a second derivative needs.
        zero, infinite = term.equals(0), call("fabs", term).equals(math.inf)
        others = folded("add", select(zero, one, 0)) - select(zero, one, 0)
        vanishing = folded("add", select(zero, term, 0)) - select(zero, term, 0)
        factor = select(zero, 1, select(infinite, call("copysign", one, term), term))
        infinities = folded("add", select(infinite, one, 0)) - select(infinite, one, 0)
        rest = folded("mul", factor) / factor * select(infinities.equals(0), one, math.inf)
        return Flow(others < 2, gradient[axes] * select(others.equals(0), rest, rest * vanishing))
    raise Unsupported(
        f"{tensor.body} has no derivative: its combiner, {reduction.combiners[reduction.which]}, "
        "is not a sum, a product, a maximum or a minimum"
    )


def _moves(term: Expr, taps: Sequence[Expr]) -> bool:
    """Whether the taps form a window, whose place along some axis depends on the output's."""
    indices = (index for load in find(term, "load") for index in load.args)
    return any(index.axes & set(taps) and index.axes - set(taps) for index in indices)


def _is_data(term: Expr, kind: str) -> Expr:
    """False where a term of a maximum or a minimum is padding.

    That is a constant at the losing end of its type's range, which is chosen by position, in the
    reduction itself or in a tensor that it reads.
    """
    if term.op == "const":
        outward = -term.value if kind == "max" else term.value
        infinity, zero = np.array([np.inf, 0], dtypes.NUMPY[term.dtype])
        return FALSE if outward >= float(np.nextafter(infinity, zero)) else TRUE
    if term.op == "cast" and term.args[0].dtype in dtypes.FLOATS:
        return _is_data(term.args[0], kind)
    if term.op == "load" and (body := term.value.body) is not None and reduction_in(body) is None:
        return _is_data(element(term.value, term.args), kind)
    if term.op == "select" and not find(test := term.args[0], "load"):
        if_true, if_false = (_is_data(side, kind) for side in term.args[1:])
        return if_true if if_true is if_false else (test & if_true) | (~test & if_false)
    return TRUE
