"""Packed documents: each is as if alone, or the call is refused."""

import threading

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from model_support import LEFT_PADDED, NEAR, TOKENS, bounds, pair, use_checkpoints  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_support import small_model  # noqa: E402

ROW = TOKENS[:1]


def flattened(*lengths, **settings):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, **settings)
    batch = collator([{"input_ids": part[0].tolist()} for part in ROW.split(lengths, dim=1)])
    del batch["labels"]
    return batch


def alone(model, *lengths, row=ROW):
    return torch.cat([model(part)[0] for part in row.split(lengths, dim=1)], dim=1)


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt2", "bert", "modernbert"])
@pytest.mark.parametrize("extra", ["nothing", "no cache", "ones", "static cache", "no positions"])
@torch.no_grad()
def test_documents_are_as_if_alone(name, extra):
    model, batch = small_model(name), flattened(5, 7, return_position_ids=extra != "no positions")
    if extra == "ones":
        batch["attention_mask"] = torch.ones(1, 12)
    elif extra == "no cache":
        batch["use_cache"] = False
    elif extra == "static cache" and model.can_generate():
        batch["cache"] = transformers.StaticCache(model.config, max_cache_len=20)
    assert_close(model(**batch)[0], alone(model, 5, 7), **NEAR)


@pytest.mark.parametrize(
    "kind", ["RobertaModel", "XLMRobertaForMaskedLM", "MPNetModel", "MPNetForMaskedLM"]
)
@torch.no_grad()
def test_positions_that_start_after_the_paddings(kind):
    """MPNet also drops its caller's keywords, both in its heads and below them."""
    ours, eager = pair(kind)
    for settings in ({}, {"position_ids_start": 2}, {"return_position_ids": False}):
        for call in (ours, ours.forward):
            assert_close(call(**flattened(5, 7, **settings))[0], alone(eager, 5, 7), **NEAR)


