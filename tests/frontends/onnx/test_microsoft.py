"""The operators of com.microsoft give what ONNX Runtime gives. A test's cases share one graph."""

import numpy as np
import pytest
from comparing import assert_close, normal
from onnx import helper
from onnx_models import Model, run_onnxruntime

import tvmops


class Fused(Model):
    """`m.ms.Gelu(x)` adds a node of com.microsoft, and compares all its outputs in the end."""

    def __init__(self, rng, opset=18):
        super().__init__(opset)
        self.rng, self.ends = rng, []

    @property
    def ms(self):
        return _Microsoft(self)

    def floats(self, *shape):
        return self.input(normal(self.rng, *shape))

    def weight(self, *shape):
        return normal(self.rng, *shape) / np.float32(shape[0] ** 0.5)

    def codes(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def proto(self, *outputs):
        model = super().proto(*outputs)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model

    def compare(self):
        self.assert_matches_onnxruntime(*self.ends)


class _Microsoft:
    def __init__(self, model):
        self.model = model

    def __getattr__(self, op_type):
        def add(*operands, compared=None, **attributes):
            first = getattr(self.model, op_type)(*operands, domain="com.microsoft", **attributes)
            names = self.model.nodes[-1].output
            self.model.ends += [names[n] for n in compared or range(len(names))]
            return first

        return add


@pytest.fixture
def m(rng):
    return Fused(rng)


def int32(*values):
    return np.array(values, "int32")


def test_fused_products_and_activations(m):
    x, w, bias = m.floats(2, 4, 7, 6), m.weight(6, 2, 3, 3), m.weight(6)
    window = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}
    m.ms.FusedConv(x, w, bias, m.floats(2, 6, 4, 6), activation="Relu", **window)
    for name, numbers in {
        "Clip": [-1.0, 0.5],
        "LeakyRelu": [0.3],
        "HardSigmoid": [0.3, 0.4],
    }.items():
        m.ms.FusedConv(x, w, activation=name, activation_params=numbers, **window)
    a, b = m.floats(5, 3), m.weight(7, 5)
    options = {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}
    activations = {
        "Tanh": {}, "Sigmoid": {}, "Softplus": {}, "Softsign": {}, "Elu": {"alpha": 0.7},
        "ThresholdedRelu": {"alpha": 0.2}, "Selu": {"alpha": 1.5, "gamma": 1.1},
        "ScaledTanh": {"alpha": 1.5, "beta": 0.3},
        "ParametricSoftplus": {"alpha": 1.5, "beta": 0.3},
    }  # fmt: skip
    for name, numbers in activations.items():
        numbers = {f"activation_{key}": value for key, value in numbers.items()}
        m.ms.FusedGemm(a, b, m.weight(7), activation=name, **options, **numbers)
    m.ms.FusedMatMul(m.floats(2, 3, 5, 4), m.floats(3, 6, 5), transA=1, transB=1, alpha=0.25)
    turned = {"transBatchA": 1, "transBatchB": 1, "transB": 1}
    m.ms.FusedMatMul(m.floats(4, 2, 3, 5), m.floats(6, 2, 3, 5), **turned)
    m.ms.Gelu(x), m.ms.BiasGelu(x, bias), m.ms.FastGelu(x), m.ms.FastGelu(x, bias)
    m.ms.QuickGelu(x), m.ms.QuickGelu(x, alpha=1.0)
    m.compare()


def test_normalisations_in_an_opset_before_onnx_had_them(rng):
    m = Fused(rng, opset=11)
    x, gain, shift, bias = m.floats(2, 3, 10), m.weight(10), m.weight(10), m.weight(10)
    m.ms.SkipLayerNormalization(
        x, m.floats(2, 3, 10), gain, shift, bias, outputs=4, compared=(0, 3)
    )
    m.ms.SkipLayerNormalization(x, m.floats(3, 10), gain, epsilon=0.1)
    m.ms.SkipSimplifiedLayerNormalization(x, x, gain, bias, outputs=4, compared=(0, 3))
    m.ends.append(m.LayerNormalization(x, gain, shift, axis=-1, epsilon=0.01, stash_type=1))
    m.SimplifiedLayerNormalization(x, m.weight(3, 10), axis=1, epsilon=0.01, outputs=2)
    m.ends += m.nodes[-1].output
    tokens, segments = (m.input(rng.integers(0, n, (2, 4), "int32")) for n in (9, 2))
    words, places, kinds = m.weight(9, 10), m.weight(6, 10), m.weight(2, 10)
    mask = m.input(int32([1, 1, 1, 0], [1, 0, 0, 0]))
    m.ms.EmbedLayerNormalization(
        tokens, segments, words, places, kinds, gain, shift, mask, outputs=3
    )
    order = m.input(int32([5, 0, 2, 2]))
    m.ms.EmbedLayerNormalization(tokens, "", words, places, "", gain, shift, "", order, outputs=2)
    m.compare()


