"""Takes a scheduled PrimFunc through TVM's passes and its CUDA code generator, to phases.

Each kernel that TVM writes becomes a device function that one of ours calls. Our launches have one
axis and only dynamic shared memory, so its indices and its shared arrays are worked out from those.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import ir, tirx

from tvmops.core.errors import Unsupported
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Stage, buffer
from tvmops.ir.scalar import const
from tvmops.ir.tvm_functions import nodes_in, spec_of_buffer
from tvmops.schedules.cuda.elementwise import CudaElementwise
from tvmops.schedules.cuda.work import SKELETONS, DeviceCode, gpu_of
from tvmops.schedules.template import Machine, Phase

MOST_THREADS, MOST_SHARED_BYTES = 1024, 48 << 10
"""Of a block. With more shared memory, TVM's own builds fail too."""
_SKIPPED = ["tirx.MakePackedAPI", "tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize"]
_DEFINITION = re.compile(
    r'extern "C" __global__ void (?:__launch_bounds__\([^)]*\) )?\w+\(([^;{]*)\) \{'
)
_SHARED = re.compile(
    r"(extern )?__shared__ (?:(?:alignas|__align__)\(\d+\) )?([\w ]+) (\w+)\[(\d*)\];"
)
_ALIGNMENT = 64


def target_of(machine: Machine) -> Any:
    """The plain architecture, as a letter after it would turn some of TVM's rules off."""
    limits = {
        "max_threads_per_block": MOST_THREADS,
        "max_shared_memory_per_block": MOST_SHARED_BYTES,
    }
    arch = gpu_of(machine).arch.rstrip("af")
    return tvm.target.Target({"kind": "cuda", "arch": arch, **limits}, host="llvm")


def as_phases(
    function: Any,
    buffers: Sequence[Tensor],
    writes: Tensor,
    machine: Machine,
    contracts: bool = False,
) -> list[Phase]:
    """`buffers` stand for its parameters. Every phase takes them all, so none moves alone."""
    target, (lower, _, finalize) = target_of(machine), tirx.get_tir_pipeline("s_tir")
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    with tvm.transform.PassContext(disabled_pass=_SKIPPED):
        module = lower(tirx.transform.BindTarget(target)(module))
    owners, phases, launches = dict(zip(module["main"].params, buffers, strict=True)), [], []
    for statement in tirx.stmt_list(module["main"].body):
        if isinstance(statement, tirx.AllocBuffer):
            spec = spec_of_buffer(statement.buffer)
            owners[statement.buffer] = made = buffer(f"held{len(owners)}", spec.size, spec.dtype)
            phases.append(_making(made, machine))
        elif isinstance(statement, tirx.DeclBuffer):
            owners[statement.buffer] = _owner(statement, owners)
        elif isinstance(statement, tirx.Evaluate) and isinstance(statement.value, ir.Call):
            launches.append(statement.value)
        elif not isinstance(statement, tirx.Evaluate):
            raise Unsupported("it has a loop or a test outside its threads; bind its outer loops")
    taken = tuple(dict.fromkeys(owners.values()))
    for launch in launches:
        name, *arguments = launch.args
        device = module[name.value]
        count, tags = len(device.params), device.attrs["tirx.kernel_launch_params"]
        places = [taken.index(_owner(argument, owners)) for argument in arguments[:count]]
        extents = {str(tag): int(n) for tag, n in zip(tags, arguments[count:], strict=True)}
        generated = tvm.target.codegen.build_module(
            finalize()(tvm.IRModule({name.value: device})), target
        )
        text, blocks, shared, threads = _wrapped(
            generated.inspect_source(), places, len(taken), extents
        )
        phases.append(
            Phase(DeviceCode("tvm", text, contracts), taken, writes, blocks, shared, threads)
        )
    return phases


def _owner(user: Any, owners: Mapping[Any, Tensor]) -> Tensor:
    for variable in nodes_in(user, ir.Var):
        if variable in owners:
            return owners[variable]
    raise Unsupported("a kernel of it takes a number from the host; compute that in its threads")


def _making(temporary: Tensor, machine: Machine) -> Phase:
    """A temporary exists from the phase that first writes it. This one writes one element."""
    first = buffer(temporary.name, 1, temporary.dtype)
    phase = CudaElementwise.phase_for(Stage(first, (1,), const(0, first.dtype)), machine)
    return replace(phase, buffers=(temporary,), writes=temporary)


def _wrapped(
    source: str, places: Sequence[int], count: int, extents: Mapping[str, int]
) -> tuple[str, int, int, int]:
    """Our kernel, and its blocks, bytes of shared memory and threads."""
    if (
        "wmma" in source
        or "asm" in source[(found := list(_DEFINITION.finditer(source))[-1]).end() :]
    ):
        raise Unsupported("tensor cores and inline PTX are for tvmops's own templates alone")
    body, shared = (
        source[found.end() :],
        -(-extents.get("tirx.use_dyn_shared_memory", 0) // _ALIGNMENT) * _ALIGNMENT,
    )
    for declaration in _SHARED.finditer(body):
        dynamic, kind, name, length = declaration.groups()
        start = 0 if dynamic else shared
        body = body.replace(
            declaration[0], f"{kind} *const {name} = ({kind} *)(shared_memory() + {start});"
        )
        shared += 0 if dynamic else -(-int(length) * _bytes_of(kind) // _ALIGNMENT) * _ALIGNMENT
    sizes = {
        index: [extents.get(f"{index}.{axis}", 1) for axis in "xyz"]
        for index in ("blockIdx", "threadIdx")
    }

    def worked_out(use: re.Match[str]) -> str:
        own, at = sizes[use[1]], "xyz".index(use[2])
        return f"({use[1]}.x / {math.prod(own[:at])}u % {own[at]}u)"

    blocks, threads = map(math.prod, sizes.values())
    if threads > MOST_THREADS or shared > MOST_SHARED_BYTES:
        raise Unsupported(
            f"a block has {threads} threads and {shared} bytes of shared memory, and may have "
            f"{MOST_THREADS} and {MOST_SHARED_BYTES}"
        )
    kinds = [parameter.rpartition("*")[0].strip() for parameter in found[1].split(",") if places]
    text = (
        (SKELETONS / "tvm_phase.cu.in")
        .read_text()
        .format(
            parameters=found[1],
            body=re.sub(r"\b(blockIdx|threadIdx)\.([xyz])", worked_out, body).rstrip(),
            arguments=", ".join(
                f"({kind} *)at[{n}]" for kind, n in zip(kinds, places, strict=True)
            ),
            count=count,
            threads=threads,
        )
    )
    return text, blocks, shared, threads


def _bytes_of(kind: str) -> int:
    """Of one of the element types that TVM writes, such as `float4`."""
    name, lanes = re.findall(r"^(.*?)([1-4]?)$", kind.replace("bfloat16", "half"))[0]
    widths = {"char": 1, "bool": 1, "short": 2, "half": 2, "double": 8, "long": 8, "64": 8}
    return next((n for word, n in widths.items() if word in name), 4) * int(lanes or 1)
