"""The drop-in's commonest call, on the shortest path.

On 16 tokens the kernel takes 6 us and all of PyTorch's call 13, so every line here counts. Whatever
this declines goes the general way in `_sdpa`, which would also give the same bits for the rest.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, empty_like, get_num_threads, is_grad_enabled
from torch import bool as torch_bool
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _core
from ._autograd import record
from ._bypass import are_plain, is_watched
from ._kernel import FLOATS, FUSED, FUSES_GROUPS, Options, forward_for_training
from ._private import is_any_autocast_enabled, is_flash_sdp_enabled


def attend_quickly(
    q: Any, k: Any, v: Any, mask: Any, options: Options, grouped: bool
) -> Tensor | None:
    """Serve a call that PyTorch's fused kernel would take and that nothing watches, or say None.

    `options` holds no tensor and no dropout.
    """
    if is_watched() or is_any_autocast_enabled() or not is_flash_sdp_enabled():
        return None
    if not are_plain((q, k, v) if mask is None else (q, k, v, mask)):
        return None
    try:
        dtype, shape, kv_shape = q.dtype, q.shape, k.shape
        B, H, L, D = shape
        kv_batch, kv_heads, S, _ = kv_shape
        if not (
            dtype is k.dtype is v.dtype
            and dtype in FLOATS
            and kv_shape == v.shape
            and kv_batch == B
            and (kv_heads == H or (grouped and FUSES_GROUPS))
            and B * H * L * S
            and D > 1
        ):
            return None
        needs_gradient = is_grad_enabled() and (
            q.requires_grad or k.requires_grad or v.requires_grad
        )
        # The strides of k and v decide only what PyTorch would save, and whether it takes a mask.
        strides_count = needs_gradient or mask is not None or not q.is_contiguous()
        if strides_count and not q.stride()[3] == k.stride()[3] == v.stride()[3] == 1:
            return None
        name = None
        if mask is not None:
            kind = mask.dtype
            name = "mask" if kind is torch_bool else "bias" if kind is dtype else None
            if name is None or mask.ndim not in (2, 4) or mask.requires_grad:
                return None
        if needs_gradient:
            given = options if name is None else {**options, name: mask}
            return record(forward_for_training, q, k, v, given, FUSED, 1)  # type: ignore[no-any-return]

        lent = {"openmp": True, "threads": get_num_threads(), **options}
        if name is not None:
            lent[name] = to_dlpack(mask)
        out = empty_like(q)
        _core.forward(to_dlpack(q), to_dlpack(k), to_dlpack(v), lent, to_dlpack(out), None, None)
    except (ValueError, RuntimeError, BufferError):
        # Another rank, shapes that the extension refuses, or a sparse or nested tensor.
        return None
    return out
