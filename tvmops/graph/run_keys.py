"""Run keys: values that differ between the runs of a program, for random nodes to draw from.

A key is two int64 words: a seed, and the number of the run from 0. Its node hands on the key of the
first run, which is a constant. So that is the run which a graph's value in float64 describes.
"""

import numbers
import secrets

import numpy as np

from tvmops.core.errors import BadValue
from tvmops.core.spec import Spec
from tvmops.graph.definition import Definition, internal
from tvmops.graph.graph import Graph, Node, Value, constant, replayed
from tvmops.graph.registry import built_in
from tvmops.ir.expr import Tensor
from tvmops.runtime.arrays import Array

KEY = Spec((2,), "int64")
RUN_KEY = "run key"


def first_key(seed: int | None) -> Array:
    """Without a seed, the system gives one."""
    whole = isinstance(seed, numbers.Integral) and not isinstance(seed, bool)
    if seed is not None and not (whole and 0 <= seed < 1 << 64):
        raise BadValue(f"seed must be None or a whole number from 0 up to 2**64, not {seed!r}")
    return np.array([secrets.randbits(64) if seed is None else seed, 0], "uint64").view("int64")


def run_key(seed: int | None) -> Node:
    leaf, first = Tensor.leaf("first", KEY.shape, KEY.dtype), constant(first_key(seed))
    attrs = {"seed": None if seed is None else int(seed)}
    return Node(internal(RUN_KEY), (first,), attrs, Definition((leaf,), (leaf,), (), False))


def key_of(graph: Graph) -> Node | None:
    """A graph has at most one, outside its scopes."""
    return next((node for node in graph.nodes if node.op.name == RUN_KEY), None)


def is_unseeded(graph: Graph) -> bool:
    return (node := key_of(graph)) is not None and node.attrs.get("seed") is None


def reseeded(graph: Graph, seed: int) -> Graph:
    old, new = key_of(graph), run_key(seed)
    return graph.rewritten(lambda node: (new if node is old else node).outputs) if old else graph


def taking_key(graph: Graph, node: Node) -> Graph:
    """The graph with a last argument in place of the key that `node` gives."""
    key = Value(KEY)
    return _replaced(graph, node, key, key)


def taking_run(graph: Graph, node: Node) -> Graph:
    """The graph with a last argument from the runtime: a salt, and the number of the run.

    Only a key without a seed takes the salt, which is 0 except in an exported library.
    """
    run, mask = Value(KEY), constant(np.array([-is_unseeded(graph), -1], "int64"))
    key = built_in()["bitwise_xor"](built_in()["bitwise_and"](run, mask), node.operands[0])
    return _replaced(graph, node, key, run)


def _replaced(graph: Graph, node: Node, key: Value, argument: Value) -> Graph:
    new = replayed((other for other in graph.nodes if other is not node), {node.outputs[0]: key})
    ends = ({n: new.get(v, v) for n, v in part.items()} for part in (graph.results, graph.updates))
    return Graph(graph.arguments | {"\0\0key": argument}, *ends)
