"""The buffers of one TIR function."""

import functools
from typing import Any

from tvm import ir, tirx

from tvmops.core import dtypes
from tvmops.core.dims.size import Size, is_open
from tvmops.core.limits import MAX_ELEMENTS
from tvmops.ir.expr import Tensor

STORAGE = {"bool": "int8", "float16": "uint16", "bfloat16": "uint16"}
"""The half types travel as their bits, so copying one never changes it."""


NUMBER = Tensor.leaf("number", (1,), "int64")
"""An argument that no phase changes, and that is therefore read once, on entry."""


@functools.lru_cache(maxsize=4096)
def int64(value: int) -> Any:
    return tirx.IntImm("int64", value)


def declare(name: str, size: int, dtype: str, scope: str = "global") -> Any:
    """By default TVM would assume 64-byte alignment, which callers' arrays do not have."""
    alignment = 64 if scope == "local" else dtypes.itemsize(dtype)
    return tirx.decl_buffer(
        [int64(MAX_ELEMENTS if is_open(size) else size)],
        dtype,
        name,
        scope=scope,
        data_alignment=alignment,
        layout=None,
    )


def as_pointer(address: Any, dtype: str) -> Any:
    pointer = ir.PointerType(ir.PrimType(dtype), "global")
    return tirx.reinterpret(pointer, tirx.Cast("uint64", address))


class Memory:
    """A buffer that is neither allocated nor placed is an argument, numbered by first use."""

    def __init__(self, table_address: Any) -> None:
        self.arguments: list[Tensor] = []
        self._table = declare("table", 1 << 20, "int64")
        self._opening = tirx.DeclBuffer(self._table, data=as_pointer(table_address, "int64"))
        self.declarations: list[Any] = []
        self.parameters: dict[Size, Any] = {}
        self.allocations: list[Any] = []
        self._buffers: dict[Tensor, Any] = {}
        self._addresses: dict[Tensor, Any] = {}
        self._number: Any = None

    def prologue(self) -> list[Any]:
        """Once all is written: the parameters follow the arguments in the table."""
        parameters = [
            tirx.Bind(variable, tirx.BufferLoad(self._table, [int64(n)]))
            for n, variable in enumerate(self.parameters.values(), len(self.arguments))
        ]
        return [self._opening, *parameters, *self.declarations, *self.allocations]

    def size(self, size: int) -> Any:
        """The host function has worked out an open size's atoms."""
        if not isinstance(size, Size):
            return int64(size)
        if size.op != "sum":
            return self.parameters.setdefault(size, ir.Var(f"size{len(self.parameters)}", "int64"))
        terms = (
            functools.reduce(
                tirx.Mul, map(self.size, (*monomial, c) if c != 1 else monomial or (1,))
            )
            for monomial, c in size.terms.items()
        )
        return functools.reduce(tirx.Add, terms)

    def is_local(self, tensor: Tensor) -> bool:
        return tensor in self._buffers and tensor not in self._addresses

    def allocate(self, tensor: Tensor) -> None:
        dtype = STORAGE.get(tensor.dtype, tensor.dtype)
        self._buffers[tensor] = declare(tensor.name, tensor.size, dtype, "local")
        self.allocations.append(tirx.AllocBuffer(self._buffers[tensor]))

    def cell(self, dtype: str) -> Any:
        """Room on the stack for one scalar or vector."""
        made = declare("cell", 1, dtype, "local")
        self.allocations.append(tirx.AllocBuffer(made))
        return made

    def place(self, tensor: Tensor, address: Any) -> None:
        dtype = STORAGE.get(tensor.dtype, tensor.dtype)
        variable = self._addresses[tensor] = ir.Var(f"{tensor.name}_address", "int64")
        self._buffers[tensor] = declare(tensor.name, tensor.size, dtype)
        self.declarations.append(tirx.Bind(variable, address))
        self.declarations.append(
            tirx.DeclBuffer(self._buffers[tensor], data=as_pointer(variable, dtype))
        )

    def buffer(self, tensor: Tensor) -> Any:
        if tensor not in self._buffers:
            self.place(tensor, tirx.BufferLoad(self._table, [int64(len(self.arguments))]))
            self.arguments.append(tensor)
        return self._buffers[tensor]

    def number(self) -> Any:
        if self._number is None:
            self._number, source = ir.Var("number", "int64"), self.buffer(NUMBER)
            self.declarations.append(tirx.Bind(self._number, tirx.BufferLoad(source, [int64(0)])))
        return self._number

    def address(self, tensor: Tensor) -> Any:
        self.buffer(tensor)
        return self._addresses[tensor]

    def pointer(self, tensor: Tensor, offset: Any) -> Any:
        """By integer arithmetic, because LLVM assumes that indexing stays inside a buffer."""
        distance = tirx.Mul(offset, int64(dtypes.itemsize(tensor.dtype)))
        address = tirx.Add(self.address(tensor), distance)
        return as_pointer(address, STORAGE.get(tensor.dtype, tensor.dtype))
