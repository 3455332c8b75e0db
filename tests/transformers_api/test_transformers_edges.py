"""Where the integration meets other people's programs: nothing is wrong, or in the way."""

import copy
import pickle

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from architectures.shrink import small_config  # noqa: E402
from model_support import LEFT_PADDED, NEAR, TOKENS, bounds, pair, saved_and_loaded, use_checkpoints  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_support import kernel_calls, small_model  # noqa: E402

from fastattn.transformers._masks.create import create_mask  # noqa: E402


@torch.no_grad()
def test_a_layer_that_calls_itself_causal_follows_its_mask():
    config = small_config("phi4_multimodal").vision_config
    ours, eager = pair("Phi4MultimodalVisionModel", config)
    pixels = torch.randn(2, 3, config.image_size, config.image_size)
    assert_close(ours(pixels)[0], eager(pixels)[0], **NEAR)


@pytest.mark.parametrize("kind", ["LlamaModel", "Qwen3Model", "GPT2Model", "BertModel"])
@torch.no_grad()
def test_a_layer_called_with_no_mask_follows_sdpa(kind):
    model, x = pair(kind)[0], torch.randn(2, 12, 64)
    layer = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))[0]
    extra = {}
    if hasattr(model, "rotary_emb"):
        extra["position_embeddings"] = model.rotary_emb(x, torch.arange(12)[None])
    given = layer(x, **extra)
    model.set_attn_implementation("sdpa")
    assert_close(given, layer(x, **extra), **NEAR)


@pytest.mark.parametrize("kind", ["BertModel", "MistralModel", "MPNetModel", "Llama4TextModel"])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@torch.no_grad()
def test_vmap_over_the_attention_mask(kind):
    ours, eager = pair(kind)
    masks = (torch.arange(12) < torch.tensor([12, 7, 9, 12]).view(2, 2, 1)).long()
    given = torch.vmap(lambda mask: ours(TOKENS, mask)[0])(masks)
    wanted = torch.stack([eager(TOKENS, mask)[0] for mask in masks])
    assert_close(given[masks.bool()], wanted[masks.bool()], **NEAR)


@pytest.mark.parametrize("kind", ["GraniteSWAModel", "GptOssModel"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_weights_beside_sinks_are_eagers(kind, mode):
    with mode():
        given, wanted = (model(TOKENS, output_attentions=True) for model in pair(kind))
    assert_close((given[0], given.attentions), (wanted[0], wanted.attentions), **NEAR)


@torch.no_grad()
def test_a_window_without_a_mask_is_not_read():
    ours, eager = pair("DiffusionGemmaModel")
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS.flip(1)}
    assert_close(ours(**inputs)[0], eager(**inputs)[0], **NEAR)


@pytest.mark.parametrize("checkpoints", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize("given", ["padding", "bounds", "positions"])
def test_inputs_may_be_refilled_before_backward(given, checkpoints):
    def gradients(refill):
        model = small_model("mistral" if given == "positions" else "bert").train()
        if checkpoints:
            use_checkpoints(model, **checkpoints)
        inputs = {
            "padding": {"attention_mask": LEFT_PADDED.clone()},
            "bounds": bounds(5, 12, 24),
            "positions": {"position_ids": torch.arange(12)[None] % 7, "use_cache": False},
        }[given]
        loss = model(TOKENS, **inputs)[0].sin().sum()
        if refill:
            next(iter(inputs.values())).fill_(1)
        loss.backward()
        return model.get_input_embeddings().weight.grad

    assert torch.equal(gradients(refill=True), gradients(refill=False))


@torch.no_grad()
def test_indices_beside_a_mask_are_served():
    ours, eager = pair("GlmMoeDsaModel", num_key_value_heads=4)
    with kernel_calls() as calls:
        assert_close(ours(TOKENS)[0], eager(TOKENS)[0], **NEAR)
    assert len(calls) == ours.config.num_hidden_layers


@pytest.mark.parametrize("how", ["call", "forward", "checkpoint"])
def test_the_callers_unknown_keywords_are_ignored(how):
    model = small_model("mistral").train()
    if how == "checkpoint":
        use_checkpoints(model, use_reentrant=False)
    call = model.forward if how == "forward" else model
    logits = call(TOKENS, offset_mapping=torch.zeros(2, 12, 2), anything="else").logits
    logits.sum().backward()
    assert torch.equal(logits, model(TOKENS).logits)


@pytest.mark.parametrize("name", ["block_indices", "kernel_options", "softmax_scale"])
def test_keywords_that_other_implementations_read_are_refused(name):
    with pytest.raises(ValueError, match=f"'{name}'"):
        small_model("mistral")(TOKENS, **{name: torch.zeros(1)})


def test_a_models_own_unknown_keyword_is_refused():
    model = small_model("mistral")
    model(TOKENS, gate=1)
    model.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"gate": 1}), with_kwargs=True)
    with pytest.raises(ValueError, match="'gate'"):
        model(TOKENS)


