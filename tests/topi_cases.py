"""A call of each operator of the installed TOPI: its arguments, with arrays for its tensors."""

import numpy as np
from tvm import tirx, topi

_rng = np.random.default_rng(0)


def f(*shape, low=-2.0, high=2.0):
    return _rng.uniform(low, high, shape).astype("float32")


def positive(*shape):
    return f(*shape, low=0.2)


def ints(low, high, *shape, dtype="int32"):
    return _rng.integers(low, high, shape).astype(dtype)


def given(*values, dtype="int32"):
    return np.array(values, dtype)


def flags(*shape):
    return f(*shape) > 0


def boxes(*shape):
    corner = f(*shape, 2, low=0, high=4)
    return np.concatenate([corner, corner + f(*shape, 2, low=1, high=3)], -1)


NCHW, NHWC, OIHW, HWIO = f(2, 4, 8, 7), f(2, 8, 7, 4), f(6, 4, 3, 3), f(3, 3, 4, 6)
NCW, NCDHW, X = f(2, 4, 11), f(1, 2, 4, 5, 6), f(3, 4, 5)
ROIS = np.concatenate([np.float32([[0], [1], [1]]), boxes(3)], 1)
DETECTIONS = np.concatenate(
    [ints(0, 2, 1, 6, 1), f(1, 6, 1, low=0, high=1), boxes(1, 6)], -1, dtype="float32"
)
UNARY = (
    "identity negative exp erf tanh tan cos cosh sin sinh asinh atan floor ceil sign trunc abs "
    "isnan isfinite isinf round sigmoid fast_exp fast_tanh fast_erf shape tensor_size nn.relu "
    "nn.softplus nn.flatten nn.softmax nn.fast_softmax nn.log_softmax transpose flip sort "
    "argsort topk cumsum cumprod "
)
BINARY = (
    "add subtract multiply divide floor_divide log_add_exp mod floor_mod maximum minimum atan2 "
    "greater less equal not_equal greater_equal less_equal nn.add "
)
ON_INTEGERS = (
    "divide floor_divide mod floor_mod bitwise_and bitwise_or bitwise_xor left_shift right_shift"
)

