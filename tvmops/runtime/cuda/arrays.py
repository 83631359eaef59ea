"""PyTorch's and CuPy's arrays on a GPU: where they lie, their stream, and how to make more."""

import sys
from collections.abc import Iterable
from typing import Any

from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Spec
from tvmops.runtime.torch_tensors import require_no_derivative

_DLPACK_CUDA = 2
_VECTOR_BYTES = 16


def is_on_gpu(value: Any) -> bool:
    known = getattr(value, "is_cuda", None)  # PyTorch's DLPack methods take microseconds
    if known is None:
        return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA
    return known is True


def target_for(arrays: Iterable[Any]) -> str:
    """Where a call that names no target runs."""
    return "cuda" if any(map(is_on_gpu, arrays)) else "llvm"


def gpu_spec(array: Any) -> Spec:
    return Spec(tuple(array.shape), array.dtype)


class CuPy:
    """Whatever it allocates or copies is on one device, ordered on the caller's current stream."""

    def __init__(self, device: int = 0) -> None:
        self.module, self.device = sys.modules["cupy"], device

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.module.ndarray)

    def stream(self) -> int:
        with self.module.cuda.Device(self.device):
            return int(self.module.cuda.get_current_stream().ptr)

    def device_of(self, array: Any) -> int:
        return int(array.device.id)

    def dtype(self, name: str) -> Any:
        return dtypes.NUMPY[name]

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        with self.module.cuda.Device(self.device):
            return self.module.empty(shape, dtype)

    def from_host(self, array: Any) -> Any:
        with self.module.cuda.Device(self.device):
            return self.module.asarray(array)

    def assign(self, target: Any, source: Any) -> None:
        with self.module.cuda.Device(self.device):
            target[...] = source

    def span(self, array: Any, what: str) -> tuple[int, bool]:
        """The address of its first element, and whether its memory holds just its values."""
        return array.data.ptr, array.flags.c_contiguous

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(array.strides)

    def direct(self, array: Any, what: str) -> int | None:
        """Its address, if a kernel can use it as it is."""
        if (device := self.device_of(array)) != self.device:
            raise BadValue(f"{what} is on GPU {device}, but another array is on GPU {self.device}")
        address, plain = self.span(array, what)
        return address if plain and not address % _VECTOR_BYTES else None


class PyTorch(CuPy):
    def __init__(self, device: int = 0) -> None:
        self.module, self.device = sys.modules["torch"], device
        self._device = self.module.device("cuda", device)

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.module.Tensor) and array.is_cuda

    def stream(self) -> int:
        # What PyTorch's own compiled kernels call. The public way takes several microseconds.
        return int(self.module._C._cuda_getCurrentRawStream(self.device))

    def device_of(self, array: Any) -> int:
        return int(array.get_device())

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def dtype(self, name: str) -> Any:
        return getattr(self.module, name)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.module.empty(shape, dtype=dtype, device=self._device)

    def from_host(self, array: Any) -> Any:
        bits = self.module.tensor(array.ravel().view("uint8"), device=self._device)
        return bits.view(self.dtype(array.dtype.name)).reshape(array.shape)

    def span(self, array: Any, what: str) -> tuple[int, bool]:
        require_no_derivative(array, what)
        return array.data_ptr(), array.is_contiguous() and not array.is_neg()

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(array.stride())


def library_of(array: Any) -> CuPy:
    for name, library in (("torch", PyTorch), ("cupy", CuPy)):
        if name in sys.modules and (found := library()).owns(array):
            return library(found.device_of(array))
    raise BadType(
        f"an array on the GPU must be PyTorch's or CuPy's, not {type(array).__name__}; "
        "torch.from_dlpack and cupy.from_dlpack make one of it without a copy"
    )
