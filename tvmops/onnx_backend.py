"""ONNX's standard backend interface. `onnx.backend.test.BackendTest` takes this module."""

import functools
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tvmops.compiler.pipeline import compile
from tvmops.core.cuda_driver import gpu_driver
from tvmops.core.errors import BadType, BadValue, Error
from tvmops.core.limits import resolve_threads
from tvmops.core.targets import resolve_target
from tvmops.core.wording import listed_names
from tvmops.frontends.onnx.backend import PreparedModel
from tvmops.frontends.onnx.files.reading import Source
from tvmops.frontends.onnx.open_build import Bounds
from tvmops.frontends.onnx.support import Custom
from tvmops.records.log import Logs

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "llvm", "CPU:0": "llvm", "CUDA": "cuda", "CUDA:0": "cuda"}
_RUNNER_OPTIONS = {"rtol", "atol"}
"""ONNX's test runner hands a test's tolerances to `prepare` too."""


class Backend(base.Backend):
    @classmethod
    def prepare(
        cls,
        model: Source,
        device: str = "CPU",
        *,
        target: object = None,
        threads: int | None = None,
        logs: Logs = None,
        custom: Custom | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> PreparedModel:
        """Read a model, and refuse it if any node is not supported. Its first `run` compiles it.

        Args:
            device: "CPU" or "CUDA".
            target, threads, logs: as for `tvmops.compile`. A target overrides the device.
            custom, seed: as for `tvmops.from_onnx`.
        """
        if unknown := kwargs.keys() - _RUNNER_OPTIONS:
            raise BadType(f"prepare has no option {', '.join(map(repr, sorted(unknown)))}")
        if (default := _TARGETS.get(str(device).upper())) is None:
            raise BadValue(f"the device is 'CPU' or 'CUDA', not {device!r}")
        resolve_target(target := target or default)
        build = functools.partial(
            compile, target=target, threads=resolve_threads(threads), logs=logs
        )
        return PreparedModel(model, custom, build, seed, Bounds())

    @classmethod
    def is_compatible(cls, model: Source, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether all its node types and attributes are supported."""
        try:
            cls.prepare(model, device, **kwargs)
        except Error:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on a list of arrays, in the newest opset or in `opset_version`."""
        if not isinstance(node, onnx.NodeProto):
            raise BadType(f"run_node takes an onnx.NodeProto, not {type(node).__name__}")
        if not isinstance(inputs, list | tuple):
            raise BadType(f"run_node takes a list of arrays, not {type(inputs).__name__}")
        names = [name for name in node.input if name]
        if len(names) != len(inputs):
            raise BadType(f"the node takes the inputs {listed_names(names)}, but got {len(inputs)}")
        feed = dict(zip(names, map(np.asarray, inputs)))
        graph = helper.make_graph(
            [node],
            "node",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), None)
                for name, a in feed.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = kwargs.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
        return cls.prepare(model, device, **kwargs).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """ "CPU" always, and "CUDA" if this machine has a GPU."""
        target = _TARGETS.get(str(device).upper())
        try:
            return target == "llvm" or (target == "cuda" and bool(gpu_driver()))
        except Error:
            return False


is_compatible, prepare, run_model = Backend.is_compatible, Backend.prepare, Backend.run_model
run_node, supports_device = Backend.run_node, Backend.supports_device
