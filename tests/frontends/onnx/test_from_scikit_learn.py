"""Models of scikit-learn, XGBoost and LightGBM, as their converters write them by default."""

import json
import warnings

import numpy as np
import onnx
import pytest
from comparing import assert_close
from onnx_models import run_onnxruntime
from onnx_oracles import assert_same_output

import tvmops
from tvmops import onnx_backend

RNG = np.random.default_rng(0)
X = RNG.standard_normal((240, 4), "float32")
X[:, 3] = RNG.integers(0, 3, len(X))  # a category
AMOUNT = X @ [1, -1, 0.5, 0.5] - 0.5 + RNG.standard_normal(len(X)) / 2
SIGN, THIRD = np.digitize(AMOUNT, [0]), np.digitize(AMOUNT, [-0.7, 0.7])
TARGETS = {
    "amount": AMOUNT,
    "two positions": SIGN,
    "three positions": THIRD,
    "two integers": np.array([7, 3])[SIGN],
    "three integers": np.array([7, -1, 30])[THIRD],
    "two strings": np.array(["no", "sí"])[SIGN],
    "three strings": np.array(["low", "middle", "high"])[THIRD],
    "two outputs": np.array(["low", "middle", "high"])[np.c_[2 * SIGN, THIRD]],
}
TRAINING, UNSEEN = slice(200), X[200:]


def estimators():
    """Imported late, as only the processes that run these tests should pay for it."""
    import lightgbm
    import xgboost
    from sklearn import calibration, ensemble, linear_model, naive_bayes, neighbors, svm, tree
    from sklearn.compose import make_column_transformer
    from sklearn.decomposition import PCA
    from sklearn.multioutput import MultiOutputClassifier
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    few, logistic = {"n_estimators": 9, "max_depth": 3}, linear_model.LogisticRegression
    columns = make_column_transformer((StandardScaler(), [0, 1, 2]), (OneHotEncoder(), [3]))
    return {
        "logistic": logistic(),
        "ridge": linear_model.RidgeClassifier(),
        "tree": tree.DecisionTreeClassifier(),
        "forest": ensemble.RandomForestClassifier(9),
        "boosting": ensemble.GradientBoostingClassifier(**few),
        "histograms": ensemble.HistGradientBoostingClassifier(max_iter=9),
        "adaboost": ensemble.AdaBoostClassifier(n_estimators=3),
        "bayes": naive_bayes.GaussianNB(),
        "neighbours": neighbors.KNeighborsClassifier(),
        "perceptron": MLPClassifier(8, max_iter=9),
        "calibrated": calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
        "each output": MultiOutputClassifier(logistic()),
        "svc": svm.SVC(),
        "svc with probabilities": svm.SVC(probability=True),
        "svr": svm.SVR(),
        "outliers": svm.OneClassSVM(),
        "one-hot pipeline": make_pipeline(columns, logistic()),
        "svc pipeline": make_pipeline(StandardScaler(), PCA(3), svm.SVC(kernel="poly")),
        "xgboost": xgboost.XGBClassifier(n_jobs=1, **few),
        "xgboost regressor": xgboost.XGBRegressor(n_jobs=1, **few),
        "lightgbm": lightgbm.LGBMClassifier(n_jobs=1, verbose=-1, **few),
        "lightgbm regressor": lightgbm.LGBMRegressor(n_jobs=1, verbose=-1, **few),
    }


def converted(name, target):
    """The trained estimator, and its ONNX model."""
    with warnings.catch_warnings(action="ignore"):
        import onnxmltools
        import skl2onnx
        from onnxmltools.convert.common.data_types import FloatTensorType
        from threadpoolctl import threadpool_limits

        estimator = estimators()[name]
        seeds = [key for key in estimator.get_params() if key.endswith("random_state")]
        estimator.set_params(**dict.fromkeys(seeds, 0))
        with threadpool_limits(1):
            estimator.fit(X[TRAINING], TARGETS[target][TRAINING])
        if (library := name.split()[0]) not in ("xgboost", "lightgbm"):
            return estimator, skl2onnx.to_onnx(estimator, X[:1])
        convert = getattr(onnxmltools, f"convert_{library}")
        return estimator, convert(estimator, initial_types=[("X", FloatTensorType([None, 4]))])


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("logistic", "two integers"),
        ("logistic", "three strings"),
        ("ridge", "two strings"),
        ("tree", "two strings"),
        ("forest", "two integers"),
        ("forest", "three strings"),
        ("boosting", "two strings"),
        ("boosting", "three integers"),
        ("histograms", "two integers"),
        ("adaboost", "two strings"),
        ("bayes", "three strings"),
        ("neighbours", "three strings"),
        ("perceptron", "two integers"),
        ("calibrated", "two strings"),
        ("each output", "two outputs"),
        ("svc", "two integers"),
        ("svc with probabilities", "two strings"),
        ("svc with probabilities", "three integers"),
        ("svr", "amount"),
        ("outliers", "amount"),
        ("one-hot pipeline", "three integers"),
        ("svc pipeline", "three strings"),
        ("xgboost", "two positions"),
        ("xgboost", "three positions"),
        ("xgboost regressor", "amount"),
        ("lightgbm", "two strings"),
        ("lightgbm", "three integers"),
        ("lightgbm regressor", "amount"),
    ],
)
@pytest.mark.filterwarnings("error:.*as in ONNX Runtime")
def test_a_converted_model_matches_onnxruntime(name, target):
    _, model = converted(name, target)
    expected = run_onnxruntime(model.SerializeToString(), {"X": UNSEEN})
    for ours, theirs in zip(onnx_backend.prepare(model).run(UNSEEN), expected, strict=True):
        assert_same_output(ours, theirs, roundings=64)


