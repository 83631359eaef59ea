"""The manual says what the code does."""

import re
from pathlib import Path

import pytest

import tvmops
from tvmops.cli.operators import describe, reference_page
from tvmops.frontends.onnx.converters import CONVERTERS
from tvmops.graph.registry import built_in

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.parametrize(
    "page",
    [
        "../README.md",
        "writing-operators.md",
        "gradients.md",
        "scopes.md",
        "checking.md",
        "cuda.md",
        "deploying.md",
    ],
)
def test_the_python_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "manual"})


def test_the_operator_reference_is_current():
    page = reference_page([describe(op) for _, op in sorted(built_in().items())])
    assert (DOCS / "operators.md").read_text() == page, "run: tvmops ops --markdown"


def test_every_public_name_and_onnx_operator_is_listed():
    for page, names in (("interface.md", tvmops.__all__), ("onnx.md", CONVERTERS)):
        assert set(names) <= set(re.findall(r"\w+", (DOCS / page).read_text()))
