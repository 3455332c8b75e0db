"""Guesses the inputs of a model from the names in its signature and its configuration."""

import inspect
import itertools

import torch

from .shrink import FIRST_SPECIAL

BATCH, TOKENS, PADDING = 2, 12, 2


def setting(config, *names, default=None):
    for name in names:
        if (value := getattr(config, name, None)) is not None:
            return value[0] if isinstance(value, list | tuple) else value
    return default


def candidates(model):
    """Yield inputs that may suit a model, those with the most modalities first."""
    names = inspect.signature(model.forward).parameters
    torch.manual_seed(1)
    text = {}
    vocabulary = min(
        FIRST_SPECIAL, setting(model.config.get_text_config(), "vocab_size", default=99)
    )
    for name, length in (("input_ids", TOKENS), ("decoder_input_ids", TOKENS - 3)):
        if name in names:
            text[name] = torch.randint(vocabulary // 4, vocabulary, (BATCH, length))
    if "bbox" in names:
        text["bbox"] = torch.randint(60, (BATCH, TOKENS, 4)).sort().values
    for media in itertools.chain(
        _images(model, names), _sounds(model, names), _others(model, names)
    ):
        if marked := _with_placeholders(model, names, text, media):
            yield marked
        elif not setting(model.config, "image_token_id", "audio_token_id"):
            yield text | media
    if text:
        yield text


def _images(model, names):
    config = setting(model.config, "vision_config", default=model.config)
    name = next((x for x in ("pixel_values", "pixel_values_videos") if x in names), None)
    patch = setting(config, "patch_size", default=16)
    side = setting(config, "image_size", default=64)
    channels = setting(config, "num_channels", "in_channels", default=3)
    if "grid_thw" in names or "image_grid_thw" in names:
        prefix = "image_" * ("image_grid_thw" in names)
        features = channels * setting(config, "temporal_patch_size", default=1) * patch**2
        grid = {f"{prefix}grid_thw": torch.tensor([[1, 4, 4]] * BATCH)}
        yield {name or "hidden_states": torch.randn(BATCH * 16, features)} | grid
    elif name and type(side) is int:
        side = min(side, 256)
        sizes = {"image_sizes": torch.full((BATCH, 2), side)} if "image_sizes" in names else {}
        for axes in ((), (setting(config, "num_frames", default=1),)):
            yield {name: torch.randn(BATCH, *axes, channels, side, side)} | sizes


def _sounds(model, names):
    config = setting(model.config, "audio_config", "encoder_config", default=model.config)
    bins = setting(
        config,
        "num_mel_bins",
        "feature_projection_input_dim",
        "input_feat_per_channel",
        "input_dim",
        default=80,
    )
    if "input_features" in names:
        frames = 2 * setting(config, "max_source_positions", default=32)
        yield {"input_features": torch.randn(BATCH, bins, frames)}
        yield {"input_features": torch.randn(BATCH, frames, bins)}
    if "input_values" in names:
        yield {"input_values": torch.randn(BATCH, 4000)}
        yield {"input_values": torch.randn(BATCH, 1, 7680)}
        yield {"input_values": torch.randn(BATCH, setting(config, "max_length", default=64), bins)}


def _others(model, names):
    config = model.config
    if "past_values" in names:
        length = setting(config, "context_length", default=32)
        yield {
            "past_values": torch.randn(
                BATCH, length, setting(config, "num_input_channels", default=1)
            )
        }
        yield {"past_values": torch.randn(BATCH, length)}
    if "inputs_embeds" in names and "input_ids" not in names:
        yield {
            "inputs_embeds": torch.randn(BATCH, TOKENS, setting(config, "hidden_size", default=8))
        }


def _with_placeholders(model, names, text, media):
    """A multimodal prompt has one special token for each feature of its image or sound."""
    modality = "image" if "pixel_values" in media else "audio"
    token = setting(model.config, f"{modality}_token_id", f"{modality}_token_index")
    if token is None or "input_ids" not in text:
        return None
    try:
        features = getattr(model.base_model, f"get_{modality}_features")(**media).pooler_output
        features = features if isinstance(features, torch.Tensor) else torch.cat(list(features))
    except Exception:  # this guess at the media's shape is wrong
        return None
    span = torch.full((BATCH, features[..., 0].numel() // BATCH), token)
    ids = torch.cat([text["input_ids"][:, :4], span, text["input_ids"][:, 4:]], dim=1)
    kinds = {
        x: (ids == token).long() for x in ("token_type_ids", "mm_token_type_ids") if x in names
    }
    return text | media | kinds | {"input_ids": ids}


def padded(model, inputs, side):
    """Return the inputs with padding in their first row, or None if the model takes no mask."""
    names = inspect.signature(model.forward).parameters
    main = next(
        (
            x
            for x in ("input_ids", "inputs_embeds", "input_values", "input_features")
            if x in inputs
        ),
        None,
    )
    masks = {}
    for name, source in (("attention_mask", main), ("decoder_attention_mask", "decoder_input_ids")):
        # The decoder of a diffusion model takes a mask over its prompt too.
        if (
            name in names
            and source in inputs
            and (source == main or not hasattr(model.config, "canvas_length"))
        ):
            length = inputs[source].shape[1]
            count = PADDING if length < 1000 else length // 4
            masks[name] = torch.ones(BATCH, length, dtype=torch.int64)
            masks[name][0, slice(count) if side == "left" else slice(-count, None)] = 0
    return inputs | masks if masks else None
