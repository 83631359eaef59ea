"""The blocks that the hunt for cliffs draws give what PyTorch does in float64."""

import pytest

pytest.importorskip("torch")

import cliffs
import numpy as np
from cases.blocks import BLOCKS, SIZES
from levels import FULL


@pytest.mark.parametrize("block", [BLOCKS[0], *(pytest.param(b, marks=FULL) for b in BLOCKS[1:])])
def test_a_block_is_pytorchs(block):
    seed = next(n for n in range(1000) if cliffs.drawn(n)[0] is block)
    sizes = dict.fromkeys(cliffs.drawn(seed)[1], 3) | {"side": 15, "length": 17}
    sizes = {name: sizes[name] for name in cliffs.drawn(seed)[1]}
    graph, arrays = cliffs.graph_for(block, sizes, training=False)
    (exact,) = cliffs.pytorch_call(block, sizes, False, cliffs.torch.float64)()
    np.testing.assert_allclose(cliffs.our_call(graph, arrays)(), exact, atol=1e-4, rtol=1e-4)


def test_a_neighbour_is_larger_in_one_size():
    for seed in range(50):
        _, sizes, larger, _ = cliffs.drawn(seed)
        assert all(size in SIZES[name] for name, size in sizes.items())
        assert sorted(np.sign(larger[name] - sizes[name]) for name in sizes)[-2:] == [0, 1]
