"""The package as users get it, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FIND_RECORDS = """
from pathlib import Path
import tvmops
from tvmops.compiler.build import plan_for
from tvmops.compiler.pipeline import machine_for
from tvmops.records.log import Lookup
from tvmops.records.rekeying import records_for
assert Path(tvmops.__file__).parent.parent.name == "site"
graph = tvmops.trace(tvmops.ops.matmul, tvmops.Spec((97, 131)), tvmops.Spec((131, 203)))
(call,) = plan_for(graph, machine_for(graph, "llvm", 1)).calls
assert list(records_for(call.kernel, 1, Lookup("empty", "llvm:icelake-server")))
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_tunes_and_finds_the_shipped_records(source, tmp_path):
    if not shutil.which("git"):
        pytest.skip("git is missing")
    pip, requirement = (sys.executable, "-m", "pip", "-q"), f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "-q", ROOT, tmp_path / "clone")
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, tmp_path / "clone")
        (requirement,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", tmp_path / "site", requirement)
    (notice,) = tmp_path.glob("site/tvmops-*.dist-info/licenses/NOTICE")
    assert "The ggml authors" in notice.read_text()
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    run(sys.executable, "-c", FIND_RECORDS, **elsewhere)
    work = "softmax", "--shape", "64x100", "--trials", "4", "--logs", "mine", "--json"
    result = json.loads(run(sys.executable, "-m", "tvmops.tune", *work, **elsewhere))
    assert (result["trials"], result["failures"]) == (4, {})
    assert Path(result["log"]).is_relative_to(tmp_path / "mine")


COLLECT_WITHOUT_EXTRAS = """
import sys, pytest
from importlib.machinery import PathFinder
others = "dask distributed gguf huggingface_hub jax openvino safetensors torch transformers"
class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in others.split() else super().find_spec(name, *rest)
sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
sys.exit(pytest.main(["--collect-only", "-qq"]))
"""


@pytest.mark.full
def test_the_tests_load_with_the_test_extra_alone():
    listing = run(
        sys.executable, "-c", COLLECT_WITHOUT_EXTRAS, cwd=ROOT, env=os.environ | {"CI": ""}
    )
    assert "test_docs" in listing
