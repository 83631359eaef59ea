"""Keeps what the benchmarks of tuning measure, and makes their tables for `report.py`."""

import json
import statistics
from pathlib import Path

from measuring.timing import markdown_table
from published.results import replace_text

from tvmops.cli.output import duration

HERE = Path(__file__).parent
METASCHEDULE = HERE / "published/tuning_metaschedule.json"
SEARCH = HERE / "published/tuning_search.json"
TIE = 1.01


def read(path):
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def save(path, name, row):
    """A kernel's row replaces its last one. Each has a line, so that a diff stays readable."""
    rows = (read(path) | {name: row}).items()
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rows)
    replace_text(path, f"{{\n{lines}\n}}\n")


def metaschedule_table(rows):
    lines, sooner = [], []
    for name, row in rows.items():
        there = next((step for step in row["steps"] if step["speed"] >= 1), None)
        sooner.append(row["reached"] / there["seconds"] if there else 0)
        tuned = row["steps"][1]
        lines.append(
            [
                name,
                duration(row["microseconds"]),
                f"{row['reached']:.0f} s of {row['seconds']:.0f} s",
                f"{there['seconds']:.1f} s, {there['trials']} trials" if there else "not reached",
                f"{sooner[-1]:.{0 if sooner[-1] >= 10 else 1}f}x" if there else "-",
                f"{row['steps'][0]['speed']:.2f}x",
                f"{tuned['speed']:.2f}x after {tuned['seconds']:.0f} s",
            ]
        )
    headings = ["Kernel", "MetaSchedule's best", "It got there at", "tvmops got there at", "Sooner"]
    table = markdown_table([*headings, "Speed untuned", "Speed tuned"], lines)
    caption = f"`python benchmarks/tuning_metaschedule.py`, {_conditions(rows)} for MetaSchedule:"
    return f"{caption}\n\n{table}"


def search_table(rows):
    def cells(name, runs):
        means = [statistics.geometric_mean(run[arm] for run in runs) for arm in ("model", "random")]
        won = sum(run["model"] * TIE < run["random"] for run in runs)
        lost = sum(run["random"] * TIE < run["model"] for run in runs)
        score = f"{won}, {len(runs) - won - lost}, {lost}"
        return [name, *(f"{mean:.3f}" for mean in means), f"{means[1] / means[0]:.3f}x", score]

    runs = [run for row in rows.values() for run in row["runs"]]
    kept = [{arm: min(run[arm], 1) for arm in ("model", "random")} for run in runs]
    lines = [cells(name, row["runs"]) for name, row in rows.items()]
    lines += [cells("All", runs), cells("All, keeping the default where it is faster", kept)]
    headings = ["Kernel", "XGBoost", "Random", "XGBoost's gain", "Seeds won, tied, lost"]
    caption = f"`python benchmarks/tuning_search.py`, {_conditions(rows)} for each search:"
    return f"{caption}\n\n{markdown_table(headings, lines)}"


def blocks():
    """The text of each generated block, by its name."""
    tables = {"metaschedule": (metaschedule_table, METASCHEDULE), "search": (search_table, SEARCH)}
    return {name: table(read(path)) for name, (table, path) in tables.items() if path.exists()}


def _conditions(rows):
    settings = (
        f"on `{row['target']}` with threads={row['threads']}, and {row['trials']} trials"
        for row in rows.values()
    )
    return "; ".join(dict.fromkeys(settings))
