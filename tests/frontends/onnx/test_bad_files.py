"""Each bad file gets one message that names its cause, in a process that has little memory."""

import gzip
import io
import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import Model, external_tensor

X = np.arange(6, dtype="float32").reshape(2, 3)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90405214\n"
CAPPED = """
import contextlib, io, json, resource, sys
import psutil
import tvmops.harness.peers.onnx_runs, tvmops.work.loading
from tvmops.cli.main import main

cap = psutil.Process().memory_info().vms + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
found = {}
for name in sys.argv[1:]:
    sys.argv = ["tvmops", "run", name]
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            main()
        except SystemExit as end:
            found[name] = end.code, errors.getvalue()
print(json.dumps(found))
"""


def content(data, size=None):
    """A larger file is filled up with a hole, which takes no room."""

    def write(path):
        path.write_bytes(data)
        os.truncate(path, size or len(data))

    return write


def zipped(member):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member, pickle.dumps({}))
    return buffer.getvalue()


def adding(weight=None, change=lambda graph: None):
    m = Model()
    model = m.proto(m.Neg(m.Add(m.input(X), "w")))
    if isinstance(weight, onnx.SparseTensorProto):
        model.graph.sparse_initializer.append(weight)
    else:
        model.graph.initializer.append(weight or numpy_helper.from_array(X, "w"))
    change(model.graph)
    return model.SerializeToString()


def external(location, shape=X.shape, **entries):
    return content(adding(external_tensor(shape, location, **entries)))


def declared(*shape):
    return content(adding(TensorProto(name="w", dims=shape, data_type=1, raw_data=X.tobytes())))


def sparse(shape, indices):
    parts = numpy_helper.from_array(X[0, :1], "w"), numpy_helper.from_array(np.array(indices))
    return content(adding(helper.make_sparse_tensor(*parts, shape)))


def with_node(*arguments):
    return content(adding(change=lambda graph: graph.node.append(helper.make_node(*arguments))))


def filled(*shape):
    m = Model()
    return content(m.proto(m.ConstantOfShape(np.array(shape))).SerializeToString())


def huge_input(path):
    m = Model()
    onnx.save(m.proto(m.Neg(m.input(X, shape=[2**20, 2**20]))), path)


def folder_of_models(path):
    (path / "onnx").mkdir(parents=True)
    (path / "onnx" / "model.onnx").touch()


CASES = {
    "lfs": (content(LFS), "a Git LFS pointer; fetch it with git lfs pull"),
    "lfs_from_windows": (content(b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n")), "Git LFS pointer"),
    "empty": (content(b""), "it is empty"),
    "cut": (content(adding()[:60]), "truncated: it has 60 bytes of at least"),
    "cut_and_large": (
        content(b"\x08\x0a\x3a\xff\xff\xff\xff\x07", 2**30),
        "truncated: it has 1,073",
    ),
    "zeros": (content(b"", 2**30), "not an ONNX model"),
    "past_2_gib": (content(adding(), 3 * 2**30), "weights as external data"),
    "checkpoint": (content(zipped("model/data.pkl"), 2**30), "a PyTorch checkpoint"),
    "old_checkpoint": (content(pickle.dumps(0x1950A86A20F9469CFC6C, 2)), "PyTorch checkpoint"),
    "safetensors": (content(b'\x08\x01\0\0\0\0\0\0{"w":{"dtype":"F32"', 2**30), "safetensors"),
    "page": (content(b"\n<!DOCTYPE html>\n<html><title>404</title>"), "a web page"),
    "refusal": (content(b"Entry not found"), "a server's error message"),
    "ort": (content(b"\x14\0\0\0ORTM\0\0"), ".ort format"),
    "zip": (content(zipped("model.onnx")), "unpack it"),
    "gzip": (content(gzip.compress(adding())), "unpack it"),
    "text": (content(b"ir_version: 10\ngraph {}"), "ONNX as text"),
    "marked": (content(b"\xef\xbb\xbf" + adding()), "byte order mark"),
    "tensor": (content(numpy_helper.from_array(X).SerializeToString()), "no graph"),
    "folder": (folder_of_models, "a folder; name a model in it, such as onnx/model.onnx"),
    "pipe": (os.mkfifo, "a pipe"),
    "absent": (lambda path: None, "No such file"),
    "data_missing": (external("absent.bin"), "'absent.bin', is missing"),
    "data_short": (external("data", offset=8), "has 24 bytes, but tensor 'w' ends at 32"),
    "data_in_lfs": (external("lfs.onnx"), "file 'lfs.onnx' is a Git LFS pointer"),
    "data_is_a_pipe": (external("pipe.onnx"), "is missing"),
    "data_unnamed": (external(""), "names no file"),
    "data_above": (external("a/../../private"), "outside the model's folder"),
    "data_above_on_windows": (external("..\\private"), "outside the model's folder"),
    "data_absolute": (
        lambda p: external(p.parents[2] / "private")(p),
        "outside the model's folder",
    ),
    "data_behind_a_link": (external("link"), "outside the model's folder"),
    "data_offset": (external("data", offset=-8), "cannot have offset '-8'"),
    "data_length": (external("data", length=2**40), "external data of 1,099,511,627,776"),
    "data_absurd": (external("data", (2**20, 2**20)), "has 24 bytes, but tensor 'w' ends at 4,398"),
    "cycle": (content(adding(change=lambda g: g.node[0].input.__setitem__(1, "y1"))), "a cycle"),
    "two_producers": (with_node("Abs", ["x0"], ["y0"]), "'y0' is produced twice"),
    "produced_input": (with_node("Abs", ["w"], ["x0"]), "'x0' is produced twice"),
    "two_weights": (content(adding(change=lambda g: g.initializer.add(name="w"))), "two weights"),
    "damaged_name": (content(adding().replace(b"x0", b"\xff0")), "is not text"),
    "large": (declared(2**15, 2**15), "declares float32[32768x32768], but does not hold"),
    "absurd": (declared(2**40, 2**40), "'w' declares an absurd size"),
    "negative": (declared(-2, -3), "negative size"),
    "sparse_absurd": (sparse((2**20, 2**20), [0]), "sparse tensor 'w' needs 4,096.0 GiB"),
    "sparse_outside": (sparse(X.shape, [6]), "an index outside 2x3"),
    "filled_absurd": (filled(2**20, 2**20), "4,096.0 GiB"),
    "input_absurd": (huge_input, "4,096.0 GiB"),
}


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad") / "models"
    folder.mkdir()
    for file in folder / "data", folder.parent / "private":
        file.write_bytes(X.tobytes())
    (folder / "link").symlink_to("../private")
    for name, (write, _) in CASES.items():
        write(folder / f"{name}.onnx")
    line = [sys.executable, "-c", CAPPED, *(f"{name}.onnx" for name in CASES)]
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", CASES)
def test_a_bad_file_gets_one_line_with_its_cause(name, messages):
    status, message = messages[f"{name}.onnx"]
    assert (status, message.count("\n")) == (2, 1)
    assert message.startswith("tvmops: error: ") and CASES[name][1] in message
