"""The gradients of converters at zeros, ties, bounds and infinities, against PyTorch."""

import functools

import numpy as np
import onnx
import pytest
from onnx_models import Model

import tvmops

torch = pytest.importorskip("torch")
from singular_points import FILLS, FINITE, assert_gradients_match_pytorch  # noqa: E402

F = torch.nn.functional
ROWS, IMAGE, LABELS = (9, 4), (2, 3, 4, 5), np.array([0, 1, 2, 3, 0, 1, 2, 3, 3])
PLACES = np.array([[0, 1, 1, 3], [0, 1, 2, 3], [2, 1, 0, 0]])
UNARY = {
    "Abs": torch.abs, "Acos": torch.acos, "Acosh": torch.acosh, "Asin": torch.asin,
    "Asinh": torch.asinh, "Atan": torch.atan, "Atanh": torch.atanh, "Celu": F.celu, "Elu": F.elu,
    "Erf": torch.erf, "Exp": torch.exp, "Gelu": F.gelu, "HardSwish": F.hardswish,
    "LeakyRelu": F.leaky_relu, "Log": torch.log, "Mish": F.mish, "Reciprocal": torch.reciprocal,
    "Relu": F.relu, "Selu": F.selu, "Sigmoid": torch.sigmoid, "Sign": torch.sign,
    "Softplus": F.softplus, "Softsign": F.softsign, "Sqrt": torch.sqrt, "Swish": F.silu,
    "Tanh": torch.tanh, "Shrink": F.hardshrink,
    "Softmax": lambda x: x.softmax(-1), "LogSoftmax": lambda x: x.log_softmax(-1),
}  # fmt: skip
BINARY = {
    "Div": torch.div, "Max": torch.maximum, "Min": torch.minimum, "Mul": torch.mul,
    "Pow": torch.pow, "Mean": lambda a, b: (a + b) / 2,
}  # fmt: skip
REDUCTIONS = {
    "L1": functools.partial(torch.linalg.vector_norm, ord=1), "L2": torch.linalg.vector_norm,
    "LogSum": lambda x, dim: x.sum(dim).log(), "LogSumExp": torch.logsumexp, "Max": torch.amax,
    "Min": torch.amin, "Mean": torch.mean, "SumSquare": lambda x, dim: x.square().sum(dim),
}  # fmt: skip


def case(op_type, twin, *operands, fills=FILLS, **attributes):
    """A tuple stands for an input of floats, and an array for a weight."""
    name = "-".join([op_type, *(f"{key}={value}" for key, value in attributes.items())])
    return pytest.param(op_type, twin, operands, fills, attributes, id=name)


def lp_pool(x, p):
    return torch.linalg.vector_norm(x.unfold(2, 2, 1).unfold(3, 2, 1), p, dim=(4, 5))


def determinant(x):
    """Spelt out, as `torch.linalg.det` gives some singular matrices a gradient of zeros."""
    return (x[:, 0] * torch.linalg.cross(x[:, 1], x[:, 2])).sum(-1)


def grid_sample(mode, padding, corners):
    name = {"linear": "bilinear", "cubic": "bicubic"}[mode]
    return lambda x, grid: F.grid_sample(x, grid, name, padding, bool(corners))


def scatter_product(x, updates):
    return x.scatter_reduce(0, torch.tensor(PLACES), updates, "prod")


