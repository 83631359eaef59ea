"""Joins the fused scopes of a graph into one tree of steps, in which each buffer has one name.

    a = f(x); b = while_loop(test, body, a); y = g(b)

becomes `Call(f), Repeat(the calls of test and body), Call(g)`. Each scope is fused on its own.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from tvmops.compiler.planning.grouping import Call
from tvmops.compiler.planning.steps import Block, Buffers, Choose, Decide, Repeat, Step, reads
from tvmops.core.dims.size import Dim
from tvmops.graph.graph import Graph
from tvmops.graph.lowering import Opaque
from tvmops.graph.scopes import Branch, Loop
from tvmops.ir.expr import Tensor, topological
from tvmops.ir.kernel import Kernel, Stage, buffer
from tvmops.runtime.arrays import Array


@dataclass(frozen=True)
class Fused:
    """One graph without the insides of its scopes, over flat buffers."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    constants: dict[Tensor, Array]
    calls: list[Call]
    checks: dict[Tensor, str]
    scopes: list[Opaque]


class Nesting:
    """`fuse(graph, fixed)` fuses a scope, and treats the arguments at `fixed` as invariant.

    What a loop does not change is passed as fixed. Work on that alone then gets kernels of its
    own and products pack it apart, all of which can be hoisted. Then it is invariant no more.
    """

    def __init__(self, fuse: Callable[[Graph, Collection[int]], Fused]) -> None:
        self.constants: dict[Tensor, Array] = {}
        self.checks: dict[Tensor, str] = {}
        self._fuse, self._numbers = fuse, itertools.count()
        self._by_array: dict[int, Tensor] = {}

    def block(self, fused: Fused, inputs: Sequence[Tensor], into: Sequence[Tensor] = ()) -> Block:
        """Where it can, the block computes its outputs straight `into` the given buffers."""
        names = dict(zip(fused.inputs, inputs, strict=True))
        for leaf, array in fused.constants.items():
            names[leaf] = self._by_array.setdefault(id(array), self._fresh(leaf, True))
            self.constants[names[leaf]] = array
        homes = dict(zip(fused.outputs, into))

        def named(tensor: Tensor, invariant: bool = False) -> Tensor:
            if tensor not in names:
                at_home = tensor in homes and not invariant
                names[tensor] = homes[tensor] if at_home else self._fresh(tensor, invariant)
            return names[tensor]

        steps: list[Step] = []
        for item in map(_as_call, _in_order(fused)):
            if isinstance(item, Call):
                known = all(named(source).invariant for source in reads(item))
                for result in item.results:
                    named(result, result.invariant and known)
                given = tuple(map(named, item.inputs))
                steps.append(replace(item, inputs=given, output=named(item.output)))
                continue
            control = item.control and named(item.control)
            passed, outputs = tuple(map(named, item.passed)), tuple(map(named, item.outputs))
            if isinstance(item.form, Dim):
                assert control is not None
                steps.append(Decide(item.form, control))
            elif isinstance(item.form, Loop):
                padded = tuple(map(named, _read_in_full(item, item.form, fused)))
                steps.append(self._repeat(item.form, control, passed, outputs, padded))
            else:
                assert control is not None and isinstance(item.form, Branch)
                steps.append(self._choose(item.form, control, passed, outputs))
        self.checks |= {names[fault]: message for fault, message in fused.checks.items()}
        return Block(tuple(steps), tuple(map(named, fused.outputs)))

    def _choose(self, form: Branch, control: Tensor, passed: Buffers, outputs: Buffers) -> Choose:
        fixed = [n for n, tensor in enumerate(passed) if tensor.invariant]
        blocks = [self.block(self._fuse(g, fixed), passed, outputs) for g in form.scopes.values()]
        return Choose(control, tuple(blocks), outputs)

    def _repeat(
        self, loop: Loop, control: Tensor | None, passed: Buffers, outputs: Buffers, padded: Buffers
    ) -> Repeat:
        count, end = loop.carried, loop.carried + loop.sequences
        specs = list(loop.body.inputs.values())[:end]
        own = tuple(self._fresh(buffer("", spec.size, spec.dtype)) for spec in specs)
        moving = {*loop.changing, *range(count, end)}
        inputs = [own[n] if n in moving else tensor for n, tensor in enumerate(passed)]
        fixed = set(range(len(passed))) - moving
        blocks = tuple(self.block(self._fuse(g, fixed), inputs) for g in loop.scopes.values())
        starts, sequences = passed[:count], passed[count:end]
        return Repeat(
            loop, control, starts, sequences, own[:count], own[count:], blocks, outputs, padded
        )

    def _fresh(self, like: Tensor, invariant: bool = False) -> Tensor:
        return buffer(f"b{next(self._numbers)}", like.size, like.dtype, invariant)


