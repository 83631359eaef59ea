"""What a function captured at one moment, as a value that can be compared and digested."""

import collections
import functools
import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.runtime.torch_tensors import is_tensor, view_of

LARGEST_COMPARED, SAMPLES = 1024, 16
"""Of an array with more elements, so many are compared. Reading all would cost as much as a run."""


class Snapshot:
    """What a walk found. Two are equal if the function must compute the same under both."""

    def __init__(self, tokens: Iterable[Any]) -> None:
        self._tokens = tuple(tokens)
        self._hash = hash(self._tokens)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._tokens == other._tokens

    def digest(self) -> str:
        """The same in every process that runs the same code on the same values."""
        total = hashlib.blake2b(digest_size=8)
        for token in self._tokens:
            total.update(token.content() if isinstance(token, Same) else repr(token).encode())
        return total.hexdigest()


class Same:
    """An object by its identity. It is kept alive, so that no other can take that."""

    def __init__(self, value: Any, has_parts: bool = False) -> None:
        self.value, self.has_parts = value, has_parts

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value

    def content(self) -> bytes:
        value = self.value
        if is_tensor(value) and _is_dense(value):
            value = view_of(value.detach().cpu(), "a captured tensor")
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype}{value.shape}".encode() + value.tobytes()
        return b"" if self.has_parts else re.sub(r"0x[0-9a-f]+", "", repr(value)).encode()


class Equal(Same):
    """An object by its own equality."""

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Equal) and (
            self.value is other.value or (self.value == other.value) is True
        )


def watch_array(array: Any) -> tuple[Any, Callable[[], bool]]:
    """Its state, and a quick test of whether that is still so."""
    describe: Callable[[], Any] = lambda: (array.shape, array.dtype)  # noqa: E731
    view = array
    if is_tensor(array):
        # A write through `.data` or a NumPy view leaves the version as it is.
        readable, counts = _is_dense(array) and array.is_cpu, not array.is_inference()
        steps = _fused_steps() if array.requires_grad else {}
        view = view_of(array.detach(), "a captured tensor") if readable else np.empty(0)

        def describe() -> Any:
            place = (array.data_ptr(), array.shape) if readable else None
            return array.requires_grad, counts and array._version, steps.get(id(array)), place

    step = 1 if view.size <= LARGEST_COMPARED else view.size // SAMPLES | 1
    picked = view.reshape(-1)[::step] if view.flags.c_contiguous else None
    sample = (lambda: view.flat[::step].tobytes()) if picked is None else picked.tobytes
    about, values = describe(), sample()
    # The view of a tensor is read only while its memory is where it was.
    return (about, values), lambda: describe() == about and sample() == values


@functools.cache
def _fused_steps() -> dict[int, int]:
    """Counts each parameter's steps by fused optimizers, which leave its version as it is."""
    steps: dict[int, int] = collections.Counter()

    def count(optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"] if group.get("fused") else ():
                steps[id(parameter)] += 1

    importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(count)
    return steps


def _is_dense(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    known = str(tensor.dtype).removeprefix("torch.") in dtypes.ALL
    odd = torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested
    return known and not odd and tensor.layout is torch.strided