CASES = [
    *(case(name, twin, ROWS) for name, twin in UNARY.items()),
    *(case(name, twin, ROWS, ROWS) for name, twin in BINARY.items()),
    *(
        case(f"Reduce{name}", functools.partial(twin, dim=1), ROWS, np.array([1]), keepdims=0)
        for name, twin in REDUCTIONS.items()
    ),
    case("ReduceProd", lambda x: x.prod(1, True), ROWS, np.array([1])),
    case("CumProd", lambda x: x.cumprod(1), ROWS, np.array(1), fills=FINITE),
    case("LogCumSumExp", lambda x: x.logcumsumexp(1), ROWS, axis=1, fills=FINITE),
    case("Mod", torch.fmod, ROWS, ROWS, fmod=1),
    case("Clip", lambda x: x.clamp(-1, 1), ROWS, np.array(-1.0), np.array(1.0)),
    case("HardSigmoid", lambda x: F.hardsigmoid(x * 3), ROWS, alpha=0.5),
    case("PRelu", F.prelu, ROWS, (4,)),
    case("ThresholdedRelu", lambda x: F.threshold(x, 1, 0), ROWS),
    case("Det", determinant, (9, 3, 3), fills=FINITE),
    *(
        case(
            "LpPool", functools.partial(lp_pool, p=p), IMAGE, kernel_shape=[2, 2], p=p, fills=FINITE
        )
        for p in (1, 2, 3)
    ),
    *(
        case("GlobalLpPool", lambda x, p=p: x.norm(p, (2, 3), True), IMAGE, p=p, fills=FINITE)
        for p in (2, 3)
    ),
    case(
        "MaxPool",
        lambda x: F.max_pool2d(x, 3, 2, 1),
        IMAGE,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
    ),
    case("MaxPool", lambda x: F.max_pool2d(x, (4, 5)), IMAGE, kernel_shape=[4, 5]),
    case("GlobalMaxPool", lambda x: F.adaptive_max_pool2d(x, 1), IMAGE),
    case("LRN", lambda x: F.local_response_norm(x, 3), IMAGE, size=3, fills=FINITE),
    case("LayerNormalization", lambda x, w: F.layer_norm(x, (4,), w), ROWS, (4,)),
    case("RMSNormalization", lambda x, w: F.rms_norm(x, (4,), w, 1e-5), ROWS, (4,)),
    case(
        "InstanceNormalization",
        lambda x, w, b: F.instance_norm(x, None, None, w, b),
        IMAGE,
        (3,),
        (3,),
    ),
    case("LpNormalization", F.normalize, ROWS, fills=["constant", "ties", "large"]),
    case(
        "SoftmaxCrossEntropyLoss",
        lambda x: F.cross_entropy(x, torch.tensor(LABELS), ignore_index=3),
        ROWS,
        LABELS,
        ignore_index=3,
    ),
    case(
        "NegativeLogLikelihoodLoss",
        lambda x: F.nll_loss(x, torch.tensor(LABELS), ignore_index=3),
        ROWS,
        LABELS,
        ignore_index=3,
    ),
    case(
        "Attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, torch.tensor(PLACES.T > 1)),
        (1, 1, 4, 2),
        (1, 1, 3, 2),
        (1, 1, 3, 2),
        PLACES.T > 1,
        fills=FINITE,
    ),
    case("ScatterElements", scatter_product, (4, 4), PLACES, (3, 4), reduction="mul", fills=FINITE),
    *(
        case(
            "GridSample",
            grid_sample(mode, padding, corners),
            (1, 2, 5, 3),
            (1, 6, 6, 2),
            mode=mode,
            padding_mode=padding,
            align_corners=corners,
            fills=FINITE,
        )
        for mode in ("linear", "cubic")
        for padding in ("zeros", "border", "reflection")
        for corners in (0, 1)
    ),
]


@pytest.mark.parametrize(("op_type", "twin", "operands", "fills", "attributes"), CASES)
def test_gradients_at_singular_points_are_pytorchs(op_type, twin, operands, fills, attributes, rng):
    m = Model(onnx.defs.onnx_opset_version())
    given = [m.input(rng.standard_normal(x)) if isinstance(x, tuple) else x for x in operands]
    graph = tvmops.from_onnx(m.proto(getattr(m, op_type)(*given, **attributes)))
    assert_gradients_match_pytorch(graph, twin, m.feed.values(), list(m.feed), fills)


def test_the_compiled_norm_of_a_row_of_zeros_has_no_slope():
    m, x = Model(), np.float32([[0, 0], [3, 4]])
    graph = tvmops.from_onnx(m.proto(m.ReduceL2(m.input(x), [1], keepdims=0)))
    found = tvmops.compile(tvmops.vjp(graph))(x, np.ones(2, "float32"))
    np.testing.assert_allclose(found, [[0, 0], [0.6, 0.8]], rtol=1e-6)
