"""Gradients that reach a value in some runs only.

A value that nothing reads has no gradient, which differs from a gradient of zero: zero times an
infinite slope is NaN. Through a loop or a branch, only a run shows whether a value is read, so its
gradient travels with flags that say so.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvmops.core import dtypes
from tvmops.core.spec import Spec
from tvmops.graph.definition import Definition, internal
from tvmops.graph.graph import Node, Value, constant
from tvmops.graph.registry import built_in
from tvmops.ir.expr import Tensor
from tvmops.ir.scalar import select

GATE = "gradient gate"
"""The name of a node (flag, x) that gives x if the flag holds, and otherwise zeros."""


@dataclass(frozen=True)
class Arrival:
    """A gradient that counts in the runs in which one of `flags` holds, or in all if there is none.

    In other runs `value` may be anything, unless it is `gated`, and so zero. The gradient of
    what a loop goes through may have `rows`: for each row, a flag of its own.
    """

    value: Value
    flags: frozenset[Value] = frozenset()
    gated: bool = False
    rows: Value | None = None

    @functools.cached_property
    def flag(self) -> Value:
        """One bool: whether it counts."""
        ordered = sorted(self.flags, key=lambda flag: flag.serial)
        return functools.reduce(built_in()["logical_or"], ordered or [constant(np.array(True))])

    @functools.cached_property
    def or_zeros(self) -> Value:
        if self.gated or not self.flags:
            return self.value
        flag, x = Tensor.leaf("flag", (), "bool"), self.value
        leaf = Tensor.leaf("x", x.shape, x.dtype)
        chosen = Tensor.computed(x.shape, select(flag[()], leaf[leaf.axes], 0))
        definition = Definition((flag, leaf), (chosen,), (), False)
        return Node(internal(GATE), (self.flag, x), {}, definition).outputs[0]

    def only_if(self, flag: Value) -> "Arrival":
        both = built_in()["logical_and"](self.flag, flag) if self.flags else flag
        return Arrival(self.value, frozenset([both]))


def flagged(value: Value, flag: Value | None, rows: Value | None = None) -> Arrival:
    """A gradient that has crossed the edge of a scope, which it does gated."""
    return Arrival(value, frozenset(() if flag is None else [flag]), True, rows)


def any_flags(arrivals: Sequence[Arrival]) -> frozenset[Value]:
    """The flags of what counts whenever one of `arrivals` does."""
    each = [arrival.flags for arrival in arrivals]
    return frozenset[Value]().union(*each) if all(each) else frozenset()


def total(shares: Sequence[Arrival]) -> Arrival | None:
    if len(shares) < 2:
        return next(iter(shares), None)
    flags = any_flags(shares)
    terms = [share.value if share.flags == flags else share.or_zeros for share in shares]
    gated = all(share.gated or share.flags != flags for share in shares)
    return Arrival(functools.reduce(built_in()["add"], terms), flags, gated)


def value_of(arrival: Arrival | None, spec: Spec) -> Value:
    return zeros(spec) if arrival is None else arrival.or_zeros


def flag_of(arrival: Arrival | None) -> Value:
    return constant(np.array(False)) if arrival is None else arrival.flag


def is_certain(arrival: Arrival | None) -> bool:
    return arrival is not None and not arrival.flags


def zeros(spec: Spec) -> Value:
    zero = constant(np.zeros((), dtypes.NUMPY[spec.dtype]))
    filled: Value = built_in()["broadcast_to"](zero, shape=spec.shape)
    return filled
