"""FlashAttention's batched and packed functions, and `install`."""

import doctest
import importlib.metadata
import inspect
import itertools
import sys

import numpy as np
import pytest
from children import python

torch = pytest.importorskip("torch")

from flash_support import SCORES, ints, normal, one_sequence  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from fastattn import flash_attn as flash  # noqa: E402

every_score = pytest.mark.parametrize("scores", SCORES.values(), ids=SCORES)
COMMON = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
BOUNDS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "func": f"q, k, v, {COMMON}",
    "qkvpacked_func": f"qkv, {COMMON}",
    "kvpacked_func": f"q, kv, {COMMON}",
    "varlen_func": f"q, k, v, {BOUNDS}, {COMMON}, block_table=None",
    "varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {COMMON}",
    "varlen_kvpacked_func": f"q, kv, {BOUNDS}, {COMMON}",
    "with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
    "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, "
    "alibi_slopes=None, num_splits=0, return_softmax_lse=False",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_and_docstring(name):
    function = getattr(flash, f"flash_attn_{name}")
    parameters = inspect.signature(function).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]
    for test in doctest.DocTestFinder().find(function, globs={}):
        assert not doctest.DocTestRunner().run(test).failed


def assert_same_with_gradients(got, want, inputs):
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(x[0].square().sum(), inputs) for x in (got, want)))


@every_score
@pytest.mark.parametrize(("L", "S"), [(3, 7), (8, 3), (1, 5)])
def test_a_batch(L, S, scores):
    q, kv = normal(2, L, 4, 6).requires_grad_(), normal(2, S, 2, 2, 6, seed=1).requires_grad_()
    *got, probabilities = flash.flash_attn_kvpacked_func(q, kv, **scores, return_attn_probs=True)
    want = [one_sequence(q[b], *kv[b].unbind(1), **scores) for b in range(2)]
    assert_same_with_gradients(got, [torch.stack(x) for x in zip(*want, strict=True)], (q, kv))
    assert probabilities.shape == (0,) and all(x.is_contiguous() for x in got)


@every_score
@pytest.mark.parametrize("padding", [0, 2])
def test_packed_sequences(scores, padding):
    queries, keys = ints(0, 2, 2, 7, 8) + padding // 2, ints(0, 4, 5, 8, 8)
    q = normal(8 + padding, 4, 6).requires_grad_()
    kv = normal(8 + padding, 2, 2, 6, seed=1).requires_grad_()
    got = flash.flash_attn_varlen_kvpacked_func(
        q, kv, queries, keys, torch.tensor(5), 4, **scores, return_attn_probs=True
    )
    out, lse = torch.zeros_like(q), q.new_full((4, len(q)), torch.inf)
    for (a, b), (c, d) in zip(*map(itertools.pairwise, (queries, keys)), strict=True):
        out[a:b], lse[:, a:b] = one_sequence(q[a:b], *kv[c:d].unbind(1), **scores)
    assert_same_with_gradients(got[:2], (out, lse), (q, kv))


@pytest.mark.parametrize("trains", [False, True])
def test_packed_queries_on_blocks(trains):
    q, k, v = (normal(*shape, 6, seed=i) for i, shape in enumerate([(5, 4), (4, 3, 2), (4, 3, 2)]))
    slopes, table = normal(2, 4).abs().float(), ints([3, 0], [2, -1])
    bounds = ints(0, 3, 5), ints(0, 5, 7), 3, 5
    options = {"causal": True, "alibi_slopes": slopes, "return_attn_probs": True}
    k.requires_grad_(trains)
    got = flash.flash_attn_varlen_func(q, k, v, *bounds, block_table=table, **options)
    gathered = [torch.cat([x[3], x[0, :2], x[2, :2]]) for x in (k, v)]
    want = flash.flash_attn_varlen_func(q, *gathered, *bounds, **options)
    assert_same_with_gradients(got, want, k) if trains else assert_close(got, want)
    with pytest.raises(ValueError, match="block_table holds -1"):
        flash.flash_attn_varlen_func(q, k, v, *bounds, block_table=table.flip(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_types_are_kept_under_autocast(dtype):
    qkv = normal(2, 5, 3, 2, 8, dtype=dtype)
    with torch.autocast("cpu"):
        out, lse, _ = flash.flash_attn_qkvpacked_func(qkv, return_attn_probs=True)
        packed = flash.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), ints(0, 5, 10), 5)
    want = one_sequence(*qkv[1].unbind(1))
    assert_close((out[1], packed[5:], lse[1]), (*[want[0].to(dtype)] * 2, want[1].float()))


