"""PyTorch's version of the elementwise operators, reductions, normalisations and losses.

Each takes torch tensors and our attributes. The random generators have no twin, and neither has
dropout, since PyTorch draws other bits.
"""

import functools

import torch
import torch.nn.functional as F

_SAME_IN_TORCH = """
    abs add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or bitwise_xor
    ceil clip copysign cos cosh divide erf erfc exp exp2 expm1 floor fmod greater greater_equal
    hypot isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and
    logical_not logical_or logical_xor maximum minimum multiply nan_to_num negative not_equal
    reciprocal remainder round rsqrt sigmoid sign sin sinh sqrt square subtract tan tanh trunc
"""
_SAME_IN_FUNCTIONAL = """
    celu elu gelu hardsigmoid hardswish hardtanh leaky_relu local_response_norm logsigmoid mish
    prelu relu relu6 selu silu softplus softsign
"""


def _along_dim(function):
    return lambda x, axis=-1, dim=None: function(x, axis if dim is None else dim)


def _over_axes(function):
    def twin(x, axis=None, keepdims=False, **options):
        axes = tuple(range(x.ndim)) if axis is None else axis
        return function(x, dim=axes, keepdim=keepdims, **options)

    return twin


def _spread(function):
    return lambda x, ddof=0, **attrs: _over_axes(function)(x, correction=ddof, **attrs)


def _position(function):
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims)


def _prod(x, dim, keepdim):
    """torch.prod takes one axis at a time."""
    axes = [dim] if isinstance(dim, int) else dim
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _trailing(x, normalized_shape, *parameters):
    if normalized_shape is not None:
        return (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
    return next((p.shape for p in parameters if p is not None), x.shape[-1:])


def _layer_norm(x, weight=None, bias=None, *, normalized_shape=None, eps=1e-5):
    return F.layer_norm(x, _trailing(x, normalized_shape, weight, bias), weight, bias, eps)


def _rms_norm(x, weight=None, *, normalized_shape=None, eps=None):
    return F.rms_norm(x, _trailing(x, normalized_shape, weight), weight, eps)


def _group_norm(x, weight=None, bias=None, *, num_groups, eps=1e-5):
    # PyTorch's backward pass fails on a bias without a weight.
    weight = torch.ones_like(bias) if weight is None and bias is not None else weight
    return F.group_norm(x, num_groups, weight, bias, eps)


def _instance_norm(x, weight=None, bias=None, *, eps=1e-5):
    return F.instance_norm(x, weight=weight, bias=bias, eps=eps)


def _distance(function):
    return lambda x, target, **attrs: function(x, target.expand_as(x), **attrs)


def _learnt(*weights):
    """PyTorch's fused losses refuse to differentiate their weights, so those are applied apart."""
    return any(weight is not None and weight.requires_grad for weight in weights)


def _reduced(losses, reduction, count):
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


def _class_loss(function):
    def twin(x, target, weight=None, *, ignore_index=-100, reduction="mean", **options):
        target = target if target.is_floating_point() else target.long()
        if target.is_floating_point() or not _learnt(weight):
            return function(
                x, target, weight, ignore_index=ignore_index, reduction=reduction, **options
            )
        # The loss is linear in the weights.
        units = torch.eye(len(weight), dtype=x.dtype)
        losses = sum(
            share
            * function(x, target, unit, ignore_index=ignore_index, reduction="none", **options)
            for share, unit in zip(weight, units)
        )
        return _reduced(losses, reduction, weight[target[target != ignore_index]].sum())

    return twin


def _binary_cross_entropy(x, target, weight=None, pos_weight=None, *, reduction="mean"):
    loss, target = F.binary_cross_entropy_with_logits, target.expand_as(x)
    if not _learnt(weight, pos_weight):
        return loss(x, target, weight, pos_weight=pos_weight, reduction=reduction)
    losses = loss(x, target, reduction="none")
    if pos_weight is not None:
        losses = losses - (pos_weight - 1) * target * F.logsigmoid(x)
    return _reduced(losses if weight is None else losses * weight, reduction, x.numel())


def _floor_divide(a, b):
    """torch.floor_divide has no gradient at all; this form has the gradient 0."""
    return torch.div(a, b, rounding_mode="floor")


TWINS = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH.split()},
    **{name: getattr(F, name) for name in _SAME_IN_FUNCTIONAL.split()},
    "add_n": lambda *xs: functools.reduce(torch.add, xs),
    "all": _over_axes(torch.all),
    "any": _over_axes(torch.any),
    "argmax": _position(torch.argmax),
    "argmin": _position(torch.argmin),
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "copy": torch.clone,
    "cross_entropy": _class_loss(F.cross_entropy),
    "equal": torch.eq,
    "floor_divide": _floor_divide,
    "glu": _along_dim(F.glu),
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "invert": torch.bitwise_not,
    "l1_loss": _distance(F.l1_loss),
    "layer_norm": _layer_norm,
    "left_shift": torch.bitwise_left_shift,
    "log_softmax": _along_dim(F.log_softmax),
    "logsumexp": _over_axes(torch.logsumexp),
    "max": _over_axes(torch.amax),
    "mean": _over_axes(torch.mean),
    "mergeavg": lambda *xs: functools.reduce(torch.add, xs) / len(xs),
    "mergemax": lambda *xs: functools.reduce(torch.maximum, xs),
    "min": _over_axes(torch.amin),
    "mse_loss": _distance(F.mse_loss),
    "nll_loss": _class_loss(F.nll_loss),
    "power": torch.pow,
    "prod": _over_axes(_prod),
    "right_shift": torch.bitwise_right_shift,
    "rms_norm": _rms_norm,
    "softmax": _along_dim(F.softmax),
    "std": _spread(torch.std),
    "sum": _over_axes(torch.sum),
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "var": _spread(torch.var),
    "where": lambda condition, a, b: torch.where(condition.bool(), a, b),
}
