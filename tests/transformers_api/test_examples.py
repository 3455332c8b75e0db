"""The programs in examples/ against Transformers, on the real models."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from children import python

pytestmark = pytest.mark.models

EXAMPLES = Path(__file__).parents[2] / "examples"
SENTENCES = [
    "Short.",
    "Le café coûte 3 € à 東京, unbelievably.",
    "",
    "A sentence that is repeated until the model has to cut it. " * 30,
]


def example(name):
    for package in "huggingface_hub", "safetensors", "tokenizers":
        pytest.importorskip(package)
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name)))


def command(name, *arguments):
    """Run an example as a program, where it can import none of the packages that it forgoes."""
    example(name)
    code = (
        "import runpy, sys; sys.modules.update(torch=None, transformers=None, ml_dtypes=None); "
        "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    return python("-c", code, str(EXAMPLES / name), *arguments)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        yield torch


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("name", ["distilgpt2", "smollm2"])
def test_greedy_tokens_equal_those_of_transformers(name, torch, transformers):
    generate = example("generate.py")
    model, tokenizer, end = generate.load(name)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(model.repository)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        model.repository, dtype=torch.float32
    )
    for text in "Why is the sky blue?", "What is 2 + 2?":
        prompt = tokenizer.encode(model.template.format(text)).ids
        if their_tokenizer.chat_template:
            text = their_tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
            )
        inputs = their_tokenizer(text, return_tensors="pt")
        want = theirs.generate(**inputs, max_new_tokens=40, do_sample=False)[0].tolist()
        assert prompt + list(generate.generate(model, prompt, 40, end)) == want


@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [("distilgpt2", "1, 2, 3, 4, 5,", " 6, 7"), ("smollm2", "What is France's capital?", "Paris")],
    ids=["distilgpt2", "smollm2"],
)
def test_generate_prints_text_and_speed(name, prompt, answer):
    done = command("generate.py", prompt, "--model", name, "--tokens", "12")
    assert done.returncode == 0, done.stderr
    assert answer in done.stdout
    assert re.search(r"generation: \d+\.\d tokens/s", done.stdout)


@pytest.mark.parametrize("name", ["distilgpt2", "smollm2"])
def test_each_continuation_is_as_if_alone(name):
    generate = example("generate.py")
    model, tokenizer, end = generate.load(name)
    prompt = tokenizer.encode(model.template.format("What is 2 + 2?")).ids
    steps = list(generate.continue_several(model, prompt, 12, end, 3))
    assert len(set(steps[0].values())) == 3
    for number in range(3):
        first, *rest = (step[number] for step in steps if number in step)
        assert first == end or rest == list(generate.generate(model, [*prompt, first], 11, end))


def test_generate_takes_a_cache_type_and_continuations():
    options = "--model", "distilgpt2", "--tokens", "4", "--cache", "int8", "--continuations", "2"
    done = command("generate.py", "1, 2, 3, 4, 5, " * 20 + "1, 2,", *options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(" 3, 4,") and "--- continuation 2" in done.stdout
    assert "MB of int8" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "has 0 tokens"), (["a " * 1100], "1 to 1023"), (["--tokens", "0"], "at least 1")],
    ids=["empty", "long", "count"],
)
def test_distilgpt2_refuses(arguments, message):
    done = command("generate.py", "--model", "distilgpt2", *arguments)
    assert done.returncode == 2 and message in done.stderr


def test_minilm_matches_transformers(torch, transformers):
    embed = example("embed.py")
    ours = embed.MiniLM()
    tokenizer = transformers.AutoTokenizer.from_pretrained(embed.REPOSITORY)
    theirs = transformers.AutoModel.from_pretrained(embed.REPOSITORY, attn_implementation="eager")

    inputs = tokenizer(
        SENTENCES, padding=True, truncation=True, max_length=embed.LONGEST, return_tensors="pt"
    )
    real = inputs["attention_mask"][..., None]
    mean = (theirs(**inputs).last_hidden_state * real).sum(1) / real.sum(1)
    want = torch.nn.functional.normalize(mean)
    np.testing.assert_allclose(ours.embed(SENTENCES), want, rtol=0, atol=1e-5)

    tokens, maps = ours.attention(SENTENCES[1])
    inputs = tokenizer(SENTENCES[1], return_tensors="pt")
    assert tokens == inputs.tokens()
    want = torch.cat(theirs(**inputs, output_attentions=True).attentions)
    np.testing.assert_allclose(maps, want, rtol=0, atol=1e-5)


def test_minilm_ranks_sentences_and_draws(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    done = command("embed.py", "--map", str(tmp_path / "map.png"))
    assert done.returncode == 0, done.stderr
    same, related, unrelated = map(float, done.stdout.splitlines()[1].split()[:3])
    assert same == 1 and related > unrelated + 0.2
    assert image.imread(tmp_path / "map.png")[..., :3].std() > 0.1
