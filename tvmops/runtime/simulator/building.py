"""Builds the simulator's driver, and the images that it loads."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tvmops.core.cache import cached, digest, source_digest
from tvmops.core.cuda_architectures import USUAL_ARCH, limits_of
from tvmops.core.errors import BadValue, Unavailable

_HERE = Path(__file__).parent
_REMEDY = "cuda-sim needs g++ 12 or later; install it (on Debian: apt-get install g++) or set CXX"
_COMMON = "-std=c++17 -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -ffp-contract=off"
_KERNEL_FLAGS = (
    "-O1 -pipe -nostdinc -fmax-errors=5 -fno-gnu-unique -fno-asynchronous-unwind-tables "
    "-fno-unwind-tables -fno-stack-protector -fno-math-errno -fno-strict-aliasing -fwrapv "
    # A variable that was never set holds a huge value. CUDA gives a thread 512 KB for them all.
    "-ftrivial-auto-var-init=pattern -Werror=stack-usage=524288 "
    # A barrier is known by its address, so no pass may copy a call or merge two.
    "-fno-thread-jumps -fno-tree-ch -fno-shrink-wrap -fno-tree-tail-merge -fno-crossjumping "
    # The sanitizers only place calls. `image.cc` answers them, and their libraries are not linked.
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero -fno-sanitize-recover=all "
    "--param=tsan-instrument-func-entry-exit=0"
)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(
    r"__global__\s+void\s+(?:__cluster_dims__\((\d+), 1, 1\)\s+)?"
    r"__launch_bounds__\s*\(([^{};]*?)\)\s*(\w+)\s*\("
)


def driver_path(arch: str = USUAL_ARCH) -> Path:
    """A library that stands in for libcuda. Load it by this path, with `RTLD_LOCAL`."""
    # Fibers change stacks, which a shadow stack would not follow.
    flags = "-O2 -shared -s -pthread -fcf-protection=none -ldl"
    limits = f"-DCAPABILITY={arch.removeprefix('sm_')} -DMAX_SHARED={limits_of(arch).shared_bytes}u"
    return _built("driver.cc", ".so", f"{flags} {limits}")


def compile_kernels(source: str, include: Path) -> bytes:
    """The image of CUDA source, for the stand-in's `cuModuleLoadData`.

    `include` holds the headers that the source names. Those with PTX are not read.
    """
    found = _KERNEL.findall(_COMMENT.sub(" ", source))
    kernels = {name: f"{cluster or 1}, {bounds}" for cluster, bounds, name in found}
    if not kernels:
        raise BadValue(
            "the CUDA source has no kernel; declare each as "
            'extern "C" __global__ void __launch_bounds__(T, B) name(Arguments a)'
        )
    entries = [f"TVMOPS_SIM_KERNEL({name}, {bounds})\n" for name, bounds in kernels.items()]
    hooks = _built("image.cc", ".o", "-O2 -c -fno-stack-protector")
    with tempfile.TemporaryDirectory(prefix="tvmops-sim-") as folder:
        text, code, image = (Path(folder, name) for name in ("kernels.cc", "kernels.o", "image"))
        text.write_text("\n".join([source, *entries]), encoding="utf-8")
        headers: list[str | Path] = ["-include", _HERE / "prelude.h", "-I", _HERE, "-I", include]
        _compile(*_KERNEL_FLAGS.split(), *headers, "-c", text, "-o", code)
        _compile("-shared", "-nostdlib", "-s", code, hooks, "-lm", "-lgcc", "-o", image)
        return image.read_bytes()


def _built(source: str, suffix: str, flags: str) -> Path:
    key = digest(source, flags, source_digest("runtime/simulator"), _compiler(), os.uname().machine)
    return cached(
        f"simulator/{key}{suffix}",
        lambda output: _compile(_HERE / source, *flags.split(), "-o", output),
    )


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if not shutil.which(command[0]):
        raise Unavailable(f"the C++ compiler {command[0]!r} was not found. {_REMEDY}")
    return command


def _compile(*arguments: str | Path) -> None:
    command = [*_compiler(), *_COMMON.split(), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        report = done.stderr.strip()[:4000]
        remedy = f"\n{_REMEDY}" if re.search("unrecognized|unknown argument", report) else ""
        raise Unavailable(f"the C++ compiler {command[0]!r} failed for cuda-sim: {report}{remedy}")
