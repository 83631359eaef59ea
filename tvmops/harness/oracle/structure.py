"""What the expressions of a graph say about how exact its results can be."""

import math
from collections.abc import Callable, Iterable, Iterator

from tvmops.core import dtypes
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.scopes import ScopeNode, at_every_depth
from tvmops.ir.expr import Expr, Tensor, postorder, producers
from tvmops.ir.scalar import Reduction


def expressions(nodes: tuple[Node, ...]) -> Iterator[Expr]:
    tensors = producers(t for node in at_every_depth(nodes) for t in node.definition.outputs)
    return postorder(tensor.body for tensor in tensors if tensor.body is not None)


def derived_from(
    node: Node, source: Callable[[Expr], bool], through: Callable[[Expr], bool] = lambda part: True
) -> set[Expr]:
    """The node's expressions that are a `source`, or are made of one `through` such steps."""
    found: set[Expr] = set()
    for part in expressions((node,)):
        made_of = [*part.args, *([part.value.body] if part.op == "load" else ())]
        if source(part) or (through(part) and not found.isdisjoint(made_of)):
            found.add(part)
    return found


def reduction_length(parts: Iterable[Expr]) -> int:
    """The most float terms that any of them folds into one with rounding."""
    folds = [e for e in parts if e.op == "reduce" and e.dtype in dtypes.FLOATS]
    rounding = [r for r in map(Reduction.of, folds) if r.kind not in ("max", "min")]
    return max((reduction.length for reduction in rounding), default=0)


def only_copies(parts: Iterable[Expr]) -> bool:
    """Whether floats are only moved, so that every bit of them must arrive."""
    return all(
        part.op in ("load", "select", "const")
        for part in parts
        if any(e.dtype in dtypes.FLOATS for e in (part, *part.args))
    )


def has_reduction(graph: Graph) -> bool:
    return any(part.op == "reduce" for part in expressions(graph.nodes))


def fixes_signs_of_zero(graph: Graph) -> bool:
    """IEEE 754 leaves open the greater of two zeros, and a sum's depends on its start."""
    return not any(part.op in ("reduce", "max", "min") for part in expressions(graph.nodes))


def truncates_floats(graph: Graph) -> bool:
    """NumPy does not define what integer a NaN or an infinity becomes."""
    return any(
        part.op == "cast"
        and part.args[0].dtype in dtypes.FLOATS
        and part.dtype not in (*dtypes.FLOATS, "bool")
        for part in expressions(graph.nodes)
    )


def largest_integer(graph: Graph, given: float) -> float:
    """A bound on every float along the way, if inputs are integers up to `given`.

    It is infinite if one may not be an integer. Below 2 / epsilon, no order of steps rounds.
    """
    bounds: dict[Value | Tensor | Expr, float] = dict.fromkeys(graph.arguments.values(), given)
    for node in graph.nodes:
        if isinstance(node, ScopeNode):
            return math.inf
        for leaf, value in zip(node.definition.inputs, node.inputs):
            if leaf is not None and value is not None:
                bounds[leaf] = bounds.get(value, math.inf)
        for tensor in producers(node.definition.outputs):
            if tensor.body is not None:
                for part in postorder([tensor.body]):
                    bounds[part] = _bound(part, bounds) if part.dtype in dtypes.FLOATS else 0
                    if bounds[part] == math.inf:
                        return math.inf
                bounds[tensor] = bounds[tensor.body]
        for value, tensor in zip(node.outputs, node.definition.outputs):
            bounds[value] = bounds.get(tensor, math.inf)
    return max(bounds.values(), default=0)


def _bound(part: Expr, bounds: dict[Value | Tensor | Expr, float]) -> float:
    args = [bounds[arg] for arg in part.args]
    match part.op:
        case "const":
            if not math.isfinite(part.value):
                return 0
            return abs(part.value) if part.value.is_integer() else math.inf
        case "load":
            return bounds.get(part.value, math.inf)
        case "add" | "sub":
            return sum(args)
        case "mul":
            return math.prod(args)
        case "select" | "max" | "min" | "abs" | "fabs" | "operand":
            return max(args, default=0)
        case "cast" if part.args[0].dtype in (*dtypes.FLOATS, "bool"):
            return max(1, args[0])
        case "reduce" if (reduction := Reduction.of(part)).kind in ("add", "max", "min"):
            repeats = reduction.length if reduction.kind == "add" else 1
            return bounds[reduction.sources[0]] * repeats
    return math.inf
