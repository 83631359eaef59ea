"""ONNX's own node tests, run through its own runner.

python tests/onnx_suite.py PATTERN...   runs those whose names match, and prints what fails
"""

import functools
import re
import sys
import warnings

import onnx.backend.test

import tvmops
from tvmops import onnx_backend


@functools.cache
def node_tests():
    """Each test's function, by its name."""
    with warnings.catch_warnings(action="ignore"):
        runner = onnx.backend.test.BackendTest(onnx_backend)
    case = runner.test_cases["OnnxBackendNodeModelTest"]()
    names = [name for name in dir(case) if name.startswith("test_") and name.endswith("_cpu")]
    return {name[5:-4]: getattr(case, name) for name in names}


def outcome(name):
    """ "passed", "refused" or "wrong", and the message. Anything else is a crash, and is raised."""
    try:
        node_tests()[name]()
    except tvmops.Error as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    return "passed", ""


if __name__ == "__main__":
    chosen = [n for n in node_tests() if any(re.search(p, n, re.I) for p in sys.argv[1:])]
    passed = 0
    for each in chosen:
        try:
            verdict, message = outcome(each)
        except Exception as crash:
            verdict, message = "crashed", repr(crash)
        passed += verdict == "passed"
        if verdict != "passed":
            print(f"{each}: {verdict}: {message[:400]}", flush=True)
    print(f"{passed} of {len(chosen)} passed")
