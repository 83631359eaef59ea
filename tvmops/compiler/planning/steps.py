"""What a host function does, as a tree of steps over flat buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import msgspec

from tvmops.compiler.planning.grouping import Call
from tvmops.core.dims.size import Dim
from tvmops.core.dims.storing import Extent
from tvmops.graph.scopes import Loop
from tvmops.ir.expr import Tensor

Buffers = tuple[Tensor, ...]


class CompiledPhase(msgspec.Struct, frozen=True):
    """A phase. Its buffers go by their names in the kernel, or among its temporaries."""

    symbol: str
    buffers: tuple[str, ...]
    writes: str
    tasks: Extent
    scratch_bytes: Extent
    threads: int = 1
    """Of a block, on a GPU, where tasks are blocks and scratch is shared memory."""
    sizes: tuple[Extent, ...] = ()
    """The bytes of each buffer, to which the simulator holds it."""
    layout: str = ""
    parameters: tuple[Extent, ...] = ()
    """Open sizes, whose values follow the buffers' addresses."""
    maps: tuple[tuple[Extent, ...], ...] = ()
    cluster: int = 0

    @property
    def recipe(self) -> str:
        """Equal for phases that make the same of the same buffers."""
        return self.layout or self.symbol


@dataclass(frozen=True)
class Run:
    """One phase of a compiled call. It fills `results`, in about `work` operations."""

    function: CompiledPhase
    buffers: Buffers
    results: Buffers
    work: int
    offsets: tuple[int, ...]
    """How many bytes into each of `buffers` the phase's own begins."""
    needed: int = 1
    """It is skipped where this is 0: there is nothing to fill."""
    strays: tuple[tuple[Tensor, int], ...] = ()
    """Buffers of which it reads up to so many bytes, and discards them, even if they are empty."""


@dataclass(frozen=True)
class Decide:
    """From here on `dim` has the value in a buffer, and not that of its capacity."""

    dim: Dim
    value: Tensor


@dataclass(frozen=True)
class Verify:
    """Fails with `message` if `fault` holds an index."""

    fault: Tensor
    message: str


@dataclass(frozen=True)
class Once:
    """Runs in the first round of its loop only. What it writes lasts through the others."""

    step: Step


@dataclass(frozen=True)
class Block:
    """A scope. Its results may be any buffers that it sees, and need not differ."""

    steps: tuple[Step, ...]
    results: Buffers


@dataclass(frozen=True)
class Choose:
    predicate: Tensor
    blocks: tuple[Block, ...]
    """If false, and if true."""
    outputs: Buffers


@dataclass(frozen=True)
class Repeat:
    """`carried` and `rows` are what the blocks read in place of `starts` and `sequences`."""

    loop: Loop
    count: Tensor | None
    starts: Buffers
    sequences: Buffers
    carried: Buffers
    rows: Buffers
    blocks: tuple[Block, ...]
    """The condition if there is one, and the body."""
    outputs: Buffers
    padded: Buffers
    """The stacks whose rows past the last round may be read, and so must be zeroed."""


Step = Call | Run | Verify | Decide | Once | Choose | Repeat
"""A plan has calls, decisions, choices and repeats. Linking makes runs of calls, and the rest."""


def writes(step: Step) -> Buffers:
    """The buffers that later steps may read."""
    if isinstance(step, Once):
        return writes(step.step)
    if isinstance(step, Call | Run):
        return step.results
    return () if isinstance(step, Verify | Decide) else step.outputs


def reads(step: Step) -> list[Tensor]:
    """The buffers from outside the step that it reads, at any depth."""
    match step:
        case Call():
            return [tensor for tensor in step.inputs if tensor not in step.results]
        case Run():
            return [tensor for tensor in step.buffers if tensor not in step.results]
        case Verify():
            return [step.fault]
        case Decide():
            return [step.value]
        case Once():
            return reads(step.step)
        case Choose():
            found, own = [step.predicate], set[Tensor]()
        case Repeat():
            found = [*filter(None, [step.count]), *step.starts, *step.sequences]
            own = {*step.carried, *step.rows}
    for block in step.blocks:
        found += [*(tensor for inner in block.steps for tensor in reads(inner)), *block.results]
        own.update(tensor for inner in block.steps for tensor in writes(inner))
    return [tensor for tensor in dict.fromkeys(found) if tensor not in own]


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps at every depth, in the order of the source."""
    for step in steps:
        yield step
        if isinstance(step, Once):
            yield from walk([step.step])
        elif isinstance(step, Choose | Repeat):
            yield from walk(inner for block in step.blocks for inner in block.steps)


def expanded(steps: Iterable[Step], rule: Callable[[Step], Iterable[Step]]) -> tuple[Step, ...]:
    """With each step replaced by those that `rule` gives, inner steps first."""
    new: list[Step] = []
    for step in steps:
        if isinstance(step, Choose | Repeat):
            blocks = tuple(Block(expanded(b.steps, rule), b.results) for b in step.blocks)
            step = replace(step, blocks=blocks)
        new += rule(step)
    return tuple(new)