def test_bias_softmax_which_onnxruntime_has_only_for_gpus(m, rng):
    x, inner, outer = normal(rng, 2, 3, 4, 5), normal(rng, 2, 1, 1, 5), normal(rng, 1, 3, 4, 5)
    m.ms.BiasSoftmax(m.input(x), inner, axis=3, is_inner_broadcast=1)
    m.ms.BiasSoftmax(m.input(x), outer, axis=2, is_inner_broadcast=0)
    for ours, bias, axes in zip(m.run(*m.ends), (inner, outer), (3, (2, 3)), strict=True):
        powers = np.exp(x.astype("float64") + bias)
        assert_close(ours, powers / powers.sum(axes, keepdims=True))


def test_attention_with_each_kind_of_mask_and_a_past(m, rng):
    x, layer = m.floats(2, 5, 8), (m.weight(8, 24), m.weight(24))
    raw = rng.integers(0, 2, (2, 5, 5), "int32") | np.eye(5, dtype="int32")
    for mask in (int32(5, 2), int32(4, 5, 1, 2), raw[:, 0], raw):
        m.ms.Attention(x, *layer, m.input(mask), num_heads=2)
    m.ms.Attention(x, *layer, m.input(raw), num_heads=4, mask_filter_value=-1.5, scale=0.3)
    m.ms.Attention(x, *layer, "", "", m.floats(1, 2, 5, 5), num_heads=2, unidirectional=1)
    m.ms.Attention(x, *layer, num_heads=2, qkv_hidden_sizes=[6, 6, 12])
    past, mask = m.floats(2, 2, 2, 3, 4), m.input(int32([1] * 8, [0, 1] * 4))
    m.ms.Attention(x, *layer, mask, past, num_heads=2, unidirectional=1, outputs=2)
    m.ms.Attention(m.floats(2, 1, 8), *layer, "", past, num_heads=2, unidirectional=1, outputs=2)
    m.compare()


def test_multi_head_attention(m):
    q, k, v, bias = m.floats(2, 4, 8), m.floats(2, 6, 8), m.floats(2, 6, 12), m.weight(28)
    m.ms.MultiHeadAttention(q, k, v, bias, m.input(int32(6, 3)), m.floats(2, 1, 4, 6), num_heads=2)
    m.ms.MultiHeadAttention(q, m.floats(2, 2, 7, 4), m.floats(2, 2, 7, 4), num_heads=2, scale=0.2)
    past = m.floats(2, 2, 3, 4), m.floats(2, 2, 3, 4)
    inputs = q, m.floats(2, 4, 8), m.floats(2, 4, 8), m.weight(24), "", "", *past
    m.ms.MultiHeadAttention(*inputs, num_heads=2, unidirectional=1, outputs=3)
    m.compare()


def test_packed_heads_are_the_same_as_separate_ones(m, rng):
    packed = normal(rng, 2, 5, 2, 3, 4)
    q, k, v = (m.input(packed[:, :, :, n].reshape(2, 5, 8)) for n in range(3))
    m.ms.MultiHeadAttention(q, k, v, num_heads=2)
    m.ms.MultiHeadAttention(m.input(packed), num_heads=2)
    m.ms.MultiHeadAttention(q, m.input(packed[:, :, :, 1:].copy()), num_heads=2)
    separate, *others = m.run(*m.ends)
    for other in others:
        assert_close(other, separate)


def angles(rng, *shape):
    turns = normal(rng, *shape)
    return np.cos(turns), np.sin(turns)


def test_rotary_embedding(m, rng):
    places = m.input(rng.integers(0, 9, (2, 3)))
    for interleaved in (0, 1):
        options = {"interleaved": interleaved}
        m.ms.RotaryEmbedding(m.floats(2, 3, 16), places, *angles(rng, 9, 4), **options)
        options |= {"rotary_embedding_dim": 4, "num_heads": 2}
        first = m.input(np.array([5]))
        m.ms.RotaryEmbedding(m.floats(2, 2, 3, 8), first, *angles(rng, 9, 2), **options)
    m.compare()


