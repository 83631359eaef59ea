"""The buffers of one TIR function."""

import functools
from typing import Any

from tvm import ir, tirx

from tvmops.core import dtypes
from tvmops.ir.expr import Tensor

STORAGE = {"bool": "int8", "float16": "uint16", "bfloat16": "uint16"}
"""The half types travel as their bits, so copying one never changes it."""


@functools.lru_cache(maxsize=4096)
def int64(value: int) -> Any:
    return tirx.IntImm("int64", value)


def declare(name: str, size: int, dtype: str, scope: str = "global") -> Any:
    """By default TVM would assume 64-byte alignment, which callers' arrays do not have."""
    alignment = 64 if scope == "local" else dtypes.itemsize(dtype)
    return tirx.decl_buffer(
        [int64(size)], dtype, name, scope=scope, data_alignment=alignment, layout=None
    )


def as_pointer(address: Any, dtype: str) -> Any:
    pointer = ir.PointerType(ir.PrimType(dtype), "global")
    return tirx.reinterpret(pointer, tirx.Cast("uint64", address))


class Memory:
    """A buffer that is neither allocated nor placed is an argument, numbered by first use."""

    def __init__(self, table_address: Any) -> None:
        self.arguments: list[Tensor] = []
        self._table = declare("table", 1 << 20, "int64")
        self.declarations = [tirx.DeclBuffer(self._table, data=as_pointer(table_address, "int64"))]
        self.allocations: list[Any] = []
        self._buffers: dict[Tensor, Any] = {}
        self._addresses: dict[Tensor, Any] = {}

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

    def pointer(self, tensor: Tensor, offset: Any) -> Any:
        """By integer arithmetic, because LLVM assumes that indexing stays inside a buffer."""
        self.buffer(tensor)
        distance = tirx.Mul(offset, int64(dtypes.itemsize(tensor.dtype)))
        address = tirx.Add(self._addresses[tensor], distance)
        return as_pointer(address, STORAGE.get(tensor.dtype, tensor.dtype))
