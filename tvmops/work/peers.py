"""The other products that `tvmops bench` can time beside tvmops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops.core.errors import BadValue, Unavailable
from tvmops.core.tolerance import peer_share, relative_error
from tvmops.graph.graph import Graph
from tvmops.harness.peers.onnx_runs import as_in_graph, onnxruntime_session
from tvmops.runtime.arrays import Array
from tvmops.work.loading import Work


def start_peer(name: str, work: Work, feed: dict[str, Array], threads: int) -> Callable[[], Any]:
    """A call that does the same work, on the same inputs and as many threads."""
    if name not in ("onnxruntime", "numpy"):
        raise BadValue(f"unknown peer {name!r}; use onnxruntime or numpy")
    try:
        return (_numpy if name == "numpy" else _onnxruntime)(work, feed, threads)
    except ImportError as error:
        raise Unavailable(f"--vs {name} needs {error.name}: pip install {error.name}") from None


def agreement(graph: Graph, ours: Any, theirs: Any) -> tuple[float, float]:
    """The worst difference as a share of the largest output, and how much is allowed."""
    sides = (r if isinstance(r, tuple | list) else (r,) for r in (ours, theirs))
    pairs = [
        (a, as_in_graph(b, graph.labels[name]) if name in graph.labels else b)
        for name, a, b in zip(graph.outputs, *sides)
    ]
    tolerance = peer_share(a.dtype.name for a, _ in pairs)
    return max(relative_error(a, np.asarray(b)) for a, b in pairs), tolerance


def _onnxruntime(work: Work, feed: dict[str, Array], threads: int) -> Callable[[], Any]:
    if work.model is None:
        raise BadValue("--vs onnxruntime runs a model forwards; for an operator use --vs numpy")
    session = onnxruntime_session(work.model, threads=threads, optimised=True)
    feed = {**feed, **work.constants}
    try:
        session.run(None, feed)
    except Exception as error:
        raise Unavailable(f"ONNX Runtime cannot run {work.model.path}: {error}") from error
    return lambda: session.run(None, feed)


def _numpy(work: Work, feed: dict[str, Array], threads: int) -> Callable[[], Any]:
    if work.op is None or (reference := work.op.reference) is None:
        raise BadValue("--vs numpy runs an operator's reference forwards, and this has none")
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    signature = work.op.signature
    arrays = list(feed.values()) if signature.many else list(map(feed.get, signature.tensors))
    return lambda: reference(*arrays, **work.attrs)
