"""The converter for LRN."""

from typing import Any

from tvmops import ops
from tvmops.core.dims.size import below, is_open
from tvmops.frontends.onnx.converters import Site, converts


@converts("LRN")
def _local_response_norm(
    site: Site, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    def mirrored(x: Any) -> Any:
        """An even window has its extra channel after the centre, and PyTorch's has it before."""
        return x if size % 2 else ops.flip(x, axis=1)

    x = site[0][..., None] if site[0].ndim == 2 else site[0]
    if below(whole := 2 * x.shape[1] + 1, size) and not is_open(
        whole
    ):  # a wider window takes in no more channels
        size, alpha = whole, alpha * whole / size
    y = mirrored(ops.local_response_norm(mirrored(x), size=size, alpha=alpha, beta=beta, k=bias))
    return y[..., 0] if site[0].ndim == 2 else y
