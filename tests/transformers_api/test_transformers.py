"""Transformers' calling convention, its masks, and what is refused."""

import copy
import doctest
import itertools

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from model_support import TOKENS, use_checkpoints  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_support import kernel_calls, randn, small_model, through_the_dispatcher  # noqa: E402
from transformers import PreTrainedModel, masking_utils  # noqa: E402
from transformers.utils import output_capturing  # noqa: E402

import fastattn.transformers  # noqa: E402
from fastattn.transformers._attention import attention  # noqa: E402
from fastattn.transformers._masks.create import create_mask  # noqa: E402

RIGHT_PADDED = torch.arange(12) < torch.tensor([[9], [12]])
RULES = {
    "causal": (masking_utils.causal_mask_function, None),
    "full": (masking_utils.bidirectional_mask_function, None),
    "causal window": (masking_utils.sliding_window_causal_mask_function(3), 3),
    "window": (masking_utils.sliding_window_bidirectional_mask_function(3), 3),
    "window of another size": (masking_utils.sliding_window_causal_mask_function(2), 3),
    "chunks": (masking_utils.chunked_causal_mask_function(3, torch.tensor([1, 0])), 3),
}


def seen(L, S, mask=None, causal=None, **arguments):
    """Return which keys each query sees, as (2, L, S): the scores are equal and v is one-hot."""
    module = torch.nn.Module()
    if causal is not None:
        module.is_causal = causal
    q, k, v = torch.zeros(2, 1, L, 4), torch.zeros(2, 1, S, 4), torch.eye(S).expand(2, 1, S, S)
    out, weights = attention(module, q, k, v, mask, **arguments)
    assert out.is_contiguous() and out.shape == (2, L, 1, S) and weights is None
    return out[:, :, 0] > 0


def band(L, S, left, right):
    return torch.ones(2, L, S, dtype=torch.bool).tril(right).triu(-left)


@pytest.mark.parametrize(
    ("L", "arguments", "left", "right"),
    [
        (4, {}, 9, 9),
        (4, {"causal": True}, 9, 0),
        (4, {"causal": True, "is_causal": False}, 9, 9),
        (4, {"causal": False, "is_causal": True}, 9, 0),
        (4, {"causal": True, "sliding_window": 2}, 9, 0),
        (4, {"causal": False, "sliding_window": 2}, 9, 9),
        (1, {"causal": True, "sliding_window": 2}, 9, 9),
    ],
)
def test_flags_decide_without_a_mask(L, arguments, left, right):
    assert torch.equal(seen(L, 7, **arguments), band(L, 7, left, right))


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_is_the_whole_truth(additive):
    keep = (torch.rand(2, 1, 5, 5) > 0.5) | torch.eye(5, dtype=torch.bool)
    mask = torch.where(keep, 0, torch.finfo(torch.float32).min) if additive else keep
    assert torch.equal(seen(5, 5, mask, True, is_causal=True, sliding_window=2), keep[:, 0])


@pytest.mark.parametrize("rule", RULES)
def test_masks_mean_what_the_librarys_do(rule):
    function, size = RULES[rule]
    config = small_model("bert").config
    sizes = itertools.product([1, 3, 4, 5], [0, 1, 3, 4], [0, 1], [0, 2], [False, True])
    for L, past, dropped, spare, padded in sizes:
        dropped = min(dropped, past)
        S = past - dropped + L + spare
        padding = torch.rand(2, past + L) > 0.3 if padded else None
        arguments = (2, L, S, torch.tensor(past) if spare else past, dropped, function, padding)
        keep = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False)[:, 0]
        skips = {"allow_is_causal_skip": not spare, "allow_is_bidirectional_skip": True}
        mask = create_mask(*arguments, local_size=size, config=config, **skips)
        assert torch.equal(seen(L, S, mask, sliding_window=size), keep), arguments
        if mask is not None:
            assert torch.equal(mask + 0, masking_utils.eager_mask(*arguments)), arguments


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_may_read_or_change_its_mask(mode):
    with mode():
        read_and_change()