def gated_attention_forward(module, query, key, value, attention_mask, **kwargs):
    """What a layer of this file might use as its "eager"."""
    return value * kwargs["dimmer"], None


class OwnAttention(torch.nn.Module):
    def __init__(self, config, name):
        super().__init__()
        self.config, self.name = config, name

    def forward(self, x, **kwargs):
        functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        function = functions.get_interface(self.name, gated_attention_forward)
        return function(self, x, x, x, None, **kwargs)[0]


def own_model(name):
    class Own(transformers.PreTrainedModel):
        _can_set_attn_implementation = classmethod(lambda _: True)

        def forward(self, x, **kwargs):
            return self.layer(x, **kwargs)

    model = Own(transformers.PreTrainedConfig(attn_implementation="fastattn"))
    model.layer = OwnAttention(model.config, name)
    return model


def test_someones_model_must_reach_us_and_pass_nothing_that_only_its_eager_reads():
    x = torch.ones(1, 1, 1, 4)
    assert torch.equal(own_model("fastattn")(x, offset_mapping=1), x)
    with pytest.raises(ValueError, match="'dimmer'"):
        own_model("fastattn")(x, dimmer=2)
    with pytest.raises(ValueError, match="Own ran without calling fastattn"):
        own_model("eager")(x, dimmer=2)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.from_numpy(x.detach().cpu().numpy()),
        lambda x: torch.from_numpy(np.asarray(x)),
        lambda x: torch.from_numpy(np.from_dlpack(x)),
        lambda x: torch.tensor(x.tolist()),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: torch.empty(0).set_(x.untyped_storage()).view(x.shape),
        lambda x: x.data.clone(),
        copy.copy,
        copy.deepcopy,
        lambda x: saved_and_loaded(x, weights_only=True),
    ],
)
@torch.no_grad()
def test_a_captured_mask_is_a_plain_tensor_and_changes_nothing(read):
    def run(model):
        masks = []
        model.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: masks.append(read(kwargs["attention_mask"])), with_kwargs=True
        )
        return model(TOKENS, LEFT_PADDED).logits, masks[0]

    logits, mask = run(small_model("mistral"))
    assert type(mask) is torch.Tensor and torch.equal(mask, run(small_model("mistral", "eager"))[1])
    assert torch.equal(logits, small_model("mistral")(TOKENS, LEFT_PADDED).logits)


def test_a_mask_may_be_changed_through_numpy():
    mask = create_mask(2, 4, 4)
    mask.numpy()[:] = 0
    assert not mask.is_intact() and not mask.any()


@pytest.mark.parametrize("model_type", ["git", "bloom", "xglm", "patchtsmixer"])
def test_a_model_that_we_cannot_reach_is_refused(model_type):
    config = small_config(model_type)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    with pytest.raises(ValueError, match="leave attn_implementation unset"):
        model.set_attn_implementation("fastattn")
    assert {
        part.config._attn_implementation for part in model.modules() if hasattr(part, "config")
    } == {"eager"}
    for kind in (type(model), type("Mine", (type(model),), {})):
        parts = {"git": "GitSelfAttention", "patchtsmixer": "PatchTSMixerEncoder"}
        culprit = parts.get(model_type, kind.__name__)
        with pytest.raises(ValueError, match=f"{culprit} cannot use.*attn_implementation unset"):
            kind._from_config(config, attn_implementation="fastattn")


@torch.no_grad()
def test_the_other_parts_of_such_a_model_are_served():
    config, request = small_config("git"), {"vision_config": "fastattn"}
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    model.set_attn_implementation(request)
    with kernel_calls() as calls:
        model(TOKENS, pixel_values=torch.randn(2, 3, 64, 64))
    assert len(calls) == 2


def test_a_second_derivative_names_eager():
    model = small_model("bert")
    weight = model.get_input_embeddings().weight
    with pytest.raises(NotImplementedError, match='"eager"'):
        (gradient,) = torch.autograd.grad(model(TOKENS)[0].sin().sum(), weight, create_graph=True)
        gradient.square().sum().backward()
