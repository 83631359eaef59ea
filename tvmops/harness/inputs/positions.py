"""Finds the range of each integer input that subscripts something, from how it is used.

In `w[e[g], k, n]` with eight experts, `e` goes from 0 to 7. In `w[e[g] + 1]` it goes from -1 to 6.
The ends are found by trying values against the range checks that a program makes when it runs.
"""

import bisect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from tvmops.core import dtypes
from tvmops.core.spec import Shape, Spec
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.op import Op
from tvmops.graph.resizing import at_typical_sizes, decided_dims, input_dims
from tvmops.graph.samples import Positions, Sample, Uniform, random_inputs
from tvmops.graph.scopes import has_scopes
from tvmops.graph.tracing import trace
from tvmops.harness.oracle import structure
from tvmops.harness.oracle.comparison import widened
from tvmops.harness.oracle.reference import all_values
from tvmops.ir.bounds import NO_FAULT
from tvmops.ir.evaluate import evaluate
from tvmops.ir.expr import Expr, Tensor, producers, topological
from tvmops.runtime.arrays import Array

_STARTS = (0, 1, 2, 3, 4, 8, 16, 64)
"""Where a valid value is looked for. Positions may count from 1, or be the centres of windows."""
_FAR = 1 << 30
"""An input that is still in range here is clamped, wrapped or guarded."""


def with_positions(op: Op, sample: Sample, dtype: str) -> Sample:
    """The sample with the range of each index filled in, where it was left open."""
    specs = [input_spec(given, dtype) for given in sample.inputs]
    places = [n for n, spec in enumerate(specs) if spec is not None]
    open_ = [
        n
        for n, (given, spec) in enumerate(zip(sample.inputs, specs))
        if spec is not None and spec.dtype in dtypes.INTEGERS
        if isinstance(given, Positions) or not isinstance(given, Uniform | np.ndarray)
    ]
    if not open_:
        return sample
    graph = trace(op, *specs, **sample.attrs)
    names = dict(zip(places, graph.inputs))
    drawn = sample.arrays(dtype, np.random.default_rng(0))
    arrays = {names[n]: array for n, array in enumerate(drawn) if array is not None}
    declared = [names[n] for n in open_ if op.signature.tensor_name(n) in op.indices]

    def accepts(inputs: Sequence[Array]) -> bool:
        each = (widened(array).copy() for array in inputs)
        arguments = [None if array is None else next(each) for array in drawn]
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                if op.reference:
                    op.reference(*arguments, **sample.attrs)
        except Exception as error:  # any other is the forward check's to report
            return not isinstance(error, IndexError)
        return True

    if any(node.definition.function for node in graph.nodes):
        # Nothing checks what it subscripts.
        found = {names[n]: range(2) for n in open_ if not isinstance(sample.inputs[n], Positions)}
    else:
        found = ranges(graph, arrays, [names[n] for n in open_], declared, accepts)
    inputs = list(sample.inputs)
    for n in open_:
        if span := found.get(names[n]):
            spec = graph.inputs[names[n]]
            inputs[n] = Positions(spec.shape, span.start, span.stop, spec.dtype)
    return Sample(*inputs, **sample.attrs)


def inputs_with_positions(graph: Graph, seed: int) -> dict[str, Array]:
    """Random inputs. An integer that subscripts nothing is 0 or 1, which suits a mask."""
    graph = at_typical_sizes(graph) if input_dims(graph) else graph
    arrays, rng = random_inputs(graph.inputs, seed), np.random.default_rng([seed, 2])
    integers = [name for name, spec in graph.inputs.items() if spec.dtype in dtypes.INTEGERS]
    plain = not has_scopes(graph) and not decided_dims(graph)
    found = ranges(graph, arrays, integers) if integers and plain else {}
    wide = dict(arrays)
    for name, span in found.items():
        spec = graph.inputs[name]
        wide[name] = Positions(spec.shape, span.start, span.stop).draw(spec.dtype, rng)
    # Values that are valid alone may not be together, where their differences are the subscripts.
    return wide if found and reads_in_range(graph, list(wide.values())) else arrays


def ranges(
    graph: Graph,
    arrays: Mapping[str, Array],
    names: Collection[str],
    declared: Collection[str] = (),
    accepts: Callable[[Sequence[Array]], bool] = lambda inputs: True,
) -> dict[str, range]:
    """Of those `names` that have one, while the other inputs hold `arrays`.

    One that no value takes out of range covers the axis that it subscripts. If it is `declared` to
    hold positions, an axis that it is compared with will do, and a limit to what the reference
    `accepts` comes before both.
    """
    in_range, specs = _range_test(graph), graph.inputs

    def valid(values: Mapping[str, int], test: Callable[[list[Array]], bool] = in_range) -> bool:
        filled = {
            name: np.full(specs[name].shape, n, specs[name].dtype) for name, n in values.items()
        }
        return test([filled.get(name, arrays[name]) for name in specs])

    start = next((n for n in _STARTS if valid(dict.fromkeys(names, n))), None)
    if start is None:
        return {}
    found, starts = {}, dict.fromkeys(names, start)

    def one(name: str, test: Callable[[list[Array]], bool], value: int) -> bool:
        return valid(starts | {name: value}, test)

    for name in names:
        least, greatest = (
            int(max(-_FAR, min(n, _FAR))) for n in dtypes.extremes(specs[name].dtype)
        )
        low, high = (
            _last_valid(partial(one, name, in_range), start, limit) for limit in (least, greatest)
        )
        if high == greatest:
            extent = _largest_extent(graph, graph.arguments[name], name in declared)
            longest = min(high, max(max(spec.shape, default=0) for spec in specs.values()))
            if name in declared and start < longest and not one(name, accepts, longest):
                extent = _last_valid(partial(one, name, accepts), start, longest) + 1
            high = min(high, extent - 1)
        if high >= start:
            found[name] = range(0 if low == least else low, high + 1)
    if 0 < len(found) < len(names):
        # The others may be masks, whose zeros hid some reads.
        found = ranges(graph, arrays, list(found), declared, accepts) or found
    return _jointly(found, starts, valid)


