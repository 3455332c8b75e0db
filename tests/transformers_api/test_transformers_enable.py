"""`enable`: what it switches, and that unpadding changes no result."""

import concurrent.futures
import contextlib
import copy
import logging
import pickle
import warnings
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from architectures.shrink import build, small_config  # noqa: E402
from model_support import use_checkpoints  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_support import kernel_calls  # noqa: E402

from fastattn.transformers import _enable, enable  # noqa: E402
from fastattn.transformers._unpadding import FAMILIES  # noqa: E402

NEAR = {"rtol": 2e-4, "atol": 2e-4}
ROWS = ["1111111111111111", "1111100000000000", "0000001111111111", "0110000000111100"]
MASK = torch.tensor([[int(x) for x in row] for row in ROWS])
REAL = MASK.bool()
QUIET = ["hidden_dropout_prob", "attention_probs_dropout_prob", "dropout", "attention_dropout"]
QUIET += ["seq_classif_dropout", "pooler_dropout"]
CHANGES = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    # The padding at position 0 sees a key in this window. If it saw none, we would follow "sdpa".
    "modernbert": {"local_attention": 12},
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["c2p", "p2c"],
        "position_buckets": 8,
    },
}
CHANGES["qwen2"] |= {"layer_types": None}


def models(model_type, head="ForSequenceClassification", unpad=None, **changes):
    """Return an enabled model, and its "eager" twin."""
    config = small_config(model_type, **CHANGES.get(model_type, {}) | changes)
    config.pad_token_id = config.pad_token_id or 0
    for name in QUIET:
        if hasattr(config, name):
            setattr(config, name, 0.0)
    eager = build(
        getattr(transformers, f"AutoModel{head}")._model_mapping[type(config)], config, "eager"
    )
    return enable(copy.deepcopy(eager), unpad=unpad), eager


def batch(model, mask=MASK):
    ids = torch.arange(mask.numel()).view(mask.shape) ** 2 % 83 + 5
    return {"input_ids": ids.where(mask.bool(), model.config.pad_token_id), "attention_mask": mask}


@contextlib.contextmanager
def tokens_run(model):
    """Yield a list that gains the number of tokens in each call of a model's last layer."""
    counts = []
    layers = next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList))
    with layers[-1].register_forward_pre_hook(lambda _, x: counts.append(x[0].shape[:2].numel())):
        yield counts


