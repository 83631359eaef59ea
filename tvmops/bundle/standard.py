"""The standard bundle: every operator's checks, each template's knobs, and the benchmark."""

import fnmatch
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.autodiff.vjp import vjp
from tvmops.bundle import planning
from tvmops.bundle.payload import Entry, Payload
from tvmops.bundle.planning import Workload
from tvmops.bundle.runner.networks import NETWORKS, Weights
from tvmops.bundle.writing import SearchOptions, Task, one_job, workload_tasks
from tvmops.compiler.build import plan_for
from tvmops.compiler.scheduling import default_schedule
from tvmops.core.errors import BadValue
from tvmops.core.spec import Spec, show_shape
from tvmops.core.targets import Gpu
from tvmops.graph.registry import built_in
from tvmops.graph.tracing import trace
from tvmops.harness.probes import PROBES, networks, random_case
from tvmops.schedules.cuda.catalogue import FOR_HOPPER
from tvmops.schedules.template import Machine

_SAMPLED_KNOBS = 4
_MODELS = (
    *(("resnet50", Spec((batch, 3, 224, 224))) for batch in (1, 32)),
    *(("minilm", Spec((batch, 128), "int64")) for batch in (1, 32)),
)


def _rounded_attention(query: Any, key: Any, value: Any) -> Any:
    """At the precision of PyTorch's kernels: scores in float32, and weights in the inputs' type."""
    scores = ops.cast(query, dtype="float32") @ ops.cast(ops.swapaxes(key, -2, -1), dtype="float32")
    return ops.cast(ops.softmax(scores * query.shape[-1] ** -0.5), dtype=value.dtype) @ value


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "transposed": lambda x: x.T,
    "bias_gelu": lambda x, bias: ops.gelu(x + bias),
    "swiglu": lambda gate, x: ops.silu(gate) * x,
    "masked_softmax": lambda x, mask: ops.softmax(x * 0.125 + mask),
    "add_layer_norm": lambda x, y, weight, bias: ops.layer_norm(x + y, weight, bias),
    "scale_shift_relu": lambda x, scale, shift, y: ops.relu(x * scale + shift + y),
    "dense_gelu": lambda x, w, bias: ops.gelu(ops.linear(x, w, bias)),
    "rounded_attention": _rounded_attention,
}
_GRADIENTS = {"conv2d_data_gradient": 0, "conv2d_weight_gradient": 1}


def _workload(
    group: str, name: str, dtype: str, *shapes: tuple[int, ...], **attrs: Any
) -> Workload:
    specs = [Spec(shape, dtype) for shape in shapes]
    if name in _GRADIENTS:
        graph = vjp(trace(ops.conv2d, *specs, **attrs), wrt=[_GRADIENTS[name]])
    else:
        graph = trace(_FUNCTIONS.get(name) or getattr(ops, name), *specs, **attrs)
    sizes = ", ".join(map(show_shape, shapes[:2]))
    options = "".join(f", {key}={value}" for key, value in attrs.items())
    return Workload(f"{name} {dtype} {sizes}{options}", graph, name, attrs, group)


def _network(name: str, spec: Spec) -> Workload:
    weights = Weights(np.asarray)
    graph = trace(lambda x: NETWORKS[name](ops, weights, x), spec)
    return Workload(_title(name, spec), graph, name, group="Models", weights=weights.entries)


def _title(name: str, spec: Spec) -> str:
    return f"{name} float32 {show_shape(spec.shape)}"


def _products(group: str, dtype: str, *sizes: tuple[int, int, int]) -> list[Workload]:
    return [_workload(group, "matmul", dtype, (m, k), (k, n)) for m, k, n in sizes]


