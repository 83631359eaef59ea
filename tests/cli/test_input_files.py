"""How arrays in files meet a command's inputs, and what damage to the files gives."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

FUNCTIONS = """
def sub(arr_a, arr_b):
    return arr_a - arr_b

def swapped(arr_1, arr_0):
    return arr_1 - arr_0
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("work", "arrays"),
    [
        ("mine.py:sub", {"arr_b": 1.0, "arr_a": 10.0}),
        ("mine.py:sub", {"arr_1": 1.0, "arr_0": 10.0}),
        ("mine.py:sub", {"arr_0": 1.0, "arr_a": 10.0}),
        ("mine.py:swapped", {"arr_0": 1.0, "arr_1": 10.0}),
    ],
)
def test_arrays_go_by_name_where_names_match_and_else_by_number(command, work, arrays):
    Path("mine.py").write_text(FUNCTIONS)
    np.savez("in.npz", **arrays)
    status, _, err = command(f"run {work} --input in.npz -o out.npy")
    assert (status, err) == (0, "")
    assert np.load("out.npy") == 9


def damaged_files():
    array = np.arange(500.0)
    np.save("whole.npy", array)
    plain = Path("whole.npy").read_bytes()
    headers = [(b"}", b" "), (b"(500,)", b"(500, "), (b"'descr'", b"['des']"), (b"'<f8'", b"',,,'")]
    for old, new in [*headers, (b"(500,), }" + b" " * 14, b"(99999999999999999,), }")]:
        yield "bad.npy", plain.replace(old, new, 1)
    for method in (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with zipfile.ZipFile("whole.npz", "w", method) as archive:
            archive.writestr("x.npy", plain)
        packed = Path("whole.npz").read_bytes()
        yield "bad.npz", packed[:40] + b"\xff" * 30 + packed[70:]
    with zipfile.ZipFile("whole.npz", "w") as archive:
        archive.writestr("x.npy", b"no array")
    yield "bad.npz", Path("whole.npz").read_bytes()


@pytest.mark.parametrize("verb", ["run", "bench", "explain", "export"])
def test_a_damaged_file_is_named_in_one_line(command, verb):
    for name, content in damaged_files():
        Path(name).write_bytes(content)
        status, _, err = command(f"{verb} relu --input {name}")
        assert status == 2 and err.startswith(f"tvmops: error: {name}: ") and err.count("\n") == 1


@pytest.mark.parametrize("line", ["logs list", "export relu --shape 3", "run model.onnx"])
def test_a_deleted_working_folder_is_named_in_one_line(command, line, tmp_path, monkeypatch):
    monkeypatch.delenv("TVMOPS_LOGS")
    tmp_path.rmdir()
    status, _, err = command(line)
    assert status == 2 and "working folder has been deleted" in err and err.count("\n") == 1
