"""Exports, as Python writes and loads them."""

import concurrent.futures
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from exported import WEIGHTS, affine, assert_dense, dense, need, output_of, pick
from tvm import te

import tvmops
from tvmops import Spec, ops
from tvmops.compiler import scheduling
from tvmops.compiler.linking.loading import HostLoader
from tvmops.core import dtypes
from tvmops.deploy import checking, variants
from tvmops.harness.running.isolation import Fault, in_child
from tvmops.runtime.cuda.function import on_device
from tvmops.runtime.simulator import driver_path
from tvmops.schedules.cpu.generated import Generated

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    graphs = {"run": dense(), "twin": dense(), "pick": pick()}
    path = tmp_path_factory.mktemp("export") / "libmodel.so"
    return tvmops.export(graphs, path, threads=2, weights="file", wheel=True)


@pytest.fixture
def x(rng):
    return rng.standard_normal((24, 96), "float32")


def test_it_gives_the_bits_of_the_compiled_program_on_any_number_of_threads(model, x):
    expected = tvmops.compile(dense(), threads=2)(x)
    assert_dense(expected, x)
    for threads in (1, 2, 5):
        program = tvmops.load(model, entry="run", threads=threads)
        assert isinstance(program, tvmops.Program)
        assert program(x).tobytes() == expected.tobytes()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert {y.tobytes() for y in pool.map(program, [x] * 200)} == {expected.tobytes()}
    askew = np.zeros(x.nbytes + 1, "uint8")[1:].view("float32").reshape(x.shape)
    askew[...] = x
    for other in (askew, np.asfortranarray(x)):
        assert program(x=other).tobytes() == expected.tobytes()


def test_the_manifest_describes_entries_that_share_their_weights(model):
    manifest = tvmops.read_manifest(model.library)
    assert manifest == model.manifest
    assert [entry["symbol"] for entry in manifest["entries"]] == [
        "model_run", "model_twin", "model_pick",
    ]  # fmt: skip
    (argument,) = manifest["entries"][0]["inputs"]
    assert (argument["shape"], argument["dtype"]) == ([24, 96], "float32")
    assert [kernel["tuned"] for kernel in manifest["targets"][0]["kernels"]["run"]] == [False]
    assert manifest["weights"]["bytes"] < 3 * WEIGHTS.nbytes
    assert all(check.checked for check in model.checks)


def test_an_index_out_of_range_is_an_error_and_the_program_goes_on(model):
    program = tvmops.load(model)["pick"]
    with pytest.raises(IndexError, match="96") as caught:
        program(np.array([96]))
    assert isinstance(caught.value, tvmops.Error)
    assert np.array_equal(program(np.array([7])), WEIGHTS[7:8])


