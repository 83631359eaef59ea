import base64
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import UNSET
from msgspec.structs import replace
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.records.kernels import pack, unpack
from tvmops.records.log import Lookup, store
from tvmops.records.record import NewerFormat, key_version, parse

FIXTURE = Path(__file__).parents[1] / "fixtures/records-v1-kernels.jsonl"
RECORDS = [parse(line) for line in FIXTURE.read_bytes().splitlines()]


def test_kernels_of_version_1_still_load():
    assert [unpack(record).describe() for record in RECORDS] == [r.workload for r in RECORDS]


def test_kernels_of_all_kinds_come_back_the_same():
    def work(x, ids):
        y = ops.conv2d(x, np.ones((4, 3, 3, 3), "float32"), padding=1, stride=2)
        y = ops.reshape(ops.max_pool2d(y, 2), (8, -1))
        y = ops.softmax(ops.take(ops.layer_norm(y), ids, axis=0))
        return ops.cumsum(y, axis=1) + ops.sort(y)

    graph = tvmops.trace(work, Spec((2, 3, 12, 12)), Spec((5,), "int64"))
    for kind in ("llvm", "cuda"):
        for call in plan(tvmops.vjp(graph), kind).calls + plan(graph, kind).calls:
            record = replace(RECORDS[0], key=call.kernel.key, kernel=pack(call.kernel))
            assert unpack(parse(record.to_line())) == call.kernel


def test_a_kernel_must_be_the_one_of_its_key_and_of_a_known_version():
    with pytest.raises(tvmops.Error, match="not the one"):
        unpack(replace(RECORDS[0], kernel=RECORDS[1].kernel, key_version=key_version()))
    with pytest.raises(NewerFormat, match="version 3"):
        unpack(replace(RECORDS[0], kernel="3:anything"))


@settings(max_examples=300)
@given(st.sampled_from(RECORDS), st.integers(0, 10**6), st.integers(0, 255))
def test_a_damaged_kernel_is_refused_or_still_the_same(record, place, byte):
    content = bytearray(zlib.decompress(base64.b64decode(record.kernel[2:])))
    content[place % len(content)] = byte
    damaged = replace(record, kernel="1:" + base64.b64encode(zlib.compress(content)).decode())
    try:
        assert unpack(replace(damaged, key_version=key_version())).key == record.key
    except tvmops.Error as error:
        assert "its kernel is" in str(error)


def test_a_record_without_a_kernel_takes_over_that_of_the_one_it_replaces(tmp_path):
    record = RECORDS[0]
    store(record, tmp_path)
    store(replace(record, kernel=UNSET, microseconds=1.0), tmp_path)
    found = Lookup(tmp_path, record.target).all()[0]
    assert found == replace(record, microseconds=1.0)
