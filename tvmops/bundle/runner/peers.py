"""The same work in eager PyTorch, which on a GPU means cuBLAS, cuDNN and its own kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from tvmops.bundle.runner.networks import NETWORKS, Weights
from tvmops.core.tolerance import Array

_FUNCTIONAL = (
    "conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d", "gelu", "silu", "relu", "linear",
    "scaled_dot_product_attention",
)  # fmt: skip
_WRITTEN: dict[str, Callable[..., Any]] = {
    "matmul": lambda t, a, b: a @ b,
    "add": lambda t, a, b: a + b,
    "multiply": lambda t, a, b: a * b,
    "sum": lambda t, x, axis=None, keepdims=False: x.sum(axis, keepdim=keepdims),
    "softmax": lambda t, x, axis=-1, dim=None: x.softmax(axis if dim is None else dim),
    "layer_norm": lambda t, x, *affine, normalized_shape=None, eps=1e-5: t.nn.functional.layer_norm(
        x, normalized_shape or (affine[0].shape if affine else x.shape[-1:]), *affine, eps=eps
    ),
    "transposed": lambda t, x: x.T.contiguous(),
    "bias_gelu": lambda t, x, bias: t.nn.functional.gelu(x + bias),
    "swiglu": lambda t, gate, x: t.nn.functional.silu(gate) * x,
    "masked_softmax": lambda t, x, mask: (x * 0.125 + mask).softmax(-1),
    "add_layer_norm": lambda t, x, y, *affine: t.nn.functional.layer_norm(
        x + y, x.shape[-1:], *affine
    ),
    "scale_shift_relu": lambda t, x, scale, shift, y: t.addcmul(shift, x, scale).add_(y).relu_(),
    "dense_gelu": lambda t, x, w, bias: t.nn.functional.gelu(t.nn.functional.linear(x, w, bias)),
    "rounded_attention": lambda t, *inputs: t.nn.functional.scaled_dot_product_attention(*inputs),
    "conv2d_data_gradient": lambda t, x, w, grad, **attrs: t.nn.grad.conv2d_input(
        x.shape, w, grad, **attrs
    ),
    "conv2d_weight_gradient": lambda t, x, w, grad, **attrs: t.nn.grad.conv2d_weight(
        x, w.shape, grad, **attrs
    ),
}
NAMES = (*_FUNCTIONAL, *_WRITTEN, *NETWORKS)


def peer_call(
    peer: dict[str, Any], arrays: Sequence[Array], device: str, threads: int
) -> tuple[Callable[[], Any], str]:
    """The call, at the precision that tvmops keeps, and PyTorch's version."""
    import torch

    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    tensors = [
        torch.tensor(array.view("uint8"), device=device).view(getattr(torch, dtype)).reshape(shape)
        for array, (shape, dtype) in zip(arrays, peer["inputs"])
    ]
    name, attrs = peer["name"], peer["attrs"]
    if name in NETWORKS:
        weights = Weights(lambda array: torch.tensor(array, device=device))
        model = torch.no_grad()(NETWORKS[name])
        return lambda: model(torch.nn.functional, weights.rewound(), *tensors), torch.__version__
    if name in _FUNCTIONAL:
        function = getattr(torch.nn.functional, name)
        return lambda: function(*tensors, **attrs), torch.__version__
    return lambda: _WRITTEN[name](torch, *tensors, **attrs), torch.__version__
