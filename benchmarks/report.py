"""Writes the tables and the charts of the docs from the published results.

python benchmarks/report.py [RESULTS]
"""

import argparse
import re
from pathlib import Path

import msgspec
import tuning_results
from cases.selection import all_cases
from cases.workloads import UNTUNED_GROUPS
from measuring.timing import THREADS, markdown_table
from published import chart, results

import tvmops
from tvmops.cli.output import duration
from tvmops.core.cache import digest

ROOT = Path(__file__).parent.parent
PAGES = "README.md", "docs/performance.md", "docs/benchmarks.md"
CHARTS = {
    "docs/headline.svg": ("models", "onnx", "training"),
    "docs/performance.svg": ("operators", "random"),
}
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TITLES = {
    "models": "Models",
    "onnx": "ONNX files, untuned",
    "training": "Training steps",
    "operators": "Operators",
    "random": "Random shapes, untuned",
}
_ANCHORS = {
    group: title.partition(",")[0].lower().replace(" ", "-") for group, title in _TITLES.items()
}
_UNMEASURED = "These figures have not been measured."


def _threads(count):
    return f"{count} thread" + "s" * (count > 1)


def _name(row):
    return f"{row.name} ({row.note})" if row.note else row.name


def _loses(speed):
    """A speed that is shown as 1.00x is level."""
    return round(speed.ratio, 2) < 1


def _speed(speed):
    if speed is None:
        return "-"
    figure = f"**{speed.ratio:.2f}x**" if _loses(speed) else f"{speed.ratio:.2f}x"
    return f"{figure} ({speed.lower_quartile:.2f}-{speed.upper_quartile:.2f})"


def grouped(measured):
    """The rows of each group, in the order of the cases. Those of bygone cases are dropped."""
    cases, rows = all_cases(seed=measured.seed), sorted(measured.rows, key=lambda row: row.threads)
    return {
        group: [r for case in cases[group] for r in rows if (r.group, r.name) == (group, case.name)]
        for group in _TITLES
    }


def _machine(measured):
    peaks = {row.threads: row.peaks for row in reversed(measured.rows)}
    limits = "; ".join(
        f"{own.flops_per_second / 1e9:.0f} GFLOP/s and {own.bytes_per_second / 1e9:.1f} GB/s "
        f"on {_threads(count)}"
        for count, own in sorted(peaks.items())
    )
    return (
        "Measured on {cpu} (`{target}`), against ONNX Runtime {onnxruntime},\n"
        "OpenVINO {openvino}, PyTorch {torch} and the OpenBLAS of NumPy {numpy}.\n"
        "The FMA peak and the memory bandwidth were {limits}."
    ).format(limits=limits, **measured.machine)


def _by_threads(rows):
    return [[row for row in rows if row.threads == count] for count in THREADS]


def _mean(rows, build):
    measured = rows and all(getattr(row, build) for row in rows)
    return f"{results.geometric_mean(rows, build):.2f}x" if measured else "-"


def _summary(groups):
    builds = "untuned", "tuned"
    lines = [
        [f"[{_TITLES[group]}](benchmarks.md#{_ANCHORS[group]})", len({row.name for row in rows})]
        + [_mean(own, build) for own in _by_threads(rows) for build in builds]
        for group, rows in groups.items()
        if rows
    ]
    columns = [f"{build.title()}, {_threads(count)}" for count in THREADS for build in builds]
    return markdown_table(["Group", "Cases", *columns], lines)


def _losses(rows):
    """A line for each case that loses on any count of threads, the worst first."""
    lost = sorted((row for row in rows if _loses(row.best)), key=lambda row: row.best.ratio)
    cases = {}
    for row in lost:
        cell = f"{row.best.ratio:.2f}x {row.fastest}"
        cases.setdefault((row.group, _name(row)), {})[row.threads] = cell
    total = len({(row.group, row.name) for row in rows})
    if not cases:
        return f"None of the {total} cases is slower than its fastest peer."
    lines = [
        [name + " (random shape)" * (group == "random"), *(cells.get(n, "-") for n in THREADS)]
        for (group, name), cells in cases.items()
    ]
    caption = f"These {len(cases)} of the {total} cases lose to a peer. A dash is no loss."
    return f"{caption}\n\n{markdown_table(['Case', *map(_threads, THREADS)], lines)}"


def _memory_summary(rows):
    def span(part):
        pairs = ((row.memory["tvmops"], row.memory["ONNX Runtime"]) for row in rows)
        ratios = [getattr(ours, part) / getattr(theirs, part) for ours, theirs in pairs]
        return f"{min(ratios):.2f} to {max(ratios):.2f}"

    return (
        f"A running model takes {span('running')} times the memory that it does in ONNX Runtime.\n"
        f"Loading it takes {span('loading')} times as much, "
        f"and the whole process {span('process')} times."
    )


