"""State that a program or an export keeps gives what passing it in and out gives."""

import platform
from pathlib import Path

import numpy as np
import pytest
from comparing import assert_close, normal
from exported import need, run_c, with_history
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.runtime.stateful import StatefulProgram, from_the_start

FIXTURES = Path(__file__).parents[1] / "fixtures" / "export-v3"
ACTIONS = st.lists(st.tuples(st.sampled_from(["run", "run", "cut", "fork"]), st.integers(0, 200)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return tvmops.export(
        with_history(), tmp_path_factory.mktemp("state") / "libkept.so", state=True
    )


@pytest.fixture(scope="module", params=["compiled", "exported"])
def program(request):
    if request.param == "compiled":
        return tvmops.compile(with_history(), state=True)
    return tvmops.load(request.getfixturevalue("exported"))


@settings(max_examples=15)
@given(ACTIONS)
def test_any_runs_cuts_and_forks_follow_a_list(program, actions):
    program.reset()
    rng, history = np.random.default_rng(0), np.zeros((2, 0, 4), "float32")
    for action, count in actions[:8]:
        if action == "run":
            x = rng.integers(-9, 9, (2, count, 4)).astype("float32")
            history = np.concatenate([history, 2 * x], 1)
            np.testing.assert_array_equal(program(x), history.sum(1))
            np.testing.assert_array_equal(program.state["past"], history)
        elif action == "cut":
            history = history[:, :count]
            program.truncate(history.shape[1])
        else:
            program, old = program.fork(), program
            old(np.ones((2, 3, 4), "float32"))
        assert program.length == history.shape[1]


def test_a_refused_run_leaves_the_state_as_it_was(program):
    program.reset()
    program(np.ones((2, 3, 4), "float32"))
    with pytest.raises(ValueError, match=r"'past' has shape 2x3x4.*reset"):
        program(np.ones((1, 3, 4), "float32"))
    with pytest.raises(ValueError, match="holds 3 positions"):
        program.truncate(4)
    assert program(np.ones((2, 1, 4), "float32")).tolist() == [[8] * 4] * 2


def test_a_cache_is_written_in_place(exported):
    assert exported.checks[0].checked
    assert exported.manifest["entries"][0]["state"]["in_place"] == ["past"]


def test_bench_starts_each_call_from_an_empty_state(exported, command, monkeypatch):
    lengths, call = [], StatefulProgram.__call__

    def noted(program, *arrays):
        lengths.append(program.length)
        return call(program, *arrays)

    monkeypatch.setattr(StatefulProgram, "__call__", noted)
    assert command(f"bench {exported.library} --rounds 2")[0] == 0
    assert len(lengths) > 2 and set(lengths) == {0}


def test_a_timed_call_starts_a_recurrent_state_from_zeros():
    graph = tvmops.trace(lambda x, h: {"y": 2 * (h + x), "new": h + x}, Spec((1,)), Spec((1,)))
    program = tvmops.compile(graph, state={"h": "new"})
    assert [from_the_start(program, [np.ones(1, "float32")])[0] for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize(
    ("length", "remedy"), [(4, "leave axis 0 open"), (Dim("n", min=1, max=9), r"--dim n=0\.\.9")]
)
def test_a_cache_that_cannot_start_empty_is_refused_with_a_remedy(length, remedy):
    def step(x, past):
        return {"y": x * 2, "present": ops.concat(past, x, axis=0)}

    with pytest.raises(tvmops.Error, match=remedy):
        tvmops.compile(tvmops.trace(step, Spec((1,)), Spec((length,))), state=True)


def test_a_c_program_keeps_its_state_in_the_context(exported, tmp_path):
    assert run_c("state", tmp_path, exported) == ""


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_a_library_of_version_3_still_works(architecture, tmp_path):
    library = FIXTURES / architecture / "libkept.so"
    assert tvmops.read_manifest(library)["format"] == 3
    if architecture == platform.machine():
        program, x = tvmops.load(library), np.ones((1, 2, 4), "float32")
        assert [program(x)[0, 0] for _ in range(2)] == [4, 8]
    else:
        need(f"{architecture}-linux-gnu-gcc")
    assert run_c("state", tmp_path, library, architecture=architecture) == ""


def test_a_recurrent_state_starts_as_zeros(rng, tmp_path):
    weights, xs = normal(rng, 8, 8), normal(rng, 4, 8)

    def cell(x, h):
        new = ops.tanh(h @ weights + x)
        return {"y": new * 2, "new": new}

    graph, state = tvmops.trace(cell, xs[0], xs[0]), {"h": "new"}
    library = tvmops.export(graph, tmp_path / "libcell.so", state=state, inputs=[xs[0], xs[1]])
    for program in tvmops.compile(graph, state=state), tvmops.load(library):
        h = np.zeros(8)
        for x in xs:
            h = np.tanh(h @ weights + x)
            assert_close(program(x), 2 * h, 64)
        with pytest.raises(tvmops.Error, match="no positions to go back to"):
            program.truncate(program.length)


def test_a_window_that_slides_is_right_though_it_cannot_be_in_place():
    def latest(x, past):
        present = ops.concat(x, past, axis=0)
        return {"all": present * 1, "present": present}

    graph = tvmops.trace(latest, Spec((1,)), Spec((Dim("length"),)))
    program = tvmops.compile(graph, state=True)
    for n in range(1, 4):
        assert program(np.full(1, n, "float32")).tolist() == list(range(n, 0, -1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"pst": "present"}}, "no input.*past"),
        ({"state": {"past": "total"}}, "one axis only"),
        ({"state": "past"}, "True, or a dict"),
        ({"state": True, "wheel": True}, "a wheel.*tvmops.load"),
        ({"state": True, "target": "cuda:sm_90"}, "only a CPU"),
    ],
)
def test_what_cannot_be_kept_is_refused(options, message, tmp_path):
    with pytest.raises(tvmops.Error, match=message):
        tvmops.export(with_history(), tmp_path / "libbad.so", **options)
