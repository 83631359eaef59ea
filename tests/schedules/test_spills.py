"""The loops that multiply keep their vectors in registers, on AVX2, AVX-512 and NEON."""

import re

import numpy as np
import pytest
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.scheduling import default_schedule
from tvmops.core.targets import resolve_target
from tvmops.schedules.emit.codegen import generate
from tvmops.schedules.template import Machine

MULTIPLY = re.compile(r"vfn?m(add|sub)|fml[as]")
LOOP = re.compile(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", re.M | re.S)
BOUNDARY = re.compile(r"\n\.LBB\w+:|\n\s+(?:j\w+|b|b\.\w+|[ct]bn?z)\s.*")
STORE = re.compile(r"%[xyz]mm\d+, -?\d*\(%(?!rsp)|st[ur]*[rp]\s+q.*\[x")
STACK, VECTOR = re.compile(r"\(%rsp\)|\[sp"), re.compile(r"%[xyz]mm|\b[qv]\d")


def constant(function, x, w, **options):
    return lambda: tvmops.trace(lambda v: function(v, np.ones(w, "float32"), **options), Spec(x))


def variable(function, *shapes, **options):
    return lambda: tvmops.trace(lambda *v: function(*v, **options), *map(Spec, shapes))


def layer(channels, size, kernel, groups=1, stride=1):
    """Channels-last, as inside a network."""

    def convolve(x, w):
        x = ops.transpose(x, axes=(0, 3, 1, 2))
        y = ops.conv2d(x, w, padding=kernel // 2, groups=groups, stride=stride)
        return ops.transpose(ops.relu(y), axes=(0, 2, 3, 1))

    weights = channels, channels // groups, kernel, kernel
    return constant(convolve, (1, size, size, channels), weights)


def weight_gradient():
    return tvmops.vjp(variable(ops.conv2d, (8, 64, 28, 28), (64, 64, 3, 3), padding=1)(), [1])


STEM = constant(ops.conv2d, (1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3)
PLANAR = constant(ops.conv2d, (1, 96, 56, 56), (96, 1, 3, 3), padding=1, groups=96)
CASES = {
    "product": ("contraction", constant(ops.matmul, (128, 768), (768, 3072))),
    "strided": ("convolution", layer(128, 28, 3, stride=2)),
    "stem": ("planar_convolution", STEM),
    "winograd early": ("winograd", layer(64, 56, 3)),
    "winograd late": ("winograd", layer(512, 14, 3)),
    "winograd gradient": ("winograd", weight_gradient),
    "depthwise 3x3": ("depthwise", layer(96, 28, 3, groups=96)),
    "depthwise 7x7": ("depthwise", layer(96, 14, 7, groups=96)),
    "depthwise planar": ("depthwise", PLANAR),
    "few rows": ("dot_products", variable(ops.linear, (2, 1024), (512, 1024))),
}
CPUS = ["haswell", "skylake-avx512", "neoverse-n1", pytest.param("znver3", marks=pytest.mark.full)]


def multiplying_blocks(assembly, whole_loops):
    """Straight runs, or whole loops, that are dense in multiplications and store no result."""
    lines = [line for line in assembly.splitlines() if not re.match(r"\s*(\.[a-z]|\.Ltmp)", line)]
    code = "\n".join(lines)
    blocks = [body for _, body in LOOP.findall(code)] if whole_loops else BOUNDARY.split(code)
    return [
        block
        for block in blocks
        if len(MULTIPLY.findall(block)) >= max(8, block.count("\n") / 3) and not STORE.search(block)
    ]


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("case", CASES)
def test_no_hot_loop_of_a_default_schedule_spills_a_vector(case, cpu):
    (name, graph), machine = CASES[case], Machine(resolve_target(f"llvm:{cpu}"), 1)
    kernel = max((call.kernel for call in plan(graph()).calls), key=lambda kernel: kernel.flops)
    schedule = default_schedule(kernel, machine)
    assert schedule.template.name == name
    phases = [p for p in schedule.template.phases(schedule.knobs) if not p.writes.invariant]
    module = generate({f"phase{n}": p.function for n, p in enumerate(phases)}, machine.target)
    # Half a transform is a straight run too, and keeps its 36 vectors on the stack by design.
    blocks = multiplying_blocks(module.inspect_source("asm"), whole_loops=name == "winograd")
    assert blocks
    lines = [line for block in blocks for line in block.splitlines()]
    assert not [line for line in lines if STACK.search(line) and VECTOR.search(line)], (
        schedule.knobs
    )
