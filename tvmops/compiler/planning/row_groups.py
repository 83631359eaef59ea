"""A group of stages that falls into independent rows, and which stages may stand in one.

    m[i] = max(x[i, k]); y[i, j] = x[i, j] - m[i]

has a row for each `i`, because row `i` of `y` reads only row `i` of `m`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tvmops.core.dims.size import divides, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage, canonical, reduces_along_rows, remap
from tvmops.ir.products import factors, is_invariant, matrix_factors
from tvmops.ir.rewrite import find

_WIDEST_ROW_BYTES = 256 << 10
_SHORT_SUM = 32
"""Shorter rows of constant weights are mostly summing lanes, so they are packed as a product's."""


@dataclass(eq=False)
class Group:
    """The stages of one kernel. `rows` is 0 for a lone one. Those that are `whole` are not cut."""

    stages: list[Stage]
    rows: int = 0
    whole: set[Tensor] = field(default_factory=set)

    def by_rows(self) -> list[Stage]:
        """Its stages, with the rows as their first axis."""
        return [
            _by_rows(stage, self.rows) if self.rows and stage.out not in self.whole else stage
            for stage in self.stages
        ]


def multiplies_matrices(stage: Stage) -> bool:
    return matrix_factors(stage.reduction) is not None


def is_row_pass(stage: Stage) -> bool:
    if stage.reduction is None:
        last = stage.axes[-1]
        return all(ix.stride_along(load.args[0], last) in (-1, 0, 1) for load in stage.loads)
    if not reduces_along_rows(stage) or multiplies_matrices(stage) or stage.shortcut:
        return False
    weights = [side for side in factors(stage.reduction) or () if is_invariant(side)]
    if (
        weights
        and stage.axes[-1] in weights[0].axes
        and typical(stage.reduction.length) < _SHORT_SUM
    ):
        return False
    # One row times a constant matrix runs along that row, but down the columns of far more data.
    loads = find(stage.reduction.sources[0], "load")
    most = max(map(_elements_read, loads))
    along, across = stage.reduction.axes[-1], stage.axes[-1]
    strides = [[ix.stride_along(e.args[0], a) for e in loads] for a in (along, across)]
    # And all pairs of two matrices' rows and columns, as in a product, have vectors across.
    if len(stage.axes) > 1 and set(strides[1]) == {0, 1} and set(strides[0]) - {-1, 0, 1}:
        return False
    return any(
        ix.stride_along(load.args[0], along) in (-1, 1) and _elements_read(load) * 2 > most
        for load in loads
    )


def _elements_read(load: Expr) -> int:
    source: Tensor = load.value
    return min(typical(source.size), ix.typical_extent(load.axes))


def fits_rows(stage: Stage, rows: int) -> bool:
    """Whether it divides into that many rows, each short enough to stay in cache."""
    length = stage.reduction.length if stage.reduction else 1
    whole = divides(rows, stage.out.size)
    return whole and typical(stage.out.nbytes // rows * length) <= _WIDEST_ROW_BYTES


def reads_own_row(users: Iterable[Stage], source: Tensor, rows: int) -> bool:
    return all(reads_row(u, u.position // (u.out.size // rows), source, rows) for u in users)


def reads_row(user: Stage, row: Expr, source: Tensor, rows: int) -> bool:
    """Whether all that it reads of `source` lies in `row`."""
    width = source.size // rows
    return all(load.args[0] // width is row for load in user.loads if load.value is source)


def _by_rows(stage: Stage, rows: int) -> Stage:
    row, column = ix.axis("row", rows), ix.axis("column", stage.out.size // rows)
    where = dict(zip(stage.axes, ix.unflatten(row * column.extent + column, stage.shape)))
    body = remap(stage.body, where, stage.reduction.axes if stage.reduction else ())
    return canonical(stage.out, [row, column], body, fixed=1)
