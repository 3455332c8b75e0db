"""The commonest call of inference, on the shortest path.

Between a model's matrix products the caches are cold, and at 16 tokens the general path takes as
long as the kernel. It gives the same bits for whatever this one serves.
"""

from __future__ import annotations

from torch import Tensor, empty, get_num_threads, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _core
from ..torch._bypass import SCALAR_TYPES, are_plain, is_watched
from ..torch._kernel import Options

_SERVED = frozenset(
    ("scale", "causal", "window", "q_offset", "softcap", "precision", "key_mask", "bias", "sinks")
)


def attend_quickly(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor | None:
    """Return the ``(B, L, H, Dv)`` result of a call that nothing watches or records, or None."""
    if is_watched() or is_grad_enabled() or _is_any_autocast_enabled() or not are_plain((q, k, v)):
        return None
    lent: Options = {"openmp": True, "threads": get_num_threads()}
    try:
        for name, given in options.items():
            if name not in _SERVED:
                return None
            if type(given) in SCALAR_TYPES:
                lent[name] = given
            elif are_plain((given,)):
                lent[name] = to_dlpack(given)
            else:
                return None
        if not (dtype := q.dtype) is k.dtype is v.dtype:
            return None
        B, H, L, _ = q.shape
        out = empty(size=(B, L, H, v.shape[3]), dtype=dtype, device="cpu")
        result = to_dlpack(out.transpose(1, 2))
        _core.forward(to_dlpack(q), to_dlpack(k), to_dlpack(v), lent, result, None, None)
    except (TypeError, ValueError, IndexError, RuntimeError, BufferError):
        return None  # the general path serves other ranks and types, and names what is wrong
    return out
