"""A file of another format is refused by saying what it is, and nothing in it is unpickled."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

X = np.ones(3, "float32")


class Witness:
    """Unpickling it leaves a file behind."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "unpickled").exists()


def write(kind, path):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(2, 2)
    if kind == "script":
        torch.jit.save(torch.jit.trace(layer, torch.ones(2)), path)
    elif kind == "program":
        torch.export.save(torch.export.export(layer, (torch.ones(2),)), path)
    elif kind == "safetensors":
        pytest.importorskip("safetensors.numpy").save_file({"x": X}, path)
    else:
        content = {**layer.state_dict(), "extra": Witness()}
        torch.save(content, path, _use_new_zipfile_serialization=kind == "zip")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "name", "what"),
    [
        ("zip", "model.pt", "it is a PyTorch checkpoint; "),
        ("legacy", "model.pth", "it is a PyTorch checkpoint; "),
        ("zip", "renamed.npz", "it is a PyTorch checkpoint; "),
        ("script", "model.pt", "it is a TorchScript module"),
        ("program", "model.pt2", "it is a program from torch.export"),
        ("safetensors", "model.safetensors", "it is a safetensors file"),
    ],
)
def test_a_file_of_pytorch_is_named_as_a_model_and_as_an_input(command, kind, name, what):
    write(kind, name)
    for line, way_out in [(name, "torch.onnx.export"), (f"relu --input {name}", "numpy.savez")]:
        status, _, err = command(f"run {line}")
        assert status == 2 and f"{name}: " in err and what in err and way_out in err


def refusal(command, name):
    status, _, err = command(f"run relu --input {name}")
    assert status == 2 and err.count("\n") == 1
    return err


def test_pickled_objects_are_named(command):
    np.savez("in.npz", x=X, settings={"a": Witness()})
    assert "pickled Python objects" in (err := refusal(command, "in.npz"))
    assert "without the member 'settings'" in err
    np.save("in.npy", Witness())
    assert "in.npy: it holds pickled Python objects" in refusal(command, "in.npy")
    Path("in.pkl").write_bytes(pickle.dumps(Witness()))
    assert "it is a pickle" in refusal(command, "in.pkl")


def test_a_member_that_is_no_array_is_named(command):
    np.savez("in.npz", x=X)
    with zipfile.ZipFile("in.npz", "a") as archive:
        archive.writestr("notes.json", "{}")
    assert "more than arrays; save it without the member 'notes.json'" in refusal(command, "in.npz")


def test_arrays_with_names_like_a_checkpoints_members_are_read():
    from tvmops.work.array_files import read_arrays

    np.savez("in.npz", **{"/data/byteorder": X, "a/data.pkl": X})
    assert list(read_arrays("in.npz")) == ["/data/byteorder", "a/data.pkl"]
