"""Every private name of PyTorch that fastattn uses, and why no public one will do.

No other file may name one, so a new release of PyTorch is checked against this file alone. Most
entries are plain aliases, which cost nothing on the path of a small call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._compile import _disable_dynamo
from torch._functorch.pyfunctorch import (
    retrieve_current_functorch_interpreter,
    temporarily_clear_interpreter_stack,
)
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.jit import _trace
from torch.jit._builtins import _register_builtin
from torch.nn.attention import flex_attention
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

_F = TypeVar("_F", bound=Callable[..., Any])

# ---- Who is watching a call
# A call that nothing watches bypasses the dispatcher, which costs more than a small attention.
# PyTorch has no public way to ask most of these. Where it has (`torch.jit.is_tracing`,
# `is_autocast_enabled`, `flash_sdp_enabled`), that takes several times as long.

dispatch_mode_count = _C._len_torch_dispatch_stack
is_function_mode_enabled = _C._is_torch_function_mode_enabled
is_jit_tracing = _C._is_tracing
is_profiling = _C._autograd._profiler_enabled
are_func_transforms_active = _C._are_functorch_transforms_active
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_flash_sdp_enabled = _C._get_flash_sdp_enabled


def is_forward_ad_active() -> bool:
    """Whether a `forward_ad.dual_level` is open."""
    return forward_ad._current_level >= 0


def are_all_transforms_vmap() -> bool:
    """Whether every `torch.func` transform at work is `vmap`, the one that the operator serves."""
    levels = _C._functorch.get_interpreter_stack() or ()
    return all(level.key() == _C._functorch.TransformType.Vmap for level in levels)


# ---- Tensors whose memory does not hold their values
# They have the type `Tensor`, and no public property tells them apart.

has_storage = _C._has_storage
is_batched = _C._functorch.is_batchedtensor
is_grad_tracking = _C._functorch.is_gradtrackingtensor

#: What `torch.export` traces with. It is the one tensor subclass that the drop-in serves.
FakeTensor = fake_tensor.FakeTensor

# ---- Autograd


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """Return `function.apply` without its checks for `torch.func`, which take microseconds."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    """Pass a call on from an operator's autograd kernel.

    `torch.library.register_autograd` does the same, but cannot tell the operator whether gradients
    are needed, and so whether to compute row statistics and an unrounded result.
    """
    with _C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)


# A checkpoint runs a call twice, and both runs must take the same route. These three are the only
# signs of a checkpoint.


def has_saved_tensor_hooks() -> bool:
    """Whether `saved_tensors_hooks` are set, as a non-reentrant checkpoint sets them."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_in_function_forward() -> bool:
    """Whether an `autograd.Function` is running its forward pass, which turns forward mode off."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return bool(_C._current_graph_task_id() >= 0)


# ---- vmap
# `torch.library.register_vmap` takes 0.3 ms to walk the operator's arguments. These are its parts.

unwrap_batched = _C._functorch._unwrap_batched
add_batch_dim = _C._functorch._add_batch_dim
_BATCHED = _C.DispatchKeySet(_C.DispatchKey.FuncTorchBatched)


def vmap_level_and_size() -> tuple[int, int]:
    """Return the level of the innermost `vmap`, and the size of its mapped axis."""
    interpreter: Any = retrieve_current_functorch_interpreter()
    return interpreter.level(), interpreter.batch_size()


def below_vmap() -> Any:
    """Return a context in which operators skip the innermost `vmap`."""
    return _C._ExcludeDispatchKeyGuard(_BATCHED)


# ---- The compiler
# Each public twin imports the compiler at once, which takes seconds.

#: Until this module is imported, nothing can be compiled.
COMPILER_MODULE = "torch._dynamo"

#: `torch.compiler.disable`, which waits with that import until the function is called.
disable_compiler_lazily = _disable_dynamo


def hide_from_compiler(kernel: _F) -> _F:
    """Keep `torch.compile` from tracing a kernel that the dispatcher calls in an eager stretch."""
    frames: Any = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def assume_constant_result(function: _F) -> _F:
    """Do what `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# ---- The drop-in and `patch`

#: `torch.jit` has this too, but does not list it.
TracerWarning = _trace.TracerWarning

#: PyTorch's function, even after a program has put the drop-in in its place in `nn.functional`.
native_sdpa = _C._nn.scaled_dot_product_attention

#: Makes TorchScript take a function for an operator, so that a scripted module needs no Python.
register_script_builtin = _register_builtin

# Compiled graphs and the fused layers reach attention only through these operators.
FUSED_SDPA = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FUSED_SDPA_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
MULTI_HEAD_ATTENTION = torch.ops.aten._native_multi_head_attention.default


def below_backend_select(operator: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
    """Pass a call on to PyTorch's kernel. Dispatch keys have no public type."""
    return operator.redispatch(keys.remove(_C.DispatchKey.BackendSelect), *arguments, **keywords)


def unregister(library: Any) -> None:
    """Remove a `torch.library.Library`'s kernels now. The public way is to wait for its end."""
    library._destroy()


def forget_routes(operator: Any) -> None:
    """Clear what the dispatcher's twin in Python, which tracers use, remembers of an operator."""
    operator._dispatch_cache.clear()


# `nn.TransformerEncoder` packs padded input as a strided nested tensor, which has no public sizes
# and no public constructor that does not copy.

nested_sizes = Tensor._nested_tensor_size


def nested_like(x: Tensor, buffer: Tensor) -> Tensor:
    """Return a view of the flat `buffer` with the sizes and strides of the nested tensor `x`."""
    places = x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(buffer, x._nested_tensor_size(), *places)


# ---- FlexAttention

# The tracer runs in every call, and `torch.vmap` would take much of its time to walk five scalars.
enter_vmap = _C._functorch._vmap_increment_nesting
exit_vmap = _C._functorch._vmap_decrement_nesting

remove_batch_dim = _C._functorch._remove_batch_dim


@contextlib.contextmanager
def vmap_level(size: int) -> Iterator[int]:
    """Open a level of `vmap`, for `add_batch_dim` and `remove_batch_dim`."""
    level = enter_vmap(size, "error")
    try:
        yield level
    finally:
        exit_vmap()


def for_each_batched_gradient(function: Callable[..., Any], *gradients: Any) -> Any:
    """Call `function` once, or for each gradient of a pass with `is_grads_batched=True`.

    That option uses an older `vmap`, for which a function can define no rule.
    """
    is_batched = [x is not None and _C._functorch.is_legacy_batchedtensor(x) for x in gradients]
    if not any(is_batched):
        return function(*gradients)
    level = _C._vmapmode_increment_nesting() - 1
    _C._vmapmode_decrement_nesting()
    size = len(torch._remove_batch_dim(gradients[is_batched.index(True)], level, 0, 0))
    rows = [
        [x] * size if x is None else torch._remove_batch_dim(x, level, size, 0) for x in gradients
    ]
    results = zip(*(function(*x) for x in zip(*rows, strict=True)), strict=True)
    return [
        x[0] if x[0] is None else torch._add_batch_dim(torch.stack(x), 0, level) for x in results
    ]


def is_tracing_by_mode() -> bool:
    """Whether a dispatch mode is recording a graph or faking tensors, and not merely looking on."""
    modes = _get_current_dispatch_mode_stack() if dispatch_mode_count() else ()
    before_dispatch = torch._ops._len_torch_dispatch_stack_pre_dispatch()  # type: ignore[no-untyped-call]
    return bool(before_dispatch) or any(mode.is_infra_mode() for mode in modes)


#: The level of the innermost `torch.func` transform that has wrapped a tensor, or -1.
transform_level = _C._functorch.maybe_get_level

#: Unlike a comparison of addresses, it also takes tensors that have no storage.
share_memory = _C._is_alias_of  # type: ignore[attr-defined]


def is_custom_operator(function: object) -> bool:
    """Whether this is in `torch.ops`, and not one of ATen's. Operators have no public type."""
    kinds = torch._ops.OperatorBase, torch._ops.OpOverloadPacket
    return isinstance(function, kinds) and not str(function).startswith("aten.")


def write_count(x: Tensor) -> int:
    """Return the counter by which autograd notices writes. An inference tensor has none."""
    return 0 if x.is_inference() else x._version


def without_dispatch_modes() -> Any:
    """Return a context that hides operations from dispatch modes, which have no public way out."""
    return _disable_current_modes() if dispatch_mode_count() else contextlib.nullcontext()


def unwatched() -> Any:
    """Return a context that hides operations from `torch.func` too."""
    return _without_transforms() if are_func_transforms_active() else without_dispatch_modes()


@contextlib.contextmanager
def _without_transforms() -> Iterator[None]:
    with without_dispatch_modes(), temporarily_clear_interpreter_stack():
        yield


@assume_constant_result
def may_break_graph() -> bool:
    """Whether the compiler, which is at work, would let a call stay outside its graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


def call_with_side_effects(function: Callable[[], Tensor]) -> Tensor:
    """Let the compiler enter a mode within a checkpoint, which it takes for a lasting change."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function)


def add_dq_write_order(mask: Any, dq_kv_order: bool) -> None:
    """Give a `BlockMask` what `compute_dq_write_order` asks for, which only GPU kernels read."""
    orders = flex_attention._compute_dq_write_order_from_block_mask(mask, dq_kv_order)
    mask.dq_write_order, mask.dq_write_order_full = orders
    mask.dq_kv_order_spt = dq_kv_order


# ---- Transformers

# A mask that is filled in only when it is read is a wrapper subclass, as in PyTorch's guide to
# `__torch_dispatch__`. None of that guide's names is public.

make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
tree_map_only = _pytree.tree_map_only


def may_write(operator: Any) -> bool:
    """Whether an operator changes an argument, or returns a view through which others may."""
    return bool(operator.is_view or operator._schema.is_mutable)


def storage_users(x: Tensor) -> int:
    """Return how many tensors share the memory of `x`. A cache overwrites only what none shows."""
    return _C._storage_Use_Count(x.untyped_storage()._cdata)


def is_making_graph() -> bool:
    """Whether a compiler is tracing a function that Dynamo left whole, or it runs for real."""
    keys = _C._TorchDispatchModeKey
    return any(_C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` was called, or its `forward` was replaced by a compiled one."""
    is_replaced = hasattr(module.forward, "_torchdynamo_orig_callable")
    return is_replaced or module._compiled_call_impl is not None


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """Return a module's forward hooks, which have a public way in and none to list them."""
    return list(module._forward_hooks.values())


#: Checks a tensor's value inside a compiled graph. `torch._check` takes only sizes.
assert_in_graph = torch._assert_async


def forward_pre_hooks(module: torch.nn.Module) -> Any:
    """Return a module's forward pre-hooks, which nothing public lists either."""
    return module._forward_pre_hooks.values()


def has_fast_products(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies this half type here. If not, PyTorch uses plain loops."""
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    ops = torch.ops.mkldnn
    is_bfloat16 = dtype == torch.bfloat16
    return bool(ops._is_mkldnn_bf16_supported() if is_bfloat16 else ops._is_mkldnn_fp16_supported())
