"""Tensor operators at other ranks, types and opsets than ONNX's own tests have."""

import itertools

import numpy as np
import pytest
from comparing import assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx_models import Model
from onnx_oracles import assert_agrees, by_onnxruntime, by_reference, ours

import tvmops

F32 = np.float32
REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


def gradient(m, output, seed):
    return tvmops.compile(tvmops.vjp(tvmops.from_onnx(m.proto(output))))(*m.feed.values(), seed)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_scatters_with_repeated_and_negative_indices(dtype, rng):
    m = Model(29)

    def data(*shape):
        return m.input((3 * normal(rng, *shape)).astype(dtype))

    x, places = data(3, 4, 5), m.input(rng.integers(-3, 3, (2, 6, 2)))
    along = m.input(rng.integers(-4, 4, (2, 7, 4)).astype("int32"))
    rows, elements = data(2, 6, 5), data(2, 7, 4)
    for reduction in REDUCTIONS:
        m.ScatterND(x, places, rows, reduction=reduction)
        m.ScatterElements(x, along, elements, axis=-2, reduction=reduction)
    m.ScatterND(x, m.input(np.zeros((0, 1), "int64")), data(0, 4, 5))
    assert_agrees(m, by_reference)


def test_the_mean_of_a_scatter_does_not_overflow():
    m, big = Model(29), 2**63 - 1
    m.ScatterND(m.input(np.array([big, -3])), [[0], [0], [1]], [big, big - 3, 0], reduction="mean")
    m.ScatterND(m.input(np.array([1.5e308])), [[0]], [1.7e308], reduction="mean")
    whole, real = ours(m)
    assert whole.tolist() == [big - 1, -2]
    assert_close(real, [1.6e308])


def test_gathers_and_rearrangements(rng):
    m = Model(24)
    x = m.input(normal(rng, 2, 8, 4, 6))
    m.GatherND(x, m.input(rng.integers(-4, 4, (2, 3, 5, 2))), batch_dims=1)
    m.GatherND(x, m.input(rng.integers(-4, 4, (2, 8, 1))), batch_dims=2)
    m.ReverseSequence(x, m.input(np.array([8, 3])), batch_axis=0, time_axis=1)
    m.ReverseSequence(x, m.input(np.array([1, 2] * 4)))
    for mode in ("DCR", "CRD"):
        m.DepthToSpace(x, blocksize=2, mode=mode)
    m.SpaceToDepth(x, blocksize=2)
    for upper in (0, 1):
        m.Trilu(x, m.input(np.array(-1)), upper=upper)
    m.OneHot(m.input(np.array([[0, -1, 3], [-4, 2, -3]])), 3, F32([-1, 5]), axis=1)
    m.EyeLike(m.input(normal(rng, 3, 5)), k=-1, dtype=TensorProto.INT64)
    update = m.input(normal(rng, 2, 8, 3, 6))
    m.TensorScatter(x, update, m.input(np.array([1, 0])))
    m.TensorScatter(x, update, m.input(np.array([3, 10])), mode="circular")
    m.TopK(m.Round(x), [3], axis=1, largest=0, outputs=2)
    m.Range(F32(1), F32(-2), F32(-0.25))
    assert_agrees(m, by_onnxruntime)


@pytest.mark.parametrize(
    "build",
    [
        lambda m, x, i: m.ScatterND(x, i([[0, 3]]), F32([1]), reduction="max"),
        lambda m, x, i: m.ScatterElements(x, i([[-3]]), F32([[1]]), reduction="mul"),
        lambda m, x, i: m.ReverseSequence(x, i([1, 3, 1])),
        lambda m, x, i: m.TensorScatter(x, np.ones((2, 2), "f"), i([0, 2]), axis=1),
        lambda m, x, i: m.NegativeLogLikelihoodLoss(x, i([0, -1])),
        lambda m, x, i: m.Compress(x, i([False, False, True]), axis=0),
    ],
)
def test_an_index_out_of_range_is_an_index_error(build):
    m = Model(24)
    build(m, m.input(np.ones((2, 3), "float32")), lambda values: m.input(np.array(values)))
    with pytest.raises(IndexError):
        ours(m)


