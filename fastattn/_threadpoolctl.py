"""Lets threadpoolctl set the thread count, as scikit-learn and joblib expect, without importing it.

threadpoolctl knows only the libraries that were registered before a limit is set. A program may
import it after fastattn, so that import is watched for.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import _core

_NAME = "threadpoolctl"


def register_when_imported() -> None:
    if module := sys.modules.get(_NAME):
        _register(module)
    else:
        sys.meta_path.insert(0, _Watcher())


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # before version 3.2
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "fastattn"
        filename_prefixes = (os.path.basename(_core.__file__).lower(),)
        check_symbols = ("PyInit__core",)

        def set_additional_attributes(self) -> None:
            # Other packages have a `_core` too. Without a library, the check of symbols fails.
            if os.path.realpath(self.filepath) != os.path.realpath(_core.__file__):
                self.dynlib = None

        def get_num_threads(self) -> int:
            return _core.default_threads()

        def set_num_threads(self, num_threads: int) -> None:
            # Other libraries take a count below 1 as "no limit", and do not refuse it.
            if num_threads >= 1:
                _core.limit_threads(num_threads)

        def get_version(self) -> str:
            from . import __version__

            return __version__

    threadpoolctl.register(Controller)


class _Watcher:
    """An import finder that finds nothing itself, and leaves once threadpoolctl is loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _NAME:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for threadpoolctl's own loader until the module runs."""

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self._watcher)
        _register(module)
