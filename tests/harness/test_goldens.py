import json
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hosts import EMULATED, TARGETS

import tvmops
from tvmops.core.toolchain import c_compiler
from tvmops.harness import Executor, Golden

FIXTURE = Path(__file__).parent.parent / "fixtures" / "batch-norm-v1.golden"


def contents(groups):
    return {g: {n: (a.dtype, a.shape, a.tobytes()) for n, a in groups[g].items()} for g in groups}


@pytest.mark.parametrize("where", [*TARGETS, EMULATED])
def test_a_stored_snapshot_of_format_1_holds_on_every_target(where):
    report = Golden.load(FIXTURE).check(where)
    if report.skipped:
        pytest.skip(report.skipped[0].detail)
    assert report.passed


def test_a_stored_snapshot_keeps_its_fills():
    golden = Golden.load(FIXTURE.with_name("softmax-fills-v1.golden"))
    assert len(golden.fills) == 4 and golden.check().passed
    for inputs, outputs in golden.fills.values():
        x = inputs["x"].astype("float64")
        expected = np.exp(x - np.logaddexp.reduce(x, 1, keepdims=True))
        np.testing.assert_allclose(outputs["output"], expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(
    ("name", "attrs", "dtype"),
    [
        ("pad", {"pad_width": "((1,0),(0,2))", "constant_values": "-inf"}, "bfloat16"),
        ("argmax", {}, "int8"),
    ],
)
def test_a_snapshot_comes_back_whole_by_group_or_by_array(tmp_path, name, attrs, dtype):
    executor = Executor(name, (2, 3), attrs, dtype=dtype, seed=7)
    made = Golden.of(executor)
    file = made.save(tmp_path / "new" / "a.golden")
    loaded = Golden.load(file)
    assert (loaded.op, loaded.attrs, loaded.seed) == (name, executor.attrs, 7)
    assert contents(loaded.groups) == contents(made.groups) and loaded.check().passed
    assert list(Golden.load_group(file, "Outputs")) == ["output"]
    for key in ("x", 0):
        assert Golden.load_array(file, "inputs", key).tobytes() == executor.inputs["x"].tobytes()
    assert loaded.save(tmp_path / "b.golden").read_bytes() == file.read_bytes()


def rewritten(tmp_path, change):
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(tmp_path / "x.golden", "w") as new:
        change(manifest := json.loads(old.read("golden.json")))
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "golden.json" else old.read(name))
    return tmp_path / "x.golden"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=2), "format 2.*upgrade"),
        (lambda m: m["groups"]["inputs"]["x"].update(shape=[1 << 40]), "does not have the size"),
        (lambda m: m["groups"]["inputs"]["x"].update(dtype="object"), "unsupported dtype"),
        (lambda m: m.pop("call"), "not a whole golden"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(tmp_path, change, message):
    with pytest.raises(tvmops.Error, match=message):
        Golden.load(rewritten(tmp_path, change))


def test_a_missing_or_cut_file_is_refused(tmp_path):
    with pytest.raises(tvmops.Error, match="cannot be read"):
        Golden.load(tmp_path / "x.golden")
    (tmp_path / "x.golden").write_bytes(FIXTURE.read_bytes()[:500])
    with pytest.raises(tvmops.Error, match="not a whole golden"):
        Golden.load(tmp_path / "x.golden")


@pytest.mark.parametrize("language", [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]])
def test_the_header_compiles_and_holds_the_exact_bits(tmp_path, language):
    golden = Golden.load(FIXTURE)
    odd = {
        '*/ "??/\n\\é': np.array([np.nan, -0.0, 1e-45, -np.inf], "float32"),
        "empty": np.zeros((0, 3), "int64"),
        "scalar": np.array(-1, "int64"),
    }
    golden = replace(golden, groups=golden.groups | {"inputs": odd})
    golden.save_header(tmp_path / "3 norms.h")
    flags = [*language, "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{tmp_path}"]
    source = Path(__file__).with_name("print_golden.c")
    subprocess.run([*c_compiler(), *flags, source, "-o", tmp_path / "print"], check=True)
    arrays = [pair for group in golden.groups.values() for pair in group.items()]
    expected = b"".join(name.encode() + array.tobytes() for name, array in arrays)
    assert subprocess.run(tmp_path / "print", capture_output=True, check=True).stdout == expected
