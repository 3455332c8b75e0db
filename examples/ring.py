"""Trains one causal attention layer on a sequence that is spread over several processes.

    torchrun --nproc-per-node 2 examples/ring.py

Each process holds its share of the tokens and a copy of the weights. The layer learns to repeat
the mean of the tokens so far, and the losses are the same on any number of processes.
"""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastattn.torch import ring_attention

HEADS, FEATURES = 4, 16
WIDTH = HEADS * FEATURES


def own_tokens(x: Tensor) -> Tensor:
    """Take this rank's early run and its late one, as ``balanced=True`` wants them."""
    runs = x.chunk(2 * dist.get_world_size())
    return torch.cat([runs[dist.get_rank()], runs[-1 - dist.get_rank()]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="default: %(default)s")
    tokens = parser.parse_args().tokens
    dist.init_process_group("gloo")
    if tokens < 1 or tokens % (2 * dist.get_world_size()):
        parser.error(f"--tokens must be a positive multiple of {2 * dist.get_world_size()}")

    torch.manual_seed(0)  # the same weights and data everywhere
    projection = nn.Linear(WIDTH, 3 * WIDTH)
    whole = torch.randn(tokens, WIDTH) + torch.randn(WIDTH)  # real data would be loaded in parts
    x = own_tokens(whole)
    target = own_tokens(whole.cumsum(0) / torch.arange(1, tokens + 1)[:, None])

    for step in range(5):
        q, k, v = projection(x).view(-1, 3, HEADS, FEATURES).unbind(1)
        out = ring_attention(q, k, v, causal=True, balanced=True, layout="LHD")
        loss = (out.flatten(1) - target).square().sum() / (tokens * WIDTH)
        projection.zero_grad()
        loss.backward()
        # Each rank has the share of the loss and of the gradients that its own tokens give.
        total = loss.detach()
        for share in total, *(weight.grad for weight in projection.parameters()):
            dist.all_reduce(share)
        with torch.no_grad():
            for weight in projection.parameters():
                weight -= 0.1 * weight.grad
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