def trained(model, **inputs):
    out = model.train()(**inputs, labels=torch.arange(len(inputs["attention_mask"])) % 2)
    out.loss.backward()
    return out.logits, {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_classifier_has_eagers_results_and_gradients(model_type):
    ours, eager = models(model_type)
    with tokens_run(ours) as counts:
        assert_close(trained(ours, **batch(ours)), trained(eager, **batch(ours)), **NEAR)
    # Where the first position is read, the last two rows run whole.
    assert counts == [16 + 5 + (10 + 13 if FAMILIES[model_type] == "last" else 32)]


@pytest.mark.parametrize("model_type", FAMILIES)
@torch.no_grad()
def test_forced_states_are_eagers_and_zero_at_padding(model_type):
    ours, eager = models(model_type, "", unpad=True)
    inputs = batch(ours, torch.cat([MASK, 0 * MASK[:1]])) | {"output_hidden_states": True}
    real = inputs["attention_mask"].bool()[..., None]
    with tokens_run(ours) as counts:
        given, wanted = ours(**inputs), eager(**inputs)
    assert counts[0] < 80 and given.get("cache") is None
    states = [x * real for x in (wanted[0], *wanted.hidden_states)]
    assert_close([given[0], *given.hidden_states], states, **NEAR)
    assert not given[0].masked_select(~real).any()
    if "pooler_output" in wanted:
        assert_close(given.pooler_output[:4], wanted.pooler_output[:4], **NEAR)


@pytest.mark.parametrize("model_type", ["roberta", "llama"])
@pytest.mark.parametrize("how", ["embeddings", "positions", "one row", "other pad", "tuple"])
@torch.no_grad()
def test_any_way_of_calling(model_type, how):
    ours, eager = models(model_type, type_vocab_size=2)
    inputs = batch(ours, MASK[1:2] if how == "one row" else MASK[[1, 1, 3]])
    if how == "embeddings":
        inputs["inputs_embeds"] = eager.get_input_embeddings()(inputs.pop("input_ids"))
        inputs["attention_mask"][:, -1] = torch.tensor([1, 0, 1])  # which Llama then reads
    elif how == "positions":
        inputs |= {"position_ids": torch.arange(16)[None] % 5 + 2}
        inputs |= {"token_type_ids": inputs["input_ids"] % 2}
    elif how == "other pad":
        inputs["input_ids"][0, -2] = 7  # which Llama reads, though it is masked
    elif how == "tuple":
        inputs["return_dict"] = False
    with tokens_run(ours) as counts:
        assert_close(ours.forward(**inputs)[0], eager(**inputs)[0], **NEAR)
    assert counts[0] < inputs["attention_mask"].numel() or how == "embeddings"


@torch.no_grad()
def test_rotations_that_follow_the_length():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    ours, eager = models("llama", rope_parameters=rope, max_position_embeddings=8)
    inputs = batch(ours, MASK[[1, 1]])
    assert_close(ours(**inputs).logits, eager(**inputs).logits, **NEAR)


@pytest.mark.parametrize("model_type", ["bert", "deberta-v2", "llama"])
@pytest.mark.parametrize("rows", [[1, 4], [4, 4]])
@torch.no_grad()
def test_an_empty_row_is_as_when_padded(model_type, rows):
    (ours, _), (padded, _) = models(model_type), models(model_type, unpad=False)
    inputs = batch(ours, torch.cat([MASK, 0 * MASK[:1]])[rows])
    assert_close(ours(**inputs).logits, padded(**inputs).logits, **NEAR)
    assert not models(model_type, "", unpad=True)[0](**inputs)[0][-1].any()


@pytest.mark.parametrize(
    ("head", "unpad", "extra"),
    [
        ("", None, {}),
        ("ForTokenClassification", None, {}),
        ("ForSequenceClassification", False, {}),
        ("ForSequenceClassification", None, {"output_hidden_states": True}),
        ("ForSequenceClassification", True, {"output_attentions": True}),
        ("ForSequenceClassification", True, {"use_cache": True}),
        ("ForCausalLM", True, {"cache": "new"}),
    ],
)
@torch.no_grad()
def test_what_may_read_the_padding_runs_padded(head, unpad, extra):
    def run(model):
        cache = {"cache": transformers.DynamicCache()} if "cache" in extra else {}
        return model(**batch(model, MASK[:2]), **extra | cache)

    ours, eager = models("llama", head, unpad)
    with tokens_run(ours) as counts, kernel_calls() as calls:
        given = run(ours)
    assert counts == [32] and calls and ("cache" in given) == ("Token" not in head)
    assert_close(given[0], run(eager)[0], **NEAR)


@pytest.mark.parametrize("change", ["subclass", "convolution"])
@torch.no_grad()
def test_a_model_that_someone_made_mix_its_tokens_runs_padded(change):
    class Mixing(transformers.BertModel):
        def forward(self, *args, **kwargs):
            out = super().forward(*args, **kwargs)
            out.pooler_output = out.last_hidden_state.mean(1)
            return out

    eager = models("bert")[1]
    if change == "subclass":
        eager.bert = build(Mixing, eager.config, "eager")
    else:
        conv = torch.nn.Conv1d(64, 64, 3, padding=1)
        eager.bert.encoder.layer[0].conv = conv
        eager.bert.encoder.layer[0].register_forward_hook(lambda layer, _, x: layer.conv(x.mT).mT)
    inputs = batch(eager, MASK[[1, 0]])
    assert_close(enable(copy.deepcopy(eager))(**inputs).logits, eager(**inputs).logits, **NEAR)


@torch.no_grad()
def test_a_classifiers_base_called_alone_runs_padded():
    ours, eager = models("bert")
    assert_close(ours.bert(**batch(ours))[0], eager.bert(**batch(ours))[0], **NEAR)


@pytest.mark.parametrize("model_type", ["deberta-v2", "modernbert", "qwen3"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_see_their_own_batch(model_type, reentrant):
    ours, eager = models(model_type)
    use_checkpoints(ours, use_reentrant=reentrant)
    for model in (ours, eager):
        masks = MASK, MASK.flip(0)[:3]
        sum(model.train()(**batch(model, x)).logits.sin().sum() for x in masks).backward()
    assert_close(*([x.grad for x in model.parameters()] for model in (ours, eager)), **NEAR)


def test_threads_see_their_own_batch():
    ours, eager = models("bert")
    batches = [batch(ours, MASK.roll(i, 0)[:3]) for i in range(4)] * 3
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        given = list(pool.map(lambda x: ours(**x).logits, batches))
    assert_close(given, [eager(**x).logits for x in batches], **NEAR)


@torch.no_grad()
def test_copies_stay_enabled_and_switching_ends_it(tmp_path):
    ours, eager = models("bert")
    twins, inputs = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))], batch(ours, MASK[:2])
    ours.save_pretrained(tmp_path)
    assert "fastattn" not in (tmp_path / "config.json").read_text()
    ours.set_attn_implementation("sdpa")
    ours.set_attn_implementation("fastattn")
    for model in (ours, *twins):
        with tokens_run(model) as counts:
            assert_close(model(**inputs).logits, eager(**inputs).logits, **NEAR)
        assert counts == [32 if model is ours else 21]


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_model_runs_padded():
    torch.compiler.reset()
    ours, eager = models("bert")
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    for inputs in (batch(ours), batch(ours, MASK.flip(0))):
        assert_close(compiled(**inputs).logits, eager(**inputs).logits, **NEAR)


