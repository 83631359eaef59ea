"""A kernel: stages that read and write flat buffers, in a canonical form for templates to match."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tvmops.core.cache import digest
from tvmops.core.dims.size import Dim, Values, at, dims_in, divides, gcd, is_open, typical
from tvmops.core.spec import show_shape
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, postorder
from tvmops.ir.functions import SLOW, SLOW_STEPS
from tvmops.ir.rankings import as_count
from tvmops.ir.resizing import Resizing
from tvmops.ir.rewrite import find, reduction_in, rewrite, substitute
from tvmops.ir.scalar import SORT, Reduction
from tvmops.ir.shortcuts import Shortcut, needs_whole_axes, shortcut_for, terms_visited
from tvmops.ir.tvm_functions import TvmFunction


@dataclass(frozen=True)
class Stage:
    """Fills the buffer `out` with `body` over `shape`, in row-major order.

    A buffer is a leaf of rank 1, and every load of one is in range, whatever the data.
    """

    out: Tensor
    shape: tuple[int, ...]
    body: Expr
    placement: Expr | None = None
    """Where each element goes instead, in a stage that a template has made for itself."""

    @functools.cached_property
    def axes(self) -> tuple[Expr, ...]:
        return ix.output_axes(self.shape)

    @functools.cached_property
    def position(self) -> Expr:
        return ix.flatten(self.axes, self.shape) if self.placement is None else self.placement

    @functools.cached_property
    def loads(self) -> list[Expr]:
        return find(self.body, "load")

    @functools.cached_property
    def reduced(self) -> Expr | None:
        """The reduce node. What `body` does with it is the epilogue."""
        return reduction_in(self.body)

    @functools.cached_property
    def reduction(self) -> Reduction | None:
        return None if self.reduced is None else Reduction.of(self.reduced)

    @functools.cached_property
    def shortcut(self) -> Shortcut | None:
        return shortcut_for(self.reduced)

    @functools.cached_property
    def terms(self) -> int:
        """How many terms of the reduction it computes in all."""
        return 0 if self.reduced is None else terms_visited(self.reduced, self.out.size)

    @functools.cached_property
    def steps(self) -> list[Expr]:
        """The nodes that hold data, not indices."""
        return [e for e in postorder([as_count(self.body)]) if e.dtype != "index"]

    @functools.cached_property
    def work(self) -> int:
        """About how many operations it takes."""
        costs = (SLOW_STEPS if step.op in SLOW else 1 for step in self.steps)
        inner = set(self.reduction.axes if self.reduction else ())
        slow_terms = sum(SLOW_STEPS for step in self.steps if step.op in SLOW and step.axes & inner)
        return (2 + slow_terms) * self.terms + self.out.size * sum(costs)


BAND = "band"
"""So begins the name of a stage's buffer if its first axis counts the bands of a chain."""


def is_banded(stage: Stage) -> bool:
    return stage.out.name.startswith(BAND)


class TvmCall(NamedTuple):
    """A user's TVM code, with the kernel's buffer for each of its parameters.

    With a schedule, the kernel's stages compute the same. If they are `separate`, they share no
    rows. Without one, they only give its results the values that it starts from.
    """

    function: TvmFunction
    buffers: tuple[Tensor, ...]
    separate: bool


