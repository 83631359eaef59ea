"""What a computation assumes of its open sizes, and a run checks on entry.

    x[n] + y[m]    assumes    n == m

`solve` turns most conditions into tighter `Dim`s, or lets one `Dim` stand for another.
"""

import bisect
import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Literal

from tvmops.core.dims.size import (
    Dim,
    Size,
    Values,
    along,
    at,
    at_most,
    below,
    differ,
    dims_in,
    is_open,
)
from tvmops.core.errors import BadSize, NeedsSize
from tvmops.core.wording import listed, shortened

Relation = Literal["==", "<="]
_collected: ContextVar[tuple[str, list["Condition"]] | None] = ContextVar("found", default=None)
_of_nodes: ContextVar[list["Condition"] | None] = ContextVar("of_nodes", default=None)


@dataclass(frozen=True)
class Condition:
    left: int
    relation: Relation
    right: int
    owner: str
    """Who needs it, such as an operator's name."""

    @property
    def dims(self) -> frozenset[Dim]:
        return dims_in((self.left, self.right))

    @property
    def is_proven(self) -> bool:
        return at_most(self.left, self.right) and (
            self.relation == "<=" or at_most(self.right, self.left)
        )

    @property
    def is_refuted(self) -> bool:
        return (differ if self.relation == "==" else below)(self.right, self.left)

    def at(self, values: Values) -> "Condition":
        return replace(self, left=at(self.left, values), right=at(self.right, values))

    def require(self, values: Values) -> None:
        if not self.at(values).is_proven:
            given = listed(sorted(f"{dim.name}={values[dim.name]}" for dim in self.dims))
            raise BadSize(f"{self}, which fails for {given}")

    def __str__(self) -> str:
        left, right = shortened(str(self.left)), shortened(str(self.right))
        return f"{self.owner} needs {left} {self.relation} {right}"


@contextlib.contextmanager
def collecting(owner: str, into: list[Condition] | None = None) -> Iterator[list[Condition]]:
    """What is assumed meanwhile, except inside another such block."""
    token = _collected.set((owner, found := [] if into is None else into))
    try:
        yield found
    finally:
        _collected.reset(token)


@contextlib.contextmanager
def collecting_from_nodes() -> Iterator[list[Condition]]:
    """What the nodes made meanwhile need. A shape read from one holds only under that."""
    token = _of_nodes.set(found := list[Condition]())
    try:
        yield found
    finally:
        _of_nodes.reset(token)


def needed_by_a_node(conditions: Iterable[Condition]) -> None:
    if (found := _of_nodes.get()) is not None:
        found += conditions


def assume(left: int, relation: Relation, right: int) -> bool:
    """Whether it can hold. Unless that is proven, each run checks that it does."""
    if not is_open(left) and not is_open(right):
        return left == right if relation == "==" else left <= right
    owner, found = _collected.get() or ("it", None)
    condition = Condition(left, relation, right, owner)
    if condition.is_proven or condition.is_refuted:
        return condition.is_proven
    if found is None:
        raise NeedsSize(f"{condition}, which only a traced graph can check")
    found.append(condition)
    return True


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether they can be equal, which is then assumed."""
    possible = len(a) == len(b) and not any(map(differ, a, b))
    return possible and all(assume(m, "==", n) for m, n in zip(a, b))


def undecided(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """Those that a run must check, each once."""
    distinct: dict[object, Condition] = {}
    for condition in conditions:
        if not condition.is_proven:
            distinct.setdefault((condition.relation, condition.right - condition.left), condition)
    return tuple(distinct.values())


def merged(dims: Iterable[Dim]) -> dict[str, Dim]:
    """One for each name, within the bounds of all that have it."""
    found: dict[str, Dim] = {}
    for dim in dims:
        other = found.get(dim.name, dim)
        lo, hi = max(dim.min, other.min), min(dim.max, other.max)
        if lo > hi:
            ranges = f"{other.min}..{other.max} and {dim.min}..{dim.max}"
            raise BadSize(f"two Dims are named {dim.name!r}, and {ranges} have no value in common")
        found[dim.name] = (dim if other.stated_typical is None else other).within(lo, hi)
    return found


def solve(
    dims: Sequence[Dim], conditions: Iterable[Condition], kept: Collection[str] = ()
) -> dict[str, int]:
    """What stands for each `Dim` once the conditions are used. Earlier ones outlast later ones.

    Those that are `kept` are only narrowed. The conditions that this leaves unproven still count.
    """
    values: dict[str, int] = dict(merged(dims))
    order, pending = list(values), list(undecided(conditions))
    while True:
        change = next(filter(None, (_use(c, values, order, kept) for c in pending)), None)
        if change is None:
            fixed = {d.name: d.min for d in dims_in([*values.values()]) if d.min == d.max}
            fixed = {name: value for name, value in fixed.items() if name not in kept}
            return {name: at(value, fixed) for name, value in values.items()}
        old, new = change
        step = {old.name: new}
        if isinstance(new, Dim) and new.name != old.name:
            step[new.name] = step[old.name] = merged([new, _renamed(old, new.name)])[new.name]
        elif old.name not in {dim.name for dim in dims_in(new)}:
            pending += bounds_of(old, new)
        values = {name: at(value, step) for name, value in values.items()}
        pending = [condition for condition in pending if not condition.at(values).is_proven]


def bounds_of(dim: Dim, value: int) -> list[Condition]:
    """That `value` lies within the bounds of the `Dim` for which it stands."""
    owner = f"Dim {dim.name!r}"
    return [Condition(dim.min, "<=", value, owner), Condition(value, "<=", dim.max, owner)]


def _renamed(dim: Dim, name: str) -> Dim:
    return Dim(name, min=dim.min, max=dim.max, typical=dim.stated_typical)


def _use(
    original: Condition, values: Values, order: Sequence[str], kept: Collection[str]
) -> tuple[Dim, int] | None:
    condition = original.at(values)
    if condition.is_refuted:
        raise BadSize(f"{original}, which no size within the bounds of its Dims satisfies")
    gap = condition.right - condition.left
    dims = sorted((d for d in dims_in(gap) if d.name in order), key=lambda d: -order.index(d.name))
    if condition.relation == "==" and not any(dim.name in kept for dim in dims):
        options = [(dim, value) for dim in dims if (value := _solved_for(dim, gap)) is not None]
        if options:
            return min(options, key=lambda option: not at_most(0, option[1]))
    return next(((dim, new) for dim in dims if (new := _narrowed(dim, condition)) is not dim), None)


def _solved_for(dim: Dim, gap: int) -> int | None:
    slope, rest = along(gap, dim) or (0, gap)
    return -slope * rest if slope in (1, -1) and dim not in dims_in(rest) else None


def _narrowed(dim: Dim, condition: Condition) -> Size:
    """Without the values at either end for which the condition surely fails."""

    def may_hold(lo: int, hi: int) -> bool:
        return not condition.at({dim.name: dim.within(lo, hi) if lo < hi else lo}).is_refuted

    lo, hi = dim.min, dim.max
    if not may_hold(lo, lo):
        lo += bisect.bisect_left(range(lo, hi), True, key=lambda n: may_hold(dim.min, n))
    if not may_hold(hi, hi):
        hi -= bisect.bisect_left(range(hi, lo, -1), True, key=lambda n: may_hold(n, dim.max))
    return dim.within(lo, hi)
