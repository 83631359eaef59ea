"""The table of ONNX operators, what a converter is handed, and what it may give back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import LARGEST, is_open
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.folding import Knowledge
from tvmops.graph.graph import Value, constant
from tvmops.runtime.arrays import Array, spec_of

NARROW: dict[int, np.dtype[Any]] = {
    kind: dtype
    for kind in helper.get_all_tensor_dtypes()
    if (dtype := helper.tensor_dtype_to_np_dtype(kind)).itemsize == 1
    and dtype.name not in dtypes.ALL
}
"""ONNX's types of 8 bits or fewer that graphs do not have, with their dtypes from ml_dtypes."""


@dataclass(frozen=True, eq=False)
class Narrow:
    """A tensor of the narrow type `kind`. Each byte of `codes` has the bits of one element."""

    codes: Value
    kind: int


@dataclass(frozen=True, eq=False)
class Labels:
    """A tensor of strings that the model lists, as their int64 `positions` among `names`."""

    positions: Value
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class ClassScores:
    """ZipMap's sequence of maps, as a matrix with a column for each of `classes`."""

    scores: Value
    classes: tuple[int, ...] | tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Padded:
    """A result whose size depends on the data: only the first `count` along `axis` are real."""

    value: Value
    axis: int
    count: Value
    name: str
    """For the `Dim` of that size."""


@dataclass(frozen=True, eq=False)
class Items:
    """An ONNX sequence. Its length is known, so it never reaches the graph."""

    items: tuple[Any, ...]


@dataclass(frozen=True)
class Nothing:
    """An empty ONNX optional. A full one is just its content."""


ANYTHING = (Narrow, Labels, ClassScores, Items, Nothing)


def values_in(thing: Any) -> list[Value]:
    match thing:
        case Narrow(value) | Labels(value, _) | ClassScores(value, _):
            return [value]
        case Padded(value, _, count):
            return [value, count]
        case Items(items):
            return [value for item in items for value in values_in(item)]
    return [thing] if isinstance(thing, Value) else []


def as_constant(array: Array, copy: bool = True) -> Value | Narrow | Labels:
    """What `Model.tensor` gives needs no copy."""
    if array.dtype == object:
        places = {name: n for n, name in enumerate(dict.fromkeys(array.flat))}
        positions = np.array([places[name] for name in array.flat], "int64")
        return Labels(constant(positions.reshape(array.shape)), tuple(places))
    if array.dtype in NARROW.values():
        codes = array.view(np.uint8)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return Narrow(constant(codes) if copy else Value(spec_of(codes), array=codes), kind)
    return constant(array) if copy else Value(spec_of(array), array=array)


def kind_of(tensor: Value | Narrow | Labels) -> int:
    """Its element type, as a code of `TensorProto`."""
    if isinstance(tensor, Narrow):
        return tensor.kind
    if isinstance(tensor, Labels):
        return TensorProto.STRING
    return helper.np_dtype_to_tensor_dtype(dtypes.NUMPY[tensor.dtype])


def describe(thing: object) -> str:
    if isinstance(thing, Value | Narrow | Labels):
        return f"a tensor of {TensorProto.DataType.Name(kind_of(thing))}"
    if isinstance(thing, ClassScores):
        return "a sequence of maps"
    return "a sequence" if isinstance(thing, Items) else "an empty optional"


@dataclass(frozen=True)
class Site:
    """One node. An input that is left out is None.

    Attributes:
        kind: its type, such as "Reshape".
        opset: the version of the node's own domain.
        used: for each output, whether anything reads it.
        named: for each output, whether it has a name. One that has none is left out.
        expanded: converts the node by the function body of its schema.
    """

    kind: str
    inputs: Sequence[Any]
    opset: int
    used: Sequence[bool]
    named: Sequence[bool]
    knowledge: Knowledge
    expanded: Callable[[], tuple[Any, ...]]

    def __getitem__(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def outputs(self) -> int:
        return len(self.used)

    def wants(self, position: int) -> bool:
        return position < len(self.used) and self.used[position]

    def constant(self, position: int) -> Array | None:
        """The value of an input, if it does not depend on the model's inputs."""
        return None if self[position] is None else self.knowledge.constant(self[position])

    def known(self, position: int, what: str) -> Array | None:
        """The value of an input that decides a shape, and so is needed now."""
        if self[position] is None:
            return None
        return self.knowledge.known(self[position], f"its {what}")

    def integers(self, position: int, what: str, attribute: Any = None) -> tuple[int, ...] | None:
        """A list that newer opsets give as an input, and older ones as an attribute."""
        if attribute is not None and self[position] is not None:
            raise BadValue(f"its {what} is given twice, as an attribute and as an input")
        given = self.known(position, what) if attribute is None else attribute
        return None if given is None else tuple(map(int, np.ravel(given)))

    def amounts(self, position: int, what: str, attribute: Any = None) -> tuple[Any, ...] | None:
        """As `integers`, but each may be an open size, or an int64 scalar that a run computes."""
        if attribute is not None or self[position] is None:
            return self.integers(position, what, attribute)
        value = self[position]

        def amount(n: int, each: Any) -> Any:
            if each is None:
                return value.reshape(-1)[n].astype("int64")
            return each if is_open(each) else int(each)

        elements = self.knowledge.elements(value, f"its {what}")
        return tuple(amount(n, each) for n, each in enumerate(elements))

    def sizes(self, position: int, what: str, attribute: Any = None) -> tuple[int, ...] | None:
        """As `integers`, but each may be an open size."""
        amounts = self.amounts(position, what, attribute)
        return None if amounts is None else tuple(map(self.size, amounts))

    def offsets(self, position: int, what: str, attribute: Any = None) -> tuple[int, ...] | None:
        """As `sizes`, but each may be negative."""

        def signed(amount: Any) -> Any:
            if not isinstance(amount, Value):
                return amount
            return self.size(ops.maximum(amount, 0)) - self.size(ops.maximum(-amount, 0))

        amounts = self.amounts(position, what, attribute)
        return None if amounts is None else tuple(map(signed, amounts))

    def size(self, amount: Any, most: int = LARGEST) -> int:
        """Of one of `amounts`. Unless that is a number, each run checks that it is not negative."""
        if isinstance(amount, Value):
            return self.knowledge.decided(amount, f"{self.kind.lower()}_size", most)
        if is_open(amount) and not assume(0, "<=", amount):
            raise BadValue(f"a size cannot be {amount}, which is negative")
        size: int = amount
        return size


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    takes: tuple[type, ...]


CONVERTERS: dict[str, Converter] = {}


def full_name(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def converts(
    *op_types: str, domain: str = "", takes: tuple[type, ...] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register `function(site, *, attributes)`. A node with any other attribute is refused.

    So is a node with an input that is neither a plain tensor nor of a class in `takes`.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for op_type in op_types:
            CONVERTERS[full_name(domain, op_type)] = Converter(function, takes)
        return function

    return register
