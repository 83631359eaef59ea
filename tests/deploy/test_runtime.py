"""Exports, as C and C++ programs use them."""

import ctypes
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from exported import affine, dense, model_file, need, output_of, pick, run_c
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm

import tvmops
from tvmops import Spec
from tvmops.core.toolchain import c_compiler
from tvmops.deploy import names
from tvmops.graph.graph import Graph
from tvmops.graph.samples import random_inputs

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures" / "export-v1"
HOSTILE = [
    'a"b',
    "a*/b",
    "a\nb",
    "a/b",
    "A_B",
    "int",
    "class",
    "3",
    "",
    "é",
    "??/",
    "context",
    "NULL",
]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    plain = tvmops.trace(lambda *xs: (sum(xs), xs[0] * 2), *[Spec((2,))] * len(HOSTILE))
    arguments = dict(zip(HOSTILE, plain.arguments.values()))
    graph = Graph(arguments, dict(zip(("/*", "size_t"), plain.results.values())))
    path = tmp_path_factory.mktemp("export") / "libmy-model.so"
    return tvmops.export({"create": graph, "*/\n": affine()}, path)


def test_any_names_give_a_header_for_c99_and_cxx(hostile):
    need("g++")
    strict = "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", hostile.header
    output_of(*c_compiler(), "-std=c99", "-xc", *strict)
    output_of("g++", "-std=c++20", "-xc++", *strict)
    assert "float32[2]" in hostile.header.read_text()
    feed = {name: np.full(2, n, "float32") for n, name in enumerate(HOSTILE)}
    assert tvmops.load(hostile)["create"](**feed)[0][0] == sum(range(len(HOSTILE)))


@given(st.lists(st.text('aA_1t*/\n"é') | st.sampled_from(HOSTILE)))
def test_identifiers_are_valid_and_distinct(texts):
    found = names.identifiers(texts, names.KEYWORDS, "array")
    assert len({word.upper() for word in found}) == len(texts)
    assert all(re.fullmatch("[A-Za-z][A-Za-z0-9_]*", word) for word in found)
    assert names.KEYWORDS.isdisjoint(found)
    assert not any(re.search(r"\*|\n", names.quoted(text)) for text in texts)


