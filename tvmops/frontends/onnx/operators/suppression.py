"""The converter for NonMaxSuppression.

Each class of each image takes one pass over its boxes for each box that it keeps.
"""

import math
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import below, minimum
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Padded, Site, converts
from tvmops.frontends.onnx.operators.operands import (
    counting,
    filled,
    require_choice,
    require_shape,
    widened,
)
from tvmops.frontends.onnx.operators.padding import padded
from tvmops.graph.control_flow import scan, while_loop


@converts("NonMaxSuppression")
def _non_max_suppression(site: Site, *, center_point_box: int = 0) -> Any:
    require_choice("center_point_box", center_point_box, (0, 1))
    require_shape("boxes", site[0], (None, None, 4))
    boxes, scores = (ops.stop_gradient(widened(site[n])) for n in range(2))
    require_shape("scores", scores, (boxes.shape[0], None, boxes.shape[1]))
    limit, overlap, least = (_scalar(site, n) for n in (2, 3, 4))
    batch, classes, room = scores.shape
    if limit is not None and (fixed := site.constant(2)) is not None:
        room = minimum(room, max(0, int(fixed.item())))
    if limit is None or not batch * classes * room:
        return filled((0, 3), "int64")

    # Minus infinity marks a box that is out of the running.
    lowest = float(np.finfo(scores.dtype).min)
    running = ops.nan_to_num(scores, nan=lowest, posinf=math.inf, neginf=lowest)
    running = running if least is None else ops.where(scores > least, running, -math.inf)
    if not below(0, scores.shape[2]):  # a box that never runs, so that there is always a best
        running = padded(running, [(0, 0), (0, 0), (0, 1)], -math.inf)
        boxes = padded(boxes, [(0, 0), (0, 1), (0, 0)])
    edges = _edges(boxes.transpose(0, 2, 1), bool(center_point_box))

    def image(_: None, rows: Any) -> Any:
        def one_class(_: None, row: Any) -> Any:
            return None, _keep(rows[0], row, room, limit, 0 if overlap is None else overlap)

        return scan(one_class, None, rows[1])

    kept = scan(image, None, (edges, running))[1].reshape(-1)
    slots = ops.argsort(kept < 0)
    triples = slots // (classes * room), slots // room % classes, ops.take(kept, slots)
    return Padded(ops.stack(*triples, axis=1), 0, (kept >= 0).sum(), "selected_boxes")


def _scalar(site: Site, position: int) -> Any:
    value = site[position]
    if value is not None and value.size and not assume(value.size, "==", 1):
        raise BadValue(f"input {position} must be one number, not {value.spec}")
    return value.reshape(()) if value is not None and value.size else None


def _edges(boxes: Any, centred: bool) -> Any:
    """For each image, rows with the two lower edges of its boxes and then the two upper ones."""
    a, b = boxes[:, :2], boxes[:, 2:]
    ends = (a - b / 2, a + b / 2) if centred else (ops.minimum(a, b), ops.maximum(a, b))
    return ops.concat(*ends, axis=1)


def _keep(edges: Any, scores: Any, room: int, limit: Any, overlap: Any) -> Any:
    """The boxes that are kept, best first, and -1 in the slots that are left."""

    def area(box: Any) -> Any:
        return (box[2] - box[0]) * (box[3] - box[1])

    def unfinished(scores: Any, kept: Any, count: Any) -> Any:
        return (count < limit) & (scores.max() > -math.inf)

    def keep_best(scores: Any, kept: Any, count: Any) -> Any:
        best = scores.argmax()
        box = ops.take(edges, best, axis=1)
        height, width = (
            ops.relu(ops.minimum(edges[n + 2], box[n + 2]) - ops.maximum(edges[n], box[n]))
            for n in range(2)
        )
        shared = height * width
        hidden = (shared > 0) & (shared / (area(edges) + area(box) - shared) > overlap)
        scores = ops.where(hidden | (counting(scores.shape[0]) == best), -math.inf, scores)
        return scores, ops.where(counting(room) == count, best, kept), count + 1

    start = scores, filled((room,), "int64", -1), filled((), "int64")
    return while_loop(unfinished, keep_best, start, max_steps=room)[1]
