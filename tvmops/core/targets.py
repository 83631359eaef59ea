"""What to compile for: a CPU or a GPU, with the figures about it that schedules need."""

import functools
import json
import platform
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from tvmops.core.cpu_caches import host_l2_bytes, named_l2_bytes
from tvmops.core.cuda_architectures import USUAL_ARCH, limits_of
from tvmops.core.cuda_driver import gpu_driver
from tvmops.core.errors import BadType, BadValue, Unavailable, Unsupported, suggestion
from tvmops.core.exiting import inside_tvm
from tvmops.core.limits import usable_cores

_TRIPLES = {"x86_64": "x86_64-linux-gnu", "aarch64": "aarch64-linux-gnu"}
# Extensions that generated code may use: LLVM's name, then that of /proc/cpuinfo.
_EXTENSIONS = {
    **{name: name for name in ("ssse3", "sse4a", "avx", "avx2", "fma", "fma4", "xop", "f16c")},
    **{name: name for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vbmi")},
    **{name: name for name in ("bmi2", "gfni", "sve", "sve2")},
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "avx512fp16": "avx512_fp16",
    "avx512vnni": "avx512_vnni",
    "avxvnni": "avx_vnni",
    "fullfp16": "fphp",
    "dotprod": "asimddp",
}
_KINDS = "use 'llvm', 'llvm:<cpu>', 'cuda', 'cuda:<arch>' or 'cuda-sim'"


class Target(ABC):
    """`kind` names its back end. A `simulated` one runs the device's source on this CPU."""

    kind: ClassVar[str]
    simulated = False

    @property
    @abstractmethod
    def name(self) -> str:
        """Tells apart any two targets that are scheduled differently."""

    @property
    def tuned_as(self) -> str:
        """The name under which its tuning records are kept."""
        return self.name

    @property
    def code_name(self) -> str:
        """Tells apart any two targets whose machine code differs."""
        return self.name

    @property
    @abstractmethod
    def architecture(self) -> str:
        """Of the CPU that runs its host function."""

    @property
    @abstractmethod
    def needs(self) -> list[str]:
        """What a machine must have to run its code."""

    @property
    def vector_bytes(self) -> int:
        return 16

    @property
    def l2_bytes(self) -> int:
        """A core's private cache. Defaults may depend on it, but not what a record may hold."""
        return self.usual_l2_bytes

    @property
    def usual_l2_bytes(self) -> int:
        """For CPUs of this vector width."""
        return 1 << 20 if self.vector_bytes == 64 else 1 << 19

    def threads(self, asked: int) -> int:
        """How many of the host's threads its kernels are split for."""
        return asked

    @abstractmethod
    def require_runnable(self) -> None:
        """Refuse it if its code would stop this machine with an illegal instruction."""

    @abstractmethod
    def require_exact(self, threads: int) -> None:
        """Refuse it unless times measured here are those of the device that it names."""


@dataclass(frozen=True)
class Cpu(Target):
    """A CPU as LLVM names it. `attributes` switch single extensions on or off."""

    kind = "llvm"
    cpu: str
    triple: str
    attributes: tuple[str, ...]
    extensions: frozenset[str]
    unused: tuple[str, ...] = field(default=(), compare=False, kw_only=True)
    """Features that LLVM must leave alone. No schedule depends on them, so neither does `name`."""
    own_l2_bytes: int | None = field(default=None, kw_only=True)
    """The host's, if its name suggests another. A record holds for any, so `name` leaves it out."""

    @property
    def name(self) -> str:
        cpu = f"generic-{self.architecture}" if self.cpu == "generic" else self.cpu
        return ",".join([f"llvm:{cpu}", *self.attributes])

    @property
    def code_name(self) -> str:
        return " -".join([f"{self.name} {self.l2_bytes}", *self.unused])

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)

    @property
    def needs(self) -> list[str]:
        """As /proc/cpuinfo lists them."""
        return sorted(_EXTENSIONS[name] for name in self.extensions)

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.extensions else 32 if "avx" in self.extensions else 16

    @property
    def l2_bytes(self) -> int:
        return self.own_l2_bytes or named_l2_bytes(self.cpu) or self.usual_l2_bytes

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.vector_bytes == 64 or self.architecture == "aarch64" else 16

    @property
    def has_fma(self) -> bool:
        return "fma" in self.extensions or self.architecture == "aarch64"

    def without_avx512(self) -> "Cpu":
        return self.with_attributes("-avx512f") if "avx512f" in self.extensions else self

    def with_attributes(self, *more: str) -> "Cpu":
        changed = _describe(self.cpu, self.triple, tuple(sorted({*self.attributes, *more})))
        return replace(changed, unused=self.unused, own_l2_bytes=self.own_l2_bytes)

    def require_runnable(self) -> None:
        here = host()
        if self.architecture != here.architecture:
            reason = f"it is {self.architecture} code and this machine is {here.architecture}"
        elif missing := sorted(self.extensions - here.extensions):
            reason = f"this CPU ({here.cpu}) lacks {', '.join(missing)}"
        else:
            return
        raise Unavailable(f"target {self.name} cannot run here: {reason}")

    def require_exact(self, threads: int) -> None:
        # A level such as x86-64-v3 names no CPU, so any that can run it will do.
        if self.cpu != host().cpu and not self.cpu.startswith(("x86-64", "generic")):
            raise Unavailable(f"its CPU is {host().name}")
        self.require_runnable()
        if usable_cores() < threads:
            raise Unavailable(f"it has cores for threads={usable_cores()} at most")

    def to_tvm(self) -> Any:
        off = (f"-{name}" for name in self.unused)
        return _tvm_target(self.cpu, self.triple, (*self.attributes, *off))


