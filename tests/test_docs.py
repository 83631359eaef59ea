"""The manual says what the code does."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer
from comparing import normal
from onnx_models import Model

import tvmops
from tvmops.cli.main import app
from tvmops.cli.operators import describe, reference_page
from tvmops.graph.registry import built_in
from tvmops.tune import tune

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
GUIDES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
"""test_tutorials.py follows the tutorials."""
PAGES = [*GUIDES, ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("tutorials/*.md"))]
SHORTER = {"tune": "--trials 2", "check": "--schedule tuned --threads 1"}
ONLY_PARSED = re.compile(r"--target (all|cuda)|--scheduler|bundle|collect")
"""These take hours, a GPU or a cluster. Their own tests run smaller forms of them."""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tvmops ")]


def pages_with(content):
    return pytest.mark.parametrize("page", [*filter(content, GUIDES)], ids=lambda page: page.name)


@pages_with(lambda page: blocks(page, "python"))
def test_the_python_examples_run(page, readers_folder, tmp_path):
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    (script := tmp_path / "manual.py").write_text("\n".join(blocks(page, "python")))
    runpy.run_path(str(script), run_name="manual")


@pages_with(commands)
def test_the_commands_parse(page):
    for words in commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert command.make_context("tvmops", words).params


@pytest.fixture
def readers_folder(page, monkeypatch, tmp_path, rng):
    """Small stand-ins for the files that the examples name."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TVMOPS_LOGS", str(folder / "tuning_logs"))
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy("examples/custom_operators.py", "my_ops.py")
    text, ids = Model(), np.zeros((1, 128), "int64")
    tokens = text.Gather(normal(rng, 9, 16), text.input(ids, "input_ids", ["batch", "sequence"]))
    onnx.save(text.proto(text.Softmax(text.MatMul(tokens, normal(rng, 16, 24)))), "model.onnx")
    np.savez("inputs.npz", input_ids=ids)
    image = Model()
    features = image.Conv(image.input(normal(rng, 1, 3, 8, 8)), normal(rng, 4, 3, 3, 3))
    onnx.save(image.proto(image.Relu(features)), "resnet18.onnx")
    if "logs merge" in page.read_text():
        for size, logs in enumerate(["tuning_logs", "../other/tuning_logs", "server"], 1):
            tune(tvmops.trace(tvmops.ops.exp, tvmops.Spec((size, 64))), trials=1, logs=logs)
        shutil.copy(*Path("server").glob("*/records.jsonl"), "from_the_server.jsonl")


@pytest.mark.full
@pages_with(commands)
def test_the_commands_run(page, readers_folder, command):
    for words in commands(page):
        if not ONLY_PARSED.search(line := shlex.join(words)):
            shorter = "" if "--vs" in words else SHORTER.get(words[0], "")
            status, _, errors = command(f"{line} {shorter}")
            assert status == 0, f"tvmops {line}: {errors}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path


def test_the_operator_reference_is_current():
    page = reference_page([describe(op) for _, op in sorted(built_in().items())])
    assert (DOCS / "operators.md").read_text() == page, "run: tvmops ops --markdown"


def test_every_public_name_and_command_is_listed():
    words = set(re.findall(r"\w+", (DOCS / "interface.md").read_text()))
    assert {*tvmops.__all__, *typer.main.get_command(app).commands} <= words


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    unlisted = [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in readme]
    assert unlisted == ["README.md", "index.md"]