def test_a_side_as_long_as_the_keys_is_open():
    q, k = normal(1, 9, 1, 4), normal(1, 3, 1, 4)
    assert_close(flash.flash_attn_func(q, k, k, window_size=(3, 3)), flash.flash_attn_func(q, k, k))


def test_an_open_side_stays_open_with_more_queries_than_keys():
    """FlashAttention's kernels would close it at S keys, and so hide keys from the first rows."""
    q, k, v = torch.zeros(1, 6, 1, 1), torch.zeros(1, 2, 1, 1), torch.tensor([2.0, 4.0])
    out = flash.flash_attn_func(q, k, v.view(k.shape), window_size=(0, -1))
    assert out.flatten().tolist() == [3, 3, 3, 3, 3, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trains", [False, True])
def test_results_lie_in_memory_as_the_queries_do(trains, dtype):
    heads_first = normal(2, 4, 5, 8, dtype=dtype).requires_grad_(trains).transpose(1, 2)
    k, starts, table = normal(2, 5, 2, 8, dtype=dtype), ints(0, 2, 5), ints([1], [0])
    calls = [
        lambda q: flash.flash_attn_func(q, k, k),
        lambda q: flash.flash_attn_with_kvcache(q, k, k),
        lambda q: flash.flash_attn_with_kvcache(q, k, k, block_table=table),
        lambda q: flash.flash_attn_varlen_func(q[0], k[0], k[0], starts, starts, 3, 3),
        lambda q: flash.flash_attn_varlen_func(q[0], k[0], k[0], starts[:2], starts[:2], 3, 3),
        lambda q: flash.flash_attn_varlen_func(q[0], k, k, starts, starts, 3, 3, block_table=table),
    ]
    for call in calls:
        got, want = call(heads_first), call(heads_first.contiguous())
        assert got.transpose(-2, -3).is_contiguous() and want.is_contiguous()
        assert_close(got, want)
        assert call(heads_first.mT.contiguous().mT).is_contiguous()  # features must be innermost


@pytest.mark.parametrize(
    "causal", [None, 0, 2, 1.0, np.True_, torch.tensor([True]), torch.zeros(())]
)
def test_flags_and_numbers_of_any_kind(causal):
    q = normal(1, 4, 2, 4)
    want = flash.flash_attn_func(q, q, q, 0.0, 0.5, bool(causal))
    given = {"softmax_scale": torch.tensor([0.5]), "causal": causal, "softcap": False}
    assert_close(flash.flash_attn_func(q, q, q, 0, **given, deterministic=None), want)
    assert_close(flash.flash_attn_with_kvcache(q, q, q, **given), want)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_passes_that_sharding_code_calls(dropout):
    """Two queries see no key. The result is linear in v, so v . dv is dout . out."""
    q, (k, v) = normal(2, 7, 4, 6).requires_grad_(), normal(2, 2, 5, 2, 6, seed=1).requires_grad_()
    scores, dout = (dropout, 0.3, True, 2, -1, 0.0, None), normal(2, 7, 4, 6, seed=2)
    with torch.no_grad():
        out, lse, _, state = flash._wrapped_flash_attn_forward(q, k, v, *scores, False)
        got = [torch.empty_like(x) for x in (q, k, v)]
        dots = flash._wrapped_flash_attn_backward(
            dout, q, k, v, out, lse, *got, *scores, False, state
        )
    assert_close(dots.sum(), (v * got[2]).sum())
    if not dropout:
        want = flash.flash_attn_func(q, k, v, 0.0, 0.3, True, (2, -1))
        assert_close((out, got), (want, torch.autograd.grad(want, (q, k, v), dout)))


def test_dropout_follows_the_generator():
    qkv, results = normal(1, 9, 3, 2, 4), []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        results.append(flash.flash_attn_qkvpacked_func(qkv, 0.5))
    assert torch.equal(*results[:2]) and not torch.equal(*results[1:])


@pytest.mark.slow
def test_it_compiles_whole():
    def both(qkv, starts):
        batched = flash.flash_attn_qkvpacked_func(qkv, causal=True, window_size=(2, 0))
        return batched, flash.flash_attn_varlen_qkvpacked_func(qkv[0], starts, 4, softcap=2.0)

    inputs = normal(1, 6, 3, 2, 4), ints(0, 2, 6)
    assert_close(torch.compile(both, backend="eager", fullgraph=True)(*inputs), both(*inputs))


X = normal(2, 4, 2, 4)


@pytest.mark.parametrize(
    "wrong",
    [
        {"q": X[0]},
        {"q": X.numpy()},
        {"q": X.to("meta")},
        {"k": X.float()},
        {"k": X[:1]},
        {"dropout_p": 1.0},
        {"softmax_scale": float("nan")},
        {"causal": "yes"},
        {"causal": torch.ones(2)},
        {"window_size": 3},
        {"window_size": (None, 0)},
        {"softcap": None},
        {"alibi_slopes": torch.ones(1)},
        {"return_attn_probs": True, "dropout_p": 0.1},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_bad_input_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(wrong))}\b"):
        flash.flash_attn_func(**{"q": X, "k": X, "v": X} | wrong)


@pytest.mark.parametrize(
    "wrong",
    [
        {"kv": X[:, :3]},
        {"cu_seqlens_q": ints(0, 3, 5)},
        {"cu_seqlens_q": ints(0, 3, 2)},
        {"cu_seqlens_k": ints(0, 4)},
        {"cu_seqlens_k": torch.tensor([0.0, 2, 4])},
        {"max_seqlen_q": 1},
        {"max_seqlen_k": None},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_bad_packed_input_is_named(wrong):
    given = dict(zip(BOUNDS.split(", "), [ints(0, 2, 4)] * 2 + [2, 2], strict=True))
    given |= {"q": X[0], "kv": X.transpose(0, 1)}
    with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(wrong))}\b"):
        flash.flash_attn_varlen_kvpacked_func(**given | wrong)


@pytest.fixture
def no_flash_attn(monkeypatch, tmp_path):
    """Hide any real package, and return the one folder that imports search."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for part in "", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary":
        name = f"flash_attn{part}"
        monkeypatch.setitem(sys.modules, name, None)  # So that whatever was there comes back.
        monkeypatch.delitem(sys.modules, name)
    return tmp_path


def test_install(no_flash_attn):
    with pytest.raises(ModuleNotFoundError):
        import flash_attn
    assert flash.install() and flash.install()
    import flash_attn.flash_attn_interface
    from flash_attn.flash_attn_interface import flash_attn_func

    assert flash_attn is flash_attn.flash_attn_interface is flash
    assert flash_attn_func is flash.flash_attn_func
    import flash_attn.layers.rotary
    from flash_attn.bert_padding import unpad_input
    from flash_attn.layers.rotary import RotaryEmbedding

    assert unpad_input is flash.bert_padding.unpad_input
    assert RotaryEmbedding is flash.layers.rotary.RotaryEmbedding
    for name in "flash_attn", "flash-attn":
        assert importlib.metadata.version(name) == flash_attn.__version__ == "2.8.3"
    assert importlib.metadata.packages_distributions() == {"flash_attn": ["flash_attn"]}
    assert not importlib.metadata.entry_points()
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash_attn_3")


def test_install_leaves_the_real_package(no_flash_attn):
    (no_flash_attn / "flash_attn").mkdir()
    (no_flash_attn / "flash_attn" / "__init__.py").write_text("real = True")
    assert not flash.install()
    import flash_attn

    assert flash_attn.real and not flash.install()


@pytest.mark.slow
@pytest.mark.parametrize("package", ["transformers", "diffusers"])
def test_install_disturbs_no_package_that_looks_for_the_real_one(package):
    pytest.importorskip(package)
    model = {"transformers": "LlamaModel", "diffusers": "UNet2DConditionModel"}[package]
    code = f"import fastattn.flash_attn as ours; ours.install(); from {package} import {model}"
    done = python("-c", code)
    assert done.returncode == 0 and "flash" not in done.stderr, done.stderr


def test_pytorch_is_optional():
    done = python("-c", "import sys; sys.modules['torch'] = None; import fastattn.flash_attn")
    assert "install fastattn[torch]" in done.stderr
