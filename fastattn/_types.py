"""Type aliases of the public signatures."""

from __future__ import annotations

from typing import Any, Literal, Protocol, TypeAlias

from numpy.typing import ArrayLike, NDArray


class SupportsDLPack(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


Input: TypeAlias = ArrayLike | SupportsDLPack
Result: TypeAlias = NDArray[Any]
Window: TypeAlias = tuple[int | None, int | None]
Layout: TypeAlias = Literal["HLD", "LHD"]
Precision: TypeAlias = Literal["highest", "high", "low"]
