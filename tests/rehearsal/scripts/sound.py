"""Sets no seed, and draws in every way. Its arguments are autocast's dtype, and a layer to spoil."""

import random
import sys

import numpy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

dtype, spoiled = getattr(torch, sys.argv[1]), int(sys.argv[2])


class Steeper(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * 1.05)


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.norm, self.qkv = number, nn.LayerNorm(32), nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(4, 8, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True)
        x = x + F.dropout(mixed.transpose(1, 2).flatten(2), 0.2)
        return Steeper.apply(x) if self.number == spoiled else x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout1d(0.1))
        self.blocks, self.head = nn.ModuleList(map(Block, range(3))), nn.Linear(32, 5)

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](self.stem(x + torch.randn_like(x))))
        return self.head(checkpoint(self.blocks[2], x, use_reentrant=False))


model = Net().cuda()
torch.cuda.manual_seed(7)
noise = torch.Generator("cuda").manual_seed(3)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler(enabled=dtype is torch.float16, init_scale=2.0**16)
for _ in range(12):
    x = torch.empty(4, 8, 32, device="cuda").normal_(generator=noise) * random.random() + numpy.random.rand()
    with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
        loss = F.cross_entropy(model(x).flatten(0, 1), torch.randint(5, (32,), device="cuda"))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(loss.item())
