"""Finds the nodes of an ONNX graph that count, and an order in which they can run."""

from collections.abc import Iterable, Iterator, Sequence

import onnx

from tvmops.core.errors import BadValue
from tvmops.core.wording import quoted
from tvmops.graph.graph import Origin
from tvmops.ir.expr import topological


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def origin_of(node: onnx.NodeProto) -> Origin:
    """A node that has no name goes by its first output."""
    return Origin(node.name or next(filter(None, node.output), ""), node.op_type)


def node_label(node: onnx.NodeProto) -> str:
    return str(origin_of(node))


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and whatever its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*read, *(o.name for o in graph.output)) if name not in own]
    return names


def live_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    makers: dict[str, int] = {}
    for n, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers:
                both = f"{node_label(nodes[makers[name]])} and {node_label(node)}"
                raise BadValue(f"{quoted(name)} is produced twice, by {both}")
            makers[name] = n
    reads = [[name for name in names_read(node) if name in makers] for node in nodes]
    order = list(
        topological(
            [makers[name] for name in outputs if name in makers],
            lambda n: [makers[name] for name in reads[n]],
        )
    )
    rank = {n: position for position, n in enumerate(order)}
    for n in order:
        for name in reads[n]:
            if rank[makers[name]] >= rank[n]:
                raise BadValue(
                    f"the graph has a cycle: {quoted(name)} depends on itself, "
                    f"through {node_label(nodes[n])}"
                )
    return [nodes[n] for n in order]


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {standard_domain(entry.domain): entry.version for entry in owner.opset_import}
