"""The layers and additive attention against PyTorch, in time and peak memory."""

from collections.abc import Callable
from functools import partial

import torch

import fastattn
from fastattn.layers import EncoderLayer, NonLocalBlock

from .. import targets
from ..lib.problems import TOLERANCE, normal
from ..lib.rows import Group, Result, Settings, Target
from .measure import Calls, measure


def _encoder(batch: int, length: int) -> Calls:
    """BERT-base. PyTorch has a fused path for inference, which is not always its fastest."""
    torch.manual_seed(0)
    module = torch.nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
    for name, x in module.eval().requires_grad_(False).named_parameters():
        if name.endswith("bias"):
            x.normal_(std=0.1)
    layer = EncoderLayer.from_state_dict(
        module.state_dict(), num_heads=12, norm_first=False, activation="gelu"
    )
    x = normal(batch, length, 768)
    tensor = torch.tensor(x)

    @torch.inference_mode()
    def theirs(fused: bool) -> torch.Tensor:
        torch.backends.mha.set_fastpath_enabled(fused)
        out = module(tensor)
        torch.backends.mha.set_fastpath_enabled(True)
        return out

    return {
        "fastattn": partial(layer, x),
        "PyTorch: fused": partial(theirs, True),
        "PyTorch: modules": partial(theirs, False),
    }


def _additive() -> Calls:
    arrays = [normal(512, 128, seed=i) for i in range(3)] + [normal(128) / 4]
    q, k, v, w = map(torch.tensor, arrays)
    return {
        "fastattn": partial(fastattn.additive_attention, *arrays),
        "PyTorch: L x S x D": lambda: ((q[:, None] + k).tanh_() @ w).softmax(-1) @ v,
    }


def _non_local() -> Calls:
    """A clip of 8 x 56 x 56 positions with 256 channels, as in a ResNet-50's first stage."""
    x = normal(1, 256, 8, 56, 56)
    weights = [normal(256, 128, seed=i) / 48 for i in range(3)] + [normal(128, 256)]
    clip, (wq, wk, wv, wo) = torch.tensor(x), map(torch.tensor, weights)

    def theirs() -> torch.Tensor:
        rows = clip.flatten(2).mT[:, None]
        attend = torch.nn.functional.scaled_dot_product_attention
        update = attend(rows @ wq, rows @ wk, rows @ wv, scale=1) @ wo
        return clip + update.mT.reshape(clip.shape)

    return {"fastattn": partial(NonLocalBlock(*weights), x), "PyTorch: sdpa": theirs}


def _row(make: Callable[[], Calls], target: Target, settings: Settings) -> list[Result]:
    memory = "exact" if make in (_additive, _non_local) else None
    tolerances = {"fastattn": TOLERANCE["float32"]}
    return measure(make, settings, lambda _: target, tolerances, memory=memory)


ROWS = {
    f"encoder-{batch}x{length}": partial(_row, partial(_encoder, batch, length), targets.AHEAD)
    for batch, length in ((1, 16), (1, 128), (1, 512), (8, 128), (8, 512))
}
ROWS["additive"] = partial(_row, _additive, targets.ADDITIVE)
ROWS["non-local"] = partial(_row, _non_local, {})

GROUPS = {
    "layers": Group(
        "A BERT-base layer on batch x tokens; additive attention; a non-local block.",
        ROWS,
        seconds=5,
    )
}