def _as_call(item: Call | Opaque) -> Call | Opaque:
    """A kernel in the place of a scope is passed its sources, and its results are the outputs."""
    if isinstance(item, Call) or not isinstance(kernel := item.form, Kernel):
        return item
    actual = dict(
        zip((*kernel.sources, *kernel.results), (*item.passed, *item.outputs), strict=True)
    )
    return Call(kernel, tuple(actual[own] for own in kernel.inputs), actual[kernel.output])


def between_scopes(stages: Sequence[Stage], scopes: Sequence[Opaque]) -> list[list[Stage]]:
    """The stages by the last scope that they wait for. A kernel must stay within one part."""
    levels = {tensor: n for n, scope in enumerate(scopes, 1) for tensor in scope.outputs}
    decided = {scope.form: n for n, scope in enumerate(scopes, 1) if isinstance(scope.form, Dim)}
    parts: list[list[Stage]] = [[] for _ in range(len(scopes) + 1)]
    for stage in stages:
        waits = [levels.get(load.value, 0) for load in stage.loads]
        waits += [decided.get(dim, 0) for dim in stage.out.dims | stage.body.dims]
        levels[stage.out] = max(waits, default=0)
        parts[levels[stage.out]].append(stage)
    return parts


def _read_in_full(maker: Opaque, loop: Loop, fused: Fused) -> list[Tensor]:
    """The stacks of a loop that may stop early, except those read only as far as they are filled.

    So a generous `max_steps` costs a gradient address space, but no time.
    """
    count = maker.outputs[-1] if loop.condition else maker.control
    if count is None:
        return []
    read = {*fused.outputs, *(tensor for call in fused.calls for tensor in call.inputs)}
    for other in fused.scopes:
        passed = list(other.passed)
        if isinstance(form := other.form, Loop) and other.control is count:
            del passed[form.carried : form.carried + form.sequences]
        read.update(passed)
    return [stack for stack in maker.outputs[loop.carried : len(loop.body.ends)] if stack in read]


def _in_order(fused: Fused) -> list[Call | Opaque]:
    """The calls keep their order, and each loop or branch comes just before its first use."""
    items: list[Call | Opaque] = [*fused.calls, *fused.scopes]
    makers = {t: n for n, call in enumerate(fused.calls) for t in call.results}
    makers |= {t: n for n, s in enumerate(fused.scopes, len(fused.calls)) for t in s.outputs}

    first = len(fused.calls)
    decided = {s.form: n for n, s in enumerate(fused.scopes, first) if isinstance(s.form, Dim)}

    def sources(n: int) -> list[int]:
        """A scope may use any size that is decided before it."""
        item = items[n]
        sizes = [
            decision
            for dim, decision in decided.items()
            if (dim in item.kernel.dims if isinstance(item, Call) else decision < n)
        ]
        return [*sizes, *(makers[tensor] for tensor in item.inputs if tensor in makers)]

    return [items[n] for n in topological(range(len(items)), sources)]
