"""What a running call of a model knows, and Transformers does not pass to those who need it.

`_calls` sets it on entering a model's `forward`, and puts it back on leaving. It lasts no longer,
so whatever a checkpoint's second pass needs must travel in the layers' arguments: the mask
function reads the bounds here, and the mask carries them on.
"""

from __future__ import annotations

import collections
import threading
from typing import Any

from torch import Tensor

from ..torch._private import assume_constant_result, hide_from_compiler

#: `cu_seq_lens_q` and `cu_seq_lens_k`, which are equal unless some keys are cached.
Bounds = tuple[Tensor, Tensor]


class _Running(threading.local):
    def __init__(self) -> None:
        #: The innermost model and its bounds, if it has any and its `forward` is the library's.
        self.packed: tuple[Any, Bounds] | None = None
        #: The keywords given to the outermost model.
        self.keywords: dict[str, Any] | None = None
        #: The 2-D attention mask of the last causal mask that this call made.
        self.padding: Tensor | None = None
        #: The model of whose result only the real tokens will be read, and one more position in
        #: each row, if any.
        self.reader: tuple[Any, Tensor | int | None] | None = None
        #: Whether the caller of sentence-transformers asked for the states of tokens.
        self.wants_tokens = False


running = _Running()
_EVENTS: collections.Counter[str] = collections.Counter()
# The classes that have been seen to cause an event. A compiled graph repeats it without a sign.
_SEEN: set[tuple[type, str]] = set()


def running_bounds(config: Any) -> Bounds | None:
    """Return the bounds of the running model, to a mask or a layer that has its configuration."""
    packed = running.packed
    return packed[1] if packed is not None and type(packed[0].config) is type(config) else None


# The compiler runs these while it traces, and leaves them out of its graph and its guards.


@assume_constant_result
@hide_from_compiler
def note(event: str) -> None:
    """Count one "attention", or one use of "bounds"."""
    _EVENTS[event] += 1


@assume_constant_result
@hide_from_compiler
def count(event: str) -> int:
    return _EVENTS[event]


@assume_constant_result
@hide_from_compiler
def has_caused(kind: type, event: str, before: int) -> bool:
    """Whether this call of a class, or an earlier one, raised the count of `event`."""
    if _EVENTS[event] > before:
        _SEEN.add((kind, event))
    return (kind, event) in _SEEN
