"""The forms of ai.onnx.ml's classifiers and labels, beyond those that converters write."""

import itertools
from pathlib import Path
from statistics import NormalDist

import numpy as np
import onnx
import pytest
from comparing import assert_close, normal
from onnx_models import Model
from onnx_oracles import assert_agrees, assert_same_output, by_onnxruntime, ours, proto

import tvmops

ML = {"domain": "ai.onnx.ml"}
STEPS = np.float32([[-1], [0.5], [2]])
NAMES = np.array(["cat", "dog", "eel"], object)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "graph-v1-labels.tvmops"
quietly = pytest.mark.filterwarnings("ignore:.*as in ONNX Runtime")


def trees(m, votes, classes=(4, 6), **options):
    """One tree, with a leaf for each of STEPS. `votes` has each leaf's weights by class id."""
    listed = [(n, c, w) for n, leaf in zip((1, 3, 4), votes) for c, w in leaf.items()]
    kind = "strings" if isinstance(classes[0], str) else "int64s"
    return m.TreeEnsembleClassifier(
        m.inputs[0].name if m.inputs else m.input(STEPS),
        nodes_treeids=[0] * 5,
        nodes_nodeids=list(range(5)),
        nodes_modes=["BRANCH_LEQ", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_truenodeids=[1, 0, 3, 0, 0],
        nodes_falsenodeids=[2, 0, 4, 0, 0],
        nodes_featureids=[0] * 5,
        nodes_values=[0.0, 0.0, 1.0, 0.0, 0.0],
        class_treeids=[0] * len(listed),
        **dict(zip(("class_nodeids", "class_ids", "class_weights"), zip(*listed))),
        **{f"classlabels_{kind}": classes},
        outputs=2,
        **options,
        **ML,
    )


def assert_all_agree(m, *outputs):
    for pair in zip(ours(m, *outputs), by_onnxruntime(m, *outputs), strict=True):
        assert_same_output(*pair, roundings=64)


def test_two_class_trees_take_the_sigmoid_of_margins_that_no_weight_makes_negative():
    m = Model()
    label = trees(m, [{0: 0.0}, {0: 0.8}, {0: 0.8}], post_transform="LOGISTIC", base_values=[-0.3])
    chance = 1 / (1 + np.exp(-np.array([-0.3, 0.5, 0.5])))
    assert_close(ours(m, f"{label}_")[0], np.c_[1 - chance, chance])


VOTES = {
    "probability": [{0: 0.1}, {0: 0.3}, {0: 0.7}],
    "margin": [{0: -0.4}, {0: 0.3}, {0: 0.7}],
    "second only": [{1: -0.4}, {1: 0.3}, {1: 0.7}],
    "opposite": [{0: 0.4, 1: -0.4}, {0: -0.3, 1: 0.3}, {0: 0.0, 1: 0.0}],
    "both": [{0: 0.9, 1: 0.1}, {0: 0.3, 1: 0.7}, {0: 1.0, 1: 0.0}],
    "a silent leaf": [{0: 0.9}, {}, {0: 0.2}],
    "either": [{0: 0.9}, {1: 0.7}, {0: -0.2, 1: -0.1}],
}


@quietly
@pytest.mark.parametrize("form", VOTES)
def test_every_two_class_form_of_trees_matches_onnxruntime(form):
    m = Model()
    # With one base value, ONNX Runtime leaves a score unwritten where the second class has no vote.
    bases = [None, [0.05, 0.25], *[[0.25]] * (form != "either")]
    classes = itertools.cycle([(4, 6), ("no", "yes"), (0, 1)])
    for transform, base in itertools.product(["NONE", "LOGISTIC", "SOFTMAX"], bases):
        trees(m, VOTES[form], next(classes), post_transform=transform, base_values=base)
    trees(m, VOTES[form], post_transform="SOFTMAX_ZERO")
    assert_agrees(m, by_onnxruntime)


@pytest.mark.parametrize(
    ("form", "options", "rule"),
    [
        ("opposite", {}, "0 or 1, and not 4 or 6"),
        ("both", {"classes": (0, 1)}, "whenever its score is above 0"),
        ("probability", {"post_transform": "LOGISTIC"}, "a margin above 0.5"),
        ("margin", {"base_values": [0.1, 0.2]}, "two base values"),
    ],
)
def test_a_label_that_can_contradict_the_scores_comes_with_a_warning(form, options, rule):
    m = Model()
    label = trees(m, VOTES[form], **options)
    with pytest.warns(UserWarning, match=rule):
        tvmops.from_onnx(proto(m, [label]))


def test_probit_gives_both_classes_their_quantiles():
    m = Model()
    scores = trees(m, VOTES["probability"], post_transform="PROBIT") + "_"
    expected = [[NormalDist().inv_cdf(q) for q in (1 - p, p)] for p in (0.1, 0.3, 0.7)]
    np.testing.assert_allclose(ours(m, scores)[0], expected, rtol=2e-3)  # Winitzki's own error


@pytest.mark.parametrize("transform", ["PROBIT", "SOFTMAX_ZERO"])
def test_transforms_of_three_scores(transform):
    m = Model()
    trees(m, [{0: 0.1, 1: 0.9}, {1: 0.3, 2: 0.7}, {2: 0.2}], (1, 2, 3), post_transform=transform)
    assert_agrees(m, by_onnxruntime, compare=lambda a, b: assert_close(a, b, 64))


def test_a_class_without_a_vote_does_not_beat_a_negative_score():
    m, votes = Model(), [{1: -1.0}, {0: -2.0, 2: -1.0}, {2: 0.5}]
    trees(m, votes, tuple(NAMES))
    trees(m, votes, (5, 6, 7), base_values=[0.0, 0.1, 0.2])
    assert_agrees(m, by_onnxruntime)


def test_two_classes_share_one_row_of_a_linear_model(rng):
    m = Model()
    x, row = m.input(normal(rng, 9, 3)), {"coefficients": normal(rng, 3), "intercepts": [0.2]}
    for how in ("NONE", "LOGISTIC", "SOFTMAX"):
        m.LinearClassifier(x, classlabels_ints=[4, 6], post_transform=how, outputs=2, **row, **ML)
    assert_agrees(m, by_onnxruntime)


def machine(rng, counts, kernel, **options):
    pairs, total = len(counts) * (len(counts) - 1) // 2, sum(counts)
    if options.pop("probabilities", False):
        options |= {"prob_a": rng.uniform(-3, -1, pairs), "prob_b": normal(rng, pairs) / 4}
    return {
        "classlabels_ints": [3 * n + 1 for n in range(len(counts))],
        "vectors_per_class": counts,
        "support_vectors": normal(rng, total * 3),
        "coefficients": normal(rng, (len(counts) - 1) * total),
        "rho": normal(rng, pairs),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "outputs": 2,
        **options,
        **ML,
    }


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel, rng):
    m = Model()
    x = m.input(normal(rng, 30, 3))
    for counts, probabilities in itertools.product([[2, 3], [2, 1, 3, 2]], [False, True]):
        m.SVMClassifier(x, **machine(rng, counts, kernel, probabilities=probabilities))
    shared = ("support_vectors", "coefficients", "rho", "kernel_type", "kernel_params", "domain")
    regressor = {k: v for k, v in machine(rng, [2, 3], kernel).items() if k in shared}
    for one_class in (0, 1):
        m.SVMRegressor(x, n_supports=5, one_class=one_class, **regressor)
    assert_all_agree(m)


