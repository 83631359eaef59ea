"""Saves a graph as one MessagePack document, and loads it without running anything from it.

Version 2 adds open sizes, and version 3 the names of users' TVM code. A graph is written in the
lowest version that holds it.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from tvmops.core import dtypes
from tvmops.core.dims.conditions import Condition, Relation, merged, undecided
from tvmops.core.dims.size import Dim, at_most, is_open, sizes_in
from tvmops.core.dims.storing import Extent, from_data, to_data
from tvmops.core.errors import BadFile, BadValue, Error, Unsupported
from tvmops.core.files import write_whole
from tvmops.core.spec import Spec
from tvmops.graph.definition import Definition, Operator
from tvmops.graph.graph import Graph, Node, Value, constant
from tvmops.graph.op import Op
from tvmops.graph.registry import built_in, get_op, ops_named
from tvmops.graph.resizing import dims_within, resized
from tvmops.graph.run_keys import RUN_KEY, run_key
from tvmops.graph.scopes import Branch, Form, Loop, ScopeNode, at_every_depth
from tvmops.ir.bounds import Check
from tvmops.ir.expr import producers
from tvmops.ir.storing import Term, TermWriter, read_terms
from tvmops.runtime.mapped_files import unchanged

FORMAT, VERSION = "tvmops graph", 3


class _Envelope(msgspec.Struct):
    """Every version keeps these fields."""

    format: str
    version: int
    crc32: int
    content: msgspec.Raw


class _Definition(msgspec.Struct, omit_defaults=True):
    """Its tensors are positions among the terms."""

    inputs: list[int | None]
    outputs: list[int]
    checks: list[tuple[int, str]]
    returns_tuple: bool
    updates: list[int]
    overridden: list[str]
    gradient: Literal["derived", "written", "none"]
    conditions: list[tuple[Extent, Relation, Extent, str]] = []
    decides: Extent | None = None
    built_in: bool = False


class _Operator(msgspec.Struct, tag="operator"):
    """A run key has no definition, nor has a built-in one on fixed shapes.

    `attrs` is None if they are not plain data. An open size among them is `{"size": ...}`.
    """

    inputs: list[int | None]
    name: str
    attrs: dict[str, Any] | None
    definition: int | None


class _TvmCode(msgspec.Struct, tag="tvm"):
    """The code itself is not stored. The operator makes it again for these specs and attributes."""

    inputs: list[int | None]
    name: str
    specs: list[tuple[list[Extent], str] | None]
    attrs: dict[str, Any]
    key: str


class _Branch(msgspec.Struct, tag="branch"):
    inputs: list[int | None]
    name: str
    if_false: _Graph
    if_true: _Graph


class _Loop(msgspec.Struct, tag="loop"):
    inputs: list[int | None]
    name: str
    body: _Graph
    condition: _Graph | None
    carried: int
    sequences: int
    limit: Extent | None
    reverse: bool


class _Graph(msgspec.Struct, omit_defaults=True):
    """Values count from 0 through the arguments and the nodes' outputs, and constants from -1."""

    arguments: list[tuple[str, list[Extent], str]]
    nodes: list[_Operator | _TvmCode | _Branch | _Loop]
    results: dict[str, int]
    updates: dict[str, int]
    labels: dict[str, tuple[int | str, ...]] = {}


class _Content(msgspec.Struct):
    graph: _Graph
    constants: list[tuple[list[int], str, memoryview]]
    definitions: list[_Definition]
    terms: list[Term]


def save(graph: Graph, path: Path) -> None:
    write_whole(path, encode(graph))


def load(path: Path) -> Graph:
    try:
        document = path.read_bytes()
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from error
    return decode(document, str(path))


def encode(graph: Graph) -> bytes:
    writer = _Writer()
    stored = writer.graph(graph)
    content = msgspec.msgpack.encode(
        _Content(stored, writer.constants, writer.definitions, writer.terms.terms)
    )
    version = 2 if writer.has_conditions or dims_within(graph) else 1
    version = (
        VERSION if any(n.definition.function for n in at_every_depth(graph.nodes)) else version
    )
    envelope = _Envelope(FORMAT, version, zlib.crc32(content), msgspec.Raw(content))
    return msgspec.msgpack.encode(envelope)


