"""The templates for GPUs: run on the simulator, and compiled by nvcc for a real one."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from levels import FULL, for_release
from simulated_templates import plant_fault

import tvmops
from tvmops import Spec, ops
from tvmops.bundle.standard import workloads
from tvmops.compiler.build import plan_for
from tvmops.compiler.scheduling import alternatives, default_schedule
from tvmops.core import dtypes
from tvmops.core.cuda_toolchain import OPTIONS, with_nvcc
from tvmops.core.targets import resolve_target
from tvmops.harness.cases import Case, faults_on, rules_for
from tvmops.harness.probes import PROBES, networks, random_case
from tvmops.harness.running.runners import CudaRunner, TargetRunner
from tvmops.schedules.cuda.catalogue import ALTERNATIVES, FOR_HOPPER, TEMPLATES
from tvmops.schedules.cuda.work import SKELETONS, cuda_source
from tvmops.schedules.template import Machine


def defaults(graph, arch="sm_90"):
    """Only "sm_90a" has Hopper's own templates."""
    machine = Machine(resolve_target(f"cuda:{arch}"), 1, untried=arch.endswith("a"))
    return [default_schedule(call.kernel, machine) for call in plan_for(graph, machine).calls]


def test_the_probes_reach_every_template():
    schedules = [schedule for probe in PROBES.values() for schedule in defaults(probe(), "sm_90a")]
    reached = {other.name for each in schedules for other in alternatives(each.template)}
    assert reached > {t.name for t in (*TEMPLATES, *ALTERNATIVES, *FOR_HOPPER)} | {"tvm"}


@pytest.mark.parametrize("name", PROBES)
@pytest.mark.parametrize(
    ("schedule", "seed"),
    [
        ("sampled", 0),
        pytest.param("default", 0, marks=pytest.mark.full),
        *(pytest.param("sampled", seed, marks=pytest.mark.release) for seed in (1, 2)),
    ],
)
def test_any_knobs_give_the_float64_result(name, schedule, seed):
    graph = PROBES[name]()
    assert not faults_on(CudaRunner("cuda-sim", schedule, seed=seed), graph, [random_case(graph)])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.full] * ("backward" in n)) for n in networks()]
)
def test_small_networks_agree_with_the_cpu(name):
    graph = networks()[name]()
    case = random_case(graph)
    for runner in (CudaRunner("cuda-sim"), TargetRunner("llvm")):
        assert not faults_on(runner, graph, [case])


@settings(max_examples=8)
@given(
    st.tuples(*[st.sampled_from([4, 7, 8, 24, 33, 64, 72, 130])] * 3),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from(["float32", "float16", "bfloat16"]),
    st.integers(0, 1000),
)
def test_products_of_small_integers_are_exact_in_any_orientation(sizes, turned, dtype, seed):
    (m, n, k), rng = sizes, np.random.default_rng(seed)
    a, b = rng.integers(-1, 2, (m, k)), rng.integers(-1, 2, (k, n))
    stored = [(x.T if turn else x).astype(dtypes.NUMPY[dtype]) for x, turn in zip((a, b), turned)]
    graph = tvmops.trace(
        lambda a, b: (a.T if turned[0] else a) @ (b.T if turned[1] else b), *stored
    )
    case = Case("small integers", stored, [1.0 * a @ b], rules_for(graph, stored, "equal"))
    assert not faults_on(CudaRunner("cuda-sim", "sampled", seed=seed), graph, [case])


@pytest.mark.parametrize(
    ("probe", "file", "old", "new", "report"),
    [
        ("transposition", "transposition", "  __syncthreads();\n", "", "race"),
        ("product", "product", "await_copies<W::STAGES - 2>();", "", "race|cop"),
        ("elementwise", "elementwise", "if (first >= work.ITEMS) return;", "", "overrun|bounds"),
        (
            "row sum",
            "groups",
            "    __syncthreads();",
            "if (threadIdx.x) __syncthreads();",
            "divergent",
        ),
        ("elementwise", "scalars", "*(Moved *)to =", "*(Moved *)(to + 1) =", "misaligned"),
    ],
)
def test_a_fault_planted_in_a_skeleton_is_reported(
    probe, file, old, new, report, tmp_path, monkeypatch
):
    plant_fault(file, old, new, tmp_path, monkeypatch)
    graph = PROBES[probe]()
    (fault,) = faults_on(CudaRunner("cuda-sim", "default"), graph, [random_case(graph)])
    assert re.search(report, fault)


