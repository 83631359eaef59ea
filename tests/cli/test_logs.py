import io
import json
from pathlib import Path

import pytest
from faulty_templates import Faulty
from msgspec import UNSET
from msgspec.structs import replace
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.scheduling import default_schedule, tvm_version
from tvmops.core.targets import host, resolve_target
from tvmops.logs.entries import amend, log_entries
from tvmops.logs.pruning import useless
from tvmops.records.kernels import pack
from tvmops.records.log import log_file, store
from tvmops.records.record import Record, parse
from tvmops.schedules.cpu import catalogue
from tvmops.schedules.template import Machine

NEWER = b'{"format": 2, "anything": []}'
FOREIGN = "llvm:neoverse-n1" if host().architecture == "x86_64" else "llvm:skylake"


def record_of(size, target="llvm", **changes):
    (call,) = plan(tvmops.trace(ops.relu, Spec((size,)))).calls
    schedule = default_schedule(call.kernel, Machine(resolve_target(target), 1))
    record = Record(
        workload=call.kernel.describe(),
        key=call.kernel.key,
        target=schedule.template.machine.target.name,
        threads=1,
        template=schedule.template.name,
        template_version=schedule.template.version,
        knobs=schedule.knobs,
        microseconds=10.0,
        error=0.0,
        tvm=tvm_version(),
        kernel=pack(call.kernel),
    )
    return replace(record, **changes)


def write(folder, *lines, target=None):
    file = log_file(Path(folder), target or host().name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"".join((e if type(e) is bytes else e.to_line()) + b"\n" for e in lines))
    return file


