"""The fixed operator cases, and the seeded random ones."""

import itertools
import math
import random

from cases import operator_kinds as kinds

RANDOM_CASES = 30
LARGE_GEMM = kinds.matmul(1024, 1024, 1024)

FIXED = (
    LARGE_GEMM,
    kinds.matmul(256, 256, 256),
    kinds.matmul(128, 768, 3072),
    kinds.matmul(4096, 64, 64),
    kinds.matmul(97, 131, 203),
    kinds.matmul(128, 64, 128, batch=12),
    kinds.matmul(1, 2048, 2048),
    kinds.linear(128, 768, 768),
    kinds.linear(8, 768, 3072),
    kinds.linear(1, 2048, 1000),
    kinds.conv((1, 3, 224, 224), 64, 7, stride=2),
    kinds.conv((8, 3, 224, 224), 64, 7, stride=2),
    kinds.conv((1, 64, 56, 56), 64, 3),
    kinds.conv((1, 256, 14, 14), 256, 3),
    kinds.conv((8, 128, 28, 28), 128, 3),
    kinds.conv((1, 64, 56, 56), 128, 3, stride=2),
    kinds.conv((8, 128, 28, 28), 256, 3, stride=2),
    kinds.conv((1, 256, 56, 56), 64, 1),
    kinds.conv((8, 256, 14, 14), 1024, 1),
    kinds.conv((1, 144, 56, 56), 144, 3, groups=144),
    kinds.conv((8, 384, 14, 14), 384, 3, groups=384),
    kinds.conv((1, 96, 56, 56), 96, 7, groups=96),
    kinds.conv((1, 256, 28, 28), 256, 3, groups=32),
    kinds.transposed_conv((1, 128, 28, 28), 64, 4, stride=2),
    kinds.conv_gradient("data", (8, 64, 28, 28), 64, 3),
    kinds.conv_gradient("weight", (8, 64, 28, 28), 64, 3),
    kinds.conv_gradient("data", (8, 64, 28, 28), 128, 3, stride=2),
    kinds.conv_gradient("weight", (8, 64, 28, 28), 128, 3, stride=2),
    kinds.linear_gradient("data", 256, 512, 1024),
    kinds.linear_gradient("weight", 256, 512, 1024),
    kinds.attention(1, 12, 128, 64),
    kinds.attention(1, 8, 512, 64, causal=True),
    kinds.softmax(1536, 128),
    kinds.softmax_gradient(1536, 128),
    kinds.layer_norm(512, 768),
    kinds.layer_norm_gradient(512, 768),
    kinds.gelu(128, 3072),
    kinds.pool("max", (1, 64, 112, 112), 3, stride=2),
    kinds.pool("average", (8, 128, 28, 28), 2, stride=2),
    kinds.global_pool(8, 2048, 7, 7),
    kinds.reduction("row", "sum", 1024, 1024),
    kinds.reduction("column", "sum", 1024, 1024),
    kinds.transpose((1024, 1024), (1, 0)),
    kinds.transpose((8, 128, 12, 64), (0, 2, 1, 3)),
)


def drawn(seed):
    """Distinct cases that take the kinds in turn, at sizes like those in networks."""
    rng = random.Random(seed)
    choice = rng.choice

    def size(least, most):
        """Even on a logarithmic scale. Most sizes in networks are multiples of 8, but not all."""
        value = round(math.exp(rng.uniform(math.log(least), math.log(most))))
        return round(value / 8) * 8 if value > 16 and rng.random() < 0.7 else value

    def image():
        """Channels grow as the sides shrink."""
        height = round(7 * 2 ** rng.uniform(0, 3.5))
        width = height if rng.random() < 0.7 else round(height * rng.uniform(0.75, 1.5))
        return choice((1, 1, 2, 4, 8)), size(1200 / height, 4000 / height), height, width

    def dense(kind, window, stride):
        shape = image()
        return kind(shape, size(shape[1] / 2, shape[1] * 2), window, stride)

    def depthwise():
        shape = image()
        return kinds.conv(shape, shape[1], choice((3, 3, 5, 7)), choice((1, 1, 2)), shape[1])

    def grouped():
        (batch, channels, *sides), groups = image(), choice((2, 4, 8, 16))
        channels = max(4, channels // groups) * groups
        return kinds.conv((batch, channels, *sides), channels, 3, choice((1, 2)), groups)

    def stem():
        shape = (choice((1, 2, 4)), 3, *[size(96, 320)] * 2)
        return kinds.conv(shape, choice((16, 24, 32, 48, 64)), choice((3, 5, 7)), 2)

    def conv_gradient(wrt):
        return dense(lambda *sizes: kinds.conv_gradient(wrt, *sizes), 3, choice((1, 1, 2)))

    def product():
        return size(32, 768), size(64, 1536), size(64, 1536)

    def rows():
        return size(64, 2048), size(64, 2048)

    def attention():
        shape = choice((1, 2)), rng.randint(2, 12), size(32, 512), choice((32, 48, 64, 80, 128))
        return kinds.attention(*shape, causal=rng.random() < 0.5)

    def transpose():
        shape, axes = choice(((rows(), (1, 0)), (image(), choice(((0, 2, 3, 1), (0, 2, 1, 3))))))
        return kinds.transpose(shape, axes)

    draws = (
        lambda: kinds.matmul(*product()),
        lambda: dense(kinds.conv, 3, 1),
        lambda: kinds.linear(*product()),
        lambda: dense(kinds.conv, 1, 1),
        lambda: choice((kinds.linear, kinds.matmul))(size(1, 12), size(256, 3072), size(256, 3072)),
        lambda: dense(kinds.conv, choice((3, 3, 5)), 2),
        depthwise,
        attention,
        lambda: kinds.matmul(size(16, 256), size(16, 128), size(16, 256), rng.randint(2, 32)),
        grouped,
        stem,
        lambda: dense(kinds.transposed_conv, choice((2, 3, 4)), 2),
        lambda: conv_gradient("data"),
        lambda: conv_gradient("weight"),
        lambda: kinds.linear_gradient(choice(("data", "weight")), *product()),
        lambda: kinds.softmax(*rows()),
        lambda: kinds.layer_norm(*rows()),
        lambda: choice((kinds.softmax_gradient, kinds.layer_norm_gradient))(*rows()),
        lambda: kinds.gelu(*rows()),
        lambda: kinds.pool(choice(("max", "average")), image(), choice((2, 3)), 2),
        lambda: kinds.reduction(choice(("row", "column")), choice(("sum", "mean", "max")), *rows()),
        transpose,
    )
    cases, known = {}, {case.name for case in FIXED}
    for draw in itertools.cycle(draws):
        if (case := draw()).name not in known:
            cases[case.name] = case
        if len(cases) == RANDOM_CASES:
            return tuple(cases.values())
