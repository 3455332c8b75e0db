"""Masks beyond a band: they mean what the library's do, and no L x S array is built."""

import itertools

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from model_support import Largest, pair, use_checkpoints  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch_support import small_model  # noqa: E402
from transformers import masking_utils as rules  # noqa: E402

from fastattn import Mask  # noqa: E402
from fastattn.transformers._attention import attention  # noqa: E402
from fastattn.transformers._masks.create import create_mask  # noqa: E402

L = 800  # Its square is more than any other tensor of these models holds, or a piece of a rule.
TOKENS = (torch.arange(L)[None] ** 2 % 47) + 3
LENGTHS = [170, 1, 329, 300]
POSITIONS = torch.cat([torch.arange(n) for n in LENGTHS])[None]
BOUNDS = torch.tensor([0, *itertools.accumulate(LENGTHS)])
NEAR = {"rtol": 2e-4, "atol": 2e-4}


def random_rule(total):
    """Compose the library's rules as its models do, and as they might."""
    causal, size = rules.causal_mask_function, int(torch.randint(1, 20, ()))
    starts = torch.rand(2, total) < 0.1
    documents = starts.cumsum(1)
    positions = torch.arange(total) - torch.where(starts, torch.arange(total), 0).cummax(1).values
    parts = [
        causal,
        rules.bidirectional_mask_function,
        rules.sliding_window_causal_mask_function(size),
        rules.sliding_window_bidirectional_mask_function(size),
        rules.chunked_causal_mask_function(size, torch.tensor([0, 3])),
        rules.packed_sequence_mask_function(documents),
        rules.packed_sequence_mask_function(documents % 2),  # whose ids do not lie together
        lambda b, h, i, j: (i + 2 * j + b) % 5 == 0,
    ]
    parts.append(rules.blockwise_overlay(torch.where(documents % 2 == 1, documents, -1)))
    a, b, c = (parts[i] for i in torch.randint(len(parts), (3,)))
    choices = [a, rules.and_masks(a, b), rules.or_masks(a, b)]
    choices.append(rules.and_masks(rules.or_masks(a, b), c))
    remapped = rules.remap_positions_for_packed_sequence(a, positions)
    choices += [remapped, rules.and_masks(rules.or_masks(remapped, b), parts[5])]
    return choices[torch.randint(len(choices), ())]


def test_any_rule_keeps_the_keys_that_it_keeps_in_the_library():
    structured = 0
    for trial in range(150):
        count, past = (40, 3, 70)[trial % 3], (0, 25)[trial % 2]
        dropped = past // 5 * (trial % 5 == 0)
        S = past + count - dropped
        padding = torch.rand(2, past + count) > 0.2 if trial % 7 < 2 else None
        arguments = 2, count, S, past, dropped, random_rule(past + count), padding
        keep = rules.sdpa_mask(*arguments, allow_is_causal_skip=False)
        mask = create_mask(*arguments)
        structured += isinstance(mask.options.get("mask"), Mask)
        q, k, v = torch.zeros(2, 1, count, 4), torch.zeros(2, 1, S, 4), torch.eye(S)[None, None]
        seen = attention(torch.nn.Module(), q, k, v, mask)[0].transpose(1, 2) > 0
        assert torch.equal(seen, keep), trial
        assert torch.equal(mask + 0, rules.eager_mask(*arguments)), trial
    assert structured > 50


def packed(name, **inputs):
    ours, eager = small_model(name), small_model(name, "eager")
    with torch.no_grad():
        wanted = torch.cat([eager(part)[0] for part in TOKENS.split(LENGTHS, dim=1)], dim=1)
    return ours, {"input_ids": TOKENS, "position_ids": POSITIONS} | inputs, wanted


def beside_eager(ours, eager, **inputs):
    inputs = {"input_ids": TOKENS} | inputs
    with torch.no_grad():
        return ours, inputs, eager(**inputs)[0]


