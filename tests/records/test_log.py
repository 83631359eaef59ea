import codecs
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from planning import plan

import tvmops
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import default_schedule
from tvmops.records import log
from tvmops.records.log import Lookup, RecordWarning, log_file, logs_folder, store
from tvmops.records.record import parse
from tvmops.records.rekeying import records_for

pytestmark = pytest.mark.filterwarnings("error::tvmops.records.log.RecordWarning")

FIXTURE = Path(__file__).parents[1] / "fixtures" / "records-v1.jsonl"
LINES = FIXTURE.read_bytes().splitlines()
RECORDS = [parse(line) for line in LINES]
TARGET = RECORDS[0].target
WINDOWS = b"\r\n".join([*LINES, b""]).decode()


def write(folder, content):
    file = log_file(folder, TARGET)
    file.parent.mkdir()
    file.write_bytes(content)
    return file


def keyed(key):
    """Stands for a kernel, since the fixture's records store none."""
    return SimpleNamespace(
        record_key=key, stands_for=(), dims=(), twin=SimpleNamespace(describe=str)
    )


def found(folder):
    lookup = Lookup(folder, TARGET)
    return [each for r in RECORDS for each in records_for(keyed(r.key), r.threads, lookup)]


@pytest.fixture(autouse=True)
def shipped(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(log, "SHIPPED", tmp_path_factory.mktemp("shipped"))
    return log.SHIPPED


def test_format_1_is_read_and_written_as_it_always_was():
    for line in (*LINES, *FIXTURE.with_stem("records-v1-kernels").read_bytes().splitlines()):
        record = parse(line)
        assert {key: getattr(record, key) for key in json.loads(line)} == json.loads(line)
        assert record.to_line() == line


@pytest.mark.parametrize(
    "content",
    [
        b"\n".join(LINES),
        b"\r\n".join([*LINES, b""]),
        codecs.BOM_UTF8 + b"\n".join(LINES),
        b"\n \n\t\n".join([b"", *LINES, b""]),
        codecs.BOM_UTF16_LE + WINDOWS.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + WINDOWS.encode("utf-16-be"),
    ],
    ids=["no last newline", "CRLF", "BOM", "blank", "UTF-16", "big end"],
)
def test_a_log_survives_an_editor(content, tmp_path):
    write(tmp_path, content)
    assert found(tmp_path) == RECORDS
    store(replace(RECORDS[0], key="another"), tmp_path)
    assert found(tmp_path) == RECORDS


@pytest.mark.parametrize(
    "damaged",
    [
        LINES[0][:70],
        b"\xff\xfe\x00",
        b"[]",
        b"<<<<<<< HEAD",
        b'{"format": 1}',
        b'{"format": 2, "knobs": []}',
        LINES[0].replace(b'"microseconds": ', b'"microseconds": -'),
    ],
)
def test_a_damaged_line_is_reported_and_all_lines_are_kept(damaged, tmp_path):
    lines = [LINES[0], damaged.strip(), *LINES[1:]]
    file, added = write(tmp_path, b"\n".join(lines)), replace(RECORDS[0], key="another")
    with pytest.warns(RecordWarning, match=r"records\.jsonl: skipped line 2") as warned:
        assert found(tmp_path) == RECORDS
    assert len(warned) == 1
    store(added, tmp_path)
    assert file.read_bytes().splitlines() == [*lines, added.to_line()]


def test_a_record_replaces_only_its_own_slot_and_keeps_its_place(tmp_path):
    file = write(tmp_path, b"\n".join(LINES))
    newer = replace(RECORDS[0], microseconds=1.0)
    store(newer, tmp_path)
    assert file.read_bytes().splitlines() == [newer.to_line(), *LINES[1:]]


def test_the_users_records_come_before_the_shipped_ones(tmp_path, shipped):
    theirs, mine = RECORDS[0], replace(RECORDS[0], microseconds=1e9)
    store(theirs, shipped)
    store(mine, tmp_path)
    assert found(tmp_path) == [mine, theirs]


def test_the_folder_is_the_argument_then_the_variable_then_the_working_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TVMOPS_LOGS", "variable")
    assert logs_folder("argument") == tmp_path / "argument"
    assert logs_folder(None) == tmp_path / "variable"
    monkeypatch.delenv("TVMOPS_LOGS")
    assert logs_folder(None) == tmp_path / "tuning_logs"


@pytest.mark.parametrize(
    ("change", "tuned", "warning"),
    [
        ({}, True, None),
        ({"target": "llvm:another"}, False, None),
        ({"threads": 2}, False, None),
        ({"template_version": 0}, False, "it is for elementwise 0"),
        ({"template": "gone"}, False, "template 'gone'"),
        ({"knobs": {"vectors": 3, "tasks": 0}}, False, "does not take its knobs"),
        ({"knobs": {}}, False, "does not take its knobs"),
    ],
)
def test_only_a_record_that_applies_counts_as_tuned(change, tuned, warning, tmp_path, recwarn):
    x = np.arange(40, dtype="float32")
    graph = tvmops.trace(lambda x: x + x, x)
    kernel, machine = plan(graph).calls[0].kernel, machine_for(graph, "llvm", 1)
    default = default_schedule(kernel, machine)
    fitting = {
        "key": kernel.key,
        "target": machine.target.name,
        "threads": 1,
        "template": default.template.name,
        "template_version": default.template.version,
        "knobs": default.knobs,
    }
    # Even another target's record lies in this target's folder, as after a careless copy.
    file = log_file(tmp_path, machine.target.name)
    file.parent.mkdir()
    file.write_bytes(replace(RECORDS[0], **fitting | change).to_line())
    program = tvmops.compile(graph, threads=1, logs=tmp_path)
    assert [k.tuned for k in program.kernels] == [tuned]
    assert program(x).tolist() == (2 * x).tolist()
    assert [warning in str(w.message) for w in recwarn.list] == ([True] if warning else [])


def test_a_targets_own_folder_is_not_silently_taken_for_an_empty_log(tmp_path):
    with pytest.warns(RecordWarning, match="name the folder above"):
        assert found(write(tmp_path, LINES[0]).parent) == []


def test_a_working_folder_that_may_not_be_read_has_no_records(tmp_path, monkeypatch):
    def forbidding(path, **options):
        if tmp_path in path.parents:
            raise PermissionError(13, "Permission denied")
        return stat(path, **options)

    stat = Path.stat
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TVMOPS_LOGS")
    monkeypatch.setattr(Path, "stat", forbidding)
    assert found(None) == []
    with pytest.raises(tvmops.Error, match=r"cannot read .*named: Permission denied"):
        found("named")
