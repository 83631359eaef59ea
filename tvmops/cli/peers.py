"""The other products that `tvmops bench` can race."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops.cli.work import Work
from tvmops.core import dtypes
from tvmops.core.errors import BadValue, Unavailable
from tvmops.runtime.arrays import Array
from tvmops.tune.oracle import relative_error

_TOLERANCE = 1e-4


def start_peer(name: str, work: Work, feed: dict[str, Array], threads: int) -> Callable[[], Any]:
    """A call that does the same work, on the same inputs and as many threads."""
    if name not in ("onnxruntime", "numpy"):
        raise BadValue(f"unknown peer {name!r}; use onnxruntime or numpy")
    try:
        return (_numpy if name == "numpy" else _onnxruntime)(work, feed, threads)
    except ImportError as error:
        raise Unavailable(f"--vs {name} needs {error.name}: pip install {error.name}") from None


def agreement(ours: Any, theirs: Any) -> tuple[float, float]:
    """The worst difference as a share of the largest output, and how much is allowed."""
    pairs = list(zip(*(r if isinstance(r, tuple | list) else (r,) for r in (ours, theirs))))
    halves = [a.dtype for a, _ in pairs if a.dtype.name in dtypes.HALVES]
    tolerance = max([_TOLERANCE, *(8 * dtypes.epsilon(dtype.name) for dtype in halves)])
    return max(relative_error(a, np.asarray(b)) for a, b in pairs), tolerance


def _onnxruntime(work: Work, feed: dict[str, Array], threads: int) -> Callable[[], Any]:
    if work.model is None:
        raise BadValue("--vs onnxruntime runs a model forwards; for an operator use --vs numpy")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    try:
        session = onnxruntime.InferenceSession(work.model, settings, ["CPUExecutionProvider"])
        session.run(None, feed)
    except Exception as error:
        raise Unavailable(f"ONNX Runtime cannot run {work.model}: {error}") from error
    return lambda: session.run(None, feed)


def _numpy(work: Work, feed: dict[str, Array], threads: int) -> Callable[[], Any]:
    if work.op is None or (reference := work.op.reference) is None:
        raise BadValue("--vs numpy runs an operator's reference forwards, and this has none")
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    signature = work.op.signature
    arrays = list(feed.values()) if signature.many else list(map(feed.get, signature.tensors))
    return lambda: reference(*arrays, **work.attrs)
