import itertools
import sys
from pathlib import Path

import pytest
from exported import need, output_of

import tvmops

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


@pytest.mark.release
def test_smollm2_generates_what_pytorch_does_from_python_and_from_c(tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    pytest.importorskip("onnxruntime_genai")
    need("cmake")
    import generate_text

    checkpoint, prompt = generate_text.smol_checkpoint(), [1, 4093, 198, 4898, 314, 260, 6376]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    ids, options = torch.tensor([prompt]), {"max_new_tokens": 16, "do_sample": False}
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
        0, len(prompt) :
    ].tolist()
    path = generate_text.onnx_decoder(checkpoint, tmp_path / "smol", "fp32")
    program = tvmops.compile(tvmops.from_onnx(path, dims={"batch_size": 1}), state=True)
    assert [*itertools.islice(generate_text.generate(program, prompt), len(expected))] == expected

    source, build = Path(generate_text.__file__).with_name("smollm_c"), tmp_path / "build"
    output_of(
        "cmake",
        "-S",
        source,
        "-B",
        build,
        f"-DMODEL={path}",
        f"-DTVMOPS={Path(sys.executable).with_name('tvmops')}",
    )
    output_of("cmake", "--build", build)
    tokens = generate_text.generate_in_c(build / "generate", prompt, 16, 0)
    assert [*tokens] == [token for token in expected if token != 2]


def test_an_operator_goes_from_no_schedule_to_a_tuned_space_and_is_exported(tmp_path, capsys):
    import own_schedule

    own_schedule.main(tmp_path)
    printed = capsys.readouterr().out
    assert "by hand, cuda-sim: tvm" in printed and ", tuned" in printed
    assert len([f for f in tmp_path.glob("*.so") if "simulator" not in f.name]) == 2
