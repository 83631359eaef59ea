"""An array that carries its layout."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvmops.core.errors import BadIndex, BadType, BadValue
from tvmops.core.layouts import Layout, as_layout
from tvmops.core.limits import require_memory
from tvmops.core.spec import Shape, Spec, as_shape, show_shape
from tvmops.runtime.arrays import Array, CarriesLayout, aligned_empty, as_numpy
from tvmops.runtime.torch_tensors import note_write


@dataclass(frozen=True, eq=False, repr=False)
class BlockedArray(CarriesLayout):
    """Memory in a layout such as nChw8c, which operators and programs read and write as `shape`.

    Make one with `to_layout` or `wrap`. `reshape` and indexing the first axis give views, which
    keep the memory as it is.

    Attributes:
        data: the memory, with an axis for each of the layout's axes and blocks.
        layout, stored_shape: `data` holds an array of `stored_shape` in `layout`.
        shape, dtype: what it stands for.
    """

    data: Array
    layout: Layout
    stored_shape: Shape
    shape: Shape
    _start: int = 0

    @staticmethod
    def wrap(data: Any, layout: Layout | str, shape: Shape) -> BlockedArray:
        """Memory that holds an array of `shape` in `layout` already. It is not copied."""
        data = as_numpy(data, "the memory", lasting=True)
        layout, shape = as_layout(layout), as_shape(shape)
        stored = layout.stored_shape(shape)
        if data.shape not in (stored, (math.prod(stored),)):
            raise BadValue(
                f"{show_shape(shape)} in {layout.name} is stored as {show_shape(stored)}, "
                f"not {show_shape(data.shape)}"
            )
        return BlockedArray(data.reshape(stored), layout, shape, shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.data.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> Array:
        """A row-major copy, which is read-only if the memory is."""
        plain = self._whole().reshape(-1)[self._start : self._start + self.size].reshape(self.shape)
        plain.flags.writeable = self.data.flags.writeable
        return plain

    def assign(self, values: Any) -> None:
        """Overwrite the elements. Padding becomes zero."""
        values = as_numpy(values, "the values")
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            given = Spec(values.shape, values.dtype)
            raise BadValue(f"the values must be {Spec(self.shape, self.dtype)}, not {given}")
        if not self.data.flags.writeable:
            raise BadValue("the array is read-only")
        if self.size < math.prod(self.stored_shape):
            part, values = values, self._whole()
            values.reshape(-1)[self._start : self._start + self.size] = part.reshape(-1)
        padded = np.zeros(self.layout.padded_shape(self.stored_shape), self.dtype)
        padded[tuple(map(slice, self.stored_shape))] = values.reshape(self.stored_shape)
        split = self.data.transpose(self.layout.logical_order())
        note_write(self.data)
        split[...] = padded.reshape(split.shape)

    def reshape(self, *shape: Any) -> BlockedArray:
        """A view of the same elements, in row-major order, under another shape."""
        try:
            new = np.broadcast_to(0, self.size).reshape(*shape).shape
        except (TypeError, ValueError):
            raise BadValue(f"cannot reshape {show_shape(self.shape)} to {shape}") from None
        return replace(self, shape=new)

    def __getitem__(self, index: int | slice) -> BlockedArray:
        if not self.shape or not (isinstance(index, slice) or hasattr(index, "__index__")):
            raise BadType(f"only the first axis can be indexed, not with {index!r}; use numpy()")
        rows, row = range(self.shape[0]), math.prod(self.shape[1:])
        if isinstance(index, slice):
            if rows[index].step != 1:
                raise BadValue("a slice of a blocked array has no step; use numpy()")
            first, shape = rows[index].start, (len(rows[index]), *self.shape[1:])
        elif -len(rows) <= operator.index(index) < len(rows):
            first, shape = rows[index], self.shape[1:]
        else:
            raise BadIndex(f"index {index} is out of range for {len(rows)} items")
        return replace(self, shape=shape, _start=self._start + first * row)._narrowed()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise BadValue("a blocked array cannot be read as a plain one without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.data.__dlpack_device__()

    def __repr__(self) -> str:
        stored = f"{show_shape(self.stored_shape)} in {self.layout.name}"
        return f"<BlockedArray {Spec(self.shape, self.dtype)}, stored as {stored}>"

    def _whole(self) -> Array:
        split = self.data.transpose(self.layout.logical_order())
        padded = split.reshape(self.layout.padded_shape(self.stored_shape))
        return padded[tuple(map(slice, self.stored_shape))].copy()

    def _narrowed(self) -> BlockedArray:
        """Without the outermost items that it does not reach, so that a write leaves them alone."""
        item = math.prod(self.stored_shape[1:])
        if self.layout.order[0] or self.layout.block_of(0) > 1 or not item:
            return self
        first, last = self._start // item, -(-(self._start + self.size) // item)
        stored = (last - first, *self.stored_shape[1:])
        start = self._start - first * item
        return BlockedArray(self.data[first:last], self.layout, stored, self.shape, start)


def to_layout(array: Any, layout: Layout | str) -> BlockedArray:
    """A copy of any array, also a blocked one, in `layout`: "nhwc", "nChw8c", "OIhw16i16o", ..."""
    plain, layout = as_numpy(array, "the array"), as_layout(layout)
    stored = Spec(layout.stored_shape(plain.shape), plain.dtype)
    require_memory(stored.nbytes, f"an array in {layout.name}")
    made = BlockedArray.wrap(aligned_empty(stored.shape, plain.dtype), layout, plain.shape)
    made.assign(plain)
    return made
