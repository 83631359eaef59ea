"""PyTorch's version of every built-in operator that has one."""

import functools
import importlib

import pytest

# PyTorch draws other random numbers.
WITHOUT_TWIN = {"dropout", "random_normal", "random_uniform"}


@functools.cache
def twins():
    torch = pytest.importorskip("torch")
    found = {"stop_gradient": torch.Tensor.detach}
    found["batch_norm"] = lambda x, mean=None, variance=None, *rest, **attrs: (
        torch.nn.functional.batch_norm(
            x, *(s if s is None else s.detach().clone() for s in (mean, variance)), *rest, **attrs
        )
    )
    for family in ("elementwise", "ordered", "structured"):
        found |= importlib.import_module(f"torch_twins_{family}").TWINS
    # PyTorch's own backward kernels for these two round a constant to float32.
    found["hardsigmoid"] = lambda x: torch.nn.functional.relu6(x + 3) / 6
    found["celu"] = lambda x, alpha=1.0: alpha * torch.nn.functional.elu(x / alpha)
    return found
