"""What a function reads besides its arguments, so that a change shows without calling it again.

One call shows its tensors. A search finds the places where it gets those and other objects: it
follows closures, defaults, containers, and the globals and attributes that the code names.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# A copy shows the writes that a version counter misses, through `.data` or NumPy. Larger tensors
# would cost a call too much to compare.
_MOST_COPIED_BYTES = 4 << 20
_LIBRARIES = ("torch", "numpy", "math", "builtins")  # whose globals and classes are not searched
_CALLS = {"__call__", "forward"}  # which no caller names, and which count only if they ran
_LOOKUPS = {"__getitem__", "__getattr__", "__contains__"}  # which no caller names either
_NUMBERS = (bool, int, float, str)
_ABSENT = object()


class _Members:
    """The attributes that an object keeps in `__slots__`, as if they were its `__dict__`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._members = {
            name: member
            for kind in reversed(type(owner).__mro__)
            if "__slots__" in vars(kind)
            for name, member in vars(kind).items()
            if isinstance(member, MemberDescriptorType)
        }

    def keys(self) -> set[str]:
        return set(self._members)

    def get(self, name: str, default: object = None) -> object:
        try:
            return self._members[name].__get__(self._owner)
        except AttributeError:
            return default

    def __setitem__(self, name: str, value: object) -> None:
        self._members[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._members[name].__delete__(self._owner)


class _Slot(NamedTuple):
    """A place whose value can be replaced: a cell, a name in a dict, or a whole container."""

    holder: Any
    name: str | None = None

    def read(self) -> tuple[Any, ...]:
        if isinstance(self.holder, CellType):
            with contextlib.suppress(ValueError):
                return (self.holder.cell_contents,)
            return (_ABSENT,)
        if self.name is not None:
            return (self.holder.get(self.name, _ABSENT),)
        if isinstance(self.holder, dict):
            return (*self.holder, *self.holder.values())
        return tuple(self.holder)

    def holds(self, values: tuple[Any, ...]) -> bool:
        now = self.read()
        return len(now) == len(values) and all(map(_same, now, values))

    def write(self, values: tuple[Any, ...]) -> None:
        holder = self.holder
        if isinstance(holder, CellType):
            if values[0] is _ABSENT:
                del holder.cell_contents
            else:
                holder.cell_contents = values[0]
        elif isinstance(holder, list | deque):
            holder.clear()
            holder.extend(values)
        elif isinstance(holder, set):
            holder.clear()
            holder.update(values)
        elif isinstance(holder, MappingProxyType):
            raise RuntimeError(f"the class attribute {self.name} changed before the backward pass")
        elif self.name is None:
            holder.clear()
            holder.update(zip(values, values[len(values) // 2 :], strict=False))
        elif values[0] is _ABSENT:
            del holder[self.name]
        else:
            holder[self.name] = values[0]


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _NUMBERS and a == b)


class Contents:
    """Tells whether an array has been written."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._outline = self._describe()
        self._copy = None
        if isinstance(array, np.ndarray):
            self._copy = array.copy()
        elif self._is_dense() and (array.is_inference() or array.nbytes <= _MOST_COPIED_BYTES):
            self._copy = array.detach().clone()

    def _is_dense(self) -> bool:
        x = self._array
        return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.layout == torch.strided

    def _describe(self) -> tuple[Any, ...]:
        x = self._array
        if isinstance(x, np.ndarray) or x.is_inference():
            return x.shape, x.dtype
        return x._version, x.dtype, self._is_dense() and (x.shape, x.data_ptr())

    def are_unchanged(self) -> bool:
        if self._describe() != self._outline:
            return False
        if isinstance(self._copy, np.ndarray):
            return bool(self._copy.tobytes() == self._array.tobytes())
        return (
            self._copy is None
            or torch.equal(self._copy, self._array)
            or torch.allclose(self._copy, self._array, 0, 0, equal_nan=True)
        )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class _Recorder(TorchFunctionMode):
    """Notes the tensors that PyTorch is given, and the code that is running then."""

    def __init__(self) -> None:
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.code: set[CodeType] = set()
        self._outermost = inspect.currentframe().f_back  # type: ignore[union-attr]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, Tensor) and not torch._C._functorch.is_batchedtensor(x):
                self.tensors[id(x)] = x
        frame = inspect.currentframe()
        while frame is not None and frame is not self._outermost:
            self.code.add(frame.f_code)
            frame = frame.f_back
        return func(*args, **(kwargs or {}))


def _record(probe: Callable[[], object]) -> tuple[list[Tensor], set[CodeType]]:
    """The tensors that outlive the call are those that it did not make."""
    recorder = _Recorder()
    with torch.no_grad(), recorder:
        probe()
    del recorder._outermost
    return list(recorder.tensors.values()), recorder.code


class Captured:
    """The state that a function reads, as it is now. `probe` calls it once."""

    def __init__(self, function: object, probe: Callable[[], object]) -> None:
        tensors, self._code = _record(probe)
        self._slots: dict[tuple[int, str | None], tuple[_Slot, tuple[Any, ...]]] = {}
        self._arrays = [Contents(x) for x in tensors]
        self._names = set(_LOOKUPS)
        self._namespaces: list[Any] = []
        seen: dict[int, object] = {}
        waiting = [function]
        while waiting:
            while waiting:
                x = waiting.pop()
                if type(x) not in _NUMBERS and id(x) not in seen:
                    seen[id(x)] = x
                    waiting += self._parts(x)
            # New code may name attributes of objects that were reached before it.
            for space in self._namespaces:
                for name in space.keys() & self._names:
                    waiting += self._watch(space, name)
                for name in space.keys() & _CALLS:
                    if getattr(space.get(name), "__code__", None) in self._code:
                        waiting += self._watch(space, name)

    def _watch(self, holder: Any, name: str | None = None) -> tuple[Any, ...]:
        if (id(holder), name) in self._slots:
            return ()
        slot = _Slot(holder, name)
        self._slots[id(holder), name] = slot, (values := slot.read())
        return values

    def _parts(self, x: Any) -> Iterator[Any]:
        if isinstance(x, Tensor):
            return
        if isinstance(x, np.ndarray):
            self._arrays.append(Contents(x))
        elif isinstance(x, list | deque | set | dict | CellType):
            yield from self._watch(x)
        elif isinstance(x, tuple | frozenset):
            yield from x
        elif isinstance(x, FunctionType):
            yield x.__closure__, x.__defaults__, x.__kwdefaults__
            if not _is_library(x.__globals__.get("__name__")):
                names = set(_names_in(x.__code__))
                self._names |= names
                for name in names & x.__globals__.keys():
                    yield from self._watch(x.__globals__, name)
        elif isinstance(x, MethodType):
            yield x.__func__, x.__self__
        elif isinstance(x, functools.partial):
            yield x.func, x.args, x.keywords
        elif isinstance(x, property):
            yield x.fget
        elif isinstance(x, staticmethod | classmethod):
            yield x.__func__
        elif isinstance(x, type):
            self._namespaces += [vars(c) for c in x.__mro__ if not _is_library(c.__module__)]
        elif not (isinstance(x, ModuleType) and _is_library(x.__name__)):
            yield type(x)
            if isinstance(x, torch.nn.Module):
                self._namespaces += [x._parameters, x._buffers, x._modules]
                if hasattr(x, "__getitem__"):  # as in a ModuleList, whose items no code names
                    yield x._parameters, x._modules
            if hasattr(type(x), "__slots__"):
                self._namespaces.append(_Members(x))
            if isinstance(getattr(x, "__dict__", None), dict):
                self._namespaces.append(vars(x))

    def forget_changes(self) -> None:
        """Stop watching what has changed so far: a function's own counters, logs and caches."""
        self._slots = {key: x for key, x in self._slots.items() if x[0].holds(x[1])}

    def is_unchanged(self) -> bool:
        """Tell whether a call now would read what one would have read then."""
        same_objects = all(slot.holds(values) for slot, values in self._slots.values())
        return same_objects and all(x.are_unchanged() for x in self._arrays)

    @contextlib.contextmanager
    def restored(self, name: str) -> Iterator[None]:
        """Put replaced values back for a while, as a loop's variables are by the backward pass."""
        if not all(x.are_unchanged() for x in self._arrays):
            raise RuntimeError(
                f"a tensor that {name} reads was modified by an inplace operation before the "
                "backward pass, which needs it"
            )
        with contextlib.ExitStack() as undo:
            for slot, values in self._slots.values():
                if not slot.holds(values):
                    now = slot.read()
                    slot.write(values)
                    undo.callback(slot.write, now)
            yield