@settings(max_examples=10)
@given(st.lists(st.sampled_from([0.0, -0.0, 2.0, np.nan]), min_size=24, max_size=24))
def test_selections_keep_the_order_of_any_pattern(values):
    x = F32(values).reshape(2, 3, 4)
    m = Model()
    m.NonZero(m.input(x))
    m.Compress("x0", m.input(x[0, 0, :3] != 0), axis=-1)
    places, kept = ours(m)
    np.testing.assert_array_equal(places, np.nonzero(x))
    np.testing.assert_array_equal(kept, np.compress(x[0, 0, :3] != 0, x, -1))


def test_long_selections_and_totals_take_linear_time(rng):
    """In quadratic time they would never end."""
    m, x = Model(26), rng.integers(0, 2, 1 << 21) * 2 - 1
    m.NonZero(m.input(x > 0))
    m.CumProd(m.input(x), 0)
    m.ScatterND("x1", m.input(np.arange(x.size)[::-1, None].copy()), "x1", reduction="mul")
    m.ScatterND("x1", "x2", "x1")
    for actual, expected in zip(ours(m), [np.nonzero(x > 0), x.cumprod(), x * x[::-1], x[::-1]]):
        np.testing.assert_array_equal(actual, expected)


def test_empty_tensors(rng):
    m = Model(22)
    x = m.input(normal(rng, 2, 0, 3))
    for op_type in ("NonZero", "Hardmax", "LogSoftmax", "LpNormalization"):
        getattr(m, op_type)(x)
    m.Compress(x, m.input(np.zeros(0, bool)), axis=1)
    m.Det(m.input(normal(rng, 2, 0, 0)))
    m.ReduceLogSumExp(x, [1])
    m.NonZero(m.input(np.array(3)))
    *empty, determinants, totals, places = ours(m)
    assert [each.shape for each in empty] == [(3, 0), *[(2, 0, 3)] * 4]
    assert determinants.tolist() == [1, 1] and np.isneginf(totals).all() and places.shape == (0, 1)


def test_reductions_and_normalisations(rng):
    m = Model(21)
    x, scale = m.input(normal(rng, 2, 6, 5)), normal(rng, 6)
    for kind in ("L1", "L2", "SumSquare", "LogSumExp"):
        getattr(m, f"Reduce{kind}")(x, [0, -1], keepdims=0)
    m.ReduceLogSum(m.Abs(x), [1])
    for p in (1, 2):
        m.LpNormalization(m.Relu(x), axis=0, p=p)
    m.Hardmax(m.Round(x), axis=1)
    m.GroupNormalization(x, scale, scale[::-1], num_groups=3)
    m.LayerNormalization(x, normal(rng, 6, 5), axis=1, outputs=3)
    m.MeanVarianceNormalization(x, axes=[0, 2])
    m.Mean(x, x, normal(rng, 5))
    m.Selu(x, alpha=2.0, gamma=3.0)
    m.Shrink(x, bias=0.3, lambd=0.7)
    assert_agrees(m, by_onnxruntime)


def test_batch_normalisation_in_training(rng):
    m = Model(15)
    x, scale = m.input(normal(rng, 4, 3, 5)), normal(rng, 3)
    m.BatchNormalization(x, scale, -scale, scale / 2, abs(scale), training_mode=1, outputs=3)
    assert_agrees(m, by_onnxruntime)


@pytest.mark.parametrize("opset", [7, 9, 13])
@pytest.mark.parametrize("others", [["", "", "", ""], [""], ["a", "b", "", ""]])
def test_an_old_batch_normalisation_trains_only_if_it_names_more_outputs(opset, others, rng):
    m, x, (scale, mean) = Model(opset), normal(rng, 6, 3), normal(rng, 2, 3)
    y = m.BatchNormalization(m.input(x), scale, -scale, mean, abs(scale))
    m.nodes[-1].output.extend(others)
    mean, variance = (x.mean(0), x.var(0)) if any(others) else (mean, abs(scale))
    assert_close(m.run(y)[0], (x - mean) / np.sqrt(variance + 1e-5) * scale - scale)


def test_old_opsets(rng):
    m = Model(7)
    x, each = m.input(normal(rng, 2, 3, 4)), normal(rng, 3, 4)
    m.BatchNormalization(x, each, -each, each / 2, abs(each), spatial=0)
    m.TopK(x, k=2, axis=1, outputs=2)
    m.Hardmax(x)
    m.LogSoftmax(x)
    m.ReduceL1(x, axes=[1])
    assert_agrees(m, by_onnxruntime)