class Label(NamedTuple):
    """For reports: the operator that a tensor came from, and the model's nodes behind that."""

    operator: str
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Kernel:
    """The last stage is the output. Any other is private, unless its buffer is among `inputs`.

    With several stages, the first axis of the first stage counts the rows, and each stage reads
    only its own row of the others.
    """

    inputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    label: str = field(default="", compare=False)
    operators: tuple[str, ...] = field(default=(), compare=False)
    """Those that were fused into it. The label names the first few."""
    stands_for: tuple[str, ...] = field(default=(), compare=False)
    """The keys of kernels that do the same at other offsets, whose records suit it too."""
    tvm: TvmCall | None = None
    nodes: tuple[str, ...] = field(default=(), compare=False)
    """Of an imported model, which this use of it computes."""

    def labelled(self, labels: Sequence[Label]) -> Kernel:
        words = tuple(dict.fromkeys(each.operator for each in labels))
        label = "+".join(words if len(words) <= 5 else [*words[:4], "..."])
        nodes = tuple(dict.fromkeys(name for each in labels for name in each.nodes))
        return replace(self, label=label, operators=words, nodes=nodes)

    def __reduce__(self) -> tuple[Any, ...]:
        """With every node pickled before its users, a deep expression costs no stack."""
        nodes = list(postorder(stage.body for stage in self.stages))
        return _unpickle, (
            nodes,
            self.inputs,
            self.stages,
            self.label,
            self.operators,
            (),
            self.tvm,
        )

    @property
    def output(self) -> Tensor:
        return self.stages[-1].out

    @functools.cached_property
    def results(self) -> tuple[Tensor, ...]:
        """The buffers that it fills for other kernels, the output last."""
        return (*(stage.out for stage in self.stages if stage.out in self.inputs), self.output)

    @property
    def sources(self) -> tuple[Tensor, ...]:
        """The inputs that it reads."""
        return tuple(tensor for tensor in self.inputs if tensor not in self.results)

    @property
    def is_opaque(self) -> bool:
        """Whether it is a user's PrimFunc, of which the stages tell nothing."""
        return self.tvm is not None and self.tvm.function.trace is None

    @property
    def is_fixed(self) -> bool:
        """Whether its code depends on more than its stages say, so that none may be rewritten."""
        return self.tvm is not None or is_banded(self.stages[0])

    @functools.cached_property
    def key(self) -> str:
        """Equal for kernels that compute the same thing on buffers of the same sizes."""
        if self.tvm is not None:  # its record stores no kernel, so no rule of ours may change it
            return digest(self.tvm.function.key, [t.invariant for t in self.tvm.buffers])[:20]
        stages = [(stage.shape, stage.body.digest) for stage in self.stages]
        bounds = [sorted(dim.key for dim in self.dims)] if self.dims else []
        return digest([buffer.digest for buffer in self.inputs], stages, *bounds)[:20]

    @functools.cached_property
    def record_key(self) -> str:
        """Under which it is tuned. The names and the bounds of its `Dim`s do not count."""
        if not self.dims:
            return self.key
        extents = [(*s.shape, s.reduction and s.reduction.length) for s in self.stages]
        return digest(self.twin.key, [list(map(is_open, each)) for each in extents])[:20]

    @property
    def typical_sizes(self) -> dict[str, int]:
        """None is 0 if it can be more, since an empty kernel tells nothing."""
        return {dim.name: dim.typical or min(1, dim.max) for dim in self.dims}

    @property
    def twin(self) -> Kernel:
        """The kernel with its sizes fixed at the typical ones."""
        return self._at_typical_sizes if self.dims else self

    @functools.cached_property
    def _at_typical_sizes(self) -> Kernel:
        return self.at(self.typical_sizes)

    @functools.cached_property
    def dims(self) -> frozenset[Dim]:
        buffers = [buffer.size for buffer in (*self.inputs, *(s.out for s in self.stages))]
        shapes = dims_in([*buffers, *(stage.shape for stage in self.stages)])
        return shapes.union(*(stage.body.dims for stage in self.stages))

    def at(self, values: Values) -> Kernel:
        """With these values of its `Dim`s."""
        if not self.dims:
            return self
        new = Resizing(values)
        stages = tuple(
            Stage(new.tensor(stage.out), at(stage.shape, values), new.expression(stage.body))
            for stage in self.stages
        )
        return Kernel(tuple(map(new.tensor, self.inputs)), stages, self.label, self.operators)

    @property
    def flops(self) -> int:
        """Two for each term of a sum of products, and one for each other step on data."""
        total = 0
        for stage in self.stages:
            inner = set(stage.reduction.axes) if stage.reduction else set()
            for step in stage.steps:
                if step.args and step.op not in ("load", "select", "cast") and step.dtype != "bool":
                    repeats = step.op == "reduce" or step.axes & inner
                    total += stage.terms if repeats else stage.out.size
        return total

    def describe(self) -> str:
        """Such as `matmul+add float32[128x384] over 1536`."""
        last = self.stages[-1]
        text = f"{self.label or 'copy'} {last.out.dtype}[{show_shape(last.shape)}]"
        if last.reduction:
            text += f" over {show_shape(axis.extent for axis in last.reduction.axes)}"
        return text


def _unpickle(_nodes: list[Expr], *fields: Any) -> Kernel:
    return Kernel(*fields)


def buffer(name: str, size: int, dtype: str, invariant: bool = False) -> Tensor:
    return Tensor.leaf(name, (size,), dtype, invariant)


def remap(body: Expr, mapping: Mapping[Expr, Expr], reduce_axes: Sequence[Expr]) -> Expr:
    """Substitute axes, among them those of the reduction, which then runs over `reduce_axes`."""
    reduced = reduction_in(body)
    if reduced is None:
        return substitute(body, mapping)
    old = Reduction.of(reduced)
    if reduced.value == SORT and [mapping.get(a, a) for a in old.axes] == list(reduce_axes):
        return substitute(body, mapping)
    sources = tuple(substitute(source, mapping) for source in old.sources)
    identities = tuple(substitute(start, mapping) for start in old.identities)
    new = old._replace(axes=tuple(reduce_axes), sources=sources, identities=identities)
    return substitute(body, {**mapping, reduced: new.build()})


