"""Train a small CNN with batch norm and dropout on scikit-learn's digits, with tvmops alone.

    python examples/train_digits.py

One training step, from the forward pass to the new weights, is one native function.
"""

import itertools

import numpy as np
from sklearn.datasets import load_digits

import tvmops
from tvmops import ops

BATCH, EPOCHS, WIDTHS = 64, 15, (1, 16, 32)


def initial_parameters(rng):
    def weights(*shape):
        return (rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))).astype("float32")

    parameters, statistics = {}, {}
    for n, (inputs, outputs) in enumerate(itertools.pairwise(WIDTHS)):
        parameters[f"filters{n}"] = weights(outputs, inputs, 3, 3)
        parameters[f"gain{n}"], statistics[f"variance{n}"] = np.ones((2, outputs), "float32")
        parameters[f"shift{n}"], statistics[f"mean{n}"] = np.zeros((2, outputs), "float32")
    parameters["weight"], parameters["bias"] = weights(10, WIDTHS[-1] * 16), np.zeros(10, "float32")
    return parameters, statistics


def logits(parameters, statistics, images, seed=None):
    """With a seed, it is in training: dropout is on, and the statistics are updated in place."""
    x, training = images, seed is not None
    for n in range(len(WIDTHS) - 1):
        x = ops.conv2d(x, parameters[f"filters{n}"], padding=1)
        running = statistics[f"mean{n}"], statistics[f"variance{n}"]
        affine = parameters[f"gain{n}"], parameters[f"shift{n}"]
        x = ops.relu(ops.batch_norm(x, *running, *affine, training=training))
    x = ops.max_pool2d(x, kernel_size=2).reshape(len(images), -1)
    x = ops.dropout(x, seed, p=0.3, training=training)
    return ops.linear(x, parameters["weight"], parameters["bias"])


def loss(parameters, statistics, images, labels, seed):
    return ops.cross_entropy(logits(parameters, statistics, images, seed), labels)


@tvmops.jit
def step(parameters, velocity, statistics, images, labels, seed, rate):
    value, grads = tvmops.value_and_grad(loss, 0)(parameters, statistics, images, labels, seed)
    velocity = {name: 0.9 * velocity[name] + grads[name] for name in grads}
    return value, {name: parameters[name] - rate * velocity[name] for name in grads}, velocity


def train():
    """The share of held-out images that the trained network gets right."""
    rng, digits = np.random.default_rng(0), load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    testing, training = np.split(rng.permutation(len(images)), [len(images) // 5])
    parameters, statistics = initial_parameters(rng)
    velocity = {name: np.zeros_like(array) for name, array in parameters.items()}
    for epoch in range(EPOCHS):
        rate = np.float32(0.03 * (1 - epoch / EPOCHS))
        for batch in rng.permutation(training)[: len(training) // BATCH * BATCH].reshape(-1, BATCH):
            data = images[batch], digits.target[batch], rng.integers(1 << 62)
            value, parameters, velocity = step(parameters, velocity, statistics, *data, rate)
        print(f"epoch {epoch + 1}: loss {value:.4f}")
    predicted = ops.argmax(tvmops.jit(logits)(parameters, statistics, images[testing]), axis=1)
    return np.mean(predicted == digits.target[testing])


if __name__ == "__main__":
    print(f"test accuracy: {train():.1%}")
