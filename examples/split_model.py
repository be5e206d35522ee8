"""A model of your own, with the spec that lets accel split it. Every layout prints the same losses.

python examples/split_model.py
accel launch --nproc 2 examples/split_model.py                  # each layer is split over two processes
accel launch --nproc 4 examples/split_model.py --pipeline 2     # and the blocks over two stages
"""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn

import accel

VOCABULARY, WIDTH, HEADS, LENGTH = 32, 32, 4, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.attention_norm(x)
        # The number of heads is left to -1, because each process gets only some of them.
        q, k, v = (
            layer(normed).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


SPEC = accel.ModelSpec(
    blocks="blocks",
    first_stage=["tokens"],
    last_stage=["norm", "head"],
    split={
        "tokens": "vocabulary",
        "blocks.*.query": "columns",
        "blocks.*.key": "columns",
        "blocks.*.value": "columns",
        "blocks.*.out": "rows",
        "blocks.*.up": "columns",
        "blocks.*.down": "rows",
        "head": "vocabulary",
    },
    heads=HEADS,
)


def loss_fn(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


parser = argparse.ArgumentParser()
parser.add_argument("--pipeline", type=int, default=1)
stages = parser.parse_args().pipeline
tensor_parallel = max(1, int(os.environ.get("WORLD_SIZE", 1)) // stages)

engine = accel.prepare(
    Model, spec=SPEC, pipeline=stages, tensor_parallel=tensor_parallel, precision="fp32", lr=1e-2
)
# The task is to go on counting.
counting = (torch.arange(VOCABULARY)[:, None] + torch.arange(LENGTH)) % VOCABULARY
for step in range(8):
    loss = engine.train_step(engine.shard(counting), loss_fn)
    accel.print_rank_0(f"step {step}: loss {loss:.4f}")
