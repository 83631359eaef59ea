"""Random nodes draw anew on each run, and a seed repeats the sequence, at every front door."""

import numpy as np
import onnx
import onnx.parser
import pytest
from comparing import as_tuple

import tvmops
from tvmops import onnx_backend
from tvmops.harness import check_graph

X = np.full((2, 64), 0.5, "float32")
NODES = {
    "RandomUniform": "RandomUniform<shape = [2, 64]{}>()",
    "RandomUniformLike": "RandomUniformLike<low = 0.0{}>(x)",
    "RandomNormal": "RandomNormal<shape = [2, 64]{}>()",
    "RandomNormalLike": "RandomNormalLike<mean = 0.0{}>(x)",
    "Bernoulli": "Bernoulli<dtype = 1{}>(x)",
    "Multinomial": "Multinomial<sample_size = 64{}>(x)",
}


def model(nodes, outputs="y"):
    parsed = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        test (float[2, 64] x) => () <float half = {{0.5}}, bool yes = {{1}},
            int64 two = {{2}}, int64 many = {{2000}}> {{ {nodes} }}""")
    parsed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    return parsed


NOISE = model("y = RandomNormalLike(x)")
DROPOUT = model("y = Dropout(x, half, yes)")


def runs(run, count=3):
    """With axes for the run and for the output."""
    return np.array([as_tuple(run(X)) for _ in range(count)])


def compiled(proto, **options):
    return tvmops.compile(tvmops.from_onnx(proto, **options))


def all_differ(draws):
    rows = draws.reshape(-1, draws.shape[-1])
    return len(np.unique(rows, axis=0)) == len(rows)


@pytest.mark.parametrize("kind", [*NODES, "Dropout"])
def test_each_node_and_each_run_draws_its_own_numbers(kind):
    if kind == "Dropout":
        plain, seeded = "Dropout(x, half, yes)", "Dropout<seed = 3>(x, half, yes)"
    else:
        plain, seeded = NODES[kind].format(""), NODES[kind].format(", seed = 3.0")
    proto = model(f"a = {plain}  b = {plain}  c = {seeded}", "a b c")
    first, second = runs(compiled(proto)), runs(compiled(proto))
    assert all_differ(first) and all_differ(np.stack([first[:, :2], second[:, :2]]))
    np.testing.assert_array_equal(first[:, 2], second[:, 2])


def test_a_seed_gives_one_sequence_at_every_front_door(tmp_path):
    graph = tvmops.from_onnx(NOISE, seed=7)
    graph.save(tmp_path / "graph")
    exported = tvmops.export(graph, tmp_path / "libnoise.so")
    doors = [
        compiled(NOISE, seed=7),
        tvmops.compile(tvmops.from_onnx(NOISE), seed=7),
        tvmops.compile(graph, "cuda-sim"),
        onnx_backend.prepare(NOISE, seed=7).run,
        tvmops.compile(tvmops.Graph.load(tmp_path / "graph")),
        tvmops.load(exported.library),
    ]
    expected = runs(tvmops.compile(graph))
    assert all_differ(np.stack([expected, runs(compiled(NOISE, seed=8))]))
    for door in doors:
        np.testing.assert_array_equal(runs(door), expected)


def test_without_a_seed_no_front_door_repeats_itself(tmp_path):
    graph = tvmops.from_onnx(NOISE)
    graph.save(tmp_path / "graph")
    exported = tvmops.export(graph, tmp_path / "libnoise.so")
    assert all(check.checked for check in exported.checks)
    doors = [
        lambda: onnx_backend.prepare(NOISE).run,
        lambda: tvmops.compile(tvmops.Graph.load(tmp_path / "graph")),
        lambda: tvmops.load(exported.library),
    ]
    assert all_differ(np.array([runs(door()) for door in doors * 2]))


@pytest.mark.full
def test_an_export_for_a_gpu_draws_anew(tmp_path):
    exported = tvmops.export(tvmops.from_onnx(NOISE, seed=7), tmp_path / "libnoise.so", "cuda-sim")
    np.testing.assert_array_equal(
        runs(tvmops.load(exported.library)), runs(compiled(NOISE, seed=7))
    )


def test_the_run_command_draws_anew_unless_it_has_a_seed(command, tmp_path):
    onnx.save(NOISE, tmp_path / "noise.onnx")

    def drawn(options=""):
        assert command(f"run {tmp_path}/noise.onnx -o {tmp_path}/y.npy {options}")[0] == 0
        return np.load(tmp_path / "y.npy")

    assert all_differ(np.array([drawn(), drawn()]))
    np.testing.assert_array_equal(drawn("--seed 7"), compiled(NOISE, seed=7)(X))


def test_a_run_that_adds_to_its_output_goes_on_with_the_sequence():
    program, total = compiled(NOISE, seed=7), np.zeros_like(X)
    program(X)
    program(X, out=total, req="add")
    np.testing.assert_array_equal([total, program(X)], runs(compiled(NOISE, seed=7))[1:, 0])


LOOPS = {
    "long": """y = Loop(many, "") <body = b (int64 i, bool c) => (bool go, float[2, 64] row) {
        go = Identity(c)  row = RandomUniformLike(x) }>""",
    "nested": """y = Loop(two, "") <body = b (int64 i, bool c) => (bool go, float[2, 64] rows) {
        go = Identity(c)
        rows = Scan(x) <num_scan_inputs = 1, body = s (float[64] r) => (float[64] row) {
            row = RandomUniformLike<seed = 1.0>(r) }> }>""",
    "sequence": """items = SequenceConstruct(x, x)
        drawn = SequenceMap(items) <body = b (float[2, 64] item) => (float[2, 64] row) {
            row = RandomUniformLike<seed = 1.0>(item) }>
        y = ConcatFromSequence<axis = 0>(drawn)""",
    "unrolled": """z, y = Loop(two, "", x) <body = b (int64 i, bool c, float[] s)
        => (bool go, float[] longer, float[2, 64] row) {
        go = Identity(c)  longer = Concat<axis = 0>(s, x)  row = RandomUniformLike(x) }>""",
}


@pytest.mark.parametrize("kind", LOOPS)
def test_each_step_of_each_run_of_a_loop_draws_anew(kind):
    assert all_differ(runs(compiled(model(LOOPS[kind])), 2))


def test_a_loop_that_stops_at_random_stacks_the_draws_that_stopped_it():
    proto = model("""y = Loop("", yes) <body = b (int64 i, bool c) => (bool go, float[1] u) {
        u = RandomUniform<shape = [1]>()  go = Less(u, half) }>""")
    prepared = onnx_backend.prepare(proto, seed=0)
    stacks = [prepared.run(X)[0] for _ in range(6)]
    assert all((u[:-1] < 0.5).all() and u[-1] >= 0.5 for u in stacks)
    assert len(set(map(len, stacks))) > 1
    program = tvmops.compile(tvmops.from_onnx(proto, seed=0))
    assert [program(X).tolist() for _ in stacks] == [u.tolist() for u in stacks]


def test_a_backward_pass_sees_the_mask_of_its_forward_pass():
    graph, ones = tvmops.from_onnx(DROPOUT), np.ones_like(X)
    forward, backward = map(tvmops.compile, tvmops.split_vjp(graph))
    whole, steps = tvmops.compile(tvmops.vjp(graph)), [forward(X) for _ in range(3)]
    assert all_differ(np.array([step[0] for step in steps]))
    for y, *saved in reversed(steps):
        np.testing.assert_array_equal(backward(X, *saved, ones), y / X)
    for y, *_ in steps:
        np.testing.assert_array_equal(whole(X, ones), y / X)


def test_a_model_that_draws_passes_its_checks():
    assert check_graph(tvmops.from_onnx(DROPOUT), backward=True, schedules="tuned").passed


@pytest.mark.parametrize("seed", [-1, 1.5, True, 2**64])
def test_a_bad_seed_is_named(seed):
    with pytest.raises(tvmops.Error, match=f"seed must be .* not {seed}"):
        tvmops.from_onnx(NOISE, seed=seed)
