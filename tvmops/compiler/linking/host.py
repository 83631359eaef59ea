"""Writes the C function that runs a graph's steps.

The source holds only numbers and our own symbols. It moves pointers and counts rounds, but touches
what a buffer holds only through the macros of host.h, so buffers may be in a device's memory.
"""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tvmops.compiler.linking.arena import plan_arena
from tvmops.compiler.linking.c_sizes import CSizes
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.planning.steps import (
    Choose,
    Decide,
    Once,
    Repeat,
    Run,
    Step,
    Verify,
    walk,
    writes,
)
from tvmops.core.dims.envelope import most
from tvmops.core.dims.size import Dim, greatest, is_open, largest_of, least
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import buffer
from tvmops.runtime.arrays import ALIGNMENT
from tvmops.runtime.native import Entry

_WORK_OF_A_ROUND = 256
_WORK_BETWEEN_POLLS = 1 << 24
"""At least some 100 µs, beside which a look at the clock is nothing."""
_MOST_WORK = 1 << 40


def host_function(
    symbol: str,
    steps: Sequence[Step],
    io: Sequence[Tensor],
    constants: Sequence[Tensor],
    plan: Plan | None = None,
) -> tuple[str, Entry]:
    """Its source, and what it needs to run. `plan` says which sizes and run key it takes."""
    plan = plan or Plan([], [], {}, [], {})
    run, size = plan.run, CSizes((*plan.dims, *plan.decided), "context->sizes")
    places = {tensor: f"context->constants[{n}]" for n, tensor in enumerate(constants)}
    writer = _Writer(places | {tensor: f"io[{n}]" for n, tensor in enumerate(io)}, size, plan)
    with writer.braces(f"TVMOPS_ENTRY({symbol})"):
        writer.line("__attribute__((unused)) int64_t work = 0;")
        if run is not None:
            writer.line(f"TVMOPS_WRITE(int64_t, {writer.place(run)}, context->salt);")
            writer.line(f"TVMOPS_WRITE(int64_t, {writer.place(run)} + 8, context->run);")
        writer.steps(steps)
        writer.line("return 0;")
    offsets, arena_bytes = plan_arena(writer.uses, plan.decided)
    functions = [step.function for step in walk(steps) if isinstance(step, Run)]
    lines = [f"TVMOPS_KERNEL({name});" for name in dict.fromkeys(f.symbol for f in functions)]
    source = "\n".join([*lines, writer.finished(offsets)])

    def largest(sizes: Iterable[int]) -> int:
        return largest_of(most(size, plan.decided) for size in dict.fromkeys(sizes))

    spare = -(-largest(writer.strays) // ALIGNMENT) * ALIGNMENT
    arena, scratch = largest_of([arena_bytes, spare]), largest(f.scratch_bytes for f in functions)
    checks = tuple(writer.faults), tuple(writer.overruns), tuple(writer.misfits)
    return f"{source}\n", Entry(symbol, arena, scratch, *checks, plan.dims, plan.decided)


class _Writer:
    """A buffer without a place goes in the arena, and `@n` stands for the offset of the nth.

    `#n` stands for working out again all that depends on the nth decided size.
    """

    def __init__(self, places: dict[Tensor, str], size: CSizes, plan: Plan) -> None:
        self.places, self._size, self._plan = places, size, plan
        self._undecided = set(plan.decided)
        self.strays: list[int] = []
        self.misfits: list[int] = []
        self.lines: list[str] = []
        self.uses: list[list[Tensor]] = [[]]
        self.in_arena: dict[Tensor, int] = {}
        self.faults: list[str] = []
        self.overruns: list[int] = []
        self._depth, self._loops = 0, itertools.count()
        self._unpolled = 0

    def finished(self, offsets: Mapping[Tensor, int]) -> str:
        """The source. Offsets are worked out on entry, while decided sizes hold capacities."""
        open_offsets = dict.fromkeys(filter(is_open, offsets.values()))
        names = {offset: f"offset{n}" for n, offset in enumerate(open_offsets)}
        opening = [f"const int64_t {name} = {self._size(at)};" for at, name in names.items()]
        opening = [f"  {line}" for line in (*self._size.declarations(), *opening)]
        places = [names.get(offsets[tensor], str(offsets[tensor])) for tensor in self.in_arena]
        updates = [" ".join(self._size.updates(dim)) for dim in self._plan.decided]
        source = "\n".join([self.lines[0], *opening, *self.lines[1:]])
        source = re.sub(r"@(\d+)", lambda m: places[int(m[1])], source)
        return re.sub(r"#(\d+)", lambda m: updates[int(m[1])], source)

    def place(self, tensor: Tensor) -> str:
        if tensor in self.places:
            return self.places[tensor]
        self.uses[-1].append(tensor)
        return f"context->arena + @{self.in_arena.setdefault(tensor, len(self.in_arena))}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)
        self.uses.append([])

    @contextlib.contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def steps(self, steps: Sequence[Step], counter: str = "") -> None:
        for step in steps:
            match step:
                case Run():
                    self._run(step)
                case Decide(dim, value):
                    self._decide(dim, value)
                case Verify(fault, message):
                    self.faults.append(message)
                    self.line(f"TVMOPS_CHECK({len(self.faults)}, {self.place(fault)});")
                case Once(inner):
                    with self.braces(f"if ({counter} == 0)"):
                        self.steps([inner])
                case Choose():
                    self._choose(step)
                case Repeat():
                    with self.braces(""):
                        self._repeat(step, next(self._loops))

    def _run(self, step: Run) -> None:
        function, size, strays = step.function, self._size, dict(step.strays)
        if self._unpolled >= _WORK_BETWEEN_POLLS:
            self.line(f"TVMOPS_POLL(work, {_WORK_BETWEEN_POLLS});")
            self._unpolled = 0
        self._unpolled += greatest(step.work)
        self.strays += strays.values()
        arguments = [
            f"{size(tensor.size)} ? (char *)({place}) : context->arena"
            if tensor in strays
            else place
            for tensor, place in zip(step.buffers, map(self._within, step.buffers, step.offsets))
        ]
        arguments += [f"(void *)(intptr_t){size(atom)}" for atom in function.parameters]
        guard = f"if ({size(step.needed)}) " if least(step.needed) <= 0 else ""
        launch = function.symbol, size(function.tasks), *arguments
        self.line(f"{guard}TVMOPS_RUN({', '.join(launch)});")

    def _decide(self, dim: Dim, value: Tensor) -> None:
        number = self._plan.decided.index(dim)
        entry = f"context->sizes[{len(self._plan.dims) + number}]"
        self.line(f"context->fault = TVMOPS_READ(int64_t, {self.place(value)});")
        self._refuse(
            f"context->fault < {dim.min} || context->fault > {dim.max}",
            f"{self._plan.deciders[number]}the data makes {dim.name!r} {{index}}, "
            f"but it must be from {dim.min} to {dim.max}",
        )
        self.line(f"{entry} = context->fault;")
        self.line(f"if ({entry} > {self._size(dim)}) return TVMOPS_NEEDS_ROOM;")
        self.line(f"#{number}")
        self._undecided.remove(dim)
        for condition in self._plan.conditions:
            if dim in condition.dims and condition.dims.isdisjoint(self._undecided):
                message = f"{condition}, but the data makes {dim.name!r} {{index}}"
                self._refuse(self._size.fails(condition), message)

    def _refuse(self, test: str, message: str) -> None:
        self.faults.append(message)
        self.misfits.append(len(self.faults))
        self.line(f"if ({test}) return {len(self.faults)};")

    def _within(self, tensor: Tensor, offset: int) -> str:
        return f"(char *)({self.place(tensor)}) + {offset}" if offset else self.place(tensor)

    def _copy(self, to: str, source: Tensor) -> None:
        if source.size:
            self.line(f"TVMOPS_COPY({to}, {self.place(source)}, {self._size(source.nbytes)});")

    def _holds(self, condition: Tensor) -> str:
        return f"TVMOPS_READ(uint8_t, {self.place(condition)})"

    def _row(self, whole: Tensor, row: str, nbytes: int) -> str:
        return f"(char *)({self.place(whole)}) + {row} * {self._size(nbytes)}"

    def _choose(self, step: Choose) -> None:
        for head, block in zip((f"if (!{self._holds(step.predicate)})", "else"), step.blocks):
            with self.braces(head):
                self.steps(block.steps)
                for output, result in zip(step.outputs, block.results):
                    if result is not output:
                        self._copy(self.place(output), result)

    def _repeat(self, step: Repeat, number: int) -> None:
        loop, body = step.loop, step.blocks[-1]
        counter, count = f"round{number}", f"count{number}"
        limit = self._size(loop.limit or 0)
        row = f"({count} - 1 - {counter})" if loop.reverse else counter
        updated, emitted = body.results[: loop.carried], body.results[loop.carried :]
        stacks = step.outputs[loop.carried : len(body.results)]

        opening = len(self.uses) - 1
        for n, (carried, start) in enumerate(zip(step.carried, step.starts)):
            self.places[carried] = f"carried{number}_{n}"
            self.line(f"void *{self.places[carried]} = {self.place(start)};")
        for part, sequence in zip(step.rows, step.sequences):
            self.places[part] = self._row(sequence, row, part.nbytes)
        slots = [self._row(stack, row, part.nbytes) for stack, part in zip(stacks, emitted)]
        self._place_results(step, slots, counter)
        self.line(f"int64_t {counter} = 0;")
        if step.count is not None:
            self.line(f"int64_t {count} = TVMOPS_READ(int64_t, {self.place(step.count)});")
            self.line(f"if ({count} > {limit}) {count} = {limit};")
        elif loop.condition is None:
            self.line(f"const int64_t {count} = {limit};")
        inside, earlier = len(self.uses) - 1, set(self.in_arena)

        with self.braces(
            f"for (; {'' if loop.condition else f'{counter} < {count}'}; {counter}++)"
        ):
            if loop.condition is not None:
                self._test(step, counter)
            self.steps(body.steps, counter)
            for slot, part in zip(slots, emitted):
                if self.places.get(part) != slot:
                    self._copy(slot, part)
            # All are read before any is set, as a round may swap them.
            for n, new in enumerate(updated):
                self.line(f"void *const next{number}_{n} = {self.place(new)};")
            for n, carried in enumerate(step.carried):
                self.line(f"{self.places[carried]} = next{number}_{n};")
            work = sum(greatest(inner.work) for inner in walk([step]) if isinstance(inner, Run))
            self.line(f"TVMOPS_POLL(work, {min(work + _WORK_OF_A_ROUND, _MOST_WORK)});")

        for output, carried in zip(step.outputs, step.carried):
            self._copy(self.place(output), carried)
        for stack, part in zip(stacks, emitted):
            if stack in step.padded:
                rest = f"({limit} - {counter}) * {self._size(part.nbytes)}"
                self.line(f"TVMOPS_ZERO({self._row(stack, counter, part.nbytes)}, {rest});")
        if loop.condition is not None:
            self.line(f"TVMOPS_WRITE(int64_t, {self.place(step.outputs[-1])}, {counter});")
        # What existed before the first round must outlast the last.
        self.uses[-1] += [t for use in self.uses[opening:inside] for t in use]
        self.uses[-1] += [t for use in self.uses[inside:] for t in use if t in earlier]

    def _test(self, step: Repeat, counter: str) -> None:
        test, limit = step.blocks[0], step.loop.limit
        self.steps(test.steps, counter)
        self.line(f"if (!{self._holds(test.results[0])}) break;")
        if limit is not None:
            self.faults.append(step.loop.overrun)
            self.overruns.append(len(self.faults))
            self.line(f"if ({counter} == {self._size(limit)}) return {len(self.faults)};")

    def _place_results(self, step: Repeat, slots: list[str], counter: str) -> None:
        """A round computes its results where later rounds read them, so that none is copied.

        That is the row of a stack, or else the next of a ring of buffers.
        """
        body, carried = step.blocks[-1], step.loop.carried
        for inner in (inner for block in step.blocks for inner in block.steps):
            for tensor in writes(inner) if isinstance(inner, Once) else ():
                self.place(tensor)
        fresh = {t for inner in body.steps if not isinstance(inner, Once) for t in writes(inner)}
        for part, slot in zip(body.results[carried:], slots):
            if part in fresh:
                self.places.setdefault(part, slot)
        for new in body.results[:carried]:
            if new in fresh and new not in self.places:
                length, holders = 0, {new}
                while holders:  # a value that is handed on lives for as many more rounds
                    holders = {old for old, t in zip(step.carried, body.results) if t in holders}
                    length += 1
                stride = -(-new.nbytes // ALIGNMENT) * ALIGNMENT
                ring = buffer(f"{new.name}_ring", length * stride, "uint8")
                self.places[new] = self._row(ring, f"(uint64_t){counter} % {length}", stride)
