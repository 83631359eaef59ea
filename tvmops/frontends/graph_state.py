"""`GraphState`: builds loops and branches from scopes and nodes that are known by their ids."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmops.compiler.calling.program_cache import ProgramCache
from tvmops.compiler.pipeline import compile
from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, Error, suggestion
from tvmops.graph.control_flow import as_condition, cond, made_alike, scan, while_loop
from tvmops.graph.graph import Graph, Value
from tvmops.graph.op import Op
from tvmops.graph.registry import get_op
from tvmops.graph.tracing import example_spec, trace
from tvmops.ir.expr import topological
from tvmops.records.log import Logs
from tvmops.runtime.program import scalar_array

_PARTS = {"while": ("condition", "body"), "if": ("condition", "false", "true"), "scan": ("body",)}
_OPTIONS = {"while": ("max_steps",), "if": (), "scan": ("carried", "length", "reverse")}
_RETURN = "return"

Argument = tuple[int, int]
Named = tuple[Value, str]
"""A value, and the node that it comes from, for errors."""


@dataclass(frozen=True)
class _Node:
    op: Op | str
    """An operator, a kind of control flow, or the return."""
    args: tuple[Argument | None, ...]
    attrs: Mapping[str, Any]


@dataclass(eq=False)
class Scope:
    """Its length is the number of its nodes, with the return, and it iterates over their ids."""

    id: int
    _nodes: dict[int, _Node] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[int]:
        return iter(self._nodes)


class GraphState:
    """Scopes by id, each a list of nodes by id.

    An argument is a pair (node id, output index), and node 0 is the scope's inputs. A node may use
    those that were attached before it or have a lower id. That is checked on execution.
    """

    def __init__(self, id: int) -> None:
        self.id = _whole(id, "a state's id")
        self._scopes: dict[int, Scope] = {}
        self._programs = ProgramCache()

    def __repr__(self) -> str:
        return f"<GraphState {self.id}, scopes {list(self._scopes)}>"

    def register_scope(self, id: int) -> Scope:
        """Add an empty scope."""
        if (id := _whole(id, "a scope's id")) in self._scopes:
            raise BadValue(f"state {self.id} already has a scope {id}; choose another id")
        return self._scopes.setdefault(id, Scope(id))

    def scope(self, id: int | Scope) -> Scope:
        number = id.id if isinstance(id, Scope) else _whole(id, "a scope's id")
        if number not in self._scopes:
            raise BadValue(f"state {self.id} has no scope {number}; call register_scope({number})")
        return self._scopes[number]

    def attach_op(
        self, scope: int | Scope, node_id: int, op: Op | str, args: Iterable[Any], **attrs: Any
    ) -> None:
        """Add a node. `op` is an operator or its name; an optional tensor may be None in `args`.

        It may also be "while", "if" or "scan", with `scopes=` and the options that `execute` takes.
        """
        where = f"scope {self.scope(scope).id}, node {node_id}"
        if isinstance(op, str) and op.strip().lower() in _PARTS:
            op = op.strip().lower()
        elif not isinstance(op, Op):
            op = _located(where, lambda: get_op(str(op)))
        self._add(scope, node_id, op, args, attrs)

    def define_return(self, scope: int | Scope, node_id: int, args: Iterable[Any]) -> None:
        """Add the node that names the scope's results."""
        found = self.scope(scope)
        if (earlier := _return_of(found)) is not None:
            raise BadValue(
                f"scope {found.id}, node {node_id}: node {earlier} is already its return"
            )
        self._add(scope, node_id, _RETURN, args, {})

    def graph(
        self,
        kind: str,
        scopes: Iterable[int | Scope],
        inputs: Iterable[Any],
        *,
        outputs: int | None = None,
        **options: Any,
    ) -> Graph:
        """The `Graph` that `execute` runs, for `inputs` like these arrays, numbers or specs.

        `outputs` is how many of the results it keeps; by default all.
        """
        if outputs is not None and _whole(outputs, "outputs") < 1:
            raise BadValue(f"a graph needs at least one output, not {outputs}")
        kind = _kind(kind, _PARTS)
        return trace(
            lambda *input: self._control(kind, scopes, input, outputs, options), *_typed(inputs)
        )

    def execute(
        self,
        kind: str,
        scopes: Iterable[int | Scope],
        inputs: Iterable[Any] = (),
        out: Any = None,
        *,
        target: object = "llvm",
        threads: int | None = None,
        logs: Logs = None,
        **options: Any,
    ) -> Any:
        """Compile and run. One result comes back as an array, and several as a tuple.

        Args:
            kind: "scope" only checks that the scopes exist. "while" takes (condition, body), "if"
                takes (condition, false, true), and "scan" takes (body,).
            inputs: what every scope gets as node 0: arrays, or Python numbers.
            out: arrays for the first results. The others are dropped.
            options: `max_steps` for "while". For "scan", `length`, `reverse`, and `carried`: how
                many of the inputs and results are carried, before those that go row by row.
        """
        ids = [scope.id for scope in self._all(scopes)]
        if (kind := _kind(kind, ("scope", *_PARTS))) == "scope":
            return None
        arrays = _typed(inputs)
        specs = [example_spec(array, f"input {n}") for n, array in enumerate(arrays)]
        taken = None if out is None else len(out) if isinstance(out, tuple | list) else 1
        key = repr((kind, ids, specs, taken, target, threads, logs, options))
        if (entry := self._programs.find(key)) is None:
            graph = self.graph(kind, ids, specs, outputs=taken, **options)
            entry = self._programs.add(key, compile(graph, target, threads=threads, logs=logs))
        return entry.call(*arrays, out=out)

    def _all(self, scopes: Iterable[int | Scope]) -> list[Scope]:
        single = isinstance(scopes, Scope) or not isinstance(scopes, Iterable)
        given: Any = [scopes] if single else scopes
        return [self.scope(scope) for scope in given]

    def _add(
        self, scope: int | Scope, id: int, op: Op | str, args: Any, attrs: Mapping[str, Any]
    ) -> None:
        found = self.scope(scope)
        where = f"scope {found.id}, node {id}"
        if _whole(id, f"{where}: a node's id") == 0:
            raise BadValue(f"{where}: node 0 is the scope's inputs; choose another id")
        if id in found._nodes:
            raise BadValue(f"{where}: the scope already has that node; choose another id")
        try:
            pairs = [None if arg is None and isinstance(op, Op) else _pair(*arg) for arg in args]
        except TypeError:
            raise BadType(
                f"{where}: args must be a list of pairs (node id, output index), not {args!r}"
            ) from None
        found._nodes[int(id)] = _Node(op, tuple(pairs), attrs)
        self._programs.clear()

    def _control(
        self,
        kind: str,
        ids: Any,
        inputs: Sequence[Value],
        taken: int | None,
        options: Mapping[str, Any],
        within: tuple[Scope, ...] = (),
    ) -> tuple[Value, ...]:
        scopes = self._all(ids)
        if len(scopes) != len(_PARTS[kind]):
            parts, given = ", ".join(_PARTS[kind]), [scope.id for scope in scopes]
            raise BadValue(f"{kind!r} takes the scopes ({parts}), not {given}")
        if unknown := sorted(set(options) - set(_OPTIONS[kind])):
            hint = suggestion(unknown[0], _OPTIONS[kind])
            raise BadType(f"{kind!r} has no option {unknown[0]!r}{hint}")

        def test(*values: Value) -> Value:
            value, where = self._run(scopes[0], values, within, needs_return=False)[-1]
            return as_condition(value, f"{where}: a condition")

        def step(*values: Value, carried: int) -> list[Value]:
            results = self._run(scopes[-1], values, within)
            _require_results(scopes[-1], results, carried, "the loop carries")
            for n, ((new, where), old) in enumerate(zip(results, values[:carried])):
                made_alike(f"{where}: carried value {n}", new, f"input {n}", old)
            return [value for value, _ in results]

        if kind == "while":
            count = len(inputs)
            body = _naming(scopes[1], lambda *values: step(*values, carried=count)[:count])
            results = while_loop(test, body, tuple(inputs), **options)
        elif kind == "scan":
            rest = dict(options)
            if not 0 <= (count := _whole(rest.pop("carried", 1), "carried")) <= len(inputs):
                raise BadValue(f"carried must be from 0 to the {len(inputs)} inputs, not {count}")

            def split(carry: Any, rows: Any) -> tuple[Any, Any]:
                values = step(*carry, *rows, carried=count)
                return values[:count], values[count:]

            last, stacks = scan(_naming(scopes[0], split), inputs[:count], inputs[count:], **rest)
            results = (*last, *stacks)
        else:
            results = self._branch(test(*inputs), scopes[1:], inputs, taken, within)
        if len(results) < (taken or 0):
            raise BadValue(f"scope {scopes[-1].id} gives {len(results)} results, not {taken}")
        return tuple(results[:taken])

    def _branch(
        self,
        predicate: Value,
        scopes: Sequence[Scope],
        inputs: Sequence[Value],
        taken: int | None,
        within: tuple[Scope, ...],
    ) -> Any:
        seen: dict[Scope, list[Named]] = {}

        def side(scope: Scope) -> list[Value]:
            results = self._run(scope, inputs, within)
            _require_results(scope, results, taken or 0, "the caller takes")
            results = results[:taken]
            for other, theirs in seen.items():
                _require_results(scope, results, len(theirs), f"scope {other.id} returns")
                _require_results(other, theirs, len(results), f"scope {scope.id} returns")
                for n, ((value, where), (model, there)) in enumerate(zip(results, theirs)):
                    made_alike(f"{where}: result {n}", value, f"that of {there}", model)
            seen[scope] = results
            return [value for value, _ in results]

        return cond(predicate, lambda: side(scopes[1]), lambda: side(scopes[0]))

    def _run(
        self,
        scope: Scope,
        inputs: Sequence[Value],
        within: tuple[Scope, ...],
        needs_return: bool = True,
    ) -> list[Named]:
        """Trace the scope's nodes, and give its results."""
        if scope in within:
            raise BadValue(f"scope {scope.id} contains itself; write a recursion as a loop")
        order, last = self._order(scope), _return_of(scope)
        if not order or (last is None and needs_return):
            after = f" after node {order[-1]}" if order else ""
            raise BadValue(f"scope {scope.id} has no return{after}; add one with define_return")
        outputs: dict[int, Sequence[Value]] = {0: inputs}
        for id in order:
            node = scope._nodes[id]
            where = f"scope {scope.id}, node {id}"
            for source, index in filter(None, node.args):
                if not 0 <= index < len(outputs[source]):
                    raise BadValue(
                        f"{where}: argument {(source, index)} is out of range, "
                        f"as node {source} has {len(outputs[source])} outputs"
                    )
            values = [arg and outputs[arg[0]][arg[1]] for arg in node.args]
            outputs[id] = _located(where, self._apply, node, values, (*within, scope))
        if last is None:
            return [(value, f"scope {scope.id}, node {order[-1]}") for value in outputs[order[-1]]]
        if not outputs[last]:
            raise BadValue(f"scope {scope.id}, node {last}: it must return at least one value")
        return [
            (value, f"scope {scope.id}, node {last} (from node {source})")
            for value, (source, _) in zip(outputs[last], filter(None, scope._nodes[last].args))
        ]

    def _apply(self, node: _Node, values: list[Any], within: tuple[Scope, ...]) -> Sequence[Value]:
        if isinstance(node.op, Op):
            if all(value is None for value in values):
                raise BadValue(f"{node.op.name} needs arguments")
            result = node.op(*values, **node.attrs)
            return result if isinstance(result, tuple) else (result,)
        if node.op == _RETURN:
            return values
        options = dict(node.attrs)
        ids, taken = options.pop("scopes", ()), options.pop("outputs", None)
        return self._control(node.op, ids, values, taken, options, within)

    def _order(self, scope: Scope) -> list[int]:
        """The ids of the nodes, each after those that it uses."""
        places = {id: n for n, id in enumerate(scope)}

        def sources(id: int) -> list[int]:
            return [source for source, _ in filter(None, scope._nodes[id].args) if source]

        def refuse(id: int, source: int, why: str) -> BadValue:
            return BadValue(f"scope {scope.id}, node {id}: it refers to node {source}, {why}")

        references = [(id, source) for id in scope for source in sources(id)]
        for id, source in references:
            if source not in places:
                homes = [other.id for other in self._scopes.values() if source in other._nodes]
                elsewhere = f"which is in scope {homes[0]}; pass it in as an input" if homes else ""
                raise refuse(id, source, elsewhere or "which does not exist; attach it")
            if source >= id and places[source] >= places[id]:
                raise refuse(id, source, "a forward reference; use only earlier nodes")
        order = {id: n for n, id in enumerate(topological(scope, sources))}
        for id, source in references:
            if order[source] > order[id]:
                raise refuse(id, source, "a forward reference that closes a cycle")
        return list(order)


