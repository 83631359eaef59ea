"""Converters for If, Loop and Scan. Each becomes a scope, or is unrolled if its shapes vary."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tvmops import ops
from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dims.size import is_open, maximum, typical
from tvmops.core.errors import BadValue, Error, Unsupported
from tvmops.frontends.onnx.converters import ANYTHING, Site, converts
from tvmops.frontends.onnx.folding import NeedsInputs, VariesInLoop
from tvmops.frontends.onnx.operators.operands import filled, table
from tvmops.graph.control_flow import cond, scan, while_loop
from tvmops.graph.graph import Value
from tvmops.ops.arguments import one_axis

Subgraph = Callable[..., list[Any]]
_MOST_UNROLLED = 1024
_MOST_TAPED = 1 << 20
"""Exporters write "no limit" as a huge trip count, for which no gradient could keep a tape."""


@converts("If")
def _if(site: Site, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    """Branches that differ in their shapes, or give more than tensors, are chosen in advance."""

    def traced(branch: Subgraph) -> Subgraph:
        return lambda: _tensors(branch())

    failure: Error | None = None
    if site.constant(0) is None:
        try:
            with site.knowledge.not_asking():
                return cond(site[0], traced(then_branch), traced(else_branch))
        except Error as error:
            failure = error
    try:
        (holds,) = site.knowledge.elements(site[0], "its choice of a branch")
        if holds is None:
            (holds,) = site.integers(0, "choice of a branch") or ()
    except NeedsInputs as error:
        raise type(error)(f"{error} (the branches cannot share a graph: {failure})") from None
    holds = site.knowledge.as_typical(holds, "an If takes its branch")
    return then_branch() if holds else else_branch()


@converts("Loop", takes=ANYTHING)
def _loop(site: Site, *, body: Subgraph) -> Any:
    """The body's condition counts even without a first one, which is how ONNX Script breaks."""
    if site[0] is None and site[1] is None:
        raise BadValue("it has neither a trip count nor a condition, so give it one")
    counted = site.knowledge.streams.looping(body)
    with site.knowledge.trying_a_loop():
        return _rolled(site, counted)
    return _unrolled(site, counted)


def _rolled(site: Site, body: Subgraph) -> tuple[Any, ...]:
    carried, true = _tensors(site.inputs[2:]), table(True, "bool")
    limit, fixed = None if site[0] is None else site[0].reshape(()), site.constant(0)
    start = (table(0, "int64"), true if site[1] is None else site[1].reshape(()), *carried)

    def step(state: Sequence[Value], _: None = None) -> tuple[tuple[Value, ...], list[Value]]:
        # A step runs only while the condition holds, so the body may take it for true.
        going, *results = _tensors(body(state[0], true, *state[2:]))
        new = _same_specs(results[: len(carried)], carried)
        return (state[0] + 1, going.reshape(()), *new), results[len(carried) :]

    def test(n: Value, going: Value, *_: Value) -> Any:
        return going if limit is None else going & (n < limit)

    def holds(flag: Value) -> bool:
        return bool(site.knowledge.constant(flag))

    count = None if limit is None else site.knowledge.size_in(limit)
    if count is not None and holds(start[1]) and holds(step([Value(v.spec) for v in start])[0][1]):
        steps = maximum(0, count)
    else:
        bounded = fixed is not None and 0 <= fixed.item() <= _MOST_TAPED
        most = maximum(0, count) if count is not None and (bounded or is_open(count)) else None
        final = while_loop(test, lambda *state: step(state)[0], start, most)
        if not any(map(site.wants, range(len(carried), site.outputs))):
            return tuple(final[2:])
        (steps,) = site.knowledge.elements(final[0], "its count of steps")
        steps = site.size(final[0]) if steps is None else steps
    final, stacks = scan(step, start, length=steps)
    return (*final[2:], *stacks)


def _unrolled(site: Site, body: Subgraph) -> tuple[Any, ...]:
    carried, true, rows = list(site.inputs[2:]), table(True, "bool"), []
    going = true if site[1] is None else site[1]
    count, limit = len(carried), site.integers(0, "trip count")
    for n in range(limit[0]) if limit else itertools.count():
        if not site.knowledge.known(going, "its condition").item():
            break
        _require_short(n + 1)
        going, *results = body(table(n, "int64"), true, *carried)
        carried = results[:count]
        rows.append(results[count:])
    if not rows and any(map(site.wants, range(count, site.outputs))):
        # Only a step shows the shapes of the rows that there are none of.
        _, *results = body(table(0, "int64"), true, *carried)
        return (*carried, *(filled((0, *row.shape), row.dtype) for row in results[count:]))
    return (*carried, *(ops.stack(*column) for column in zip(*rows)))


