"""A convolutional network with batch norm and random augmentation, evaluated after each epoch.

Batch norm takes its statistics over all ranks, and each sample's augmentation follows from the seed. So
`accel launch --nproc 2 examples/vision.py` prints the same numbers as `python examples/vision.py`.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import accel


class Bars(Dataset):
    """Noisy 12×12 pictures of a horizontal bar (label 0) or a vertical one (label 1)."""

    def __len__(self):
        return 256

    def __getitem__(self, index):
        picture = torch.randn(1, 12, 12) / 2
        picture[0, torch.randint(12, ())] += 1
        return (picture.mT if index % 2 else picture).contiguous(), index % 2


def block(channels_in, channels_out):
    convolution = nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out), nn.GELU())


def loss_fn(model, batch):
    pictures, labels = batch
    logits = model(pictures)
    return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


torch.manual_seed(0)
model = nn.Sequential(block(1, 8), block(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
engine = accel.prepare(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9))
training = engine.loader(DataLoader(Bars(), batch_size=32, shuffle=True))
validation = engine.shard(next(iter(DataLoader(Bars(), batch_size=128))))

for epoch in range(5):
    for batch in training:
        engine.train_step(batch, loss_fn)
    means, _ = engine.eval_step(validation, loss_fn)
    accel.print_rank_0(f"epoch {epoch}: loss {means['loss']:.4f}, accuracy {means['accuracy']:.0%}")