def test_loading_and_the_wheel_need_no_tvm(model, x, tmp_path):
    (wheel,) = (file for file in model.files if file.suffix == ".whl")
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index"
    output_of(*pip, "--target", tmp_path, wheel)
    np.save(tmp_path / "x.npy", x)
    script = f"""
import sys
sys.modules.update(tvm=None, tvm_ffi=None)
import numpy as np, model
x = np.load("x.npy")
np.save("y.npy", model.run(x))
assert "tvmops" not in sys.modules
import tvmops
assert np.array_equal(tvmops.load({str(model.library)!r})["twin"](x), model.twin(x=x))
"""
    output_of(sys.executable, "-c", script, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert_dense(np.load(tmp_path / "y.npy"), x)


def test_tvm_ffi_calls_the_entries(model, x):
    import tvm_ffi

    module, y = tvm_ffi.load_module(str(model.library)), np.empty((24, 80), "float32")
    module["model_run"](x, y)
    assert_dense(y, x)
    with pytest.raises(ValueError, match=r"float32\[24x96\]"):
        module["model_run"](x[:3], y)
    with pytest.raises(IndexError, match="500"):
        module["model_pick"](np.array([500]), y[:1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "cannot open"),
        (lambda data: b"", "not a file of weights"),
        (lambda data: data[:-64], "truncated"),
        (lambda data: data[:8] + b"\2" + data[9:], "newer"),
        (lambda data: data[:32] + bytes(32) + data[64:], "another export"),
        (lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "damaged"),
    ],
)
def test_wrong_weights_are_refused(model, tmp_path, change, message):
    library, own = shutil.copy(model, tmp_path), model.library.with_suffix(".weights")
    if change:
        (tmp_path / own.name).write_bytes(change(own.read_bytes()))
    with pytest.raises(tvmops.Error, match=message):
        tvmops.load(library)
    assert tvmops.load(library, weights=own)["pick"](np.array([0]))[0, 0] == WEIGHTS[0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "not a library that tvmops exported"),
        (lambda data: Path(sys.executable).read_bytes(), "not a library that tvmops exported"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data.replace(b'{"format": 1', b'{"format": 4'), "newer.*upgrade"),
        (lambda data: data.replace(b'"entries"', b'"entrees"'), "damaged"),
    ],
)
def test_a_bad_library_is_refused(model, tmp_path, change, message):
    shutil.copy(model.library.with_suffix(".weights"), tmp_path)
    (tmp_path / "bad.so").write_bytes(change(model.library.read_bytes()))
    with pytest.raises(tvmops.Error, match=message):
        tvmops.load(tmp_path / "bad.so")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.dll", {}, r"\.so or \.a"),
        ("libpthread.so", {}, "taken"),
        ("libm.so", {"weights": "inline"}, "'embedded' or 'file'"),
        ("libm.so", {"target": ["llvm:haswell", "llvm:neoverse-n1"]}, "one for each"),
        ("libm.a", {"wheel": True}, "wheel"),
        ("libm.so", {"inputs": [np.zeros(5, "float32")]}, r"float32\[4\]"),
    ],
)
def test_bad_arguments_are_refused_and_leave_nothing(tmp_path, name, options, message):
    with pytest.raises(tvmops.Error, match=message):
        tvmops.export(affine(), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_missing_cross_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(tvmops.Error, match="apt-get install gcc-aarch64-linux-gnu"):
        tvmops.export(affine(), tmp_path / "libm.so", "llvm:neoverse-n1")


def test_only_a_right_library_replaces_an_earlier_one(tmp_path, monkeypatch, x):
    path = tmp_path / "libmodel.so"
    first = tvmops.load(tvmops.export(dense(), path, threads=2))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with monkeypatch.context() as patch:
        right = HostLoader.fold
        patch.setattr(HostLoader, "fold", lambda *a: [array * 0 for array in right(*a)])
        with pytest.raises(tvmops.Error, match="disagrees with float64"):
            tvmops.export(dense(), path, threads=2)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    second = tvmops.load(tvmops.export(dense(weights=-WEIGHTS), path, threads=2))
    assert_dense(first(x), x)
    assert_dense(second(x), x, -WEIGHTS)


def test_a_killed_export_leaves_the_earlier_library(tmp_path, monkeypatch):
    path = tmp_path / "libmodel.so"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(checking, "obstacle", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(Fault, match="SIGKILL"):
        in_child(lambda: tvmops.export(affine(), path))
    assert path.read_bytes() == b"earlier"


def test_every_dtype_scalars_and_empty_arrays_pass_through(tmp_path):
    arrays = [np.arange(3).astype(dtype) for dtype in dtypes.NUMPY.values()]
    arrays += [np.array(2.5), np.zeros((0, 3), "float32")]
    graph = tvmops.trace(lambda *xs: (*xs, xs[0] * np.ones(3, "float16")), *arrays)
    results = tvmops.load(tvmops.export(graph, tmp_path / "libtypes.so"))(*arrays)
    for result, array in zip(results, [*arrays, arrays[0]], strict=True):
        assert result.dtype == array.dtype and np.array_equal(result, array)


@pytest.mark.full
def test_a_kernel_from_metaschedule_needs_no_tvm_either(tmp_path, monkeypatch, rng):
    def scrambled(x):
        return te.compute(x.shape, lambda i, j: x[i, j * j % 64] * 2 + x[i, j])

    def generated(kernel, machine):
        template = Generated.match(kernel, machine)
        return scheduling.Schedule(template, template.sample(random.Random(1)))

    monkeypatch.setattr(scheduling, "default_schedule", generated)
    x = rng.standard_normal((512, 64), "float32")
    done = tvmops.export(tvmops.trace(tvmops.op(scrambled), x), tmp_path / "libodd.so", threads=2)
    assert " U TVM" not in output_of("nm", "-D", done.library)
    program = tvmops.load(done)
    assert program.kernels[0].template == "metaschedule"
    assert np.array_equal(program(x), x[:, np.arange(64) ** 2 % 64] * 2 + x)


def test_code_that_cannot_run_here_is_reported_and_folds_its_weights_later(
    tmp_path, monkeypatch, x
):
    for module in (variants, checking):
        monkeypatch.setattr(module, "obstacle", lambda target: "no such CPU")
    with pytest.warns(UserWarning, match="not checked.*no such CPU"):
        done = tvmops.export(dense(), tmp_path / "libmodel.so", threads=2)
    assert done.manifest["targets"][0]["folded_at_create_bytes"] >= WEIGHTS.nbytes
    assert_dense(tvmops.load(done)(x), x)


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda-sim", marks=pytest.mark.full)])
def test_loops_and_state_export(tmp_path, rng, target):
    def halvings(x):
        step = lambda v, n: (v / 2, n + 1)  # noqa: E731
        return tvmops.while_loop(lambda v, n: v > 1, step, (x, 0), max_steps=5)[1]

    def normalize(x, mean, variance):
        return ops.batch_norm(x, mean, variance, training=True, momentum=0.5)

    graphs = {
        "count": tvmops.trace(halvings, Spec(())),
        "normalize": tvmops.trace(normalize, Spec((6, 3)), Spec((3,)), Spec((3,))),
    }
    programs = tvmops.load(tvmops.export(graphs, tmp_path / "libscopes.so", target))
    assert programs["count"](9.0) == 4
    with pytest.raises(RuntimeError, match="max_steps=5"):
        programs["count"](1000.0)
    x, mean = rng.standard_normal((6, 3), "float32"), np.ones(3, "float32")
    programs["normalize"](x, mean, np.ones(3, "float32"))
    np.testing.assert_allclose(mean, (1 + x.mean(0)) / 2, atol=1e-6)


def test_a_cuda_export_agrees_in_the_simulator_wherever_it_is_moved(tmp_path, x):
    done = tvmops.export({"run": dense(), "pick": pick()}, tmp_path / "a" / "libm.so", "cuda-sim")
    assert [check.detail for check in done.checks] == ["agrees with float64 in the simulator"] * 2
    programs = tvmops.load((tmp_path / "a").rename(tmp_path / "b") / "libm.so")
    assert_dense(programs["run"](x), x)
    with pytest.raises(IndexError, match="200"):
        programs["pick"](np.array([200]))

    function = programs["run"]._function.loaded(0)
    askew = on_device(function.driver, np.concatenate([x[0, :1], x.ravel()]))
    y = np.empty((24, 80), "float32")
    out = on_device(function.driver, np.zeros(y.size + 1, "float32"))
    function.queue([askew.address + 4, out.address + 4])
    with function.driver:
        function.driver.download(y.ctypes.data, out.address + 4, y.nbytes)
    assert_dense(y, x)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*not checked")
def test_a_cuda_export_holds_cubins_and_ptx_and_names_the_driver(tmp_path):
    done = tvmops.export(affine(), tmp_path / "libm.so", ["cuda:sm_80", "cuda:sm_90"])
    content = done.library.read_bytes()
    assert content.count(b"\x7fELF") == 3
    assert b".target sm_80" in content and b".target sm_90" in content
    assert "libcuda.so.1" in done.manifest["needs"]
    assert "void *stream);\n#define" in done.header.read_text()
    if not done.checks[0].checked:
        with pytest.raises(tvmops.Error, match="no CUDA driver"):
            tvmops.load(done)


@pytest.mark.full
def test_a_cuda_export_also_loads_on_a_card_with_less_shared_memory(tmp_path, rng):
    arrays = rng.standard_normal((3, 70, 128, 128), "float32")[:, :, :100]
    graph = tvmops.trace(ops.scaled_dot_product_attention, *arrays)
    done = tvmops.export(graph, tmp_path / "libm.so", "cuda-sim")
    assert [(check.target, check.checked) for check in done.checks] == [
        ("cuda-sim", True),
        ("cuda-sim:sm_86", True),
    ]
    expected = tvmops.load(done)(*arrays)
    for arch in ("sm_86", "sm_120", "sm_80"):
        folder = tmp_path / arch
        folder.mkdir()
        shutil.copy(driver_path(arch), folder / "libm.simulator.so")
        if arch == "sm_80":
            with pytest.raises(tvmops.Error, match="the GPU is sm_80; export for it too"):
                tvmops.load(shutil.copy(done, folder))
        else:
            program = tvmops.load(shutil.copy(done, folder))
            assert program.target == "cuda-sim:sm_86"
            np.testing.assert_allclose(program(*arrays), expected, atol=1e-3)


def test_the_commands_export_describe_and_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = command(
        "export tanh --entry small:3 --entry 'large: 2,5' --with-backward --json"
    )
    assert status == 0
    assert [Path(file).name for file in json.loads(out)["files"]] == ["tanh.h", "libtanh.so"]
    entries = json.loads(command("manifest libtanh.so")[1])["entries"]
    assert [e["name"] for e in entries] == ["small", "small_backward", "large", "large_backward"]
    np.save("x.npy", np.arange(3, dtype="float32"))
    assert command("run libtanh.so:small --input x.npy -o y.npy")[0] == 0
    np.testing.assert_allclose(np.load("y.npy"), np.tanh([0, 1, 2]), atol=1e-6)
    assert command("bench libtanh.so:large --rounds 2")[0] == 0
    for line, message in [
        ("run libtanh.so", "libtanh.so:small"),
        ("run libtanh.so:small --shape 4", "fixed"),
        ("export tanh --entry 3", "NAME:SHAPE"),
    ]:
        status, _, error = command(line)
        assert status == 2 and message in error


@pytest.mark.full
def test_exporting_twice_gives_the_same_bytes(tmp_path):
    need("ar")
    script = """
import exported, tvmops
graphs = {"run": exported.dense(), "pick": exported.pick(), "back": tvmops.vjp(exported.dense())}
tvmops.export(graphs, "libmodel.so", wheel=True, weights="file", check=False)
tvmops.export(graphs, "libother.a", check=False)
"""
    contents = []
    for seed in ("1", "2"):
        (folder := tmp_path / seed).mkdir()
        own = {"PYTHONHASHSEED": seed, "TVMOPS_CACHE": str(tmp_path / f"cache{seed}")}
        own["PYTHONPATH"] = f"{ROOT}:{ROOT / 'tests'}"
        output_of(sys.executable, "-c", script, cwd=folder, env=os.environ | own)
        contents.append({file.name: file.read_bytes() for file in folder.iterdir()})
    assert len(contents[0]) == 6 and contents[0] == contents[1]


def test_a_header_that_tvmops_did_not_write_is_kept(tmp_path, monkeypatch):
    (header := tmp_path / "mine.h").write_text("int mine(void);\n")
    monkeypatch.setattr("tvmops.deploy.exporting.build_variant", None)
    with pytest.raises(tvmops.Error, match=r"mine\.h, which tvmops did not write"):
        tvmops.export(affine(), tmp_path / "libmine.so")
    assert list(tmp_path.iterdir()) == [header] and header.read_text() == "int mine(void);\n"


@pytest.mark.parametrize(
    "text", ["", "/* mine: a library exported by tvmops. This header is C99 and C++.\n */\n"]
)
def test_an_empty_header_or_an_earlier_releases_is_replaced(text, tmp_path):
    (tmp_path / "mine.h").write_text(text)
    assert "mine_run" in tvmops.export(affine(), tmp_path / "libmine.so").header.read_text()


def test_a_cpu_without_its_prefix_gets_a_suggestion(tmp_path):
    with pytest.raises(tvmops.Error, match="did you mean 'llvm:x86-64-v3'"):
        tvmops.export(affine(), tmp_path / "libm.so", "x86-64-v3")


def test_the_wheel_lists_its_entries_and_takes_a_target(model, tmp_path):
    (wheel,) = (file for file in model.files if file.suffix == ".whl")
    shutil.unpack_archive(wheel, tmp_path, "zip")
    script = """
import model, pytest
assert {"run", "twin", "pick", "load"} <= set(dir(model))
with pytest.raises(AttributeError, match="no entry 'forward'; its entries are run, twin, pick"):
    model.forward
assert "twin" in model.load(target=model.manifest["targets"][0]["name"])
with pytest.raises(ValueError, match="llvm:nothing"):
    model.load(target="llvm:nothing")
"""
    output_of(sys.executable, "-c", script, cwd=tmp_path)
