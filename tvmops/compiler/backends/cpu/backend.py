"""The back end for CPUs: LLVM's objects, linked by the C compiler and run on the thread pool."""

import ctypes
import functools
import os
import resource
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvmops.compiler.backends.cpu.attention_gradients import recompute_attention
from tvmops.compiler.backends.cpu.attention_groups import join_attention
from tvmops.compiler.backends.cpu.shared_rows import join_shared_rows
from tvmops.compiler.backends.interface import TargetBackend
from tvmops.compiler.linking.assembly import Library
from tvmops.compiler.linking.loading import HostLoader, Loader
from tvmops.compiler.planning.choices import RULES, Choices
from tvmops.compiler.planning.grouping import Joining
from tvmops.compiler.planning.planner import Passes
from tvmops.compiler.planning.siblings import stack_siblings
from tvmops.compiler.rewrites.dequantized import multiply_codes
from tvmops.core.errors import BadFile
from tvmops.core.roofline import Peaks, measure_peaks
from tvmops.core.timing import in_few_turns
from tvmops.core.toolchain import compiler_for, link_library
from tvmops.ir.kernel import Kernel
from tvmops.runtime.arrays import Array
from tvmops.runtime.native import SOURCES, native_function
from tvmops.runtime.program import Function, Program
from tvmops.schedules.cpu import catalogue
from tvmops.schedules.emit.codegen import generate
from tvmops.schedules.template import Phase, Template

_HEADER_BYTES, _LARGEST_OBJECT = 4 << 10, 64 << 20
_CLOSE_ON_EXEC = 1


def _passes(choices: Choices) -> Passes:
    stages = (stack_siblings,) * choices.siblings
    joinings: dict[Joining, bool] = {
        join_shared_rows: choices.shared_rows,
        join_attention: choices.attention,
        recompute_attention: choices.recomputed_attention,
    }
    groups = tuple(join for join, chosen in joinings.items() if chosen)
    return Passes((multiply_codes,), stages, groups, bands=choices.bands, choices=choices)


class CpuBackend(TargetBackend):
    passes = _passes(RULES)
    program = Program
    on_host = True

    def passes_for(self, choices: Choices) -> Passes:
        return _passes(choices)

    @staticmethod
    def templates() -> Sequence[type[Template]]:
        return *catalogue.TEMPLATES, *catalogue.ALTERNATIVES, *catalogue.FROM_TVM

    def template_for(self, kernel: Kernel) -> Template:
        return catalogue.template_for(kernel, self.machine)

    def alternatives(self, template: Template) -> list[Template]:
        return catalogue.alternatives(template)

    def machine_code(self, phases: Mapping[str, Phase]) -> bytes:
        functions = {symbol: phase.function for symbol, phase in phases.items()}
        return _object_file(generate(functions, self.machine.cpu))

    def link(self, library: Library, path: Path) -> None:
        inputs = [
            path.with_suffix(".c"),
            *(path.with_suffix(f".{n}.o") for n in range(len(library.objects))),
        ]
        for file, content in zip(
            inputs, [library.source.encode(), *(o.code for o in library.objects)]
        ):
            file.write_bytes(content)
        flags = ["-O1", f"-I{SOURCES}"]
        if any(compiled.needs_tvm_hooks for compiled in library.objects):
            inputs.append(SOURCES / "tvm_hooks.c")
            flags.append("-DTVMOPS_TVM_HOOKS")
        link_library(path, inputs, flags, compiler_for(self.machine.target.architecture))

    def loader(self, path: Path) -> Loader:
        return HostLoader(functools.partial(native_function, path), self.machine.threads)

    def repeatable(
        self, function: Function, arrays: Sequence[Array], **sizes: Array
    ) -> Callable[[], None]:
        return functools.partial(function, *arrays, **sizes)

    def in_turns(self, runs: Sequence[Callable[[], None]], rounds: int) -> list[list[float]]:
        return in_few_turns(runs, rounds)

    def clocked(
        self, path: Path, symbols: Sequence[str], run: Callable[[], object]
    ) -> dict[str, tuple[float, int]]:
        loaded = ctypes.CDLL(str(path))
        clocks = {name: (ctypes.c_int64 * 2).in_dll(loaded, f"{name}_clock") for name in symbols}
        for clock in clocks.values():
            clock[:] = [0, 0]
        run()
        return {name: (clock[0] / 1e9, clock[1]) for name, clock in clocks.items()}

    def listing(self, phases: Sequence[Phase], assembly: bool) -> str:
        functions = {f"phase{n}": phase.function for n, phase in enumerate(phases)}
        if assembly:
            return str(generate(functions, self.machine.cpu).inspect_source("asm"))
        return "\n\n".join(f.with_attr("global_symbol", n).script() for n, f in functions.items())

    def peaks(self) -> Peaks:
        return measure_peaks(self.machine.threads)

    def runtime(self, folder: Path) -> Path:
        flags = ["-O2", "-std=c11", "-pthread", "-fvisibility=default"]
        link_library(folder / "pool.so", [SOURCES / "pool.c"], flags)
        return folder / "pool.so"


def _object_file(module: Any) -> bytes:
    """LLVM ends the process if it cannot write, so it gets a file in memory."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    # That limit holds for such a file too. Machine code is shorter than its assembly.
    if 0 <= limit < _LARGEST_OBJECT and limit < _HEADER_BYTES + len(module.inspect_source("asm")):
        raise BadFile(
            f"cannot compile while files are limited to {limit:,} bytes; raise `ulimit -f`"
        )
    libc = ctypes.CDLL(None, use_errno=True)  # conda's Python lacks os.memfd_create
    if (descriptor := libc.memfd_create(b"kernel.o", _CLOSE_ON_EXEC)) < 0:
        raise BadFile(f"cannot open a file to compile into: {os.strerror(ctypes.get_errno())}")
    with os.fdopen(descriptor, "rb") as file:
        module.write_to_file(f"/proc/self/fd/{descriptor}", "o")
        return file.read()
