"""Writes one phase of a kernel as TIR, statement by statement.

An expression that depends on `lane(n)` is a vector of n lanes. So a template vectorises an axis by
substituting `start + lane(n)` for it, and a ragged edge is only a narrower vector. The edge of an
open extent is a whole vector whose last lanes are `masked` off.
"""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import ir, tirx

from tvmops.core import dtypes
from tvmops.core.dims.size import at_most, is_open, maximum
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import buffer
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import FALSE, TRUE, call, select
from tvmops.runtime.arrays import ALIGNMENT
from tvmops.schedules.emit.legalize import legalize
from tvmops.schedules.emit.memory import Memory, int64
from tvmops.schedules.emit.translate import Translator, lane, lane_of
from tvmops.schedules.template import Machine, Phase

_MASKING_BYTES = 64
"""Narrower vectors have no masked store, or one that takes AMD's cores some 40 cycles."""


class Builder:
    def __init__(self, machine: Machine, tasks: int = 1) -> None:
        self.machine, self.tasks = machine, tasks
        self.task = ix.axis("task", tasks)
        self._parameters = [ir.Var(name, "int64") for name in ("args", "scratch", "task")]
        self._variables: dict[Expr, Any] = {self.task: self._parameters[2]}
        self._memory = Memory(self._parameters[0])
        self._blocks: list[list[Any]] = [[]]
        self._scratch_bytes = 0
        self._names = 0
        self._active: Expr | None = None

    def finish(self, writes: Tensor) -> Phase:
        body = _sequence([*self._memory.prologue(), *self._blocks[0]])
        function = tirx.PrimFunc(self._parameters, body, ir.PrimType("int32"))
        buffers, parameters = tuple(self._memory.arguments), tuple(self._memory.parameters)
        return Phase(
            function, buffers, writes, self.tasks, self._scratch_bytes, parameters=parameters
        )

    def local(self, size: int, dtype: str) -> Tensor:
        """A small array on the stack. If every index of it is constant, it lives in registers."""
        made = buffer(self._name("local"), operator.index(size), dtype)
        self._memory.allocate(made)
        return made

    def scratch(self, size: int, dtype: str) -> Tensor:
        """An array in the thread's part of the arena. It lasts for one task."""
        return self.shared_scratch([buffer("", size, dtype)])[0]

    def shared_scratch(self, like: Sequence[Tensor]) -> list[Tensor]:
        """Arrays that take turns in one place. They must be written inside `run`, or LLVM would
        take them to be apart."""
        made = [buffer(self._name("scratch"), each.size, each.dtype) for each in like]
        for each in made:
            self._memory.place(
                each, tirx.Add(self._parameters[1], self._memory.size(self._scratch_bytes))
            )
        nbytes = functools.reduce(maximum, (each.nbytes for each in made))
        self._scratch_bytes += -(-nbytes // ALIGNMENT) * ALIGNMENT
        return made

    def run(self, phase: Phase, places: Mapping[Tensor, Expr], scratch: Tensor) -> None:
        """All tasks of another phase. Its buffers start at the loads in `places`, or are ours."""
        table = self.scratch(len(phase.buffers), "int64")
        for n, tensor in enumerate(phase.buffers):
            start = places.get(tensor, tensor[0])
            offset = self._scalar(start.args[0] * dtypes.itemsize(tensor.dtype))
            address = tirx.Add(self._memory.address(start.value), offset)
            self._blocks[-1].append(
                tirx.BufferStore(self._memory.buffer(table), address, [int64(n)])
            )
        with self.loop(phase.tasks) as task, self.microkernel():
            given = *map(self._memory.address, (table, scratch)), self._scalar(task)
            self._blocks[-1] += [*map(tirx.Bind, phase.function.params, given), phase.function.body]

    @contextmanager
    def loop(self, count: Expr | int, rolled: bool = False) -> Iterator[Expr]:
        """`rolled` hides the count from LLVM, which would unroll a short loop whole.

        A microkernel does not hide it, and TVM passes no annotation of a loop on to LLVM.
        """
        count = ix.index(count)
        extent = self._scalar(count)
        if rolled:
            extent = tirx.Add(extent, tirx.RShift(self._parameters[2], int64(48)))  # adds 0
        counter, variable = self._axis(count.hi)
        self._blocks.append([])
        yield counter
        body = _sequence(self._blocks.pop())
        if is_open(count.hi) or count.hi > 1:
            body = tirx.For(variable, int64(0), extent, tirx.ForKind.SERIAL, body)
        elif not at_most(1, count.lo):
            body = tirx.IfThenElse(tirx.LT(int64(0), extent), body, None)
        self._blocks[-1].append(body)

    @contextmanager
    def share(self, total: int, part: Expr | None = None, parts: int = 0) -> Iterator[Expr]:
        """A loop over one of `parts` even shares of `total` items; by default this task's."""
        part, parts = (self.task, self.tasks) if part is None else (part, parts)
        first, last = part * total // parts, (part + 1) * total // parts
        count = call("min", last - first, -(-total // parts))
        if is_open(parts) or (is_open(total) and parts > 1):
            first = self.narrow(first, total + 1)
            count = self.narrow(last - first, -(-total // parts) + 1)
        with self.loop(count) as step:
            yield self.narrow(first + step, total)

    @contextmanager
    def masked(self, count: Expr, lanes: int) -> Iterator[None]:
        """Vectors in here touch memory in only their first `count` lanes, of which there is one.

        Locals are read and written whole, and the other lanes hold junk.
        """
        assert self._active is None
        self._active = self.narrow(call("min", count, lanes) - 1, lanes) + 1
        yield
        self._active = None

    def where_active(self, value: Expr, otherwise: Expr) -> Expr:
        """For what must not take in the junk of lanes that are masked off."""
        found = lane_of(otherwise)
        if self._active is None or found is None:
            return value
        return select(found < self._active, value, otherwise)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        test = self._scalar(condition)
        self._blocks.append([])
        yield
        body = _sequence(self._blocks.pop())
        self._blocks[-1].append(tirx.IfThenElse(test, body, None))

    @contextmanager
    def microkernel(self) -> Iterator[None]:
        """A function that is not inlined, and so has all registers to itself, and its own locals.

        Inlined, the register tile of Winograd's weight gradient is spilled on AVX-512, as LLVM
        keeps the constants of outer loops alive through it.
        """
        # TVM marks the function `noinline` only if it takes one of the caller's locals.
        flag = self.local(1, "bool")
        outer, self._memory.allocations = self._memory.allocations, []
        self._blocks.append([])
        self.store(flag, 0, TRUE)
        yield
        body = _sequence([*self._memory.allocations, *self._blocks.pop()])
        self._memory.allocations, name = outer, ir.StringImm(self._name("microkernel"))
        self._blocks[-1].append(tirx.AttrStmt(0, "compute_scope", name, body))
        # LLVM refuses the module unless a statement takes TVM's debug location back to the caller.
        self.store(flag, 0, FALSE)

    def cases(self, condition: Expr) -> Iterator[bool]:
        """Yields True inside `if condition`, then False inside `else`, if each can occur."""
        if condition.op == "const":
            yield condition.value
            return
        yield from self._either(self._scalar(condition))

    def coinciding(self, first: Tensor, second: Tensor) -> Iterator[bool]:
        """Like `cases`, for whether two arguments start at one address."""
        yield from self._either(tirx.EQ(*map(self._memory.address, (first, second))))

    def _either(self, test: Any) -> Iterator[bool]:
        bodies = []
        for holds in (True, False):
            self._blocks.append([])
            yield holds
            bodies.append(_sequence(self._blocks.pop()))
        self._blocks[-1].append(tirx.IfThenElse(test, *bodies))

    def tile(self, number: Expr, extent: int, step: int) -> Iterator[tuple[Expr, int]]:
        """The start and size of a tile: once for a full tile, and once for the ragged last one."""
        full = extent // step
        for whole in self.cases(ix.index(0) < 1 if extent % step == 0 else number < full):
            if whole:
                yield self.narrow(number, full) * step, step
            else:
                yield ix.index(full * step), operator.index(extent % step)

    def pieces(
        self, number: Expr, extent: int, step: int, sizes: Sequence[int] = (1,)
    ) -> Iterator[tuple[Expr, int]]:
        """Like `tile`, but an open ragged end is cut into pieces of `sizes`, the last being 1."""
        if not is_open(extent % step):
            yield from self.tile(number, extent, step)
            return
        for whole in self.cases(number < extent // step):
            if whole:
                yield self.narrow(number, extent // step) * step, step
                continue
            left = self.narrow(ix.index(extent % step), step)
            for size in sizes:
                with self.loop(left // size) as n:
                    yield self.narrow(extent - left + n * size, extent - size + 1), size
                left = self.narrow(left % size, size)

    def narrow(self, value: Expr, extent: int) -> Expr:
        """`value`, which is known here to lie from 0 up to `extent`."""
        if value.op in ("axis", "const") and ix.lies_within(value, extent):
            return value
        computed = self._scalar(value)
        narrowed, variable = self._axis(extent)
        self._blocks[-1].append(tirx.Bind(variable, computed))
        return narrowed

    def store(self, target: Tensor, offset: Expr | int, value: Expr) -> None:
        offset = ix.index(offset)
        slot = lane_of(offset)
        assert value.dtype == target.dtype and lane_of(value) in (None, slot)
        if slot is not None and ix.stride_along(offset, slot) != 1:
            staged = self.local(slot.extent, value.dtype)
            self.store(staged, slot, value)
            for n in range(slot.extent):
                for _ in filter(
                    None, self.cases(TRUE if self._active is None else n < self._active)
                ):
                    self.store(target, substitute(offset, {slot: ix.index(n)}), staged[n])
            return
        in_part = self._active is not None and not self._memory.is_local(target)
        if slot is not None and in_part and self.machine.cpu.vector_bytes < _MASKING_BYTES:
            self._store_active(target, substitute(offset, {slot: ix.index(0)}), slot, value)
            return
        value = legalize(value, self.machine.cpu)
        translator = self._translator(value, offset)
        self._blocks[-1].append(translator.store(target, offset, value))

    def _store_active(self, target: Tensor, start: Expr, slot: Expr, value: Expr) -> None:
        """The whole vector if all lanes are active, or a piece for each bit of their count."""
        staged, active, lanes = self.local(slot.extent, value.dtype), self._active, slot.extent
        assert active is not None
        self.store(staged, slot, value)
        self._active, start = None, self.narrow(start, target.size)
        for whole in self.cases(active >= lanes):
            if whole:
                self.store(target, start + slot, staged[slot])
                continue
            for size in (1 << n for n in range((lanes - 1).bit_length())):
                with self.when((active // size % 2).equals(1)):
                    piece = self.narrow(active // (2 * size) * 2 * size, lanes) + lane(size)
                    self.store(target, start + piece, staged[piece])
        self._active = active

    def prefetch(self, source: Tensor, offset: Expr, level: int = 2) -> None:
        """Ask for a line in the cache of that level. The offset may be out of range."""
        pointer = self._memory.pointer(source, self._scalar(offset))
        request = tirx.call_llvm_intrin("void", "llvm.prefetch", pointer, 0, 4 - level, 1)
        self._blocks[-1].append(tirx.Evaluate(request))

    def _scalar(self, expr: Expr) -> Any:
        expr = legalize(expr, self.machine.cpu)
        return self._translator(expr).value(expr)

    def _translator(self, *roots: Expr) -> Translator:
        return Translator(roots, self._variables, self._memory, self._blocks[-1], self._active)

    def _name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def _axis(self, extent: int) -> tuple[Expr, Any]:
        name = self._name("v")
        axis, variable = ix.axis(name, extent), ir.Var(name, "int64")
        self._variables[axis] = variable
        return axis, variable


def _sequence(statements: list[Any]) -> Any:
    flat = [s for statement in statements for s in tirx.stmt_list(statement)]
    if len(flat) < 2:
        return flat[0] if flat else tirx.Evaluate(int64(0))
    return tirx.SeqStmt(flat)
