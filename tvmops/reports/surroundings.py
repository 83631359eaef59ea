"""Looks at what tvmops stands on: the machine, its tools, and Python's packages.

Whatever may be missing is imported where it is needed, so that its absence is a finding.
"""

import ctypes
import functools
import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import tvmops
from tvmops.core import cuda_toolchain, toolchain
from tvmops.core.cuda_driver import gpu_driver
from tvmops.core.errors import Unavailable
from tvmops.core.sizes import format_size
from tvmops.harness.running.isolation import in_child
from tvmops.reports.findings import Finding, probed

_TOOL_SECONDS = 20
_OPTIONAL = {
    "onnxruntime": "--vs onnxruntime",
    "threadpoolctl": "--vs numpy",
    "torch": "to_torch",
    "distributed": "tune --scheduler",
    "pytest": "the pytest plugin",
}


def machine() -> Iterator[Finding]:
    system = f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}"
    if platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64"):
        yield Finding("system", "ok", system)
    else:
        yield Finding("system", "broken", system, "use Linux on x86-64 or aarch64")
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    yield Finding("CPU", "ok", model[1] if model else platform.machine())
    from tvmops.core.limits import usable_cores, usable_memory

    yield Finding("cores", "ok", f"{usable_cores()} usable, of {os.cpu_count()} logical")
    yield Finding("memory", "ok", format_size(usable_memory()))


def tools() -> Iterator[Finding]:
    install = "on Debian: apt-get install"
    other, debian = ("x86_64", "amd64") if platform.machine() == "aarch64" else ("aarch64", "arm64")
    cross = f"gcc-{other.replace('_', '-')}-linux-gnu libc6-dev-{debian}-cross"
    yield probed("C compiler", _c_compiler, f"{install} gcc libc6-dev; or set CC", "broken")
    yield probed(
        "C++ compiler",
        lambda: _version(shlex.split(os.environ.get("CXX", "")) or ["g++"]),
        f"for cuda-sim, {install} g++ (12 or later); or set CXX",
    )
    for name, command, remedy in (
        ("cross compiler", [f"{other}-linux-gnu-gcc"], f"for {other} code, {install} {cross}"),
        ("qemu", [f"qemu-{other}"], f"to check {other} code, {install} qemu-user"),
    ):
        yield probed(name, functools.partial(_version, command), remedy)
    yield probed("Graphviz", lambda: _version(["dot"], "-V"), f"for Graph.draw, {install} graphviz")


def cuda() -> Iterator[Finding]:
    # In children, as a broken driver can crash, and a process that has used one cannot fork.
    remedy = "to run on a GPU, install NVIDIA's driver; the target cuda-sim needs none"
    yield probed("driver", lambda: in_child(_driver), remedy)
    remedy = "to compile for a GPU without nvcc: pip install 'tvmops[cuda]'"
    yield probed("NVRTC", lambda: in_child(_nvrtc), remedy)
    remedy = "needed only without NVRTC: put the CUDA toolkit's bin folder on the PATH"
    yield probed("nvcc", lambda: _version(["nvcc"]), remedy)


def packages() -> Iterator[Finding]:
    yield Finding("tvmops", "ok", f"{tvmops.__version__}, in {Path(tvmops.__file__).parent}")
    yield Finding("Python", "ok", platform.python_version())
    from packaging.requirements import Requirement

    for needed in map(Requirement, importlib.metadata.requires("tvmops") or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            found, wanted = _installed(needed.name), str(needed.specifier)
            if found and needed.specifier.contains(found, prereleases=True):
                yield Finding(needed.name, "ok", found + ", as pinned" * wanted.startswith("=="))
            else:
                detail = f"{found or 'not installed'}, but tvmops needs {needed.name}{wanted}"
                yield Finding(needed.name, "broken", detail, f"pip install '{needed.name}{wanted}'")


def optional_packages() -> Iterator[Finding]:
    for name, use in _OPTIONAL.items():
        if found := _installed(name):
            yield Finding(name, "ok", found)
        else:
            yield Finding(name, "unavailable", "not installed", f"for {use}: pip install {name}")


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _version(command: Sequence[str], flag: str = "--version") -> str:
    if not (path := shutil.which(command[0])):
        raise Unavailable(f"{command[0]} was not found")
    done = subprocess.run(
        [*command, flag],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TOOL_SECONDS,
    )
    printed = done.stdout + done.stderr
    if done.returncode:
        raise Unavailable(f"{path} {flag} ended with status {done.returncode}. {printed}")
    line = re.search(r".*\d\.\d.*", printed)
    return f"{path}: {line[0].strip()}" if line else path


def _c_compiler() -> str:
    """One that answers may still lack the C library's headers, or a linker."""
    version = _version(toolchain.c_compiler())
    with tempfile.TemporaryDirectory() as folder:
        toolchain.link_library(Path(folder, "probe.so"), [Path(__file__).with_name("probe.c")])
    return version


def _driver() -> str:
    driver, version = gpu_driver(), ctypes.c_int()
    driver.call("cuDriverGetVersion", ctypes.byref(version))
    return (
        f"CUDA {version.value // 1000}.{version.value % 1000 // 10}, {driver.name}, {driver.arch}"
    )


def _nvrtc() -> str:
    if (version := cuda_toolchain.nvrtc_version()) is None:
        raise Unavailable("not installed")
    return version
