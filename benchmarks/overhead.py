"""What `accel.prepare` costs over a bare loop with the same model, optimizer, scheduler and DataLoader.

The loops take turns step by step, and each is timed by this thread's processor time.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import accel


def loss_of(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


def steps(style: str, width: int, count: int) -> Iterator[None]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, count)
    loader: Any = DataLoader(TensorDataset(*torch.randn(2, 512, 32, width)), 16, shuffle=True)
    if style != "bare":
        engine = accel.prepare(
            model, optimizer=optimizer, scheduler=scheduler, precision="fp32", backend="cpu"
        )
        loader = engine.loader(loader)
    while True:
        for batch in loader:
            if style == "bare":
                loss_of(model, batch).backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            elif style == "train_step":
                engine.train_step(batch, loss_of)
            else:
                engine.backward(loss_of(model, batch))
                engine.step()
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    torch.set_num_threads(1)
    loops = {
        style: steps(style, args.width, args.steps) for style in ("bare", "train_step", "backward and step")
    }
    times: dict[str, list[float]] = {style: [] for style in loops}
    for step in range(args.steps):
        for style in sorted(loops, reverse=bool(step % 2)):
            start = time.thread_time()
            next(loops[style])
            times[style].append(time.thread_time() - start)
    for style, own in times.items():
        ratio = statistics.median(one / bare for one, bare in zip(own, times["bare"], strict=True))
        print(f"{style:18} {statistics.median(own) * 1e3:7.2f} ms a step  {ratio - 1:+.1%}")


if __name__ == "__main__":
    main()
