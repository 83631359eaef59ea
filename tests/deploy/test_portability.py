"""Exports on other machines than the one that made them: old glibcs, and any x86-64."""

import functools
import platform
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from exported import WEIGHTS, affine, assert_dense, dense, model_file, need, output_of, run_c
from numpy.linalg import norm
from packaging.utils import parse_wheel_filename

import tvmops
from tvmops import Spec, ops
from tvmops.core.toolchain import compiler_for
from tvmops.deploy import checking

ROOT, HERE = Path(__file__).parents[2], platform.machine()
LEVELS = ["llvm:x86-64-v4", "llvm:x86-64-v3", "llvm:x86-64-v2", "llvm:x86-64"]
CPUS = {"x86_64": "llvm:x86-64", "aarch64": "llvm:neoverse-n1"}


@pytest.fixture(scope="module")
def sysroot(tmp_path_factory):
    """Gives the root of a system with that glibc, from conda-forge."""
    need("micromamba")

    @functools.cache
    def fetch(release, architecture=HERE):
        folder = tmp_path_factory.mktemp("glibc") / "prefix"
        package = f"sysroot_linux-{architecture.removeprefix('x86_')}={release}"
        options = "--quiet", "--yes", "--channel", "conda-forge"
        output_of("micromamba", "create", *options, "--prefix", folder, package)
        return next(folder.glob("*/sysroot"))

    return fetch


def built_on(root, program, *sources, architecture=HERE):
    """The command that runs the program on that system's loader and libraries alone."""
    libraries = [root / "usr/lib64", root / "lib64"]
    # The loader of 2.17, run as a command, leaves `stdin` null in a position-independent program.
    flags = ["-no-pie", f"--sysroot={root}", f"-I{root}/usr/include", f"-I{program.parent}"]
    flags += [f"{flag}{each}" for each in libraries for flag in ("-B", "-Wl,-rpath-link,")]
    output_of(*compiler_for(architecture), *flags, *sources, "-o", program)
    loader = [next(root.glob("lib64/ld-linux-*")), "--inhibit-cache"]
    command = [*loader, "--library-path", f"{root}/lib64:{program.parent}", program]
    return command if architecture == HERE else [f"qemu-{architecture}", *command]


