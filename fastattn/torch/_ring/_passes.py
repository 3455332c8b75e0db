"""The forward and backward passes of ring attention, once the ranks agree.

In step s, each rank attends to the keys of the rank s places behind it, while those of the next
step arrive. Keys come straight from their owner, so what nobody sees never travels. The backward
pass takes the same steps, and sends each block's dk and dv back to the owner.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _kernel
from .._kernel import Options
from ._peers import GRADIENTS_TAG, KEYS_TAG, Peers, Transfer
from ._schedule import Block, Schedule, shifted

# A call with these checks everything, and gives the state before the first key: only the sinks.
NO_KEYS: Options = {"kv_lengths": 0, "q_offset": 0}


def token_axis(x: Tensor, options: Options) -> int:
    return -3 if options.get("layout") == "LHD" and x.ndim > 2 else -2


@dataclass(frozen=True)
class Ring:
    peers: Peers
    schedule: Schedule
    options: Options  # without the sinks, which belong to no block

    def part(self, x: Tensor, tokens: range) -> Tensor:
        return x.narrow(token_axis(x, self.options), tokens.start, len(tokens))

    def room_for(self, x: Tensor, tokens: range, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate a tensor like `x`, but for these tokens of some rank."""
        shape = list(x.shape)
        shape[token_axis(x, self.options)] = len(tokens)
        return x.new_empty(shape, dtype=dtype)

    def wanted(self, step: int) -> tuple[range, range]:
        """Return the owner's keys that this rank sees in a step, and its own that another sees."""
        rank, size = self.peers.rank, self.peers.size
        wanted = self.schedule.wanted
        return wanted(rank, (rank - step) % size), wanted((rank + step) % size, rank)

    def fetch(self, step: int, k: Tensor, v: Tensor) -> Transfer:
        theirs, ours = self.wanted(step)
        incoming = [self.room_for(x, theirs) for x in (k, v)]
        return self.peers.swap(KEYS_TAG, [self.part(x, ours) for x in (k, v)], step, incoming)

    def circulate(
        self, k: Tensor, v: Tensor, visit: Callable[[int, list[Block], Tensor, Tensor], None]
    ) -> None:
        """Call `visit` in each step, with the blocks to compute and the k and v that they index."""
        rank, size = self.peers.rank, self.peers.size
        held = [self.part(x, self.wanted(0)[0]) for x in (k, v)]
        for step in range(size):
            arriving = self.fetch(step + 1, k, v) if step + 1 < size else Transfer([], [])
            first = self.wanted(step)[0].start
            blocks = self.schedule.blocks(rank, (rank - step) % size)
            visit(step, [x._replace(keys=shifted(x.keys, -first)) for x in blocks], *held)
            held = arriving.wait()  # which frees this step's keys before the next fetch

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the unrounded result, and each row's maximum and sum."""
        out, stats = _state(q, k, v, self.without_keys(sinks))

        def visit(step: int, blocks: list[Block], keys: Tensor, values: Tensor) -> None:
            for rows, columns, q_offset in blocks:
                inputs = self.part(q, rows), self.part(keys, columns), self.part(values, columns)
                state = _state(*inputs, self.options | {"q_offset": q_offset})
                _merge(self.part(out, rows), self.part(stats, rows), *state)

        self.circulate(k, v, visit)
        return out, stats

    def without_keys(self, sinks: Tensor | None) -> Options:
        return self.options | NO_KEYS | ({} if sinks is None else {"sinks": sinks})

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, by_row: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """Return dq, dk and dv, unrounded. `by_row` holds the result, its statistics and d_out."""
        dtype = by_row[0].dtype

        def zeros_for(*inputs: Tensor) -> list[Tensor | None]:
            pairs = zip(inputs, needed[-len(inputs) :], strict=True)
            return [x.new_zeros(x.shape, dtype=dtype) if need else None for x, need in pairs]

        dq, *own = zeros_for(q, k, v)
        totals = [x for x in own if x is not None]
        returning: list[tuple[Transfer, range]] = []

        def collect() -> None:
            while returning:
                transfer, tokens = returning.pop()
                for total, share in zip(totals, transfer.wait(), strict=True):
                    self.part(total, tokens).add_(share)

        def visit(step: int, blocks: list[Block], keys: Tensor, values: Tensor) -> None:
            theirs, ours = self.wanted(step)
            if step == 0:
                shares = [None if x is None else self.part(x, theirs) for x in own]
            else:
                shares = zeros_for(keys, values)
            for block in blocks:
                self.add_gradients(block, (q, keys, values), by_row, (dq, *shares))
            collect()  # the last step's, which travelled meanwhile
            if step:
                outgoing = [x for x in shares if x is not None]
                incoming = [self.room_for(x, ours) for x in totals]
                returning.append((self.peers.swap(GRADIENTS_TAG, outgoing, -step, incoming), ours))

        self.circulate(k, v, visit)
        collect()
        return [dq, *own]

    def add_gradients(
        self,
        block: Block,
        inputs: Sequence[Tensor],
        by_row: Sequence[Tensor],
        totals: Sequence[Tensor | None],
    ) -> None:
        """Add one block's gradients. The whole rows' statistics give it its true weights."""
        ranges = block.queries, block.keys, block.keys
        q, k, v = map(self.part, inputs, ranges)
        out, stats, d_out = (self.part(x, block.queries) for x in by_row)
        parts = [x if x is None else self.part(x, r) for x, r in zip(totals, ranges, strict=True)]
        found = [x if x is None else x.new_empty(x.shape) for x in parts]
        options = self.options | {"q_offset": block.q_offset}
        _kernel.backward(q, k, v, options, out, stats, d_out, None, [*found, None, None, None])
        for part, gradient in zip(parts, found, strict=True):
            if part is not None and gradient is not None:
                part.add_(gradient)


def _state(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    out, _, stats = _kernel.forward_for_training(q, k, v, options, "contiguous", False)
    return out, stats


def _merge(out: Tensor, stats: Tensor, more_out: Tensor, more_stats: Tensor) -> None:
    """Add more keys to a state. One lse would lose the sum beside a maximum such as 1e9."""
    (top, total), (more_top, more_total) = stats.split(1, -1), more_stats.split(1, -1)  # type: ignore[no-untyped-call]
    new_top = torch.maximum(top, more_top)  # finite even for a row without keys
    kept, added = total * (top - new_top).exp(), more_total * (more_top - new_top).exp()
    top.copy_(new_top)
    torch.add(kept, added, out=total)
    divisor = total.masked_fill(total == 0, 1)
    out.mul_(kept / divisor).addcmul_(more_out, added / divisor)


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        with ring.peers.failing_together():
            out, stats = ring.forward(q, k, v, sinks)
            ctx.ring = ring
            ctx.save_for_backward(q, k, v, sinks, out, stats)
            return out.to(_kernel.result_type(q, k, v))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        ring: Ring = ctx.ring
        needed, d_sinks = ctx.needs_input_grad[1:4], None
        with ring.peers.failing_together():
            q, k, v, sinks, out, stats = ctx.saved_tensors
            gradients: list[Tensor | None] = [None] * 3
            if any(needed):
                gradients = ring.backward(q, k, v, (out, stats, d_out), needed)
            if ctx.needs_input_grad[4]:
                d_sinks = sinks.new_empty(sinks.shape)
                wanted = [None, None, None, None, d_sinks, None]
                _kernel.backward(q, k, v, ring.without_keys(sinks), out, stats, d_out, None, wanted)
        return None, *gradients, d_sinks  # autograd rounds each to its input's type