@converts("Scan")
def _scan(
    site: Site,
    *,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Any = None,
    scan_input_axes: Any = None,
    scan_input_directions: Any = None,
    scan_output_axes: Any = None,
    scan_output_directions: Any = None,
) -> Any:
    inputs = site.inputs[site.opset < 9 :]
    if not 1 <= num_scan_inputs <= len(inputs):
        raise BadValue(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs

    def each(given: Any, total: int) -> Any:
        return given or (0,) * total

    def scanned(*inputs: Any) -> tuple[Any, ...]:
        ways = each(directions or scan_input_directions, num_scan_inputs)
        given = zip(inputs[count:], each(scan_input_axes, num_scan_inputs), ways, strict=True)
        xs = [_directed(_moved(x, axis, 0), way) for x, axis, way in given]
        final, ys = _over_rows(site, body, list(inputs[:count]), xs)
        axes, ways = each(scan_output_axes, len(ys)), each(scan_output_directions, len(ys))
        results = zip(ys, axes, ways, strict=True)
        return (*final, *(_moved(_directed(y, way), 0, axis) for y, axis, way in results))

    if site.opset >= 9:
        return scanned(*inputs)
    # In opset 8, everything has a batch axis first.
    if not all(assume(n, "==", inputs[-1].shape[1]) for n in site.sizes(0, "sequence_lens") or ()):
        raise Unsupported("sequence_lens shorter than the sequences are not supported")
    return _over_rows(site, lambda *batch: list(scanned(*batch)), [], list(inputs))[1]


def _over_rows(site: Site, body: Subgraph, start: list[Value], xs: list[Value]) -> tuple[Any, Any]:
    counted = site.knowledge.streams.looping(lambda _, *inputs: body(*inputs))

    def step(state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = _tensors(counted(*state, *rows))
        return [state[0] + 1, *_same_specs(results[: len(start)], start)], results[len(start) :]

    with site.knowledge.trying_a_loop():
        final, ys = scan(step, [table(0, "int64"), *start], xs)
        return final[1:], ys
    return _unrolled_rows(counted, start, xs)


def _unrolled_rows(body: Subgraph, state: list[Any], xs: list[Value]) -> tuple[Any, Any]:
    count, rows = len(state), []
    _require_short(xs[0].shape[0])
    for n in range(xs[0].shape[0]):
        results = body(table(n, "int64"), *state, *(x[n] for x in xs))
        state = results[:count]
        rows.append(results[count:])
    return state, [ops.stack(*column) for column in zip(*rows)]


def _moved(x: Any, source: int, destination: int) -> Any:
    axes = [n for n in range(x.ndim) if n != one_axis(source, x.ndim)]
    axes.insert(one_axis(destination, x.ndim), one_axis(source, x.ndim))
    return ops.transpose(x, axes=tuple(axes))


def _directed(x: Any, backwards: int) -> Any:
    return ops.flip(x, axis=0) if backwards else x


def _tensors(things: Sequence[Any]) -> list[Value]:
    if not all(isinstance(thing, Value) for thing in things):
        raise VariesInLoop("a scope takes and gives only plain tensors")
    return list(things)


def _same_specs(new: list[Value], old: list[Value]) -> list[Value]:
    if len(new) != len(old):
        raise BadValue(f"its body gives {len(new)} of its {len(old)} carried values")
    for a, b in zip(new, old):
        alike = a.dtype == b.dtype and [*map(typical, a.shape)] == [*map(typical, b.shape)]
        if not (alike and same_shape(a.shape, b.shape)):
            raise VariesInLoop("a carried value changes its shape")
    return [a if a.spec == b.spec else a.reshape(b.shape) for a, b in zip(new, old)]


def _require_short(steps: int) -> None:
    if steps > _MOST_UNROLLED:
        raise Unsupported(f"its shapes vary by step, so it may take {_MOST_UNROLLED} at most")
