"""Writes the C function that runs a graph's steps.

The source holds only numbers and our own symbols. It moves pointers and counts rounds, but touches
what a buffer holds only through the macros of host.h, so buffers may be in a device's memory.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence

from tvmops.compiler.linking.arena import plan_arena
from tvmops.compiler.planning.steps import Choose, Once, Repeat, Run, Step, Verify, walk, writes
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
    run: Tensor | None = None,
) -> tuple[str, Entry]:
    """Its source, and what it needs to run. `run` gets the context's `salt` and `run`."""
    places = {tensor: f"context->constants[{n}]" for n, tensor in enumerate(constants)}
    writer = _Writer(places | {tensor: f"io[{n}]" for n, tensor in enumerate(io)})
    with writer.braces(f"TVMOPS_ENTRY({symbol})"):
        writer.line("__attribute__((unused)) int64_t work = 0;")
        if run is not None:
            writer.line(f"TVMOPS_WRITE(int64_t, {writer.place(run)}, context->salt);")
            writer.line(f"TVMOPS_WRITE(int64_t, {writer.place(run)} + 8, context->run);")
        writer.steps(steps)
        writer.line("return 0;")
    offsets, arena_bytes = plan_arena(writer.uses)
    functions = [step.function for step in walk(steps) if isinstance(step, Run)]
    lines = [f"TVMOPS_KERNEL({name});" for name in dict.fromkeys(f.symbol for f in functions)]
    in_arena = list(writer.in_arena)
    source = re.sub(
        r"@(\d+)", lambda m: str(offsets[in_arena[int(m[1])]]), "\n".join([*lines, *writer.lines])
    )
    scratch_bytes = max((function.scratch_bytes for function in functions), default=0)
    faults, overruns = tuple(writer.faults), tuple(writer.overruns)
    return f"{source}\n", Entry(symbol, arena_bytes, scratch_bytes, faults, overruns)


class _Writer:
    """A buffer without a place goes in the arena, and `@n` stands for the offset of the nth."""

    def __init__(self, places: dict[Tensor, str]) -> None:
        self.places = places
        self.lines: list[str] = []
        self.uses: list[list[Tensor]] = [[]]
        self.in_arena: dict[Tensor, int] = {}
        self.faults: list[str] = []
        self.overruns: list[int] = []
        self._depth, self._loops = 0, itertools.count()
        self._unpolled = 0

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
                case Run(function):
                    if self._unpolled >= _WORK_BETWEEN_POLLS:
                        self.line(f"TVMOPS_POLL(work, {_WORK_BETWEEN_POLLS});")
                        self._unpolled = 0
                    self._unpolled += step.work
                    arguments = ", ".join(map(self._within, step.buffers, step.offsets))
                    self.line(f"TVMOPS_RUN({function.symbol}, {function.tasks}, {arguments});")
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

    def _within(self, tensor: Tensor, offset: int) -> str:
        return f"(char *)({self.place(tensor)}) + {offset}" if offset else self.place(tensor)

    def _copy(self, to: str, source: Tensor) -> None:
        if source.size:
            self.line(f"TVMOPS_COPY({to}, {self.place(source)}, {source.nbytes});")

    def _holds(self, condition: Tensor) -> str:
        return f"TVMOPS_READ(uint8_t, {self.place(condition)})"

    def _row(self, whole: Tensor, row: str, nbytes: int) -> str:
        return f"(char *)({self.place(whole)}) + {row} * {nbytes}"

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
            self.line(f"if ({count} > {loop.limit}) {count} = {loop.limit};")
        elif loop.condition is None:
            self.line(f"const int64_t {count} = {loop.limit};")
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
            work = sum(inner.work for inner in walk([step]) if isinstance(inner, Run))
            self.line(f"TVMOPS_POLL(work, {min(work + _WORK_OF_A_ROUND, _MOST_WORK)});")

        for output, carried in zip(step.outputs, step.carried):
            self._copy(self.place(output), carried)
        for stack, part in zip(stacks, emitted):
            if stack in step.padded:
                rest = f"({loop.limit} - {counter}) * {part.nbytes}"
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
            self.line(f"if ({counter} == {limit}) return {len(self.faults)};")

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