def test_a_tied_forest_picks_the_first_class_as_scikit_learn_does():
    import skl2onnx
    from sklearn.ensemble import RandomForestClassifier

    rng = np.random.default_rng(1)
    noise, x = rng.permutation(THIRD), rng.standard_normal((400, 4), "float32")
    for y in (noise, noise == 1):
        forest = RandomForestClassifier(20, random_state=0).fit(X, y.astype(int))
        best = np.sort(forest.predict_proba(x))[:, -2:]
        assert (best[:, 0] == best[:, 1]).sum() > 3
        labels, _ = onnx_backend.prepare(skl2onnx.to_onnx(forest, X[:1])).run(x)
        np.testing.assert_array_equal(labels, forest.predict(x))


def test_a_graph_and_its_export_give_positions_and_list_the_labels(tmp_path):
    estimator, model = converted("logistic", "three strings")
    tvmops.from_onnx(model, shapes={"X": UNSEEN.shape}).save(tmp_path / "graph")
    graph, classes = tvmops.Graph.load(tmp_path / "graph"), ["high", "low", "middle"]
    assert graph.labels == dict.fromkeys(["output_label", "output_probability"], tuple(classes))
    library = tvmops.export(graph, tmp_path / "libclasses.so")
    (entry,) = tvmops.read_manifest(library)["entries"]
    assert [output["labels"] for output in entry["outputs"]] == [classes, classes]
    for program in (tvmops.compile(graph), tvmops.load(library)):
        positions, scores = program(UNSEEN)
        np.testing.assert_array_equal(np.array(classes)[positions], estimator.predict(UNSEEN))
        assert_close(scores, estimator.predict_proba(UNSEEN))


def test_a_graph_gives_integer_labels_themselves():
    estimator, model = converted("logistic", "two integers")
    graph = tvmops.from_onnx(model, shapes={"X": UNSEEN.shape})
    assert graph.labels == {"output_probability": (3, 7)}
    np.testing.assert_array_equal(tvmops.compile(graph)(UNSEEN)[0], estimator.predict(UNSEEN))


def test_the_commands_take_a_classifier(command, tmp_path, monkeypatch):
    estimator, model = converted("logistic", "three strings")
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")
    np.save("x.npy", UNSEEN)

    def document(words):
        status, out, err = command(f"{words} model.onnx --input x.npy --json")
        assert status == 0, out + err
        return json.loads(out)

    assert [each["dtype"] for each in document("run -o y.npz")["outputs"]] == ["string", "float32"]
    with np.load("y.npz") as saved:
        np.testing.assert_array_equal(saved["output_label"], estimator.predict(UNSEEN))
        assert_close(saved["output_probability"], estimator.predict_proba(UNSEEN))
    assert document("check --vs onnxruntime")["passed"]
    assert document("check --schedule default --threads 1")["passed"]
    assert document("export")["checks"][0]["checked"]
    assert document("bench --vs onnxruntime --threads 1 --rounds 2")["error"] < 1e-5


@pytest.mark.parametrize("output", ["output_label", "output_probability"])
def test_a_comparison_sees_wrong_labels_and_wrong_maps(output):
    from tvmops.frontends.onnx.files.reading import read_model
    from tvmops.harness.peers.divergence import compare
    from tvmops.harness.peers.onnx_runs import tvmops_outputs

    def one_reversed(model, feed):
        found = tvmops_outputs(model, feed, tvmops.compile)
        return {name: value[::-1] if name == output else value for name, value in found.items()}

    model = read_model(converted("logistic", "three strings")[1])
    outputs = compare(model, {"X": UNSEEN}, one_reversed).outputs
    assert [each.name for each in outputs if not each.passed] == [output]
