import pytest

pytestmark = pytest.mark.full


def test_a_cnn_learns_the_digits():
    pytest.importorskip("sklearn")
    import train_digits

    assert train_digits.train() >= 0.97


def test_a_te_operator_trains_inside_pytorch_and_passes_opcheck():
    pytest.importorskip("torch")
    import train_in_pytorch

    before, after = train_in_pytorch.train()
    assert after < before / 100