def image_spans():
    ours, eager = pair("Gemma3Model")
    config = ours.config
    is_image = torch.zeros_like(TOKENS)
    count = config.mm_tokens_per_image
    is_image[:, 20 : 20 + count] = is_image[:, 200 : 200 + count] = 1
    return beside_eager(ours, eager, token_type_ids=is_image)


class OwnRule(torch.nn.Module):
    """A model whose first tokens are seen by all, and whose other keys have a stride."""

    def __init__(self, implementation):
        super().__init__()
        self.model = small_model("mistral", implementation, sliding_window=None)

    def forward(self, input_ids):
        embeddings = self.model.get_input_embeddings()(input_ids)
        mask = rules.create_causal_mask(
            self.model.config,
            embeddings,
            None,
            cache=None,
            or_mask_function=lambda b, h, i, j: j < 9,
            and_mask_function=lambda b, h, i, j: (i - j) % 3 != 1,
        )
        return self.model(input_ids, attention_mask=mask)


JOBS = {
    "bounds": lambda: packed("gemma2", cu_seq_lens_q=BOUNDS, cu_seq_lens_k=BOUNDS),
    "bounds in an encoder": lambda: packed("bert", cu_seq_lens_q=BOUNDS, cu_seq_lens_k=BOUNDS),
    "positions": lambda: packed("gemma2", use_cache=False),
    "chunks": lambda: beside_eager(*pair("Llama4TextModel", no_rope_layers=[1, 0])),
    "image spans": image_spans,
    "own rule": lambda: beside_eager(OwnRule("fastattn"), OwnRule("eager")),
    "padded window": lambda: beside_eager(
        small_model("mistral"), small_model("mistral", "eager"), attention_mask=TOKENS != 4
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_no_square_array(job):
    model, inputs, wanted = JOBS[job]()
    with Largest() as largest:
        out = model(**inputs)[0]
        out.sin().sum().backward()
    assert_close(out, wanted, **NEAR)
    assert largest.elements < L * L


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_no_square_array_when_compiled(job, mode):
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    sizes = []

    def note_sizes(graph, _):
        values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
        sizes.extend(x.numel() for x in values if isinstance(x, torch.Tensor))
        return make_boxed_func(graph)

    torch.compiler.reset()
    model, inputs, wanted = JOBS[job]()
    backend = aot_autograd(fw_compiler=note_sizes, partition_fn=min_cut_rematerialization_partition)
    with mode():
        out = torch.compile(model, backend=backend, fullgraph=True)(**inputs)[0]
    assert_close(out, wanted, **NEAR)
    if out.requires_grad:
        weight = next(
            x for name, x in model.named_parameters() if "embed_tokens" in name or "word" in name
        )
        given, plain = (
            torch.autograd.grad(x.sin().sum(), weight) for x in (out, model(**inputs)[0])
        )
        assert_close(given, plain, rtol=0, atol=1e-4 * plain[0].abs().max().item())
    assert 0 < max(sizes) < L * L


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@torch.no_grad()
def test_a_compiled_model_takes_other_lengths_and_documents(backend):
    torch.compiler.reset()
    model = small_model("mistral", num_hidden_layers=1)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for length, period in (100, 30), (100, 41), (77, 20), (90, 100):
        inputs = {"position_ids": torch.arange(length)[None] % period, "use_cache": False}
        given, wanted = (x(TOKENS[:, :length], **inputs).logits for x in (compiled, model))
        assert_close(given, wanted, **NEAR)


@pytest.mark.parametrize("reentrant", [False, True])
def test_packed_training_through_checkpoints(reentrant):
    ours, inputs, _ = JOBS["bounds"]()
    eager = small_model("gemma2", "eager")
    use_checkpoints(ours.train(), use_reentrant=reentrant)
    ours(**inputs)[0].sin().sum().backward()
    sum(eager(part)[0].sin().sum() for part in TOKENS.split(LENGTHS, dim=1)).backward()
    given, wanted = (x.get_input_embeddings().weight.grad for x in (ours, eager))
    assert_close(given, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())
