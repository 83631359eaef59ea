"""The HTML pages of `tune`, `bench` and `check`. Each is one file, with no script."""

import datetime
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

import tvmops
from tvmops.compiler.profiling import KernelProfile, bytes_moved
from tvmops.core.roofline import Peaks
from tvmops.harness.report import Result, status_of
from tvmops.reports import plots
from tvmops.reports.matrix import matrix_of
from tvmops.reports.roofline import Share, result_dtype, roofline_share
from tvmops.reports.text import duration, figure, shortened, showable
from tvmops.tune.results import KernelResult, TuneResult


def tune_page(work: str, result: TuneResult, peaks: Peaks | None) -> str:
    return _render(
        "tune",
        work,
        result=result,
        before=sum(kernel.total_before for kernel in result.kernels),
        progress=plots.progress(result.curve) if result.curve else None,
        **_of_kernels(result.kernels, peaks),
    )


def bench_page(
    work: str, result: Mapping[str, Any], profiles: Sequence[KernelProfile], peaks: Peaks | None
) -> str:
    """`result` is what `tvmops bench --json` prints."""
    quartiles = {name: list(own.values()) for name, own in result["microseconds"].items()}
    return _render(
        "bench",
        work,
        result=result,
        quartiles=quartiles,
        peers=plots.peers(quartiles),
        **_of_kernels(map(_profiled, profiles), peaks),
    )


def check_page(work: str, results: Sequence[Result]) -> str:
    return _render(
        "check",
        work,
        status=status_of(results),
        counts=Counter(result.status for result in results),
        matrix=matrix_of(results),
        failures=[result for result in results if result.status == "failed"],
        skips=Counter((r.target, r.detail) for r in results if r.status == "skipped"),
    )


def versus_page(work: str, target: str, comparison: object, causes: Mapping[str, str]) -> str:
    """`comparison` has the fields that `tvmops check --vs --json` prints."""
    return _render("check", work, "versus", target=target, comparison=comparison, causes=causes)


def _profiled(profile: KernelProfile) -> KernelResult:
    """It has had no trials, and so has no time `before`."""
    schedule, kernel = profile.schedule, profile.schedule.template.kernel
    return KernelResult(
        kernel.describe(),
        schedule.template.name,
        profile.calls,
        trials=0,
        after=(profile.seconds or 0) / profile.calls * 1e6 if profile.calls else None,
        outcome="default" if schedule.record is None else "tuned",
        knobs=schedule.knobs,
        flops=profile.sized.flops,
        bytes=bytes_moved(profile.sized),
    )


def _of_kernels(timed: Iterable[KernelResult], peaks: Peaks | None) -> dict[str, Any]:
    """A page numbers them from 1, the slowest first."""
    kernels = sorted(timed, key=lambda kernel: -(kernel.total_before or kernel.total_after))
    return {
        "kernels": kernels,
        "peaks": peaks,
        "shares": [_share(kernel, peaks) for kernel in kernels],
        "total": sum(kernel.total_after for kernel in kernels),
        "most_bars": plots.MOST_BARS,
        "bars": plots.kernel_times(kernels) if kernels else None,
        "roofline": plots.roofline(kernels, peaks),
    }


def _share(kernel: KernelResult, peaks: Peaks | None) -> Share:
    if not (peaks and kernel.after):
        return Share()
    work = kernel.flops, kernel.bytes, [kernel.template], result_dtype(kernel.workload)
    return roofline_share(peaks, kernel.after / 1e6, *work)


def _render(command: str, work: str, template: str = "", /, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalized,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=duration, figure=figure, shortened=shortened)
    now = datetime.datetime.now().astimezone()
    return environment.get_template(f"{template or command}.html").render(
        command=command, work=work, version=tvmops.__version__, now=now, **values
    )


def _finalized(value: object) -> object:
    return showable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
