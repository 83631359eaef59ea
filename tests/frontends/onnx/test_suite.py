"""ONNX's node tests pass, except those on record."""

from collections import Counter

import pytest
from onnx_suite import PAGE, node_tests, outcome, recorded, support_page

SHARDS = 32
pytestmark = pytest.mark.full


@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_node_tests_pass_or_are_on_record(shard):
    record, names = recorded(), list(node_tests())
    size, surprises = -(-len(names) // SHARDS), {}
    for name in names[shard * size : (shard + 1) * size]:
        expected, (verdict, detail) = record.get(name, ("passed",))[0], outcome(name)
        # Whether rounding crosses the tolerance depends on the CPU's vectors.
        if verdict != expected and (expected, verdict) != ("rounding", "passed"):
            surprises[name] = verdict, detail
    assert not surprises, "if this is meant, run: python tests/onnx_suite.py --update"


def test_the_record_has_nothing_wrong_and_the_manual_shows_it():
    record = recorded()
    verdicts = Counter(verdict for verdict, _ in record.values())
    assert verdicts.keys() <= {"refused", "rounding"} and verdicts["rounding"] <= 15
    assert PAGE.read_text() == support_page(record), "run: python tests/onnx_suite.py --update"
