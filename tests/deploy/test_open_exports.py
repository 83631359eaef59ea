"""Exports with open sizes, from C, from `tvmops.load`, from a wheel and from tvm-ffi."""

import platform
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from comparing import assert_close, normal
from exported import WEIGHTS, affine, assert_dense, dense, need, open_entries, output_of, run_c
from hosts import EMULATED
from onnx_models import Model

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.core.toolchain import c_compiler

FIXTURES = Path(__file__).parents[1] / "fixtures" / "export-v2"
COUNTING = ["-Wl,--wrap=aligned_alloc,--wrap=malloc,--wrap=calloc"]
X = np.array([0, 5, 0, 7, 7, 0], "float32")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    graphs = open_entries() | {"fixed": affine()}
    return tvmops.export(graphs, tmp_path_factory.mktemp("open") / "libsized.so", wheel=True)


def assert_entries(scores, positions, rng):
    for tokens in (9, 0, 1, 130):
        x = normal(rng, tokens, 4)
        assert_close(scores(x), np.linalg.matrix_power(x.astype("float64") @ x.T, 2), 64)
    for x in (X, X * 0, np.tile(X, 80), X[:0]):
        np.testing.assert_array_equal(positions(x), np.nonzero(x), strict=False)


def test_load_reads_the_sizes_from_the_arguments(exported, rng):
    assert all(check.checked for check in exported.checks)
    programs = tvmops.load(exported)
    assert_entries(programs["scores"], programs["positions"], rng)
    assert programs["fixed"](np.ones(4, "float32")).tolist() == [2, 3, 4, 5]
    with pytest.raises(ValueError, match="'tokens' must be at most 512"):
        programs["scores"](np.zeros((513, 4), "float32"))


def test_the_wheel_reads_them_too(exported, tmp_path):
    (wheel,) = (file for file in exported.files if file.suffix == ".whl")
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index"
    output_of(*pip, "--target", tmp_path, wheel)
    script = """
import numpy as np, sized
print(sized.scores(np.ones((2, 4), "float32")).tolist(), sized.fixed(np.zeros(4, "float32")))
print(sized.positions(np.arange(400, dtype="f")).shape, sized.positions(np.zeros(3, "f")).shape)
for shape in ((513, 4), (2, 5)):
    try:
        sized.scores(np.ones(shape, "float32"))
    except ValueError as error:
        print(error)
"""
    assert output_of(sys.executable, "-c", script, cwd=tmp_path).splitlines() == [
        "[[32.0, 32.0], [32.0, 32.0]] [0. 1. 2. 3.]",
        "(1, 399) (1, 0)",
        "'tokens' is 513 in input 'x', but it must be from 0 to 512",
        "input 'x' must have shape (2, 4), not (2, 5); 'tokens' is 2 in input 'x'",
    ]


def test_tvm_ffi_reads_them_too(exported):
    import tvm_ffi

    module, y = tvm_ffi.load_module(str(exported.library)), np.empty((3, 3), "float32")
    module["sized_scores"](np.ones((3, 4), "float32"), y)
    assert (y == 48).all()
    with pytest.raises(ValueError, match="must have that dtype and shape"):
        module["sized_scores"](np.ones((2, 4), "float32"), y)


def test_a_c_program_asks_for_shapes_reserves_memory_and_makes_room(tmp_path):
    done = tvmops.export(open_entries(), tmp_path / "libopen.a", threads=2, check=False)
    assert run_c("sizes", tmp_path, done, flags=COUNTING) == ""


@pytest.mark.full
def test_the_runtime_is_clean_under_sanitizers(tmp_path, monkeypatch):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g"]
    for module in ("tvmops.deploy.exporting", "exported"):
        monkeypatch.setattr(f"{module}.compiler_for", lambda _: [*c_compiler(), *flags])
    done = tvmops.export(open_entries(), tmp_path / "libopen.a", threads=2, check=False)
    assert run_c("sizes", tmp_path, done, flags=COUNTING) == ""


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_a_library_of_version_2_still_works(architecture, tmp_path, rng):
    library = FIXTURES / architecture / "libopen.so"
    assert tvmops.read_manifest(library)["format"] == 2
    if architecture == platform.machine():
        assert_entries(*tvmops.load(library).values(), rng)
    else:
        need(f"{architecture}-linux-gnu-gcc")
    assert run_c("sizes", tmp_path, library, flags=COUNTING, architecture=architecture) == ""


def test_any_names_of_dims_give_a_header_for_c99_and_cxx(tmp_path):
    need("g++")
    names = ["a*/b", "class", "a b", "a_b", "é", "NULL", 'x"\n', "past + 1"]
    graph = tvmops.trace(lambda *xs: sum(x.sum() for x in xs), *(Spec([Dim(n)]) for n in names))
    done = tvmops.export(graph, tmp_path / "libnames.so")
    strict = "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", done.header
    output_of(*c_compiler(), "-std=c99", "-xc", *strict)
    output_of("g++", "-std=c++20", "-xc++", *strict)
    assert tvmops.load(done)(*(np.ones(n, "float32") for n in range(8))) == 28


def test_a_decided_size_that_no_output_has_needs_no_room_from_the_caller(tmp_path, rng):
    m = Model()
    x = m.input(X, "x", [6])
    proto = m.proto(m.ReduceSum(m.Gather(x, m.NonZero(m.Relu(x))), keepdims=0))
    program = tvmops.load(tvmops.export(tvmops.from_onnx(proto), tmp_path / "libsum.so"))
    theirs = onnxruntime.InferenceSession(proto.SerializeToString())
    for x in (X, normal(rng, 6), -X):
        assert_close(program(x), theirs.run(None, {"x": x})[0])


def test_an_output_may_shrink_as_a_decided_size_grows(tmp_path):
    m = Model()
    x = m.input(X, "x", ["n"])
    proto = m.proto(m.Slice(x, m.Shape(m.NonZero(x), start=1), m.Shape(x)))
    program = tvmops.load(tvmops.export(tvmops.from_onnx(proto), tmp_path / "librest.so"))
    for x in (X, X * 0, np.tile(X, 80), X):
        np.testing.assert_array_equal(program(x), x[np.count_nonzero(x) :], strict=True)


def test_weights_are_stored_once_and_state_is_updated(tmp_path, rng):
    def normalised(x, mean, variance):
        return ops.batch_norm(x, mean, variance, training=True)

    rows = Dim("rows", min=2)
    graphs = {
        "dense": dense(rows),
        "norm": tvmops.trace(normalised, Spec((rows, 3)), *[Spec(3)] * 2),
    }
    done = tvmops.export(graphs, tmp_path / "libmodel.so")
    assert done.manifest["weights"]["bytes"] < 1.3 * WEIGHTS.nbytes
    programs, mean = tvmops.load(done), np.zeros(3, "float32")
    assert_dense(programs["dense"](x := normal(rng, 7, 96)), x)
    programs["norm"](x := normal(rng, 9, 3), mean, np.ones(3, "float32"))
    assert_close(mean, 0.1 * x.mean(0, dtype="float64"), 64)


@pytest.mark.full
@pytest.mark.parametrize("target", [EMULATED, "cuda-sim"])
def test_other_targets_are_checked_at_two_sizes(target, tmp_path, rng):
    need("qemu-aarch64" if platform.machine() == "x86_64" else "qemu-x86_64", "g++")
    done = tvmops.export(open_entries(), tmp_path / "libopen.so", target)
    assert [check.checked for check in done.checks] == [True, True]
    if target == "cuda-sim":
        assert_entries(*tvmops.load(done).values(), rng)
