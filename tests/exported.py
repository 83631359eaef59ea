"""Graphs to export, and C programs that use the exports."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx_models import Model

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.core.toolchain import compiler_for
from tvmops.harness.running.emulation import emulator

ROOT = Path(__file__).parent.parent
PROGRAMS = Path(__file__).parent / "deploy" / "programs"
WEIGHTS = np.random.default_rng(1).standard_normal((96, 80), "float32")


def dense(rows=24, weights=WEIGHTS):
    return tvmops.trace(lambda x: ops.relu(x @ weights), Spec((rows, 96)))


def pick():
    return tvmops.trace(lambda index: ops.take(WEIGHTS, index, axis=0), Spec((1,), "int64"))


def affine():
    return tvmops.trace(lambda x: 2 * x + np.arange(4, dtype="float32"), Spec((4,)))


def assert_dense(result, x, weights=WEIGHTS):
    expected = np.maximum(x.astype("float64") @ weights, 0)
    np.testing.assert_allclose(result, expected, atol=1e-4)


def need(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is missing")


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_c(name, folder, *libraries, flags=(), architecture=None, cpu=None):
    """What the program prints, with an empty environment. `cpu` is a model of qemu's."""
    architecture = architecture or platform.machine()
    folders = dict.fromkeys(Path(library).parent for library in libraries)
    paths = [f"{flag}{each}" for each in folders for flag in ("-I", "-Wl,-rpath,")]
    sources = PROGRAMS / f"{name}.c", *map(Path, libraries), "-lm", "-pthread"
    output_of(*compiler_for(architecture), *flags, *paths, *sources, "-o", folder / name)
    command = []
    if cpu or architecture != platform.machine():
        qemu, *options = emulator(architecture)
        need(qemu)
        command = [shutil.which(qemu), *options, "-cpu", cpu or "max"]
    return output_of(*command, folder / name, env={})


def open_entries():
    """One with a size that the caller gives, and one with a size that the data decides."""
    tokens, m = Dim("tokens", max=512, typical=20), Model()
    proto = m.proto(m.NonZero(m.input(np.zeros(1, "float32"), "x", ["n"])))
    return {
        "scores": tvmops.trace(lambda x: (x @ x.T) @ (x @ x.T), Spec((tokens, 4))),
        "positions": tvmops.from_onnx(proto, dims={"n": tokens}),
    }


def with_history():
    """It appends twice its input to a cache, and gives the sum of that."""

    def step(x, past):
        present = ops.concat(past, 2 * x, axis=1)
        return {"total": present.sum(1), "present": present}

    batch = Dim("batch", min=1)
    return tvmops.trace(step, Spec((batch, Dim("tokens"), 4)), Spec((batch, Dim("length"), 4)))


def model_file(name):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("safetensors")
    import fetch_models

    return fetch_models.fetch(ROOT / "models", [name])[0]
