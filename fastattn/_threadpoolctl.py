"""Lets threadpoolctl set the thread count, as scikit-learn and joblib expect."""

from __future__ import annotations

import os

from threadpoolctl import LibController, register  # type: ignore[import-untyped,unused-ignore]

from . import _core
from ._version import __version__


class Controller(LibController):  # type: ignore[misc]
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
        return __version__


register(Controller)
