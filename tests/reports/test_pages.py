"""The pages, as Chromium lays them out."""

import math
import random
from xml.etree import ElementTree

import matplotlib
import pytest
from browsing import inspected
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from tvmops.core.roofline import Peaks
from tvmops.harness.report import Result
from tvmops.reports.pages import bench_page, check_page, tune_page
from tvmops.reports.text import duration, shortened
from tvmops.tune.results import KernelResult, Step, TuneResult

NAMES = [
    "</text></title></svg><script>document.body.remove()</script>",
    r"costs $5 or $\frac{1}{",
    '"><img src=x> &amp; {{ 7 * 7 }}',
    "畳み込み свёртка التفاف",
    "W" * 5000,
    "nul\0 and \udcff",
]
PEAKS = Peaks(1.6e11, 2e10)


def tuning(names):
    rng, kernels = random.Random(0), []
    for n, name in enumerate(names):
        before, calls = 4000 / (n + 1), 1
        flops = int(before * 10 ** rng.uniform(3, 5)) * (n % 7 != 6)
        nbytes = int(before * 10 ** rng.uniform(2.5, 4))
        about = name, "contraction", calls, 8, before, before * rng.uniform(0.6, 1), 1.0, "tuned"
        kernels.append(KernelResult(*about, {"rows": 6, name: name}, None, flops, nbytes))
    total = sum(kernel.before for kernel in kernels)
    curve = tuple(Step(t, t / 4, total * share) for t, share in ((0, 1), (3, 0.9), (20, 0.8)))
    rng.shuffle(kernels)
    about = "llvm:haswell", 2, tuple(kernels), 20, {"timeout": 2}, 5.0, 0.25, names[0]
    return TuneResult(*about, curve)


def checks():
    results = [
        Result(subject, check, target, "tuned, 1 thread", "4x4 in float32", "passed")
        for subject in [f"operator{n}" for n in range(200)]
        for check in ("forward", "backward")
        for target in ("llvm", "cuda-sim")
    ]
    results += [Result("operator0", "", "cuda", "", "", "skipped", "there is no driver")]
    where = "forward", "cuda-sim", "default"
    return results + [Result(name, *where, name, "failed", name, name) for name in NAMES]


def pages():
    failed = KernelResult("relu", "elementwise", 1, 0, problem="it crashed")
    race = {"target": "llvm", "threads": 1, "kernels": 3, "tuned": 0, "speedup": 2.0}
    race |= {"error": math.inf, "tolerance": 1e-4}
    race["microseconds"] = {"tvmops": {1: 9, 2: 10, 3: 12}, "numpy": {1: 18, 2: 20, 3: 21}}
    many = [*NAMES, *(f"conv2d+add+relu float32[1x{n}x56x56] over 64x3x3" for n in range(194))]
    return {
        "one.html": tune_page("matmul", tuning(["matmul float32[128x768] over 768"]), PEAKS),
        "many.html": tune_page(NAMES[0], tuning(many), PEAKS),
        "roofless.html": tune_page(NAMES[4], tuning(NAMES[:2]), None),
        "untimed.html": tune_page("relu", TuneResult("llvm", 1, (failed,), 0, {}, 0, 0, ""), PEAKS),
        "race.html": bench_page("relu", race, (), None),
        "checks.html": check_page("all operators", checks()),
        "unchecked.html": check_page("relu", checks()[-7:-6]),
    }


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):  # a user's own
        written = pages()
    for name, page in written.items():
        (folder / name).write_text(page, "utf-8")
    return inspected(folder, [(name, width) for name in written for width in (1200, 400)])


def test_in_a_browser_pages_are_whole_legible_and_show_names_as_text(seen):
    for view, page in seen.items():
        assert not {"script", "img", "link", "iframe"} & set(page["tags"]), view
        faults = [page[key] for key in ("requests", "overflow", "cut", "colliding", "dangling")]
        assert faults == [0, 0, [], [], []], view
    wide = {name: page for (name, width), page in seen.items() if width == 1200}

    one, many = wide["one.html"], wide["many.html"]
    assert list(one["plots"]) == ["Best time against trials", "Time in each kernel", "Roofline"]
    assert "roof: 20 GB/s and 160 GFLOP/s" in one["plots"]["Roofline"]
    assert "3.6 ms at trial 3, 1 s in" in one["plots"]["Best time against trials"]
    assert [row[6] for row in one["rows"]] == ["4 ms"]
    assert len(many["rows"]) == 200 and "the slowest 15 of 200" in many["text"]
    assert [row[1] for row in many["rows"][:4]] == NAMES[:4]
    assert set(NAMES[:5]) <= set(many["plots"]["Time in each kernel"])
    assert f"{NAMES[1]}\u200e  2" in many["plots"]["Time in each kernel"]
    assert "No roof is drawn" in wide["roofless.html"]["text"]
    assert "it crashed" in wide["untimed.html"]["text"]

    race = wide["race.html"]
    assert "The outputs differ from numpy's" in race["text"]
    assert {"tvmops", "numpy", "10 µs", "20 µs"} <= set(race["plots"]["Time of each candidate"])

    matrix = wide["checks.html"]
    assert "6 of 806 checks failed" in matrix["text"] and "there is no driver" in matrix["text"]
    assert matrix["rows"][0] == [NAMES[0], "", "✗ forward", "\u2013 skipped"]
    assert matrix["rows"][6][:2] == ["operator0", "✓ forward ✓ backward"]
    assert "Nothing was checked" in wide["unchecked.html"]["text"]


@settings(max_examples=100)
@given(st.text(st.characters(exclude_categories=()), max_size=60), st.integers(5, 40))
def test_a_shortened_name_fits_and_is_valid_xml(name, width):
    element = ElementTree.Element("text")
    element.text = short = shortened(name, width)
    assert cell_len(short) <= width + 1  # a cut may part a character from its variation selector
    assert (ElementTree.fromstring(ElementTree.tostring(element)).text or "") == short


def test_times_have_three_digits():
    times = None, 0, 0.01234, 100, 1234, 2.5e6, 3.6e9
    shown = "-", "0 µs", "0.0123 µs", "100 µs", "1.23 ms", "2.5 s", "3,600 s"
    assert tuple(map(duration, times)) == shown