def of_type(model_type, **changes):
    return transformers.AutoModel.from_config(small_config(model_type, **changes))


def implementations(model):
    parts = [x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)]
    return {type(part).__name__: part.config._attn_implementation for part in parts}


def test_it_switches_the_parts_that_it_can_and_names_both(caplog):
    model = torch.nn.ModuleList([of_type("git"), of_type("t5")])
    with caplog.at_level(logging.INFO, "fastattn"):
        assert enable(model, precision="low") is model
    ours = dict.fromkeys(["GitVisionModel", "T5Model", "T5Stack"], "fastattn_low")
    assert implementations(model) == ours | {"GitModel": "eager"}
    (line,) = caplog.messages
    assert "serves GitVisionModel, T5Stack" in line and line.endswith("as it was: GitModel")


@pytest.mark.parametrize(
    ("make", "settings", "error", "words"),
    [
        (lambda: of_type("bloom"), {}, ValueError, "BloomModel does not go through.*CPU$"),
        (lambda: of_type("patchtsmixer"), {}, ValueError, "no part"),
        (lambda: of_type("convnext"), {}, ValueError, "no Transformers model with attention$"),
        (lambda: of_type("data2vec-vision"), {}, ValueError, r"patch\(\)"),
        (lambda: torch.nn.TransformerEncoderLayer(8, 2), {}, ValueError, r"patch\(\)"),
        (lambda: of_type("gpt2"), {"unpad": True}, ValueError, "unpad=True.*GPT2Model"),
        (lambda: of_type("deberta-v2", conv_kernel_size=3), {"unpad": True}, ValueError, "unpad"),
        (lambda: of_type("bert"), {"unpad": "yes"}, TypeError, "unpad"),
        (lambda: of_type("bert"), {"precision": "medium"}, ValueError, "precision"),
    ],
)
def test_a_refusal_changes_nothing(make, settings, error, words):
    model = make()
    before = implementations(model), set(vars(model))
    with pytest.raises(error, match=words):
        enable(model, **settings)
    assert (implementations(model), set(vars(model))) == before


def test_its_argument_must_be_a_model():
    with pytest.raises(TypeError, match="model must be"):
        enable("bert-base-uncased")


@pytest.mark.parametrize("is_fast", [False, True])
def test_it_warns_once_of_a_slow_type(is_fast):
    assert type(_enable.has_fast_products(torch.bfloat16)) is bool
    with (
        mock.patch.object(_enable, "has_fast_products", return_value=is_fast),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        enable(enable(of_type("bert").bfloat16()))
        enable(of_type("bert"))
    assert ["float32" in str(x.message) for x in caught] == [True] * (not is_fast)