def decode(document: bytes, path: str) -> Graph:
    """Pickles name this function. `path` tells in an error where the document is from."""
    try:
        envelope = msgspec.msgpack.decode(document, type=_Envelope)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        envelope = None
    if envelope is None or envelope.format != FORMAT:
        raise BadValue(f"{path} is not a whole graph file, as Graph.save writes them")
    if envelope.version > VERSION:
        raise Unsupported(
            f"{path} has graph format {envelope.version}, and this tvmops reads up to {VERSION}; "
            "upgrade tvmops"
        )
    try:
        if zlib.crc32(memoryview(envelope.content)) != envelope.crc32:
            raise ValueError("its checksum differs")
        content = msgspec.msgpack.decode(envelope.content, type=_Content)
        graph = _Reader(content).graph(content.graph)
        named = merged(dims := dims_within(graph))
        return graph if len(named) == len(dims) else resized(graph, named)
    except Error as error:
        raise type(error)(f"{path}: {error}") from error
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise BadValue(f"{path} is damaged ({e}); save the graph again") from e


class _Writer:
    def __init__(self) -> None:
        self.constants: list[tuple[list[int], str, memoryview]] = []
        self.definitions: list[_Definition] = []
        self.terms = TermWriter()
        self._constants: dict[int, int] = {}
        self._definitions: dict[tuple[Operator, Definition], int] = {}

    @property
    def has_conditions(self) -> bool:
        return any(definition.conditions for definition in self.definitions)

    def graph(self, graph: Graph) -> _Graph:
        values = [*graph.arguments.values(), *(v for node in graph.nodes for v in node.outputs)]
        numbers = {value: n for n, value in enumerate(values)}

        def number(value: Value) -> int:
            if (array := value.array) is None:
                return numbers[value]
            if id(array) not in self._constants:
                content = unchanged(array).reshape(-1).view(np.uint8).data
                self.constants.append((list(value.shape), value.dtype, content))
                self._constants[id(array)] = -len(self.constants)
            return self._constants[id(array)]

        return _Graph(
            [(name, [*map(to_data, s.shape)], s.dtype) for name, s in graph.inputs.items()],
            [
                self._node(n, [None if v is None else number(v) for v in n.inputs])
                for n in graph.nodes
            ],
            {name: number(value) for name, value in graph.results.items()},
            {name: number(value) for name, value in graph.updates.items()},
            graph.labels,
        )

    def _node(self, node: Node, inputs: list[int | None]) -> _Operator | _TvmCode | _Branch | _Loop:
        if (function := node.definition.function) is not None:
            specs, given = node.definition.origin
            if not all(map(_is_plain, given.values())):
                raise Unsupported(
                    f"{node.op.name} has TVM code, and attributes that are not plain data"
                )
            shapes = [s and ([*map(to_data, s.shape)], s.dtype) for s in specs]
            named = {name: _stored_attribute(value) for name, value in given.items()}
            return _TvmCode(inputs, node.op.name, shapes, named, function.key)
        if not isinstance(node, ScopeNode):
            plain = all(map(_is_plain, node.attrs.values()))
            attrs = (
                {name: _stored_attribute(v) for name, v in node.attrs.items()} if plain else None
            )
            by_name = (_is_built_in(node) and not _is_open(node)) or node.op.name == RUN_KEY
            return _Operator(inputs, node.op.name, attrs, None if by_name else self._defined(node))
        if isinstance(form := node.form, Branch):
            return _Branch(inputs, form.name, self.graph(form.if_false), self.graph(form.if_true))
        scopes = self.graph(form.body), self.graph(form.condition) if form.condition else None
        limit = None if form.limit is None else to_data(form.limit)
        return _Loop(inputs, form.name, *scopes, form.carried, form.sequences, limit, form.reverse)

    def _defined(self, node: Node) -> int:
        op, definition, add = node.op, node.definition, self.terms.add
        if (op, definition) not in self._definitions:
            self._definitions[op, definition] = len(self.definitions)
            self.definitions.append(
                _Definition(
                    [None if leaf is None else add(leaf) for leaf in definition.inputs],
                    [add(tensor) for tensor in definition.outputs],
                    [(add(check.fault), check.message) for check in definition.checks],
                    definition.returns_tuple,
                    list(definition.updates),
                    list(definition.overridden),
                    "written" if op.gradient_rule else "derived" if op.differentiable else "none",
                    [
                        (to_data(c.left), c.relation, to_data(c.right), c.owner)
                        for c in definition.conditions
                    ],
                    None if definition.decides is None else to_data(definition.decides),
                    _is_built_in(node),
                )
            )
        return self._definitions[op, definition]