def read_and_change():
    mask = create_mask(2, 4, 4)
    assert (mask == 0).sum() == 20 and repr(mask) == repr(masking_utils.eager_mask(2, 4, 4))
    assert torch.equal(seen(4, 4, copy.deepcopy(mask)), band(4, 4, 9, 0))
    assert torch.equal(seen(4, 3, mask[..., :3]), band(4, 3, 9, 0))
    for change in (
        lambda x: x.fill_(0),
        lambda x: x.view(-1).zero_(),
        lambda x: x.detach().zero_(),
    ):
        mask = create_mask(2, 4, 4)
        change(mask)
        assert seen(4, 4, mask).all()


@torch.no_grad()
def test_the_kernel_gets_structure():
    with kernel_calls() as calls:
        small_model("gpt-oss")(TOKENS, RIGHT_PADDED)
    assert [call.get("window") for call in calls] == [(3, 0), None]
    assert all(call["causal"] and {"key_mask", "sinks"} <= call.keys() for call in calls)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma2", "t5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_bypassing_the_dispatcher_gives_the_same_bits(name, dtype):
    model = small_model(name).to(dtype)
    inputs = {"decoder_input_ids": TOKENS} if name == "t5" else {}
    given = model(TOKENS, RIGHT_PADDED, **inputs).logits
    with through_the_dispatcher():
        assert torch.equal(given, model(TOKENS, RIGHT_PADDED, **inputs).logits)


@pytest.mark.parametrize("name", ["mistral", "gpt2"])
@pytest.mark.parametrize("how", ["own mask", "is_causal"])
@torch.no_grad()
def test_a_caller_may_lift_causality(name, how):
    extra = {"attention_mask": randn(2, 1, 12, 12)} if how == "own mask" else {"is_causal": False}
    ours, eager = (small_model(name, x)(TOKENS, **extra).logits for x in ("fastattn", "eager"))
    assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(ours, small_model(name)(TOKENS).logits, atol=0.1)


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss", "gpt2"])
def test_attentions_carry_gradients(name):
    def gradients(implementation):
        model = small_model(name, implementation)
        out = model(TOKENS, output_attentions=True)
        loss = out.logits.square().mean() + out.attentions[1].square().sum()
        return torch.autograd.grad(loss, [out.attentions[0], model.get_input_embeddings().weight])

    assert_close(gradients("fastattn"), gradients("eager"), rtol=1e-3, atol=1e-3)


def test_generation_returns_attentions():
    settings = {"max_new_tokens": 2, "output_attentions": True, "return_dict_in_generate": True}
    ours, eager = (
        small_model("gpt2", x).generate(TOKENS, **settings) for x in ("fastattn", "eager")
    )
    assert [len(step) for step in ours.attentions] == [2, 2]
    assert_close(ours.attentions, eager.attentions)


