"""Einstein summation, as a chain of products of two tensors."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import typical
from tvmops.core.dtypes import FLOATS
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import shape_of, shown
from tvmops.ops.broadcasting import product_dtype

Labels = tuple[str, ...]
_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


@dataclass(frozen=True, eq=False)
class _Factor:
    """A tensor with a label for each axis. An axis that is broadcast has the empty label."""

    tensor: te.Tensor
    labels: Labels


def _labels(term: str, unnamed: int) -> Labels:
    """The axes of an ellipsis are numbered from the last, which is how they are broadcast."""
    left, _, right = term.partition("...")
    return (*left, *(f"...{n}" for n in range(-unnamed, 0)), *right)


def parse(equation: str, operands: Sequence[te.Tensor]) -> tuple[list[Labels], Labels]:
    """The labels of each operand, and of the result."""
    left, arrow, result = "".join(equation.split()).partition("->")
    terms, inputs, widest = left.split(","), [], 0
    if not all(re.fullmatch(_TERM, term) for term in (*terms, result)):
        raise BadValue(f"{equation!r} is not an equation such as 'ij,jk->ik' or '...ii'")
    if len(terms) != len(operands):
        raise BadValue(
            f"{equation!r} names {len(terms)} operands, but it was given {len(operands)}"
        )
    for term, x in zip(terms, operands):
        unnamed = x.ndim - len(term.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in term):
            raise BadValue(f"{term!r} does not name the {x.ndim} axes of shape {shown(x)}")
        inputs.append(_labels(term, unnamed))
        widest = max(widest, unnamed)
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    if widest and "..." not in result:
        raise BadValue(f"the result of {equation!r} needs '...' for the axes that have no label")
    for label in result.replace("...", ""):
        if label not in left or result.count(label) > 1:
            raise BadValue(f"{label!r} must occur in an operand of {equation!r}, and once after ->")
    return inputs, _labels(result, widest)


def _label_sizes(operands: Sequence[te.Tensor], inputs: Sequence[Labels]) -> dict[str, int]:
    """A size of 1 is broadcast between operands, but not along a diagonal of one."""
    sizes: dict[str, int] = {}
    for x, labels in zip(operands, inputs):
        own: dict[str, int] = {}
        for label, size in zip(labels, shape_of(x)):
            known = sizes.get(label, 1)
            agrees = 1 in (known, size) or assume(known, "==", size)
            if not agrees or not assume(own.setdefault(label, size), "==", size):
                shapes = ", ".join(map(shown, operands))
                raise BadValue(f"the sizes of {label[:3]!r} do not agree in shapes {shapes}")
            sizes[label] = size if known == 1 else known
    return sizes


def contract(
    factors: Sequence[_Factor], kept: Labels, sizes: Mapping[str, int], dtype: str
) -> _Factor:
    """The product of the factors, summed over every label that is not kept."""
    summed = {n: te.reduce_axis((0, sizes[n]), "k") for n in _named(factors) if n not in kept}

    def element(*i: Any) -> Any:
        where = {"": 0, **dict(zip(kept, i)), **summed}
        first, *others = (f.tensor(*(where[n] for n in f.labels)).astype(dtype) for f in factors)
        product = math.prod(others, start=first)
        return te.sum(product, axis=list(summed.values())) if summed else product

    return _Factor(te.compute([sizes[label] for label in kept], element), kept)


def _named(factors: Sequence[_Factor]) -> Labels:
    return tuple(dict.fromkeys(label for factor in factors for label in factor.labels if label))


def _needed(chosen: Sequence[_Factor], factors: Sequence[_Factor], result: Labels) -> Labels:
    """The labels of the chosen factors that the result or another factor has too."""
    others = _named([factor for factor in factors if factor not in chosen])
    return tuple(label for label in _named(chosen) if label in result or label in others)


@op(
    reference=lambda *operands, equation: np.einsum(equation, *operands),
    samples=[
        Sample((7, 9), (9, 19), equation="ij,jk"),
        Sample((2, 1, 5, 7), (3, 6, 7), equation="...qd,...kd->...qk"),
        Sample((3, 9), (9, 4), (4, 19), equation="ij,jk,kl->li"),
        Sample((5, 3, 5), equation="iji->ji"),
        Sample((6, 6), equation="ii"),
        Sample((3, 1), (3, 17), equation="ij,ij->ij"),
    ],
    dtypes=(*FLOATS, "int8", "int32", "int64", "uint8"),
)
def einsum(*operands: te.Tensor, equation: str) -> te.Tensor:
    """The sum of products that `equation` describes, as in NumPy: "ij,jk->ik", "ii", "...i->...".

    Several operands are contracted two at a time, the cheapest pair first.
    """
    inputs, result = parse(equation, operands)
    sizes, dtype = _label_sizes(operands, inputs), product_dtype(*operands)
    factors = [
        _Factor(x, tuple("" if n == 1 != sizes[k] else k for k, n in zip(labels, shape_of(x))))
        for x, labels in zip(operands, inputs)
    ]

    def volume(labels: Labels) -> int:
        return math.prod(typical(sizes[label]) for label in labels)

    def cost(pair: Sequence[_Factor]) -> tuple[int, int]:
        products, stored = _named(pair), _needed(pair, factors, result)
        return volume(products), volume(stored)

    # A label of one operand alone is summed first, so that it does not multiply the work.
    for n, factor in enumerate(factors if len(factors) > 1 else ()):
        if (kept := _needed([factor], factors, result)) != _named([factor]):
            factors[n] = contract([factor], kept, sizes, dtype)
    while len(factors) > 2:
        pair = min(itertools.combinations(factors, 2), key=cost)
        product = contract(pair, _needed(pair, factors, result), sizes, dtype)
        factors = [product, *(factor for factor in factors if factor not in pair)]
    return contract(factors, result, sizes, dtype).tensor
