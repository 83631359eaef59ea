"""Which polynomial stands for a function, by the dtype and the CPU."""

from collections.abc import Callable

from tvmops.ir.expr import Expr
from tvmops.schedules.emit.vecmath import circular, exact, exponentials, logarithms, powers, single

Polynomial = Callable[..., Expr]

FUSED: dict[str, Polynomial] = {
    function.__name__: function
    for module in (circular, exact, exponentials, logarithms, powers)
    for function in module.FUNCTIONS
}
"""For float32 and float64. They take the error of a product from a true FMA."""


def is_fused(op: str, dtype: str) -> bool:
    return op in FUSED and (
        dtype == "float64" or (dtype == "float32" and op not in single.FUNCTIONS)
    )


def polynomial_for(op: str, dtype: str, has_fma: bool) -> Polynomial | None:
    if dtype == "float32" and op in single.FUNCTIONS:
        return single.FUNCTIONS[op]
    return FUSED.get(op) if has_fma else None
