"""A GAN: two engines, a moving average of the generator, and one checkpoint for all three.

The generator learns a cloud of points around (2, -1). Give a folder to keep the checkpoint.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import accel


def network(outputs):
    return nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, outputs))


def prepared(model, lr):
    return accel.prepare(model, optimizer=torch.optim.Adam(model.parameters(), lr, betas=(0.5, 0.99)))


def critic_loss(critic, batch):
    fake = generator(batch["noise"]).detach()
    return F.softplus(-critic(batch["real"])).mean() + F.softplus(critic(fake)).mean()


def generator_loss(generator, batch):
    # The gradient passes through the critic, and reaches only the generator's weights.
    return F.softplus(-critic(generator(batch["noise"]))).mean()


def miss(generator, batch):
    return (generator(batch["noise"]) - batch["real"]).square().mean()


def new_batch():
    """Every rank draws the same batch, and keeps its share."""
    real = torch.randn(64, 2) / 4 + torch.tensor([2.0, -1.0])
    return generator.shard({"real": real, "noise": torch.randn(64, 2)})


torch.manual_seed(0)
generator, critic = prepared(network(2), 3e-3), prepared(network(1), 1e-2)
average = generator.ema(0.95)

for step in range(200):
    batch = new_batch()
    critic.train_step(batch, critic_loss)
    generator.train_step(batch, generator_loss)
    if step % 40 == 0 or step == 199:
        with average.applied():
            means, _ = generator.eval_step(batch, miss)
        accel.print_rank_0(f"step {step}: loss {means['loss']:.4f} (mean squared distance from real points)")

if sys.argv[1:]:
    accel.save(sys.argv[1], {"generator": generator, "critic": critic, "average": average})
