"""`to_torch`: an operator or a traceable function as a PyTorch custom operator."""

import importlib.util
from collections.abc import Callable
from typing import Any

from tvmops.core.errors import BadType, Unavailable


def to_torch(
    function: Callable[..., Any], *, outputs: int | None = None, dynamic: bool | None = None
) -> Any:
    """A `torch.library` custom operator, with autograd to any order, that runs `function`.

    Tensors are positional and attributes keyword-only, as for an operator. Contiguous tensors are
    not copied. It works under `torch.func`, autocast, `torch.compile` and `torch.export`.

    Args:
        outputs: how many tensors it returns. PyTorch must know that beforehand. By default it is
            what the return annotation says: a list for a tuple, and otherwise one tensor.
        dynamic: by default an axis is opened once it has had a second size, so that one more
            program serves the rest. True opens every axis at once. False compiles for each shape.
    """
    if dynamic is not None and not isinstance(dynamic, bool):
        raise BadType(f"dynamic must be True, False or None, not {dynamic!r}")
    if not callable(function):
        raise BadType(f"to_torch needs an operator or a function, not {type(function).__name__}")
    if importlib.util.find_spec("torch") is None:
        raise Unavailable("to_torch needs PyTorch: pip install torch")
    from tvmops.frontends.pytorch.custom_op import custom_op

    return custom_op(function, outputs, dynamic)


to_torch.__module__ = "tvmops"  # the name under which a pickled model finds it in every release
