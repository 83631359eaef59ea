"""What a benchmarked case is: a graph, the peers that do the same work, and how much that is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from measuring.peers import Peer

import tvmops

GROUPS = ("operators", "models", "training", "random", "onnx")
UNTUNED_GROUPS = ("random", "onnx")
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Work:
    """`start` turns the compiled graph into the call that is timed.

    The first peer's outputs are the reference, and `tolerance` is a share of the largest value,
    for all outputs or for each. `flops` and `nbytes` are what the plain algorithm must compute and
    move. A model also has its ONNX file and inputs, to measure its memory with.
    """

    graph: tvmops.Graph
    start: Callable[[tvmops.Program], Callable[[], object]]
    peers: Sequence[Peer]
    flops: int
    nbytes: int
    tolerance: float | Sequence[float] = TOLERANCE
    model: tuple[Path, dict] | None = None


@dataclass(frozen=True)
class Case:
    """`build` is put off, because arrays and models are large."""

    name: str
    build: Callable[[], Work]
    note: str = ""


def product_flops(node):
    """Two for each term of a node's sums of products. Anything else is bound by memory."""
    operands, result = node.operands, node.outputs[0]
    match node.op.name:
        case "matmul" | "linear":
            return 2 * result.size * operands[0].shape[-1]
        case "conv1d" | "conv2d":
            return 2 * result.size * math.prod(operands[1].shape[1:])
        case "conv_transpose2d":
            return 2 * operands[0].size * math.prod(operands[1].shape[1:])
        case "scaled_dot_product_attention":
            flops = 2 * (operands[0].size + result.size) * operands[1].shape[-2]
            return flops // 2 if node.attrs.get("is_causal") else flops
    return 0


def graph_flops(graph):
    return sum(map(product_flops, graph.nodes))


def graph_bytes(graph):
    """The inputs, the outputs and the constants, except tables of which only rows are read."""
    read = {
        value
        for node in graph.nodes
        for value in node.operands[node.op.name == "take" :]
        if value.node is None
    }
    return sum(value.spec.nbytes for value in [*read, *graph.ends])
