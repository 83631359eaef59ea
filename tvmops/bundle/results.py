"""Reads the file that a bundle's script wrote, and turns its winners into records."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tvmops.bundle.runner import FORMAT
from tvmops.core.errors import BadFile, BadValue
from tvmops.records.record import Record
from tvmops.schedules.template import Template

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class _Version(msgspec.Struct):
    format: int


class Header(msgspec.Struct, frozen=True):
    target: str
    threads: Annotated[int, msgspec.Meta(ge=1)]
    simulated: bool
    tvm: str
    device: str
    copy_bandwidth: _Positive | None
    jobs: int


class KernelName(msgspec.Struct, frozen=True):
    key: str
    template: str
    version: int


class BundleStep(msgspec.Struct, frozen=True):
    """One candidate's trial, or a job's final measurement. `seconds` are the default's, the best's
    and the peer's. `speedups` are those of the first two over the peer."""

    kind: Literal["check", "tune", "bench"]
    name: str
    job: int
    candidate: int
    outcome: Literal["passed", "wrong", "failed"]
    kernel: KernelName | None = None
    detail: str = ""
    knobs: dict[str, Any] | None = None
    error: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    ratio: _Positive | None = None
    complete: bool = False
    winner: int | None = None
    packed_kernel: str | msgspec.UnsetType = msgspec.UNSET
    """Beside a winner, for its record's `kernel`. Format 1 does not require it."""
    seconds: Annotated[list[_Positive], msgspec.Meta(min_length=2, max_length=3)] | None = None
    speedups: tuple[_Positive | None, _Positive] | None = None
    """The first is taken out of a published file once the default has changed."""
    torch: str | None = None
    group: str = ""
    flops: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Results:
    """Of a step that a later run repeated, `steps` has the last."""

    header: Header
    steps: list[BundleStep]

    def measured(self, kind: str) -> list[BundleStep]:
        """A simulation has no times, whatever the file says."""
        simulated = self.header.simulated or self.header.target.startswith("cuda-sim")
        return [s for s in self.steps if s.kind == kind and s.seconds and not simulated]

    def records(self) -> list[Record]:
        return [
            Record(
                workload=step.name,
                key=step.kernel.key,
                target=self.header.target,
                threads=self.header.threads,
                template=step.kernel.template,
                template_version=step.kernel.version,
                knobs=step.knobs,
                microseconds=float(f"{step.seconds[1] * 1e6:.4g}"),
                error=float(f"{step.error:.2g}"),
                tvm=self.header.tvm,
                kernel=step.packed_kernel,
            )
            for step in self.measured("tune")
            if step.kernel and step.seconds and step.knobs is not None and step.outcome == "passed"
        ]


def read_results(path: Path) -> Results:
    try:
        lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise BadValue(f"{path} is empty; run the bundle's run.py first")
    number, line = numbered[0]
    try:
        if (version := msgspec.json.decode(line, type=_Version).format) != FORMAT:
            raise BadValue(
                f"{path} has format {version}, but this tvmops reads {FORMAT}; upgrade it"
            )
        header, steps = msgspec.json.decode(line, type=Header), {}
        for number, line in numbered[1:]:  # noqa: B007
            step = msgspec.json.decode(line, type=BundleStep)
            steps[step.job, step.candidate] = step
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadValue(f"{path}, line {number}: not a bundle's result ({error})") from None
    return Results(header, list(steps.values()))


def steps_of(template: Template, steps: Iterable[BundleStep]) -> list[BundleStep]:
    """Those that tried this template on its kernel, with knobs of its own version."""
    own = []
    for step in steps:
        name, knobs = step.kernel, step.knobs or {}
        if name and (name.key, name.template) == (template.kernel.key, template.name):
            if name.version in template.migrates:
                knobs = template.migrated(knobs, name.version)
            if name.version in (template.version, *template.migrates) and template.accepts(knobs):
                own.append(msgspec.structs.replace(step, knobs=knobs))
    return own


def past_trials(paths: list[Path], target: str, threads: int) -> list[BundleStep]:
    steps = []
    for path in paths:
        results = read_results(path.expanduser())
        if (found := (results.header.target, results.header.threads)) != (target, threads):
            raise BadValue(
                f"{path} was measured on {found[0]} with threads={found[1]}, so it says nothing "
                f"about {target} with threads={threads}"
            )
        steps += [step for step in results.steps if step.kind == "tune"]
    return steps
