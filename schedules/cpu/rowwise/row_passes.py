"""Writes the passes over a block of rows. Those that can share one loop along the row do."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tvmops.core import dtypes
from tvmops.core.dims.size import is_open
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, topological
from tvmops.ir.kernel import Stage, reduces_along_rows, remap, with_loads
from tvmops.ir.rewrite import combined, find, substitute
from tvmops.runtime.arrays import ALIGNMENT
from tvmops.schedules.cpu.nest import (
    across_lanes,
    finish,
    fitted_vectors,
    has_polynomial,
    in_parts,
    lanes_for,
    loops,
    masked_vectors,
    reduce_rows,
    sweep_row,
    vectors,
)
from tvmops.schedules.emit.builder import Builder

_MOST_FOLDS = 2
"""Reductions in one loop. Each keeps its partial results in registers."""


class HeldRow(NamedTuple):
    """Where a block of a stage's rows lies: from `start` in `buffer`, and `pitch` apart."""

    buffer: Tensor
    pitch: int
    start: Expr | int = 0


@dataclass(frozen=True)
class RowBlock:
    """`count` rows. `row` says, for each step, which row of the stages it is.

    A stage that is not `held` is read and written in its own buffer. With `reach`, only the first
    so many columns count: a multiple of the vectors of one turn, or else the whole row. The caller
    goes on to read the `lasting` stages where they are held.
    """

    count: Expr
    row: Callable[[Expr], Expr]
    held: Mapping[Tensor, HeldRow]
    reach: Expr | None = None
    lasting: Collection[Tensor] = ()
    ahead: Mapping[Tensor, int] = field(default_factory=dict)
    """Buffers to prefetch, and by how many rows, while the second loop works within the cache."""


def write_passes(
    b: Builder, stages: Sequence[Stage], results: Collection[Tensor], block: RowBlock, count: int
) -> None:
    """Each pass takes `count` vectors in one turn. `results` are stored in their own buffers.

    Each runs over all the block's rows, so that one row's latency hides behind the others.
    """
    runs = _runs(stages)
    fetching = [run for run in runs if _along(run[0]) is not None][1:2]
    for run in runs:
        read_later = {load.value for stage in stages if stage not in run for load in stage.loads}
        passing = {load.value for s in run for load in s.loads if load.value is not s.out}
        passing -= {*read_later, *results, *block.lasting}
        passing -= {load.value for s in run for load in _epilogue_loads(s)}
        with b.loop(block.count) as step:
            row = block.row(step)
            copies = [_for_row(stage, results, block, row, step) for stage in run]
            if (along := _along(run[0])) is None:
                for copy in copies[0]:
                    _odd_pass(b, copy, count)
                continue
            # A result that only this loop reads stays in registers.
            size = run[0].shape[0] * along.extent
            streams = {
                t: (row + n) * along.extent for t, n in block.ahead.items() if t.size == size
            }
            private = [stage.out in passing for stage in run]
            _sweep(b, copies, private, block.reach, streams if run in fetching else {}, count)


def _along(stage: Stage) -> Expr | None:
    """The one axis along which the stage runs through its row, if it is that simple."""
    if stage.reduction is None:
        return stage.axes[1] if len(stage.shape) == 2 and stage.shape[1] != 1 else None
    simple = stage.shape[1:] in ((), (1,)) and len(stage.reduction.axes) == 1
    return stage.reduction.axes[0] if simple else None


def _term(stage: Stage) -> Expr:
    return stage.reduction.sources[0] if stage.reduction else stage.body


def _epilogue_loads(stage: Stage) -> list[Expr]:
    parts = topological([stage.body], lambda e: () if e.op == "reduce" else e.args)
    return [part for part in parts if part.op == "load"] if stage.reduction else []


def _runs(stages: Sequence[Stage]) -> list[list[Stage]]:
    runs: list[list[Stage]] = []
    for stage in stages:
        if runs and _joins(stage, runs[-1]):
            runs[-1].append(stage)
        else:
            runs.append([stage])
    return runs


def _joins(stage: Stage, run: list[Stage]) -> bool:
    """Whether, of what the run makes, each term of the stage needs only the same column."""
    along, theirs = _along(stage), _along(run[0])
    if along is None or theirs is None or along.extent != theirs.extent:
        return False
    if sum(member.reduction is not None for member in [*run, stage]) > _MOST_FOLDS:
        return False
    made, place = {member.out: member for member in run}, stage.axes[0] * along.extent + along
    return all(
        made[load.value].reduction is None and load.args[0] is place
        for load in find(_term(stage), "load")
        if load.value in made
    )


