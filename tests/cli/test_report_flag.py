import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import Model

from tvmops.reports.text import duration

MISTAKEN = """
import tvmops
from tvm import te

@tvmops.op(reference=lambda x: x)
def mistaken(x: te.Tensor) -> te.Tensor:
    return te.compute(x.shape, lambda *i: x[i] + 1)
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MISTAKEN)
    Path("folder.html").mkdir()


def test_tune_plots_what_it_prints(command):
    status, out, _ = command(
        "tune add --shape 64x9 --shape 9 --trials 2 --threads 1 --json --report a/b.HTML"
    )
    (kernel,), page = json.loads(out)["kernels"], Path("a/b.HTML").read_text("utf-8")
    assert (status, page.count("<svg")) == (0, 3)
    assert kernel["workload"] in page and f"<dd>{duration(kernel['after'])}</dd>" in page


def test_bench_reports_its_peer_and_kernels_even_if_the_outputs_differ(command):
    line = "bench mine.py:mistaken --shape 9 --vs numpy --rounds 2 --threads 1 --json"
    status, out, _ = command(f"{line} --report b.html")
    page, median = (
        Path("b.html").read_text("utf-8"),
        json.loads(out)["microseconds"]["numpy"]["median"],
    )
    assert (status, page.count("<svg")) == (1, 3)
    assert "The outputs differ" in page and f"<dd>{duration(median)}</dd>" in page
    assert "mistaken float32[9]" in page


def test_a_failed_check_is_reported_with_its_command(command):
    line = "check mine.py --shape 9 --dtype float32 --only forward --schedule default --threads 1"
    assert command(f"{line} --report c.html")[0] == 1
    page = Path("c.html").read_text("utf-8")
    assert 'href="#failure-1"' in page and "<code>tvmops check" in page


def test_a_comparison_with_onnx_runtime_is_reported(command):
    model = Model()
    onnx.save(model.proto(model.Relu(model.input(np.ones((2, 3), "float32")))), "model.onnx")
    assert command("check model.onnx --vs onnxruntime --report d.html")[0] == 0
    assert "✓ agrees" in Path("d.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["tune", "check", "bench"])
@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("mine.py", "ends in .html"),
        ("folder.html", "it is a folder"),
        ("mine.py/a.html", "Not a directory"),
        ("a" * 300 + ".html", "too long"),
        ("fine.html", "pip install matplotlib"),
    ],
)
def test_a_page_that_cannot_be_written_fails_before_the_work(
    command, monkeypatch, name, path, message
):
    monkeypatch.delitem(sys.modules, "tvmops.reports.pages", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    status, out, err = command(f"{name} absent.onnx --report {path}")
    assert (status, out) == (2, "") and message in err
    assert sorted(map(str, Path().iterdir())) == ["folder.html", "mine.py"]
