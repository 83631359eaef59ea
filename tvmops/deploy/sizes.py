"""An entry's open sizes, and their arithmetic as the list of terms that exported/sizes.c works out.

4*n + 1    becomes    0: n    1: NUMBER 4    2: MULTIPLY 1, 0    3: NUMBER 1    4: ADD 2, 3
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvmops.compiler.planning.planner import Plan
from tvmops.core import dtypes
from tvmops.core.dims.conditions import Condition, undecided
from tvmops.core.dims.size import Dim, Size, dims_in
from tvmops.core.errors import TooLarge
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph
from tvmops.runtime.shapes import Binding, Reading, readings

_OPERATIONS = {"floordiv": "DIVIDE", "min": "MIN", "max": "MAX"}


@dataclass(frozen=True)
class EntrySizes:
    """
    Attributes:
        roles: each `Dim`, in the order of a run's `sizes`. It is "given" by the caller, "decided"
            by the data, or "internal" if it is decided and no output has it.
        readings: where the inputs' shapes tell those that are given.
        conditions: those that can be checked on entry.
    """

    roles: dict[Dim, str]
    readings: list[Reading]
    conditions: tuple[Condition, ...]


def sizes_of(graph: Graph, plan: Plan) -> EntrySizes:
    shapes = {name: spec.shape for name, spec in graph.inputs.items()}
    Binding(shapes, plan.dims, ())  # raises if they do not tell every Dim
    shown = dims_in([spec.shape for spec in graph.outputs.values()])
    roles = dict.fromkeys(plan.dims, "given")
    roles |= {dim: "decided" if dim in shown else "internal" for dim in plan.decided}
    axes = [Condition(0, "<=", n, f"input {name!r}") for name in shapes for n in shapes[name]]
    conditions = (c for c in (*plan.conditions, *axes) if c.dims.isdisjoint(plan.decided))
    return EntrySizes(roles, readings(list(shapes.values())), undecided(conditions))


class Terms:
    """Called with a size, it gives the number of its term. Equal terms are listed once."""

    def __init__(self, dims: Sequence[Dim]) -> None:
        self._listed: dict[tuple[str, int, int], int] = {}
        self._known: dict[int, int] = {dim: self._term("DIM", n) for n, dim in enumerate(dims)}

    @property
    def listed(self) -> list[tuple[str, int, int]]:
        """The `Dim`s come first, as a 0 that each call replaces."""
        return [("NUMBER", 0, 0) if op == "DIM" else (op, a, b) for op, a, b in self._listed]

    def __call__(self, size: int) -> int:
        if not isinstance(size, Size):
            if abs(size) >= 1 << 63:
                raise TooLarge(f"a size of {size} is too large for any machine's memory")
            return self._term("NUMBER", size)
        if size not in self._known:
            if size.op == "sum":
                products = (
                    self._all("MULTIPLY", map(self, [*[c] * (c != 1 or not monomial), *monomial]))
                    for monomial, c in size.terms.items()
                )
                self._known[size] = self._all("ADD", products)
            else:
                self._known[size] = self._all(_OPERATIONS[size.op], map(self, size.args))
        return self._known[size]

    def axis(self, size: int) -> int:
        """It is not negative, even at a capacity that is too small for the data."""
        is_formula = isinstance(size, Size) and not isinstance(size, Dim)
        return self._term("MAX", self(size), self(0)) if is_formula else self(size)

    def bytes(self, size: int) -> int:
        return self._term("BYTES", self(size))

    def bytes_of(self, spec: Spec) -> int:
        if not dims_in(spec.shape):
            return self(spec.nbytes)
        factors = [self(dtypes.itemsize(spec.dtype)), *map(self.axis, spec.shape)]
        return self._term("BYTES", self._all("MULTIPLY", factors))

    def _all(self, op: str, terms: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self._term, op), terms)

    def _term(self, op: str, a: int, b: int = 0) -> int:
        return self._listed.setdefault((op, a, b), len(self._listed))