@quietly
def test_transformed_and_linear_support_vector_machines(rng):
    m = Model()
    x = m.input(normal(rng, 30, 3))
    for counts, how in itertools.product([[2, 3], [2, 1, 3]], ["LOGISTIC", "SOFTMAX"]):
        m.SVMClassifier(x, **machine(rng, counts, "RBF", post_transform=how))
    linear = {"rho": [0.2], "kernel_params": [0.0, 0.0, 0.0], **ML}
    for weights in (normal(rng, 9), normal(rng, 6), abs(normal(rng, 6))):
        names = NAMES[: len(weights) // 3].tolist()
        m.SVMClassifier(x, classlabels_strings=names, coefficients=weights, outputs=2, **linear)
    m.SVMRegressor(x, coefficients=normal(rng, 3), **linear)
    assert_all_agree(m)


def test_a_nan_spoils_only_its_own_probabilities(rng):
    m, x = Model(), normal(rng, 30, 3)
    x[4, 1] = np.nan
    scores = m.SVMClassifier(m.input(x), **machine(rng, [2, 3], "RBF", probabilities=True)) + "_"
    (expected,) = by_onnxruntime(m, scores)
    expected[4] = np.nan
    assert_close(ours(m, scores)[0], expected, 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rho": [1.0]}, "rho must hold 3 numbers, not 1"),
        ({"support_vectors": [1.0] * 12}, "support_vectors must hold 6 x 3 numbers, not 12"),
        ({"prob_a": [1.0] * 3}, "prob_b must hold 3"),
        ({"vectors_per_class": [3, 3]}, "a count of vectors for each"),
        ({"kernel_type": "CUBIC"}, "kernel_type must be one of"),
        ({"classlabels_ints": None}, "no class labels"),
    ],
)
def test_a_malformed_machine_is_refused(change, message, rng):
    m = Model()
    m.SVMClassifier(m.input(normal(rng, 2, 3)), **machine(rng, [2, 1, 3], "RBF") | change)
    with pytest.raises(tvmops.Error, match=message):
        ours(m)


