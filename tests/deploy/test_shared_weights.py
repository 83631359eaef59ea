"""Entries of one export, and programs of one process, hold one copy of each weight."""

import numpy as np
import pytest
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.build import build
from tvmops.compiler.scheduling import Recorded, alternatives, default_schedule, tvm_version
from tvmops.core.targets import host
from tvmops.deploy import variants
from tvmops.deploy.weights import Weights
from tvmops.records.log import store
from tvmops.records.record import Record
from tvmops.schedules.template import Machine


def normal(rng, *shape):
    return rng.standard_normal(shape, "float32") / np.float32(shape[-1]) ** 0.5


def exported(folder, function, inputs, **options):
    """The manifest of an export with an entry for each of `inputs`, and their results."""
    graphs = {f"e{n}": tvmops.trace(function, x) for n, x in enumerate(inputs)}
    done = tvmops.export(graphs, folder / "libm.so", threads=2, check=False, **options)
    programs = tvmops.load(done)
    return done.manifest, [programs[entry](x) for entry, x in zip(graphs, inputs)]


def assert_stored_once(manifest, *weights):
    assert manifest["weights"]["bytes"] <= 1.1 * sum(w.nbytes for w in weights)


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("at_create", [False, True])
def test_five_row_counts_pack_a_ragged_matrix_once(at_create, tmp_path, rng, monkeypatch):
    if at_create:
        monkeypatch.setattr(variants, "obstacle", lambda target: "it is another machine")
    w, inputs = normal(rng, 203, 333), [normal(rng, m, 333) for m in (1, 4, 16, 64, 256)]
    manifest, results = exported(tmp_path, lambda x: ops.linear(x, w), inputs)
    assert_stored_once(manifest, w)
    folded = manifest["targets"][0]["folded_at_create_bytes"]
    assert w.nbytes <= folded <= 1.1 * w.nbytes if at_create else folded == 0
    for x, result in zip(inputs, results):
        assert_close(result, x.astype("float64") @ w.T)


def test_an_entry_that_stacks_fewer_products_reads_parts_of_the_stack(tmp_path, rng):
    weights = [normal(rng, 64, 96) for _ in range(3)]

    def stacked(x):
        products = [ops.matmul(x, w) for w in weights]
        used = products[:2] if x.shape[0] == 1 else products
        return ops.concatenate(*used), *products[len(used) :]

    one, many = inputs = [normal(rng, m, 64) for m in (1, 20)]
    for x, expected in zip(inputs, (2, 1)):
        products = [
            c for c in plan(tvmops.trace(stacked, x)).calls if c.kernel.flops >= 2 * 64 * 96
        ]
        assert len(products) == expected
    manifest, (first, second) = exported(tmp_path, stacked, inputs, weights="file")
    assert_stored_once(manifest, *weights)
    for x, result in ((one, np.concatenate(first)), (many, second)):
        assert_close(result, np.concatenate([x.astype("float64") @ w for w in weights]))


def test_a_lookup_reads_the_panels_of_a_table_that_another_entry_multiplies_by(tmp_path, rng):
    table, tokens, x = normal(rng, 301, 64), np.array([0, 300, 17, 8]), normal(rng, 3, 64)

    def either(x):
        return ops.embedding(x, table) if x.dtype == "int64" else ops.linear(x, table)

    manifest, (rows, logits) = exported(tmp_path, either, [tokens, x])
    assert_stored_once(manifest, table)
    np.testing.assert_array_equal(rows, table[tokens])
    assert_close(logits, x.astype("float64") @ table.T)


def test_a_matrix_on_the_left_is_stored_once_for_a_vector_and_for_many_columns(tmp_path, rng):
    w, inputs = normal(rng, 150, 128), [normal(rng, 128, n) for n in (1, 64)]
    manifest, results = exported(tmp_path, lambda x: ops.matmul(w, x), inputs)
    assert_stored_once(manifest, w)
    for x, result in zip(inputs, results):
        assert_close(result, w.astype("float64") @ x)


def record(folder, function, x, name, knobs):
    (call,) = plan(tvmops.trace(function, x)).calls
    default = default_schedule(call.kernel, Machine(host(), 2)).template
    (template,) = (t for t in alternatives(default) if t.name == name)
    about = {"workload": name, "target": host().name, "threads": 2, "tvm": tvm_version()}
    knobs = template.default() | knobs(template.space())
    schedule = {"template": name, "template_version": template.version, "knobs": knobs}
    store(Record(key=call.kernel.key, microseconds=1, error=0, **about, **schedule), folder)


