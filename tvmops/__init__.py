"""Write an operator once in TVM TE, or bring an ONNX model, and get tuned native code."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from tvmops.core.errors import Error as Error
from tvmops.core.imports import import_without_torch
from tvmops.core.version import VERSION
from tvmops.graph import routes

if TYPE_CHECKING:
    from tvmops import onnx_backend as onnx_backend
    from tvmops import ops as ops
    from tvmops.autodiff.splitting import split_vjp as split_vjp
    from tvmops.autodiff.vjp import vjp as vjp
    from tvmops.compiler.calling.jit import jit as jit
    from tvmops.compiler.calling.training import value_and_grad as value_and_grad
    from tvmops.compiler.pipeline import compile as compile
    from tvmops.core.spec import Spec as Spec
    from tvmops.deploy.exporting import export as export
    from tvmops.frontends.graph_state import GraphState as GraphState
    from tvmops.frontends.onnx.importer import from_onnx as from_onnx
    from tvmops.frontends.pytorch.to_torch import to_torch as to_torch
    from tvmops.graph.control_flow import cond as cond
    from tvmops.graph.control_flow import scan as scan
    from tvmops.graph.control_flow import while_loop as while_loop
    from tvmops.graph.graph import Graph as Graph
    from tvmops.graph.op import Op as Op
    from tvmops.graph.registry import get_op as get_op
    from tvmops.graph.registry import list_ops as list_ops
    from tvmops.graph.registry import op as op
    from tvmops.graph.samples import Sample as Sample
    from tvmops.graph.tracing import trace as trace
    from tvmops.runtime.blocked import BlockedArray as BlockedArray
    from tvmops.runtime.blocked import to_layout as to_layout
    from tvmops.runtime.exported.loading import load as load
    from tvmops.runtime.exported.manifest import read_manifest as read_manifest
    from tvmops.runtime.program import Program as Program

__version__ = VERSION

# Importing TVM takes seconds, so each name is loaded when it is first used.
_HOMES = {
    "BlockedArray": "runtime.blocked",
    "Graph": "graph.graph",
    "GraphState": "frontends.graph_state",
    "Op": "graph.op",
    "Program": "runtime.program",
    "Sample": "graph.samples",
    "Spec": "core.spec",
    "compile": "compiler.pipeline",
    "cond": "graph.control_flow",
    "export": "deploy.exporting",
    "from_onnx": "frontends.onnx.importer",
    "get_op": "graph.registry",
    "jit": "compiler.calling.jit",
    "list_ops": "graph.registry",
    "load": "runtime.exported.loading",
    "op": "graph.registry",
    "read_manifest": "runtime.exported.manifest",
    "scan": "graph.control_flow",
    "split_vjp": "autodiff.splitting",
    "to_layout": "runtime.blocked",
    "to_torch": "frontends.pytorch.to_torch",
    "trace": "graph.tracing",
    "value_and_grad": "compiler.calling.training",
    "vjp": "autodiff.vjp",
    "while_loop": "graph.control_flow",
}
_PUBLIC = sorted(["Error", "onnx_backend", "ops", *_HOMES])
if not TYPE_CHECKING:  # type checkers cannot compute it, and go by the imports above
    __all__ = _PUBLIC


@functools.cache
def _module(name: str) -> Any:
    if not name.startswith(("core", "runtime", "tune")):
        import_without_torch("tvm")
    return importlib.import_module(f"{__name__}.{name}")


def __getattr__(name: str) -> Any:
    if name in ("harness", "onnx_backend", "ops", "tune"):
        return _module(name)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(_PUBLIC)


routes.load_operators = lambda: _module("ops")
routes.built_in = lambda: _module("graph.registry").built_in()
routes.storing = lambda: _module("graph.storing")
routes.showing = lambda: _module("graph.showing")
routes.run_once = lambda function, *args: _module("compiler.calling.jit").jit(function)(*args)
routes.run_eagerly = lambda *call: _module("compiler.calling.eager").run_eagerly(*call)
