"""Write an operator once in TVM TE, or bring an ONNX model, and get tuned native code."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from tvmops.core.errors import Error
from tvmops.core.imports import import_without_torch
from tvmops.core.version import VERSION
from tvmops.graph import routes

if TYPE_CHECKING:
    from tvmops import onnx_backend, ops
    from tvmops.autodiff.splitting import split_vjp
    from tvmops.autodiff.vjp import vjp
    from tvmops.compiler.calling.jit import jit
    from tvmops.compiler.calling.training import value_and_grad
    from tvmops.compiler.pipeline import compile
    from tvmops.core.dims.size import Dim
    from tvmops.core.spec import Spec
    from tvmops.deploy.exporting import export
    from tvmops.frontends.graph_state import GraphState
    from tvmops.frontends.onnx.importer import from_onnx
    from tvmops.frontends.onnx.session import InferenceSession
    from tvmops.frontends.pytorch.to_torch import to_torch
    from tvmops.frontends.tensorir.from_tvm import from_tvm
    from tvmops.frontends.tensorir.to_tvm import to_tvm
    from tvmops.graph.control_flow import cond, scan, while_loop
    from tvmops.graph.graph import Graph
    from tvmops.graph.op import Op
    from tvmops.graph.registry import get_op, list_ops, op
    from tvmops.graph.samples import Sample, Uniform
    from tvmops.graph.tracing import trace
    from tvmops.runtime.blocked import BlockedArray, to_layout
    from tvmops.runtime.exported.loading import load
    from tvmops.runtime.exported.manifest import read_manifest
    from tvmops.runtime.program import Program

__version__ = VERSION
__all__ = [
    "BlockedArray",
    "Dim",
    "Error",
    "Graph",
    "GraphState",
    "InferenceSession",
    "Op",
    "Program",
    "Sample",
    "Spec",
    "Uniform",
    "compile",
    "cond",
    "export",
    "from_onnx",
    "from_tvm",
    "get_op",
    "jit",
    "list_ops",
    "load",
    "onnx_backend",
    "op",
    "ops",
    "read_manifest",
    "scan",
    "split_vjp",
    "to_layout",
    "to_torch",
    "to_tvm",
    "trace",
    "value_and_grad",
    "vjp",
    "while_loop",
]

# Importing TVM takes seconds, so each name is loaded when it is first used.
_HOMES = {
    "BlockedArray": "runtime.blocked",
    "Dim": "core.dims.size",
    "Graph": "graph.graph",
    "GraphState": "frontends.graph_state",
    "InferenceSession": "frontends.onnx.session",
    "Op": "graph.op",
    "Program": "runtime.program",
    "Sample": "graph.samples",
    "Spec": "core.spec",
    "Uniform": "graph.samples",
    "compile": "compiler.pipeline",
    "cond": "graph.control_flow",
    "export": "deploy.exporting",
    "from_onnx": "frontends.onnx.importer",
    "from_tvm": "frontends.tensorir.from_tvm",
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
    "to_tvm": "frontends.tensorir.to_tvm",
    "trace": "graph.tracing",
    "value_and_grad": "compiler.calling.training",
    "vjp": "autodiff.vjp",
    "while_loop": "graph.control_flow",
}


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
    return list(__all__)


routes.load_operators = lambda: _module("ops")
routes.built_in = lambda: _module("graph.registry").built_in()
routes.storing = lambda: _module("graph.storing")
routes.showing = lambda: _module("graph.showing")
routes.run_once = lambda function, *args: _module("compiler.calling.jit").jit(function)(*args)
routes.run_eagerly = lambda *call: _module("compiler.calling.eager").run_eagerly(*call)
