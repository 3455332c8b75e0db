"""`patch()` under the real diffusers and sentence-transformers, on small random models."""

import pytest

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402
from torch_support import randn, small_model  # noqa: E402

from fastattn.torch import patch  # noqa: E402

pytestmark = pytest.mark.slow  # Importing the packages takes ten seconds.
_BLOCKS = {"block_out_channels": (16, 32), "norm_num_groups": 4, "layers_per_block": 1}


def unet(diffusers):
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
        **_BLOCKS,
    )
    text, keep = randn(2, 9, 12), torch.arange(9) < torch.tensor([[9], [4]])
    return model, lambda x: model(x, 7, text, encoder_attention_mask=keep).sample, 8


def vae(diffusers):
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    }
    model = diffusers.AutoencoderKL(4, 4, **blocks, **_BLOCKS)
    return model, lambda x: model(x).sample, 2


def dit(diffusers):
    model = diffusers.DiTTransformer2DModel(2, 16, num_layers=2, sample_size=16)
    step, labels = torch.tensor([7, 9]), torch.tensor([1, 2])
    return model, lambda x: model(x, step, labels).sample, 2


@pytest.mark.parametrize("use", ["inference", "training", "checkpointing"])
@pytest.mark.parametrize("build", [unet, vae, dit])
def test_diffusers(build, use):
    torch.manual_seed(0)
    model, call, attentions = build(pytest.importorskip("diffusers"))
    model.eval()
    if use == "checkpointing":
        model.enable_gradient_checkpointing()
    x = randn(2, 4, 16, 16, grad=True)

    def gradient(out):
        return use == "inference" or torch.autograd.grad(out.sin().sum(), x)

    with torch.set_grad_enabled(use != "inference"):
        want = call(x)
        with patch() as handle:
            got = call(x)
            assert handle.calls == attentions
            d_got = gradient(got)
        assert_close((got, d_got), (want, gradient(want)), atol=1e-4, rtol=1e-4)


def test_sentence_transformers(tmp_path):
    package = pytest.importorskip("sentence_transformers")
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat", "on", "the", "mat"]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    small_model("bert", "sdpa").save_pretrained(tmp_path)
    model = package.SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True)
    sentences = ["a cat", "the cat sat on the mat", "mat"]
    want = model.encode(sentences, convert_to_tensor=True)
    with patch() as handle:
        got = model.encode(sentences, convert_to_tensor=True)
    assert handle.calls == 2
    assert_close(got, want)