@pytest.mark.parametrize("return_dict", [False, True])
def test_attentions_are_never_empty(return_dict):
    config = transformers.FalconModel.config_class(
        vocab_size=50, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, alibi=True
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="fastattn")
    ours = model(TOKENS, attention_mask=RIGHT_PADDED, return_dict=return_dict)[0]
    with pytest.raises(ValueError, match="does not pass output_attentions"):
        model(TOKENS, output_attentions=True, return_dict=return_dict)
    model.set_attn_implementation("eager")
    assert_close(ours, model(TOKENS, attention_mask=RIGHT_PADDED, output_attentions=True)[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_with_dropout_and_checkpoints(reentrant):
    def gradients(checkpoints):
        model = small_model("mistral", attention_dropout=0.3).train()
        if checkpoints:
            use_checkpoints(model, use_reentrant=reentrant)
        with kernel_calls("backward") as calls:
            model(TOKENS, RIGHT_PADDED, labels=TOKENS, use_cache=False).loss.backward()
        assert [(call["dropout"], call["window"]) for call in calls] == [(0.3, (3, 0))] * 2
        return [x.grad for x in model.parameters()]

    assert_close(gradients(True), gradients(False), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["weights", "autocast"])
@torch.no_grad()
def test_bfloat16_is_as_accurate_as_eager(how):
    def error(implementation):
        model = small_model("gemma2", implementation)
        exact = model(TOKENS, RIGHT_PADDED).logits
        with torch.autocast("cpu", enabled=how == "autocast"):
            logits = (model.bfloat16() if how == "weights" else model)(TOKENS, RIGHT_PADDED).logits
        return (logits - exact)[RIGHT_PADDED].square().mean().sqrt()

    assert 0 < error("fastattn") < 1.5 * error("eager")


@torch.no_grad()
def test_compiled_model():
    torch.compiler.reset()
    model = small_model("gemma2")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with kernel_calls() as calls:
        logits = compiled(TOKENS, RIGHT_PADDED).logits
    assert len(calls) == 2
    assert_close(logits, model(TOKENS, RIGHT_PADDED).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_compiled_generation_with_a_static_cache():
    torch.compiler.reset()
    model, graphs = small_model("mistral", sliding_window=None), []
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "cache_implementation": "static"}
    wanted = model.generate(TOKENS, attention_mask=RIGHT_PADDED.flip(1), **settings)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    with kernel_calls() as calls:
        given = model.generate(TOKENS, attention_mask=RIGHT_PADDED.flip(1), **settings)
    assert torch.equal(given, wanted)
    assert (len(calls), len(graphs)) == (10, 2)  # one graph for the prompt, one for every step


@pytest.mark.parametrize("name", ["indices", "block_indices", "sinks", "head_mask"])
def test_unknown_arguments_are_refused_when_set(name):
    assert seen(2, 2, **{name: None}).all()
    with pytest.raises(ValueError, match=f"'{name}'"):
        seen(2, 2, **{name: torch.zeros(2)})


def test_a_learned_scale_is_refused():
    with pytest.raises(ValueError, match="no gradient for scaling"):
        seen(2, 2, scaling=torch.ones((), requires_grad=True))


def test_a_subclass_without_a_source_file_is_served():
    base = small_model("bert")
    model = type("Mine", (type(base),), {"__module__": "notebook"})(base.config)
    with kernel_calls() as calls:
        model(TOKENS)
    assert len(calls) == 2


def test_switching_a_loaded_model():
    model = small_model("mistral", "sdpa")
    for name, count in [("fastattn", 2), ("sdpa", 0)]:
        model.set_attn_implementation(name)
        with kernel_calls() as calls:
            model(TOKENS)
        assert len(calls) == count


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (PreTrainedModel, "get_correct_attn_implementation"),
        (PreTrainedModel, "_can_set_attn_implementation"),
        (output_capturing, "_active_collector"),
    ],
)
def test_a_lost_private_name_is_an_error(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=name):
        fastattn.transformers.register()


def test_registering_again_changes_nothing():
    guard = PreTrainedModel.get_correct_attn_implementation
    fastattn.transformers.register()
    assert PreTrainedModel.get_correct_attn_implementation is guard


@pytest.mark.parametrize("name", fastattn.transformers.__all__)
def test_docstring_example(name):
    example = doctest.DocTestFinder().find(getattr(fastattn.transformers, name), globs={})[0]
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["export", "trace"])
@torch.no_grad()
def test_a_recorded_model_takes_other_padding(how):
    class Logits(torch.nn.Module):
        def forward(self, tokens, padding):
            return self.model(tokens, padding, use_cache=False).logits

    model = Logits()
    model.model = small_model("gemma2")
    tokens = TOKENS.repeat(1, 4)
    examples = tokens, torch.ones_like(tokens)
    if how == "export":
        recorded = torch.export.export(model, examples).module()
    else:
        recorded = torch.jit.trace(model, examples, check_trace=False)
    padding = RIGHT_PADDED.repeat(1, 4).long()
    assert_close(recorded(tokens, padding), model(tokens, padding), rtol=1e-4, atol=1e-4)
