"""The other products, each set up as its own documentation advises for latency on a CPU."""

import importlib.metadata
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from unittest import mock

import numpy as np

EAGER, COMPILED = "PyTorch", "torch.compile"


@dataclass(frozen=True)
class Peer:
    """One way for a product to do the work. `start` takes a thread count, and gives the call."""

    product: str
    start: Callable[[int], Callable[[], object]]
    variant: str = ""

    @property
    def name(self):
        return f"{self.product}, {self.variant}" if self.variant else self.product


class Refused(Exception):
    """The peer cannot run this case."""


def versions():
    names = ("onnxruntime", "openvino", "torch", "numpy", "apache-tvm")
    return {name: importlib.metadata.version(name) for name in names}


def configure_inductor(cache_folder, freezing=True):
    """Before PyTorch is imported. Freezing lets it fold and pack the weights, as the others do."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder.resolve())
    os.environ["TORCHINDUCTOR_FREEZING"] = str(int(freezing))
    # A pool of compilers would still be starting up while others are timed.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def onnx_peers(model, feed, variant=""):
    """`model` is a path or bytes."""
    return [
        Peer("ONNX Runtime", partial(start_onnxruntime, model, feed), variant),
        Peer("OpenVINO", partial(_start_openvino, model, feed), variant),
    ]


def start_onnxruntime(model, feed, threads):
    return partial(onnxruntime_server(model, threads), feed)


def onnxruntime_server(model, threads):
    """A function from a feed to the outputs."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    return partial(session.run, None)


@cache
def _openvino_core():
    with mock.patch.dict(os.environ, CI="true"):  # or it reports its use
        import openvino

    return openvino.Core()


def _start_openvino(model, feed, threads):
    shapes = {name: list(array.shape) for name, array in feed.items()}
    return partial(openvino_server(model, threads, shapes), feed)


def openvino_server(model, threads, shapes=None):
    """Without `shapes`, the model's open dimensions stay open."""
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    core = _openvino_core()
    try:
        network = core.read_model(model)
        if shapes:
            network.reshape(shapes)
        compiled = core.compile_model(network, "CPU", settings)
    except Exception as error:
        raise Refused("it cannot load the model") from error
    # By default it would copy each output, which no other contender has to.
    return lambda feed: compiled(feed, share_inputs=True, share_outputs=True).to_tuple()


def openblas(function, *arrays):
    def start(threads):
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads, user_api="blas")
        return partial(function, *arrays)

    return Peer("OpenBLAS", start)


def pytorch_peers(prepare, images=False, compiled=False):
    """`prepare(torch, place, wrap)` gives the call.

    `place` makes a tensor of an array, or moves a module, in one memory format. `wrap` is applied
    to the function that `torch.compile` should take. With `images`, both formats run.
    """

    def start(channels_last, compiles, threads):
        import torch

        torch.set_num_threads(threads)
        memory_format = torch.channels_last if channels_last else torch.contiguous_format

        def place(value):
            if isinstance(value, torch.nn.Module):
                return value.to(memory_format=memory_format)
            tensor = torch.from_numpy(np.asarray(value))
            return tensor.clone(memory_format=memory_format if tensor.ndim == 4 else None)

        if compiles:
            torch.compiler.reset()  # or all cases share one limit on recompiling
        wrap = partial(torch.compile, dynamic=False) if compiles else lambda function: function
        return prepare(torch, place, wrap)

    peers = [Peer(EAGER, partial(start, False, False))]
    peers += [Peer(EAGER, partial(start, True, False), "channels last")] if images else []
    return peers + ([Peer(COMPILED, partial(start, images, True))] if compiled else [])
