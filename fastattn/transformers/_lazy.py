"""A mask that holds only its structure until something reads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..torch._kernel import Options

_CPU = torch.device("cpu")
_aten = torch.ops.aten


def _on_values(name: str) -> Callable[..., Any]:
    """Make the method `name`, for those of `Tensor` that read memory past the dispatcher."""

    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.give_out(), name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    """A tensor whose values are made only for code other than our attention function.

    It reads, saves and loads as a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def to_values(self) -> Tensor:
        """Return the values as an ordinary tensor, to be read and not kept."""
        raise NotImplementedError

    def give_out(self) -> Tensor:
        """Return the values as an ordinary tensor, through which they may be changed."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def read(x: Deferred) -> Tensor:
            return x.give_out() if func.is_view or func._schema.is_mutable else x.to_values()

        args, kwargs = tree_map_only(Deferred, read, (args, kwargs or {}))
        return func(*args, **kwargs)

    numpy = _on_values("numpy")
    data_ptr = _on_values("data_ptr")
    untyped_storage = _on_values("untyped_storage")
    __dlpack__ = _on_values("__dlpack__")

    def tolist(self) -> Any:
        return self.to_values().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_values().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.to_values().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.to_values())


class LazyMask(Deferred):
    """The additive ``(B, 1, L, S)`` mask of "eager", which is built only if something reads it.

    Most models only pass their mask on to the attention function, which takes `options` in its
    place. Some add to it or slice it first, and every model understands the mask of "eager".
    """

    options: Options
    #: The bounds of packed documents that `options` already honour.
    bounds: object
    #: Holds the values once the model has a view of them or has written to them. Aliases share it.
    given_out: list[Tensor]

    @staticmethod
    def __new__(
        cls: Any, shape: tuple[int, ...], dtype: torch.dtype, options: Options, bounds: object
    ) -> LazyMask:
        mask: LazyMask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        mask.options, mask.bounds, mask.given_out = options, bounds, []
        return mask

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Gradient checkpointing detaches a layer's inputs, and must then repeat the same call.
        if func is _aten.detach.default or func is _aten.alias.default:
            (mask,) = args
            alias = cls(mask.shape, mask.dtype, mask.options, mask.bounds)
            alias.given_out = mask.given_out
            return alias
        return super().__torch_dispatch__(func, types, args, kwargs)

    def to_values(self) -> Tensor:
        return self.given_out[0] if self.given_out else self._build()

    def give_out(self) -> Tensor:
        self.given_out[:] = [self.to_values()]
        return self.given_out[0]

    def is_intact(self) -> bool:
        """Whether `options` still stand for the values: looking at a mask changes no result."""
        if not self.given_out:
            return True
        values = self.given_out[0]
        if torch.compiler.is_compiling() or values.requires_grad:
            return False
        return torch.equal(values, self._build())

    def _build(self) -> Tensor:
        return additive(self.options, self.shape, self.dtype)


def additive(options: Options, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return the mask that "eager" would add to its scores in place of `options`."""
    values = torch.zeros(shape, dtype=dtype, device="cpu")
    return values.masked_fill_(~visible(options, shape[2], shape[3]), torch.finfo(dtype).min)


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