def _is_built_in(node: Node) -> bool:
    return built_in().get(node.op.name) is node.op and all(map(_is_plain, node.attrs.values()))


def _is_open(node: Node) -> bool:
    """Defined anew, such a node might spell its sizes otherwise than those that read it do."""
    shapes = [value.shape for value in (*node.operands, *node.outputs)]
    return bool(node.definition.conditions or sizes_in([*shapes, *node.attrs.values()]))


def _stored_attribute(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_stored_attribute, value))
    return {"size": to_data(value)} if is_open(value) else value


def _attribute(stored: Any) -> Any:
    if type(stored) is list:
        return tuple(map(_attribute, stored))
    return from_data(stored["size"]) if type(stored) is dict else stored


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) is int:
        return -(1 << 63) <= value < 1 << 64
    return value is None or is_open(value) or type(value) in (bool, float, str)


class _Reader:
    def __init__(self, content: _Content) -> None:
        self._tensors, self._stored = read_terms(content.terms), content.definitions
        self._definitions = [self._definition(stored) for stored in content.definitions]
        self._constants = {
            -n: constant(np.frombuffer(data, dtypes.NUMPY[dtype]).reshape(shape))
            for n, (shape, dtype, data) in enumerate(content.constants, 1)
        }

    def graph(self, stored: _Graph) -> Graph:
        arguments = {
            name: Value(Spec([*map(from_data, shape)], dtype))
            for name, shape, dtype in stored.arguments
        }
        values = list(arguments.values())

        def value(number: int) -> Value:
            return self._constants[number] if number < 0 else values[number]

        for node in stored.nodes:
            inputs = tuple(None if number is None else value(number) for number in node.inputs)
            if isinstance(node, _Operator):
                values += self._operator(node, inputs).outputs
            elif isinstance(node, _TvmCode):
                values += _made_again(node, inputs).outputs
            else:
                form = self._form(node)
                _require(_fits(form, inputs), f"the scopes of {node.name!r} do not fit its inputs")
                values += ScopeNode(form, inputs).outputs
        updates = {name: value(number) for name, number in stored.updates.items()}
        _require(all(arguments[k].spec == v.spec for k, v in updates.items()), "bad updates")
        results = {name: value(number) for name, number in stored.results.items()}
        _require(stored.labels.keys() <= results.keys(), "labels of no output")
        return Graph(arguments, results, updates, labels=stored.labels)

    def _form(self, node: _Branch | _Loop) -> Form:
        if isinstance(node, _Branch):
            return Branch(node.name, self.graph(node.if_false), self.graph(node.if_true))
        scopes = self.graph(node.body), self.graph(node.condition) if node.condition else None
        limit = None if node.limit is None else from_data(node.limit)
        return Loop(node.name, *scopes, node.carried, node.sequences, limit, node.reverse)

    def _definition(self, stored: _Definition) -> Definition:
        tensors = self._tensors
        inputs = tuple(None if n is None else tensors[n] for n in stored.inputs)
        outputs = tuple(tensors[n] for n in stored.outputs)
        checks = tuple(Check(tensors[n], message) for n, message in stored.checks)
        faults = [check.fault for check in checks]
        leaves = {tensor for tensor in producers([*outputs, *faults]) if tensor.body is None}
        conditions = undecided(
            Condition(from_data(left), relation, from_data(right), owner)
            for left, relation, right, owner in stored.conditions
        )
        decides = None if stored.decides is None else from_data(stored.decides)
        if decides is not None:
            takes = [leaf and (leaf.shape, leaf.dtype) for leaf in inputs]
            _require(takes == [((), "int64")], "a bad decided size")
        _require(leaves <= set(inputs), "an operator reads what is not its input")
        _require(all((f.shape, f.dtype) == ((), "int64") for f in faults), "bad index checks")
        assert decides is None or isinstance(decides, Dim)
        extras = tuple(stored.updates), tuple(stored.overridden), conditions, decides
        return Definition(inputs, outputs, checks, stored.returns_tuple, *extras)

    def _operator(self, node: _Operator, inputs: tuple[Value | None, ...]) -> Node:
        attrs = {name: _attribute(stored) for name, stored in (node.attrs or {}).items()}
        if node.definition is None:
            if node.name == RUN_KEY:
                return run_key(attrs["seed"])
            return _defined_anew(_built_in_op(node.name), inputs, attrs)
        definition = self._definitions[node.definition]
        expected = [leaf and Spec(leaf.shape, leaf.dtype) for leaf in definition.inputs]
        _require(expected == _specs(inputs), f"{node.name!r} does not fit its inputs")
        if (stored := self._stored[node.definition]).built_in:
            op = _built_in_op(node.name)
            return Node(op, inputs, op.signature.check_attributes(attrs), definition)
        # The operator itself, if it is registered and still the same, brings its written gradient.
        with contextlib.suppress(Error):
            own = inputs[: len(inputs) - definition.enclosed]
            registered = _defined_anew(get_op(node.name), own, attrs)
            if registered.definition.outputs == definition.outputs:
                return Node(registered.op, inputs, registered.attrs, registered.definition)
        return Node(_stand_in(node.name, stored.gradient), inputs, attrs, definition)


