"""Runs the schedules for AVX-512 on AVX2: LLVM halves the vectors, and `_dot` does the rest."""

import dataclasses

import pytest
from hosts import TARGETS
from tvm import tirx

from tvmops.core.targets import resolve_target
from tvmops.schedules.emit import dots, translate


def _dot(instruction, lanes, total, *words):
    if instruction == "vpdpbusd":
        parts = (tirx.reinterpret(f"{t}x{4 * lanes}", w) for t, w in zip(("uint8", "int8"), words))
        terms = tirx.Mul(*(tirx.Cast(f"int32x{4 * lanes}", part) for part in parts))
        for n in range(4):
            total = tirx.Add(total, tirx.Shuffle([terms], list(range(n, 4 * lanes, 4))))
        return total
    if lanes < 16:
        return dots.translate_dot(instruction, lanes, total, *words)
    halves = ([tirx.Shuffle([x], list(range(n, n + 8))) for x in (total, *words)] for n in (0, 8))
    return tirx.Shuffle([dots.translate_dot(instruction, 8, *h) for h in halves], list(range(16)))


def like_avx512(monkeypatch, vnni):
    if "llvm:haswell" not in TARGETS:
        pytest.skip("it needs AVX2")
    monkeypatch.setattr(translate, "translate_dot", _dot)
    narrow, more = resolve_target("llvm:haswell"), ["avx512f", "avx512bw", *["avx512vnni"] * vnni]
    return dataclasses.replace(narrow, extensions=narrow.extensions.union(more))
