"""Refuses code under `torch.compile` that changes what an operator captures.

    self.scale = 2; y = self.op(x)

Dynamo holds such writes back until its graph has run, and reorders those to tensors. It does not
know that the operator reads them, so the operator would see the wrong values.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from tvmops.core.errors import Unsupported
from tvmops.graph.captures import Watched


def require_no_pending_write(name: str, watched: Watched) -> None:
    """Dynamo breaks its graph at this error, which applies the writes, unless it must not."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    written = None
    # Dynamo has no public way to ask. The first is also what is raised while it is not tracing.
    with contextlib.suppress(AttributeError):
        output = InstructionTranslator.current_tx().output
        # Once it has finished, later writes to attributes are among them, which do no harm.
        earlier = () if output.should_exit else _written_names(output.side_effects, watched)
        written = next(itertools.chain(earlier, _written_tensors(output, watched)), None)
    if written is not None:
        raise Unsupported(
            f"{name} captures {written}, which the compiled code changes; "
            "make it an argument or an attribute of the function"
        )


def _written_names(effects: Any, watched: Watched) -> Iterator[str]:
    for identity, variable in effects.id_to_variable.items():
        names = watched.names.get(identity, set())
        is_global = type(variable).__name__ == "NewGlobalVariable"
        stored = effects.store_attr_mutations.get(variable, {}).keys()
        yield from map(repr, stored & (watched.globals if is_global else names))
        if identity in watched.containers and effects.is_modified(variable):
            yield f"a {variable.python_type_name()}"
        elif names and hasattr(variable, "original_items"):
            before = {key.as_python_constant(): v for key, v in variable.original_items.items()}
            now = {key.vt.as_python_constant(): v for key, v in variable.items.items()}
            yield from (repr(key) for key in names if before.get(key) is not now.get(key))


def _written_tensors(output: Any, watched: Watched) -> Iterator[str]:
    for identity, variable in output.side_effects.id_to_variable.items():
        if identity in watched.tensors and variable.proxy.node.meta["example_value"]._version:
            yield "a tensor"
