"""Reductions that a template runs without visiting every pair of an output and a term.

Passes must keep their form, or they would take quadratic time. Each has a `saving`: the factor by
which it takes fewer steps than there are such pairs.
"""

from tvmops.ir.expr import Expr
from tvmops.ir.ragged import Ragged, as_ragged
from tvmops.ir.rankings import Ranking, as_ranking
from tvmops.ir.scalar import SORT, Reduction, select
from tvmops.ir.scans import Scan, as_scan
from tvmops.ir.scatters import Scatter, as_scatter

Shortcut = Scatter | Scan | Ranking | Ragged


def shortcut_for(reduced: Expr | None) -> Shortcut | None:
    if reduced is None or reduced.value == SORT:
        return None if reduced is None else as_ranking(reduced)
    if reduced.value[0] == "custom":
        return as_ragged(reduced)
    return as_scatter(reduced) or as_scan(reduced) or as_ragged(reduced)


def masked_extremum(reduced: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Of a maximum or a minimum that would be a scatter or ragged if it left out its other terms:
    the test that picks its terms, their value, and the number that stands for any other."""
    if reduced.value[0] not in ("max", "min"):
        return None
    reduction = Reduction.of(reduced)
    term = reduction.sources[0]
    if term.op != "select" or term.args[2].op != "const":
        return None
    test, value, filler = term.args
    bare = reduction._replace(sources=(select(test, value, reduction.identities[0]),)).build()
    return (test, value, filler) if isinstance(shortcut_for(bare), Scatter | Ragged) else None


def needs_whole_axes(reduced: Expr | None) -> bool:
    """Whether it runs in order along an axis, which must then not be split, sliced or flipped."""
    return isinstance(shortcut_for(reduced), Scan | Ranking | Ragged)


def terms_visited(reduced: Expr, outputs: int) -> int:
    """How many terms are computed for that many results of the reduction."""
    shortcut = shortcut_for(reduced)
    return outputs * Reduction.of(reduced).length // (shortcut.saving if shortcut else 1)
