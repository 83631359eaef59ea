"""The plots of a page. Kernels come slowest first, and are numbered as in its table."""

import itertools
import math
from collections.abc import Mapping, Sequence

from markupsafe import Markup
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from tvmops.core.roofline import Peaks
from tvmops.reports.svg import plotting
from tvmops.reports.text import duration, figure, shortened, time_unit
from tvmops.tune.results import KernelResult, Step

MOST_BARS = 15
_OURS, _OTHER, _INK = "#1d6fb8", "#b4bec9", "#1f2933"
_LABEL_COLUMNS, _COLUMN_INCHES = 50, 0.07


def progress(curve: Sequence[Step]) -> Markup:
    unit, scale = time_unit(max(step.best for step in curve))
    trials, times = [step.trials for step in curve], [step.best / scale for step in curve]
    with plotting("Best time against trials", 2.4) as plot:
        axes = plot.axes
        axes.axhline(times[0], color=_OTHER, linestyle="--", label="default schedules")
        axes.step(trials, times, where="post", color=_OURS, linewidth=2, label="best so far")
        for step, time in zip(curve, times):
            (dot,) = axes.plot(step.trials, time, "o", color=_OURS, markersize=4, clip_on=False)
            plot.tip(dot, f"{duration(step.best)} at trial {step.trials}, {step.seconds:.0f} s in")
        axes.set(xlabel="trials", ylabel=f"time of the graph ({unit})")
        margin = max(max(times) - min(times), 0.1 * max(times)) / 4 or 1
        axes.set_xlim(0, max(trials[-1], 1))
        axes.set_ylim(max(min(times) - margin, 0), max(times) + margin)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        plot.legend()
        return plot.svg()


def kernel_times(kernels: Sequence[KernelResult]) -> Markup:
    shown = kernels[:MOST_BARS]
    series = [("after", _OURS, [kernel.total_after for kernel in shown])]
    if any(kernel.before for kernel in shown):
        series.insert(0, ("before", _OTHER, [kernel.total_before for kernel in shown]))
    unit, scale = time_unit(longest := max(time for _, _, times in series for time in times))
    # The mark keeps the number at the right of a name that is written from right to left.
    names = [f"{shortened(kernel.workload, _LABEL_COLUMNS)}\u200e" for kernel in shown]
    labels = [f"{name} {number:>2}" for number, name in enumerate(names, 1)]
    columns = min(max(len(k.workload.encode(errors="replace")) for k in shown), _LABEL_COLUMNS)
    height = len(shown) * (0.14 + 0.13 * len(series)) + 0.1
    with plotting("Time in each kernel", height, (columns + 6) * _COLUMN_INCHES) as plot:
        axes, thickness = plot.axes, 0.76 / len(series)
        for n, (name, color, times) in enumerate(series):
            rows = [row + (n - (len(series) - 1) / 2) * thickness for row in range(len(shown))]
            bars = axes.barh(rows, [t / scale for t in times], thickness, color=color, label=name)
            axes.bar_label(bars, [duration(time or None) for time in times], padding=3, size=8)
            for bar, kernel in zip(bars, shown):
                plot.tip(bar, kernel.workload)
        axes.set_yticks(range(len(shown)), labels, family="monospace", size=8, color=_INK)
        axes.set(xlim=(0, 1.12 * longest / scale or 1), ylim=(len(shown) - 0.4, -0.6))
        axes.set_xlabel(f"time in one run of the graph ({unit})")
        axes.yaxis.grid(False)
        if len(series) > 1:
            plot.legend()
        return plot.svg()


def roofline(kernels: Sequence[KernelResult], peaks: Peaks | None) -> Markup | None:
    """Nothing if no kernel both computes and was timed."""
    points = [
        (number, k, k.flops / k.bytes, k.flops / time / 1e3)
        for number, k in enumerate(kernels, 1)
        if k.flops and k.bytes and (time := k.after or k.before)
    ]
    if not points:
        return None
    xs, ys = [x for *_, x, _ in points], [y for *_, y in points]
    ys += [k.flops / k.before / 1e3 for _, k, _, _ in points if k.before]
    whole = sum(kernel.total_after for kernel in kernels) or 1
    with plotting("Roofline", 3.6) as plot:
        axes = plot.axes
        if peaks:
            top, slope = peaks.flops_per_second / 1e9, peaks.bytes_per_second / 1e9
            xs, ys = [*xs, top / slope / 4, top / slope * 2], [*ys, top, slope * min(xs), top / 4]
            label = f"roof: {figure(slope)} GB/s and {figure(top)} GFLOP/s"
            corners = [min(xs) / 2, top / slope, max(xs) * 2]
            axes.plot(corners, [slope * corners[0], top, top], color=_INK, label=label)
        # The slowest are drawn last, and so on top.
        for number, kernel, x, y in reversed(points):
            size = 5 + 13 * math.sqrt(kernel.total_after / whole)
            if kernel.before and kernel.after and number <= MOST_BARS:
                start = kernel.flops / kernel.before / 1e3
                axes.plot([x, x], [start, y], color=_OTHER, linewidth=1)
                axes.plot(x, start, "o", color=_OTHER, markersize=4)
            (dot,) = axes.plot(x, y, "o", color=_OURS, markersize=size, mec="white", zorder=3)
            dot.set_alpha(0.9 if number <= MOST_BARS else 0.35)
            plot.tip(dot, f"{number}: {kernel.workload}, {figure(y)} GFLOP/s")
        if any(kernel.before for kernel in kernels):
            axes.plot([], [], "o", color=_OTHER, label="before")
            axes.plot([], [], "o", color=_OURS, label="after")
        axes.set(xscale="log", yscale="log", xlabel="operations for each byte", ylabel="GFLOP/s")
        axes.set(xlim=(min(xs) / 2, max(xs) * 2), ylim=(min(ys) / 2, max(ys) * 2))
        for axis, values in ((axes.xaxis, xs), (axes.yaxis, ys)):
            narrow = max(values) < 300 * min(values)
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: figure(value)))
            axis.set_minor_locator(NullLocator())
        taken: list[Sequence[float]] = []
        for number, kernel, x, y in points:
            place = tuple(axes.transData.transform((x, y)))
            if number <= MOST_BARS and all(math.dist(place, other) > 24 for other in taken):
                offset = 4 + 6.5 * math.sqrt(kernel.total_after / whole), -3
                axes.annotate(
                    str(number), (x, y), offset, textcoords="offset points", weight="bold"
                )
                taken.append(place)
        if axes.get_legend_handles_labels()[0]:
            plot.legend()
        return plot.svg()


def peers(quartiles: Mapping[str, Sequence[float]]) -> Markup:
    """Of each candidate, tvmops first, the three quartiles of its time."""
    unit, scale = time_unit(longest := max(itertools.chain(*quartiles.values())))
    with plotting("Time of each candidate", 0.42 * len(quartiles), 1.2) as plot:
        axes = plot.axes
        for row, (lower, median, upper) in enumerate(quartiles.values()):
            spread = [[max(median - lower, 0) / scale], [max(upper - median, 0) / scale]]
            color = _OTHER if row else _OURS
            bar = axes.barh(row, median / scale, 0.6, xerr=spread, color=color, capsize=3)
            axes.bar_label(bar, [duration(median)], padding=6)
        axes.set_yticks(range(len(quartiles)), list(quartiles), color=_INK)
        axes.set(xlim=(0, 1.12 * longest / scale), ylim=(len(quartiles) - 0.5, -0.5))
        axes.set_xlabel(f"time of a call ({unit})")
        axes.yaxis.grid(False)
        return plot.svg()
