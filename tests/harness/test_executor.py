import csv
import io
import json

import numpy as np
import pytest
from comparing import assert_close, normal
from hosts import EMULATED
from tvm import te

import tvmops
from tvmops import Spec, ops
from tvmops.harness import Executor, sweep
from tvmops.harness.running.runners import TargetRunner, runner_for, why_not


def shapes(arrays):
    return {name: array.shape for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("name", "given", "attrs", "expected"),
    [
        ("conv2d", (2, 4, 9, 9), {"kernel": "(3,2)", "num_filter": "6"}, [(6, 4, 3, 2), (6,)]),
        (
            "conv2d",
            "2x4x9x9",
            {"kernel_size": 3, "filters": 6, "groups": "2"},
            [(6, 2, 3, 3), (6,)],
        ),
        (
            "conv1d",
            (2, 4, 9),
            {"kernel_size": 3, "filters": 6, "no_bias": "True"},
            [(6, 4, 3), None],
        ),
        ("conv_transpose2d", (2, 4, 5, 5), {"kernel": "5x5", "filters": 6}, [(4, 6, 5, 5), (6,)]),
        ("linear", (5, 7), {"num_hidden": 3}, [(3, 7), (3,)]),
        ("batch_norm", (2, 3, 4, 4), {}, [(3,)] * 4),
        ("layer_norm", (2, 3, 8), {}, [(8,)] * 2),
        ("add", (3, 4), {}, [(3, 4)]),
        ("add_n", [(2, 3), (3,)], {"num_args": "4"}, [(3,)] * 3),
        ("conv2d", [(2, 4, 9, 9), (5, 4, 1, 1)], {"padding": "same"}, [(5, 4, 1, 1), None]),
        ("max_pool2d", (1, 2, 8, 8), {"kernel": "(2, 2)", "pad": "1"}, []),
        ("mse_loss", (3, 4), {"reduction": "none"}, [(3, 4)]),
    ],
)
def test_missing_shapes_follow_from_the_data_and_the_attributes(name, given, attrs, expected):
    assert [spec and spec.shape for spec in Executor(name, given, attrs).specs[1:]] == expected


def test_both_directions_match_numpy_and_are_timed(tmp_path):
    executor = Executor("matmul", [(5, 7), (7, 3)])
    outputs, grads = executor.run(3)
    (a, b), upstream = executor.inputs.values(), executor.output_grads["output"]
    assert_close(outputs["output"], a.astype("float64") @ b)
    assert_close(grads["a"], upstream.astype("float64") @ b.T)
    assert_close(grads["b"], a.T.astype("float64") @ upstream)
    executor.backward(2)
    assert [len(times) for times in executor.timings.values()] == [3, 5]
    events = json.loads(executor.write_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["cat"] for event in events] == ["forward"] * 3 + ["backward"] * 5
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in zip(events, events[1:]))  # noqa: RUF007


def test_initialising_is_idempotent_in_either_order():
    first, second, calls = Executor("tanh", (3, 5)), Executor("tanh", (3, 5)), []
    second.on_forward_reset.append(lambda executor: calls.append("forward"))
    second.on_backward_reset.append(lambda executor: calls.append("backward"))
    first.init_forward(), first.init_backward()
    second.init_backward()
    x = second.inputs["x"]
    second.init_forward(), second.init_backward()
    assert second.inputs["x"] is x and calls == ["forward", "backward"]
    np.testing.assert_array_equal(first.run()[1]["x"], second.backward()["x"])
    assert second.timings["forward"] == []


def test_a_reset_refills_and_runs_the_hooks():
    executor = Executor("tanh", (3, 5))
    before = executor.forward()["output"].copy()
    executor.inputs["x"][...] = 9
    executor.reset_forward()
    np.testing.assert_array_equal(executor.forward()["output"], before)
    executor.on_forward_reset.append(lambda executor: executor.inputs["x"].fill(0))
    executor.reset_forward()
    assert not executor.forward()["output"].any()


def test_supplied_arrays_are_used_in_place(rng):
    x, y, dx = normal(rng, 3, 5), np.empty((3, 5), "float32"), np.empty((3, 5), "float32")
    ones = np.ones_like(x)
    Executor("tanh", inputs=[x], outputs=y, output_grads=[ones], input_grads={"x": dx}).run()
    assert_close(y, np.tanh(x.astype("float64")))
    assert_close(dx, 1 - np.tanh(x.astype("float64")) ** 2)


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_state_moves_once_a_call_and_only_in_training(mode):
    executor = Executor("batch_norm", (6, 3), mode=mode)
    executor.init_forward()
    before = executor.state["running_mean"].astype("float64")
    executor.run()
    assert shapes(executor.input_grads) == {"x": (6, 3), "weight": (3,), "bias": (3,)}
    moved = 0.9 * before + 0.1 * executor.inputs["x"].mean(0, "float64")
    assert_close(executor.state["running_mean"], moved if mode == "train" else before)


