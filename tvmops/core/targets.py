"""What to compile for: a CPU, with the vector width, registers and caches that schedules need."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvmops.core.errors import BadType, BadValue, Unavailable, Unsupported, suggestion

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


@dataclass(frozen=True)
class Target:
    """A CPU as LLVM names it. `attributes` switch single extensions on or off."""

    cpu: str
    triple: str
    attributes: tuple[str, ...]
    extensions: frozenset[str]

    @property
    def name(self) -> str:
        """Tells apart any two targets that generate different code."""
        cpu = f"generic-{self.architecture}" if self.cpu == "generic" else self.cpu
        return ",".join([f"llvm:{cpu}", *self.attributes])

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.extensions else 32 if "avx" in self.extensions else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.vector_bytes == 64 or self.architecture == "aarch64" else 16

    @property
    def has_fma(self) -> bool:
        return "fma" in self.extensions or self.architecture == "aarch64"

    @property
    def l2_bytes(self) -> int:
        """A core's private cache, as is usual for CPUs of this vector width."""
        return 1 << 20 if self.vector_bytes == 64 else 1 << 19

    def to_tvm(self) -> Any:
        return _tvm_target(self.cpu, self.triple, self.attributes)


def resolve_target(target: object) -> Target:
    """A target from `llvm`, `llvm:<cpu>`, or a TVM target or its dict."""
    if isinstance(target, Target):
        return target
    if isinstance(target, str) and not target.lstrip().startswith("{"):
        kind, _, rest = target.strip().lower().partition(":")
        cpu, *attributes = (word.strip() for word in rest.split(","))
        return _from_options({"kind": kind, "mcpu": cpu, "mattr": attributes})
    if isinstance(target, Mapping):
        return _from_options(target)
    try:
        return _from_options(dict(json.loads(str(target))))
    except (json.JSONDecodeError, TypeError):
        raise BadType(f"{target!r} is not a target; use 'llvm' or 'llvm:<cpu>'") from None


@functools.cache
def host() -> Target:
    """This CPU, less any extension that a hypervisor hides."""
    from tvm.target import codegen

    cpu, triple = str(codegen.llvm_get_system_cpu()), str(codegen.llvm_get_system_triple())
    named = _describe(cpu, triple, ())
    info = Path("/proc/cpuinfo")
    flags = set(info.read_text().split()) if info.exists() else set(_EXTENSIONS.values())
    hidden = sorted(name for name in named.extensions if _EXTENSIONS[name] not in flags)
    return _describe(cpu, triple, tuple(f"-{name}" for name in hidden))


def require_runnable(target: Target) -> None:
    """Refuse a target whose code would stop this machine with an illegal instruction."""
    here = host()
    if target.architecture != here.architecture:
        reason = f"it is {target.architecture} code and this machine is {here.architecture}"
    elif missing := sorted(target.extensions - here.extensions):
        reason = f"this CPU ({here.cpu}) lacks {', '.join(missing)}"
    else:
        return
    raise Unavailable(f"target {target.name} cannot run here: {reason}")


def _from_options(options: Mapping[str, Any]) -> Target:
    kind = options.get("kind")
    if kind != "llvm":
        raise Unsupported(f"target {kind!r} is not supported; use 'llvm' or 'llvm:<cpu>'")
    if unknown := set(options) - {"kind", "mcpu", "mtriple", "mattr", "num-cores", "keys", "tag"}:
        raise Unsupported(f"target options {', '.join(sorted(unknown))} are not supported")
    cpu, triple = options.get("mcpu") or "", options.get("mtriple")
    attributes = tuple(sorted(options.get("mattr", ())))
    here = host()
    if cpu == "native" or not (cpu or triple):
        return _describe(here.cpu, here.triple, tuple(sorted({*here.attributes, *attributes})))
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
def _describe(cpu: str, triple: str, attributes: tuple[str, ...]) -> Target:
    from tvm.target import codegen

    for attribute in attributes:
        if attribute[:1] not in "+-" or attribute[1:] not in (*_EXTENSIONS, "neon"):
            known = ", ".join(sorted(_EXTENSIONS))
            raise BadValue(f"unknown CPU attribute {attribute!r}; use + or - and one of {known}")
    features = map(str, codegen.llvm_get_cpu_features(_tvm_target(cpu, triple, attributes)))
    return Target(cpu, triple, attributes, frozenset(features) & frozenset(_EXTENSIONS))


@functools.cache
def _known_cpus(triple: str) -> tuple[str, ...]:
    from tvm.target import codegen

    return tuple(map(str, codegen.llvm_get_cpu_archlist(_tvm_target("generic", triple, ()))))


@functools.cache
def _tvm_target(cpu: str, triple: str, attributes: tuple[str, ...]) -> Any:
    import tvm

    options = {"kind": "llvm", "mcpu": cpu, "mtriple": triple, "mattr": list(attributes)}
    return tvm.target.Target(options)


def _architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")
