"""Compiles CUDA source to a cubin, with NVRTC from the `cuda` extra or else with nvcc."""

import ctypes
import functools
import importlib.metadata
import shutil
import subprocess
import tempfile
from pathlib import Path

from tvmops.core.errors import Unavailable
from tvmops.core.wording import first_errors

OPTIONS = ("-std=c++17", "--fmad=false")


def compile_cubin(
    source: str, include: Path, arch: str, form: str = "cubin", contract: bool = False
) -> bytes:
    """Neither compiler is given a fast-math flag: division, roots and denormals follow IEEE.

    Nor, unless told, may it `contract` a multiply and an add: our source calls `fma` for that.
    With the form "ptx" it gives that in place of the cubin.
    """
    options = [f"-arch={arch}", *OPTIONS, f"-I{include}"]
    options = [option for option in options if not contract or "fmad" not in option]
    library = _nvrtc()
    if library:
        return _with_nvrtc(library, source, options, form)
    return with_nvcc(source, options, form)[0]


def with_nvcc(source: str, options: list[str], form: str = "cubin") -> tuple[bytes, str]:
    """The cubin, and what the compiler printed."""
    if not shutil.which("nvcc"):
        raise Unavailable(
            "no CUDA compiler was found; pip install 'tvmops[cuda]', or put nvcc on the PATH"
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        command = ["nvcc", f"-{form}", *options, "kernel.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Unavailable(f"nvcc failed: {first_errors(done.stderr)}")
        return Path(folder, f"kernel.{form}").read_bytes(), done.stderr


def nvrtc_version() -> str | None:
    """None if the `cuda` extra is not installed."""
    if (library := _nvrtc()) is None:
        return None
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.cache
def _nvrtc() -> ctypes.CDLL | None:
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    # NVRTC opens its builtins by name, which finds them only if they are loaded already.
    libraries = [
        ctypes.CDLL(str(file.locate()))
        for prefix in ("libnvrtc-builtins.so", "libnvrtc.so")
        for file in files
        if file.name.startswith(prefix)
    ]
    return libraries[-1]


def _with_nvrtc(nvrtc: ctypes.CDLL, source: str, options: list[str], form: str) -> bytes:
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.raw

    try:
        words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        if nvrtc.nvrtcCompileProgram(program, len(options), words):
            log = fetch("ProgramLog")[:-1].decode()
            raise Unavailable(f"NVRTC failed with {options[0]}: {first_errors(log)}")
        return fetch(form.upper())
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