@dataclass(frozen=True)
class Gpu(Target):
    """An NVIDIA GPU, by its architecture, such as "sm_90"."""

    kind = "cuda"
    arch: str
    simulated: bool = False

    @property
    def name(self) -> str:
        if not self.simulated:
            return self.tuned_as
        return "cuda-sim" if self.arch == USUAL_ARCH else f"cuda-sim:{self.arch}"

    @property
    def tuned_as(self) -> str:
        return f"cuda:{self.arch}"

    @property
    def architecture(self) -> str:
        return platform.machine()

    @property
    def needs(self) -> list[str]:
        return [self.arch]

    def threads(self, asked: int) -> int:
        return 1

    def require_runnable(self, device: int = 0) -> None:
        if not self.simulated and not _runs_on(self.arch, found := gpu_driver(device).arch):
            raise Unavailable(f"target {self.name} cannot run here: the GPU is {found}")

    def require_exact(self, threads: int) -> None:
        if gpu_driver().arch != self.arch:
            raise Unavailable(f"its GPU is cuda:{gpu_driver().arch}")

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_"))

    @property
    def is_hopper(self) -> bool:
        """Whether it has wgmma, which later architectures lack again."""
        return self.arch == "sm_90"

    @property
    def multiprocessors(self) -> int:
        return limits_of(self.arch).multiprocessors

    @property
    def shared_bytes(self) -> int:
        return limits_of(self.arch).shared_bytes


def resolve_target(target: object) -> Target:
    """A target from its name, or from a TVM target or its dict."""
    if isinstance(target, Target):
        return target
    if isinstance(target, str) and not target.lstrip().startswith("{"):
        kind, _, rest = target.strip().lower().partition(":")
        if kind == "cuda":
            return _gpu(rest)
        if kind == "cuda-sim":
            return Gpu(_gpu(rest or USUAL_ARCH).arch, simulated=True)
        cpu, *attributes = (word.strip() for word in rest.split(","))
        return _from_options({"kind": kind, "mcpu": cpu, "mattr": attributes})
    if isinstance(target, Mapping):
        return _from_options(target)
    try:
        return _from_options(dict(json.loads(str(target))))
    except (json.JSONDecodeError, TypeError):
        raise BadType(f"{target!r} is not a target; {_KINDS}") from None


