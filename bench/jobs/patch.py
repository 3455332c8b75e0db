"""Whole PyTorch jobs with and without `patch()`, on models with random weights."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fastattn.torch import patch

from .. import targets
from ..lib.checking import Wrong
from ..lib.rows import Group, Result, Settings
from ..lib.timing import Call
from .measure import Watched, measure

# The root-mean-square error that a whole model may show.
TOLERANCES = {"highest": 1e-4, "high": 1e-2, "low": 1e-1}


def _encoder() -> Any:
    """The base model of the original Transformer."""
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 6)


def encoder(tokens: int) -> Call:
    return torch.inference_mode()(partial(_encoder().eval(), torch.randn(1, tokens, 512)))


def padded_encoder() -> Call:
    padding = torch.arange(1024) >= torch.tensor([[1024], [512], [256], [128]])
    call = partial(_encoder().eval(), torch.randn(4, 1024, 512), None, padding)
    return torch.inference_mode()(call)


def training() -> Call:
    """One step with the default dropout, which keeps PyTorch from its fused kernel."""
    model, x = _encoder(), torch.randn(1, 1024, 512)
    return lambda: torch.autograd.grad(model(x).sin().sum(), list(model.parameters())) and None


def unet() -> Call:
    """The two finest levels of Stable Diffusion 1's UNet, one block deep, for a 512 x 512 image."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        block_out_channels=(320, 640),
        layers_per_block=1,
        cross_attention_dim=768,
    ).eval()
    x, text = torch.randn(1, 4, 64, 64), torch.randn(1, 77, 768)
    return torch.inference_mode()(lambda: model(x, 500, text).sample)


def dit() -> Call:
    """DiT-S/2, for a 512 x 512 image."""
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(6, 64, num_layers=12, sample_size=64).eval()
    inputs = torch.randn(1, 4, 64, 64), torch.tensor([500]), torch.tensor([1])
    return torch.inference_mode()(lambda: model(*inputs).sample)


JOBS: dict[str, Callable[[], Call]] = {
    "encoder-16": partial(encoder, tokens=16),
    "encoder-2048": partial(encoder, tokens=2048),
    "encoder-padded": padded_encoder,
    "encoder-training": training,
    "unet": unet,
    "dit": dit,
}


def _row(name: str, precision: str, settings: Settings) -> list[Result]:
    @contextlib.contextmanager
    def patched() -> Iterator[None]:
        with patch(precision) as handle:
            yield
        if not handle.calls:
            raise Wrong("the patch served no call")

    torch.manual_seed(0)
    job = JOBS[name]()
    with patched():  # loads the code, whose memory is not the job's
        job()
    job()
    # A program patches once, so the time of that is left out.
    calls = {"fastattn": Watched(job, patched), "PyTorch: alone": job}
    tolerances = {"fastattn": TOLERANCES[precision]}
    return measure(lambda: calls, settings, lambda _: targets.LEVEL, tolerances)


GROUPS = {
    "patch": Group(
        "PyTorch jobs under patch(). The encoder has 6 layers of 512 features and 8 heads.",
        {
            name + f"-{precision}" * (precision != "highest"): partial(_row, name, precision)
            for precision in TOLERANCES
            for name in JOBS
        },
        usual=" ".join(JOBS),
        quick="encoder-2048 encoder-padded",
        seconds=3,
    )
}