def _return_of(scope: Scope) -> int | None:
    return next((id for id, node in scope._nodes.items() if node.op == _RETURN), None)


def _require_results(scope: Scope, results: Sequence[Named], count: int, who: str) -> None:
    if len(results) < count:
        raise BadValue(
            f"scope {scope.id}, node {_return_of(scope)}: it returns {len(results)} values, "
            f"but {who} {count}; return as many"
        )


def _located(where: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Error as error:
        raise type(error)(f"{where}: {error}") from error.__cause__


def _naming(scope: Scope, function: Callable[..., Any]) -> Callable[..., Any]:
    """So that what the loop raises when it runs, or for its gradient, names the scope."""
    function.__name__ = f"scope {scope.id}"
    return function


def _kind(given: object, known: Iterable[str]) -> str:
    if (kind := str(given).strip().lower()) not in known:
        raise BadValue(f"the kind must be one of {', '.join(map(repr, known))}, not {given!r}")
    return kind


def _whole(given: Any, what: str) -> int:
    if not isinstance(given, numbers.Integral) or isinstance(given, bool):
        raise BadType(f"{what} must be a whole number, not {given!r}")
    return int(given)


def _pair(node: Any, index: Any) -> Argument:
    return _whole(node, "a node"), _whole(index, "an index")


def _typed(inputs: Any) -> list[Any]:
    """Lists as arrays, and Python numbers in the dtype that suits the arrays beside them."""
    given: list[Any] = [
        np.array(x) if isinstance(x, tuple | list) else x
        for x in (inputs if isinstance(inputs, tuple | list) else [inputs])
    ]
    beside = [dtypes.canonical(x.dtype) for x in given if hasattr(x, "dtype")]
    return [
        scalar_array(x, dtypes.of_scalar(x, beside)) if type(x) in (bool, int, float) else x
        for x in given
    ]
