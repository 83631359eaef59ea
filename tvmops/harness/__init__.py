"""Checks that an operator or a graph is right on every target."""

import importlib
from typing import TYPE_CHECKING, Any

from tvmops.core.imports import import_without_torch

if TYPE_CHECKING:
    from tvmops.harness.executor import Executor as Executor
    from tvmops.harness.graphs import check_graph as check_graph
    from tvmops.harness.leaks import check_leaks as check_leaks
    from tvmops.harness.operators import check_op as check_op
    from tvmops.harness.report import Report as Report
    from tvmops.harness.requests import check_arrays as check_arrays
    from tvmops.harness.snapshots.goldens import Golden as Golden
    from tvmops.harness.sweeps import sweep as sweep


# pytest imports this package for its plugin in every project, so TVM is loaded only when needed.
_HOMES = {
    "Executor": "executor",
    "Golden": "snapshots.goldens",
    "Report": "report",
    "check_arrays": "requests",
    "check_graph": "graphs",
    "check_leaks": "leaks",
    "check_op": "operators",
    "sweep": "sweeps",
}
if not TYPE_CHECKING:  # type checkers cannot compute it, and go by the imports above
    __all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_without_torch("tvm")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
