"""Results are merged without loss, and the docs say what the results do."""

import codecs
import dataclasses
import shutil
from pathlib import Path

import pytest
import report
from cases.selection import all_cases
from measuring.timing import THREADS
from published import results

import tvmops

FIXTURE = Path(__file__).parent.parent / "fixtures" / "benchmark-v1.json"
"""Its figures are made up."""


@pytest.fixture
def sample():
    return results.read(FIXTURE)


def everything(sample, ratio):
    """A row for each case, all as much faster than their peers."""
    over = {"PyTorch": ratio, "torch.compile": ratio, "ONNX Runtime": ratio}
    speed = dataclasses.replace(sample.rows[0].untuned, ratio=ratio, over=over)
    row = dataclasses.replace(sample.rows[0], untuned=speed, tuned=speed)
    rows = [
        dataclasses.replace(row, group=group, name=case.name, threads=threads)
        for group, cases in all_cases().items()
        for case in cases
        for threads in THREADS
    ]
    return dataclasses.replace(sample, rows=rows)


def test_the_docs_show_the_published_results_and_nothing_else():
    texts = report.blocks(results.read(results.PUBLISHED)) if results.PUBLISHED.exists() else {}
    pages = [(report.ROOT / name).read_text() for name in report.PAGES]
    for page in pages:
        assert page == report.filled(page, texts), "run: python benchmarks/report.py"
    assert (report.ROOT / report.CHART).exists() == bool(texts)
    if texts:
        measured = results.read(results.PUBLISHED)
        assert all(text in "".join(pages) for text in texts.values())
        assert report.fingerprint(measured) in (report.ROOT / report.CHART).read_text()
        assert "not measured" not in texts["goals"], "run: python benchmarks/cpu.py"
        assert len(measured.rows) == sum(map(len, report.grouped(measured).values()))


def test_goals_are_met_or_missed_by_their_own_bars(sample):
    table = report.blocks(everything(sample, 1.25))["goals"]
    assert "| Operators, geometric mean | 1.30x | 1.25x, **missed** | 1.25x, **missed** |" in table
    assert "| ResNet-18 | 1.40x | 1.25x, **missed** |" in table
    assert "| ResNet-50 | 1.20x | 1.25x, met |" in table
    assert "PyTorch eager, worst | 1.30x | 1.25x, **missed** |" in table
    assert "torch.compile, worst | 1.00x | 1.25x, met |" in table
    assert "over ONNX Runtime, worst | 0.80x | 1.25x, met |" in table
    assert "ONNX Runtime's, worst | at most 1.00x | 1.50x, **missed** |" in table


def test_no_goal_is_judged_on_a_part_of_its_cases(sample):
    whole = everything(sample, 2)
    table = report.blocks(dataclasses.replace(whole, rows=whole.rows[1:]))["goals"]
    assert "| Operators, worst case | 0.90x | not measured | 2.00x, met |" in table


def test_a_loss_is_shown(sample):
    assert "| **0.80x** (0.70-0.90) | 1.25x (1.20-1.30) | 50% |" in report.blocks(sample)["models"]


def test_the_docs_are_written_in_place_and_again_the_same(sample, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "docs").mkdir()
    for name in report.PAGES:
        shutil.copy(report.ROOT / name, tmp_path / name)
    versions = []
    for _ in range(2):
        texts = report.write_docs(sample, tmp_path)
        versions.append([(tmp_path / n).read_text() for n in (*report.PAGES, report.CHART)])
    assert versions[0] == versions[1]
    assert all(text in "".join(versions[0]) for text in texts.values())
    assert report.fingerprint(sample) in versions[0][-1]


def test_a_new_row_replaces_only_its_own(sample, tmp_path):
    model, drawn = sample.rows
    again = dataclasses.replace(model, kernels=99, memory=None)
    results.write(results.with_row(sample, again, seed=7), tmp_path / "cpu.json")
    merged = results.read(tmp_path / "cpu.json")
    assert (merged.rows, merged.seed) == ([dataclasses.replace(model, kernels=99), drawn], 0)
    other = dataclasses.replace(drawn, name="another shape")
    assert results.with_row(sample, other, seed=0).rows == [model, drawn, other]
    assert results.with_row(sample, other, seed=7).rows == [model, other]


def test_results_of_another_machine_are_not_mixed_in(sample):
    assert results.resume(FIXTURE, sample.machine) == sample
    with pytest.raises(tvmops.Error, match=r"measured with torch 1\.0; remove it"):
        results.resume(FIXTURE, sample.machine | {"torch": "9"})


def test_a_file_is_read_as_an_editor_saves_it_or_else_refused(sample, tmp_path):
    path, content = tmp_path / "cpu.json", FIXTURE.read_bytes()
    path.write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    assert results.read(path) == sample
    for damaged, message in [(content[:99], "does not hold"), (b'{"format": 2}', "has format 2")]:
        path.write_bytes(damaged)
        with pytest.raises(tvmops.Error, match=message):
            results.read(path)
