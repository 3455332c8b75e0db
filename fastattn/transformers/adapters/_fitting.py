"""What the adapters share: the proof that one still fits its model, and the call to attention."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from .._names import is_ours
from .._wrapping import wrap

# The layers that have passed, each with the methods that it had then.
_FITTED: dict[type, list[Any]] = {}


def attend(layer: Any, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    """Call the attention function that a layer's configuration names."""
    function: Any = AttentionInterface._global_mapping[layer.config._attn_implementation]
    return function(layer, *arguments, **keywords)  # type: ignore[no-any-return]


@contextlib.contextmanager
def failing_clearly(prefix: str) -> Iterator[None]:
    """Turn whatever goes wrong while adapting a model into one error that says what to do."""
    try:
        yield
    except (
        AssertionError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(
            f"fastattn's adapter does not fit the {prefix} of Transformers "
            f"{transformers.__version__}: leave attn_implementation unset. "
            f"({type(error).__name__}: {error})"
        ) from error


def replace(kind: type, name: str, parameters: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method that we stand in for, so it must take exactly the `parameters` that we know."""
    actual = " ".join(inspect.signature(getattr(kind, name)).parameters)
    if actual != f"self {parameters}":
        raise TypeError(f"{kind.__name__}.{name} takes ({actual}), not (self {parameters})")
    wrap(kind, name, wrapper)


def keep_configs(kind: type, model: Any) -> None:
    """Let layers that keep no configuration know which implementation their model has now."""
    wrap(kind, "__init__", _build_with_config)
    for child in model.children():
        _give_config(kind, child, model.config)


def _build_with_config(
    original: Callable[..., None], layer: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    original(layer, config, *args, **kwargs)
    layer.config = config


def _give_config(kind: type, module: Any, config: PreTrainedConfig) -> None:
    if isinstance(module, kind):
        vars(module).setdefault("config", config)
    for child in module.children():
        _give_config(kind, child, getattr(module, "config", config))


def prove(
    kinds: tuple[type, ...],
    config: Callable[[], Any],
    build: Callable[[Any], nn.Module],
    shape: tuple[int, ...],
    *others: Tensor,
) -> None:
    """Check that a small layer gives "eager"'s result, unless `kinds` are as they last were."""
    methods = [x for kind in kinds for x in vars(kind).values()]
    if _FITTED.get(kinds[0]) == methods:
        return
    # A model may be loading, on the meta device and in a half type.
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        settings = config()
        settings._attn_implementation = "eager"
        layer = build(settings).float().eval()
        for weight in layer.parameters():
            weight.copy_(torch.randn(weight.shape) / 2)
        x = torch.randn(shape, dtype=torch.float32)
        want = layer(x, *others)[0]
        settings._attn_implementation = "fastattn"
        if not any(map(is_ours, layer.modules())):
            raise TypeError("its layers do not know their implementation")
        torch.testing.assert_close(layer(x, *others)[0], want, rtol=1e-3, atol=1e-3)
    _FITTED[kinds[0]] = methods
