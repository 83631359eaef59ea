"""Programs for a GPU, as far as the simulator and a machine without a driver can show them."""

import shutil
import subprocess

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops
from tvmops.core import cuda_toolchain, targets
from tvmops.core.cuda_driver import Driver
from tvmops.core.errors import Unavailable
from tvmops.core.targets import resolve_target
from tvmops.runtime.native import SOURCES
from tvmops.tune import tune


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(targets, "gpu_driver", lambda number=0: Driver("libcuda-absent.so"))


@pytest.mark.parametrize(
    "given",
    ["cuda:sm_80", " CUDA:SM_80 ", "cuda:80", "cuda:8.0", {"kind": "cuda", "arch": "sm_80"}],
)
def test_an_architecture_is_named_as_people_write_it(given):
    assert resolve_target(given).name == "cuda:sm_80"


@pytest.mark.parametrize(
    ("given", "message"), [("cuda:sm_75", "sm_80 and later"), ("cuda:hopper", "as in 'cuda:sm_90'")]
)
def test_other_architectures_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        resolve_target(given)


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_without_a_driver_compiling_works_and_running_says_why_not(
    compiler, no_driver, monkeypatch, tmp_path
):
    monkeypatch.setenv("TVMOPS_CACHE", str(tmp_path))
    if compiler == "nvcc":
        monkeypatch.setattr(cuda_toolchain, "_nvrtc", lambda: None)
    try:
        program = tvmops.compile(tvmops.trace(ops.exp, Spec((5,))), "cuda")
    except Unavailable as error:
        pytest.skip(str(error))
    (image,) = tmp_path.glob("*/images/*")
    assert program.target == "cuda:sm_90" and image.read_bytes().startswith(b"\x7fELF")
    with pytest.raises(tvmops.Error, match="no CUDA driver"):
        program(np.ones(5, "float32"))


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_toolchain, "_nvrtc", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tvmops.Error, match=r"pip install 'tvmops\[cuda\]'"):
        tvmops.compile(tvmops.trace(ops.cos, Spec((1234,))), "cuda:sm_89")


def test_weights_requests_and_overlap_behave_as_on_a_cpu(rng):
    weights, x = rng.standard_normal((2, 9, 9), "float32")
    program = tvmops.compile(tvmops.trace(lambda x: x @ ops.exp(weights), x), "cuda-sim")
    expected = x.astype("float64") @ np.exp(weights.astype("float64"))
    np.testing.assert_allclose(program(x.T.copy().T), expected, atol=1e-5)
    np.testing.assert_allclose(program(x, out=np.ones_like(x), req="add"), expected + 1, atol=1e-5)
    np.testing.assert_allclose(program(x, out=x), expected, atol=1e-5)


def test_an_index_out_of_range_is_reported_and_the_program_stays_usable():
    table = np.arange(12, dtype="float32").reshape(4, 3)
    program = tvmops.compile(tvmops.trace(ops.embedding, Spec((2,), "int64"), table), "cuda-sim")
    with pytest.raises(IndexError, match="index 4 is out of range"):
        program(np.array([1, 4]), table)
    assert np.array_equal(program(np.array([3, 0]), table), table[[3, 0]])


def test_the_simulator_is_never_timed(command):
    with pytest.raises(ValueError, match="never timed"):
        tune(tvmops.trace(ops.exp, Spec((5,))), target="cuda-sim", trials=1)
    status, _, stderr = command("bench exp --shape 5 --target cuda-sim")
    assert status == 2 and "never timed" in stderr


def test_tuning_without_a_driver_says_so(no_driver, command):
    status, _, stderr = command("tune exp --shape 5 --target cuda")
    assert status == 2 and "no CUDA driver" in stderr


def test_the_hosts_declarations_agree_with_cuda_h(tmp_path):
    """The simulator cannot tell, as it was written to the same ones."""
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    fields = {"function": "func", "grid": "gridDimX", "block": "blockDimX", "extra": "extra"}
    fields |= {"shared_bytes": "sharedMemBytes", "parameters": "kernelParams"}
    facts = [
        *(
            f"offsetof(tvmops_launch_shape, {own}) == offsetof(CUDA_KERNEL_NODE_PARAMS_v1, {name})"
            for own, name in fields.items()
        ),
        "sizeof(tvmops_launch_shape) == sizeof(CUDA_KERNEL_NODE_PARAMS_v1)",
        "sizeof(tvmops_tensor_map) == sizeof(CUtensorMap)",
        "_Alignof(tvmops_tensor_map) >= _Alignof(CUtensorMap)",
        "CU_TENSOR_MAP_DATA_TYPE_UINT16 == 1 && CU_TENSOR_MAP_DATA_TYPE_UINT32 == 2",
        "CU_TENSOR_MAP_SWIZZLE_128B == 3 && CU_TENSOR_MAP_L2_PROMOTION_L2_128B == 2",
        "(int)TVMOPS_CUDA_NOT_CAPTURABLE == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT == 16",
        "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN == 97",
    ]
    lines = [
        "#include <cuda.h>",
        '#include "driver.h"',
        *(f'_Static_assert({f}, "");' for f in facts),
    ]
    (tmp_path / "facts.c").write_text("\n".join(lines))
    subprocess.run(["nvcc", "-c", f"-I{SOURCES / 'cuda'}", "facts.c"], cwd=tmp_path, check=True)
