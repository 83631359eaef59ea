"""Groups stages into kernels. Passes over the same rows share one, as those of a softmax do.

    m = max(x, 1); s = sum(exp(x - m), 1); y = exp(x - m) / s    becomes    y = kernel(x)

A row is then read from memory once, and `m` and `s` never leave the kernel.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from tvmops.compiler.planning.row_groups import Group, fits_rows, is_row_pass, reads_own_row
from tvmops.core.dims.size import divides
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, Label, Stage, buffer, with_loads

Joining = Callable[[Sequence[Group], Collection[Tensor]], list[Group]]
"""Takes the groups, and the buffers that are needed outside."""
_MOST_STAGES = 16


@dataclass(frozen=True)
class Call:
    """A kernel, with the buffers that stand for its inputs and its output.

    It also fills those of `inputs` that stand for its other results.
    """

    kernel: Kernel
    inputs: tuple[Tensor, ...]
    output: Tensor
    starts: tuple[int, ...] = ()
    """The element of each input at which the kernel's buffer begins, unless all are 0."""

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The buffers that it fills, the output last."""
        given = zip(self.inputs, self.kernel.inputs)
        return (*(actual for actual, own in given if own in self.kernel.results), self.output)


def group(
    stages: Sequence[Stage],
    kept: Collection[Tensor],
    labels: Mapping[Tensor, Sequence[Label]],
    joinings: Sequence[Joining],
) -> list[Call]:
    """`kept` buffers are needed outside, so they stay results of kernels.

    Without `joinings`, a kernel is one stage or passes over rows. Otherwise it may have
    other results than its output, and then `stages` must be all the work there is to order.
    """
    groups = _private_rows(stages, kept)
    for join in joinings:
        groups = join(groups, kept)
    needed = set(kept)
    for members in groups:
        loaded = {load.value for stage in members.stages for load in stage.loads}
        needed |= loaded - {stage.out for stage in members.stages}
    return [call_of(members, needed, labels) for members in groups]


def _private_rows(stages: Sequence[Stage], kept: Collection[Tensor]) -> list[Group]:
    """A stage joins the group of its users, if they are all in one."""
    groups: list[Group] = []
    users: dict[Tensor, set[Group]] = defaultdict(set)
    for stage in reversed(stages):
        home = next(iter(users[stage.out]), None)
        shared = stage.out in kept or len(users[stage.out]) != 1
        if home is not None and not shared and (rows := _common_rows(stage, home)):
            home.stages.insert(0, stage)
            home.rows = rows
        else:
            home = Group([stage])
            groups.append(home)
        for load in stage.loads:
            users[load.value].add(home)
    return groups[::-1]


def _common_rows(stage: Stage, group: Group) -> int:
    """Into how many independent rows the group falls with `stage` in it, or 0."""
    last = group.stages[-1]
    if not group.rows and (stage.reduction is None or not is_row_pass(last)):
        return 0
    rows = group.rows or stage.out.size
    if not is_row_pass(stage) or len(group.stages) == _MOST_STAGES:
        return 0
    if (
        stage.out.invariant != last.out.invariant
        or not divides(rows, last.out.size)
        or not fits_rows(stage, rows)
    ):
        return 0
    if not group.rows and last.out.size == rows and last.reduction is None:
        return 0
    return rows if reads_own_row(group.stages, stage.out, rows) else 0


def call_of(
    group: Group, needed: Collection[Tensor], labels: Mapping[Tensor, Sequence[Label]]
) -> Call:
    """Buffers are renamed by order of use, so that equal work gives an equal kernel."""
    stages = group.by_rows()
    names = {
        stage.out: buffer(f"s{n}", stage.out.size, stage.out.dtype)
        for n, stage in enumerate(stages)
    }
    inputs: list[Tensor] = []
    # In a kernel that runs only when compiling, nothing is gained by telling constants apart.
    folded = stages[-1].out.invariant

    def rename(load: Expr) -> Expr:
        source = load.value
        if source not in names:
            invariant = source.invariant and not folded
            names[source] = buffer(f"p{len(inputs)}", source.size, source.dtype, invariant)
            inputs.append(source)
        return names[source][load.args[0]]

    renamed = tuple(Stage(names[s.out], s.shape, with_loads(s.body, rename)) for s in stages)
    inputs += [stage.out for stage in stages[:-1] if stage.out in needed]
    kernel = Kernel(tuple(names[source] for source in inputs), renamed)
    kernel = kernel.labelled([label for s in stages for label in labels.get(s.out, ())])
    return Call(kernel, tuple(inputs), stages[-1].out)
