"""Turns a stage so that its vectors are whole, and each load of them is one run in memory.

    y[i, j] = f(a[i], b[j, 0], b[j, 1])    first copies the columns of b, which it reads many times
    y[i, d] = sum(w[k, i] * x[k, d])       takes its vectors along i, if d has only a few values
    y[i] = sum(f(x[i - k]) if inside)      first copies x with its padding, and the mask

The first two are common with the coordinates of points, and the corners of boxes.
"""

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, is_open, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, postorder
from tvmops.ir.kernel import Stage, buffer, canonical, dominant_load
from tvmops.ir.products import is_invariant
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import cast
from tvmops.schedules.cpu.nest import sweep
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.template import Machine, Phase

_FEWEST_READS, _SHORTEST = 16, 32
"""A copy pays where each element is read so many times, along an axis of at least that length."""
_FEWEST_GATHERS = 2
"""Where so many share an offset that takes working out, as in a warp, that is stored."""
_FEWEST_WINDOW_READS = 64
"""A shorter window is as quick with masked loads."""
_FEW = 4


def in_runs(stage: Stage, along: Expr, machine: Machine) -> tuple[list[Phase], Stage]:
    """The copies, and the stage that reads them."""
    visits, phases, copies = typical(stage.terms or stage.out.size), list[Phase](), {}

    def copied(value: Expr, last: Expr = along) -> Expr:
        axes = sorted(value.axes, key=lambda axis: (axis is last, ix.by_name(axis)))
        name = f"{stage.out.name}_run{len(phases)}"
        held = buffer(name, ix.extent_of(axes), value.dtype, is_invariant(value))
        copy = canonical(held, axes, value)
        b = Builder(machine, machine.tasks(copy.work))
        sweep(b, copy, 1)
        phases.append(b.finish(held))
        return held[ix.flatten(axes, [axis.extent for axis in axes])]

    for load in stage.loads if typical(along.extent) >= _SHORTEST else ():
        (offset,), stride = load.args, ix.stride_along(load.args[0], along)
        if stride not in (-1, 0, 1) and ix.typical_extent(load.axes) * _FEWEST_READS <= visits:
            copies[load] = copied(load)
        elif stride is None and greatest(load.value.size) < 1 << 31:
            terms = ix.linear_terms(offset)[0]
            moving = ix.combine(
                (a, c) for a, c in terms.items() if a.op != "axis" and along in a.axes
            )
            computed = len(find(moving, "load")) > 1 or any(
                e.dtype in dtypes.FLOATS for e in postorder([moving])
            )
            if computed and ix.typical_extent(moving.axes) * _FEWEST_GATHERS <= visits:
                copies[load] = load.value[
                    offset - moving + cast(copied(cast(moving, "int32")), INDEX)
                ]
    for part in _window_parts(stage, along):
        if (unrolled := _over_one_axis(part, along)) and (
            ix.extent_of(unrolled[0].axes) * _FEWEST_WINDOW_READS <= visits
        ):
            value, axis, place = unrolled
            copies[part] = substitute(copied(value, axis), {axis: place})
    return phases, Stage(stage.out, stage.shape, substitute(stage.body, copies), stage.placement)


def _window_parts(stage: Stage, along: Expr) -> list[Expr]:
    """The clamped loads and the masks of a window that slides `along`."""
    if stage.reduction is None or stage.body.dims or along in stage.reduction.axes:
        return []
    tests = [part.args[0] for part in find(stage.body, "select") if not find(part.args[0], "load")]
    clamped = [e for e in stage.loads if find(e, "inside") and not find(e.args[0], "load")]
    return [part for part in (*clamped, *tests) if along in part.axes]


def _over_one_axis(part: Expr, along: Expr) -> tuple[Expr, Expr, Expr] | None:
    """If it depends on `along` only through a place such as i - k: over an axis for that place.

    It gives the new expression, the axis, and where along that the stage reads.
    """
    sums = [e for e in find(part, "linear") if along in ix.linear_terms(e)[0]]
    terms = ix.linear_terms(sums[0])[0] if sums else {}
    if len(terms) != 2 or any(atom.op != "axis" or abs(c) != 1 for atom, c in terms.items()):
        return None
    place = ix.combine((atom, c * terms[along]) for atom, c in terms.items())
    axis = ix.axis("padded", place.hi - place.lo + 1)
    moved = {e: e + (axis + place.lo - place) * ix.linear_terms(e)[0][along] for e in sums}
    value = substitute(part, moved)
    return None if value.axes & place.axes else (value, axis, place - place.lo)


def with_long_axis_last(stage: Stage) -> Stage:
    """For a reduction down columns."""
    if len(stage.shape) < 2 or stage.reduction is None or is_open(few := stage.shape[-1]):
        return stage
    load = dominant_load(stage.reduction.sources[0])
    long = typical(stage.shape[-2]) >= _SHORTEST and typical(stage.reduction.length) >= 2 * _FEW
    if few > _FEW or not long or load is None or ix.stride_along(load.args[0], stage.axes[-2]) != 1:
        return stage
    shape = (*stage.shape[:-2], few, stage.shape[-2])
    turned = dict(zip(stage.axes[-2:], ix.output_axes(shape)[:-3:-1]))
    return Stage(stage.out, shape, *(substitute(e, turned) for e in (stage.body, stage.position)))
