"""Spreads a sweep over the three levels: the default tests, `--full` (CI) and `--release`."""

import zlib

import pytest

FULL, RELEASE = pytest.mark.full, pytest.mark.release


def seeds(default, full, release):
    """How many seeds each level runs, with those of the levels below it."""
    return [
        pytest.param(n, marks=() if n < default else FULL if n < full else RELEASE)
        for n in range(release)
    ]


def counts(default, full, release):
    """How many examples Hypothesis draws at each level."""
    return [default, pytest.param(full, marks=FULL), pytest.param(release, marks=RELEASE)]


def for_release(*values):
    return [pytest.param(value, marks=RELEASE) for value in values]


def one_in(count, ops, turn=0):
    """One operator in `count` runs with `--full`, and the others with `--release`.

    It is for a check of what operators share. The name decides, so a new one moves no other.
    Checks with different `turn`s take different operators.
    """
    return [
        pytest.param(
            op,
            id=op.name,
            marks=FULL if zlib.crc32(op.name.encode()) % count == turn else RELEASE,
        )
        for op in ops
    ]
