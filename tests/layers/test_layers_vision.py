"""The layers for images and video, against PyTorch modules written from their papers' formulas."""

import numpy as np
import pytest
from layer_support import assert_close, floats, randomized, state_of
from support import F32, F64

from fastattn.layers import CBAM, NonLocalBlock, SqueezeExcite

torch = pytest.importorskip("torch")
nn, tensor = torch.nn, torch.from_numpy

C, INNER = 6, 4
both_types = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
every_grid = pytest.mark.parametrize("grid", [(9,), (5, 8), (3, 4, 5)], ids=str)


class NonLocal(nn.Module):
    """z = W y + x, where y = softmax(theta(x)' phi(x)) g(x)."""

    def __init__(self, axes, subsample, norm):
        super().__init__()
        conv, pool, batch_norm = (
            getattr(nn, f"{kind}{axes}d") for kind in ("Conv", "MaxPool", "BatchNorm")
        )
        self.theta, self.phi, self.g = (conv(C, n, 1) for n in (INNER, INNER, 3))
        self.W = conv(3, C, 1, bias=not subsample)
        if subsample:
            self.phi, self.g = (
                nn.Sequential(f, pool((1, 2, 2)[-axes:])) for f in (self.phi, self.g)
            )
        if norm:
            self.W = nn.Sequential(self.W, batch_norm(C, eps=0.01))

    def forward(self, x):
        phi = self.phi(x)
        f = (self.theta(x).flatten(2).mT @ phi.flatten(2)).softmax(-1)
        y = (self.g(x).flatten(2) @ f.mT).unflatten(2, x.shape[2:])
        return self.W(y) + x, f.reshape(len(x), *x.shape[2:], *phi.shape[2:])


@both_types
@every_grid
@pytest.mark.parametrize("subsample", [False, True])
@pytest.mark.parametrize("norm", [False, True])
def test_non_local_block(dtype, grid, subsample, norm):
    theirs, x = randomized(NonLocal(len(grid), subsample, norm)), floats(2, C, *grid)
    ours = NonLocalBlock.from_state_dict(state_of(theirs, dtype), subsample=subsample, eps=0.01)
    want, weights = theirs(tensor(x))
    assert_close(ours(x), want, dtype)
    position = tuple(n - 2 for n in grid)
    assert_close(ours.weights_at(x, position), weights[:, *position], dtype)


class Excite(nn.Module):
    """x * sigmoid(W2 relu(W1 z)), where z is each channel's mean."""

    def __init__(self, convolutions, bias):
        super().__init__()
        self.tail = (1, 1) if convolutions else ()
        self.fc1, self.fc2 = (
            nn.Conv2d(*sizes, 1, bias=bias) if convolutions else nn.Linear(*sizes, bias=bias)
            for sizes in ((C, INNER), (INNER, C))
        )

    def forward(self, x):
        z = x.flatten(2).mean(2).reshape(-1, C, *self.tail)
        s = self.fc2(self.fc1(z).relu()).sigmoid().flatten(1)
        return (x.flatten(2) * s[..., None]).reshape(x.shape), s


@both_types
@every_grid
@pytest.mark.parametrize("convolutions", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_squeeze_excite(dtype, grid, convolutions, bias):
    theirs, x = randomized(Excite(convolutions, bias)), floats(2, C, *grid)
    ours = SqueezeExcite.from_state_dict(state_of(theirs, dtype))
    for got, want in zip(ours(x, return_weights=True), theirs(tensor(x)), strict=True):
        assert_close(got, want, dtype)
    assert_close(ours(x), theirs(tensor(x))[0], dtype)


class ChannelThenSpatial(nn.Module):
    """F' = sigmoid(MLP(avg F) + MLP(max F)) F, then F'' = sigmoid(conv([max F'; avg F'])) F'."""

    def __init__(self, size, norm):
        super().__init__()
        mlp = nn.Sequential(nn.Flatten(), nn.Linear(C, INNER), nn.ReLU(), nn.Linear(INNER, C))
        spatial = nn.Sequential()
        spatial.conv = nn.Conv2d(2, 1, size, padding="same", bias=not norm)
        if norm:
            spatial.bn = nn.BatchNorm2d(1, eps=0.01)
        self.ChannelGate = nn.ModuleDict({"mlp": mlp})
        self.SpatialGate = nn.ModuleDict({"spatial": spatial})

    def forward(self, x):
        mlp = self.ChannelGate.mlp
        channels = (mlp(x.mean((2, 3))) + mlp(x.amax((2, 3)))).sigmoid()
        x = x * channels[..., None, None]
        positions = self.SpatialGate.spatial(torch.stack([x.amax(1), x.mean(1)], 1)).sigmoid()
        return x * positions, channels, positions[:, 0]


@both_types
@pytest.mark.parametrize("grid", [(9, 11), (1, 2)], ids=str)
@pytest.mark.parametrize("size", [(7, 7), (1, 3)], ids=str)
@pytest.mark.parametrize("norm", [False, True])
def test_cbam(dtype, grid, size, norm):
    theirs, x = randomized(ChannelThenSpatial(size, norm)), floats(2, C, *grid)
    ours = CBAM.from_state_dict(state_of(theirs, dtype), eps=0.01)
    for got, want in zip(ours(x, return_weights=True), theirs(tensor(x)), strict=True):
        assert_close(got, want, dtype)
    assert_close(ours(x), theirs(tensor(x))[0], dtype)


def test_the_cbam_constructor_takes_the_mean_first_as_in_the_paper():
    x = floats(1, C, 4, 4)
    ours = CBAM(np.zeros((C, 2)), np.zeros((2, C)), [[[1]], [[0]]], kernel_bias=0.5)
    assert_close(ours(x, return_weights=True)[2], tensor((x / 2).mean(1) + 0.5).sigmoid())
