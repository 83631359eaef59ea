"""What a node knows of its operator: what it computes, and what it says about its gradient."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvmops.core.dims.conditions import Condition
from tvmops.core.dims.size import Dim
from tvmops.graph.signature import Signature
from tvmops.ir.bounds import Check
from tvmops.ir.expr import Tensor
from tvmops.ir.tvm_functions import TvmFunction

ENCLOSED = "result "
"""So begins the name of an input that holds a result of the graph that its node encloses."""


@dataclass(frozen=True, eq=False)
class Definition:
    """What an operator computes for given specs and attributes.

    The last outputs are the new values of the inputs at the positions `updates`. `overridden` names
    the operators that it calls whose gradients are not to be derived.

    A run checks its `conditions`, and gives the `Dim` that it `decides` the value of its input.

    Attributes:
        inner: the graph that `expansion` made of its TE. The last inputs are that graph's results.
        function: the user's TIR that computes it. `origin` holds the specs and the attributes with
            which its operator makes that again.
        schedules: for each kind of target, the user's schedule, or why it failed; None where open
            sizes rule it out.
    """

    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    checks: tuple[Check, ...]
    returns_tuple: bool
    updates: tuple[int, ...] = ()
    overridden: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()
    decides: Dim | None = None
    inner: Any = None
    function: TvmFunction | None = None
    origin: Any = None
    schedules: tuple[tuple[str, TvmFunction | str | None], ...] = ()

    @property
    def enclosed(self) -> int:
        """How many of its inputs the operator itself does not take."""
        return sum(leaf is not None and leaf.name.startswith(ENCLOSED) for leaf in self.inputs)

    @property
    def has_tvm_code(self) -> bool:
        return bool(self.function or self.schedules)


class Operator:
    """An `Op` without the means to call it."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        reference: Callable[..., Any] | None = None,
        differentiable: bool = True,
    ) -> None:
        self.function, self.name, self.reference = function, name, reference
        self.signature, self.differentiable = Signature(function, name), differentiable
        self.gradient_rule: Callable[..., Any] | None = None
        self.gradient_is_surrogate = False


@functools.cache
def internal(name: str) -> Operator:
    """Names a node that is made from its definition, and never called."""
    return Operator(lambda: None, name)
