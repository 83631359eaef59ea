"""`InferenceSession`, which stands in for ONNX Runtime's class of that name."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tvmops.compiler.pipeline import compile
from tvmops.core.cuda_driver import gpu_driver
from tvmops.core.errors import BadType, BadValue, Error, nearest_or_some
from tvmops.core.limits import resolve_threads
from tvmops.core.targets import resolve_target
from tvmops.frontends.onnx.backend import PreparedModel
from tvmops.frontends.onnx.files.input_specs import run_time_inputs
from tvmops.frontends.onnx.files.reading import Source
from tvmops.frontends.onnx.metadata import ModelMetadata, NodeArg, model_metadata, node_arg
from tvmops.frontends.onnx.open_build import Bounds
from tvmops.records.log import Logs

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FIRST_WITH_OVERRIDES = 4
"""Before this version of the format, every weight had to be listed as an input."""


class InferenceSession:
    """An ONNX model, compiled once for all sizes. Calls from several threads are safe.

    Args:
        path_or_bytes: the model's file, its content, or an `onnx.ModelProto`.
        sess_options: any object. Its `intra_op_num_threads` is the thread count, unless it is 0.
        providers: names, or pairs of a name and its options. The model runs on the GPU if there is
            one and CUDA's provider comes before the CPU's. Other providers are passed over.
        provider_options: is not read.
        target, logs: as for `tvmops.compile`. A target overrides the providers.
        dims, seed: as for `tvmops.from_onnx`. A run outside the bounds of `dims` is an error.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: object = None,
        providers: Sequence[Any] | None = None,
        provider_options: object = None,
        *,
        target: object = None,
        logs: Logs = None,
        dims: Mapping[str, int] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(dims, Mapping | None):
            raise BadType(f"dims maps the name of a dimension to its size, and cannot be {dims!r}")
        preferred = _preferred_target(providers)
        self._on_gpu = resolve_target(target := target or preferred).kind == "cuda"
        threads = resolve_threads(getattr(sess_options, "intra_op_num_threads", None))
        build = functools.partial(compile, target=target, threads=threads, logs=logs)
        self._dims = dict(dims or {})
        self._prepared = PreparedModel(path_or_bytes, None, build, seed, Bounds(self._dims))
        self._proto, built = self._prepared.model.proto, self._prepared.open_build()
        self._specs = {} if built is None else built.outputs
        self._positions = {value.name: n for n, value in enumerate(self._proto.graph.output)}

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The outputs of these names, or with None all of them, as new arrays.

        A sequence is a list, and a map is a dict. `run_options` is not read.
        """
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            kind = type(input_feed).__name__
            raise BadType(f"run takes its inputs as a dict by name, not as {kind}")
        chosen = None if output_names is None else self._chosen(output_names)
        outputs = self._prepared.outputs(input_feed)
        return [outputs[n] for n in chosen] if chosen else outputs

    def get_inputs(self) -> list[NodeArg]:
        """Each has a `name`, a `shape` and a `type`."""
        return [node_arg(value, self._dims) for value in run_time_inputs(self._proto.graph)]

    def get_outputs(self) -> list[NodeArg]:
        return [node_arg(v, self._dims, self._specs.get(v.name)) for v in self._proto.graph.output]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The weights that a feed may replace."""
        graph = self._proto.graph
        required = {value.name for value in run_time_inputs(graph)}
        listed = graph.input if self._proto.ir_version >= _FIRST_WITH_OVERRIDES else ()
        return [node_arg(value, self._dims) for value in listed if value.name not in required]

    def get_modelmeta(self) -> ModelMetadata:
        return model_metadata(self._proto)

    def get_providers(self) -> list[str]:
        """ONNX Runtime's names for where the model runs."""
        return [_CUDA, _CPU] if self._on_gpu else [_CPU]

    def _chosen(self, names: Iterable[str]) -> list[int]:
        if isinstance(names, str | dict) or not hasattr(names, "__iter__"):
            raise BadType(f"run takes a list of outputs' names or None first, not {names!r:.60}")
        positions = []
        for name in names:
            if not isinstance(name, str) or name not in self._positions:
                hint = nearest_or_some(name, self._positions, "outputs")
                raise BadValue(f"there is no output {name!r}{hint}")
            positions.append(self._positions[name])
        return positions


def _preferred_target(providers: Any) -> str:
    listed = isinstance(providers, Iterable | None) and not isinstance(providers, str)
    entries = (providers or ()) if listed else [None]
    names = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in entries]
    if not all(isinstance(name, str) for name in names):
        raise BadType(f"providers is a list of names, as in [{_CPU!r}], not {providers!r}")
    if next((name for name in names if name in (_CPU, _CUDA)), _CPU) == _CPU:
        return "llvm"
    try:
        gpu_driver()
    except Error:
        return "llvm"
    return "cuda"