def canonical(out: Tensor, axes: Sequence[Expr], body: Expr, fixed: int = 0) -> Stage:
    """The stage that writes `body` in the order of `axes`, with the fewest divisions and axes.

    The first `fixed` axes are kept as they are.
    """
    nest = _Nest([a for n, a in enumerate(axes) if n < fixed or a.op == "axis"], body, fixed)
    whole = needs_whole_axes(reduction_in(body))
    while not whole and nest.split_one():
        pass
    nest.sort_reduction()
    nest.merge_neighbours(nest.outer, fixed)
    nest.merge_neighbours(nest.inner, 0)
    shape = tuple(axis.extent for axis in nest.outer) or (1,)
    inner = ix.reduce_axes([axis.extent for axis in nest.inner])
    names = dict(zip([*nest.inner, *nest.outer], [*inner, *ix.output_axes(shape)]))
    return Stage(out, shape, remap(nest.body, names, inner))


def dominant_load(expr: Expr) -> Expr | None:
    """The load that brings in the most data, as far as it is not known when compiling."""

    def weight(load: Expr) -> tuple[bool, int]:
        return not load.value.invariant, min(typical(load.value.size), ix.typical_extent(load.axes))

    return max(find(expr, "load"), key=weight, default=None)


def reduces_along_rows(stage: Stage) -> bool:
    """Whether the data is contiguous along the reduction, and better taken that way."""
    reduction = stage.reduction
    if reduction is None or reduction.kind == "custom":
        return False
    load = dominant_load(reduction.sources[0])
    if load is None or ix.stride_along(load.args[0], reduction.axes[-1]) not in (1, -1):
        return False
    across = ix.stride_along(load.args[0], stage.axes[-1]) if stage.shape[-1] != 1 else None
    return typical(reduction.axes[-1].extent) >= 8 and across != 1 if across else True


def by_stride(axes: Sequence[Expr], expr: Expr) -> list[Expr]:
    """`axes` in the order in which the dominant load of `expr` lies in memory."""
    load = dominant_load(expr)
    if load is None:
        return list(axes)

    def distance(axis: Expr) -> float:
        stride = ix.stride_along(load.args[0], axis)
        return abs(typical(stride)) if stride else math.inf

    return sorted(axes, key=distance, reverse=True)


def with_loads(body: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    return rewrite(body, lambda part: replace(part) if part.op == "load" else part)


def _divisions(body: Expr) -> list[Expr]:
    return find(body, "quotient", "residue")


class _Nest:
    """The axes of a stage while they are being split and merged."""

    def __init__(self, outer: list[Expr], body: Expr, fixed: int) -> None:
        reduced = reduction_in(body)
        self.outer, self.body, self.fixed = outer, body, set(outer[:fixed])
        self.inner = list(Reduction.of(reduced).axes) if reduced is not None else []
        self.ordered = reduced is not None and reduced.value[0] == "custom"
        self.count = 0

    def fresh(self, extent: int) -> Expr:
        self.count += 1
        return ix.axis(f"nest{self.count}", extent)

    def attempt(
        self, axes: list[Expr], at: slice, new: list[Expr], mapping: dict[Expr, Expr], slack: int
    ) -> bool:
        """Replace some axes, if that leaves fewer than `slack` more divisions."""
        changed = [*axes[: at.start], *new, *axes[at.stop :]]
        body = remap(self.body, mapping, changed if axes is self.inner else self.inner)
        if len(_divisions(body)) >= len(_divisions(self.body)) + slack or (
            slack and any(new[0] in division.axes for division in _divisions(body))
        ):
            return False
        axes[:], self.body = changed, body
        return True

    def split_one(self) -> bool:
        for division in _divisions(self.body):
            for axis, coefficient in ix.linear_terms(division.args[0])[0].items():
                factor = division.value // gcd(division.value, coefficient)
                if axis.op != "axis" or axis in self.fixed:
                    continue
                if factor in (1, axis.extent) or not divides(factor, axis.extent):
                    continue
                axes = self.inner if axis in self.inner else self.outer
                n, new = axes.index(axis), [self.fresh(axis.extent // factor), self.fresh(factor)]
                if self.attempt(axes, slice(n, n + 1), new, {axis: new[0] * factor + new[1]}, 0):
                    return True
        return False

    def sort_reduction(self) -> None:
        reduced = reduction_in(self.body)
        if reduced is not None and not self.ordered:
            self.inner = by_stride(self.inner, reduced)
            self.body = remap(self.body, {}, self.inner)

    def merge_neighbours(self, axes: list[Expr], first: int) -> None:
        for n in reversed(range(first, len(axes) - 1)):
            high, low = axes[n : n + 2]
            both = self.fresh(high.extent * low.extent)
            mapping = {high: both // low.extent, low: both % low.extent}
            self.attempt(axes, slice(n, n + 2), [both], mapping, 1)
