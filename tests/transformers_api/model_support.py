"""What the tests of fastattn.transformers share, and what differs between its releases."""

import torch
from architectures.shrink import CACHE as CACHE
from architectures.shrink import build, small_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_support import served_class


def pair(kind, config=None, **changes):
    """Return a shrunken model of the class named `kind`, on fastattn and on "eager"."""
    kind = served_class(kind)
    config = config or small_config(kind.config_class.model_type, **changes)
    return [build(kind, config, name) for name in ("fastattn", "eager")]


def use_checkpoints(model, **settings):
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(settings)


class Largest(TorchDispatchMode):
    """Notes the most elements that any new tensor has."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        plain = [x.numel() for x in tree_leaves(result) if type(x) is torch.Tensor]
        self.elements = max([self.elements, *plain])
        return result