def test_an_unknown_category_is_an_error_unless_zeros_are_allowed(tmp_path):
    m = Model()
    m.OneHotEncoder(m.input(np.array([[3, 9], [1, 3]])), cats_int64s=[9, 1, 3], zeros=0, **ML)
    assert_agrees(m, by_onnxruntime)
    tvmops.from_onnx(proto(m)).save(tmp_path / "graph")
    program = tvmops.compile(tvmops.Graph.load(tmp_path / "graph"))
    with pytest.raises(IndexError, match=r"not among the categories \[9, 1, 3\]"):
        program(np.array([[3, 9], [2, 3]]))


def test_strings_are_looked_up_and_moved():
    m = Model()
    ids = m.input(np.array([2, 0, 5]))
    names = m.LabelEncoder(ids, keys_int64s=[0, 2], values_strings=["dog", "fox"], **ML)
    picked = m.Gather(np.array(["eel", "dog", "eel"], object), m.Mod(ids, 3))
    both = m.Cast(m.Concat(names, picked, axis=0), to=onnx.TensorProto.STRING)
    assert_all_agree(m, names, m.Transpose(m.Reshape(both, [2, 3])), m.Gather(both, 1))


def test_zip_map_takes_a_vector_for_one_item_and_keeps_unsorted_classes_apart(rng):
    m = Model()
    m.ZipMap(m.input(normal(rng, 3)), classlabels_int64s=[9, -1, 4], **ML)
    m.ZipMap(m.input(normal(rng, 4, 2)), classlabels_strings=["b", "a"], **ML)
    assert_all_agree(m)
    assert tvmops.from_onnx(proto(m)).labels == {"y0": (9, -1, 4), "y1": ("b", "a")}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, x: m.ZipMap(x, classlabels_int64s=[1, 2], **ML), "a column for each of 2"),
        (lambda m, x: m.Relu(m.ZipMap(x, classlabels_int64s=[1], **ML)), "a sequence of maps"),
        (lambda m, x: m.Equal(NAMES, NAMES), "STRING"),
        (lambda m, x: m.Cast(NAMES, to=1), "numbers from strings"),
        (lambda m, x: m.Concat(NAMES, [1, 2], axis=0), "one type"),
        (lambda m, x: m.Gather(x, NAMES), "STRING"),
    ],
)
def test_positions_are_never_taken_for_numbers(build, message):
    m = Model()
    with pytest.raises(tvmops.Error, match=message):
        ours(m, build(m, m.input(STEPS)))


def test_a_stored_graph_keeps_its_labels():
    graph = tvmops.Graph.load(FIXTURE)
    assert graph.labels == {"label": ("no", "yes"), "scores": (4, 6)}
    positions, scores = tvmops.compile(graph)(np.float32([[1, 2], [4, 3]]))
    assert (positions.tolist(), scores.tolist()) == ([1, 0], [[1, 2], [4, 3]])