def test_a_partial_rotation_with_tables_of_half_a_head(m, rng):
    places, first = m.input(rng.integers(0, 9, (2, 3))), m.input(np.array([5]))
    for interleaved, width in ((0, 4), (1, 6)):
        options = {"interleaved": interleaved, "rotary_embedding_dim": width, "num_heads": 2}
        m.ms.RotaryEmbedding(m.floats(2, 3, 16), places, *angles(rng, 9, 4), **options)
        m.ms.RotaryEmbedding(m.floats(2, 2, 3, 8), first, *angles(rng, 9, 4), **options)
    m.compare()


def grouped(m, new, cached, lengths, *rest, total=None, packed=False, **options):
    batch = len(lengths)
    inputs = [m.floats(batch, new, width) for width in ((128,) if packed else (64, 32, 32))]
    inputs += [""] * (3 - len(inputs))
    inputs += [m.floats(batch, 2, cached, 16) if cached else "" for _ in range(2)]
    inputs += [m.input(int32(*lengths) - 1), np.int32(total or max(lengths))]
    m.ms.GroupQueryAttention(*inputs, *rest, num_heads=4, kv_num_heads=2, outputs=3, **options)


def test_group_query_attention(m, rng):
    tables = angles(rng, 12, 8)
    grouped(m, 5, 0, [5, 5])
    grouped(m, 5, 0, [5], *tables, do_rotary=1, packed=True, local_window_size=2)
    grouped(m, 1, 6, [7, 3], *tables, do_rotary=1, rotary_interleaved=1, scale=0.1)
    grouped(
        m, 3, 4, [7], *tables, m.input(np.array([[9, 2, 4]])), m.floats(1, 4, 3, 7), do_rotary=1
    )
    grouped(m, 1, 9, [4, 6], local_window_size=3)  # a cache with room to spare
    grouped(m, 4, 0, [4], softcap=1.5)
    grouped(m, 4, 0, [4], smooth_softmax=1)
    grouped(m, 1, 3, [4], "", "", "", "", m.floats(4))
    grouped(m, 4, 0, [4], causal=0)
    m.compare()


@pytest.mark.parametrize("length", [0, -3, 9])
def test_a_length_outside_the_cache_is_an_index_error(m, length):
    grouped(m, 1, 4, [length], total=5)
    with pytest.raises(IndexError):
        m.run(*m.ends)


def test_quantised_products(m, rng):
    x, scales = m.floats(2, 5, 19), rng.uniform(0.01, 0.02, 21).astype("float32")
    scale, bias = np.float32(0.03), m.weight(21)
    for dtype in ("int8", "uint8"):
        # Without VNNI, ONNX Runtime's sums of full-range bytes saturate.
        b, zeros = m.codes(dtype, 19, 21) // 2, m.codes(dtype, 21) // 2
        a, zero = m.input(m.codes("uint8", 5, 19)), np.uint8(101)
        m.ms.DynamicQuantizeMatMul(x, b, scales, zeros, bias)
        m.ms.DynamicQuantizeMatMul(x, b, scale)
        m.ms.MatMulIntegerToFloat(a, b, scale, scales, zero, zeros, bias)
        factors = a, scale, zero, b.T, scales, zeros, rng.integers(-999, 999, 21, "int32")
        m.ms.QGemm(*factors, transB=1, alpha=0.5)
        m.ms.QGemm(*factors, np.float32(0.37), np.uint8(120), transB=1)
    layer = m.codes("int8", 8, 24) // 2, m.weight(24), np.float32(0.01), np.float32(0.005)
    a = m.input(m.codes("uint8", 2, 5, 8))
    m.ms.QAttention(a, *layer, m.input(int32(5, 3)), np.uint8(128), np.int8(1), num_heads=2)
    m.compare()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantised_layers(m, dtype):
    def scaled(scale):
        return np.float32(scale), m.codes(dtype) // 4

    a, b = ((m.input(m.codes(dtype, *s)), *scaled(0.0213)) for s in ((2, 3, 5, 4), (3, 1, 4)))
    m.ms.QLinearAdd(*a, *b, *scaled(0.0371)), m.ms.QLinearMul(*a, *b, *scaled(0.0917))
    m.ms.QLinearSigmoid(*a, *scaled(0.0071)), m.ms.QLinearLeakyRelu(*a, *scaled(0.0371), alpha=0.2)
    m.ms.QLinearConcat(*scaled(0.0371), *a, a[0], *scaled(0.0113), axis=-1)
    for last in (0, 1):
        m.ms.QLinearGlobalAveragePool(*a, *scaled(0.0171), channels_last=last)
        window = {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "channels_last": last}
        m.ms.QLinearAveragePool(*a, *scaled(0.0171), **window)
    for opset in (11, 13):
        least = np.array(np.iinfo(dtype).min, dtype)
        m.ms.QLinearSoftmax(*a, np.float32(1 / 256), least, axis=2, opset=opset)
    each = np.array([0.01, 0.02, 0.05], "float32"), m.codes(dtype, 3)
    m.ms.DequantizeLinear(m.ms.QuantizeLinear(m.floats(2, 3, 4), *each, axis=1), *each, axis=1)
    m.compare()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_quantised_average_counts_what_its_last_window_overhangs(m, dtype):
    x, y = ((np.float32(scale), m.codes(dtype) // 4) for scale in (0.0213, 0.0171))
    for rank, last, counted in ((1, 0, 1), (2, 0, 1), (2, 1, 1), (2, 0, 0), (3, 1, 1)):
        window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1, 0] * rank}
        modes = {"ceil_mode": 1, "count_include_pad": counted, "channels_last": last}
        image = m.input(m.codes(dtype, 1, *(6, 7, 6, 4)[: rank + 1]))
        m.ms.QLinearAveragePool(image, *x, *y, **window, **modes)
    m.compare()