def test_determinants_pivot_and_have_a_gradient(rng):
    x = normal(rng, 4, 7, 7)
    x[0, 0, 0], x[1] = 0, np.eye(7)[::-1]
    m = Model()
    y = m.Det(m.input(x))
    expected = np.linalg.det(x.astype("float64"))
    assert_close(gradient(m, y, np.ones(4, F32)), expected[:, None, None] * np.linalg.inv(x).mT)
    x[2, :, 3] = expected[2] = 0
    assert_close(m.run(y)[0], expected)


def test_running_logarithms_survive_any_range(rng):
    x = normal(rng, 3, 13) * 300
    x[0, :2], x[1, 5], x[2, 9] = -np.inf, np.inf, np.nan
    m = Model(29)
    (actual,) = m.run(m.LogCumSumExp(m.input(x), axis=-1))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(actual, np.logaddexp.accumulate(x.astype("d"), 1), rtol=1e-6)


def spelled_out(m, x):
    shifted = m.Sub(x, m.ReduceMax(x, [1]))
    return m.Sub(shifted, m.Log(m.ReduceSum(m.Exp(shifted), [1])))


@pytest.mark.parametrize("build", [lambda m, x: m.LogSoftmax(x), spelled_out])
def test_log_softmax_keeps_a_tiny_rest_and_has_a_gradient_at_ties(build, rng):
    x, seed = F32([[40, 0, 1], [2, 2, -1], [0, -np.inf, 0]]), normal(rng, 3, 3)
    m = Model()
    y = build(m, m.input(x))
    shifted = x.astype("float64") - x.max(1, keepdims=True)
    expected = shifted - np.logaddexp.reduce(shifted, 1, keepdims=True)
    np.testing.assert_allclose(m.run(y)[0], expected, rtol=1e-6)
    assert_close(gradient(m, y, seed), seed - np.exp(expected) * seed.sum(1, keepdims=True))


def test_an_ignored_label_hides_an_infinite_loss(rng):
    m = Model()
    x, labels = normal(rng, 3, 4, 2), np.array([[1, -100], [3, 2], [-100, 0]], "int32")
    x[0, 0, 1] = -np.inf
    inputs = m.input(x), m.input(labels), abs(normal(rng, 4))
    for reduction in ("none", "sum", "mean"):
        m.SoftmaxCrossEntropyLoss(*inputs, ignore_index=-100, reduction=reduction, outputs=2)
    assert_agrees(m, by_reference)


def test_random_operators_have_their_distributions():
    m, n = Model(), 40_000
    ones = m.input(np.ones(n, F32))
    m.RandomUniform(shape=[n], low=2.0, high=4.0)
    m.RandomUniformLike(ones, low=2.0, high=4.0)
    m.RandomNormal(shape=[n], mean=1.0, scale=3.0, seed=0.5)
    m.RandomNormalLike(ones, mean=1.0, scale=3.0, seed=0.5)
    m.Bernoulli(m.input(np.full(n, 0.2, F32)), dtype=TensorProto.BOOL)
    m.Multinomial(m.input(F32([[np.log(3), -np.inf, 0]])), sample_size=n)
    m.Dropout(ones, m.input(np.array(0.75, F32)), m.input(np.array(True)), outputs=2)
    m.Dropout(ones, "x3", m.input(np.array(False)))
    first, second, bell, same, flags, classes, dropped, mask, kept = ours(m)
    assert 2 <= first.min() < 2.01 and 3.99 < first.max() < 4
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02
    assert (bell == same).all() and abs(bell.mean() - 1) < 0.06 and abs(bell.std() - 3) < 0.06
    shares = [flags.mean(), *np.bincount(classes[0]) / n, mask.mean()]
    np.testing.assert_allclose(shares, [0.2, 0.75, 0, 0.25, 0.25], rtol=0.04)
    assert (dropped == 4 * mask).all() and (kept == 1).all()


def test_a_sparse_constant():
    m = Model()
    parts = map(numpy_helper.from_array, (F32([5, 7]), np.array([[0, 1], [1, 2]])))
    (dense,) = m.run(m.Constant(sparse_value=helper.make_sparse_tensor(*parts, [2, 3])))
    assert dense.tolist() == [[0, 5, 0], [0, 0, 7]]