def in_block(load: Expr, held: HeldRow, rows: int, row: Expr, step: Expr) -> Expr:
    """A load from `row`, out of all the `rows` of a stage, as one from that row of a block."""
    column = load.args[0] - row * (load.value.size // rows)
    return held.buffer[column + step * held.pitch + held.start]


def _for_row(
    stage: Stage, results: Collection[Tensor], block: RowBlock, row: Expr, step: Expr
) -> list[Stage]:
    """The stage for one row, once for each place where it is stored."""
    rows, first = stage.shape[0], stage.axes[0]

    def relocate(load: Expr) -> Expr:
        held = block.held.get(load.value)
        return load if held is None else in_block(load, held, rows, first, step)

    inner = stage.reduction.axes if stage.reduction else ()
    body = remap(with_loads(stage.body, relocate), {first: row}, inner)
    own = stage.out[stage.position]
    places = [relocate(own)] * (stage.out in block.held) + [own] * (stage.out in results)
    shape = (1, *(stage.shape[1:] or (1,)))
    return [Stage(at.value, shape, body, substitute(at.args[0], {first: row})) for at in places]


def _odd_pass(b: Builder, stage: Stage, count: int) -> None:
    if reduces_along_rows(stage):
        with loops(b, stage.axes[1:]) as point:
            reduce_rows(b, stage, [point], lanes_for(b.machine, stage), count)
    else:
        with loops(b, stage.axes[1:-1]) as point:
            sweep_row(b, stage, point, count)


def _sweep(
    b: Builder,
    copies: list[list[Stage]],
    private: list[bool],
    reach: Expr | None,
    streams: Mapping[Tensor, Expr],
    count: int,
) -> None:
    stages = [each[0] for each in copies]
    axes = [axis for stage in stages if (axis := _along(stage)) is not None]
    length, column = axes[0].extent, ix.axis("column", axes[0].extent)
    lanes, count = fitted_vectors(length, min(lanes_for(b.machine, s) for s in stages), count)
    step, in_pairs = count * lanes, count % 2 == 0 and any(map(has_polynomial, stages))
    terms = [substitute(_term(stage), {axis: column}) for stage, axis in zip(stages, axes)]
    terms = _hoisted(b, terms, column)
    registers = [b.local(step, term.dtype) for term in terms]
    for stage, partial in zip(stages, registers):
        for slot in vectors(0, step, lanes) if stage.reduction else ():
            assert stage.reduction is not None
            b.store(partial, slot, stage.reduction.identities[0])

    def turn(start: Expr | int, width: int) -> None:
        for slot in vectors(0, width, 2 * lanes if in_pairs and width == step else lanes):
            known = {column: slot + start}
            for n, (stage, register) in enumerate(zip(stages, registers)):
                term = substitute(terms[n], known)
                if stage.reduction:
                    (total,) = combined(stage.reduction, [register[slot]], [term])
                    b.store(register, slot, b.where_active(total, register[slot]))
                    continue
                b.store(register, slot, term)
                known[stage.out[substitute(stage.position, {axes[n]: column})]] = register[slot]
                for copy in () if private[n] else copies[n]:
                    finish_at = substitute(copy.position, {axes[n]: slot + start})
                    b.store(copy.out, finish_at, register[slot])

    sums = [(s.reduction, r) for s, r in zip(stages, registers) if s.reduction]
    sums = [(fold, r) for fold, r in sums if fold.kind == "add" and r.dtype == "float32"]
    if sums and reach is None:
        turns = in_parts(b, sums[0][0], [r for _, r in sums], length // step, 1, lanes)
    else:
        turns = b.loop((ix.index(length) if reach is None else reach) // step)
    reach = ix.index(length) if reach is None else reach
    with turns as number:
        for source, start in streams.items():
            for line in range(0, step, ALIGNMENT // dtypes.itemsize(source.dtype)):
                b.prefetch(source, start + number * step + line)
        turn(number * step, step)
    if length % step:
        with b.when(reach.equals(length)):
            if is_open(rest := length % step):
                for left in masked_vectors(b, b.narrow(ix.index(rest), step), lanes):
                    turn(length - rest + left, lanes)
            else:
                turn(length - rest, rest)
    for stage, each, partial in zip(stages, copies, registers):
        if stage.reduction:
            total = across_lanes(b, stage.reduction.kind, partial, lanes)
            for copy in each:
                finish(b, copy, {}, total)


def _hoisted(b: Builder, terms: list[Expr], column: Expr) -> list[Expr]:
    """What holds for the whole row is computed first. LLVM cannot know that no store changes it."""
    fixed: dict[Expr, Expr] = {}
    for part in topological(terms, lambda e: e.args if column in e.axes else ()):
        if column not in part.axes and part.args and part.dtype not in (INDEX, "bool"):
            held = b.local(1, part.dtype)
            b.store(held, 0, part)
            fixed[part] = held[0]
    return [substitute(term, fixed) for term in terms]
