"""Writes the tables and the chart of the docs from the benchmark's JSON file.

python benchmarks/report.py [RESULTS]
"""

import argparse
import re
from pathlib import Path

import msgspec
from cases.selection import all_cases
from cases.workloads import UNTUNED_GROUPS
from measuring.timing import THREADS
from published import chart, results
from published.goals import goals

import tvmops
from tvmops.cli.output import duration
from tvmops.core.cache import digest

ROOT = Path(__file__).parent.parent
PAGES, CHART = ("README.md", "docs/performance.md"), "docs/performance.svg"
HEADLINE_CHART, _HEADLINE_GROUPS = "docs/headline.svg", ("models", "onnx", "training")
_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_TITLES = {
    "models": "Models",
    "onnx": "ONNX files, untuned",
    "training": "Training steps",
    "operators": "Operators",
    "random": "Random shapes, untuned",
}


def _table(heading, rows):
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in [heading, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(heading), *lines[1:]])


def _threads(count):
    return f"{count} thread" + "s" * (count > 1)


def _name(row):
    return f"{row.name} ({row.note})" if row.note else row.name


def _speed(speed):
    if speed is None:
        return "-"
    figure = f"**{speed.ratio:.2f}x**" if speed.ratio < 1 else f"{speed.ratio:.2f}x"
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


def _goals(measured):
    def verdict(goal, threads):
        if goal.threads not in (None, threads):
            return "-"
        if (figure := goal.judge(measured.rows, threads)) is None:
            return "not measured"
        return f"{goal.style.format(figure)}, {'met' if goal.is_met(figure) else '**missed**'}"

    rows = [
        [
            goal.title,
            "at most " * goal.at_most + goal.style.format(goal.bar),
            *(verdict(goal, threads) for threads in THREADS),
        ]
        for goal in goals(all_cases(seed=measured.seed))
    ]
    return _table(["What", "Goal", *map(_threads, THREADS)], rows)


def _rows(group, rows):
    builds = ["untuned"] if group in UNTUNED_GROUPS else ["untuned", "tuned"]
    products = dict.fromkeys(product for row in rows for product in row.untuned.over)
    products = list(products) if group in ("models", "onnx", "training") else []
    heading = ["Case", "Threads", "Fastest peer", "Its time", *map(str.title, builds)]
    # The roofline knows neither the rounds of a loop nor the peak of integer instructions.
    bounded = group != "onnx"
    heading += ["Roofline"] * bounded
    lines = []
    for row in rows:
        best = row.tuned or row.untuned
        cells = [_name(row), row.threads, row.fastest]
        cells += [duration(row.peer_seconds[row.fastest] * 1e6).replace("us", "µs")]
        cells += [_speed(getattr(row, build)) for build in builds]
        cells += [f"{best.roofline:.0%}"] * bounded
        lines.append(cells + [f"{best.over[p]:.2f}x" if p in best.over else "-" for p in products])
    notes = [
        f"- On {_threads(count)}: {results.means([r for r in rows if r.threads == count])}."
        for count in sorted({row.threads for row in rows})
    ]
    if bare := sum(row.tuned is not None and not row.tuned_kernels for row in rows):
        notes.append(f"- {bare} of the rows have no records, so their tuned build is the untuned.")
    notes += dict.fromkeys(
        f"- {row.name} ran without {peer}: {reason}."
        for row in rows
        for peer, reason in row.left_out.items()
    )
    return _table(heading + [f"Over {p}" for p in products], lines) + "\n\n" + "\n".join(notes)


def _memory(rows):
    products, parts = ("tvmops", "ONNX Runtime"), ("running", "loading", "process")
    lines = [
        [row.name, row.threads]
        + [" / ".join(f"{getattr(row.memory[p], x) / 2**20:.0f}" for p in products) for x in parts]
        for row in rows
        if row.memory
    ]
    return _table(["Model", "Threads", "Running", "Loading", "Whole process"], lines)


def _headline(groups, measured):
    def means(rows):
        split = ([row for row in rows if row.threads == count] for count in THREADS)
        build = "tuned" if all(row.tuned for row in rows) else "untuned"
        return [f"{results.geometric_mean(own, build):.2f}x" if own else "-" for own in split]

    lines = [
        [name, *means([row for row in groups["models"] if _name(row) == name])]
        for name in dict.fromkeys(map(_name, groups["models"]))
    ]
    for group, rows in groups.items():
        if rows and group != "models":
            count = len({row.name for row in rows})
            lines.append([f"{_TITLES[group]}: geometric mean of {count}", *means(rows)])
    return _table([f"On `{measured.machine['target']}`", *map(_threads, THREADS)], lines)


def _on_avx2(measured):
    """The models and the training steps in full, and of the operators only the losses."""
    groups = grouped(measured)
    losses = [row for row in groups["operators"] if row.tuned.ratio < 1]
    means = (
        f"On {_threads(count)}, the operators have a {results.means(own)}."
        for count in THREADS
        if (own := [row for row in groups["operators"] if row.threads == count])
    )
    lost = _rows("operators", losses).partition("\n\n")[0]
    tables = [_rows(group, groups[group]) for group in ("models", "training")]
    tables.insert(1, _memory(groups["models"]))
    return "\n\n".join([_machine(measured), *tables, "\n".join([*means, "These lose:"]), lost])


def blocks(measured):
    """The text of each generated block, by its name."""
    groups = grouped(measured)
    texts = {group: _rows(group, rows) for group, rows in groups.items() if rows}
    if "random" in texts:
        texts["random"] += f"\n- The seed is {measured.seed}."
    if results.AVX2.exists():
        texts["avx2"] = _on_avx2(results.read(results.AVX2))
    return texts | {
        "machine": _machine(measured),
        "goals": _goals(measured),
        "chart": f"![Each case's speed over its fastest peer]({Path(CHART).name})",
        "memory": _memory(groups["models"]),
        "headline": _headline(groups, measured),
    }


def filled(page, texts, keep=False):
    """A block that has no text is left empty, or with `keep` as it is."""

    def block(match):
        if keep and match[2] not in texts:
            return match[0]
        return match[1] + (f"\n{texts[match[2]]}\n\n" if match[2] in texts else "") + match[3]

    return _BLOCK.sub(block, page)


def fingerprint(measured):
    """The chart carries it, since its own bytes change with Matplotlib's version."""
    return f"results {digest(msgspec.json.encode(measured))}"


def write_docs(measured, root=ROOT):
    texts, rows = blocks(measured), grouped(measured)
    for name, shown in ((CHART, _TITLES), (HEADLINE_CHART, _HEADLINE_GROUPS)):
        groups = {_TITLES[group]: rows[group] for group in shown if rows[group]}
        draft = (root / name).with_suffix(".draft.svg")
        if groups:
            chart.draw(groups, draft, {"Date": None, "Description": fingerprint(measured)})
            draft.replace(root / name)
    for page in (root / name for name in PAGES):
        draft = page.with_suffix(".draft")
        draft.write_text(filled(page.read_text("utf-8"), texts), "utf-8")
        draft.replace(page)
    return texts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="?", type=Path, default=results.PUBLISHED)
    try:
        print(write_docs(results.read(parser.parse_args().results))["goals"])
    except tvmops.Error as error:
        parser.exit(2, f"{error}\n")