@functools.cache
@inside_tvm()
def host() -> Cpu:
    """This CPU, less any extension that a hypervisor hides."""
    from tvm.target import codegen

    cpu, triple = str(codegen.llvm_get_system_cpu()), str(codegen.llvm_get_system_triple())
    named = _describe(cpu, triple, ())
    info = Path("/proc/cpuinfo")
    flags = set(info.read_text().split()) if info.exists() else set(_EXTENSIONS.values())
    hidden = sorted(name for name in named.extensions if _EXTENSIONS[name] not in flags)
    here, l2_bytes = _describe(cpu, triple, tuple(f"-{name}" for name in hidden)), host_l2_bytes()
    return here if l2_bytes == here.l2_bytes else replace(here, own_l2_bytes=l2_bytes)


def _gpu(arch: str) -> Gpu:
    """With none named it is this machine's, so that code can be compiled with no GPU too."""
    if not arch.strip():
        try:
            arch = gpu_driver().arch
        except Unavailable:
            arch = USUAL_ARCH
    found = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", arch.strip())
    if found is None:
        raise BadValue(f"unknown CUDA architecture {arch!r}; write it as in 'cuda:sm_90'")
    if int(found[1]) < 8:
        raise Unsupported(f"CUDA architecture {arch!r} is too old; sm_80 and later are supported")
    return Gpu(f"sm_{found[1]}{found[2]}")


def _runs_on(built_for: str, arch: str) -> bool:
    """A cubin runs on later minor versions of its architecture."""
    return built_for[:-1] == arch[:-1] and built_for[-1] <= arch[-1]


def _from_options(options: Mapping[str, Any]) -> Target:
    kind = options.get("kind")
    if kind == "cuda":
        return _gpu(options.get("arch", ""))
    if kind == "portable":
        raise Unsupported("'portable' is for exports; here, name one level, as in llvm:x86-64-v3")
    if kind != "llvm":
        is_cpu = any(kind in _known_cpus(triple) for triple in _TRIPLES.values())
        hint = f"did you mean 'llvm:{kind}'?" if is_cpu else _KINDS
        raise Unsupported(f"target {kind!r} is not supported; {hint}")
    if unknown := set(options) - {"kind", "mcpu", "mtriple", "mattr", "num-cores", "keys", "tag"}:
        raise Unsupported(f"target options {', '.join(sorted(unknown))} are not supported")
    cpu, triple = options.get("mcpu") or "", options.get("mtriple")
    attributes = tuple(sorted(options.get("mattr", ())))
    here = host()
    if cpu == "native" or not (cpu or triple):
        return here.with_attributes(*attributes)
    if triple and _architecture(triple) not in _TRIPLES:
        raise Unsupported(f"triple {triple!r} is not supported; use x86_64 or aarch64")
    triples = [triple] if triple else [here.triple, *_TRIPLES.values()]
    for candidate in triples:
        if not cpu or cpu in _known_cpus(candidate):
            return _describe(cpu or "generic", candidate, attributes)
    known = [name for candidate in triples for name in _known_cpus(candidate)]
    hint = suggestion(cpu, dict.fromkeys(known)) or f"; this machine's is {here.cpu!r}"
    raise BadValue(f"unknown CPU {cpu!r}{hint}")


@functools.cache
@inside_tvm()
def _describe(cpu: str, triple: str, attributes: tuple[str, ...]) -> Cpu:
    from tvm.target import codegen

    for attribute in attributes:
        if attribute[:1] not in "+-" or attribute[1:] not in (*_EXTENSIONS, "neon"):
            known = ", ".join(sorted(_EXTENSIONS))
            raise BadValue(f"unknown CPU attribute {attribute!r}; use + or - and one of {known}")
    features = map(str, codegen.llvm_get_cpu_features(_tvm_target(cpu, triple, attributes)))
    return Cpu(cpu, triple, attributes, frozenset(features) & frozenset(_EXTENSIONS))


@functools.cache
@inside_tvm()
def _known_cpus(triple: str) -> tuple[str, ...]:
    from tvm.target import codegen

    return tuple(map(str, codegen.llvm_get_cpu_archlist(_tvm_target("generic", triple, ()))))


@functools.cache
@inside_tvm()
def _tvm_target(cpu: str, triple: str, attributes: tuple[str, ...]) -> Any:
    import tvm

    options = {"kind": "llvm", "mcpu": cpu, "mtriple": triple, "mattr": list(attributes)}
    return tvm.target.Target(options)


def _architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")