def compiled_by_nvcc(schedule, arch):
    """Its phases, and the report of ptxas."""
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    phases = schedule.template.phases(schedule.knobs)
    options = [f"-arch={arch}", *OPTIONS, f"-I{SKELETONS}", "-Xptxas", "-v"]
    return phases, with_nvcc(cuda_source(phases), options)[1]


def require_fit(schedule, arch):
    phases, report = compiled_by_nvcc(schedule, arch)
    stack = re.findall(r"(\d+) bytes (?:stack frame|spill)", report)
    assert len(stack) == 3 * len(phases) and set(stack) == {"0"}, (schedule.knobs, report)
    for phase in phases:
        assert phase.threads <= 1024 and 0 < phase.tasks < 2**31
        assert phase.scratch_bytes <= {"sm_80": 163, "sm_90": 227}.get(arch[:5], 99) << 10
    return report


@pytest.mark.full
@pytest.mark.parametrize("name", PROBES)
def test_small_defaults_fit_a_gpu_without_spills(name):
    for schedule in defaults(PROBES[name]()):
        require_fit(schedule, "sm_90")


@pytest.mark.parametrize(
    "arch",
    [
        *(pytest.param(a, marks=FULL) for a in ("sm_90", "sm_90a", "sm_86")),
        *for_release("sm_80", "sm_89", "sm_120"),
    ],
)
def test_large_defaults_fit_a_gpu_without_spills(arch):
    for workload in workloads():
        for schedule in defaults(workload.graph, arch):
            assert "Performance Loss" not in require_fit(schedule, arch)


@pytest.mark.parametrize("arch", ["sm_86", pytest.param("sm_80", marks=pytest.mark.full)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_large_products_fit_older_gpus(arch, dtype):
    square = Spec((4096, 4096), dtype)
    require_fit(*defaults(tvmops.trace(ops.matmul, square, square), arch), arch)


def ptx(function, *specs, arch="sm_90"):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    (schedule,) = defaults(tvmops.trace(function, *specs), arch)
    source = cuda_source(schedule.template.phases(schedule.knobs))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text(source)
        command = ["nvcc", "-ptx", f"-arch={arch}", "-std=c++17", f"-I{SKELETONS}", "k.cu"]
        subprocess.run(command, cwd=folder, check=True)
        return Path(folder, "k.ptx").read_text()


@pytest.mark.parametrize(("dtype", "name"), [("float16", "f16"), ("bfloat16", "bf16")])
def test_half_products_use_matrix_instructions_with_float32_totals(dtype, name):
    square = Spec((512, 512), dtype)
    code = ptx(lambda a, b: a.T @ b, square, square)
    assert f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32" in code
    assert "cp.async.cg" in code
    code = ptx(lambda a, b: a.T @ b, *[Spec((4096, 4096), dtype)] * 2, arch="sm_90a")
    assert f"wgmma.mma_async.sync.aligned.m64n256k16.f32.{name}.{name}" in code
    assert "cp.async.bulk.tensor" in code and "cp.async.cg" not in code


def test_the_windows_of_a_half_convolution_are_fetched_sixteen_bytes_at_once():
    image, filters = Spec((8, 32, 15, 15), "float16"), Spec((64, 32, 3, 3), "float16")
    code = ptx(lambda x, w: ops.conv2d(x, w, padding=1), image, filters)
    assert set(re.findall(r"cp\.async\.c[ag]", code)) == {"cp.async.cg"}


def test_float32_products_keep_their_precision():
    code = ptx(lambda a, b: (a @ b) / a, Spec((2048, 2048)), Spec((2048, 2048)))
    assert "fma.rn.f32" in code and "div.rn.f32" in code
    assert "tf32" not in code and ".ftz" not in code


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_elementwise_kernels_move_sixteen_bytes_at_once(dtype):
    accesses = re.findall(r"(?:ld|st)\.global\S*", ptx(ops.add, *[Spec((1 << 20,), dtype)] * 2))
    assert accesses and all(re.search(r"v4\.[fub]32|v2\.[fub]64", each) for each in accesses)


def test_indices_past_two_billion_take_64_bits():
    assert "setp.gt.s64" in ptx(ops.negative, Spec((3 << 31 | 1,), "int8")).replace(".u64", ".s64")
