"""T5, MPNet, DeBERTa and SAM on the structured biases, against "eager"."""

import copy
import pickle
from unittest import mock

import pytest
from children import python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from model_support import Largest, use_checkpoints  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from transformers.models.mpnet import modeling_mpnet  # noqa: E402
from transformers.models.sam import modeling_sam  # noqa: E402
from transformers.models.t5 import modeling_t5  # noqa: E402

from fastattn import _core  # noqa: E402

T5 = {"vocab_size": 30, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
T5 |= {"num_decoder_layers": 2, "relative_attention_num_buckets": 8, "dropout_rate": 0.0}
T5 |= {"relative_attention_max_distance": 9, "decoder_start_token_id": 0, "eos_token_id": None}
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
MPNET = SIZES | {"vocab_size": 30, "intermediate_size": 8}
MPNET |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DEBERTA = MPNET | {
    "relative_attention": True,
    "pos_att_type": ["c2p", "p2c"],
    "share_att_key": True,
}
DEBERTA |= {"position_buckets": 8, "max_relative_positions": 64, "norm_rel_ebd": "layer_norm"}
SAM = SIZES | {"image_size": 12, "patch_size": 1, "window_size": 5, "global_attn_indexes": [1]}
SAM |= {"mlp_dim": 8, "output_channels": 4}
TOKENS = 144  # Past MPNet's last bucket, and SAM's whole grid.

IDS = torch.arange(2 * TOKENS).reshape(2, -1) ** 2 % 27 + 3
TEXT = {
    "input_ids": IDS,
    "attention_mask": (torch.arange(TOKENS) < torch.tensor([[200], [90]])).long(),
}
IMAGE = {"pixel_values": torch.arange(6.0 * TOKENS).sin().reshape(2, 3, 12, 12)}
MODELS = {
    "T5Model": (T5, TEXT | {"decoder_input_ids": IDS.flip(1)}),
    "MT5Model": (T5, TEXT | {"decoder_input_ids": IDS.flip(1)}),
    "MPNetModel": (MPNET, TEXT),
    "DebertaV2Model": (DEBERTA, TEXT),
    "SamVisionModel": (SAM, IMAGE),
    "SamHQVisionModel": (SAM, IMAGE),
}
each_family = pytest.mark.parametrize(
    "name", ["T5Model", "MPNetModel", "DebertaV2Model", "SamVisionModel"]
)


def build(name, implementation, settings=None):
    kind = getattr(transformers, name)
    config = kind.config_class(**settings or MODELS[name][0])
    model = kind._from_config(config, attn_implementation=implementation).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():  # SAM's embeddings of distance start as zeros.
        weight.data = torch.randn(weight.shape, generator=generator) / 2
    return model


def close(got, want):
    assert_close(got, want, rtol=1e-4, atol=1e-4)


def trained(model, inputs):
    out = model.train()(**inputs).last_hidden_state
    (out * torch.arange(out.numel()).reshape(out.shape).cos()).mean().mul(100).backward()
    return out, {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients_with_no_square_array(name):
    ours, eager, inputs = build(name, "fastattn"), build(name, "eager"), MODELS[name][1]
    with Largest() as largest:
        got = trained(ours, inputs)
    close(got, trained(eager, inputs))
    assert largest.elements < TOKENS**2


@each_family
def test_switching_to_us_and_back(name):
    model, inputs = build(name, "sdpa" if "Sam" in name else "eager"), MODELS[name][1]
    for layer in model.modules():  # As if it was built before any model was adapted.
        kinds = "SamVision", "MPNetSelf", "DisentangledSelf", "DebertaV2Encoder"
        if type(layer).__name__.startswith(kinds) and type(layer).__name__.endswith(
            ("Attention", "V2Encoder")
        ):
            vars(layer).pop("config", None)
    want = model(**inputs)[0]
    model.set_attn_implementation("fastattn_high")
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.set_attn_implementation("eager")
    for each in model, *twins:
        with mock.patch.object(_core, "forward", wraps=_core.forward) as forward:
            close(each(**inputs)[0], want)
        assert forward.called == (each is not model)


@each_family
def test_attention_weights(name):
    got, want = (
        build(name, implementation)(**MODELS[name][1], output_attentions=True)
        for implementation in ("fastattn", "eager")
    )
    names = [key for key in want if key.endswith("attentions")]
    assert names
    close([got[key] for key in names], [want[key] for key in names])


@pytest.mark.slow
@each_family
def test_compiling_whole(name):
    model, inputs = build(name, "fastattn"), MODELS[name][1]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        close(compiled(**inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize(
    "changes",
    [
        {"share_att_key": False, "conv_kernel_size": 3},
        {"pos_att_type": ["c2p"], "position_buckets": -1, "max_relative_positions": 20},
        {"pos_att_type": ["p2c"], "position_buckets": 256, "max_relative_positions": -1},
        {"relative_attention": False, "norm_rel_ebd": "none"},
    ],
    ids=["v2-xlarge", "no buckets", "unused buckets", "no distances"],
)
def test_each_kind_of_deberta(changes):
    ours, eager = (build("DebertaV2Model", x, DEBERTA | changes) for x in ("fastattn", "eager"))
    close(trained(ours, TEXT), trained(eager, TEXT))


@torch.no_grad()
def test_deberta_on_one_token_and_on_a_callers_own_arrays():
    def results(model):
        x, mask = torch.arange(80.0).sin().view(2, 5, 8), TEXT["attention_mask"][:, 87:92]
        own = {"relative_pos": torch.arange(25).view(5, 5) % 7 - 3}, {"query_states": x.cos()}
        found = [model.encoder(x, mask, **extra)[0] for extra in own]
        return [*found, model.encoder(x, torch.ones(2, 5, 5).tril())[0], model(IDS[:, :1])[0]]

    close(*(results(build("DebertaV2Model", name)) for name in ("fastattn", "eager")))


@pytest.mark.parametrize("reentrant", [True, False])
def test_t5_trains_its_bias_through_checkpoints(reentrant):
    ours, inputs = build("T5Model", "fastattn"), MODELS["T5Model"][1]
    use_checkpoints(ours, use_reentrant=reentrant)
    close(trained(ours, inputs), trained(build("T5Model", "eager"), inputs))


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}],
    ids=["greedy", "beams", "static cache", "no cache"],
)
def test_t5_generates(settings):
    settings = settings | {"max_new_tokens": 4, "decoder_input_ids": IDS[:, :40]}
    got, want = (
        build("T5ForConditionalGeneration", implementation, T5).generate(
            **TEXT, **settings, return_dict_in_generate=True, output_logits=True
        )
        for implementation in ("fastattn", "eager")
    )
    close((got.sequences, got.logits), (want.sequences, want.logits))


def test_t5_keeps_a_bias_that_the_user_replaced():
    results = []
    for implementation in "fastattn", "eager":
        model = build("T5EncoderModel", implementation, T5)
        layer = model.encoder.block[0].layer[0].SelfAttention
        layer.compute_bias = lambda L, S, **_: torch.arange(L * S).sin().reshape(1, 1, L, S)
        results.append(model(**TEXT)[0])
    close(*results)


def test_the_whole_of_sam():
    prompts = {"image_size": 12, "patch_size": 1, "hidden_size": 4, "mask_input_channels": 4}
    settings = {
        "vision_config": SAM | {"output_channels": 16, "num_pos_feats": 8},
        "prompt_encoder_config": prompts | {"hidden_size": 16},
        "mask_decoder_config": SIZES | {"hidden_size": 16, "mlp_dim": 8, "iou_head_hidden_dim": 8},
    }
    got, want = (
        build("SamModel", implementation, copy.deepcopy(settings))(
            **IMAGE, input_points=torch.ones(2, 1, 1, 2)
        ).pred_masks
        for implementation in ("fastattn", "eager")
    )
    assert_close(got, want, rtol=0, atol=1e-4 * float(want.detach().abs().max()))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("MPNetModel", "attention_probs_dropout_prob"),
        ("DebertaV2Model", "attention_probs_dropout_prob"),
        ("SamVisionModel", "attention_dropout"),
    ],
)
def test_dropout_is_for_training(name, setting):
    settings, inputs = MODELS[name]
    model, want = build(name, "fastattn", settings | {setting: 0.5}), build(name, "eager")(**inputs)
    close(model(**inputs)[0], want[0])
    assert not torch.allclose(model.train()(**inputs)[0], want[0], atol=1e-2)