@pytest.mark.parametrize(
    ("dtype", "direction", "lengths", "listed"),
    [
        ("int8", "forward", None, True),
        ("uint8", "bidirectional", [4, 0, 2], True),
        pytest.param("int8", "bidirectional", None, True, marks=pytest.mark.full),
        pytest.param("int8", "reverse", [1, 5, 3], False, marks=pytest.mark.full),
    ],
)
def test_a_dynamically_quantised_lstm(m, rng, dtype, direction, lengths, listed):
    count, x = 1 + (direction == "bidirectional"), normal(rng, 5, 3, 7)
    x[4] *= 3  # it widens the range only if some sequence is so long
    each = (count, 24) if direction == "forward" else (count,)
    zero = np.full(each, 60 if dtype == "uint8" else 0, dtype)
    w_scale, r_scale = rng.uniform(0.005, 0.01, (2, *each)).astype("float32")
    weights = (m.codes(dtype, count, depth, 24) // 2 for depth in (7, 6))
    extras, options = [""] * 4, {"hidden_size": 6, "direction": direction}
    if lengths:
        extras = m.input(int32(*lengths)), m.floats(count, 3, 6), m.floats(count, 3, 6)
        extras, options = (*extras, m.weight(count, 18)), options | {"clip": 2.0}
    inputs = m.input(x), *weights, m.weight(count, 48), *extras, w_scale, zero, r_scale, zero
    m.ms.DynamicQuantizeLSTM(*inputs, outputs=3, compared=range(not listed, 3), **options)
    if not listed:
        m.nodes[-1].output[0] = ""
    m.compare()


def test_fused_layers_round_halves_only_at_their_end(rng):
    """Against ONNX Runtime on the same numbers in float32. Each has a step past 65504."""

    def build(dtype):
        m, numbers = Fused(rng), np.random.default_rng(0)

        def between(low, high, *shape):
            return numbers.uniform(low, high, shape).astype("float16").astype(dtype)

        x, skip = (m.input(between(3e4, 6e4, 2, 3, 8)) for _ in range(2))
        gain, shift, bias = between(1, 2, 8), between(-1, 1, 8), between(3e4, 6e4, 8)
        m.ms.SkipLayerNormalization(x, skip, gain, shift, bias)
        m.ms.SkipSimplifiedLayerNormalization(x, skip, gain, bias)
        tokens, words = m.input(int32([0, 2, 1])), between(3e4, 6e4, 3, 8)
        tables = words, words[::-1], words
        m.ms.EmbedLayerNormalization(tokens, tokens, *tables, gain, shift, outputs=2)
        m.ms.BiasGelu(m.Neg(x), -bias), m.ms.FastGelu(m.Neg(x), -bias)
        w = between(0.5, 1, 8, 4)
        m.ms.FusedMatMul(x, w, alpha=0.01)
        rows, image = m.input(between(3e4, 6e4, 3, 8)), m.input(between(3e4, 6e4, 1, 8, 2, 2))
        m.ms.FusedGemm(rows, -w, activation="LeakyRelu", activation_alpha=0.01)
        m.ends.append(m.Gemm(rows, w, shift[:4], alpha=0.01))
        leaky = {"activation": "LeakyRelu", "activation_params": [0.01]}
        m.ms.FusedConv(image, -w.T.reshape(4, 8, 1, 1), **leaky)
        return m

    half, single = build("float16"), build("float32")
    expected = run_onnxruntime(single.proto(*single.ends).SerializeToString(), single.feed)
    for ours, theirs in zip(half.run(*half.ends), expected, strict=True):
        assert ours.dtype in ("float16", "int32") and np.isfinite(ours).all()
        assert_close(ours, theirs)


def test_a_softmax_of_halves_takes_the_unrounded_sum(m):
    x = np.array([[60000, 60000, 100]], "float16")
    m.ms.BiasSoftmax(m.input(x), np.array([[6000, 6004, 0]], "float16"), is_inner_broadcast=0)
    assert_close(m.run(*m.ends)[0], np.array([[1, np.exp(4), 0]]) / (1 + np.exp(4)))


def test_an_empty_auto_pad_leaves_the_padding_to_pads(m):
    x, w, codes = m.floats(1, 4, 6, 5), m.weight(4, 4, 3, 3), m.input(m.codes("uint8", 1, 4, 6, 5))
    window, scaled = {"auto_pad": "", "pads": [1, 0, 2, 1]}, (np.float32(0.0213), np.uint8(120))
    m.ends += [m.Conv(x, w, **window), m.ConvTranspose(x, w, auto_pad="")]
    m.ends += [m.ConvInteger(codes, m.codes("uint8", 4, 4, 3, 3), **window)]
    for pool in (m.MaxPool, m.AveragePool, m.LpPool):
        m.ends.append(pool(x, kernel_shape=[3, 3], **window))
    m.ms.FusedConv(x, w, activation="Relu", **window)
    m.ms.QLinearAveragePool(
        codes, *scaled, np.float32(0.0171), scaled[1], kernel_shape=[3, 3], **window
    )
    m.compare()


def test_weights_of_a_few_bits(m, rng):
    x, blocks = m.floats(2, 3, 40), 3
    for bits in (2, 4, 8):
        packed, scales = m.codes("uint8", 7, blocks, 2 * bits), m.weight(7, blocks)
        options = {"K": 40, "N": 7, "bits": bits, "block_size": 16}
        m.ms.MatMulNBits(x, packed, scales, **options)
        zeros = m.codes("uint8", 7 * -(-blocks * bits // 8))
        m.ms.MatMulNBits(x, packed, scales.ravel(), zeros, "", m.weight(7), **options)
        if bits == 4:
            m.ms.MatMulNBits(x, packed, scales, m.weight(7, blocks) + 8, **options)
    packed, groups = m.codes("uint8", 7, blocks, 8), rng.permutation(48).astype("int32") // 16
    m.ms.MatMulNBits(m.floats(3, 48), packed, scales, "", groups, K=48, N=7, block_size=16)
    m.compare()


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Attention", 3, {"num_heads": 2, "do_rotary": 1}, "do_rotary is not supported"),
        ("Attention", 3, {"num_heads": 2}, "8 features are not queries, keys and values"),
        ("MultiHeadAttention", 3, {"num_heads": 3}, "cannot be split into 3 heads"),
        ("MultiHeadAttention", 10, {"num_heads": 2}, "past_sequence_length is not supported"),
        ("FusedConv", 2, {"activation": "Swirl"}, "'Swirl' is not supported"),
        ("MatMulNBits", 3, {"K": 8, "N": 8, "block_size": 16, "bits": 3}, "not 3"),
        ("MatMulNBits", 3, {"K": 1 << 40, "N": 8, "block_size": 16}, "are not 8x"),
        ("Gelu", 1, {"approximate": "tanh"}, "with attribute approximate"),
        ("Gelu", 3, {}, "cannot have 3 inputs"),
        ("BiasGelu", 1, {}, "cannot have 1 inputs"),
    ],
)
def test_what_is_not_handled_is_refused(m, op_type, inputs, attributes, message):
    getattr(m.ms, op_type)(*[m.floats(1, 8, 8)] * inputs, **attributes)
    with pytest.raises(tvmops.Error, match=message):
        tvmops.from_onnx(m.proto(*m.ends))
