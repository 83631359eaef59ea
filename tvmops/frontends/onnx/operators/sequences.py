"""Converters for sequences and optionals, which are taken apart while the model is imported."""

import itertools
from typing import Any

from tvmops import ops
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import below
from tvmops.core.errors import BadIndex, BadType, BadValue
from tvmops.frontends.onnx.converters import ANYTHING, Items, Nothing, Site, converts, describe
from tvmops.frontends.onnx.operators.operands import table
from tvmops.ops.arguments import one_axis


@converts("Identity", takes=ANYTHING)
def _identity(site: Site) -> Any:
    return site[0]


@converts("Optional", takes=ANYTHING)
def _optional(site: Site, *, type: Any = None) -> Any:
    """`type` only declares what an empty one would hold."""
    return Nothing() if site[0] is None else site[0]


@converts("OptionalHasElement", takes=ANYTHING)
def _has_element(site: Site) -> Any:
    return table(not isinstance(site[0], Nothing | None), "bool")


@converts("OptionalGetElement", takes=ANYTHING)
def _get_element(site: Site) -> Any:
    if isinstance(site[0], Nothing):
        raise BadValue("the optional is empty")
    return site[0]


def _items(site: Site) -> tuple[Any, ...]:
    if not isinstance(site[0], Items):
        raise BadType(f"it takes a sequence, not {describe(site[0])}")
    return site[0].items


def _position(site: Site, n: int, last: int) -> int:
    """Input `n` as a position from 0 to `last`, which is also its default."""
    (given,), length = site.integers(n, "position") or (last,), len(_items(site))
    if not -length <= given <= last or last < 0:
        raise BadIndex(f"position {given} is out of range for a sequence of {length}")
    return given + length if given < 0 else given


@converts("SequenceEmpty")
def _empty(site: Site, *, dtype: int = 1) -> Any:
    return Items(())


@converts("SequenceConstruct")
def _construct(site: Site) -> Any:
    return Items(tuple(site.inputs))


@converts("SequenceLength", takes=(Items,))
def _length(site: Site) -> Any:
    return table(len(_items(site)), "int64")


@converts("SequenceAt", takes=(Items,))
def _at(site: Site) -> Any:
    items = _items(site)
    if site.constant(1) is None and len({item.spec for item in items}) == 1:
        return ops.take(ops.stack(*items), site[1].reshape(()), axis=0)
    return items[_position(site, 1, len(items) - 1)]


@converts("SequenceInsert", takes=(Items,))
def _insert(site: Site) -> Any:
    items = _items(site)
    if items and describe(items[0]) != describe(site[1]):
        raise BadType(f"it cannot put {describe(site[1])} beside {describe(items[0])}")
    n = _position(site, 2, len(items))
    return Items((*items[:n], site[1], *items[n:]))


@converts("SequenceErase", takes=(Items,))
def _erase(site: Site) -> Any:
    items = _items(site)
    n = _position(site, 1, len(items) - 1)
    return Items(items[:n] + items[n + 1 :])


@converts("ConcatFromSequence", takes=(Items,))
def _concat(site: Site, *, axis: int, new_axis: int = 0) -> Any:
    return (ops.stack if new_axis else ops.concat)(*_items(site), axis=axis)


@converts("SplitToSequence")
def _split(site: Site, *, axis: int = 0, keepdims: int = 1) -> Any:
    x, given = site[0], site.sizes(1, "split")
    length = x.shape[one_axis(axis, x.ndim)]
    if given is not None and site[1].ndim:
        ends = [0, *itertools.accumulate(given)]
        if any(below(size, 0) for size in given) or not assume(ends[-1], "==", length):
            raise BadValue(f"sizes {given} do not split an axis of {length}")
    elif (size := given[0] if given else 1) > 0:
        ends = [*range(0, length, size), length]
    else:
        raise BadValue(f"the size of its pieces must be at least 1, not {size}")
    pieces = [
        ops.slice(x, starts=(a,), stops=(b,), axes=(axis,)) for a, b in itertools.pairwise(ends)
    ]
    return Items(tuple(p if keepdims or given else ops.squeeze(p, axis=axis) for p in pieces))


@converts("SequenceMap", takes=(Items,))
def _map(site: Site, *, body: Any) -> Any:
    length = len(_items(site))
    columns = [x.items if isinstance(x, Items) else (x,) * length for x in site.inputs]
    counted = site.knowledge.streams.looping(lambda _, *items: body(*items))
    rows = [counted(table(n, "int64"), *row) for n, row in enumerate(zip(*columns, strict=True))]
    return tuple(Items(tuple(row[n] for row in rows)) for n in range(site.outputs))