def test_it_exports_its_own_symbols_and_needs_only_the_c_library(hostile):
    symbols = output_of("nm", "-D", "--defined-only", "-j", hostile.library).split()
    assert symbols and all(re.match("(__tvm_ffi_)?my_model_", symbol) for symbol in symbols)
    needed = re.findall(r"Shared library: \[(.*)\]", output_of("readelf", "-d", hostile.library))
    assert all(re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", name) for name in needed)


def test_bad_calls_give_a_status_and_a_message(hostile):
    library, pointer = ctypes.CDLL(str(hostile.library)), ctypes.c_void_p
    library.my_model_create.restype = pointer
    library.my_model_last_error.restype = ctypes.c_char_p
    assert library.my_model_create(-1) is None
    assert b"threads" in library.my_model_last_error()
    context, memory = pointer(library.my_model_create(1)), np.ones(8, "float32")
    x = memory.ctypes.data
    for own, entry, arrays, message in [
        (None, 1, [x, x], b"context is null"),
        (context, 2, [x, x], b"no entry 2"),
        (context, 1, None, b"arrays is null"),
        (context, 1, [x, None], b"output (float32[4]) is null"),
        (context, 1, [x + 1, x], b"multiple of 4"),
        (context, 0, [x] * (len(HOSTILE) + 2), b"overlap"),
    ]:
        assert library.my_model_call(own, entry, arrays and (pointer * 99)(*arrays), None) == 1
        assert message in library.my_model_last_error()
    assert library.my_model_call(context, 1, (pointer * 2)(x, x + 4), None) == 0
    assert memory.tolist() == [1, 2, 3, 4, 5, 1, 1, 1]
    library.my_model_destroy(context)
    library.my_model_destroy(None)


def test_two_archives_share_a_program_allocate_nothing_and_leave_no_thread(tmp_path):
    libraries = [
        tvmops.export(tvmops.trace(function, Spec((1 << 20,))), tmp_path / name, threads=2, **more)
        for name, function, more in [
            ("libtwice.a", lambda x: x * 2, {}),
            ("libhalve.a", lambda x: x / 2, {"weights": "file"}),
        ]
    ]
    counting = ["-Wl,--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc"]
    assert run_c("pair", tmp_path, *libraries, flags=counting) == "12 6 0 3 1"
    assert tvmops.read_manifest(libraries[0])["kind"] == "static"
    with pytest.raises(tvmops.Error, match="static library"):
        tvmops.load(libraries[0])


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_the_best_level_that_the_cpu_has_is_chosen(tmp_path):
    need("qemu-x86_64")
    levels = ["llvm:x86-64-v2", "llvm:x86-64-v4", "llvm:x86-64-v3"]
    done = tvmops.export(affine(), tmp_path / "libaffine.so", levels)
    on = {
        cpu: run_c("affine", tmp_path, done, architecture="x86_64", cpu=cpu)
        for cpu in ("Haswell", "Nehalem", "core2duo")
    }
    assert on["Haswell"] == "llvm:x86-64-v3 2 5 8 11"
    assert on["Nehalem"] == "llvm:x86-64-v2 2 5 8 11"
    assert on["core2duo"].startswith("this CPU lacks sse4.1, sse4.2")


@pytest.mark.full
def test_an_aarch64_export_agrees_under_qemu_and_refuses_an_older_core(tmp_path):
    need("qemu-aarch64", "aarch64-linux-gnu-gcc")
    graphs = {"run": affine(), "dense": dense(), "pick": pick()}
    done = tvmops.export(graphs, tmp_path / "libaffine.so", "llvm:neoverse-n1", weights="file")
    assert all(check.checked for check in done.checks)
    assert done.manifest["targets"][0]["folded_at_create_bytes"] == 0
    assert run_c("affine", tmp_path, done, architecture="aarch64").endswith("2 5 8 11")
    assert "lacks" in run_c("affine", tmp_path, done, architecture="aarch64", cpu="cortex-a53")


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_a_library_of_version_1_still_works(architecture, tmp_path):
    library = FIXTURES / architecture / "libaffine.so"
    assert tvmops.read_manifest(library)["entries"][0]["inputs"][0]["shape"] == [4]
    if architecture == platform.machine():
        assert tvmops.load(library)(np.ones(4, "float32")).tolist() == [2, 3, 4, 5]
    else:
        with pytest.raises(tvmops.Error, match=f"it is {architecture} code"):
            tvmops.load(library)
        need(f"{architecture}-linux-gnu-gcc")
    assert run_c("affine", tmp_path, library, architecture=architecture).endswith("2 5 8 11")


def test_a_program_built_for_version_1_runs_with_a_new_library_and_the_old_weights(tmp_path):
    old = FIXTURES / platform.machine()
    done = tvmops.export(affine(), tmp_path / "libaffine.so", weights="file")
    for name in ("affine.h", "libaffine.weights"):
        (tmp_path / name).write_bytes((old / name).read_bytes())
    assert run_c("affine", tmp_path, done).endswith("2 5 8 11")


@pytest.mark.full
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_runtime_is_clean_under_sanitizers(sanitizer, tmp_path, monkeypatch):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g"]
    for module in ("tvmops.deploy.exporting", "exported"):
        monkeypatch.setattr(f"{module}.compiler_for", lambda _: [*c_compiler(), *flags])
    graphs, options = {"run": dense(64), "pick": pick()}, {"weights": "file", "check": False}
    done = tvmops.export(graphs, tmp_path / "libmodel.a", threads=4, **options)
    symbols = output_of("nm", done.library)
    assert f"__{sanitizer[0]}san_" in symbols
    assert run_c("stress", tmp_path, done) == ""


def built_example(name, folder, *settings):
    need("cmake", "make", "g++")
    command = f"-DTVMOPS={sys.executable};-m;tvmops"
    output_of("cmake", "-S", ROOT / "examples" / name, "-B", folder, command, *settings)
    return output_of("cmake", "--build", folder)


@pytest.mark.full
def test_the_cxx_example_trains_a_custom_operator(tmp_path):
    built_example("operator_cpp", tmp_path)
    losses = [float(line.split()[-1]) for line in output_of(tmp_path / "fit", env={}).splitlines()]
    assert losses[-1] < losses[0] / 50


@pytest.mark.full
def test_the_c_example_runs_resnet18_with_the_bits_of_python(tmp_path, rng):
    model = model_file("resnet18")
    assert "agrees with float64" in built_example("resnet18_c", tmp_path, f"-DMODEL={model}")
    image = rng.standard_normal((1, 3, 224, 224), "float32")
    image.tofile(tmp_path / "image")
    printed = output_of(tmp_path / "classify", tmp_path / "image", env={}).split()
    (logits,) = tvmops.compile(tvmops.from_onnx(model))(image)
    assert list(map(int, printed[1::4])) == np.argsort(-logits)[:5].tolist()
    assert np.array_equal(np.array(printed[3::4], "float32"), np.sort(logits)[:-6:-1])
    weights = tvmops.read_manifest(tmp_path / "libresnet18.a")["weights"]["bytes"]
    assert (tmp_path / "classify").stat().st_size - weights < 1e6


@pytest.mark.full
def test_minilm_runs_from_c_with_the_bits_of_python(tmp_path):
    import startup

    graph = tvmops.from_onnx(model_file("minilm"), shapes=startup.SHAPES["minilm"])
    feed = random_inputs(graph.inputs, 0)
    from_c = startup.FromC(graph, feed, tmp_path, 2, weights="file", check=False)
    from_c.seconds(0)
    result = tvmops.compile(graph, threads=2)(**feed)
    expected = result if isinstance(result, tuple) else (result,)
    assert [a.tobytes() for a in from_c.outputs()] == [a.tobytes() for a in expected]


@pytest.mark.full
def test_the_c_example_embeds_any_length_with_one_copy_of_the_weights(tmp_path, rng):
    model = model_file("minilm")
    built_example("minilm_c", tmp_path, f"-DMODEL={model}")
    sentences = [rng.integers(1000, 30000, (1, n)) for n in (9, 1, 512, 513, 70)]
    text = "".join(" ".join(map(str, ids[0])) + "\n" for ids in sentences)
    answers = output_of(tmp_path / "embed", input=text, env={}).splitlines()
    assert (answers.pop(3), sentences.pop(3).size) == ("", 513)
    session = onnxruntime.InferenceSession(model)
    for ids, answer in zip(sentences, answers, strict=True):
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        total = session.run(None, feed)[0][0].sum(0)
        np.testing.assert_allclose(np.array(answer.split(), "f"), total / norm(total), atol=1e-5)
    assert (tmp_path / "embed").stat().st_size < 1.03 * model.stat().st_size


@pytest.mark.release
def test_the_c_example_speaks_as_onnx_runtime_does(tmp_path):
    model = model_file("piper")
    built_example("piper_c", tmp_path, f"-DMODEL={model}", "-DSCALES=0,2,0")
    session = onnxruntime.InferenceSession(model)
    for ids in ([1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2], [1, 0, 14, 0, 2]):
        spoken = subprocess.check_output([tmp_path / "speak", *map(str, ids)], env={})
        feed = {"input": [ids], "input_lengths": [len(ids)], "scales": [0.0, 2.0, 0.0]}
        expected = session.run(None, feed)[0].ravel()
        np.testing.assert_allclose(np.frombuffer(spoken, "float32"), expected, atol=1e-3)
