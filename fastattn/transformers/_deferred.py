"""Tensors that hold only their structure until something reads them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ..torch._private import make_wrapper_subclass, may_write, no_torch_function, tree_map_only

_CPU = torch.device("cpu")


def _on_values(name: str) -> Callable[..., Any]:
    """Make the method `name`, for those of `Tensor` that read memory past the dispatcher."""

    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.give_out(), name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    """A tensor whose values are made only for code other than our attention function.

    It reads, saves and loads as a plain tensor.
    """

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    #: The values, once something has a view of them or has written to them.
    given_out: Tensor | None = None

    @classmethod
    def make(cls, shape: tuple[int, ...], dtype: torch.dtype) -> Self:
        return make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)

    def _build(self) -> Tensor:
        raise NotImplementedError

    def to_values(self) -> Tensor:
        """Return the values as an ordinary tensor, to be read and not kept."""
        return self._build() if self.given_out is None else self.given_out

    def give_out(self) -> Tensor:
        """Return the values as an ordinary tensor, through which they may be changed."""
        self.given_out = self.to_values()
        return self.given_out

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def read(x: Deferred) -> Tensor:
            return x.give_out() if may_write(func) else x.to_values()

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