def test_the_backward_can_be_named_or_switched_off():
    @tvmops.op
    def tanh_backward(grad, y, x):
        return te.compute(x.shape, lambda *i: grad(*i) * (1 - y(*i) * y(*i)))

    named = Executor("tanh", (3, 5), backward="tanh_backward")
    assert_close(named.backward()["x"], Executor("tanh", (3, 5)).backward()["x"])
    for executor in (Executor("tanh", (3, 5), backward=False), Executor("argmax", (3, 5))):
        assert executor.run()[1] == {}
        with pytest.raises(tvmops.Error, match="switched off"):
            executor.backward()


def test_a_wider_accumulator_keeps_what_float32_loses():
    x = np.array([2.0**30, 1, -(2.0**30)], "float32")
    executor = Executor(ops.sum, inputs=[x], accumulate="float64")
    total = executor.run()[0]["output"]
    assert (total, total.dtype, executor.input_grads["x"].dtype) == (1, "float32", "float32")


def test_verbose_prints_the_arrays(capsys):
    Executor("tanh", inputs=[np.full((3, 5), 0.25, "float32")], verbose=True).run()
    printed = capsys.readouterr().out
    assert "0.25" in printed and "after backward, input_grads['x']" in printed


def test_an_emulated_target_runs_but_is_never_timed():
    if reason := why_not(TargetRunner(EMULATED)):
        pytest.skip(reason)
    executor = Executor("tanh", (3, 5), target=EMULATED)
    assert_close(executor.run()[1]["x"], Executor("tanh", (3, 5)).run()[1]["x"])
    assert executor.timings == {"forward": [], "backward": []}


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("conv2d", (1, 3, 8, 8)), {}, "filters and kernel_size"),
        (("sum", (3,), {"axes": 0}), {}, "did you mean 'axis'"),
        (("sum", (3,)), {"accumulate": "float16"}, "accumulates in float32"),
        (("sum", (3,)), {"mode": "test"}, "unknown mode"),
        (("sum",), {}, "shape of its first input"),
        (("sum", [(3,), (3,)]), {}, "2 shapes were given"),
        (("sum", Spec((3,))), {"outputs": [np.zeros(3)]}, r"must be float32\[\]"),
        (("sum", (3,)), {"backward": "negative"}, "the backward negative gives"),
        (("sum", (1 << 20, 1 << 20)), {}, "GiB"),
    ],
)
def test_bad_arguments_are_explained(arguments, options, message):
    with pytest.raises(tvmops.Error, match=message):
        Executor(*arguments, **options)


def test_a_sweep_prints_each_format():
    def printed(style):
        rows = sweep("tanh", [(3, 5)], count=2, format=style, file=(file := io.StringIO()))
        return rows, file.getvalue()

    rows, text = printed("JSON")
    assert json.loads(text) == rows and rows[0]["forward_us"] > 0
    assert next(csv.DictReader(io.StringIO(printed("csv")[1])))["inputs"] == "float32[3x5]"
    assert printed("table")[1].split()[:2] == ["operator", "inputs"]


def test_a_sweep_draws_shapes_that_the_operator_takes():
    options = {"random": 1, "count": 1, "backward": False, "file": io.StringIO()}
    assert [row["inputs"].count("x") for row in sweep("relu", **options)] == [0, 1, 2]
    (row,) = sweep("max_pool2d", attrs={"kernel": 2}, ranks=[2], **options)
    assert row["inputs"].startswith("float32[1x8x") and row["backward_us"] is None


def test_a_gpu_given_as_a_dict_is_not_taken_for_an_emulated_cpu():
    assert runner_for({"kind": "cuda", "arch": "sm_80"}) == runner_for("cuda:sm_80")


@pytest.mark.parametrize("target", ["all", " ALL"])
def test_an_executor_needs_one_target(target):
    with pytest.raises(tvmops.Error, match="one target is needed"):
        Executor("relu", (4,), target=target)


def test_an_attribute_that_spells_no_value_is_refused():
    with pytest.raises(tvmops.Error, match="axis"):
        Executor("softmax", (4,), {"axis": "{[1]}"})
