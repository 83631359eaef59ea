import numpy as np
import pytest
from comparing import assert_close
from onnx_models import Model
from slopes import assert_gradients_match_differences

import tvmops

rng = np.random.default_rng(0)


def parts(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize(
    "length", [1, 37, 400, 2 * 257, pytest.param(65536, marks=pytest.mark.full)]
)
def test_transforms_of_any_length(length):
    m, x = Model(20), rng.standard_normal((2, length, 2))
    (y,) = m.run(m.DFT(m.input(x)))
    assert_close(y, parts(np.fft.fft(x[..., 0] + 1j * x[..., 1])))


@pytest.mark.parametrize("length", [5, 14])
def test_inverse_and_one_sided_transforms_cut_or_extend_their_signal(length):
    m, x, n = Model(17), rng.standard_normal((6, 3, 2)), np.array(length)
    z, both, real = x[..., 0] + 1j * x[..., 1], m.input(x), m.input(x[..., :1].copy())
    half, inverse, signal = m.run(
        m.DFT(real, n, axis=0, onesided=1),
        m.DFT(both, n, axis=-3, inverse=1),
        m.DFT(both, n, axis=0, inverse=1, onesided=1),
    )
    assert_close(half, parts(np.fft.rfft(z.real, length, 0)))
    assert_close(inverse, parts(np.fft.ifft(z, length, 0)))
    assert_close(signal, np.fft.irfft(z, length, 0)[..., None])


def test_a_short_time_transform_and_its_gradient():
    m, x, window = Model(17), rng.standard_normal((2, 100, 1)), np.hanning(40)
    y = m.STFT(m.input(x), np.array(16), m.input(window))
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 40, 1)[:, ::16]
    assert_close(m.run(y)[0], parts(np.fft.rfft(frames * window)))
    assert_gradients_match_differences(m, y)


def test_the_mel_matrix_of_a_speech_model():
    m = Model(17)
    edges = (m.input(np.array(hertz, "float32")) for hertz in (20, 7600))
    y = m.MelWeightMatrix(np.array(80), np.array(400), m.input(np.array(16000)), *edges)
    m.assert_matches_onnxruntime(y)


@pytest.mark.parametrize(("length", "message"), [(0, "at least 1"), (1 << 44, "memory")])
def test_absurd_lengths_are_refused(length, message):
    m = Model(20)
    with pytest.raises(tvmops.Error, match=message):
        tvmops.from_onnx(m.proto(m.DFT(m.input(np.ones((4, 1))), np.array(length))))
