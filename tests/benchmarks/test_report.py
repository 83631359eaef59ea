"""Results are merged without loss, and the docs say what the results do."""

import codecs
import dataclasses
import re
import shutil
from pathlib import Path

import publish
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
    measured = results.read(results.PUBLISHED)
    texts = report.blocks(measured)
    pages = [(report.ROOT / name).read_text() for name in report.PAGES]
    for page in pages:
        assert page == report.filled(page, texts), "run: python benchmarks/report.py"
    assert all("".join(pages).count(text) == 1 for text in texts.values())
    for name in report.CHARTS:
        assert report.fingerprint(measured) in (report.ROOT / name).read_text()


def test_a_published_group_has_all_its_cases_and_no_others():
    measured = results.read(results.PUBLISHED)
    groups = {"models", "training", "operators"} | {row.group for row in measured.rows}
    cases = all_cases(seed=measured.seed)
    wanted = {(g, case.name, threads) for g in groups for case in cases[g] for threads in THREADS}
    assert {row.key for row in measured.rows} == wanted, "run: python benchmarks/cpu.py --avx2"


def test_every_block_has_a_source_and_every_source_a_block(sample):
    pages = "".join((report.ROOT / name).read_text() for name in report.PAGES)
    sources = {*report.blocks(everything(sample, 2)), *publish.COMMANDS}
    assert sorted(re.findall(r"<!-- generated: (\w+) -->", pages)) == sorted(sources)


def test_the_summary_has_the_groups_that_were_measured(sample):
    assert "| 1 | 0.80x | 1.25x | - | - |" in report.blocks(sample)["summary"]
    assert "ONNX files" not in report.blocks(sample)["summary"]
    whole = report.blocks(everything(sample, 2))["summary"]
    assert "(benchmarks.md#onnx-files) | 14 | 2.00x |" in whole
    assert "(benchmarks.md#random-shapes) | 30 | 2.00x |" in whole


def test_a_loss_is_shown(sample):
    assert "| **0.80x** (0.70-0.90) | 1.25x (1.20-1.30) |" in report.blocks(sample)["models"]
    losses = report.blocks(everything(sample, 0.9))["losses"]
    assert "| ViT-Base | 0.90x OpenVINO | 0.90x OpenVINO |" in losses
    assert report.blocks(everything(sample, 0.999))["losses"].startswith("None of the")


@pytest.mark.parametrize(
    ("templates", "flops", "share"),
    [
        (("contraction",), 10**8, 0.25),
        (("winograd", "transposition"), 10**8, None),
        (("elementwise",), 0, None),  # its megabyte stays in the cache
        ((), 10**8, None),
    ],
)
def test_a_roofline_is_published_only_where_it_is_a_bound(templates, flops, share, sample):
    speed = dataclasses.replace(sample.rows[1].untuned, templates=templates)
    name = all_cases()["random"][0].name
    row = dataclasses.replace(sample.rows[1], name=name, untuned=speed, flops=flops)
    table = report.blocks(dataclasses.replace(sample, rows=[row]))["random"]
    assert row.roofline == share
    assert re.findall(r"\d+%", table) == (["25%"] if share else [])


def test_the_docs_are_written_in_place_and_again_the_same(sample, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "docs").mkdir()
    for name in report.PAGES:
        shutil.copy(report.ROOT / name, tmp_path / name)
    versions, written = [], (*report.PAGES, "docs/headline.svg")
    for _ in range(2):
        report.write_charts(sample, tmp_path)
        texts = report.write_pages(sample, tmp_path)
        versions.append([(tmp_path / name).read_text() for name in written])
    assert versions[0] == versions[1]
    assert all(text in "".join(versions[0]) for text in texts.values())
    assert report.fingerprint(sample) in versions[0][-1]


def test_a_script_s_tables_are_stored_unless_it_fails(tmp_path):
    first, second = "| A | B |\n|---|---|\n| 1 µs | - |", "| C |\n| --- |\n| 3 |"
    noisy = f"loading\n{first}\n{second}".replace("\n| 1", "\n\na warning\n| 1")
    (tmp_path / "benchmarks").mkdir()
    source = f"import sys; print({noisy!r}); sys.exit(int(sys.argv[1]))"
    (tmp_path / "benchmarks/some.py").write_text(source, "utf-8")
    assert publish.publish("some", "some.py 0", tmp_path, tmp_path)
    assert not publish.publish("some", "some.py 1", tmp_path, tmp_path)
    caption, *tables = (tmp_path / "some.md").read_text("utf-8").strip().split("\n\n")
    assert caption.startswith("`python benchmarks/some.py 0`, on ") and "`llvm:" in caption
    assert tables == [first, second]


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