def _rows(group, rows):
    builds = ["untuned"] if group in UNTUNED_GROUPS else ["untuned", "tuned"]
    products = dict.fromkeys(product for row in rows for product in row.untuned.over)
    products = list(products) if group in ("models", "onnx", "training") else []
    heading = ["Case", "Threads", "Fastest peer", "Its time", *map(str.title, builds)]
    bounded = any(row.roofline for row in rows)
    heading += ["Roofline"] * bounded
    lines = []
    for row in rows:
        best = row.best
        cells = [_name(row), row.threads, row.fastest]
        cells += [duration(row.peer_seconds[row.fastest] * 1e6).replace("us", "µs")]
        cells += [_speed(getattr(row, build)) for build in builds]
        cells += [f"{row.roofline:.0%}" if row.roofline else "-"] * bounded
        lines.append(cells + [f"{best.over[p]:.2f}x" if p in best.over else "-" for p in products])
    notes = []
    if bare := sum(row.tuned is not None and not row.tuned_kernels for row in rows):
        notes.append(f"- {bare} of the rows have no records, so their tuned build is the untuned.")
    notes += dict.fromkeys(
        f"- {row.name} ran without {peer}: {reason}."
        for row in rows
        for peer, reason in row.left_out.items()
    )
    table = markdown_table(heading + [f"Over {p}" for p in products], lines)
    return f"{table}\n\n" + "\n".join(notes) if notes else table


def _memory(rows):
    products, parts = ("tvmops", "ONNX Runtime"), ("running", "loading", "process")
    lines = [
        [row.name, row.threads]
        + [" / ".join(f"{getattr(row.memory[p], x) / 2**20:.0f}" for p in products) for x in parts]
        for row in rows
    ]
    return markdown_table(["Model", "Threads", "Running", "Loading", "Whole process"], lines)


def _headline(groups, measured):
    def means(rows):
        build = "tuned" if all(row.tuned for row in rows) else "untuned"
        return [_mean(own, build) for own in _by_threads(rows)]

    lines = [
        [name, *means([row for row in groups["models"] if _name(row) == name])]
        for name in dict.fromkeys(map(_name, groups["models"]))
    ]
    for group, rows in groups.items():
        if rows and group != "models":
            count = len({row.name for row in rows})
            lines.append([f"{_TITLES[group]}: geometric mean of {count}", *means(rows)])
    return markdown_table([f"On `{measured.machine['target']}`", *map(_threads, THREADS)], lines)


def blocks(measured):
    """The text of each generated block, by its name."""
    groups = grouped(measured)
    texts = {group: _rows(group, rows) for group, rows in groups.items() if rows}
    if "random" in texts:
        texts["random"] = f"The seed is {measured.seed}.\n\n{texts['random']}"
    if weighed := [row for row in groups["models"] if row.memory]:
        texts |= {"memory": _memory(weighed), "memory_summary": _memory_summary(weighed)}
    texts |= {path.stem: path.read_text("utf-8").strip() for path in results.TABLES.glob("*.md")}
    return (
        texts
        | tuning_results.blocks()
        | {
            "machine": _machine(measured),
            "summary": _summary(groups),
            "losses": _losses([row for rows in groups.values() for row in rows]),
            "headline": _headline(groups, measured),
        }
    )


def filled(page, texts):
    return _BLOCK.sub(lambda m: f"{m[1]}\n{texts.get(m[2], _UNMEASURED)}\n\n{m[3]}", page)


def fingerprint(measured):
    """A chart carries it, since its own bytes change with Matplotlib's version."""
    return f"results {digest(msgspec.json.encode(measured))}"


def write_charts(measured, root=ROOT):
    rows = grouped(measured)
    for name, shown in CHARTS.items():
        if groups := {_TITLES[group]: rows[group] for group in shown if rows[group]}:
            draft = (root / name).with_suffix(".draft.svg")
            chart.draw(groups, draft, {"Date": None, "Description": fingerprint(measured)})
            draft.replace(root / name)


def write_pages(measured, root=ROOT):
    texts = blocks(measured)
    for page in (root / name for name in PAGES):
        results.replace_text(page, filled(page.read_text("utf-8"), texts))
    return texts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="?", type=Path, default=results.PUBLISHED)
    try:
        measured = results.read(parser.parse_args().results)
        write_charts(measured)
        texts = write_pages(measured)
        print(texts["summary"], texts["losses"], sep="\n\n")
    except tvmops.Error as error:
        parser.exit(2, f"{error}\n")
