"""What the tests of fastattn.layers share. None of it needs PyTorch until it is called."""

import numpy as np
from support import F64, normal

E, HEADS, HIDDEN = 12, 3, 20
SETTINGS = {"num_heads": HEADS, "norm_first": False, "activation": "gelu"}


def assert_close(got, want, dtype=F64):
    """Compare with float64, relative to the largest value: a layer is a few dozen roundings."""
    want = np.asarray(want.detach() if hasattr(want, "detach") else want)
    assert isinstance(got, np.ndarray) and got.dtype == dtype and got.shape == want.shape
    allowed = 50 * np.finfo(dtype).eps * np.abs(want).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=allowed, equal_nan=False)


def floats(*shape, seed=0):
    """Return float64 numbers that float32 holds exactly, so one expected value serves both."""
    return normal(*shape, seed=seed).astype(F64)


def random_weights(shapes, seed=0):
    return {
        name: floats(*shape, seed=seed + i) / (4 if len(shape) > 1 else 1)
        for i, (name, shape) in enumerate(shapes.items())
    }


def linear_shapes(name, outputs, *inputs):
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}


def attention_shapes(prefix=""):
    packed = {f"{prefix}in_proj_weight": (3 * E, E), f"{prefix}in_proj_bias": (3 * E,)}
    return packed | linear_shapes(f"{prefix}out_proj", E, E)


ENCODER_SHAPES = {
    **attention_shapes("self_attn."),
    **linear_shapes("linear1", HIDDEN, E),
    **linear_shapes("linear2", E, HIDDEN),
    **linear_shapes("norm1", E),
    **linear_shapes("norm2", E),
}
DECODER_SHAPES = ENCODER_SHAPES | attention_shapes("multihead_attn.") | linear_shapes("norm3", E)


def randomized(module):
    """Fill a PyTorch module in float64. Its own first values, 0 and 1, would hide a lost weight."""
    import torch

    state = module.double().state_dict()
    values = random_weights({name: x.shape for name, x in state.items() if x.is_floating_point()})
    for name, x in values.items():
        state[name].copy_(torch.from_numpy(np.abs(x) if name.endswith("running_var") else x))
    return module.eval().requires_grad_(False)


def state_of(module, dtype=F64):
    """Return a module's state dict, as tensors of a NumPy type."""
    import torch

    kind = getattr(torch, dtype.name)
    return {
        name: x.to(kind) if x.is_floating_point() else x for name, x in module.state_dict().items()
    }


def padding(lengths, longest):
    """Return a key mask, in which True keeps."""
    return np.arange(longest) < np.array(lengths)[:, None]