@pytest.mark.filterwarnings("error")
def test_records_keep_their_tiles_unless_they_would_need_a_second_copy(tmp_path, rng):
    w, inputs = normal(rng, 160, 128), [normal(rng, m, 128) for m in (4, 32)]

    def layer(x):
        return ops.linear(x, w)

    record(tmp_path, layer, inputs[0], "dot_products", lambda space: {})
    record(tmp_path, layer, inputs[1], "contraction", lambda space: {"tile": space["tile"][-1]})
    manifest, results = exported(tmp_path, layer, inputs, logs=tmp_path)
    assert_stored_once(manifest, w)
    kernels = manifest["targets"][0]["kernels"].values()
    assert [kernel["tuned"] for (kernel,) in kernels] == [False, True]
    for x, result in zip(inputs, results):
        assert_close(result, x.astype("float64") @ w.T)


def test_batch_sizes_share_the_filters_of_a_grouped_convolution(tmp_path, rng):
    w, inputs = normal(rng, 160, 40, 3, 3), [normal(rng, n, 6, 6, 80) for n in (1, 3)]

    def layer(x):
        y = ops.conv2d(x.transpose(0, 3, 1, 2), w, padding=1, groups=2)
        return y.transpose(0, 2, 3, 1)

    def staged(space):
        methods = [m for m in space["method"] if "staged" in m and m.endswith("x3")]
        return {"method": methods[-1], "parts": 1, "prefetch": True}

    record(tmp_path, layer, inputs[0], "convolution", lambda space: {})
    record(tmp_path, layer, inputs[1], "winograd", staged)
    manifest, results = exported(tmp_path, layer, inputs, logs=tmp_path)
    assert manifest["weights"]["bytes"] <= 1.1 * w.nbytes + transformed_ahead(layer, inputs[0])
    for x, result in zip(inputs, results):
        torch = pytest.importorskip("torch")
        images, filters = (torch.from_numpy(a).double() for a in (x.transpose(0, 3, 1, 2), w))
        expected = torch.conv2d(images, filters, padding=1, groups=2)
        assert_close(result, expected.permute(0, 2, 3, 1).numpy())


def transformed_ahead(function, x):
    """The bytes of the transformed filters that Winograd's default keeps beside the plain ones."""
    (call,) = plan(tvmops.trace(function, x)).calls
    templates = alternatives(default_schedule(call.kernel, Machine(host(), 2)).template)
    (template,) = (t for t in templates if t.name == "winograd")
    written = [phase.writes for phase in template.phases(template.default())]
    return sum(tensor.nbytes for tensor in written if tensor.name == "transformed")


def test_an_array_that_only_starts_like_a_part_of_a_stack_is_stored(tmp_path, rng):
    stack, weights = normal(rng, 2, 512), Weights(tmp_path / "weights", embedded=True)
    other = np.concatenate([stack[1, :-1], stack[0, :1]])
    assert [weights.offset_of(a) for a in (stack, stack[1], other)] == [0, 2048, 4096]


def test_programs_share_equal_packed_weights_and_no_others(rng):
    def packed(w, rows):
        graph = tvmops.trace(lambda x: ops.matmul(x, w), Spec((rows, 64)))
        built = build(graph, Machine(host(), 1), Recorded(None))
        (array,) = (
            built.backend.loader(built.linked()).constants(built.plan, built.library).values()
        )
        return array

    w = normal(rng, 64, host().vector_bytes // 4)
    other = w.copy()
    other[-1, -1] += 1
    first, second, third = packed(w, 8), packed(w, 9), packed(other, 8)
    assert first is second and third is not first


def test_an_equal_bias_does_not_change_a_convolutions_algorithm(tmp_path):
    def entry(size):
        bias, specs = (
            np.ones((64, 1, 1), "float32"),
            (Spec((1, 64, size, size)), Spec((64, 64, 3, 3))),
        )
        return tvmops.trace(lambda x, w: ops.conv2d(x, w, padding=1) + bias, *specs)

    graphs = {"large": entry(28), "small": entry(2)}
    loaded = tvmops.load(tvmops.export(graphs, tmp_path / "libboth.so", threads=1, check=False))
    for name, graph in graphs.items():
        assert loaded[name].kernels == tvmops.compile(graph, threads=1).kernels
