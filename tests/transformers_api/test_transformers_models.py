"""Whole models against attn_implementation="eager": small random ones, and pretrained ones."""

import copy
import dataclasses

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch_support import SMALL, kernel_calls, small_model  # noqa: E402

import fastattn.transformers  # noqa: E402

PRETRAINED = {
    "distilgpt2": ("GPT2LMHeadModel", "distilbert/distilgpt2"),
    "smollm2": ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "minilm": ("BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "t5-small": ("T5ForConditionalGeneration", "google-t5/t5-small"),
    "whisper-tiny": ("WhisperForConditionalGeneration", "openai/whisper-tiny"),
    "dinov2-small": ("Dinov2Model", "facebook/dinov2-small"),
}
TEXTS = [
    "translate English to German: The old lighthouse keeper climbed the stairs each night, and",
    "translate English to French: Rivers run to the sea because the land slopes down to meet it",
]
LENGTH, PADDING = 14, 5


def models(*, without=()):
    names = [*SMALL, *(pytest.param(name, marks=pytest.mark.models) for name in PRETRAINED)]
    kept = [x for x, name in zip(names, [*SMALL, *PRETRAINED], strict=True) if name not in without]
    return pytest.mark.parametrize("pair", kept, indirect=True)


NO_TEXT = ("dinov2", "dinov2-small")
NO_DECODER = (*NO_TEXT, "bert", "modernbert", "minilm")


@dataclasses.dataclass
class Pair:
    ours: object
    eager: object
    tokens: object

    def inputs(self, padding=None):
        """Return the model's arguments, and where the tokens of its output are not padding."""
        torch.manual_seed(0)
        config, name = self.eager.config, self.eager.main_input_name
        if name == "pixel_values":
            return {name: torch.randn(2, 3, 112, 112)}, ...
        mask = torch.ones_like(self.tokens)
        if padding:
            mask[0, slice(PADDING) if padding == "left" else slice(-PADDING, None)] = 0
        text = {"input_ids": self.tokens, "attention_mask": mask}
        if not config.is_encoder_decoder:
            return text, mask.bool()
        target = {f"decoder_{key}": x[:, 2:-1].flip(0) for key, x in text.items()}
        if name == "input_features":
            text = {name: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions) / 2}
        return text | target, target["decoder_attention_mask"].bool()

    @property
    def layers(self):
        """The number of attention calls in one forward pass."""
        config = self.eager.config
        return config.num_hidden_layers * (3 if config.is_encoder_decoder else 1)


@pytest.fixture(scope="module")
def pair(request):
    fastattn.transformers.register()
    if request.param in SMALL:
        ours, eager = (small_model(request.param, name) for name in ("fastattn", "eager"))
        return Pair(ours, eager, torch.randint(3, 50, (2, LENGTH)))
    kind, source = PRETRAINED[request.param]
    ours = getattr(transformers, kind).from_pretrained(
        source, attn_implementation="fastattn", dtype=torch.float32
    )
    eager = copy.deepcopy(ours)
    eager.set_attn_implementation("eager")
    if request.param in NO_TEXT:
        return Pair(ours, eager, None)
    rows = transformers.AutoTokenizer.from_pretrained(source)(TEXTS).input_ids
    return Pair(ours, eager, torch.tensor([row[:LENGTH] for row in rows]))


def both(pair, run):
    """Return `run` of each model and our kernel's calls, of which the eager model makes none."""
    with kernel_calls() as calls:
        wanted = run(pair.eager)
        assert not calls
        return run(pair.ours), wanted, calls


def assert_near(given, wanted, tolerance=1e-4):
    torch.testing.assert_close(given, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


@models()
@pytest.mark.parametrize("padding", [None, "left", "right"])
@torch.inference_mode()
def test_outputs(pair, padding):
    inputs, real = pair.inputs(padding)
    given, wanted, calls = both(pair, lambda model: model(**inputs)[0])
    assert_near(given[real], wanted[real])
    assert given.isfinite().all()
    assert len(calls) == pair.layers
    assert not any("mask" in call for call in calls)
    if pair.eager.config.model_type != "t5":
        assert not any("bias" in call for call in calls)


@models()
@torch.no_grad()
def test_output_attentions(pair):
    inputs, _ = pair.inputs("right")
    given, wanted, _ = both(pair, lambda model: model(**inputs, output_attentions=True))
    assert torch.equal(given[0], pair.ours(**inputs)[0])
    names = [name for name in wanted if name.endswith("attentions")]
    assert sum(len(given[name]) for name in names) == pair.layers
    for name in names:
        for ours, theirs in zip(given[name], wanted[name], strict=True):
            assert_near(ours[..., :-PADDING, :], theirs[..., :-PADDING, :], 1e-3)


@models(without=NO_DECODER)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("beams", "padding"), [(1, None), (1, "left"), (3, "left")])
def test_generation(pair, beams, padding, cache):
    inputs = {name: x for name, x in pair.inputs(padding)[0].items() if "decoder" not in name}
    steps = 6
    settings = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False}
    settings |= {"num_beams": beams, "cache_implementation": cache}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    given, wanted, calls = both(pair, lambda model: model.generate(**inputs, **settings))
    assert torch.equal(given.sequences, wanted.sequences)
    assert_near(torch.stack(given.logits), torch.stack(wanted.logits))
    assert len(calls) >= steps * pair.eager.config.num_hidden_layers
    assert not any("mask" in call for call in calls)


@models(without=NO_DECODER)
@torch.no_grad()
def test_a_prompt_in_two_chunks(pair):
    inputs, real = pair.inputs("left")
    prefix = "decoder_" * pair.eager.config.is_encoder_decoder
    ids, mask = (prefix + name for name in ("input_ids", "attention_mask"))
    first = inputs | {ids: inputs[ids][:, :7], mask: inputs[mask][:, :7]}
    cache = pair.ours(**first, use_cache=True)["cache"]
    given = pair.ours(**inputs | {ids: inputs[ids][:, 7:], "cache": cache}).logits
    assert real[:, 7:].all()
    assert_near(given, pair.eager(**inputs).logits[:, 7:])


@models()
def test_training_step(pair):
    inputs, real = pair.inputs("right")

    def step(model):
        out = model(**inputs)[0][real].flatten(0, -2)
        loss = torch.nn.functional.cross_entropy(out, torch.arange(len(out)) % out.shape[-1])
        weights = dict(model.named_parameters())
        weights = {name: x for name, x in weights.items() if x.requires_grad}
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        stepped = {
            name: weights[name] - 1e-3 * x for name, x in zip(weights, gradients, strict=True)
        }
        with torch.no_grad():
            after = torch.func.functional_call(model, stepped, (), inputs)[0][real]
        return loss, gradients, after

    with kernel_calls("backward") as calls:
        given, wanted, _ = both(pair, step)
    assert len(calls) == pair.layers
    assert_near(given[0], wanted[0])
    # The gradient of a key's bias is 0 in exact arithmetic, so each also has a shared floor.
    floor = 1e-5 * max(x.abs().max().item() for x in wanted[1])
    for ours, theirs in zip(given[1], wanted[1], strict=True):
        assert (ours - theirs).abs().max() <= 1e-3 * theirs.abs().max() + floor
    assert_near(given[2], wanted[2], 1e-3)
