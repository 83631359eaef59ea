"""The shipped records stay readable, and keep applying to the graphs that they were tuned for."""

from pathlib import Path

import pytest
from cases.operators import LARGE_GEMM
from cases.selection import all_cases
from planning import plan
from published import results

import tvmops
from tvmops import Spec, ops
from tvmops.bundle import table
from tvmops.bundle.results import read_results
from tvmops.bundle.standard import workloads
from tvmops.compiler.build import plan_for
from tvmops.compiler.plan_records import plan_key, plan_staleness
from tvmops.compiler.planning.choices import RULES
from tvmops.compiler.scheduling import Recorded, choose_schedules
from tvmops.core.targets import resolve_target
from tvmops.logs.entries import log_entries
from tvmops.logs.rebuilding import Rebuilder
from tvmops.records.log import SHIPPED, Lookup, log_file
from tvmops.records.record import PLAN, parse
from tvmops.schedules.template import Machine

CPUS = sorted(folder.name.replace("-", ":", 1) for folder in SHIPPED.glob("llvm-*"))


def tuned_share(graph, target, threads, logs):
    """Of the graph's arithmetic, how much is in kernels that have a record."""
    kernels = [call.kernel for call in plan(graph).calls if not call.output.invariant]
    chosen = choose_schedules(
        kernels, Machine(resolve_target(target), threads), Lookup(logs, target)
    )
    work = {kernel: kernel.flops or kernel.output.size for kernel in kernels}  # a copy has none
    return sum(work[k] for k in kernels if chosen[k].record) / sum(work[k] for k in kernels)


def plans_of(graph, logs):
    """That of the rules, and those that records choose."""
    machines = [Machine(resolve_target(cpu), threads) for cpu in CPUS for threads in (1, 2)]
    chosen = {Recorded(logs).choices(graph, machine) for machine in machines}
    return [plan_for(graph, machines[0], choices) for choices in {RULES, *chosen}]


def test_every_line_is_a_record_in_its_target_s_folder():
    files = list(SHIPPED.glob("*/*.jsonl"))
    assert files
    for file in files:
        records = [parse(line) for line in file.read_bytes().splitlines()]
        assert {log_file(SHIPPED, record.target) for record in records} == {file}
        assert len({record.slot for record in records}) == len(records)


def test_every_record_still_applies_to_its_kernel():
    """A bundle's records store no kernel, so those come from the workloads that it tunes."""
    every = log_entries(SHIPPED, None)
    entries = [entry for entry in every if entry.record.template != PLAN]
    assert not any(plan_staleness(entry.record) for entry in every if entry not in entries)
    bare = any(not entry.record.kernel for entry in entries)
    rebuilder = Rebuilder(entries, [each.graph for each in workloads()] if bare else [])
    rebuilt = {entry.place: rebuilder.rebuilt(entry.record) for entry in entries}
    assert {place: each.reason for place, each in rebuilt.items() if not each.schedule} == {}


@pytest.mark.parametrize("threads", [1, 2])
def test_the_products_have_records(threads, tmp_path):
    a, b = Spec((128, 768)), Spec((768, 3072))
    for graph in (tvmops.trace(ops.matmul, a, b), LARGE_GEMM.build().graph):
        assert max(tuned_share(graph, target, threads, tmp_path) for target in CPUS) == 1


@pytest.mark.full
def test_the_models_have_records(tmp_path):
    pytest.importorskip("huggingface_hub")
    from fetch_models import fetch

    minilm, resnet = fetch(tmp_path)
    for graph in (
        tvmops.from_onnx(minilm, shapes={"input_ids": (1, 128)}),
        tvmops.from_onnx(resnet),
    ):
        for threads in (1, 2):
            assert max(tuned_share(graph, target, threads, tmp_path) for target in CPUS) > 0.98


def test_the_published_target_has_shipped_records():
    assert results.read(results.PUBLISHED).machine["target"] in CPUS


@pytest.mark.full
def test_what_is_published_as_tuned_still_finds_records(tmp_path):
    pytest.importorskip("transformers")
    published = results.read(results.PUBLISHED)
    rows, target = published.rows, published.machine["target"]
    unused = {e.record.key: e.record.workload for cpu in CPUS for e in log_entries(SHIPPED, cpu)}
    for group, cases in all_cases().items():
        for case in cases:
            if own := [r for r in rows if r.key[:2] == (group, case.name) and r.tuned]:
                graph = case.build().graph
                for row in (row for row in own if row.tuned_kernels):
                    assert tuned_share(graph, target, row.threads, tmp_path), case.name
                unused.pop(plan_key(graph), None)
                for call in (call for each in plans_of(graph, tmp_path) for call in each.calls):
                    unused.pop(call.kernel.key, None)
    assert unused == {}, "no benchmark has these kernels any more; delete their records"


def test_the_gpu_benchmark_finds_its_records_and_is_what_the_docs_show(tmp_path):
    machine = Machine(resolve_target("cuda:sm_90"), 1)
    root = Path(__file__).parent.parent
    measured = table.rows(read_results(root / "benchmarks/published/cuda.jsonl"))
    graphs = {each.name: each.graph for each in workloads()}
    kernels = [
        call.kernel for row in measured for call in plan_for(graphs[row.name], machine).calls
    ]
    chosen = choose_schedules(kernels, machine, Lookup(tmp_path, "cuda:sm_90"))
    assert all(schedule.record for schedule in chosen.values())
    assert table.as_markdown(measured) in (root / "docs/cuda.md").read_text()