@pytest.mark.parametrize(
    ("kind", "length", "whole"),
    [
        ("MPNetForMaskedLM", 12, True),
        pytest.param("MPNetModel", 48, True, marks=pytest.mark.slow),
        pytest.param("MPNetForMaskedLM", 48, False, marks=pytest.mark.slow),
        pytest.param("FalconModel", 48, True, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_a_compiled_model_that_drops_the_bounds(kind, length, whole):
    torch.compiler.reset()
    (ours, eager), row = pair(kind, num_hidden_layers=1), ROW.repeat(1, length // 12)
    if not whole:
        ours.mpnet.encoder.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    compiled = torch.compile(ours, backend="eager", fullgraph=whole)
    for cut in (5, 8):
        given = compiled(row, **bounds(cut, length))[0]
        assert_close(given, alone(eager, cut, length - cut, row=row), **NEAR)
    assert_close(compiled(row)[0], eager(row)[0], **NEAR)


@pytest.mark.parametrize("weights", [False, True])
@torch.no_grad()
def test_deberta(weights):
    ours, eager = pair("DebertaV2ForMaskedLM", relative_attention=True, pos_att_type=["c2p", "p2c"])
    given = ours(**flattened(5, 7), output_attentions=weights)[0]
    assert_close(given, alone(eager, 5, 7), **NEAR)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_sees_the_bounds_that_its_model_dropped(reentrant):
    ours, eager = pair("FalconModel")
    use_checkpoints(ours.train(), use_reentrant=reentrant)
    loss = ours(ROW, **bounds(5, 12))[0].sin().sum()
    ours(ROW, **bounds(8, 12))
    loss.backward()
    alone(eager, 5, 7).sin().sum().backward()
    assert_close(*(x.get_input_embeddings().weight.grad for x in (ours, eager)), **NEAR)


class Two(transformers.PreTrainedModel):
    """Holds two BERTs, and leaves it to `run` to call them."""

    config_class = transformers.BertConfig

    def __init__(self, run):
        first, second = small_model("bert"), small_model("bert")
        super().__init__(first.config)
        self.first, self.second, self.run = first, second, run

    def forward(self, ids, **kwargs):
        return self.run(self, ids, kwargs)


@pytest.mark.parametrize("part", ["model", "encoder"])
@torch.no_grad()
def test_bounds_reach_only_the_call_that_got_them(part):
    def other(model, ids):
        return (model(ids) if part == "model" else model.encoder(model.embeddings(ids)))[0]

    model = Two(lambda two, ids, given: (two.first(ids, **given)[0], other(two.second, ids)))
    eager = small_model("bert", "eager")
    assert_close(model(ROW, **bounds(5, 12)), (alone(eager, 5, 7), eager(ROW)[0]), **NEAR)


@pytest.mark.parametrize("where", ["hook", "thread", "after an error"])
@torch.no_grad()
def test_bounds_do_not_reach_another_model(where):
    (packed, _), (other, eager), results = pair("MPNetModel"), pair("MPNetModel"), []

    def run():
        results.append(other(ROW)[0])

    def interrupt(*_):
        if where == "after an error":
            raise KeyboardInterrupt
        if where == "hook":
            return run()
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()

    packed.embeddings.register_forward_hook(interrupt)
    try:
        assert_close(packed(ROW, **bounds(5, 12))[0], alone(eager, 5, 7), **NEAR)
    except KeyboardInterrupt:
        run()
    assert_close(results, [eager(ROW)[0]], **NEAR)


def test_bounds_that_reach_no_attention_are_refused():
    class Dropping(Two):
        pass

    with pytest.raises(ValueError, match="Dropping does not pass cu_seq_lens_q"):
        Dropping(lambda two, ids, _: two.first(ids))(ROW, **bounds(5, 12))


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("Lfm2ForCausalLM", {}, "Conv1d"),
        ("Qwen3NextForCausalLM", {}, "Conv1d"),
        ("MiniMaxModel", {}, "linear attention"),
        ("BartModel", {}, "whole row"),
        ("Llama4TextModel", {"floor_scale": 8}, "scales its queries"),
        ("EsmModel", {"token_dropout": True, "mask_token_id": 4}, "token_dropout"),
    ],
)
def test_a_model_that_reaches_across_the_bounds_is_refused(kind, changes, reason):
    model, _ = pair(kind, **changes)
    with pytest.raises(ValueError, match=f"{reason}.* as a padded batch"):
        model(**flattened(5, 7))
    if "Qwen3Next" not in kind:  # which itself refuses any bounds
        assert torch.equal(model(ROW, **bounds(12))[0], model(ROW)[0])


@torch.no_grad()
def test_bounds_hold_beside_the_callers_own_mask():
    model, batch = small_model("mistral", sliding_window=None), flattened(5, 7)
    causal = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()
    wanted = alone(model, 5, 7)
    for mask in (causal, torch.where(causal, 0, -1e30)):
        assert_close(model(**batch, attention_mask=mask).logits, wanted, **NEAR)


@pytest.mark.parametrize("ends", [(3, 7, 12, 18, 24), (4, 9, 15, 21)], ids=["all", "real tokens"])
@pytest.mark.parametrize("name", ["mistral", "bert"])
@torch.no_grad()
def test_bounds_count_through_the_rows_of_a_batch(name, ends):
    model = small_model(name)
    given = model(TOKENS, LEFT_PADDED, **bounds(*ends))[0][LEFT_PADDED]
    assert_close(given, alone(model, 4, 5, 6, 6, row=TOKENS[LEFT_PADDED][None])[0], **NEAR)


@pytest.mark.parametrize("ends", [(5, 23), (5, 25), (12, 5, 24), (5, 13, 24)])
def test_bounds_that_do_not_fit_are_refused(ends):
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        small_model("mistral")(TOKENS, **bounds(*ends))


@torch.no_grad()
def test_the_bounds_of_text_are_not_those_of_an_image():
    model, pixels = small_model("dinov2"), torch.randn(1, 3, 28, 28)
    assert torch.equal(model(pixels, **bounds(2, 5))[0], model(pixels)[0])
