"""Applies a gradient that was written by hand, with `@op.gradient`."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from tvmops.autodiff.arrivals import zeros
from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue
from tvmops.graph.graph import Node, Value, nodes_behind, replayed
from tvmops.graph.open_sizes import conformed
from tvmops.graph.tracing import named_results
from tvmops.ir.expr import Expr, Tensor, postorder, producers
from tvmops.ir.scalar import Reduction


def written_gradients(node: Node, arriving: Sequence[Value | None]) -> list[Value | None]:
    """One for each input. The rule gets zeros for the results that nothing reads."""
    op, rule, outs = node.op, node.op.gradient_rule, node.outputs
    assert rule is not None
    grads = tuple(zeros(out.spec) if grad is None else grad for grad, out in zip(arriving, outs))
    lead: Any = (grads, outs) if node.definition.returns_tuple else (grads[0], outs[0])
    inputs = node.inputs[: len(node.inputs) - node.definition.enclosed]
    try:
        inspect.signature(rule).bind(*lead, *inputs, **node.attrs)
    except TypeError as error:
        names = ["grad", "out", *map(op.signature.tensor_name, range(len(inputs))), *node.attrs]
        raise BadType(f"{op.name}: its gradient must take ({', '.join(names)}): {error}") from None
    result = rule(*lead, *inputs, **node.attrs)
    entries = list(result) if isinstance(result, tuple | list) else [result]
    if len(entries) != len(inputs):
        raise BadValue(
            f"{op.name}: its gradient gave {len(entries)} entries for {len(inputs)} inputs"
        )
    values = [None if entry is None else named_results(entry)["output"] for entry in entries]
    for n, (value, given) in enumerate(zip(values, node.inputs)):
        if value is None or given is None or given.dtype not in dtypes.FLOATS:
            continue
        values[n] = conformed(value, given.shape, f"the gradient of {op.name}")
        if values[n] is None or value.dtype != given.dtype:
            name = op.signature.tensor_name(n)
            raise BadValue(
                f"{op.name}: its gradient for {name!r} is {value.spec}, not {given.spec}"
            )
    values += [None] * node.definition.enclosed
    unread = {grad for grad, given in zip(grads, arriving) if given is None}
    return _without(unread, values) if unread else values


def _without(unread: set[Value], values: Sequence[Value | None]) -> list[Value | None]:
    """Drops the terms that are multiples of the `unread` zeros, whatever their other factors."""
    absent = set(unread)

    def rule(node: Node) -> Sequence[Value]:
        pairs = zip(node.definition.inputs, node.inputs)
        leaves = {leaf for leaf, value in pairs if leaf is not None and value in absent}
        multiples = _multiples(node.definition.outputs, leaves) if leaves else set()
        outputs = list(node.outputs)
        for n, tensor in enumerate(node.definition.outputs):
            if tensor in multiples:
                outputs[n] = zeros(outputs[n].spec)
                absent.add(outputs[n])
        return outputs

    new = replayed(nodes_behind(value for value in values if value is not None), {}, rule)
    moved = [None if value is None else new.get(value, value) for value in values]
    return [None if value in absent else value for value in moved]


def _multiples(outputs: Sequence[Tensor], leaves: Collection[Tensor]) -> set[Tensor]:
    """The tensors whose every term has one of `leaves` as a factor."""
    tensors, parts = set(leaves), set[Expr]()

    def is_multiple(part: Expr) -> bool:
        match part.op:
            case "load":
                return part.value in tensors
            case "mul":
                return not parts.isdisjoint(part.args)
            case "div" | "cast":
                return part.args[0] in parts
            case "add" | "sub" | "select":
                terms = part.args[-2:]
                rest = [term for term in terms if term not in parts]
                return len(rest) < 2 and all(t.op == "const" and not t.value for t in rest)
            case "reduce":
                reduction = Reduction.of(part)
                return reduction.kind == "add" and reduction.sources[0] in parts
        return False

    for tensor in producers(outputs):
        if tensor.body is not None:
            for part in postorder([tensor.body]):
                parts.update([part] if is_multiple(part) else [])
            tensors.update([tensor] if tensor.body in parts else [])
    return tensors
