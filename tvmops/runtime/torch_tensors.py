"""PyTorch's tensors as inputs and results, within what its autograd and its allocator expect.

`Tensor.numpy` and `torch.from_numpy` both leave a storage that can never be resized, so memory is
exchanged through DLPack. PyTorch is only ever looked up: whoever passes a tensor has imported it.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, LostGradient
from tvmops.core.imports import import_without_torch

_SMALL_ELEMENTS = 1024


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def in_forward_mode() -> bool:
    """Whether any tensor can have a tangent. Asking each would cost a microsecond."""
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


def require_no_derivative(tensor: Any, what: str) -> None:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise LostGradient(
            f"{what} requires a gradient, which would be lost; detach it or use to_torch"
        )
    if in_forward_mode() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise LostGradient(f"{what} has a tangent, which would be lost; detach it or use to_torch")


def view_of(tensor: Any, what: str) -> np.ndarray[Any, Any]:
    """Valid until the tensor is resized."""
    torch = sys.modules["torch"]
    if tensor.requires_grad or in_forward_mode():
        require_no_derivative(tensor, what)
        tensor = tensor.detach()
    if not tensor.is_cpu:
        raise BadValue(
            f"{what} is on device {tensor.device}; "
            "copy it to the CPU first, or compile for the target 'cuda'"
        )
    if not has_memory(tensor) and tensor.numel():
        raise BadType(
            f"{what} has no dense memory of its own, as under torch.func and torch.export, "
            "or if it is sparse; make it an argument of what to_torch gives, or convert it"
        )
    if tensor.is_neg():  # DLPack ignores the bit by which PyTorch marks a view as negated
        tensor = tensor.resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return view_of(tensor.view(torch.int16), what).view(dtypes.NUMPY["bfloat16"])
    # A subclass may have no memory of its own, which PyTorch's slower way finds out.
    return np.from_dlpack(_exchange()(tensor) if type(tensor) is torch.Tensor else tensor)


def lasting_view_of(tensor: Any, what: str) -> np.ndarray[Any, Any]:
    """A view that is kept. PyTorch then refuses to resize the storage from under it."""
    dtype: np.dtype[np.generic] = view_of(tensor, what).dtype
    bits = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
    pinned: np.ndarray[Any, Any] = tensor.detach().resolve_neg().view(bits).numpy()
    return pinned.view(dtype)


def are_ordinary(values: Iterable[Any]) -> bool:
    """Whether the tensors among them can go to tvm-ffi as they are. It is quicker than a view."""
    kind = sys.modules["torch"].Tensor
    for value in values:
        if type(value) is not np.ndarray and not (
            type(value) is kind
            and value.is_cpu
            and not value.requires_grad
            and has_memory(value)
            and value.is_contiguous()
            and not value.is_neg()
        ):
            return False
    return not in_forward_mode()


def new_tensor(shape: tuple[int, ...], dtype: str) -> Any:
    return _prototype(dtype).new_empty(shape)


def tensor_maker(shape: tuple[int, ...], dtype: str) -> Callable[[], Any]:
    """For many calls. `empty_like` is quickest, where a prototype is small enough to keep."""
    if math.prod(shape) > _SMALL_ELEMENTS:
        return functools.partial(_prototype(dtype).new_empty, shape)
    return functools.partial(sys.modules["torch"].empty_like, new_tensor(shape, dtype))


def note_write(written: Any) -> None:
    """Tells autograd of a write to a tensor, or to the one behind a lasting view."""
    while isinstance(written, np.ndarray):
        written = written.base
    if is_tensor(written):
        sys.modules["torch"].autograd.graph.increment_version(written)


def has_memory(tensor: Any) -> bool:
    try:
        return bool(tensor.data_ptr())
    except RuntimeError:
        return False


@functools.cache
def _exchange() -> Any:
    """Several times quicker than `Tensor.__dlpack__`."""
    return import_without_torch("tvm_ffi").from_dlpack


@functools.cache
def _prototype(dtype: str) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