def workloads() -> list[Workload]:
    """What is bound by memory is several times larger than any GPU's cache."""
    fused = functools.partial(_workload, "Fused, bound by memory")
    single = functools.partial(_workload, "One operator, bound by memory")
    other = functools.partial(_workload, "Convolutions and layers")
    attention = functools.partial(_workload, "Attention")
    short, long = [(8, 12, 512, 64)] * 3, [(2, 16, 2048, 128)] * 3
    rows, images = (32768, 1024), (64, 256, 56, 56)
    return [
        fused("bias_gelu", "float32", (8192, 4096), (4096,)),
        fused("swiglu", "float32", (8192, 4096), (8192, 4096)),
        fused("swiglu", "float16", (16384, 4096), (16384, 4096)),
        fused("masked_softmax", "float32", (128, 512, 512), (128, 1, 512)),
        fused("add_layer_norm", "float32", rows, rows, (1024,), (1024,)),
        fused("add_layer_norm", "bfloat16", (65536, 768), (65536, 768), (768,), (768,)),
        fused("scale_shift_relu", "float32", images, (256, 1, 1), (256, 1, 1), images),
        single("softmax", "float32", (8192, 4096)),
        single("layer_norm", "float32", rows, (1024,), (1024,)),
        single("sum", "float32", (8192, 8192), axis=1),
        single("sum", "float32", (8192, 8192), axis=0),
        single("transposed", "float32", (8192, 4096)),
        single("max_pool2d", "float32", (64, 64, 112, 112), kernel_size=3, stride=2, padding=1),
        single("conv2d", "float32", images, (256, 1, 3, 3), padding=1, groups=256),
        single("matmul", "float32", (1, 8192), (8192, 8192)),
        single("matmul", "float16", (16384, 8192), (8192, 1)),
        *_products(
            "float32 products",
            "float32",
            *((n, n, n) for n in (4096, 2048, 1024)),
            (8192, 768, 3072),
            (1999, 1001, 1503),
            (256, 16384, 256),
        ),
        _workload("float32 products", "matmul", "float32", (96, 512, 64), (96, 64, 512)),
        *_products(
            "16-bit products", "float16", (4096, 4096, 4096), (2048, 2048, 2048), (8192, 768, 3072)
        ),
        *_products("16-bit products", "bfloat16", (4096, 4096, 4096)),
        other("dense_gelu", "float32", (4096, 768), (3072, 768), (3072,)),
        other("conv2d", "float32", (32, 128, 28, 28), (128, 128, 3, 3), padding=1),
        other("conv2d", "float32", (32, 256, 56, 56), (64, 256, 1, 1)),
        other("conv2d", "float32", (32, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
        other("conv2d", "float16", (32, 128, 28, 28), (128, 128, 3, 3), padding=1),
        other("conv2d_data_gradient", "float32", (32, 128, 28, 28), (128, 128, 3, 3), padding=1),
        other("conv2d_weight_gradient", "float32", (32, 128, 28, 28), (128, 128, 3, 3), padding=1),
        attention("scaled_dot_product_attention", "float32", *short),
        attention("scaled_dot_product_attention", "float32", *long, is_causal=True),
        *(
            attention(name, "float16", *shapes)
            for name in ("rounded_attention", "scaled_dot_product_attention")
            for shapes in (short, long)
        ),
    ]


def standard_tasks(machine: Machine, only: str, options: SearchOptions) -> list[Task]:
    """`only` is a pattern for "check <operator>", "knobs <probe>" and "bench <workload>", and for
    the same after "hopper"."""

    def wanted(name: str) -> bool:
        return fnmatch.fnmatchcase(name.lower(), f"*{only.strip().lower()}*")

    tasks: list[Task] = [
        functools.partial(planning.operator_checks, op=op)
        for op in built_in().values()
        if wanted(f"check {op.name}")
    ]
    tasks += _checks(machine, wanted, options.seed)
    chosen = [workload for workload in workloads() if wanted(f"bench {workload.name}")]
    tasks += workload_tasks(chosen, machine, options)
    # Models are timed with the records at hand, as their kernels are too many to tune here.
    tasks += workload_tasks(_models(wanted), machine, options._replace(trials=0))
    if isinstance(machine.target, Gpu) and machine.target.is_hopper:
        tasks += _hopper_tasks(machine, lambda name: wanted(f"hopper {name}"), options)
    if not tasks:
        raise BadValue(f"nothing in the standard bundle matches --only {only!r}")
    return tasks


def _checks(machine: Machine, wanted: Callable[[str], bool], seed: int) -> list[Task]:
    tasks = [
        one_job(planning.graph_check, name, graph, [random_case(graph)])
        for name, build in networks().items()
        if wanted(f"check {name}") and (graph := build())
    ]
    return tasks + [
        functools.partial(planning.knob_checks, kernel=call.kernel, count=_SAMPLED_KNOBS, seed=seed)
        for name, probe in PROBES.items()
        if wanted(f"knobs {name}")
        for call in plan_for(probe(), machine).calls
    ]


def _models(wanted: Callable[[str], bool]) -> list[Workload]:
    return [_network(name, spec) for name, spec in _MODELS if wanted(f"bench {_title(name, spec)}")]


def _hopper_tasks(
    machine: Machine, wanted: Callable[[str], bool], options: SearchOptions
) -> list[Task]:
    """The templates that wait for a card, with their default knobs. They give no records."""
    untried = replace(machine, untried=True)

    def is_affected(workload: Workload) -> bool:
        kernels = (call.kernel for call in plan_for(workload.graph, untried).calls)
        return any(isinstance(default_schedule(k, untried).template, FOR_HOPPER) for k in kernels)

    def on_untried(task: Task, payload: Payload) -> list[Entry]:
        jobs = task(replace(payload, machine=untried))
        named = {"group": "With wgmma", "tuned_by": None}
        return [job | named | {"name": f"hopper: {job['name']}"} for job in jobs]

    chosen = [workload for workload in workloads() if wanted(f"bench {workload.name}")]
    tasks = _checks(untried, wanted, options.seed) + [
        one_job(planning.benchmark, workload, None)
        for workload in filter(is_affected, [*chosen, *_models(wanted)])
        if options.benchmark
    ]
    return [functools.partial(on_untried, task) for task in tasks]
