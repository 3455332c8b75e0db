"""Where the integration meets other people's programs: nothing is wrong, or in the way."""

import copy
import io
import pickle

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from architectures.shrink import small_config  # noqa: E402
from model_support import CACHE, pair, use_checkpoints  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_support import kernel_calls, small_model  # noqa: E402

from fastattn.transformers._masks import create_mask  # noqa: E402

TOKENS = torch.arange(3, 27).reshape(2, 12)
LEFT_PADDED = torch.arange(12) >= torch.tensor([[3], [0]])
NEAR = {"rtol": 1e-4, "atol": 1e-4}


def bounds(*ends):
    return dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, *ends]))


def flattened(*lengths):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    parts = TOKENS[:1].split(lengths, dim=1)
    return collator([{"input_ids": part[0].tolist()} for part in parts]), parts


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt2", "bert", "modernbert"])
@pytest.mark.parametrize("extra", ["nothing", "no cache", "ones", "static cache"])
@torch.no_grad()
def test_packed_documents_are_as_if_alone(name, extra):
    model, (batch, parts) = small_model(name), flattened(5, 7)
    del batch["labels"]
    if extra == "ones":
        batch["attention_mask"] = torch.ones(1, 12)
    elif extra == "no cache":
        batch["use_cache"] = False
    elif extra == "static cache" and model.can_generate():
        cache = transformers.StaticCache(model.config, max_cache_len=20)
        batch[CACHE] = cache
    assert_close(model(**batch)[0], torch.cat([model(x)[0] for x in parts], dim=1), **NEAR)


@torch.no_grad()
def test_bounds_hold_beside_the_callers_own_mask():
    model, (batch, parts) = small_model("mistral", sliding_window=None), flattened(5, 7)
    causal = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()
    wanted = torch.cat([model(x).logits for x in parts], dim=1)
    for mask in (causal, torch.where(causal, 0, -1e30)):
        assert_close(model(**batch, attention_mask=mask).logits, wanted, **NEAR)


@pytest.mark.parametrize("ends", [(3, 7, 12, 18, 24), (4, 9, 15, 21)], ids=["all", "real tokens"])
@torch.no_grad()
def test_bounds_count_through_the_rows_of_a_batch(ends):
    model = small_model("mistral")
    logits = model(TOKENS, LEFT_PADDED, **bounds(*ends)).logits[LEFT_PADDED]
    parts = TOKENS[LEFT_PADDED][None].split([4, 5, 6, 6], dim=1)
    assert_close(logits, torch.cat([model(x).logits[0] for x in parts]), **NEAR)


@pytest.mark.parametrize("ends", [(5, 23), (5, 25), (12, 5, 24), (5, 13, 24)])
def test_bounds_that_do_not_fit_are_refused(ends):
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        small_model("mistral")(TOKENS, **bounds(*ends))


@torch.no_grad()
def test_the_bounds_of_text_are_not_those_of_an_image():
    model, pixels = small_model("dinov2"), torch.randn(1, 3, 28, 28)
    assert torch.equal(model(pixels, **bounds(2, 5))[0], model(pixels)[0])


@torch.no_grad()
def test_a_layer_that_calls_itself_causal_follows_its_mask():
    config = small_config("phi4_multimodal").vision_config
    ours, eager = pair("Phi4MultimodalVisionModel", config)
    pixels = torch.randn(2, 3, config.image_size, config.image_size)
    assert_close(ours(pixels)[0], eager(pixels)[0], **NEAR)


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


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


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
        saved_and_loaded,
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


@pytest.mark.parametrize("model_type", ["git", "bloom", "patchtsmixer"])
def test_switching_a_model_that_we_cannot_reach_is_refused(model_type):
    config = small_config(model_type)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    with pytest.raises(ValueError, match="leave attn_implementation unset"):
        model.set_attn_implementation("fastattn")
    assert {
        part.config._attn_implementation for part in model.modules() if hasattr(part, "config")
    } == {"eager"}
    with pytest.raises(ValueError, match="leave attn_implementation unset"):
        transformers.AutoModel.from_config(config, attn_implementation="fastattn")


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
