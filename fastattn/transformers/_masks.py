"""The mask function: it gives the kernel a mask's structure, and the model the mask it expects."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from ..torch._kernel import Options

#: By configuration class: whether its models declare that they can read the masks of "sdpa".
SUPPORTS_SDPA: dict[type, bool] = {}
_CPU = torch.device("cpu")


class LazyMask(Tensor):
    """The additive ``(B, 1, L, S)`` mask of "eager", which is built only if something reads it.

    Most models only pass their mask on to the attention function, which takes `options` in its
    place. Some add to it or slice it first, and every model understands the mask of "eager".
    """

    options: Options
    #: Holds the values once the model has a view of them or has written to them. Aliases share it.
    given_out: list[Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: tuple[int, ...], dtype: torch.dtype, options: Options) -> LazyMask:
        mask: LazyMask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        mask.options, mask.given_out = options, []
        return mask

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def read(mask: LazyMask) -> Tensor:
            values = mask.to_values()
            if func.is_view or func._schema.is_mutable:
                mask.given_out[:] = [values]
            return values

        # Gradient checkpointing detaches a layer's inputs, and must then repeat the same call.
        if func is torch.ops.aten.detach.default:
            alias = cls(args[0].shape, args[0].dtype, args[0].options)
            alias.given_out = args[0].given_out
            return alias
        args, kwargs = tree_map_only(cls, read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def to_values(self) -> Tensor:
        """Return the mask as an ordinary tensor."""
        if self.given_out:
            return self.given_out[0]
        values = torch.zeros(self.shape, dtype=self.dtype, device="cpu")
        hidden = ~visible(self.options, *self.shape[2:])
        return values.masked_fill_(hidden, torch.finfo(self.dtype).min)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.to_values().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.to_values())


def visible(options: Options, L: int, S: int) -> Tensor:
    """Return the keys that `options` keep, in a shape that broadcasts to ``(B, H, L, S)``."""
    keep = torch.ones(L, S, dtype=torch.bool, device="cpu")
    left, right = options.get("window", (None, None))
    if options.get("causal"):
        right = 0
    keys = torch.arange(S, device="cpu")
    positions = torch.arange(L, device="cpu")[:, None] + options.get("q_offset", 0)
    if left is not None:
        keep = keep & (keys >= positions - left)
    if right is not None:
        keep = keep & (keys <= positions + right)
    if "key_mask" in options:
        keep = keep & options["key_mask"][:, None, None]
    return keep & options["mask"] if "mask" in options else keep


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | None:
    """Make the mask for one forward pass, in the calling convention of `AttentionMaskInterface`."""
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    given: Any = (*sizes, mask_function, attention_mask)
    as_sdpa = SUPPORTS_SDPA.get(type(kwargs.get("config")), False)
    # Without a mask the layer's own flags decide, which "eager" never reads. They are trusted only
    # where "sdpa" relies on them too, and it never reads their window.
    may_skip = kwargs.pop("allow_is_causal_skip", True)
    skip_full = kwargs.pop("allow_is_bidirectional_skip", False)
    skip_full = skip_full and as_sdpa and mask_function is masking_utils.bidirectional_mask_function
    kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=skip_full)
    # Tracers cannot follow a LazyMask, nor a branch on the padding's values.
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or (attention_mask is not None and type(attention_mask) is not Tensor)
        or kwargs.get("device", _CPU) not in (_CPU, "cpu")
    ):
        dense = masking_utils.sdpa_mask if as_sdpa else masking_utils.eager_mask
        return dense(*given, **kwargs)

    options = _band(mask_function, kwargs.get("local_size"))
    if options is None or not _is_simple(q_offset, kv_offset, attention_mask):
        mask = masking_utils.sdpa_mask(*given, **kwargs)
        if mask is None:
            return None
        return LazyMask(mask.shape, kwargs.get("dtype", torch.float32), {"mask": mask})

    # A static cache advances its offsets in place, so they are read now.
    first_key = int(kv_offset)
    offset = int(q_offset) - first_key
    if options and q_length == 1 and not may_skip:
        # The step of a static cache, which may enter a compiled graph: there a changed integer
        # or rule would compile it again.
        options["q_offset"] = torch.tensor(offset, device="cpu")
    else:
        _drop_idle_rules(options, offset, q_length, kv_length)
        if options:
            options["q_offset"] = offset
    if attention_mask is not None:
        keys: Any = attention_mask
        if first_key or keys.shape[1] != kv_length:
            keys = masking_utils.prepare_padding_mask(keys, kv_length, first_key)
            keys = keys[:, first_key : first_key + kv_length]
        if not keys.all():
            options["key_mask"] = keys[:batch_size]
    if not options and (skip_full or (q_length == 1 and as_sdpa and may_skip)):
        return None
    shape = (batch_size, 1, q_length, kv_length)
    return LazyMask(shape, kwargs.get("dtype", torch.float32), options)


def _is_simple(q_offset: int | Tensor, kv_offset: int | Tensor, padding: Tensor | None) -> bool:
    for offset in (q_offset, kv_offset):
        if isinstance(offset, Tensor) and offset.numel() != 1:
            return False
    return padding is None or (padding.ndim == 2 and padding.dtype == torch.bool)


def _band(rule: Callable[..., Any], size: int | None) -> Options | None:
    """Return the options that mean the same as a mask rule, or None if it is not a known one."""
    if rule is masking_utils.causal_mask_function:
        return {"causal": True}
    if rule is masking_utils.bidirectional_mask_function:
        return {}
    if type(size) is int and size > 0:
        if _same(rule, masking_utils.sliding_window_causal_mask_function(size)):
            return {"causal": True, "window": (size - 1, 0)}
        if _same(rule, masking_utils.sliding_window_bidirectional_mask_function(size)):
            return {"window": (size, size)}
    return None


def _same(a: object, b: object) -> bool:
    """Whether two closures run the same code on the same integers."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = [tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b)]
        return a.__code__ is b.__code__ and _same(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is int and a == b


def _drop_idle_rules(options: Options, offset: int, L: int, S: int) -> None:
    """Remove the rules that hide no key, as for most steps of generation."""
    if "window" in options:
        left, right = options["window"]
        if offset + L - 1 <= left and ("causal" in options or offset + right >= S - 1):
            del options["window"]
    if offset >= S - 1:
        options.pop("causal", None)
