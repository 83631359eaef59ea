"""`to_torch`: an operator or a traceable function as a PyTorch custom operator."""

import importlib.util
from collections.abc import Callable
from typing import Any

from tvmops.core.errors import Unavailable


def to_torch(function: Callable[..., Any], *, outputs: int | None = None) -> Any:
    """A `torch.library` custom operator, with autograd to any order, that runs `function`.

    Tensors are positional and attributes keyword-only, as for an operator. Contiguous tensors are
    not copied. It works in forward mode, and under `torch.compile`, which then specialises on its
    shapes.

    Args:
        outputs: how many tensors it returns. PyTorch must know that beforehand. By default it is
            what the return annotation says: a list for a tuple, and otherwise one tensor.
    """
    if importlib.util.find_spec("torch") is None:
        raise Unavailable("to_torch needs PyTorch: pip install torch")
    from tvmops.frontends.pytorch.custom_op import custom_op

    return custom_op(function, outputs)