CASES = [
    *((name, X) for name in UNARY.split()),
    *((name, f(9, low=-0.9, high=0.9)) for name in ("acos", "asin", "atanh")),
    *((name, positive(9) + 1) for name in ("acosh", "log", "log2", "log10", "sqrt", "rsqrt")),
    *((name, X, f(4, 1)) for name in BINARY.split()),
    *((name, ints(-9, 9, 3, 5), ints(1, 5, 5)) for name in ON_INTEGERS.split()),
    *((f"logical_{name}", flags(3, 5), flags(5)) for name in ("and", "or", "xor")),
    *((name, X, axis) for name in ("sum", "max", "min", "prod", "argmax", "argmin")
        for axis in (1, None)),
    *((name, flags(3, 2), 1) for name in ("all", "any")),
    ("argmax", ints(0, 2, 4, 9), 1, True, True),
    ("power", positive(3, 5), f(5)),
    ("logical_not", flags(5)),
    ("bitwise_not", ints(-9, 9, 5)),
    ("clip", X, -0.5, 1.0),
    ("fixed_point_multiply", ints(-9999, 9999, 19), 1395864320, -3),
    ("fixed_point_multiply", ints(-9999, 9999, 19), 1 << 30, 2),
    ("fixed_point_multiply_per_axis", ints(-999, 999, 3, 4), ints(1 << 30, 1 << 31, 4),
        ints(0, 3, 4), ints(0, 3, 4), 1, 1, [1]),
    ("cast", X * 9, "int8"),
    ("cast", X, "float16"),
    ("reinterpret", X, "int32"),
    ("elemwise_sum", [X, f(3, 4, 5), X]),
    ("full", (2, 3), "float32", 1.5),
    ("full_like", X, 2.5),
    ("eye", 3, 4, 1),
    ("index_put", f(4, 5), [given(0, 3, 0), given(1, 4, 1)], f(3), True),
    ("collapse_sum", X, (4, 1)),
    ("const_vector", (1.0, 2.0, 4.0)),
    ("expand_dims", X, 1, 2),
    ("expand_like", f(3, 5), X, [1]),
    ("reverse_sequence", X, given(1, 4, 2)),
    ("strided_slice", X, [0, 3, 1], [2, 0, 5], [1, -1, 2]),
    ("dynamic_strided_slice", X, given(0, 1, 1), given(2, 4, 5), given(1, 1, 2), (2, 3, 2)),
    ("strided_set", f(4, 5), f(2, 2), given(0, 1), given(2, 5), given(1, 2)),
    ("reshape", X, (6, 10)),
    ("squeeze", f(3, 1, 2)),
    ("concatenate", [X, f(3, 2, 5)], 1),
    ("stack", [X, X * 2], 2),
    ("split", X, [1, 3], 2),
    *(("take", X, ints(low, high, 2, 3), 1, 0, mode)
        for low, high, mode in ((0, 4, "fast"), (-9, 9, "clip"), (-9, 9, "wrap"), (-9, 9, "nan"))),
    ("gather", X, 1, ints(0, 4, 3, 2, 5)),
    ("gather_nd", X, ints(0, 3, 2, 6)),
    ("matmul", f(4, 3), f(5, 4), True, True),
    ("tensordot", X, f(4, 5, 2), 2),
    ("arange", 1, 9.5, 2),
    ("meshgrid", [f(3), f(4)], "xy"),
    ("repeat", X, 2, 1),
    ("tile", X, (2, 1, 2)),
    ("dyn_tile", X, (6, 4, 10), 3),
    ("layout_transform", NCHW, "NCHW", "NCHW2c"),
    ("sequence_mask", X, given(1, 3, 0, 2), -1.0),
    ("where", flags(4, 5), X, f(5)),
    ("one_hot", ints(-1, 5, 6), tirx.const(1.0), tirx.const(0.0), 4, -1, "float32"),
    ("unravel_index", given(7, 22, 1), given(4, 6)),
    ("sparse_to_dense", given([0, 1], [2, 3]), (3, 4), f(2), tirx.const(0.0)),
    ("matrix_set_diag", X, f(3, 4)),
    ("adv_index", X, [given(0, 2), given(3, 1)]),
    ("sliding_window", X, 1, [2, 3], [1, 2]),
    ("trilu", X, tirx.const(1), True),
    ("index_tensor", X, [given(0, 2), given(3, 1)]),
    ("hamming_window", tirx.const(9), tirx.const(True), tirx.const(0.54), tirx.const(0.46),
        "float32"),
    ("broadcast_to", f(4, 1), (3, 4, 5)),
    ("slice_scatter", X, f(3, 4, 5), 0, 4, 1, 1),
    ("scatter_nd", X, given([0, 2, 0]), f(3, 4, 5), "add"),
    ("scatter_elements", X, ints(0, 4, 3, 2, 5), f(3, 2, 5), 1, "max"),
    ("slice_scatter", X, f(3, 2, 5), 0, 4, 2, 1),
    ("sparse_reshape", given([0, 1], [2, 3]), given(3, 4), given(6, -1), (2, 2), (2,)),
    ("scanop", X, tirx.max, -9.0, "running_max", 1),
    ("einsum", "abc,cb->a", X, f(5, 4)),
    ("searchsorted", np.sort(f(3, 9)), f(3, 4)),
    ("stft", f(2, 24), 8, 4, 8, f(8), False, True, (2, 5, 5, 2)),
    ("dft", f(2, 6), f(2, 6), tirx.const(False)),
    *((f"nn.{name}", X, [0, 1, 2], [1, 2, 0])
        for name in ("pad", "mirror_pad", "reflect_pad", "replicate_pad", "circular_pad")),
    ("nn.conv", NCHW, OIHW, 2, 1, 1, 1, "NCHW"),
    *((f"nn.{name}", NCHW, OIHW, 2, 1, 1) for name in ("conv2d", "conv2d_nchw")),
    ("nn.conv2d_nhwc", NHWC, HWIO, 1, 2, 2),
    ("nn.conv2d_hwcn", f(8, 7, 4, 2), HWIO, 1, 1, 1),
    *((f"nn.{name}", NCW, f(6, 4, 3), 2, "SAME") for name in ("conv1d", "conv1d_ncw")),
    ("nn.conv1d_nwc", f(2, 11, 4), f(3, 4, 6)),
    ("nn.group_conv1d_ncw", NCW, f(6, 2, 3), 1, 1, 1, 2),
    ("nn.group_conv1d_nwc", f(2, 11, 4), f(3, 2, 6), 1, 1, 1, 2),
    ("nn.conv2d_NCHWc", f(1, 2, 6, 6, 4), f(2, 2, 3, 3, 4, 4), 1, 1, 1, "NCHW4c", "NCHW4c"),
    ("nn.conv2d_NCHWc_OIHWo", f(1, 2, 6, 6, 4), f(2, 8, 3, 3, 4), 1, 1, 1, "NCHW4c", "NCHW4c"),
    ("nn.conv2d_NCHWc_int8", ints(0, 255, 1, 2, 6, 6, 4, dtype="uint8"),
        ints(-128, 127, 2, 2, 3, 3, 1, 4, 4, dtype="int8"), 1, 1, 1, "NCHW4c", "NCHW4c"),
    ("nn.conv2d_winograd_weight_transform", OIHW, 2),
    ("nn.conv3d_winograd_weight_transform", f(2, 2, 3, 3, 3), 2),
    ("nn.group_conv2d_nchw", NCHW, f(6, 2, 3, 3), 1, 1, 1, 2),
    ("nn.group_conv2d_nhwc", NHWC, f(3, 3, 2, 6), 1, 1, 1, 2),
    ("nn.unpack_NCHWc_to_nchw", f(1, 2, 3, 3, 4), "float32"),
    ("nn.conv2d_winograd_nhwc", f(1, 8, 8, 4), HWIO, (1, 1), (1, 1), (1, 1), "float32"),
    ("nn.conv2d_winograd_nchw", f(1, 4, 8, 8), OIHW, (1, 1), (1, 1), (1, 1), "float32"),
    ("nn.conv2d_winograd_nhwc_without_weight_transform", f(1, 8, 8, 4), f(6, 6, 6, 4), (1, 1),
        (1, 1), (1, 1), "float32"),
    ("nn.conv2d_winograd_nchw_without_weight_transform", f(1, 4, 8, 8), f(6, 6, 4, 6), (1, 1),
        (1, 1), (1, 1), "float32"),
    ("nn.conv3d_ncdhw", NCDHW, f(3, 2, 3, 3, 3), 1, 1, 1, 1),
    ("nn.conv3d_ndhwc", f(1, 4, 5, 6, 2), f(3, 3, 3, 2, 3), 2, 1, 1, 1),
    *(("nn.correlation_nchw", NCHW, NCHW[::-1].copy(), 1, 2, 1, 1, (2, 2), product)
        for product in (True, False)),
    ("nn.deformable_conv2d_nchw", NCHW, f(2, 18, 8, 7), OIHW, 1, 1, 1, 1, 1, "float32"),
    ("nn.deformable_conv2d_nhwc", NHWC, f(2, 8, 7, 18), HWIO, 1, 1, 1, 1, 1, "float32"),
    ("nn.dilate", X, [1, 2, 3]),
    ("nn.depthwise_conv2d_nchw", NCHW, f(4, 2, 3, 3), 1, 1, 1),
    ("nn.depthwise_conv2d_nhwc", NHWC, f(3, 3, 4, 1), 2, 1, 1),
    ("nn.depthwise_conv2d_backward_input_nhwc", f(3, 3, 4, 1), NHWC, NHWC.shape, NHWC.shape, 1, 1),
    ("nn.depthwise_conv2d_backward_weight_nhwc", NHWC, NHWC + 1, NHWC.shape, (3, 3, 4, 1), 1, 1),
    ("nn.depthwise_conv2d_NCHWc", f(1, 2, 6, 6, 4), f(2, 1, 3, 3, 1, 4),
        1, 1, 1, "NCHW4c", "NCHW4c"),
    ("nn.leaky_relu", X, 0.1),
    ("nn.prelu", X, f(4)),
    ("nn.dense", f(3, 5), f(4, 5), f(4)),
    ("nn.matmul", X, f(5, 2)),
    ("nn.dense_pack", f(3, 5), f(2, 5, 4)),
    ("nn.batch_matmul", X, f(3, 2, 5)),
    ("nn.scale_shift_nchw", NCHW, f(4), f(4)),
    ("nn.scale_shift_nhwc", NHWC, f(4), f(4)),
    ("nn.scale_shift_nchwc", f(1, 2, 3, 3, 4), f(2, 4), f(2, 4)),
    *(
        case
        for kind in ("max", "avg")
        for case in (
            ("nn.global_pool", NCHW, kind),
            ("nn.pool_grad", f(2, 4, 4, 4), NCHW, (3, 3), (2, 2), (1, 1, 1, 1), kind),
            ("nn.adaptive_pool", NCHW, (3, 5), kind),
            ("nn.adaptive_pool1d", NCW, (4,), kind),
            ("nn.adaptive_pool3d", NCDHW, (3, 2, 4), kind),
            ("nn.pool1d", NCW, (3,), (2,), (1,), (1, 1), kind, True, "NCW", False),
            ("nn.pool2d", NCHW, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), kind, True),
            ("nn.pool3d", NCDHW, (2, 2, 2), (2, 2, 2), (1, 1, 1), (0,) * 6, kind),
        )
    ),
    ("nn.conv1d_transpose_ncw", NCW, f(4, 3, 3), 2, 1, "float32", 1),
    ("nn.group_conv1d_transpose_ncw", NCW, f(4, 3, 3), 2, 1, "float32", 1, 2),
    ("nn.conv2d_transpose_nchw", NCHW, f(4, 3, 3, 3), (2, 2), 1, "float32", (1, 0)),
    ("nn.group_conv2d_transpose_nchw", NCHW, f(4, 3, 3, 3), (2, 2), 1, "float32", (0, 0), 2),
    ("nn.conv3d_transpose_ncdhw", NCDHW, f(2, 3, 3, 3, 3), (2, 1, 2), 1, "float32", (0, 0, 0)),
    ("nn.group_conv3d_transpose_ncdhw", NCDHW, f(2, 3, 3, 3, 3), (2, 1, 2),
        1, "float32", (0, 0, 0), 2),
    ("nn.binarize_pack", f(3, 64)),
    ("nn.binary_dense", ints(0, 1 << 32, 3, 2, dtype="uint32"),
        ints(0, 1 << 32, 4, 2, dtype="uint32")),
    *((f"nn.simulated_{name}", X * 9, tirx.const(2), positive(4), ints(-3, 3, 4), 1)
        for name in ("quantize", "dequantize")),
    *(("nn.upsampling", NCHW, 2, 1.5, "NCHW", method)
        for method in ("nearest_neighbor", "bilinear")),
    ("nn.upsampling3d", NCDHW, 2, 1, 2),
    ("nn.instance_norm", NCHW, f(4), f(4), 1, [2, 3]),
    ("nn.layer_norm", X, f(5), f(5), [2]),
    ("nn.group_norm", NCHW, f(4), f(4), 2, 1, [2, 3]),
    ("nn.rms_norm", X, f(5), [2]),
    ("nn.lrn", NCHW, 3),
    *(("nn.batch_norm", NCHW, f(4), f(4), f(4), positive(4), 1, 1e-5, True, True, mode, 0.1)
        for mode in (False, True)),
    ("nn.bitpack", ints(0, 4, 2, 64), 2, 1, 1, "uint32"),
    ("nn.bitserial_conv2d_nchw", ints(0, 4, 1, 32, 4, 4, dtype="uint32"),
        ints(0, 2, 2, 32, 3, 3, dtype="uint32"), 1, 1, 2, 1, "uint32", "int32", False),
    ("nn.bitserial_conv2d_nhwc", ints(0, 4, 1, 4, 4, 32, dtype="uint32"),
        ints(0, 2, 3, 3, 32, 2, dtype="uint32"), 1, 1, 2, 1, "uint32", "int32", False),
    ("nn.bitserial_dense", ints(0, 4, 2, 32, dtype="uint32"), ints(0, 2, 3, 32, dtype="uint32"),
        2, 1),
    ("nn.fifo_buffer", f(3, 1, 5), X, 1),
    ("nn.depth_to_space", NCHW, 2),
    ("nn.space_to_depth", f(1, 2, 4, 6), 2),
    ("nn.space_to_batch_nd", NHWC, [2, 2], [0, 1], [0, 0]),
    *(("nn.nll_loss", f(6, 4), given(0, 3, -100, 1, 1, 2), positive(4), kind, -100)
        for kind in ("mean", "none")),
    *(("image.resize2d", NCHW, [0.0] * 4, (5, 12), "NCHW", method)
        for method in ("nearest_neighbor", "linear", "cubic")),
    ("image.resize1d", NCW, [0.0] * 2, (7,)),
    ("image.resize3d", NCDHW, [0.0] * 6, (3, 7, 4)),
    ("image.crop_and_resize", NCHW, boxes(3) / 7, given(0, 1, 1), (3, 4), "NCHW", "bilinear", 0.0),
    ("image.dilation2d_nchw", NCHW, f(4, 3, 3), 1, 1, 1),
    ("image.dilation2d_nhwc", NHWC, f(3, 3, 4), 2, 1, 1),
    *(("image.grid_sample", NCHW, f(2, 2, 3, 4), method, "NCHW", mode)
        for method, mode in
        (("bilinear", "zeros"), ("nearest", "reflection"), ("bicubic", "border"))),
    ("image.affine_grid", f(2, 2, 3), (3, 4)),
    ("vision.multibox_transform_loc", f(1, 3, 5), f(1, 20), boxes(1, 5), (0.1, 0.1, 0.2, 0.2)),
    ("vision.get_valid_counts", DETECTIONS, 0.3),
    ("vision.non_max_suppression", DETECTIONS, given(6), given(range(6))),
    ("vision.all_class_non_max_suppression", boxes(1, 6), positive(1, 2, 6), 3, 0.5, 0.1),
    ("vision.roi_align", NCHW, ROIS, 2, 1.0),
    ("vision.roi_align_nchw", NCHW, ROIS, 2, 1.0, "max", 2),
    ("vision.roi_align_nhwc", NHWC, ROIS, 2, 1.0, "avg", -1, True),
    *((f"vision.{name}", NCHW, ROIS, 2, 1.0) for name in ("roi_pool", "roi_pool_nchw")),
]  # fmt: skip


def function_of(name):
    *modules, last = name.split(".")
    return getattr(getattr(topi, modules[0]) if modules else topi, last)
