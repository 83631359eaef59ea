"""What a custom operator does under `vmap` and under autocast."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tvmops.core.errors import Error
from tvmops.frontends.pytorch.calls import CustomCall
from tvmops.frontends.pytorch.derivatives import Describe, Pack
from tvmops.frontends.pytorch.traces import Traces

AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")
_CAST = {torch.float16, torch.bfloat16, torch.float32}
"""Autocast leaves float64 alone."""


def batching_rule(transformed: Any, describe: Describe, pack: Pack) -> Callable[..., Any]:
    """The whole batch is one call of the operator that runs transforms."""

    def rule(info: Any, dims: Any, *args: Any, **attrs: Any) -> tuple[Any, Any]:
        tensors, text = describe(args, attrs)
        axes = [
            axis for axis, arg in zip(tree_leaves(dims), tree_leaves(args)) if torch.is_tensor(arg)
        ]
        mapped = [n for n, axis in enumerate(axes) if axis is not None]
        tensors = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes)]
        results = transformed(tensors, CustomCall.parse(text).then("vmap", mapped).text())
        return pack(results), pack([0] * len(results))

    return rule


def autocast_kernel(overload: Any, describe: Describe, traces: Traces) -> Callable[..., Any]:
    """Floats stay as they are if the function takes their dtypes, and otherwise become float32."""
    cpu, cuda = (torch.DispatchKeySet(getattr(torch.DispatchKey, key)) for key in AUTOCAST_KEYS)
    taken: dict[Any, bool] = {}

    def takes(tensors: list[Any], text: str) -> bool:
        if (key := (text, *(tensor.dtype for tensor in tensors))) not in taken:
            try:
                traces.for_tensors(tensors, text, traces.snapshot())
            except Error:
                # If the fault is in their shapes, this raises too, and nothing is learnt.
                traces.for_tensors([*map(_widened, tensors)], text, traces.snapshot())
                taken[key] = False
        return taken.setdefault(key, True)

    def kernel(*args: Any, **attrs: Any) -> Any:
        tensors, text = describe(args, attrs)
        found = _CAST.intersection(tensor.dtype for tensor in tensors)
        with torch._C._ExcludeDispatchKeyGuard(cpu | cuda):
            if found - {torch.float32} and not takes(tensors, text):
                args = tree_map_only(torch.Tensor, _widened, args)
            return overload(*args, **attrs)

    return kernel


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype in _CAST else tensor