def unbounded(distance, **_):
    return distance.abs() % 7


@pytest.mark.parametrize(
    ("name", "kind", "member", "changed"),
    [
        ("T5Model", modeling_t5.T5Attention, "compute_bias", None),
        (
            "MPNetModel",
            modeling_mpnet.MPNetEncoder,
            "relative_position_bucket",
            staticmethod(unbounded),
        ),
        ("MPNetModel", modeling_mpnet.MPNetSelfAttention, "forward", lambda self, x, head_mask: x),
        (
            "SamVisionModel",
            modeling_sam.SamVisionAttention,
            "get_decomposed_rel_pos",
            lambda self, q, *_: q.new_zeros(len(q), q.shape[1], q.shape[1]),
        ),
    ],
    ids=["T5 loses a method", "MPNet's buckets", "MPNet's arguments", "SAM's bias"],
)
def test_a_changed_model_is_refused(name, kind, member, changed):
    build(name, "fastattn")
    state = torch.get_rng_state()
    with mock.patch.object(kind, member, changed), pytest.raises(ValueError, match="does not fit"):
        build(name, "fastattn")
    assert torch.equal(torch.get_rng_state(), state)
    build(name, "fastattn")


@pytest.mark.models
def test_pretrained_mpnet():
    source = "sentence-transformers/all-mpnet-base-v2"
    sentences = ["Attention on a CPU.", "A much longer sentence, " * 30]
    inputs = transformers.AutoTokenizer.from_pretrained(source)(
        sentences, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        got, want = (
            transformers.AutoModel.from_pretrained(source, attn_implementation=name)(**inputs)[0]
            for name in ("fastattn", "eager")
        )
    close(got, want)


@torch.no_grad()
def test_t5_continues_a_long_target():
    ours, eager = (build("T5Model", name) for name in ("fastattn", "eager"))
    cache = ours(**TEXT, decoder_input_ids=IDS[:, :20])["cache"]
    got = ours(**TEXT, decoder_input_ids=IDS[:, 20:], cache=cache)[0]
    close(got, eager(**TEXT, decoder_input_ids=IDS)[0][:, 20:])


def test_a_pickled_model_reaches_us_in_a_process_that_never_registered(tmp_path):
    cases = [
        (build(name, "fastattn"), MODELS[name][1], build(name, "eager")(**MODELS[name][1])[0])
        for name in ("MPNetModel", "SamVisionModel")
    ]
    torch.save(cases, tmp_path / "models.pt")
    program = f"""
import torch
from unittest import mock
from fastattn import _core
for model, inputs, want in torch.load({str(tmp_path / "models.pt")!r}, weights_only=False):
    with mock.patch.object(_core, "forward", wraps=_core.forward) as forward:
        torch.testing.assert_close(model(**inputs)[0], want, rtol=1e-4, atol=1e-4)
    assert forward.called
"""
    child = python("-c", program)
    assert child.returncode == 0, child.stderr
