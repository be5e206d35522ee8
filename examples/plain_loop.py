"""The smallest use of accel: your model, optimizer, scheduler and DataLoader, on any device.

python examples/plain_loop.py
accel launch --nproc 2 examples/plain_loop.py    # the same losses
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import accel

torch.manual_seed(0)
points = torch.rand(1024, 2) * 2 - 1
inside_circle = (points.norm(dim=1) < 0.8).long()
# The batch size counts the samples of all ranks together.
data = DataLoader(TensorDataset(points, inside_circle), batch_size=64, shuffle=True)

model = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5 * len(data))

engine = accel.prepare(model, optimizer=optimizer, scheduler=scheduler, clip=1.0)
accel.print_rank_0(engine.plan)


def loss_fn(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


loader = engine.loader(data)
for epoch in range(5):
    losses = [engine.train_step(batch, loss_fn) for batch in loader]
    accel.print_rank_0(f"epoch {epoch}: loss {torch.stack(losses).mean():.4f}")