def outcomes(out):
    return [line["outcome"] for line in json.loads(out)["lines"]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TVMOPS_LOGS", "mine")


@pytest.fixture
def faulty(monkeypatch):
    monkeypatch.setattr(catalogue, "TEMPLATES", (Faulty, *catalogue.TEMPLATES))


def test_list_shows_records_and_names_the_line_of_a_conflict_marker(command):
    write("mine", b"<<<<<<< HEAD", record_of(8, workload="[bold]x[/bold]"), NEWER)
    write("mine", record_of(8, FOREIGN), target=FOREIGN)
    status, out, _ = command("logs list --target LLVM")
    (marker,) = (line for line in out.splitlines() if "conflict marker" in line)
    assert (status, "records.jsonl:1 " in marker) == (0, True)
    assert "[bold]x[/bold]" in out and FOREIGN not in out
    assert json.loads(command("logs list --json")[1])["counts"] == {
        "damaged": 1,
        "listed": 2,
        "newer": 1,
    }
    assert "cuda:sm_90" in command("logs list --shipped --target cuda:sm_90")[1]


def test_verify_passes_only_what_it_has_run_and_found_right(command, faulty):
    fast = {"knobs": {"mode": "fast"}}
    write(
        "mine",
        record_of(40, **fast),
        record_of(41, knobs={"mode": "wrong"}),
        record_of(42, knobs={"mode": "unheard of"}),
        record_of(43, kernel=UNSET, **fast),
        record_of(44, kernel=UNSET, **fast),
        record_of(45, kernel="1:AAAA", **fast),
        record_of(46, FOREIGN),
        b"=======",
        NEWER,
    )
    status, out, _ = command("logs verify relu --shape 43 --json")
    assert status == 1
    assert outcomes(out) == [
        *("passed", "failed", "inapplicable", "passed"),
        *("unverified", "unverified", "unverified", "damaged", "newer"),
    ]


def test_verify_fails_if_it_could_check_nothing(command):
    write("mine", record_of(8, kernel=UNSET))
    status, out, _ = command("logs verify")
    assert (status, "cannot be verified" in out, "passed" in out) == (1, True, False)


def test_merge_settles_by_measuring_and_not_by_stored_times(command, faulty):
    slow, fast = record_of(40, microseconds=0.1), record_of(40, knobs={"mode": "fast"})
    wrong = record_of(40, knobs={"mode": "wrong"}, microseconds=0.01)
    both, new = record_of(41), record_of(42)
    file, source = write("mine", slow, both, NEWER), write("theirs", fast, wrong, both, new)
    theirs = source.read_bytes()
    status, out, _ = command("logs merge theirs --json")
    assert status == 0
    assert sorted(outcomes(out)) == ["added", "failed", "lost", "newer", "present", "won"]
    lines = file.read_bytes().splitlines()
    assert lines[:2] == [both.to_line(), NEWER] and lines[3:] == [new.to_line()]
    assert parse(lines[2]).knobs == {"mode": "fast"}
    assert source.read_bytes() == theirs
    assert command("logs verify")[0] == 0


@pytest.mark.parametrize(
    ("options", "reason"), [({"target": FOREIGN}, "cannot run"), ({"kernel": UNSET}, "not stored")]
)
def test_a_conflict_that_cannot_be_measured_is_reported_and_loses_nothing(command, options, reason):
    ours, theirs = (record_of(8, knobs={"vectors": n, "tasks": 0}, **options) for n in (1, 2))
    file = write("mine", ours, target=ours.target)
    Path("theirs.txt").write_bytes((theirs.to_line().decode() + "\r\n").encode("utf-16"))
    assert command("logs merge theirs.txt --dry-run")[0] == 1
    assert file.read_bytes().splitlines() == [ours.to_line()]
    for _ in range(2):
        status, out, _ = command("logs merge theirs.txt")
        assert (status, reason in out) == (1, True)
        assert file.read_bytes().splitlines() == [ours.to_line(), theirs.to_line()]


def test_prune_drops_only_what_no_compile_would_use(command):
    best, bare = record_of(8), record_of(9, kernel=UNSET, knobs={"unknowable": 1})
    lines = {
        b"<<<<<<< HEAD": "damaged",
        record_of(8, microseconds=20.0).to_line(): "superseded",
        record_of(8, microseconds=1.0, knobs={}).to_line(): "inapplicable",
        record_of(7, kernel=UNSET, template="gone").to_line(): "inapplicable",
        record_of(6, kernel=UNSET, template_version=0).to_line(): "inapplicable",
        best.to_line()[:50]: "damaged",
    }
    kept = [best.to_line(), NEWER, NEWER, bare.to_line()]
    file = write("mine", *lines, *kept, best)
    before = file.read_bytes()
    status, out, _ = command("logs prune --dry-run --json")
    assert (status, outcomes(out)) == (0, [*lines.values(), "superseded"])
    assert file.read_bytes() == before
    assert "7 of 11 lines dropped" in command("logs prune")[1]
    assert file.read_bytes().splitlines() == kept
    assert outcomes(command("logs prune relu --shape 9 --json")[1]) == ["inapplicable"]


def test_prune_keeps_the_record_for_compiles_without_winograd():
    versions = {t.name: t.version for t in (*catalogue.TEMPLATES, *catalogue.ALTERNATIVES)}
    records = [
        record_of(8, kernel=UNSET, template=name, template_version=versions[name], microseconds=n)
        for n, name in enumerate(("winograd", "convolution", "depthwise"), 1)
    ]
    write("mine", *records)
    assert [found.entry.line for found in useless(log_entries(Path("mine"), None))] == [3]


def test_what_a_tuner_stores_during_a_prune_stays():
    file = write("mine", b"damaged")
    entries = log_entries(Path("mine"), None)
    store(record_of(8), "mine")
    amend(entries, entries, [], Path("mine"))
    assert file.read_bytes().splitlines() == [record_of(8).to_line()]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("logs list --logs missing", "no such folder"),
        ("logs list --logs notes.txt", "is a file"),
        ("logs list --target llvm:pentium9", "unknown CPU"),
        ("logs list --logs . --shipped", "not both"),
        ("logs verify --target cuda:sm_80", "no records for cuda:sm_80"),
        ("logs prune --shape 4", "need the work"),
        ("logs merge missing.jsonl", "cannot read"),
        ("logs merge notes.txt", "holds no tuning record"),
        (f"logs prune --logs {log_file(Path('mine'), host().name).parent}", "of one target"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(command, line, message):
    file = write("mine", b"damaged")
    Path("notes.txt").write_text("hello")
    status, _, err = command(line)
    assert (status, message in err, err.count("\n")) == (2, True, 1)
    assert file.read_bytes() == b"damaged\n"


def test_common_slips_lead_to_the_right_command(command):
    file = write("mine", record_of(8))
    for place in ("mine", file):
        status, _, err = command(f"logs verify {place}")
        assert (status, "with --logs" in err) == (2, True)
    assert "--dim n is in no --shape" in command("logs prune relu --dim n=1")[2]
    status, out, _ = command("logs")
    assert (status, "prune" in out) == (0, True)


def test_a_name_suits_any_locale_and_sends_the_terminal_no_control(command, monkeypatch):
    write("mine", record_of(8, workload=(name := "\x1b[2Jgr\xf6\xdfe")))
    printed = []
    for flags in ("", "--json"):
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
            assert command(f"logs list {flags}")[0] == 0
        printed.append(stream.detach().getvalue())
    assert rb"\ufffd[2Jgr\xf6\xdfe" in printed[0]
    assert json.loads(printed[1])["lines"][0]["record"]["workload"] == name
