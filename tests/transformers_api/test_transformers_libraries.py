"""`enable` on the real sentence-transformers, PEFT and pipelines."""

import copy
import pickle

import pytest
from children import python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from model_support import use_checkpoints  # noqa: E402
from test_transformers_enable import MASK, NEAR, batch, models, tokens_run, trained  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from fastattn.transformers import enable  # noqa: E402

TEXTS = ["a b c d e f g h", "c", "h g b"]  # 10, 3 and 5 tokens
PAIRS = [("a", text) for text in TEXTS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small BERT classifier with a tokenizer, as if it had been downloaded."""
    path = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    transformers.BertTokenizer(vocab={x: i for i, x in enumerate(words)}).save_pretrained(path)
    models("bert")[1].save_pretrained(path)
    return str(path)


def both(kind, source):
    plain = getattr(pytest.importorskip("sentence_transformers"), kind)(source, device="cpu")
    return enable(copy.deepcopy(plain)), plain


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "lasttoken", "weightedmean"])
def test_embeddings(folder, mode):
    ours, plain = both("SentenceTransformer", folder)
    ours[1].pooling_mode = plain[1].pooling_mode = mode
    with tokens_run(ours) as counts:
        assert_close(ours.encode(TEXTS), plain.encode(TEXTS), **NEAR)
    assert counts == [18]


def test_token_states_run_padded(folder):
    class Mixing(torch.nn.Module):
        def forward(self, features):
            return features | {"sentence_embedding": features["token_embeddings"].mean(1)}

    ours, plain = both("SentenceTransformer", folder)
    with tokens_run(ours) as counts:
        given, wanted = (x.encode(TEXTS, output_value=None) for x in (ours, plain))
        assert_close(*([x["token_embeddings"] for x in rows] for rows in (given, wanted)), **NEAR)
        ours[0].auto_model(**batch(ours[0].auto_model, MASK[:3, :10]))
        assert_close(*(x.append(Mixing()).encode(TEXTS) for x in (ours, plain)), **NEAR)
    assert counts == [30] * 3


def test_training_an_embedder(folder):
    ours, plain = both("SentenceTransformer", folder)
    with tokens_run(ours) as counts:
        for model in (ours, plain):
            model.train()(model.preprocess(TEXTS))["sentence_embedding"].sin().sum().backward()
    assert counts == [18]
    assert_close(*([x.grad for x in model.parameters()] for model in (ours, plain)), **NEAR)


@pytest.mark.slow
def test_an_embedder_is_saved_plain_and_pickled_enabled(folder, tmp_path):
    ours, plain = both("SentenceTransformer", folder)
    ours.save(str(tmp_path / "saved"), create_model_card=False)
    assert not any(b"fastattn" in x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())
    (tmp_path / "pickle").write_bytes(pickle.dumps((ours, plain.encode(TEXTS))))
    program = f"""
import pickle
model, wanted = pickle.load(open({str(tmp_path / "pickle")!r}, "rb"))
model[0].auto_model.encoder.register_forward_pre_hook(lambda _, x: print(*x[0].shape[:2]))
assert abs(model.encode({TEXTS}) - wanted).max() < 1e-4
"""
    child = python("-c", program)
    assert child.stdout.split() == ["1", "18"] and child.returncode == 0, child.stderr


def test_reranking(folder):
    ours, plain = both("CrossEncoder", folder)
    with tokens_run(ours) as counts:
        assert_close(ours.predict(PAIRS), plain.predict(PAIRS), **NEAR)
    assert counts == [24]


def test_a_pipeline(folder):
    pipeline = transformers.pipeline("text-classification", folder, device="cpu")
    wanted = [x["score"] for x in pipeline(TEXTS, batch_size=3)]
    assert enable(pipeline) is pipeline
    with tokens_run(pipeline.model) as counts:
        assert_close([x["score"] for x in pipeline(TEXTS, batch_size=3)], wanted, **NEAR)
    assert counts == [18]


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    return peft.get_peft_model(model, settings)


@pytest.mark.parametrize("model_type", ["roberta", "llama"])
@pytest.mark.parametrize("order", ["enabled first", "adapted first"])
def test_lora_through_checkpoints(model_type, order):
    ours, eager = models(model_type)
    ours = with_lora(ours) if order == "enabled first" else enable(with_lora(copy.deepcopy(eager)))
    use_checkpoints(ours, use_reentrant=False)
    inputs = batch(eager, MASK[:2])
    with tokens_run(ours) as counts:
        assert_close(trained(ours, **inputs), trained(with_lora(eager), **inputs), **NEAR)
    assert counts == [21]


@torch.no_grad()
def test_an_adapter_for_each_row_runs_padded():
    ours, eager = (with_lora(x).eval() for x in models("bert"))
    inputs = batch(eager, MASK[:2]) | {"adapter_names": ["default", "__base__"]}
    assert_close(ours(**inputs).logits, eager(**inputs).logits, **NEAR)


@pytest.mark.models
def test_pretrained_embedder_and_reranker():
    texts = ["Attention on a CPU.", "A much longer sentence, " * 30, ""]
    ours, plain = both("SentenceTransformer", "sentence-transformers/all-MiniLM-L6-v2")
    assert_close(ours.encode(texts), plain.encode(texts), rtol=0, atol=1e-5)
    ours, plain = both("CrossEncoder", "cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [("What runs on a CPU?", text) for text in texts]
    assert_close(ours.predict(pairs), plain.predict(pairs), **NEAR)