@pytest.mark.full
def test_minilm_runs_on_old_glibcs_from_one_portable_library(sysroot, tmp_path, rng):
    model, dims = model_file("minilm"), {"batch_size": 1}
    dims["sequence_length"] = tvmops.Dim("sequence_length", min=1, max=512)
    graph, target = tvmops.from_onnx(model, dims=dims), "portable" if HERE == "x86_64" else "llvm"
    done = tvmops.export(graph, tmp_path / "libminilm.so", target, wheel=True, check=False)
    assert done.library.stat().st_size < 1.02 * model.stat().st_size
    (wheel,) = tmp_path.glob("*.whl")
    shown = " ".join(output_of(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert f'platform tag: "manylinux_2_17_{HERE}"' in shown and "manylinux_2_17" in wheel.name

    ids = rng.integers(1000, 30000, (1, 70))
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    total = onnxruntime.InferenceSession(model).run(None, feed)[0][0].sum(0)
    for release in ("2.17", "2.28"):
        source = ROOT / "examples/minilm_c/embed.c"
        command = built_on(sysroot(release), tmp_path / "embed", source, done.library, "-lm")
        answer = output_of(*command, input=" ".join(map(str, ids[0])), env={})
        np.testing.assert_allclose(np.array(answer.split(), "f"), total / norm(total), atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("architecture", CPUS)
def test_a_program_without_threads_opens_a_library_on_glibc_2_17(
    sysroot, tmp_path, rng, architecture
):
    """It has neither libpthread nor libm loaded, and every symbol is bound at once."""
    need(*[f"qemu-{architecture}", f"{architecture}-linux-gnu-gcc"] * (architecture != HERE))
    graph = tvmops.trace(lambda x: ops.sin(ops.power(x @ WEIGHTS, x[:, :80])), Spec((64, 96)))
    path, options = tmp_path / "libm1.so", {"weights": "file", "threads": 2, "check": False}
    tvmops.export(graph, path, CPUS[architecture], **options)
    root, x = sysroot("2.17", architecture), np.zeros((64, 96), "float32")
    x[:, 0] = 1 + rng.random(64)
    x.tofile(tmp_path / "x"), np.zeros((64, 80), "float32").tofile(tmp_path / "y")
    probe = built_on(root, tmp_path / "probe", checking._PROBE, "-ldl", architecture=architecture)
    output_of(*probe, path, "m1", CPUS[architecture], 0, "", tmp_path / "x", tmp_path / "y")
    with np.errstate(invalid="ignore"):
        expected = np.sin((x.astype("float64") @ WEIGHTS) ** x[:, :80])
    np.testing.assert_allclose(np.fromfile(tmp_path / "y", "f").reshape(64, 80), expected, 0, 1e-5)


@pytest.mark.full
def test_the_newest_headers_give_libraries_for_glibc_2_17(sysroot, tmp_path, monkeypatch):
    new, program = sysroot("2.39"), ROOT / "tests/deploy/programs/affine.c"
    with monkeypatch.context() as patch:
        patch.setenv("CC", f"cc --sysroot={new} -I{new}/usr/include -D_FORTIFY_SOURCE=2")
        done = [
            tvmops.export(affine(), tmp_path / f"libaffine.{k}", check=False) for k in ("a", "so")
        ]
    for each in done:
        links = each.library, "-lm", "-pthread", "-ldl"
        command = built_on(sysroot("2.17"), tmp_path / "affine", program, *links)
        assert each.manifest["glibc"] == "2.17" and output_of(*command).endswith(" 2 5 8 11")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_old_versions_of_libm_keep_the_special_values(tmp_path, dtype):
    values = np.array([0, -0.0, 1, -1, -2.5, 3, -3, 1e30, -1e30, np.inf, -np.inf, np.nan], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    names = "power", "fmod", "hypot", "arctan2"
    graph = tvmops.trace(lambda x, y: [getattr(ops, name)(x, y) for name in names], x, y)
    done = tvmops.export(graph, tmp_path / "libspecial.so", CPUS[HERE], check=False)
    assert done.manifest["glibc"] == "2.17"
    with np.errstate(all="ignore"):
        for name, result in zip(names, tvmops.load(done)(x, y)):
            np.testing.assert_allclose(result, getattr(np, name)(x, y), rtol=1e-6, err_msg=name)


def test_a_higher_floor_is_stated_and_not_hidden(tmp_path, monkeypatch):
    (source := tmp_path / "more.h").write_text(
        "int getentropy(void *, unsigned long);\n"
        "__attribute__((used)) static int (*const needed)(void *, unsigned long) = getentropy;\n"
    )
    monkeypatch.setenv("CC", f"cc -include {source}")
    with pytest.warns(UserWarning, match="needs glibc 2.25"):
        done = tvmops.export(affine(), tmp_path / "libaffine.so", wheel=True, check=False)
    assert tvmops.read_manifest(done)["glibc"] == "2.25"
    assert (tmp_path / f"affine-1.0-py3-none-manylinux_2_25_{HERE}.whl") in done.files


def test_a_library_that_needs_more_than_glibc_is_not_manylinux(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -fsanitize=undefined")
    done = tvmops.export(affine(), tmp_path / "libaffine.so", wheel=True, check=False)
    assert any("ubsan" in name for name in done.manifest["needs"])
    assert tmp_path / f"affine-1.0-py3-none-linux_{HERE}.whl" in done.files


@pytest.mark.parametrize(("given", "normal"), [("2.1.0", "2.1.0"), (" V3.0-RC1\n", "3.0rc1")])
def test_the_wheel_has_the_user_s_version(tmp_path, given, normal):
    done = tvmops.export(affine(), tmp_path / "libMy_Model.so", wheel=True, version=given)
    (wheel,) = tmp_path.glob("*.whl")
    name, version, _, tags = parse_wheel_filename(wheel.name)
    assert (name, str(version), done.manifest["glibc"]) == ("my-model", normal, "2.17")
    assert {tag.platform for tag in tags} == {f"manylinux_2_17_{HERE}", f"manylinux2014_{HERE}"}
    output_of(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, wheel)
    script = "import My_Model as m, importlib.metadata as i\n"
    script += "print(m.__version__, i.version('my_model'))"
    assert output_of(sys.executable, "-c", script, cwd=tmp_path).split() == [normal] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": "1.0"}, "--wheel"),
        ({"wheel": True, "version": 1.10}, "must be text"),
        ({"wheel": True, "version": "1.0\nName: other"}, "no version"),
        ({"target": ["portable", "aarch64"]}, "export one for each"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, message):
    with pytest.raises(tvmops.Error, match=message):
        tvmops.export(affine(), tmp_path / "libaffine.so", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:entry .* was not checked")
def test_a_portable_library_holds_each_weight_once(tmp_path, rng):
    filters, x = rng.standard_normal((32, 32, 3, 3), "float32"), rng.random((24, 96), "float32")
    image = Spec((1, 32, 16, 16))
    graphs = {"run": dense(), "one": dense(1)}
    graphs["filter"] = tvmops.trace(lambda x: ops.conv2d(x, filters, padding=1), image)
    done = tvmops.export(graphs, tmp_path / "libmodel.so", " Portable")
    assert [target["name"] for target in done.manifest["targets"]] == LEVELS
    assert done.manifest["weights"]["bytes"] == WEIGHTS.nbytes + filters.nbytes
    runnable = {check.target for check in done.checks if check.checked}
    assert set(LEVELS[2:]) <= runnable
    for level in runnable if HERE == "x86_64" else ():
        assert_dense(tvmops.load(done, entry="run", target=level)(x), x)
    with pytest.raises(tvmops.Error, match="is for exports"):
        tvmops.compile(dense(), "portable")


@pytest.mark.full
@pytest.mark.parametrize(
    ("cpu", "level"), [("qemu64", LEVELS[3]), ("Nehalem", LEVELS[2]), ("Haswell", LEVELS[1])]
)
def test_each_cpu_takes_its_own_level(tmp_path, cpu, level):
    done = tvmops.export(affine(), tmp_path / "libaffine.so", "portable", check=False)
    assert run_c("affine", tmp_path, done, architecture="x86_64", cpu=cpu) == f"{level} 2 5 8 11"
