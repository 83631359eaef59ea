"""Arrays in and out. Whatever the caller's library, a program sees NumPy views of its memory."""

import ctypes
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Spec
from tvmops.runtime.torch_tensors import is_tensor, lasting_view_of, view_of

Array = np.ndarray[Any, Any]
ALIGNMENT = 64
_BYTE = np.dtype("uint8")
_DLPACK_CPU = 1
_ELSEWHERE = "copy it to the CPU first, or compile for the target 'cuda'"


class CarriesLayout(ABC):
    """An array that is not stored row-major. A program reads a copy, and assigns what it writes."""

    @abstractmethod
    def numpy(self) -> Array: ...

    @abstractmethod
    def assign(self, values: Any) -> None: ...


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or isinstance(value, np.generic)


def as_numpy(value: Any, what: str, lasting: bool = False) -> Array:
    """A view of any DLPack array in host memory. Only a `lasting` one may outlive the call."""
    if isinstance(value, np.ma.MaskedArray):
        raise BadType(f"{what} is a masked array, and its mask would be ignored; use filled()")
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if isinstance(value, CarriesLayout):
        return value.numpy()
    if not is_array(value):
        raise BadType(
            f"{what} must be an array (NumPy, PyTorch, DLPack), not {type(value).__name__}"
        )
    try:
        if is_tensor(value):
            return (lasting_view_of if lasting else view_of)(value, what)
        if value.__dlpack_device__()[0] != _DLPACK_CPU:
            raise BadValue(f"{what} is not in the CPU's memory; {_ELSEWHERE}")
        return np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise BadType(f"{what} cannot be read through DLPack: {error}") from error


def spec_of(array: Any) -> Spec:
    return Spec(array.shape, array.dtype)


def wrapper_for(values: Any) -> Callable[[Array], Any] | None:
    """What turns a result into the kind of array that came in; None for NumPy and PyTorch."""
    for value in values:
        if is_tensor(value):
            return None
        if not isinstance(value, np.ndarray | np.generic) and hasattr(value, "__array_namespace__"):
            return value.__array_namespace__().from_dlpack  # type: ignore[no-any-return]
    return None


def exportable(array: Array) -> Array:
    """The elements of `array` in row-major order, as something that DLPack accepts.

    It copies only if they are not contiguous. NumPy will not export read-only memory, dtypes
    that it does not know, or strides that are not whole elements, so this is a view of bytes.
    """
    array = np.ascontiguousarray(array)
    interface = {"data": (array.ctypes.data, False), "shape": (array.nbytes,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """An array that starts on a cache line, so that no vector straddles two."""
    block = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, _BYTE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))  # `.ctypes` is slower
    return np.ndarray(shape, dtype, block, -address % ALIGNMENT)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Its pages take no memory until they are written. NumPy's own may be huge pages."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE))


def frozen_copy(array: Array) -> Array:
    """A contiguous, read-only snapshot."""
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    copy.flags.writeable = False
    return copy
