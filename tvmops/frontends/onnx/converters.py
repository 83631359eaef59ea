"""The table of ONNX operators, and what a converter is handed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.core.errors import BadIndex, Unsupported
from tvmops.graph.graph import Value, nodes_behind
from tvmops.graph.lowering import lower
from tvmops.ir.bounds import NO_FAULT
from tvmops.ir.evaluate import evaluate
from tvmops.runtime.arrays import Array


@dataclass(frozen=True)
class Site:
    """One node: its inputs, with None for any left out, its opset, and its count of outputs."""

    inputs: Sequence[Value | None]
    opset: int
    outputs: int

    def __getitem__(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def known(self, position: int, what: str) -> Array | None:
        """The value of an input that decides a shape, and so is needed now."""
        value: Value | None = self[position]
        if value is None or value.array is not None:
            return None if value is None else value.array
        behind = [value, *(v for node in nodes_behind([value]) for v in node.operands)]
        if any(v.node is None and v.array is None for v in behind):
            raise Unsupported(f"its {what} depends on the model's inputs; shapes must be static")
        network = lower([], [value])
        result, *faults = evaluate(
            [*network.outputs, *(c.fault for c in network.checks)], network.constants
        )
        for check, fault in zip(network.checks, faults):
            if fault != NO_FAULT:
                raise BadIndex(check.message.replace("{index}", str(fault)))
        return result

    def integers(self, position: int, what: str, attribute: Any = None) -> tuple[int, ...] | None:
        """A list that newer opsets give as an input, and older ones as an attribute."""
        given = self.known(position, what) if attribute is None else attribute
        return None if given is None else tuple(map(int, np.ravel(given)))


Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Register `function(site, *, attributes)`. A node with any other attribute is refused."""

    def register(function: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, function))
        return function

    return register
