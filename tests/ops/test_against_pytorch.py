"""Every built-in operator that PyTorch has, forward and backward, in float64."""

import numpy as np
import pytest
from comparing import as_tuple
from torch_twins import WITHOUT_TWIN, twins

import tvmops
from tvmops.graph.registry import built_in

pytestmark = pytest.mark.full


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", sorted(built_in().keys() - WITHOUT_TWIN))
def test_agrees_with_pytorch(name, rng):
    torch, op, compared = pytest.importorskip("torch"), built_in()[name], 0
    for sample in op.samples:
        arrays = sample.arrays("float64" if "float64" in op.dtypes else "int32", rng)
        tensors = [
            a if a is None else torch.tensor(a, requires_grad=a.dtype == "float64") for a in arrays
        ]
        try:
            theirs = as_tuple(twins()[name](*tensors, **sample.attrs))
        except NotImplementedError:
            continue
        compared += 1
        graph = tvmops.trace(op, *arrays, **sample.attrs)
        given = {
            key: (a, t)
            for key, (a, t) in zip(
                graph.inputs, (p for p in zip(arrays, tensors) if p[0] is not None)
            )
        }
        inputs = [array for array, _ in given.values()]
        ours = as_tuple(tvmops.compile(graph)(*(array.copy() for array in inputs)))
        assert [result.shape for result in ours] == [tuple(result.shape) for result in theirs]
        for pair in zip(ours, theirs):
            assert_same(*pair)

        # PyTorch takes running statistics for constants.
        wrt = [key for key, (_, t) in given.items() if t.requires_grad and "running" not in key]
        floats = [t for o, t in zip(ours, theirs) if o.dtype.kind == "f"]
        if wrt and floats:
            upstream = [torch.tensor(rng.standard_normal(t.shape)).to(t.dtype) for t in floats]
            leaves = [given[key][1] for key in wrt]
            loss = (
                sum((t * u).sum() for t, u in zip(floats, upstream))
                + sum(t.sum() for t in leaves) * 0
            )
            grads = as_tuple(tvmops.compile(tvmops.vjp(graph, wrt))(*inputs, *upstream))
            for pair in zip(grads, torch.autograd.grad(loss, leaves), strict=True):
                assert_same(*pair)
    assert compared
