"""Instructions that multiply the bytes or the halves of 32-bit words, and add up the products.

| Name | Adds to each word |
|---|---|
| vpdpbusd | four products of an unsigned and a signed byte |
| sdot, udot | four products of signed, or of unsigned bytes |
| pmaddwd | two products of signed halves. A word of 16 bits is two bytes, which it widens. |
| pmaddubsw | to each half, two products of an unsigned and a signed byte. They must fit in it. |
"""

from typing import Any

from tvm import tirx

from tvmops.core.targets import Cpu
from tvmops.ir.expr import Expr, node

_X86 = {
    "pmaddwd": {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"},
    "pmaddubsw": {
        128: "ssse3.pmadd.ub.sw.128",
        256: "avx2.pmadd.ub.sw",
        512: "avx512.pmaddubs.w.512",
    },
}
_ON_HALVES = {"paddw": (tirx.Add, "int16"), "psrlw": (tirx.shift_right, "uint16")}
EACH_BYTE, EACH_HALF = 0x01010101, 0x00010001


def dot(instruction: str, total: Expr, first: Expr, second: Expr) -> Expr:
    """Any unsigned operand comes first."""
    return node("dot", "int32", (total, first, second), instruction)


def in_halves(instruction: str, first: Expr, second: Expr) -> Expr:
    """A sum or a shift of each half of a word on its own."""
    return node("dot", "int32", (first, second), instruction)


def has_pmaddwd(target: Cpu) -> bool:
    """For its whole vectors."""
    needs = {16: set(), 32: {"avx2"}, 64: {"avx512bw"}}[target.vector_bytes]
    return target.architecture == "x86_64" and needs <= target.extensions


def byte_instruction(target: Cpu) -> str | None:
    """The best that takes signed bytes second, if the target has one for its whole vectors."""
    if target.architecture == "aarch64":
        return "sdot" if "dotprod" in target.extensions else None
    if ("avx512vnni" if target.vector_bytes == 64 else "avxvnni") in target.extensions:
        return "vpdpbusd"
    needs = {16: "ssse3", 32: "avx2", 64: "avx512bw"}[target.vector_bytes]
    return "pmaddubsw" if needs in target.extensions else None


def translate_dot(instruction: str, lanes: int, total: Any, *words: Any) -> Any:
    def vector(bits: int) -> str:
        return f"int{bits}x{lanes * 32 // bits}"

    def as_parts(word: Any, bits: int) -> Any:
        if "int16" not in (dtype := str(word.ty.dtype)):
            return tirx.reinterpret(vector(bits), word)
        return tirx.Cast(
            vector(16), tirx.reinterpret(f"{dtype.partition('16')[0]}8x{2 * lanes}", word)
        )

    def called(name: str, result: int, operand: int, *before: Any) -> Any:
        parts = [as_parts(word, operand) for word in words]
        return tirx.call_llvm_pure_intrin(vector(result), f"llvm.{name}", *before, *parts)

    if instruction in _ON_HALVES:
        operation, half = _ON_HALVES[instruction]
        halves = (tirx.reinterpret(f"{half}x{2 * lanes}", word) for word in (total, *words))
        return tirx.reinterpret(vector(32), operation(*halves))
    if instruction == "vpdpbusd":
        return called(f"x86.avx512.vpdpbusd.{32 * lanes}", 32, 8, total)
    if instruction not in _X86:
        return called(f"aarch64.neon.{instruction}", 32, 8, total)
    name = f"x86.{_X86[instruction][32 * lanes]}"
    if instruction == "pmaddubsw":
        sums = tirx.Add(tirx.reinterpret(vector(16), total), called(name, 16, 8))
        return tirx.reinterpret(vector(32), sums)
    wide = f"int64x{lanes}"  # so that the sum may wrap
    sums = tirx.Add(tirx.Cast(wide, total), tirx.Cast(wide, called(name, 32, 16)))
    return tirx.Cast(vector(32), sums)