def test_an_absurd_range_is_refused():
    m = Model()
    with pytest.raises(tvmops.Error, match="GiB"):
        m.run(m.Range(0, 1 << 44, 1))


def test_features_and_linear_models(rng):
    m, ml = Model(), {"domain": "ai.onnx.ml"}
    x, whole = m.input(normal(rng, 5, 3)), m.input(np.array([[3, 1, 7], [0, 3, 9]]))
    m.Scaler(x, offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 1.0], **ml)
    for norm in ("MAX", "L1", "L2"):
        m.Normalizer(x, norm=norm, **ml)
    m.Imputer(m.Sqrt(x), imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=np.nan, **ml)
    m.Imputer(whole, imputed_value_int64s=[-1], replaced_value_int64=3, **ml)
    m.LabelEncoder(whole, keys_int64s=[3, 7], values_floats=[0.5, 2.0], default_float=9.0, **ml)
    m.OneHotEncoder(whole, cats_int64s=[1, 3, 9], **ml)
    m.FeatureVectorizer(x, x, inputdimensions=[2, 4], **ml)
    m.ArrayFeatureExtractor(x, [2, 0], **ml)
    linear = {"coefficients": normal(rng, 9).tolist(), "intercepts": [0.1, 0.2, -0.3], **ml}
    m.LinearRegressor(x, targets=3, **linear)
    m.LinearClassifier(x, classlabels_ints=[4, 5, 6], post_transform="SOFTMAX", outputs=2, **linear)
    assert_agrees(m, by_onnxruntime)


def forest(rng, prefix, targets, weights):
    """Four trees, from a lone leaf to one of depth 3, with every kind of test."""
    nodes = [(tree, n) for tree in range(4) for n in range(2 ** (tree + 1) - 1)]
    leaves = [(tree, n) for tree, n in nodes if n >= 2**tree - 1]
    tests = itertools.cycle(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
    return {
        "domain": "ai.onnx.ml",
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [n for _, n in nodes],
        "nodes_modes": ["LEAF" if node in leaves else f"BRANCH_{next(tests)}" for node in nodes],
        "nodes_truenodeids": [0 if node in leaves else 2 * node[1] + 1 for node in nodes],
        "nodes_falsenodeids": [0 if node in leaves else 2 * node[1] + 2 for node in nodes],
        "nodes_featureids": rng.integers(0, 3, len(nodes)).tolist(),
        "nodes_values": rng.choice([-1.0, 0.0, 1.0], len(nodes)).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(nodes)).tolist(),
        f"{prefix}_treeids": [tree for tree, _ in leaves] * targets,
        f"{prefix}_nodeids": [n for _, n in leaves] * targets,
        f"{prefix}_ids": np.arange(targets).repeat(len(leaves)).tolist(),
        f"{prefix}_weights": rng.uniform(*weights, len(leaves) * targets).tolist(),
    }


def test_ensembles_of_trees(rng):
    m = Model()
    x = m.input(rng.choice(F32([-1, 0, 0.5, 1, np.nan]), (40, 3)))
    trees = forest(rng, "target", 2, (-1, 1))
    for how in ("SUM", "AVERAGE", "MIN", "MAX"):
        m.TreeEnsembleRegressor(
            x, n_targets=2, aggregate_function=how, base_values=[1.0, 2.0], **trees
        )
    for labels, weights, options in [
        ([7, 8, 9], (-1, 1), {"post_transform": "SOFTMAX"}),
        ([4, 6], (0, 0.25), {}),
        ([0, 1], (-1, 1), {"post_transform": "LOGISTIC", "base_values": [0.1]}),
    ]:
        trees = forest(rng, "class", 3 if len(labels) == 3 else 1, weights)
        m.TreeEnsembleClassifier(x, classlabels_int64s=labels, outputs=2, **options, **trees)
    assert_agrees(m, by_onnxruntime)


def test_a_tree_with_a_cycle_is_refused(rng):
    m, trees = Model(), forest(rng, "target", 1, (0, 1))
    trees["nodes_truenodeids"][1] = 0
    m.TreeEnsembleRegressor(m.input(normal(rng, 2, 3)), n_targets=1, **trees)
    with pytest.raises(ValueError, match="leads back"):
        ours(m)
