"""`generate_batch`, which packs requests and keeps their keys in pages."""

from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from model_support import pair  # noqa: E402
from torch_support import small_model  # noqa: E402

from fastattn import _core  # noqa: E402
from fastattn.transformers._cache import batching  # noqa: E402

PROMPTS = [[3 + (7 * i + n) % 40 for i in range(n)] for n in (1, 21, 9, 30)]
PROMPTS.append(PROMPTS[3][:17])  # whose pages are shared
SETTINGS = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}


def batched(model):
    # Small pages, and so few tokens in a step that prompts are cut and mixed with single tokens.
    sizes = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=16)
    settings = transformers.GenerationConfig(**SETTINGS)
    results = model.generate_batch(PROMPTS, settings, sizes, progress_bar=False)
    by_prompt = {tuple(x.prompt_ids): x.generated_tokens for x in results.values()}
    return [by_prompt.get(tuple(prompt)) for prompt in PROMPTS]


def alone(model):
    return [model.generate(torch.tensor([x]), **SETTINGS)[0, len(x) :].tolist() for x in PROMPTS]


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss"])
def test_it_gives_the_tokens_of_generate_and_reads_pages_in_place(name):
    model = small_model(name)
    with (
        mock.patch.object(_core, "attention_paged", wraps=_core.attention_paged) as paged,
        mock.patch.object(batching._Gathered, "_build") as gather,
    ):
        given = batched(model)
    assert given == alone(small_model(name, "eager"))
    assert paged.called and not gather.called
    assert model.config._attn_implementation == "fastattn"


@pytest.mark.parametrize("kind", ["DeepseekV3ForCausalLM", "DiffLlamaForCausalLM"])
def test_a_model_may_work_on_its_cached_keys(kind):
    ours, eager = pair(kind)
    assert batched(ours) == alone(eager)


def test_other_implementations_are_left_alone():
    assert batched(small_model("mistral", "sdpa")) == alone(small_model("mistral", "eager"))
