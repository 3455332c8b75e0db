"""What Python calls in the extension. The modules of _cython/ do the work.

They share the C core and its threads, so they are linked into this one library. Python finds only
the module that a library is named after, and the others are loaded here, as PEP 489 describes.
"""

import sys
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader

from . import _cython

# Each uses only those before it.
for name in (
    "arrays", "tensors", "runtime", "elementwise", "options", "problem", "masks", "program",
    "attention", "gradients", "paged", "cache", "cache_cell", "cache_saving",
):
    loader = ExtensionFileLoader(f"{_cython.__name__}.{name}", __file__)
    sys.modules[loader.name] = module = module_from_spec(spec_from_loader(loader.name, loader))
    loader.exec_module(module)
    setattr(_cython, name, module)

from ._cython.arrays import MOST_FEATURES, Array, empty, integers, operand, read
from ._cython.attention import attention, attention_in_order, forward, outline, plan, weights
from ._cython.cache import CACHE_TYPES, PAGE_TOKENS, Contents, empty_contents, live_pages
from ._cython.cache_cell import Cell
from ._cython.cache_saving import Page, assemble, last_append, load_page, pages_of
from ._cython.elementwise import activate, layer_norm, merge
from ._cython.gradients import SavedCall, backward
from ._cython.options import Option, arithmetic, check_options, integer_bits, option_order
from ._cython.paged import attention_paged
from ._cython.program import MOST_INSTRUCTIONS, MOST_SLOTS, Program
from ._cython.runtime import (
    default_threads, limit_threads, select, selected, set_threads, share_small_work, targets,
)
from ._cython.tensors import (
    append_tokens, are_fusable, are_plain, borrow, borrow_all, borrow_heads_first, shape_by_token,
)
