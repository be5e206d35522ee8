"""Small models, batches, and a training loop written with nothing but torch."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, LENGTH = 37, 9
RECIPE = {"lr": 1e-2, "weight_decay": 0.1, "clip": 0.3, "precision": "fp32"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(10), nn.Linear(10, 23), nn.Linear(23, 10)

    def forward(self, hidden):
        return hidden + self.down(F.gelu(self.up(self.norm(hidden))))


class Net(nn.Module):
    """What trips engines up: a tied matrix, a frozen layer, an unused one, and odd sizes."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, 10)
        self.frozen = nn.Linear(10, 10).requires_grad_(False)
        self.blocks = nn.Sequential(Block(), Block())
        self.unused = nn.Linear(3, 1)
        self.head = nn.Linear(10, VOCAB, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("gain", torch.tensor(0.5))

    def forward(self, ids):
        return self.head(self.blocks(self.frozen(self.tokens(ids)))) * self.gain


def seeded(build=Net, seed=0):
    torch.manual_seed(seed)
    return build()


def batch_at(step, rows=7):
    """Rows of unequal length, of which one has nothing to count."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(VOCAB, (rows, LENGTH), generator=generator)
    lengths = torch.randint(2, LENGTH + 1, (rows, 1), generator=generator)
    keep = torch.arange(LENGTH) < lengths
    labels = ((ids * 3 + 1) % VOCAB).masked_fill(~keep, -100)
    labels[1:2] = -100
    return {"input_ids": ids, "attention_mask": keep.long(), "labels": labels}


def token_loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1).float(), batch["labels"].flatten())


def count_tokens(batch):
    return (batch["labels"] != -100).sum()


def adamw(model):
    trainable = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.dim() >= 2], "weight_decay": RECIPE["weight_decay"]},
        {"params": [p for p in trainable if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=RECIPE["lr"])


def plain_loop(model, steps, loss_fn=token_loss, optimizer=adamw, batch_at=batch_at):
    """The loss and the gradient norm at each step."""
    optimizer, losses, norms = optimizer(model), [], []
    for step in range(steps):
        loss = loss_fn(model, batch_at(step))
        loss.backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), RECIPE["clip"])))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, norms


def train(engine, steps, loss_fn=token_loss, count=count_tokens, batch_at=batch_at):
    """Run on to step `steps`, and return what `plain_loop` does."""
    losses, norms = [], []
    while engine.steps < steps:
        losses.append(float(engine.train_step(engine.shard(batch_at(engine.steps)), loss_fn, count=count)))
        norm = engine.last_step.grad_norm
        norms.append(None if norm is None else float(norm))
    return losses, norms


ENGINES = {
    "ddp": {"engine": "ddp"},
    "ddp-delayed": {"engine": "ddp", "delay_allreduce": True},
    "fsdp": {"engine": "fsdp"},
    **{f"zero{stage}": {"engine": "deepspeed", "zero": stage} for stage in range(4)},
    "zero2-offload": {"engine": "deepspeed", "zero": 2, "offload": "optimizer"},
    "zero3-offload": {"engine": "deepspeed", "zero": 3, "offload": "all"},
    "fsdp-offload": {"engine": "fsdp", "offload": "all"},
}
