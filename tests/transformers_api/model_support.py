"""What the tests of fastattn.transformers share."""

import io

import torch
import transformers
from architectures.shrink import build, small_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TOKENS = torch.arange(3, 27).reshape(2, 12)
LEFT_PADDED = torch.arange(12) >= torch.tensor([[3], [0]])
NEAR = {"rtol": 1e-4, "atol": 1e-4}


def bounds(*ends):
    return dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, *ends]))


def pair(kind, config=None, **changes):
    """Return a shrunken model of the class named `kind`, on fastattn and on "eager"."""
    kind = getattr(transformers, kind)
    config = config or small_config(kind.config_class.model_type, **changes)
    return [build(kind, config, name) for name in ("fastattn", "eager")]


def saved_and_loaded(x, weights_only=False):
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def use_checkpoints(model, **settings):
    model.activation_checkpointing_enable(settings)


class Largest(TorchDispatchMode):
    """Notes the most elements that any new tensor has."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        plain = [x.numel() for x in tree_leaves(result) if type(x) is torch.Tensor]
        self.elements = max([self.elements, *plain])
        return result
