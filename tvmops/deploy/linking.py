"""Links a library's source, kernels and runtime into one object, and that into a library."""

from collections.abc import Sequence
from pathlib import Path

from tvmops.core.imports import import_without_torch
from tvmops.core.toolchain import run_tool, tool_of
from tvmops.deploy import glibc
from tvmops.deploy.interface import Interface
from tvmops.deploy.variants import Variant
from tvmops.runtime.native import SOURCES

_OBJECT = "library.o"
_BASELINES = {"x86_64": "-march=x86-64", "aarch64": "-march=armv8-a"}
"""A distribution's compiler may assume more, but the runtime runs before it has asked the CPU."""


def link_object(
    folder: Path, compiler: Sequence[str], interface: Interface, variants: Sequence[Variant]
) -> None:
    """From library.c in the folder. Only the interface stays global, so two can share a program.

    The tools run in the folder and see only relative names, which keeps the bytes the same.
    """
    backend = interface.backend
    parts = "sessions", "calls", "state", "sizes", "errors", "weights", "ffi"
    sources = *(f"exported/{part}.c" for part in parts), *backend.sources
    inputs = ["library.c", *(str(SOURCES / source) for source in sources)]
    libinfo = import_without_torch("tvm_ffi").libinfo
    includes = SOURCES, libinfo.find_include_path(), libinfo.find_dlpack_include_path()
    flags = ["-O2", "-std=gnu11", "-fPIC", "-fvisibility=hidden", *(f"-I{i}" for i in includes)]
    flags.append(_BASELINES[variants[0].target.architecture])
    objects = {name: built for variant in variants for name, built in variant.objects.items()}
    for name, built in objects.items():
        (folder / f"{name}{backend.object_suffix}").write_bytes(built.code)
    for name, ptx in (item for variant in variants for item in variant.ptx.items()):
        (folder / f"{name}.ptx").write_bytes(ptx)
    inputs += [f"{name}.o" for name in objects if backend.object_suffix == ".o"]
    if any(built.needs_tvm_hooks for built in objects.values()):
        inputs.append(str(SOURCES / "tvm_hooks.c"))
        flags.append("-DTVMOPS_TVM_HOOKS")
    joining = ["-r", "-nostdlib", "-Wl,--force-group-allocation,-z,noexecstack"]
    run_tool([*compiler, *flags, *joining, *inputs, "-o", _OBJECT], folder)
    (folder / "symbols").write_text("".join(f"{symbol}\n" for symbol in interface.symbols))
    renamed = (f"--redefine-sym={new}={old}" for new, old in glibc.RENAMED.items())
    objcopy = tool_of(compiler, "objcopy")
    run_tool([objcopy, "--keep-global-symbols=symbols", *renamed, _OBJECT], folder)


def link_shared(folder: Path, compiler: Sequence[str], name: str) -> Path:
    """With `-Bsymbolic` its calls stay its own, even beside another library of the same name."""
    flags = ["-shared", "-s", "-Wl,-Bsymbolic,--as-needed", "-Xlinker", f"-soname={name}"]
    flags.append("-Wl,-z,nopack-relative-relocs")  # which only glibc 2.36 reads
    # Calls of libdl are weak, so that `--as-needed` alone would drop it.
    stubs = ["-Wl,--push-state,--no-as-needed", *glibc.write_stubs(folder, compiler)]
    # On an old glibc, `-pthread` also brings the archive that has pthread_atfork.
    libraries = [*stubs, "-Wl,--pop-state", "-pthread"]
    run_tool([*compiler, *flags, _OBJECT, *libraries, "-o", "shared"], folder)
    return folder / "shared"


def archive(folder: Path, compiler: Sequence[str]) -> Path:
    run_tool([tool_of(compiler, "ar"), "rcsD", "static", _OBJECT], folder)
    return folder / "static"
