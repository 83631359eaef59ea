"""Compares the gradients of an imported float64 model with central differences of its results."""

import numpy as np
from comparing import as_tuple

import tvmops


def assert_gradients_match_differences(model, *outputs):
    """Along one random direction for each input."""
    graph, rng = tvmops.from_onnx(model.proto(*outputs)), np.random.default_rng(0)
    forward, feed = tvmops.compile(graph), model.feed
    weights = [rng.standard_normal(spec.shape) for spec in graph.outputs.values()]
    gradients = as_tuple(tvmops.compile(tvmops.vjp(graph))(*feed.values(), *weights))

    def loss(name, shift):
        results = as_tuple(forward(**feed | {name: feed[name] + shift}))
        return sum((result * weight).sum() for result, weight in zip(results, weights))

    for name, gradient in zip(feed, gradients, strict=True):
        step = rng.standard_normal(gradient.shape) * 1e-6
        expected = (loss(name, step) - loss(name, -step)) / 2
        assert expected
        np.testing.assert_allclose((gradient * step).sum(), expected, rtol=1e-5, err_msg=name)
