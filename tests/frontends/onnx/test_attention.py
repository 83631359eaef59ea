"""ONNX's Attention and RotaryEmbedding, at sizes where the fused kernel runs them."""

import numpy as np
import pytest
from comparing import assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from onnx_models import Model

import tvmops


def compiled_and_compared(m, *outputs):
    proto = m.proto(*outputs)
    program = tvmops.compile(tvmops.from_onnx(proto))
    results = program(**m.feed)
    expected = ReferenceEvaluator(proto).run(None, m.feed)
    for ours, theirs in zip(results if len(outputs) > 1 else [results], expected, strict=True):
        assert_close(ours, theirs)
    return [kernel.template for kernel in program.kernels]


@settings(max_examples=14)
@given(
    seed=st.integers(0, 99),
    cache=st.sampled_from([None, "past", "lengths"]),
    mask=st.sampled_from([None, "bool", "float", "short"]),
    causal=st.booleans(),
    window=st.sampled_from([(-1, -1), (5, -1), (3, 2)]),
    joined=st.booleans(),
    shared=st.sampled_from([1, 2]),
)
@pytest.mark.full
def test_every_form_runs_in_the_fused_kernel(seed, cache, mask, causal, window, joined, shared):
    rng, m = np.random.default_rng(seed), Model(25)
    queries, keys = (int(n) for n in rng.integers(9, 30, 2))

    def heads(count, length, features):
        shape = (2, length, count * features) if joined else (2, count, length, features)
        return m.input(normal(rng, *shape))

    inputs = [heads(2 * shared, queries, 8), heads(2, keys, 8), heads(2, keys, 12), "", "", ""]
    total = keys + 5 * (cache == "past")
    if mask:
        numbers = normal(rng, 2, 1, queries, total - 3 * (mask == "short"))
        inputs[3] = m.input(numbers > -0.5 if mask == "bool" else numbers)
    if cache == "past":
        inputs[4:] = [m.input(normal(rng, 2, 2, 5, features)) for features in (8, 12)]
    elif cache == "lengths":
        inputs.append(m.input(np.array([keys - 3, 4])))
    options = {"q_num_heads": 2 * shared, "kv_num_heads": 2} if joined else {}
    options |= {"is_causal": causal, "left_window_size": window[0], "right_window_size": window[1]}
    m.Attention(*inputs, outputs=3 if cache == "past" else 1, **options)
    assert "attention" in compiled_and_compared(m, *m.nodes[-1].output)


def test_rotations_of_whole_and_partial_heads(rng):
    m, outputs = Model(23), []
    places = m.input(rng.integers(0, 40, (2, 7)))
    for interleaved, width in [(0, 48), (1, 48), (0, 20), (1, 20)]:
        tables = normal(rng, 40, width // 2), normal(rng, 40, width // 2)
        options = {"interleaved": interleaved, "rotary_embedding_dim": width, "num_heads": 3}
        outputs.append(
            m.RotaryEmbedding(m.input(normal(rng, 2, 7, 144)), *tables, places, **options)
        )
    compiled_and_compared(m, *outputs)


def test_a_position_past_the_tables_is_an_index_error(rng):
    m, table = Model(23), normal(rng, 4, 2)
    x, places = m.input(normal(rng, 1, 1, 2, 4)), m.input(np.array([[0, 4]]))
    with pytest.raises(IndexError):
        m.run(m.RotaryEmbedding(x, table, table, places))


def test_half_a_past_is_refused(rng):
    m = Model(23)
    x = m.input(normal(rng, 1, 1, 2, 4))
    with pytest.raises(tvmops.Error, match="both past_key and past_value"):
        m.run(m.Attention(x, x, x, "", x))


def test_opset_23_broadcasts_a_mask_of_one_column(rng):
    m, x = Model(23), normal(rng, 1, 1, 3, 2)
    given = m.input(x)
    (y,) = m.run(m.Attention(given, given, given, m.input(np.ones((3, 1), "bool"))))
    weights = np.exp(x @ x.swapaxes(2, 3) / np.sqrt(2))
    np.testing.assert_allclose(y, weights / weights.sum(3, keepdims=True) @ x, atol=1e-5)
