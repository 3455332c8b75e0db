"""flash_attn_with_kvcache against a loop over sequences and tokens."""

import pytest

torch = pytest.importorskip("torch")

from flash_support import SCORES, ints, normal, one_sequence  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from fastattn.flash_attn import flash_attn_with_kvcache  # noqa: E402

ANGLES = normal(12, 2, seed=9)
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
# The first two axes of the cache, the arguments, and where each sequence's key j lies.
CACHES = {
    "rows": ((3, 10), {}, lambda b, j: (b, j)),
    "left padding": ((2, 10), {"cache_leftpad": ints(0, 4)}, lambda b, j: (b, j)),
    "picked rows": (
        (3, 10),
        {"cache_batch_idx": ints(2, 0), "cache_leftpad": ints(0, 2)},
        lambda b, j: (2 - 2 * b, j),
    ),
    "blocks": (
        (6, 3),
        {"block_table": ints([4, 99, -1], [5, 0, 2])},
        lambda b, j: ([[4], [5, 0, 2]][b][j // 3], j % 3),
    ),
}


def rotated(x, position, interleaved):
    """Rotate one token's first four features, as two complex numbers."""
    order = [0, 1, 2, 3] if interleaved else [0, 2, 1, 3]
    pairs = torch.view_as_complex(x[:, order].reshape(-1, 2, 2).contiguous())
    turned = torch.view_as_real(pairs * torch.exp(1j * ANGLES[position])).flatten(1)
    return torch.cat([turned[:, order], x[:, 4:]], 1)


@pytest.mark.parametrize("scores", SCORES.values(), ids=SCORES)
@pytest.mark.parametrize("change", ["none", "append", "interleaved", "halves"])
@pytest.mark.parametrize("cache", CACHES)
def test_a_step(cache, change, scores):
    (shape, arguments, place), lengths = CACHES[cache], ints(0, 6)
    q, (k, v) = normal(2, 3, 4, 6), normal(2, 2, 2, 2, 6, seed=1)
    keys, values = torch.full((2, *shape, 2, 6), torch.nan, dtype=torch.float64)
    first = arguments.get("cache_leftpad", [0, 0])
    for j in range(first[1], 6):
        keys[place(1, j)], values[place(1, j)] = normal(2, 2, 6, seed=j)
    new, rotates = 0 if change == "none" else 2, change in ("interleaved", "halves")
    arguments = arguments | ({"k": k, "v": v} if new else {}) | (ROTARY if rotates else {})
    arguments["rotary_interleaved"] = interleaved = change == "interleaved"

    want_keys, want_values, want = keys.clone(), values.clone(), []
    for b, start in enumerate(lengths.tolist()):
        for t in range(new):
            where = place(b, start + t)
            want_keys[where] = rotated(k[b, t], start + t, interleaved) if rotates else k[b, t]
            want_values[where] = v[b, t]
        queries, step = q[b], bool(scores)
        if rotates:
            queries = torch.stack(
                [rotated(x, start + i * step, interleaved) for i, x in enumerate(q[b])]
            )
        held = torch.tensor([place(b, j) for j in range(first[b], start + new)], dtype=torch.long)
        where = held.reshape(-1, 2).unbind(1)
        want.append(one_sequence(queries, want_keys[where], want_values[where], **scores))

    got = flash_attn_with_kvcache(
        q, keys, values, cache_seqlens=lengths, return_softmax_lse=True, **arguments, **scores
    )
    assert_close(got, [torch.stack(x) for x in zip(*want, strict=True)])
    assert_close((keys, values), (want_keys, want_values), equal_nan=True)
    assert lengths.tolist() == [0, 6] and torch.equal(k, normal(2, 2, 2, 2, 6, seed=1)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [None, ints(0, 1)])
@pytest.mark.parametrize("length", [None, 0, 3])
def test_one_length_for_all(length, rows, dtype):
    q, (keys, values) = normal(2, 1, 2, 8, dtype=dtype), normal(2, 3, 5, 1, 8, dtype=dtype)
    got = flash_attn_with_kvcache(q, keys, values, cache_seqlens=length, cache_batch_idx=rows)
    assert_close(got[1], one_sequence(q[1], keys[1, :length], values[1, :length])[0].to(dtype))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cache", ["rows", "blocks"])
@pytest.mark.slow
def test_a_compiled_step(cache):
    shape, arguments, _ = CACHES[cache]
    q, (k, v) = normal(2, 1, 4, 6), normal(2, 2, 1, 2, 6, seed=1)

    def run(function):
        stored = normal(2, *shape, 2, 6, seed=2)
        return function(q, *stored, k, v, cache_seqlens=ints(1, 6), **arguments), stored

    compiled = torch.compile(flash_attn_with_kvcache, backend="eager")
    assert_close(run(compiled), run(flash_attn_with_kvcache))


def test_backward_is_refused_and_not_skipped():
    q, (keys, values) = normal(1, 1, 1, 4).requires_grad_(), normal(2, 1, 5, 1, 4)
    out = flash_attn_with_kvcache(q, keys, values, q, q, cache_seqlens=2)
    assert not keys.requires_grad
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.add_(q).sum().backward()


NEW = normal(2, 2, 2, 6)


@pytest.mark.parametrize(
    "wrong",
    [
        {"q": NEW[:, :, :1]},
        {"q": NEW.float()},
        {"v": None},
        {"v": NEW[:, :1]},
        {"cache_seqlens": None},
        {"cache_seqlens": 4},
        {"cache_seqlens": ints(1, -1)},
        {"cache_seqlens": ints(1, 1, 1)},
        {"cache_batch_idx": ints(0, 2)},
        {"cache_leftpad": ints(0, 3)},
        {"block_table": ints([0], [2])},
        {"block_table": ints([0])},
        {"block_table": ints([0], [1]), "cache_batch_idx": ints(0, 1)},
        {"rotary_sin": ANGLES},
        {"rotary_cos": ANGLES[:3], "rotary_sin": ANGLES[:3]},
        {"rotary_cos": ANGLES.tile(2), "rotary_sin": ANGLES.tile(2)},
        {"causal": "yes"},
        {"alibi_slopes": torch.ones(3)},
        {"alibi_slopes": torch.ones(2, device="meta")},
        {"num_splits": "many"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_refused_call_writes_nothing(wrong):
    keys, values = cache = torch.zeros(2, 2, 5, 2, 6, dtype=torch.float64)
    given = {"q": NEW, "k": NEW, "v": NEW, "cache_seqlens": 2} | wrong
    with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(wrong))}\b"):
        flash_attn_with_kvcache(k_cache=keys, v_cache=values, **given)
    assert not cache.any()


def test_a_cache_that_was_made_in_inference_mode():
    q, k, v = normal(3, 1, 2, 1, 8)
    with torch.inference_mode():
        keys, values = torch.zeros(2, 1, 4, 1, 8, dtype=q.dtype)
    got = flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=0)
    assert_close(got, flash_attn_with_kvcache(q, k, v))
    assert torch.equal(keys[:, :2], k)
