"""Refuses code under `torch.compile` that changes what an operator captures.

    self.scale = 2; y = self.op(x)

Dynamo holds such writes back until its graph has run, and reorders those to tensors. It does not
know that the operator reads them, so the operator would see the wrong values.
"""

import contextlib
import itertools
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tvmops.core.errors import Unsupported
from tvmops.graph.captures import Watched, is_plain


class TensorsRead(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Collects the `id` of each tensor that is used. A function reaches more than it reads."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.ids.update(id(x) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x))
        return function(*args, **(kwargs or {}))


def require_no_pending_write(name: str, watched: Watched, tensors: Container[int]) -> None:
    """Dynamo breaks its graph at this error, which applies the writes, unless it must not."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    written = None
    # Dynamo has no public way to ask. This is also what is raised while it is not tracing.
    with contextlib.suppress(AttributeError):
        output = InstructionTranslator.current_tx().output
        # Once it has finished, later writes to attributes are among them, which do no harm.
        earlier = () if output.should_exit else _written_names(output, watched, tensors)
        written = next(itertools.chain(earlier, _written_tensors(output, tensors)), None)
    if written is not None:
        raise Unsupported(
            f"{name} captures {written}, which the compiled code changes; "
            "make it an argument or an attribute of the function"
        )


def _written_names(output: Any, watched: Watched, tensors: Container[int]) -> Iterator[str]:
    effects = output.side_effects
    for identity, variable in effects.id_to_variable.items():
        is_global = type(variable).__name__ == "NewGlobalVariable"
        held = watched.names.get(id(output.global_scope) if is_global else identity, {})
        stored = dict(effects.store_attr_mutations.get(variable, {}))
        if identity in watched.containers and effects.is_modified(variable):
            yield f"a {variable.python_type_name()}"
        elif held and hasattr(variable, "original_items"):
            before = {key.as_python_constant(): v for key, v in variable.original_items.items()}
            now = {key.vt.as_python_constant(): v for key, v in variable.items.items()}
            stored |= {key: new for key, new in now.items() if new is not before.get(key)}
        for key in stored.keys() & held.keys():
            if _differs(held[key], stored[key], tensors):
                yield repr(key)


def _differs(old: Any, new: Any, tensors: Container[int]) -> bool:
    if torch.is_tensor(old):
        return id(old) in tensors
    return not (
        is_plain(old) and new.is_python_constant() and repr(new.as_python_constant()) == repr(old)
    )


def _written_tensors(output: Any, tensors: Container[int]) -> Iterator[str]:
    for identity, variable in output.side_effects.id_to_variable.items():
        if identity in tensors and variable.proxy.node.meta["example_value"]._version:
            yield f"the tensor {variable.source.name}"