def reads_in_range(graph: Graph, arrays: Collection[Array]) -> bool:
    """Whether the program would run on these inputs without an IndexError."""
    return _range_test(graph, thorough=True)(arrays)


def _last_valid(valid: Callable[[int], bool], start: int, limit: int) -> int:
    """The far end of the run of valid values from `start` towards `limit`."""
    values, reach = range(start, limit, 1 if limit > start else -1), 1
    if valid(limit):
        return limit
    while reach < len(values) and valid(values[reach]):
        reach *= 2
    end = min(reach, len(values))
    return values[bisect.bisect(values, False, reach // 2, end, key=lambda n: not valid(n)) - 1]


def _jointly(
    found: dict[str, range], starts: dict[str, int], valid: Callable[[Mapping[str, int]], bool]
) -> dict[str, range]:
    """Inputs that add up to one subscript, as in `x[first[i] + offset[j]]`, share its range."""
    while len(found) > 1 and any(len(span) > 1 for span in found.values()):
        lows, highs = ({name: span[end] for name, span in found.items()} for end in (0, -1))
        opposed = (
            ends | {name: other[name]}
            for ends, other in ((lows, highs), (highs, lows))
            for name in found
        )
        if all(valid(starts | corner) for corner in (lows, highs, *opposed)):
            break
        found = {
            name: range(n - (n - span[0]) // 2, n + (span[-1] - n) // 2 + 1)
            for name, span in found.items()
            for n in [starts[name]]
        }
    return found


def _range_test(graph: Graph, thorough: bool = False) -> Callable[[Collection[Array]], bool]:
    """Evaluates the range checks, and no more of the graph than they read.

    Unless `thorough`, it leaves out those behind a reduction of floats, such as a router's choice.
    """
    checked: list[tuple[list[Tensor], dict[Tensor, Value]]] = []
    for node in graph.nodes:
        if not (faults := [check.fault for check in node.definition.checks]):
            continue
        read = set(producers(faults))
        pairs = zip(node.definition.inputs, node.inputs)
        leaves = {t: v for t, v in pairs if t is not None and v is not None and t in read}
        behind = Graph(graph.arguments, dict(zip(map(str, range(len(leaves))), leaves.values())))
        if thorough or not structure.reduction_length(structure.expressions(behind.nodes)):
            checked.append((faults, leaves))
    needed = [value for _, leaves in checked for value in leaves.values()]
    part = Graph(graph.arguments, {str(n): value for n, value in enumerate(needed)})

    def in_range(arrays: Collection[Array]) -> bool:
        values = all_values(part, list(arrays)) if checked else {}
        return all(
            fault == NO_FAULT
            for faults, leaves in checked
            for fault in evaluate(faults, {leaf: values[value] for leaf, value in leaves.items()})
        )

    return in_range


def _largest_extent(graph: Graph, argument: Value, declared: bool) -> int:
    users = [node for node in graph.nodes if any(v is argument for v in node.operands)]
    found = [_extents(node, argument, declared) for node in users]
    return max((extent for extents in found for extent in extents), default=0)


def _extents(node: Node, argument: Value, declared: bool) -> list[int]:
    leaves = [leaf for leaf, value in zip(node.definition.inputs, node.inputs) if value is argument]
    derived = structure.derived_from(
        node,
        lambda part: part.op == "load" and part.value in leaves,
        # What is hashed, as a seed is, does not remain a position.
        lambda part: part.dtype not in (*dtypes.FLOATS, "bool") and part.op != "xor",
    )
    subscripted, compared = [], []
    for part in structure.expressions((node,)):
        if part.op == "load":
            subscripted += [n for index, n in zip(part.args, part.value.shape) if index in derived]
        elif declared and part.op in ("eq", "lt", "le") and not derived.isdisjoint(part.args):
            # A length, unlike a position, may equal the extent.
            compared += [axis.extent + (part.op != "eq") for axis in _bare_axes(part)]
    return subscripted or compared


def _bare_axes(comparison: Expr) -> list[Expr]:
    """Those that stand in it as numbers, and not only as subscripts."""
    parts = topological([comparison], lambda part: () if part.op == "load" else part.args)
    return [part for part in parts if part.op == "axis"]


def input_spec(given: Shape | Spec | Uniform | Array | None, dtype: str) -> Spec | None:
    if isinstance(given, Uniform | np.ndarray):
        return Spec(given.shape, dtype if given.dtype is None else given.dtype)
    return given if given is None or isinstance(given, Spec) else Spec(given, dtype)
