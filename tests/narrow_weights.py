"""Products with weights of few bits, as users write them, and their values in float64."""

import numpy as np
from tvm import te

import tvmops
from tvmops import ops
from tvmops.compiler.build import build
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import Recorded
from tvmops.graph.graph import constant


@tvmops.op
def unpack(packed, scales, zeros=None, *, bits: int, block: int):
    per_byte = 8 // bits

    def element(n, k):
        code = packed[n, k // per_byte].astype("int32") >> k % per_byte * bits & (1 << bits) - 1
        zero = 1 << bits - 1 if zeros is None else zeros[n, k // block].astype("int32")
        return (code - zero).astype("float32") * scales[n, k // block].astype("float32")

    return te.compute((packed.shape[0], packed.shape[1] * per_byte), element)


class Weights:
    """A quarter of its rows each have only the least codes, or only the greatest."""

    def __init__(self, rng, n, k, bits=4, block=32, zeros=False, scales="float32"):
        self.packed = rng.integers(0, 256, (n, k * bits // 8), "uint8")
        self.packed[::4], self.packed[1::4] = 0, 255
        self.scales = rng.uniform(-1, 1, (n, -(-k // block))).astype(scales)
        self.zeros = rng.integers(0, 1 << bits, self.scales.shape, "uint8") if zeros else None
        self.options = {"bits": bits, "block": block}
        codes = (self.packed[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1).reshape(n, k)
        zero = self.zeros.repeat(block, 1)[:, :k] if zeros else 1 << bits - 1
        self.values = (codes - np.float64(zero)) * self.scales.astype("float64").repeat(block, 1)[
            :, :k
        ]
        self.nbytes = sum(a.nbytes for a in (self.packed, self.scales, self.zeros) if a is not None)

    def traced(self):
        parts = (self.packed, self.scales, self.zeros)
        return unpack(*(None if a is None else constant(a) for a in parts), **self.options)

    def times(self, x):
        return ops.linear(x, self.traced())


def assert_product(actual, x, weights):
    """Each element is held to the size of its own terms."""
    x = x.astype("float64")
    bound = 16 * np.finfo("float32").eps * (np.abs(x) @ np.abs(weights).T)
    assert actual.shape == bound.shape
    assert (np.abs(actual - x @ weights.T) <= bound).all()


def held_bytes(graph, target="llvm"):
    built = build(graph, machine_for(graph, target, 1, here=False), Recorded(None))
    return sum(tensor.nbytes for tensor in built.library.constants)
