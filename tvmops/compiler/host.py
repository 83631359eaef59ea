"""Writes the C function that runs a graph's kernels in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvmops.compiler.arena import plan_arena
from tvmops.compiler.objects import Function
from tvmops.ir.expr import Tensor
from tvmops.runtime.native import Entry


@dataclass(frozen=True)
class Step:
    function: Function
    buffers: tuple[Tensor, ...]
    writes: Tensor


def host_function(
    symbol: str,
    steps: Sequence[Step],
    io: Sequence[Tensor],
    constants: Sequence[Tensor],
    checks: Mapping[Tensor, str],
) -> tuple[str, Entry]:
    """Its source, which holds only numbers and our own symbols, and what it needs to run."""
    places = {tensor: f"context->constants[{n}]" for n, tensor in enumerate(constants)}
    places |= {tensor: f"io[{n}]" for n, tensor in enumerate(io)}
    offsets, arena_bytes = plan_arena([step.buffers for step in steps], places)
    places |= {tensor: f"context->arena + {offset}" for tensor, offset in offsets.items()}
    lines = [f"TVMOPS_KERNEL({name});" for name in dict.fromkeys(s.function.symbol for s in steps)]
    lines.append(f"TVMOPS_ENTRY({symbol}) {{")
    faults = []
    for step in steps:
        arguments = ", ".join(places[tensor] for tensor in step.buffers)
        lines.append(f"  TVMOPS_RUN({step.function.symbol}, {step.function.tasks}, {arguments});")
        if step.writes in checks:
            faults.append(checks[step.writes])
            lines.append(f"  TVMOPS_CHECK({len(faults)}, {places[step.writes]});")
    scratch_bytes = max((step.function.scratch_bytes for step in steps), default=0)
    source = "\n".join([*lines, "  return 0;", "}", ""])
    return source, Entry(symbol, arena_bytes, scratch_bytes, tuple(faults))
