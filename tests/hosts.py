"""The targets whose code this machine can run, one for each vector width."""

from tvmops.core.targets import host, resolve_target

_OLDER = ["llvm:x86-64", "llvm:haswell"] if host().architecture == "x86_64" else []
TARGETS = ["llvm", *(t for t in _OLDER if resolve_target(t).extensions <= host().extensions)]
EMULATED = "llvm:neoverse-n1" if host().architecture == "x86_64" else "llvm:haswell"
"""A target of the other architecture, which runs under qemu."""
