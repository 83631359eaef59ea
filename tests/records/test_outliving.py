"""Records keep applying when the simplifier or a template's knobs change."""

from pathlib import Path

import numpy as np
import pytest
from msgspec import UNSET
from msgspec.structs import replace
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.bundle.results import read_results, steps_of
from tvmops.compiler.scheduling import choose_schedules, default_schedule
from tvmops.core.targets import host, resolve_target
from tvmops.ir import index, kernel, scalar
from tvmops.logs.entries import log_entries
from tvmops.logs.pruning import useless
from tvmops.logs.rebuilding import Rebuilder
from tvmops.records import kernels, log
from tvmops.records.log import SHIPPED, Lookup, RecordWarning, store
from tvmops.records.record import Record, parse
from tvmops.records.rekeying import records_for
from tvmops.schedules.template import Machine
from tvmops.tune.history import History
from tvmops.tune.transfer import Past

pytestmark = pytest.mark.filterwarnings("error::tvmops.records.log.RecordWarning")

FIXTURES = Path(__file__).parents[1] / "fixtures"
MACHINE = Machine(host(), 1)


def only_kernel(function, *shapes):
    (call,) = plan(tvmops.trace(function, *map(Spec, shapes))).calls
    return call.kernel


def record_for(own, **changes):
    schedule = default_schedule(own, MACHINE)
    record = Record(
        workload=own.describe(),
        key="",
        target=MACHINE.target.name,
        threads=1,
        template=schedule.template.name,
        template_version=schedule.template.version,
        knobs=schedule.knobs,
        microseconds=10.0,
        error=0.0,
        tvm="",
    )
    return replace(kernels.with_kernel(record, own), **changes)


def chosen(own, logs, machine=MACHINE):
    return choose_schedules([own], machine, Lookup(logs, machine.target.name))[own]


@pytest.fixture(autouse=True)
def no_remembered_keys():
    kernels.current_keys.cache_clear()
    yield
    kernels.current_keys.cache_clear()


def with_a_new_rule(patch):
    plain = scalar.node

    def node(op, dtype, args=(), *rest):
        return args[0] if op == "max" and args[0] is args[1] else plain(op, dtype, args, *rest)

    patch.setattr(scalar, "node", node)


def without_merged_axes(patch):
    patch.setattr(kernel._Nest, "merge_neighbours", lambda *_: None)


@pytest.mark.parametrize(
    ("earlier", "later"), [(None, with_a_new_rule), (without_merged_axes, None)]
)
def test_a_record_applies_after_the_simplifier_has_changed(earlier, later, tmp_path, monkeypatch):
    def work(x):
        return ops.exp(ops.maximum(x, x))

    with monkeypatch.context() as patch:
        earlier and earlier(patch)
        record = record_for(only_kernel(work, (6, 35)), key_version="earlier")
    file = store(record, tmp_path)
    later and later(monkeypatch)
    assert only_kernel(work, (6, 35)).key != record.key
    x = np.linspace(-1, 1, 210, dtype="float32").reshape(6, 35)
    program = tvmops.compile(tvmops.trace(work, x), threads=1, logs=tmp_path)
    assert [k.tuned for k in program.kernels] == [True]
    np.testing.assert_allclose(program(x), np.exp(x.astype("float64")), rtol=1e-6)
    assert chosen(only_kernel(ops.exp, (210,)), tmp_path).record or not later
    assert not chosen(only_kernel(ops.tanh, (210,)), tmp_path).record
    assert useless(log_entries(tmp_path, None)) == []
    assert file.read_bytes().splitlines() == [record.to_line()]


def test_shipped_records_are_found_when_the_terms_of_indices_are_sorted_otherwise(monkeypatch):
    records = [entry.record for entry in log_entries(SHIPPED, "llvm:znver4")][::6]
    monkeypatch.setattr(index, "sorted", lambda *a, **k: sorted(*a, **k)[::-1], raising=False)
    lookup, moved = Lookup(SHIPPED, "llvm:znver4"), 0
    for record in records:
        own = kernels.unpack(record)
        moved += own.key != record.key
        assert record in records_for(own, record.threads, lookup)
    assert moved > len(records) / 2


def test_a_record_under_the_current_key_comes_before_an_outdated_one(tmp_path):
    own = only_kernel(ops.exp, (210,))
    store(record_for(own, key="outdated", key_version=UNSET, microseconds=1.0), tmp_path)
    store(record_for(own), tmp_path)
    assert chosen(own, tmp_path).record.key == own.key


@pytest.mark.parametrize(
    ("stored", "reason"), [(UNSET, "no kernel"), ("1:AAAA", "damaged"), ("9:", "version 9")]
)
def test_a_record_that_cannot_be_keyed_again_is_reported(stored, reason, tmp_path):
    own = only_kernel(ops.exp, (210,))
    store(record_for(own, key="outdated", key_version="earlier", kernel=stored), tmp_path)
    with pytest.warns(RecordWarning, match=f"line 1: it may be for exp.*{reason}"):
        assert not chosen(own, tmp_path).record


def test_only_kernels_of_the_wanted_size_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SHIPPED", tmp_path)
    for size in range(200, 220):
        store(record_for(only_kernel(ops.exp, (size,)), key_version=UNSET), tmp_path)
    assert not chosen(only_kernel(ops.tanh, (210,)), tmp_path).record
    assert kernels.current_keys.cache_info().misses == 1


def test_counts_of_blocks_become_sizes_that_cut_the_same_blocks():
    entries = [e for e in log_entries(SHIPPED, "llvm:znver4") if "row_blocks" in e.record.knobs]
    rebuilder = Rebuilder(entries)
    assert entries
    for record in (entry.record for entry in entries):
        schedule = rebuilder.rebuilt(record).schedule
        blocking = schedule.template.blocking(schedule.knobs)
        counted = {name: record.knobs[name] for name in ("row_blocks", "depth_blocks")}
        before = type(blocking)(**vars(blocking) | counted)
        assert (blocking.grid, blocking.depth_step) == (before.grid, before.depth_step)


def test_records_of_version_1_apply_without_their_kernels(tmp_path):
    record = parse((FIXTURES / "records-v1.jsonl").read_bytes().splitlines()[0])
    store(record, tmp_path)
    machine = Machine(resolve_target(record.target), record.threads)
    knobs = chosen(only_kernel(ops.matmul, (32, 48), (48, 64)), tmp_path, machine).knobs
    assert (knobs["tile"], knobs["block_rows"], knobs["block_depth"]) == ("4x3", 32, 48)


def test_a_bundle_s_trials_of_version_1_still_count():
    results = read_results(FIXTURES / "results-v1.jsonl")
    machine = Machine(resolve_target(results.header.target), 1)
    template = default_schedule(only_kernel(ops.matmul, (40, 72), (72, 56)), machine).template
    sizes = [
        (s.knobs["block_rows"], s.knobs["block_depth"]) for s in steps_of(template, results.steps)
    ]
    assert sizes == [(40, 72)] * 4


def test_the_nearest_record_hints_at_the_size_of_its_blocks():
    near = record_for(only_kernel(ops.matmul, (96, 512), (512, 64)), template_version=1)
    knobs = {name: value for name, value in near.knobs.items() if not name.startswith("block_")}
    near = replace(near, knobs=knobs | {"row_blocks": 2, "depth_blocks": 4})
    template = default_schedule(only_kernel(ops.matmul, (192, 1024), (1024, 64)), MACHINE).template
    (hint,) = Past(History(), lambda: [near]).hints(template)
    assert hint == knobs | {"block_rows": 48, "block_depth": 128}
    assert template.accepts(hint)
