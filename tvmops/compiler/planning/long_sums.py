"""Cuts long reductions in two: partial results over chunks, then a reduction of those.

    y = sum(x[k], k < 2**20)    becomes    p[c] = sum(x[c * 2**14 + k], k < 2**14); y = sum(p[c])

A float32 sum stops growing at 2**24 terms and drifts well before that. The chunks also give threads
something to share when there are few outputs. An open length is cut if it is typically long. If it
is not, the templates add it up in chunks themselves.
"""

from collections.abc import Iterator

from tvmops.compiler.planning.row_groups import multiplies_matrices
from tvmops.core.dims.size import fixed_factor, typical
from tvmops.ir import index as ix
from tvmops.ir.kernel import Stage, buffer, canonical, reduces_along_rows
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import reduce, select

_LONGEST_ROW, _LONGEST_COLUMN, _LONGEST_PRODUCT = 1 << 16, 1 << 12, 1 << 18


def split_long_reductions(stage: Stage) -> Iterator[Stage]:
    reduction = stage.reduction
    if reduction is None or reduction.kind == "custom" or stage.reduced is None or stage.shortcut:
        yield stage
        return
    if multiplies_matrices(stage):
        limit = _LONGEST_PRODUCT  # its template adds up blocks of its own
    else:
        limit = _LONGEST_ROW if reduces_along_rows(stage) else _LONGEST_COLUMN
    if typical(reduction.length) <= limit:
        yield stage
        return

    first, *rest = reduction.axes
    wanted = max(1, limit // 4 // max(1, ix.typical_extent(rest)))
    factor = fixed_factor(first.extent)
    even = next((n for n in range(wanted, wanted // 4, -1) if factor % n == 0), None)
    step = even or wanted
    chunk, within = ix.axis("chunk", -(-first.extent // step)), ix.axis("within", step)
    position = chunk * step + within
    term = substitute(reduction.sources[0], {first: ix.inside(position, first.extent)})
    term = select(position < first.extent, term, reduction.identities[0])
    out = stage.out
    partials = buffer(
        f"{out.name}_{typical(chunk.extent)}_{len(rest)}",
        out.size * chunk.extent,
        term.dtype,
        out.invariant,
    )
    body = reduce(reduction.kind, term, [within, *rest])
    yield from split_long_reductions(canonical(partials, [chunk, *stage.axes], body))
    total = reduce(reduction.kind, partials[chunk * out.size + stage.position], [chunk])
    yield from split_long_reductions(
        canonical(out, stage.axes, substitute(stage.body, {stage.reduced: total}))
    )
