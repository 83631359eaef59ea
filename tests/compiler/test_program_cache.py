"""Memory stays bounded however many shapes come, and copies of compiled things work."""

import copy
import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from custom_operators import swish
from tvm import te

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.calling import program_cache
from tvmops.compiler.calling.eager import forget_programs


def mapped_programs():
    gc.collect()
    lines = Path("/proc/self/maps").read_text().splitlines()
    return len({line.split()[-1] for line in lines if "/programs/" in line})


def growth(call, sizes):
    """Of NumPy's memory, from the first size to the last."""
    tracemalloc.start()
    try:
        held = []
        for size in sizes:
            call(size)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        return held[-1] - held[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("door", [lambda op: op, tvmops.jit])
def test_programs_are_bounded_by_count(monkeypatch, door):
    monkeypatch.setattr(program_cache, "MOST_PROGRAMS", 3)
    forget_programs()
    call, counts = door(ops.negative), []
    for size in range(101, 109):
        for _ in range(2):
            assert call(np.ones(size, "int16")).tolist() == [-1] * size
        counts.append(mapped_programs())
    assert max(counts[3:]) <= counts[2]
    with pytest.warns(RuntimeWarning, match="compiled again"):
        assert call(np.ones(104, "int16")).tolist() == [-1] * 104


def test_programs_are_bounded_by_bytes(monkeypatch, rng):
    monkeypatch.setattr(program_cache, "MOST_BYTES", 9 << 20)
    monkeypatch.setattr(program_cache, "FEW_PROGRAMS", 2)
    w = rng.standard_normal(1 << 20, "float32")
    call = tvmops.jit(lambda x: (x + w, x))
    assert growth(lambda n: call(np.ones((n, 1), "float32")), range(1, 7)) < 2 * w.nbytes


def test_the_program_in_use_is_the_one_that_stays(monkeypatch):
    monkeypatch.setattr(program_cache, "MOST_PROGRAMS", 2)
    traces = []
    op = tvmops.op(lambda x: traces.append(x.shape[0]) or te.compute(x.shape, lambda i: x[i]))
    for size in (1, 2, 1, 3, 1, 4, 1):
        op(np.ones(size))
    assert traces == [1, 2, 3, 4]


def running_totals(x):
    return ops.cumsum(ops.cumsum(x, axis=0), axis=0)


def test_programs_share_their_working_memory():
    call, x = tvmops.jit(running_totals), np.ones(1 << 20, "int32")
    assert growth(lambda n: call(x[n:]), range(5)) < x.nbytes


def test_calls_at_the_same_time_do_not_share_it():
    call = tvmops.jit(running_totals, threads=1)
    arrays = [np.full(50_000 + n % 2, n) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(arrays, pool.map(call, arrays)):
            np.testing.assert_array_equal(y, x.cumsum().cumsum())


def test_operators_and_graphs_can_be_pickled_and_copied(rng):
    x, w = rng.standard_normal((2, 3, 3), "float32")
    graph = tvmops.trace(lambda x: swish(x @ w), Spec((3, 3)))
    expected = x @ w / (1 + np.exp(-x @ w))
    for duplicate in (copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))):
        assert duplicate([ops.add, swish]) == [ops.add, swish]
        np.testing.assert_allclose(tvmops.compile(duplicate(graph))(x), expected, rtol=1e-5)
    np.testing.assert_allclose(copy.deepcopy(tvmops.compile(graph))(x), expected, rtol=1e-5)


def test_what_cannot_be_pickled_says_what_to_do():
    with pytest.raises(tvmops.Error, match="pickle its Graph"):
        pickle.dumps(tvmops.compile(tvmops.trace(ops.exp, Spec((3,)))))
    with pytest.raises(tvmops.Error, match="top level of a module"):
        pickle.dumps(tvmops.op(lambda x: x))
