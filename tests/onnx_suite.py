"""ONNX's own node tests, run through its own runner, and what is on record of them.

python tests/onnx_suite.py PATTERN...   runs those whose names match, and prints what fails
python tests/onnx_suite.py --update     runs all, and rewrites the record and the manual's table

A miss by rounding depends on the CPU, so it stays on record until its row is deleted.
"""

import csv
import functools
import re
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx.backend.test
from ml_dtypes import finfo
from onnx.backend.test.loader import load_model_tests

import tvmops
from tvmops import onnx_backend
from tvmops.frontends.onnx.converters import CONVERTERS, full_name

RECORD = Path(__file__).parent / "frontends" / "onnx" / "refusals.csv"
PAGE = Path(__file__).parent.parent / "docs" / "onnx-support.md"
RANDOM = re.compile(r"bernoulli.*|training_dropout(_default)?(_mask)?")
"""Their answers are the stream of NumPy's generator."""


class Runner(onnx.backend.test.BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, *args, **kwargs):
        """It takes each item of a sequence for a list of outputs, and so fails on a scalar."""
        if isinstance(outputs, np.ndarray):
            ref_outputs, outputs = [ref_outputs], [outputs]
        try:
            super().assert_similar_outputs(ref_outputs, outputs, *args, **kwargs)
        except AssertionError as error:
            error.outputs = ref_outputs, outputs
            raise


@functools.cache
def node_tests():
    """Each test's function, by its name."""
    with warnings.catch_warnings(action="ignore"):
        case = Runner(onnx_backend).test_cases["OnnxBackendNodeModelTest"]()
    names = [name for name in dir(case) if name.startswith("test_") and name.endswith("_cpu")]
    return {n[5:-4]: getattr(case, n) for n in names if not RANDOM.fullmatch(n[5:-4])}


def outcome(name):
    """A verdict and its detail. Any other error than ours is a crash, and is raised."""
    try:
        node_tests()[name]()
    except tvmops.Error as error:
        return "refused", str(error)
    except AssertionError as error:
        units = max(map(rounding_error, *error.outputs))
        if units <= 4:
            return "rounding", f"{units:.2g}"
        return "wrong", " ".join(str(error).split())
    return "passed", ""


def rounding_error(expected, actual):
    """In units of the last place of the largest expected value."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if np.array_equal(actual, expected, equal_nan=True):
        return 0
    if "float" not in actual.dtype.name:
        return np.inf
    ours, theirs = actual.astype("float64"), expected.astype("float64")
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.inf
    error = np.nan_to_num(abs(ours[finite] - theirs[finite]), nan=np.inf).max()
    return error / (abs(theirs[finite]).max() * float(finfo(actual.dtype).eps))


def recorded():
    """The verdict and the detail of each test that does not pass."""
    with RECORD.open(newline="") as file:
        return {row["test"]: (row["verdict"], row["detail"]) for row in csv.DictReader(file)}


def operators():
    """What each test is of. One that spells out a function's body counts for that function."""
    node_tests()  # the first to load the tests, and it keeps them quiet
    models = {case.name[5:]: case.model for case in load_model_tests(kind="node")}
    nodes = {name: models[re.sub(r"_expanded(_ver\d+)?$", "", name)].graph.node for name in models}
    return {
        name: full_name(nodes[name][-1].domain, nodes[name][-1].op_type) for name in node_tests()
    }


def support_page(record):
    tested, verdicts = operators(), defaultdict(Counter)
    for name, operator in tested.items():
        verdicts[operator][record.get(name, ("passed",))[0]] += 1
    total = sum(verdicts.values(), Counter())

    def listed(names):
        return ", ".join(sorted(names)) + "."

    def reason(operator):
        details = [d for n, (v, d) in record.items() if tested[n] == operator and v == "refused"]
        names = r"^(node .*?\): |input .*?': )+|; (it|the first) is node .*"
        return re.sub(names, "", details[0]) if details else "Rounding: see below"

    whole = {op for op, counts in verdicts.items() if counts["passed"] == counts.total()}
    none = {op for op, counts in verdicts.items() if not counts["passed"]}
    lines = [
        "# Supported ONNX operators",
        "",
        "<!-- Written by: python tests/onnx_suite.py --update -->",
        "",
        f"Of the node tests of onnx {onnx.__version__.rpartition('.')[0]}, **{total['passed']:,} "
        f"pass**, {total['rounding']} miss the tolerance by rounding, and {total['refused']} are "
        "refused with a reason. Ten more, whose answers are one random generator's stream, are "
        "left out. They run through `tvmops.onnx_backend` and ONNX's own runner, at its "
        "tolerances. A test that spells out a function's body counts for that function. "
        "[The list of refusals](../tests/frontends/onnx/refusals.csv) has each reason.",
        *("", "## All tests pass", "", listed(whole)),
        *("", "## Some tests pass", "", "| Operator | Passed | A reason |", "|---|---|---|"),
        *(
            f"| {op} | {counts['passed']} of {counts.total()} | {reason(op)} |"
            for op, counts in sorted(verdicts.items())
            if op not in whole | none
        ),
        *("", "## Refused", "", listed(none)),
        *("", "## Supported, without a node test of ONNX's", ""),
        listed(CONVERTERS.keys() - verdicts.keys()),
        *("", "## Misses by rounding", ""),
        "The error is the largest difference, in units of the last place of the largest output. "
        "On some CPUs a test here stays within the tolerance.",
        *("", "| Test | Error |", "|---|---|"),
        *(f"| {name} | {d} |" for name, (v, d) in record.items() if v == "rounding"),
    ]
    return "\n".join(lines) + "\n"


def main(patterns):
    update = patterns == ["--update"]
    names = [n for n in node_tests() if update or any(re.search(p, n, re.I) for p in patterns)]
    with ProcessPoolExecutor() as pool:
        outcomes = zip(names, pool.map(outcome, names, chunksize=16))
        record = {name: result for name, result in outcomes if result[0] != "passed"}
    for name, (verdict, detail) in record.items():
        print(f"{name}: {verdict}: {detail[:400]}")
    print(f"{len(names) - len(record)} of {len(names)} passed")
    if update:
        rounded = {name: row for name, row in recorded().items() if row[0] == "rounding"}
        record = dict(sorted((rounded | record).items()))
        with RECORD.open("w", newline="") as file:
            rows = [("test", "verdict", "detail"), *((n, *rest) for n, rest in record.items())]
            csv.writer(file, lineterminator="\n").writerows(rows)
        PAGE.write_text(support_page(record))


if __name__ == "__main__":
    main(sys.argv[1:])
