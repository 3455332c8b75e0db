"""`patch`. `_stand_ins` has our versions of PyTorch's operators; `_registration` installs them."""

from ._registration import Patch, patch

__all__ = ["Patch", "patch"]
