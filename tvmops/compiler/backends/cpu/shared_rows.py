"""Joins passes over the same rows even where other kernels need what they make on the way.

    m = mean(x, 1); y = x - m; return y, m    becomes    y, m = kernel(x)

Training is full of these: the backward pass reads a layer norm's statistics, and the gradient of
its weight adds up the rows that the gradient of its input walks through.
"""

from collections.abc import Collection, Sequence

from tvmops.compiler.planning.row_groups import (
    Group,
    fits_rows,
    is_row_pass,
    multiplies_matrices,
    reads_own_row,
    reads_row,
)
from tvmops.core.dims.size import is_open, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Stage, buffer, canonical
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import reduce

_MOST_STAGES = 24
_SHORTEST_ROW = 16
"""A lone stage runs through all its rows as one. Cutting it into shorter ones wastes lanes."""
_CHUNKS = range(4, 65)


def join_shared_rows(groups: Sequence[Group], _kept: Collection[Tensor]) -> list[Group]:
    """A group moves up into the last one that it waits for, so the order stays valid."""
    places: dict[Group, int] = {}
    makers: dict[Tensor, Group] = {}
    readers: dict[Tensor, Group] = {}

    def record(stages: Sequence[Stage], home: Group) -> None:
        places.setdefault(home, len(places))
        makers.update(dict.fromkeys((stage.out for stage in stages), home))
        if home.rows:
            readers.update({load.value: home for stage in stages for load in stage.loads})

    for group in groups:
        sources = dict.fromkeys(load.value for stage in group.stages for load in stage.loads)
        last = max(
            (makers[s] for s in sources if s in makers), key=places.__getitem__, default=None
        )
        if last is not None and (rows := _common_rows(last, group)):
            last.stages, last.rows = [*last.stages, *group.stages], rows
            record(last.stages, last)
            continue
        hosts = [host for host in [last, *map(readers.get, sources)] if host is not None]
        for host in hosts if len(group.stages) == 1 else ():
            ready = last is None or places[host] >= places[last]
            if ready and (pieces := _column_sums(group.stages[0], host)):
                _insert(pieces[0], host)
                record(pieces[:1], host)
                group.stages = pieces[1:]
                break
        if group.stages:
            record(group.stages, group)
    return list(places)


def _common_rows(first: Group, second: Group) -> int:
    passes = [stage for stage in [*first.stages, *second.stages] if stage.out not in first.whole]
    rows = first.rows or second.rows or next((s.out.size for s in passes if s.reduction), 0)
    if rows in (0, 1) or second.rows not in (0, rows) or len(passes) > _MOST_STAGES:
        return 0
    if any(s.out.invariant or not is_row_pass(s) or not fits_rows(s, rows) for s in passes):
        return 0
    lone = [group.stages[0] for group in (first, second) if not group.rows]
    if any(1 < typical(stage.out.size // rows) < _SHORTEST_ROW for stage in lone):
        return 0
    if not any(s.reduction and typical(s.reduction.length) >= _SHORTEST_ROW for s in passes):
        return 0
    if any(load.value in first.whole for stage in second.stages for load in stage.loads):
        return 0
    made = [stage.out for stage in first.stages if stage.out not in first.whole]
    return rows if all(reads_own_row(second.stages, source, rows) for source in made) else 0


def _column_sums(stage: Stage, host: Group) -> list[Stage]:
    """If it adds up the host's rows: sums over chunks of them, and what then remains to do."""
    reduction, rows = stage.reduction, host.rows
    if not rows or reduction is None or reduction.kind != "add" or len(reduction.axes) != 1:
        return []
    if is_open(rows) or stage.out.dims or stage.body.dims:
        return []
    if stage.out.invariant or stage.shortcut or multiplies_matrices(stage) or stage.reduced is None:
        return []
    if len(host.stages) >= _MOST_STAGES or stage.shape[-1] < _SHORTEST_ROW:
        return []
    if any(ix.stride_along(load.args[0], stage.axes[-1]) not in (0, 1) for load in stage.loads):
        return []
    if len(stage.shape) == 1 and reduction.length == rows:
        pieces = _in_chunks(stage, rows)
    else:
        chunked = len(stage.shape) == 2 and stage.shape[0] * reduction.length == rows
        pieces = [stage] if chunked and stage.body is stage.reduced else []
    if not pieces or (sums := pieces[0]).reduction is None:
        return []
    (within,) = sums.reduction.axes
    row = sums.axes[0] * within.extent + within
    for other in host.stages:
        if other.out in host.whole:
            if other.shape[0] != sums.shape[0] or any(e.value is other.out for e in sums.loads):
                return []
        elif not reads_row(sums, row, other.out, rows):
            return []
    return pieces


def _in_chunks(stage: Stage, rows: int) -> list[Stage]:
    """Long chunks leave less to add up, and many give the threads something to share."""
    assert stage.reduction is not None and stage.reduced is not None
    size = max((n for n in _CHUNKS if rows % n == 0 and n <= max(8, rows // 8) < rows), default=0)
    if not size:
        return []
    shape, (within,) = (rows // size, stage.out.size), ix.reduce_axes([size])
    chunk, column = ix.output_axes(shape)
    where = {stage.reduction.axes[0]: chunk * size + within, stage.axes[0]: column}
    term = substitute(stage.reduction.sources[0], where)
    sums = buffer(f"{stage.out.name}_chunks", shape[0] * shape[1], term.dtype)
    each = ix.axis("chunk", shape[0])
    total = reduce("add", sums[each * shape[1] + stage.axes[0]], [each])
    rest = canonical(stage.out, stage.axes, substitute(stage.body, {stage.reduced: total}))
    return [Stage(sums, shape, reduce("add", term, [within])), rest]


def _insert(sums: Stage, host: Group) -> None:
    """As early as it can run, where it is likely to share a loop with what it reads."""
    sources = {load.value for load in sums.loads}
    after = max((n for n, stage in enumerate(host.stages) if stage.out in sources), default=0)
    host.stages.insert(after + 1, sums)
    host.whole.add(sums.out)