def _made_again(node: _TvmCode, inputs: tuple[Value | None, ...]) -> Node:
    specs = tuple(s and Spec([*map(from_data, s[0])], s[1]) for s in node.specs)
    given = {k: _attribute(v) for k, v in node.attrs.items()}
    for op in ops_named(node.name):
        with contextlib.suppress(Error):
            inner = op.define(specs, op.signature.check_attributes(given)).inner
            for made in at_every_depth(inner.nodes if inner else ()):
                function = made.definition.function
                if function and function.key == node.key and _specs(made.inputs) == _specs(inputs):
                    return Node(made.op, inputs, {}, made.definition)
    raise Unsupported(
        f"{node.name} has TVM code, which a graph file does not hold; define the operator as it "
        "was, and then load the graph"
    )


def _built_in_op(name: str) -> Op:
    if name not in built_in():
        raise Unsupported(f"there is no built-in operator {name!r}; upgrade tvmops")
    return built_in()[name]


def _defined_anew(op: Op, inputs: tuple[Value | None, ...], given: Mapping[str, Any]) -> Node:
    attrs = op.signature.check_attributes(given)
    return Node(op, inputs, attrs, op.define(tuple(_specs(inputs)), attrs))


def _stand_in(name: str, gradient: str) -> Op:
    def missing(*_: Any, **__: Any) -> None:
        raise Unsupported(
            f"{name} has a gradient written in Python, which a graph file does not hold; "
            "define the operator as it was, and then load the graph"
        )

    op = Op(lambda: None, name, differentiable=gradient != "none")
    op.gradient_rule = missing if gradient == "written" else None
    return op


def _specs(values: Sequence[Value | None]) -> list[Spec | None]:
    return [None if value is None else value.spec for value in values]


def _fits(form: Form, inputs: Sequence[Value | None]) -> bool:
    """Compiled code relies on all of this to stay inside its buffers."""
    control, *passed = _specs(inputs)
    if any(scope.updates for scope in form.scopes.values()):
        return False
    if isinstance(form, Branch):
        sides = form.scopes.values()
        takes = all(list(side.inputs.values()) == passed for side in sides)
        return (
            takes
            and _is_flag([control])
            and all([*s.outputs.values()] == form.specs for s in sides)
        )
    arguments, end = list(form.body.inputs.values()), form.carried + form.sequences
    outside = [
        Spec((form.limit or 0, *spec.shape), spec.dtype) if form.carried <= n < end else spec
        for n, spec in enumerate(arguments)
    ]
    results = list(form.body.outputs.values())
    counts = min(form.carried, form.sequences) >= 0 and end <= len(arguments)
    counts = counts and not at_most(form.limit or 0, -1)
    if not counts or outside != passed or results[: form.carried] != arguments[: form.carried]:
        return False
    if (test := form.condition) is None:
        return form.limit is not None and control in (None, Spec((), "int64"))
    bounded = form.limit is not None or len(results) == form.carried
    plain = control is None and not form.sequences and not form.reverse
    return (
        bounded
        and plain
        and [*test.inputs.values()] == passed
        and _is_flag([*test.outputs.values()])
    )


def _is_flag(specs: Sequence[Spec | None]) -> bool:
    return [spec and (spec.size, spec.dtype) for spec in specs] == [(1, "bool")]


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
