"""FlashAttention's ways between a padded batch and packed sequences. All have gradients."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._arguments import check_tensor, whole

__all__ = [
    "IndexFirstAxis",
    "IndexFirstAxisResidual",
    "IndexPutFirstAxis",
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the real tokens of a padded batch end to end.

    Parameters
    ----------
    hidden_states : Tensor, (B, L, ...)
    attention_mask : Tensor, (B, L)
        True or 1 for a real token.
    unused_mask : Tensor, (B, L), optional
        Further tokens to pack, which are not counted in `seqused`.

    Returns
    -------
    packed : Tensor, (tokens, ...)
    indices : Tensor, (tokens,)
        Each token's place among the ``B * L``, for `pad_input`.
    cu_seqlens : Tensor of int32, (B + 1,)
    max_seqlen : int
    seqused : Tensor of int32, (B,)
        How many tokens of each sequence `attention_mask` keeps.

    Examples
    --------
    >>> import torch
    >>> from fastattn.flash_attn.bert_padding import pad_input, unpad_input
    >>> x, mask = torch.tensor([[1, 2], [3, 4]]), torch.tensor([[0, 1], [1, 1]])
    >>> packed, indices, cu_seqlens, longest, _ = unpad_input(x, mask)
    >>> packed.tolist(), cu_seqlens.tolist(), longest
    ([2, 3, 4], [0, 1, 3], 2)
    >>> pad_input(packed, indices, 2, 2).tolist()
    [[0, 2], [3, 4]]
    """
    used = keep = _by_token("attention_mask", attention_mask, hidden_states).bool()
    if unused_mask is not None:
        keep = used | _by_token("unused_mask", unused_mask, hidden_states).bool()
    return *_pack(hidden_states, keep, keep.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Do what `unpad_input` does, where each row starts with several sequences end to end.

    `attention_mask_in_length` is ``(B, L)``, and lists each row's lengths: ``[2, 3, 0, 0, 0, 0]``
    means sequences of 2 and 3 tokens, and one of padding. There is no `seqused`.
    """
    name = "attention_mask_in_length"
    lengths = _by_token(name, attention_mask_in_length, hidden_states).long()
    totals, room = lengths.sum(1, keepdim=True), lengths.shape[1]
    if (totals > room).any():
        raise ValueError(f"{name} adds up to {int(totals.max())} in a row of {room} tokens")
    keep = torch.arange(room, device=lengths.device) < totals
    return _pack(hidden_states, keep, lengths[lengths > 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: return ``(batch, seqlen, ...)``, with zeros for the padding."""
    check_tensor("hidden_states", hidden_states)
    batch, seqlen = _size("batch", batch), _size("seqlen", seqlen)
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *hidden_states.shape[1:])


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Return ``input[indices]``."""
    check_tensor("input", input)
    return input.index_select(0, _rows(indices, input.shape[0]))


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``input[indices]``, and `input` for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Return `first_axis_dim` rows of zeros, with `values` in the rows that `indices` names."""
    check_tensor("values", values)
    rows = _rows(indices, count := _size("first_axis_dim", first_axis_dim))
    if rows.shape != values.shape[:1]:
        raise ValueError(f"indices names {len(rows)} rows, for a tensor of {tuple(values.shape)}")
    return values.new_zeros((count, *values.shape[1:])).index_put_((rows,), values)


class IndexFirstAxis:
    """`index_first_axis`, under the name of FlashAttention's autograd function."""

    apply = staticmethod(index_first_axis)


class IndexFirstAxisResidual:
    """Likewise for `index_first_axis_residual`."""

    apply = staticmethod(index_first_axis_residual)


class IndexPutFirstAxis:
    """Likewise for `index_put_first_axis`."""

    apply = staticmethod(index_put_first_axis)


def _pack(x: Tensor, keep: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = keep.flatten().nonzero().flatten()
    lengths = pad(lengths, (1, 0))
    packed = x.flatten(0, 1).index_select(0, indices)
    return packed, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def _by_token(name: str, x: Tensor, hidden_states: Tensor) -> Tensor:
    check_tensor("hidden_states", hidden_states)
    check_tensor(name, x)
    if x.ndim != 2 or x.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must be (batch, tokens), as hidden_states of "
            f"{tuple(hidden_states.shape)} begins"
        )
    if x.is_signed() and (x < 0).any():  # an additive mask would keep exactly the padding
        raise ValueError(f"{name} holds a negative number, but must hold 0 for padding")
    return x


def _rows(indices: Tensor, count: int) -> Tensor:
    check_tensor("indices", indices)
    if indices.ndim != 1 or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices is {indices.dtype}{list(indices.shape)}, not a row of integers")
    # A graph cannot read values. PyTorch's own check then stands in for this one.
    if not torch.compiler.is_compiling() and ((indices < 0) | (indices >= count)).any():
        raise ValueError(f"indices must be from 0 to {count - 1}")
    return indices


def _size(name: str, given: int) -> int:
    if (size := whole(name, given)) < 0:
        raise ValueError(f"{name} must not be negative, but is {size}")
    return size  # type: ignore[no-any-return]
