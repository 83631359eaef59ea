"""Philox4x32-10, the counter-based random generator of Salmon, Moraes, Dror and Shaw (2011)."""

from collections.abc import Sequence

from tvmops.ir.expr import Expr
from tvmops.ir.scalar import call, cast

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(counter: Sequence[Expr], key: Sequence[Expr]) -> list[Expr]:
    """Four random uint32 words, from four of the counter and two of the key.

    It is built here because each round uses its operands twice, which TVM would walk as a tree.
    """
    words = list(counter)
    for n in range(_ROUNDS):
        keys = [word + n * step for word, step in zip(key, _KEY_STEPS)]
        high0, low0 = _halves_of_product(words[0], _MULTIPLIERS[0])
        high1, low1 = _halves_of_product(words[2], _MULTIPLIERS[1])
        words = [_mix(high1, words[1], keys[0]), low1, _mix(high0, words[3], keys[1]), low0]
    return words


def _halves_of_product(word: Expr, multiplier: int) -> tuple[Expr, Expr]:
    product = cast(word, "uint64") * multiplier
    return cast(call("shr", product, 32), "uint32"), cast(product, "uint32")


def _mix(a: Expr, b: Expr, c: Expr) -> Expr:
    return call("xor", call("xor", a, b), c)
