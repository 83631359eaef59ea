"""Groups stages into kernels. Passes over the same rows share one, as those of a softmax do."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, Stage, buffer, canonical, remap, with_loads
from tvmops.ir.products import factors
from tvmops.schedules.cpu.nest import reduces_along_rows

_WIDEST_ROW_BYTES = 256 << 10
_MOST_STAGES = 16


@dataclass(frozen=True)
class Call:
    """A kernel, with the buffers that stand for its inputs and its output."""

    kernel: Kernel
    inputs: tuple[Tensor, ...]
    output: Tensor


@dataclass(eq=False)
class _Group:
    stages: list[Stage]
    rows: int = 0


def group(
    stages: Sequence[Stage], kept: Collection[Tensor], labels: Mapping[Tensor, Sequence[str]]
) -> list[Call]:
    """`kept` buffers are needed outside, so they stay outputs of kernels."""
    groups: list[_Group] = []
    users: dict[Tensor, set[_Group]] = defaultdict(set)
    for stage in reversed(stages):
        home = next(iter(users[stage.out]), None)
        shared = stage.out in kept or len(users[stage.out]) != 1
        if home is not None and not shared and (rows := _common_rows(stage, home)):
            home.stages.insert(0, stage)
            home.rows = rows
        else:
            home = _Group([stage])
            groups.append(home)
        for load in stage.loads:
            users[load.value].add(home)
    return [_call(members, labels) for members in reversed(groups)]


def _common_rows(stage: Stage, group: _Group) -> int:
    """Into how many independent rows the group falls with `stage` in it, or 0."""
    last = group.stages[-1]
    if not group.rows and (stage.reduction is None or not _is_row_pass(last)):
        return 0
    rows = group.rows or stage.out.size
    if not _is_row_pass(stage) or len(group.stages) == _MOST_STAGES:
        return 0
    if stage.out.static != last.out.static or stage.out.size % rows or last.out.size % rows:
        return 0
    length = stage.reduction.length if stage.reduction else 1
    if stage.out.nbytes // rows * length > _WIDEST_ROW_BYTES:
        return 0
    if not group.rows and last.out.size == rows and last.reduction is None:
        return 0
    for user in group.stages:
        row = user.position // (user.out.size // rows)
        for load in user.loads:
            if load.value is stage.out and load.args[0] // (stage.out.size // rows) is not row:
                return 0
    return rows


def _is_row_pass(stage: Stage) -> bool:
    if stage.reduction is None:
        last = stage.axes[-1]
        return all(ix.stride_along(load.args[0], last) in (-1, 0, 1) for load in stage.loads)
    pair = factors(stage.reduction)
    matrices = pair is not None and all(a.axes - b.axes for a, b in (pair, pair[::-1]))
    return reduces_along_rows(stage) and not matrices and not stage.shortcut


def _by_rows(stage: Stage, rows: int) -> Stage:
    row, column = ix.axis("row", rows), ix.axis("column", stage.out.size // rows)
    where = dict(zip(stage.axes, ix.unflatten(row * column.extent + column, stage.shape)))
    body = remap(stage.body, where, stage.reduction.axes if stage.reduction else ())
    return canonical(stage.out, [row, column], body, fixed=1)


def _call(group: _Group, labels: Mapping[Tensor, Sequence[str]]) -> Call:
    """Buffers are renamed by order of use, so that equal work gives an equal kernel."""
    stages = [_by_rows(stage, group.rows) if group.rows else stage for stage in group.stages]
    names = {
        stage.out: buffer(f"s{n}", stage.out.size, stage.out.dtype)
        for n, stage in enumerate(stages)
    }
    inputs: list[Tensor] = []
    # In a kernel that runs only when compiling, nothing is gained by telling constants apart.
    folded = stages[-1].out.static

    def rename(load: Expr) -> Expr:
        source = load.value
        if source not in names:
            static = source.static and not folded
            names[source] = buffer(f"p{len(inputs)}", source.size, source.dtype, static)
            inputs.append(source)
        return names[source][load.args[0]]

    renamed = tuple(Stage(names[s.out], s.shape, with_loads(s.body, rename)) for s in stages)
    words = list(dict.fromkeys(word for s in stages for word in labels.get(s.out, ())))
    label = "+".join(words if len(words) <= 5 else [*words[:4], "..."])
    kernel = Kernel(tuple(names[source] for source in inputs), renamed, label)
    return Call(kernel, tuple(inputs), stages[-1].out)
