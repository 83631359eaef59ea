"""Operators that matter only to gradients."""

from typing import Any

import numpy as np
from tvm import te

from tvmops.core.dtypes import FLOATS
from tvmops.graph.registry import op
from tvmops.ops.broadcasting import UNARY_SAMPLES


@op(reference=np.copy, samples=UNARY_SAMPLES, dtypes=FLOATS)
def stop_gradient(x: te.Tensor) -> te.Tensor:
    """x, as a constant: no gradient flows back through it."""
    return x


@stop_gradient.gradient
def _(grad: Any, out: Any, x: Any) -> tuple[None]:
    return (None,)
